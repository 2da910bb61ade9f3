//! What one VIF's lists say to a flow, a name and a lookup. `docs/firewall.md` has it in words.

use super::set::Entry;
use super::{RuleSet, Service};
use std::net::IpAddr;

/// Why a list refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Denied,
    NotAllowed,
    /// The name is allowed, and leads to a private address that is not.
    Private,
    /// It would hide a name from the lists.
    Quic,
    /// It came from outside.
    Inbound,
}

/// What an address is to a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Other,
    /// One of the host's.
    Own,
    /// Its lookups are judged one by one.
    Resolver,
    /// It only stands for a name.
    StandIn,
    /// It is another guest of the same server, and closed unless it is named.
    Neighbour,
}

#[derive(Clone, Debug)]
pub struct Peer {
    pub ip: IpAddr,
    pub port: u16,
    pub service: Service,
    pub standing: Standing,
    /// What the guest calls it now.
    pub names: Vec<String>,
    /// Other names that have led the guest to the address. They can allow it, but not deny it.
    pub earlier: Vec<String>,
}

impl Peer {
    fn wants(&self) -> impl Fn(&Entry) -> bool + Copy {
        |entry| entry.covers(self.service, self.port)
    }

    /// Whether a host that a connection names is just its address.
    pub fn is_called(&self, host: &str) -> bool {
        match host.parse::<IpAddr>() {
            Ok(ip) => ip.to_canonical() == self.ip || (ip.is_unspecified() && self.ip.is_loopback()),
            Err(_) => host == "localhost" && self.ip.is_loopback(),
        }
    }

    /// Whether an allowed name is not enough to reach it.
    pub fn is_private(&self) -> bool {
        self.standing == Standing::Own || is_private(self.ip)
    }
}

/// The length of the prefix of the loopback or of the link-local range, if the address is in one.
fn closed_range(ip: IpAddr) -> Option<u8> {
    match ip {
        IpAddr::V4(v4) => v4.is_loopback().then_some(8).or(v4.is_link_local().then_some(16)),
        IpAddr::V6(v6) => v6.is_loopback().then_some(128).or(v6.is_unicast_link_local().then_some(10)),
    }
}

pub fn is_private(ip: IpAddr) -> bool {
    let inside = match ip {
        IpAddr::V4(v4) => v4.is_private() || v4.is_broadcast() || matches!(v4.octets(), [0, ..] | [100, 64..128, ..]),
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_unspecified() || v6.segments()[0] & 0xffc0 == 0xfec0,
    };
    inside || ip.is_multicast() || closed_range(ip).is_some()
}

impl RuleSet<'_> {
    fn has_network(&self, ip: IpAddr, shortest: u8, wanted: impl Fn(&Entry) -> bool + Copy) -> bool {
        (shortest == 0 && self.has_any(wanted))
            || (ip.is_loopback() && self.has_localhost(wanted))
            || self.has_address(ip, shortest, wanted)
    }

    fn has_own_address(&self, peer: &Peer, shortest: u8, wanted: impl Fn(&Entry) -> bool + Copy) -> bool {
        if peer.standing == Standing::StandIn {
            self.has_any(wanted)
        } else {
            self.has_network(peer.ip, shortest, wanted)
        }
    }

    fn denies(&self, peer: &Peer, wanted: impl Fn(&Entry) -> bool + Copy) -> bool {
        self.has_own_address(peer, 0, wanted) || peer.names.iter().any(|name| self.has_name(name, wanted))
    }

    fn allows(&self, peer: &Peer, wanted: impl Fn(&Entry) -> bool + Copy) -> Result<(), Reason> {
        let shortest = if peer.standing == Standing::Neighbour { 16 } else { closed_range(peer.ip).unwrap_or(0) };
        if self.has_own_address(peer, shortest, wanted) {
            return Ok(());
        }
        match peer.names.iter().chain(&peer.earlier).any(|name| self.has_name(name, wanted)) {
            true if peer.is_private() => Err(Reason::Private),
            true => Ok(()),
            false => Err(Reason::NotAllowed),
        }
    }

    /// Whether it has a peer, by its address or its name.
    pub fn covers(&self, peer: &Peer) -> bool {
        self.denies(peer, peer.wants())
    }

    /// Whether it has a rule for a name, on any port.
    pub fn knows(&self, name: &str) -> bool {
        self.has_any(|_| true) || self.has_name(name, |_| true)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Lists<'a> {
    pub allow: Option<RuleSet<'a>>,
    pub deny: RuleSet<'a>,
}

fn refuse_if(refused: bool, reason: Reason) -> Result<(), Reason> {
    if refused { Err(reason) } else { Ok(()) }
}

impl Lists<'_> {
    pub fn has_names(&self) -> bool {
        self.deny.has_names() || self.allow.is_some_and(|allow| allow.has_names())
    }

    /// For a flow that the guest begins.
    pub fn reach(&self, peer: &Peer) -> Result<(), Reason> {
        if peer.standing == Standing::Resolver {
            // Or `--deny localhost` would end all lookups on a host with a stub resolver.
            return refuse_if(self.deny.denies(peer, |entry| entry.has_ports() && peer.wants()(entry)), Reason::Denied);
        }
        refuse_if(self.deny.covers(peer), Reason::Denied)?;
        self.allow.map_or(Ok(()), |allow| allow.allows(peer, peer.wants()))
    }

    /// For a flow that a peer begins, to a port of the guest's.
    pub fn admit(&self, peer: &Peer, port: u16, published: bool) -> Result<(), Reason> {
        let either = |entry: &Entry| entry.covers(peer.service, port) || (!published && peer.wants()(entry));
        refuse_if(self.deny.denies(peer, either), Reason::Denied)?;
        let answers = |allow: RuleSet| peer.service == Service::Udp && allow.allows(peer, peer.wants()).is_ok();
        refuse_if(!published && !self.allow.is_none_or(answers), Reason::Inbound)
    }

    /// For QUIC to a peer that may be reached.
    pub fn quic(&self, peer: &Peer) -> Result<(), Reason> {
        let said = |entry: &Entry| entry.service() == Service::Udp && peer.wants()(entry);
        refuse_if(self.has_names() && self.allow.is_none_or(|allow| allow.allows(peer, said).is_err()), Reason::Quic)
    }

    /// For the host that a connection to such a peer names.
    pub fn host(&self, peer: &Peer, host: &str) -> Result<(), Reason> {
        let wanted = peer.wants();
        match host.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            _ if !self.has_names() || peer.is_called(host) => Ok(()),
            Ok(ip) => {
                self.reach(&Peer { ip, standing: Standing::Other, names: Vec::new(), earlier: Vec::new(), ..*peer })
            }

            Err(_) => {
                refuse_if(self.deny.has_name(host, wanted), Reason::Denied)?;
                let allows = |allow: RuleSet| allow.has_any(wanted) || allow.has_name(host, wanted);
                refuse_if(!self.allow.is_none_or(allows), Reason::NotAllowed)
            }
        }
    }

    pub fn look_up(&self, name: &str) -> Result<(), Reason> {
        let whole = |entry: &Entry| entry.covers(Service::Lookup, 0);
        refuse_if(self.deny.has_any(whole) || self.deny.has_name(name, whole), Reason::Denied)?;
        refuse_if(!self.allow.is_none_or(|allow| allow.knows(name)), Reason::NotAllowed)
    }
}

#[cfg(test)]
mod tests {
    use super::Reason::*;
    use super::*;

    fn set(rules: &str) -> RuleSet<'static> {
        let rules: Vec<_> = rules.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
        RuleSet::new(RuleSet::compile(&rules).leak())
    }

    fn lists(allow: &str, deny: &str) -> Lists<'static> {
        Lists { allow: (allow != "all").then(|| set(allow)), deny: set(deny) }
    }

    /// `ADDRESS:PORT NAMES...`, over TCP.
    fn peer(text: &str) -> Peer {
        let mut words = text.split(' ');
        let address: std::net::SocketAddr = words.next().unwrap().parse().unwrap();
        let mut words = words.map(String::from);
        let (names, earlier) = (words.next().into_iter().collect(), words.collect());
        Peer {
            ip: address.ip(),
            port: address.port(),
            service: Service::Tcp,
            standing: Standing::Other,
            names,
            earlier,
        }
    }

    #[test]
    fn a_connection_is_judged_by_address_name_and_port() {
        for (allow, deny, to, wanted) in [
            ("", "", "192.0.2.1:80", Err(NotAllowed)),
            ("all", "", "127.0.0.1:80", Ok(())),
            ("a.test", "", "192.0.2.1:80 b.test a.test", Ok(())),
            ("a.test:443", "", "192.0.2.1:80 a.test", Err(NotAllowed)),
            ("a.test/udp a.test/dns a.test/icmp", "", "192.0.2.1:80 a.test", Err(NotAllowed)),
            ("*.a.test", "", "192.0.2.1:80 x.y.a.test", Ok(())),
            ("*.a.test", "", "192.0.2.1:80 a.test xa.test", Err(NotAllowed)),
            ("192.0.2.0/25", "", "192.0.2.127:80", Ok(())),
            ("192.0.2.0/25", "", "192.0.2.128:80", Err(NotAllowed)),
            ("2001:db8::/32", "", "[2001:db8:5::1]:80", Ok(())),
            ("0.0.0.0/0", "", "[2001:db8::1]:80", Err(NotAllowed)),
            ("a.test", "192.0.2.0/24", "192.0.2.1:80 a.test", Err(Denied)),
            ("all", "a.test:25", "192.0.2.1:25 a.test", Err(Denied)),
            ("all", "a.test:25", "192.0.2.1:26 a.test", Ok(())),
            ("all", "a.test", "192.0.2.1:80 b.test a.test", Ok(())),
            ("a.test", "", "10.1.2.3:80 a.test", Err(Private)),
            ("a.test", "", "100.64.0.1:80 a.test", Err(Private)),
            ("a.test", "", "[fd00::1]:80 a.test", Err(Private)),
            ("a.test", "", "127.0.0.1:80 a.test", Err(Private)),
            ("a.test 10.0.0.0/8", "", "10.1.2.3:80 a.test", Ok(())),
            ("* 0.0.0.0/0", "", "127.0.0.1:80", Err(NotAllowed)),
            ("* 0.0.0.0/0 169.0.0.0/8", "", "169.254.1.1:80", Err(NotAllowed)),
            ("* ::/0", "", "[fe80::1]:80", Err(NotAllowed)),
            ("169.254.0.0/16", "", "169.254.1.1:80", Ok(())),
            ("localhost:80", "", "[::1]:80", Ok(())),
            ("all", "0.0.0.0/0", "127.0.0.1:80", Err(Denied)),
        ] {
            assert_eq!(lists(allow, deny).reach(&peer(to)), wanted, "allow {allow}, deny {deny}: {to}");
        }
    }

    #[test]
    fn a_ping_needs_a_rule_without_ports() {
        let ping = Peer { service: Service::Icmp, ..peer("192.0.2.1:0") };
        let outcomes = ["192.0.2.1", "192.0.2.1/icmp", "192.0.2.1:1-65535"].map(|rule| lists(rule, "").reach(&ping));
        assert_eq!(outcomes, [Ok(()), Ok(()), Err(NotAllowed)]);
    }

    #[test]
    fn only_a_rule_with_its_port_closes_the_resolver() {
        let resolver = Peer { standing: Standing::Resolver, ..peer("127.0.0.53:53") };
        assert_eq!(["localhost", "localhost:53"].map(|deny| lists("", deny).reach(&resolver)), [Ok(()), Err(Denied)]);
    }

    #[test]
    fn a_stand_in_is_judged_by_its_name_alone() {
        let stand_in = Peer { standing: Standing::StandIn, ..peer("198.18.0.1:80 a.test") };
        let outcomes = [("198.18.0.0/15", ""), ("a.test", "198.18.0.0/15")].map(|(a, d)| lists(a, d).reach(&stand_in));
        assert_eq!(outcomes, [Err(NotAllowed), Ok(())]);
    }

    #[test]
    fn a_named_host_must_be_allowed_where_there_are_names() {
        for (allow, deny, host, wanted) in [
            ("a.test", "", "a.test", Ok(())),
            ("a.test", "", "b.test", Err(NotAllowed)),
            ("a.test", "", "192.0.2.1", Ok(())),
            ("a.test", "", "192.0.2.9", Err(NotAllowed)),
            ("a.test", "", "localhost", Err(NotAllowed)),
            ("192.0.2.1", "", "b.test", Ok(())),
            ("all", "*.test", "b.test", Err(Denied)),
        ] {
            assert_eq!(lists(allow, deny).host(&peer("192.0.2.1:443 a.test"), host), wanted, "{allow}: {host}");
        }
    }

    #[test]
    fn a_lookup_needs_any_rule_for_its_name_and_only_a_whole_one_denies_it() {
        let both = lists("a.test:443 *.b.test/dns 192.0.2.1", "x.b.test y.b.test:25");
        let outcomes = ["a.test", "y.b.test", "x.b.test", "b.test"].map(|name| both.look_up(name));
        assert_eq!(outcomes, [Ok(()), Ok(()), Err(Denied), Err(NotAllowed)]);
    }

    #[test]
    fn quic_passes_name_rules_only_if_they_say_udp() {
        let to = Peer { service: Service::Udp, ..peer("192.0.2.1:443 a.test") };
        let outcomes = [("a.test", ""), ("all", "b.test"), ("a.test/udp", ""), ("192.0.2.1", "")];
        assert_eq!(outcomes.map(|(a, d)| lists(a, d).quic(&to)), [Err(Quic), Err(Quic), Ok(()), Ok(())]);
    }

    #[test]
    fn from_outside_come_clients_of_published_ports_and_allowed_peers_datagrams() {
        let (tcp, open) = (peer("192.0.2.1:999"), lists("192.0.2.1", ""));
        let udp = Peer { service: Service::Udp, ..tcp.clone() };
        assert_eq!([open.admit(&tcp, 80, false), open.admit(&udp, 80, false)], [Err(Inbound), Ok(())]);
        assert_eq!([lists("", "").admit(&tcp, 80, true), lists("", "").admit(&udp, 80, false)], [Ok(()), Err(Inbound)]);
        assert_eq!([80, 81].map(|port| lists("all", "*:80 *:999").admit(&tcp, port, true)), [Err(Denied), Ok(())]);
    }
}
