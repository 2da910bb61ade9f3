//! `--proxy`.

use crate::output;
use netweir_control::proxies::{self, ProxyUrl};
use netweir_control::{Proxy, Uplink};
use netweir_sys::process;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

/// In any case. A program that obeyed them would ask for the proxy through the proxy.
const HIDDEN: [&str; 6] = ["http_proxy", "https_proxy", "ftp_proxy", "socks_proxy", "all_proxy", "no_proxy"];
/// For each of a proxy's addresses, if it has several.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_TRIED: usize = 4;

/// From a URL or `env`, and `NO_PROXY`.
pub fn settle(text: &str, uplink: &Uplink) -> Result<Proxy, String> {
    let (origin, url) = match text.trim().eq_ignore_ascii_case("env") {
        true => proxies::from_environment().next().ok_or(
            "--proxy env: none of https_proxy, http_proxy and all_proxy is set; export one, or give the proxy's URL",
        )?,
        false => ("--proxy", text.into()),
    };
    let url: ProxyUrl = url.parse().map_err(|cause| format!("{origin}: {cause}"))?;
    let exceptions = ["no_proxy", "NO_PROXY"].into_iter().filter_map(std::env::var_os).find(|text| !text.is_empty());
    let exceptions = exceptions.unwrap_or_default().to_string_lossy().into_owned();
    let (direct, unread) = proxies::exceptions(&exceptions);
    if let Some(first) = unread.first() {
        output::say(&format!(
            "NO_PROXY has {first:.80}, which is no host, domain or network and so exempts nothing; write it like example.org or 10.0.0.0/8"
        ));
    }
    let proxy = Proxy { kind: url.kind, address: locate(&url, uplink)?, credentials: url.credentials, direct };
    match serde_json::to_vec(&proxy).is_ok_and(|json| json.len() <= Proxy::LONGEST) {
        true => Ok(proxy),
        false => Err(format!("NO_PROXY makes more than {} bytes of rules; use domains and networks", Proxy::LONGEST)),
    }
}

fn locate(url: &ProxyUrl, uplink: &Uplink) -> Result<SocketAddr, String> {
    let host = url.host.to_string();
    let found = (host.as_str(), url.port).to_socket_addrs();
    let mut addresses: Vec<_> = found
        .map_err(|error| format!("cannot find the proxy {host}: {error}; check its name, or give its address"))?
        .collect();
    addresses.retain(|it| it.ip().is_loopback() || uplink.source.is_none_or(|source| source.is_ipv6() == it.is_ipv6()));
    // Our own connections would not keep to a pinned way out.
    let tried = if addresses.len() > 1 && !uplink.is_pinned() { MOST_TRIED } else { 0 };
    let listening = addresses.iter().take(tried).find(|address| TcpStream::connect_timeout(address, PATIENCE).is_ok());
    let chosen = listening.or(addresses.first()).copied();
    chosen.ok_or_else(|| format!("the proxy {host} cannot be reached from --source; give both in one IP version"))
}

/// In the guest, before its command.
pub fn hide_variables() {
    let names = std::env::vars_os().map(|(name, _)| name);
    names
        .filter(|name| HIDDEN.iter().any(|hidden| name.eq_ignore_ascii_case(hidden)))
        .for_each(process::remove_variable);
}
