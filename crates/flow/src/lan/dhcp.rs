//! DHCP (RFC 2131 and 2132). The lease never ends.

use super::{Lease, Offer, Service, labels};
use netweir_wire::{Ip, UDP, build};
use std::net::Ipv4Addr;

const FIXED: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// Some clients refuse anything shorter than BOOTP's messages.
const SHORTEST: usize = 300;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;
const INFORM: u8 = 8;

const REQUESTED_ADDRESS: u8 = 50;
const KIND: u8 = 53;
const SERVER: u8 = 54;
const CLIENT: u8 = 61;
const END: u8 = 255;

fn find(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        options = match options {
            [0, rest @ ..] => rest,
            [code, size, rest @ ..] if *code != END => match rest.split_at_checked(usize::from(*size))? {
                (value, _) if *code == wanted => return Some(value),
                (_, rest) => rest,
            },
            _ => return None,
        }
    }
}

impl Offer {
    pub(super) fn answer_dhcp(&self, request: &[u8]) -> Option<Vec<u8>> {
        let lease = self.v4.filter(|_| self.serves(Service::Dhcp))?;
        let (fixed, options) = request.split_first_chunk::<FIXED>().filter(|(fixed, _)| fixed[0] == 1)?;
        let (options, own, held) = (options.strip_prefix(&COOKIE)?, lease.address.octets(), &fixed[12..16]);
        let asked = *find(options, KIND)?.first()?;
        let kind = match asked {
            DISCOVER => OFFER,
            REQUEST if find(options, REQUESTED_ADDRESS).unwrap_or(held) != own => NAK,
            REQUEST | INFORM => ACK,
            _ => return None,
        };
        let mut reply = [&[2], &fixed[1..16], &[0; 12], &fixed[28..44], &[0; 192], &COOKIE].concat();
        let mut all = vec![(KIND, vec![kind]), (SERVER, lease.gateway.octets().into())];
        all.extend(find(options, CLIENT).map(|client| (CLIENT, client.to_vec())));
        if kind != NAK {
            if asked != INFORM {
                reply[16..20].copy_from_slice(&own);
                all.push((51, vec![0xff; 4]));
            }
            all.extend(self.settings(lease));
        }
        for (code, value) in all {
            if let Ok(size @ 1..) = u8::try_from(value.len()) {
                reply.extend([code, size].into_iter().chain(value));
            }
        }
        reply.push(END);
        reply.resize(reply.len().max(SHORTEST), 0);
        let to = if held == own && kind != NAK { lease.address } else { Ipv4Addr::BROADCAST };
        Some(self.frame(&Ip::new(lease.gateway.into(), to.into(), UDP), build::udp(67, 68, &reply)))
    }

    /// By option code. An empty one is left out.
    fn settings(&self, Lease { address, prefix, gateway }: Lease) -> [(u8, Vec<u8>); 8] {
        let (mask, router) = (Ipv4Addr::from_bits(!u32::MAX.checked_shr(prefix.into()).unwrap_or(0)), gateway.octets());
        // A route to the gateway, then the default through it.
        let routes = (address & mask != gateway & mask).then(|| [&[32], &router[..], &[0; 5], &router].concat());
        // In DNS's encoding, and with no update wanted.
        let fqdn = self.fqdn.as_deref().and_then(labels).map(|name| [vec![0x0c, 255, 255], name].concat());
        [
            (1, mask.octets().into()),
            (3, router.into()),
            (6, self.resolvers(false)),
            (12, self.hostname.clone().unwrap_or_default().into_bytes()),
            (26, self.mtu.map_or(Vec::new(), |mtu| mtu.to_be_bytes().into())),
            (81, fqdn.unwrap_or_default()),
            (119, self.domains()),
            (121, routes.unwrap_or_default()),
        ]
    }
}
