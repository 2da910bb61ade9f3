//! DHCPv6 (RFC 8415). The lease never ends.

use super::{Offer, Service, labels};
use netweir_wire::{Ip, UDP, Udp, build};

const SOLICIT: u8 = 1;
const ADVERTISE: u8 = 2;
const REQUEST: u8 = 3;
const CONFIRM: u8 = 4;
const RENEW: u8 = 5;
const REBIND: u8 = 6;
const REPLY: u8 = 7;
const RELEASE: u8 = 8;
const DECLINE: u8 = 9;
const INFORMATION_REQUEST: u8 = 11;

const CLIENT: u16 = 1;
const SERVER: u16 = 2;
const ASSOCIATION: u16 = 3;
const ADDRESS: u16 = 5;
const PREFERENCE: u16 = 7;
const STATUS: u16 = 13;
const RAPID_COMMIT: u16 = 14;
const RESOLVERS: u16 = 23;
const DOMAINS: u16 = 24;
const FQDN: u16 = 39;
const NOT_ON_LINK: u8 = 4;
const LONGEST_IDENTITY: usize = 130;

fn find(mut options: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let (&[a, b, c, d], rest) = options.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(u16::from_be_bytes([c, d]).into())?;
        if u16::from_be_bytes([a, b]) == wanted {
            return Some(value);
        }
        options = rest;
    }
}

fn option(code: u16, value: &[u8]) -> Vec<u8> {
    [&code.to_be_bytes(), &u16::try_from(value.len()).unwrap_or(0).to_be_bytes(), value].concat()
}

impl Offer {
    pub(super) fn answer_dhcp6(&self, udp: &Udp) -> Option<Vec<u8>> {
        let own = self.v6.filter(|_| self.serves(Service::Dhcp6))?.octets();
        let (&[asked, transaction @ ..], options) = udp.data.split_first_chunk::<4>()?;
        // Our identity is our hardware address.
        let server = [&[0, 3, 0, 1][..], &self.router_mac].concat();
        let client = find(options, CLIENT).filter(|client| client.len() <= LONGEST_IDENTITY);
        if find(options, SERVER).is_some_and(|named| named != server)
            || (client.is_none() && asked != INFORMATION_REQUEST)
        {
            return None;
        }
        let is_quick = asked == SOLICIT && find(options, RAPID_COMMIT).is_some();
        let kind = if asked == SOLICIT && !is_quick { ADVERTISE } else { REPLY };
        let mut reply = [&[kind][..], &transaction, &option(SERVER, &server)].concat();
        reply.extend(client.into_iter().flat_map(|client| option(CLIENT, client)));
        let association = find(options, ASSOCIATION).and_then(|all| all.split_first_chunk::<12>());
        let another =
            association.and_then(|(_, inner)| find(inner, ADDRESS)?.first_chunk::<16>()).filter(|held| **held != own);
        match asked {
            SOLICIT | REQUEST | RENEW | REBIND => {
                if let Some((header, _)) = association {
                    let lease = |ip: &[u8; 16], life: u8| option(ADDRESS, &[&ip[..], &[life; 8]].concat());
                    let ended = another.filter(|_| asked >= RENEW).map_or(Vec::new(), |old| lease(old, 0));
                    reply.extend(option(ASSOCIATION, &[&header[..4], &[0xff; 8], &lease(&own, 0xff), &ended].concat()));
                }
                match kind {
                    // So that the client waits for no other server.
                    ADVERTISE => reply.extend(option(PREFERENCE, &[255])),
                    _ if is_quick => reply.extend(option(RAPID_COMMIT, &[])),
                    _ => {}
                }
            }
            CONFIRM if another.is_some() => reply.extend(option(STATUS, &[0, NOT_ON_LINK])),
            CONFIRM | RELEASE | DECLINE => reply.extend(option(STATUS, &[0, 0])),
            INFORMATION_REQUEST => {}
            _ => return None,
        }
        let fqdn = self.fqdn.as_deref().and_then(labels).map(|name| [vec![4], name].concat());
        for (code, value) in
            [(RESOLVERS, self.resolvers(true)), (DOMAINS, self.domains()), (FQDN, fqdn.unwrap_or_default())]
        {
            if !value.is_empty() {
                reply.extend(option(code, &value));
            }
        }
        Some(
            self.frame(
                &Ip::new(self.router_v6.into(), udp.source.ip(), UDP),
                build::udp(547, udp.source.port(), &reply),
            ),
        )
    }
}
