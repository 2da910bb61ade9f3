//! More vocabulary: looking at a scene's only server, and harming it.

use std::{env, thread};

use serde_json::Value;

use crate::scene::{Peer, Scene};

/// A number from the environment.
pub fn setting(name: &str, default: u32) -> u32 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[track_caller]
pub fn parse(text: &str) -> Value {
    text.parse().unwrap_or_else(|error| panic!("{error}: {text:?}"))
}

/// Prints the server's log if the test fails.
pub struct LogOnFailure<'a>(pub &'a Scene);

impl Drop for LogOnFailure<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.0.lab.host("weir").arg("log").output();
            println!("{}", String::from_utf8_lossy(&log.map(|log| log.stdout).unwrap_or_default()));
        }
    }
}

impl Scene {
    /// A peer on the host that takes the steps of `havoc.py`.
    #[track_caller]
    pub fn havoc(&self) -> Peer {
        self.host(&format!("exec havoc.py {}", setting("WEIR_TEST_SEED", 1))).peer()
    }

    /// What `weir COMMAND --json` prints.
    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        parse(&self.host(&format!("weir {command} --json")).run())
    }

    /// The server, as `weir ls` shows it.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.json("ls")["servers"][0].take()
    }

    /// The server, as `weir stats` shows it.
    #[track_caller]
    pub fn stats(&self) -> Value {
        self.json("stats")["servers"][0].take()
    }

    #[track_caller]
    pub fn assert_logged(&self, words: &str) {
        let log = self.host("weir log").run();
        assert!(log.contains(words), "expected {words:?} in:\n{log}");
    }
}

impl Peer {
    /// Has `havoc.py` kill the process in this role, and waits for its successor.
    #[track_caller]
    pub fn kills(&mut self, role: &str) {
        let victim = self.number(&format!("pid {role}"));
        self.answers(&format!("kill {role}"), role);
        assert_ne!(self.number(&format!("pid {role}")), victim);
    }
}
