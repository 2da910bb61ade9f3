//! Telling the worker how the host looks names up: its resolvers, its search domains and `/etc/hosts`.

use super::Controller;
use crate::guards::Resolution;
use crate::policy::Change;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;

const FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];
const LONGEST_FILE: u64 = 16 << 20;
const MOST_HOSTS: usize = 50_000;
const MOST_DOMAINS: usize = 32;

/// Tells whether a file has changed.
pub type Stamps = [Option<(u64, u64, i64, i64)>; 2];

fn lines(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let uncommented = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split(['#', ';']).next());
    uncommented.map(|line| line.split_whitespace().collect())
}

fn address(word: &str) -> Option<IpAddr> {
    word.split('%').next()?.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

fn name(word: &str) -> String {
    word.trim_end_matches('.').to_ascii_lowercase()
}

/// As the C library reads them.
fn parse(configuration: &str, hosts: &str, own_name: &str) -> Resolution {
    let mut all = Resolution { dots: 1, own_name: name(own_name), ..Resolution::default() };
    all.search.extend(own_name.split_once('.').map(|(_, domain)| name(domain)));
    for words in lines(configuration) {
        match words[..] {
            ["nameserver", word, ..] => all.resolvers.extend(address(word)),
            ["options", ref options @ ..] => {
                all.dots =
                    options.iter().rev().find_map(|word| word.strip_prefix("ndots:")?.parse().ok()).unwrap_or(all.dots)
            }
            ["search" | "domain", ref domains @ ..] => {
                all.search = domains.iter().take(MOST_DOMAINS).map(|word| name(word)).collect()
            }
            _ => {}
        }
    }
    if all.resolvers.is_empty() || all.resolvers.iter().any(IpAddr::is_unspecified) {
        all.resolvers.push(Ipv4Addr::LOCALHOST.into());
    }
    all.search.retain(|domain| !domain.is_empty());
    for words in lines(hosts) {
        // Names that lead nowhere are a block-list, which can be long.
        let ip = words.first().and_then(|word| address(word)).filter(|ip| !ip.is_unspecified() && !ip.is_loopback());
        all.hosts.extend(ip.into_iter().flat_map(|ip| words[1..].iter().map(move |word| (ip, name(word)))));
    }
    all.hosts.truncate(MOST_HOSTS);
    all.hosts.sort_by_key(|host| host.0);
    all
}

fn read(path: &str) -> String {
    let mut bytes = Vec::new();
    let _ = std::fs::File::open(path).and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The host's resolvers and its search domains.
pub fn host_resolvers() -> (Vec<IpAddr>, Vec<String>) {
    let Resolution { resolvers, search, .. } = parse(&read(FILES[0]), "", "");
    (resolvers, search)
}

impl Controller {
    /// For as long as it has never been needed, it is not read.
    pub(super) fn refresh_resolution(&mut self, needed: bool) {
        let before = self.policies.resolution.get();
        if !needed && before.length == 0 {
            return;
        }
        let stamp =
            |path| std::fs::metadata(path).ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()));
        let stamps = Some(FILES.map(stamp));
        if std::mem::replace(&mut self.stamps, stamps) == stamps {
            return;
        }
        let [configuration, hosts] = FILES.map(read);
        let resolution = parse(&configuration, &hosts, &rustix::system::uname().nodename().to_string_lossy());
        let bytes = serde_json::to_vec(&resolution).unwrap_or_default();
        self.resolution = resolution;
        if self.store.bytes(before) != bytes
            && let Ok(span) = self.gaps().fill(&bytes)
        {
            self.policies.resolution.set(span);
            self.announce(Change::Guests);
            self.catalog.retired.extend((before.length != 0).then_some(before));
            self.tidy_pool();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_people_save_them() {
        let configuration = "\u{feff}nameserver 192.0.2.53 # ours\r\n;nameserver 192.0.2.1\r\n\r\ndomain old\nnameserver fe80::1%eth0\nsearch Corp.Test. . lan";
        let read = parse(
            configuration,
            "0.0.0.0 ads\n127.0.0.1 localhost\n192.0.2.9\tDB db.lan # x\r\nbad name\n192.0.2.2 far",
            "me",
        );
        assert_eq!(read.resolvers, ["192.0.2.53", "fe80::1"].map(|ip| address(ip).unwrap()));
        assert_eq!(read.search, ["corp.test", "lan"]);
        assert_eq!(read.names_of([192, 0, 2, 9].into()).collect::<Vec<_>>(), ["db", "db.lan"]);
        assert_eq!(read.hosts.len(), 3);
    }

    #[test]
    fn without_a_file_the_resolver_is_local_and_the_domain_is_the_hosts_own() {
        let read = parse("", "", "me.corp.test");
        assert_eq!((read.resolvers, read.search), (vec![Ipv4Addr::LOCALHOST.into()], vec!["corp.test".into()]));
    }
}
