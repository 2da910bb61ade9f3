//! The benchmark's end of the conversation with one agent.

use crate::agent::Request;
use crate::agent::programs::{finish, last_line};
use crate::clock;
use anyhow::{Context, Result, anyhow};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write, read_to_string};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

/// Requests bound themselves; this catches an agent that is stuck.
const PATIENCE: Duration = Duration::from_secs(90);
const START_LIMIT: Duration = Duration::from_secs(10);
const EXIT_LIMIT: f64 = 2.0;

pub struct Session {
    child: Child,
    answers: Receiver<String>,
    stderr: File,
}

impl Session {
    /// Starts a command that ends up running an agent.
    pub fn start(mut command: Command) -> Result<Self> {
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut child = command.spawn().context("cannot start a process in the lab")?;
        let stdout = child.stdout.take().expect("stdout is piped");
        let (sender, answers) = channel();
        std::thread::spawn(move || {
            // Some peers print notices to the output that they share with their guest.
            let lines = BufReader::new(stdout).lines().map_while(Result::ok);
            lines.filter(|line| line.starts_with('{')).try_for_each(|line| sender.send(line))
        });
        let mut session = Self { child, answers, stderr };
        session.answer_within::<()>(START_LIMIT)?;
        Ok(session)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.begin(request)?;
        self.answer()
    }

    /// [`Self::ask`], for requests that answer with nothing.
    pub fn tell(&mut self, request: Request) -> Result<()> {
        self.ask(request)
    }

    /// Sends a request without waiting, so that several agents can work at once.
    pub fn begin(&mut self, request: Request) -> Result<()> {
        let line = serde_json::to_string(&request)? + "\n";
        let stdin = self.child.stdin.as_mut().expect("stdin is piped");
        stdin.write_all(line.as_bytes()).map_err(|_| self.failure("ended early"))
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.answer_within(PATIENCE)
    }

    fn answer_within<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T> {
        match self.answers.recv_timeout(limit) {
            Ok(line) => serde_json::from_str::<Result<T, String>>(&line)?.map_err(|error| anyhow!(error)),
            Err(RecvTimeoutError::Timeout) => Err(self.failure(&format!("no answer in {limit:?}"))),
            Err(RecvTimeoutError::Disconnected) => Err(self.failure("ended early")),
        }
    }

    /// Adds what the process last complained of.
    fn failure(&mut self, what: &str) -> anyhow::Error {
        let stderr = self.stderr.rewind().and_then(|()| read_to_string(&self.stderr));
        anyhow!("{what}: {}", last_line(&stderr.unwrap_or_default()))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        // Whatever survives this ends with the lab.
        let _ = finish(&mut self.child, clock::now() + EXIT_LIMIT);
    }
}
