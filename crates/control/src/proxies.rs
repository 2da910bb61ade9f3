//! Proxies as URLs and variables name them. No message repeats a URL, which may hold a password.

use crate::rules::{Host, Service};
use crate::{Allow, Policy, ProxyKind, Rule};
use std::net::IpAddr;
use std::str::FromStr;
use url::Url;

/// Those that name a proxy, the preferred one first.
pub const VARIABLES: [&str; 6] = ["https_proxy", "HTTPS_PROXY", "http_proxy", "all_proxy", "ALL_PROXY", "HTTP_PROXY"];
/// SOCKS, Squid, Privoxy and Tor's two. 8080 and 8888 are more often something else.
const USUAL_PORTS: [u16; 5] = [1080, 3128, 8118, 9050, 9150];
const LONGEST_CREDENTIAL: usize = 255;
const FORM: &str = "write it like http://proxy.example:3128 or socks5://USER:PASSWORD@127.0.0.1:1080, \
                    with %2F, %3F, %23 and %25 for / ? # and % in a password";

#[derive(Clone, PartialEq, Eq)]
pub struct ProxyUrl {
    pub kind: ProxyKind,
    /// A name, `localhost` or one address.
    pub host: Host,
    pub port: u16,
    pub credentials: Option<(String, String)>,
}

impl FromStr for ProxyUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<ProxyUrl, String> {
        let text = text.trim();
        let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("http://{text}")) };
        let url = url.map_err(|error| format!("{error}; {FORM}"))?;
        let (kind, usual_port) = match url.scheme() {
            "http" => (ProxyKind::Http, 80),
            "socks5" | "socks5h" | "socks" => (ProxyKind::Socks5, 1080),
            "https" => return Err("weir speaks no TLS to a proxy; write http://, which carries https too".into()),
            "socks4" | "socks4a" => {
                return Err("weir speaks no SOCKS4; write socks5://, which most such proxies take".into());
            }
            _ => return Err(format!("unknown kind of proxy; {FORM}")),
        };
        if url.path().ends_with(".pac") || url.path().ends_with("/wpad.dat") {
            return Err("weir runs no auto-configuration script; give the proxy that the script names".into());
        }
        if !["", "/"].contains(&url.path()) || url.query().is_some() || url.fragment().is_some() {
            return Err(format!("a proxy has no path; {FORM}"));
        }
        let host = url.host_str().and_then(|host| host.parse().ok());
        let host = host.filter(|host| !matches!(host, Host::Any | Host::Below(_)));
        let port = Some(url.port().unwrap_or(usual_port)).filter(|&port| port != 0);
        let (host, port) = host.zip(port).ok_or_else(|| format!("that is no host and port; {FORM}"))?;

        let (user, password) = (unescape(url.username())?, unescape(url.password().unwrap_or_default())?);
        if kind == ProxyKind::Http && user.contains(':') {
            return Err("an HTTP proxy's user cannot have a colon; write USER:PASSWORD with a plain one".into());
        }
        let credentials = (!user.is_empty() || !password.is_empty()).then_some((user, password));
        Ok(ProxyUrl { kind, host, port, credentials })
    }
}

fn unescape(text: &str) -> Result<String, String> {
    let text = percent_encoding::percent_decode_str(text).decode_utf8().ok();
    let text = text.filter(|text| text.len() <= LONGEST_CREDENTIAL).map(String::from);
    text.ok_or_else(|| {
        format!("a user or a password is at most {LONGEST_CREDENTIAL} bytes of UTF-8; write %25 for a %")
    })
}

/// Each of [`VARIABLES`] that is set, with its value.
pub fn from_environment() -> impl Iterator<Item = (&'static str, String)> {
    let set =
        VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned())));
    set.filter(|(_, value)| !value.trim().is_empty())
}

/// The rules for a value of `NO_PROXY`, and the entries that could not be read.
pub fn exceptions(text: &str) -> (Vec<Rule>, Vec<&str>) {
    let (mut rules, mut unread) = (Vec::new(), Vec::new());
    let entries = text.split(|c: char| c.is_whitespace() || ",;|\"'".contains(c));
    for entry in entries.filter(|entry| !entry.is_empty()) {
        let Some(rule) = exception(entry) else {
            unread.push(entry);
            continue;
        };
        // A name stands for those below it too.
        if let Host::Name(name) = &rule.host {
            rules.push(Rule { host: Host::Below(name.clone()), ..rule.clone() });
        }
        rules.push(rule);
    }
    rules.sort_unstable();
    rules.dedup();
    (rules, unread)
}

fn exception(entry: &str) -> Option<Rule> {
    let entry = entry.split_once("://").map_or(entry, |(_, rest)| rest).trim_end_matches('/');
    let fixed = entry.trim_end_matches(".*");
    let spelt = match (entry.parse::<ipnet::IpNet>(), fixed.split('.').count()) {
        (Ok(net), _) => net.trunc().to_string(),
        (_, octets @ ..4) if fixed != entry => format!("{fixed}{}/{}", ".0".repeat(4 - octets), 8 * octets),
        _ if entry == "*" || entry.starts_with("*.") => entry.into(),
        _ => entry.strip_prefix(['.', '*']).unwrap_or(entry).into(),
    };
    spelt.parse().ok()
}

/// Whoever may reach a proxy may reach all that it does, so a rule that opens one gets a warning.
pub fn warning(policy: &Policy) -> Option<String> {
    let Some(Allow::Only(rules)) = &policy.allow else { return None };
    warning_among(
        rules,
        &from_environment().filter_map(|(name, url)| Some((name, url.parse().ok()?))).collect::<Vec<_>>(),
    )
}

fn warning_among(rules: &[Rule], known: &[(&str, ProxyUrl)]) -> Option<String> {
    rules.iter().filter(|rule| matches!(rule.service, Service::All | Service::Tcp)).find_map(|rule| {
        let is_usual = rule.ports.iter().any(|(first, last)| first == last && USUAL_PORTS.contains(first));
        let (what, flag) = match known.iter().find(|(_, proxy)| opens(rule, proxy)) {
            Some((variable, _)) => (format!("the proxy of {variable}"), "--proxy env"),
            None if is_usual => ("a usual port of proxies".into(), "--proxy URL"),
            None => return None,
        };
        Some(format!(
            "the rule {rule} opens {what}, and a proxy can lead anywhere; use `weir run {flag}` in its place, so that the rules come first"
        ))
    })
}

fn opens(rule: &Rule, proxy: &ProxyUrl) -> bool {
    let contains = |net, length, ip: IpAddr| ipnet::IpNet::new(net, length).is_ok_and(|net| net.contains(&ip));
    let has_host = match (&rule.host, &proxy.host) {
        (Host::Below(parent), Host::Name(name)) => name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.')),
        (&Host::Net(net, length), &Host::Net(ip, _)) => contains(net, length, ip),
        (Host::Localhost, Host::Net(ip, _)) | (Host::Net(ip, _), Host::Localhost) => ip.is_loopback(),
        (one, other) => one == other,
    };
    has_host && (rule.ports.is_empty() || rule.ports.iter().any(|&(first, last)| (first..=last).contains(&proxy.port)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lists::show;

    #[test]
    fn a_url_has_a_kind_a_place_and_credentials() {
        for (text, kind, place, credentials) in [
            ("Proxy.Test:3128", ProxyKind::Http, "proxy.test 3128", None),
            (" HTTP://me:p%40ss%3A%2F@192.0.2.2/\r\n", ProxyKind::Http, "192.0.2.2 80", Some(("me", "p@ss:/"))),
            ("http://corp%5Cme@proxy.test", ProxyKind::Http, "proxy.test 80", Some(("corp\\me", ""))),
            ("socks5h://me@corp:pw@[2001:db8::1]:9", ProxyKind::Socks5, "2001:db8::1 9", Some(("me@corp", "pw"))),
            ("socks5://LOCALHOST", ProxyKind::Socks5, "localhost 1080", None),
        ] {
            let url: ProxyUrl = text.parse().unwrap();
            assert_eq!((url.kind, format!("{} {}", url.host, url.port).as_str()), (kind, place));
            assert_eq!(url.credentials.as_ref().map(|(user, password)| (&**user, &**password)), credentials);
        }
    }

    #[test]
    fn a_mistake_is_named_without_the_password() {
        for (text, cause) in [
            ("https://me:secret@proxy.test", "no TLS"),
            ("socks4://proxy.test", "socks5://"),
            ("secret://proxy.test", "unknown kind"),
            ("http://wpad.test/proxy.pac", "script"),
            ("http://me:secret/1@proxy.test", "%2F"),
            ("http://me:1#secret@proxy.test", "%23"),
            ("http://me:secret%ff@proxy.test", "UTF-8"),
            (&format!("socks5://me:{}@proxy.test", "secret".repeat(43)), "255"),
            ("http://me%3Asecret@proxy.test", "colon"),
            ("socks5://proxy.test:0", "no host and port"),
            ("", "write it like"),
        ] {
            let error = text.parse::<ProxyUrl>().err().unwrap();
            assert!(error.contains(cause) && !error.contains("secret"), "{text}: {error}");
        }
    }

    #[test]
    fn no_proxy_is_read_in_its_common_spellings() {
        for (text, rules) in [
            ("A.test, .a.test;*a.test http://a.test/", "a.test *.a.test"),
            ("*.a.test,,b.test:8080", "b.test:8080 *.a.test *.b.test:8080"),
            ("localhost,127.0.0.1/8,::1,[::1]", "localhost 127.0.0.0/8 ::1"),
            ("10.*,192.168.*.*", "10.0.0.0/8 192.168.0.0/16"),
            ("*", "*"),
        ] {
            let (read, unread) = exceptions(text);
            assert_eq!((show(&read).replace('\n', " ").trim_end(), unread), (rules, vec![]));
        }
        assert_eq!(exceptions("<local>,a*b,."), (vec![], vec!["<local>", "a*b", "."]));
    }

    #[test]
    fn a_rule_that_opens_a_proxy_gets_a_warning() {
        let known =
            [("http_proxy", "p.corp.test:8080".parse().unwrap()), ("all_proxy", "127.0.0.1:7".parse().unwrap())];
        let warning = |rule: &str| warning_among(&[rule.parse().unwrap()], &known).unwrap_or_default();
        for rule in ["p.corp.test", "*.corp.test:8000-9000/tcp", "localhost:7", "127.0.0.0/8"] {
            assert!(warning(rule).contains("--proxy env"), "{rule}");
        }
        assert!(warning("a.test:443,3128").contains("--proxy URL"));
        for rule in ["p.corp.test:443", "*.orp.test", "p.corp.test/udp", "a.test", "a.test:1000-4000", "localhost:8080"]
        {
            assert_eq!(warning(rule), "");
        }
    }
}
