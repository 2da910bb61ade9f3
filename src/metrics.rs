//! `weir serve --metrics`: a server's counters, for Prometheus.

mod http;
mod text;

use netweir_control::protocol::{Request, Server, Stats, Vif};
use netweir_control::{Client, Error};
use std::net::TcpListener;

/// Serves `/metrics` from a new thread, for as long as the process lives.
pub fn spawn(listener: TcpListener, client: Client) {
    let serve = move || {
        let page = || scrape(&client).map_err(|error| error.to_string());
        let Err(error) = http::serve(&listener, &http::LIMITS, page);
        crate::output::say(&format!("cannot serve metrics any more: {error}; start `weir serve` again"));
    };
    if let Err(error) = std::thread::Builder::new().name("metrics".into()).spawn(serve) {
        crate::output::say(&format!("cannot start a thread for metrics: {error}; raise `ulimit -u`"));
    }
}

fn scrape(client: &Client) -> Result<String, Error> {
    let server: Server = client.ask(Request::Status)?;
    let vifs: Vec<Vif> = client.ask(Request::Vifs { path: None })?;
    let stats: Stats = client.ask(Request::Stats)?;
    Ok(text::page(&server, &vifs, &stats))
}
