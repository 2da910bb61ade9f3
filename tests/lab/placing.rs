//! More vocabulary: looking at the tree, and at where flows are in it.

use serde_json::{Value, json};

use crate::scene::{Line, Peer, Scene, assert_one_message, eventually};
use crate::server::parse;

/// The ordinary user's shared server.
pub const SHARED_SOCKET: &str = "/run/user/1000/netweir/shared.sock";

/// So many bytes would outlast a test's patience at [`CRAWL`].
pub const TOO_MUCH: u32 = 10_000_000;
pub const CRAWL: &str = "256kbit";

impl Scene {
    /// The entries that `weir COMMAND --json` lists under `key`.
    #[track_caller]
    pub fn listed(&self, command: &str, key: &str) -> Vec<Value> {
        serde_json::from_value(self.json(command)[key].take()).unwrap()
    }

    /// One VIF, as `weir vif ls` shows it.
    #[track_caller]
    pub fn vif(&self, path: &str) -> Value {
        self.listed(&format!("vif ls {path}"), "vifs").remove(0)
    }

    /// The paths of all VIFs, sorted.
    #[track_caller]
    pub fn paths(&self) -> Vec<String> {
        let mut paths: Vec<_> =
            self.listed("vif ls", "vifs").iter().map(|vif| vif["path"].as_str().unwrap().to_owned()).collect();
        paths.sort();
        paths
    }

    /// The only flow with this remote port.
    #[track_caller]
    pub fn flow_to(&self, port: u16) -> Value {
        let mut flows = self.listed("flows", "flows");
        flows.retain(|flow| flow["remote"].as_str().unwrap().ends_with(&format!(":{port}")));
        assert_eq!(flows.len(), 1, "flows to port {port}: {flows:#?}");
        flows.remove(0)
    }

    /// Connects `client` to a new server on this port of far, and returns the server.
    #[track_caller]
    pub fn server_on(&self, port: u16, client: &mut Peer) -> Peer {
        let mut server = self.far_peer();
        server.does(&format!("listen $REMOTE {port}"));
        client.does(&format!("connect $REMOTE {port}"));
        server.answers("accept", "$HOST");
        client.talks_with(&mut server);
        server
    }

    /// Waits until the servers have so many guests in all.
    #[track_caller]
    pub fn await_guests(&self, count: usize) {
        eventually(&format!("there are {count} guests"), || {
            let servers = self.listed("ls", "servers");
            servers.iter().map(|server| server["guests"].as_array().unwrap().len()).sum::<usize>() == count
        });
    }
}

impl Line {
    /// Requires that a control command fails, with one message that has these words.
    #[track_caller]
    pub fn fails_with(self, words: &str) {
        let finished = self.outcome();
        assert_eq!((finished.status.code(), &*finished.stdout), (Some(1), ""), "{finished:#?}");
        assert_one_message(&finished, words);
    }

    /// Requires success without a word.
    #[track_caller]
    pub fn runs_silently(self) {
        let finished = self.outcome();
        assert!(finished.status.success() && finished.stdout.is_empty() && finished.stderr.is_empty(), "{finished:#?}");
    }

    /// Starts a line that ends in `weir serve`, and waits until that serves. Its messages are the peer's answers.
    #[track_caller]
    pub fn serving(self) -> Peer {
        let mut serve = self.start();
        let first = serve.answer();
        assert!(first.starts_with("weir: serving at "), "{first}");
        serve
    }
}

impl Peer {
    /// Requires that a shell line, run as the peer's child, fails with these words from `weir`.
    #[track_caller]
    pub fn cannot(&mut self, line: &str, words: &str) {
        let answer = self.ask(&format!("sh {line}"));
        assert!(answer.starts_with("failed: weir: ") && answer.contains(words), "`{line}` gave: {answer}");
    }

    /// Sends a request of the protocol, and returns the answer.
    #[track_caller]
    pub fn requests(&mut self, socket: &str, mut request: Value) -> Value {
        request["version"] = json!(1);
        parse(&self.ask(&format!("request {socket} {request}")))
    }
}
