//! Rewriting the resolver's configuration files. They are read as the C library reads them.

use std::net::IpAddr;

/// `nsswitch.conf` with DNS in place of systemd-resolved, if it names that for hosts.
pub fn without_resolved(text: &str) -> Option<String> {
    let rewrite = |line: &str| {
        let sources = line.split('#').next()?.trim_start().strip_prefix("hosts")?.trim_start().strip_prefix(':')?;
        // Each source, with the bracketed actions that follow it.
        let mut entries: Vec<(String, String)> = Vec::new();
        let mut in_actions = false;
        for word in sources.replace('[', " [").replace(']', "] ").split_whitespace() {
            in_actions |= word.starts_with('[');
            match entries.last_mut() {
                Some((_, actions)) if in_actions => *actions += &format!(" {word}"),
                _ => entries.push((word.into(), String::new())),
            }
            in_actions &= !word.ends_with(']');
        }
        let at = entries.iter().position(|(name, _)| name == "resolve")?;
        // systemd-resolved also answers from /etc/hosts.
        let missing = ["files", "dns"].into_iter().filter(|&wanted| !entries.iter().any(|(name, _)| name == wanted));
        let stand_ins: Vec<_> = missing.map(|name| (name.to_owned(), String::new())).collect();
        let (files, dns): (Vec<_>, Vec<_>) = stand_ins.into_iter().partition(|(name, _)| name == "files");
        entries.splice(at..=at, files);
        entries.extend(dns);
        Some(entries.iter().fold("hosts:".to_owned(), |line, (name, actions)| format!("{line} {name}{actions}")))
    };
    let lines: Vec<_> = text.lines().map(|line| (line, rewrite(line))).collect();
    let changed = lines.iter().any(|(_, new)| new.is_some());
    changed.then(|| lines.iter().map(|(old, new)| format!("{}\n", new.as_deref().unwrap_or(old))).collect())
}

/// `resolv.conf` with one resolver in place of all others.
pub fn with_only(text: &str, resolver: IpAddr) -> String {
    let others =
        text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim_start().starts_with("nameserver"));
    others.fold(format!("nameserver {resolver}\n"), |all, line| all + line + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolved_gives_way_to_files_and_dns() {
        for (before, after) in [
            (
                "hosts: mymachines resolve [!UNAVAIL=return] files myhostname dns",
                "hosts: mymachines files myhostname dns",
            ),
            ("hosts:\tresolve", "hosts: files dns"),
            (
                "hosts: files mdns4 [ NOTFOUND=return ] resolve[!UNAVAIL=return] # dns\r",
                "hosts: files mdns4 [ NOTFOUND=return ] dns",
            ),
        ] {
            assert_eq!(
                without_resolved(&format!("passwd: files\n{before}\n")),
                Some(format!("passwd: files\n{after}\n"))
            );
        }
        assert_eq!(without_resolved("# hosts: resolve\nhosts: files dns\n"), None);
    }

    #[test]
    fn only_the_resolvers_change() {
        let text = "nameserver 127.0.0.53\r\nsearch lab\r\n nameserver ::1";
        assert_eq!(with_only(text, [192, 0, 2, 2].into()), "nameserver 192.0.2.2\nsearch lab\n");
    }
}
