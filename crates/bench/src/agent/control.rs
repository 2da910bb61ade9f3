//! Calls to the shared server: on one connection, or through its files.

use crate::clock;
use anyhow::{Context, Error, Result, bail};
use netweir_control::protocol::{Envelope, Request, Response, VERSION};
use netweir_control::registry;
use serde::de::IgnoredAny;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(10);

/// The seconds from writing each call until its answer is read.
pub fn time(calls: Vec<Request>) -> Result<Vec<f64>> {
    let socket = registry::shared_socket().map_err(Error::msg)?;
    let stream = UnixStream::connect(socket).context("cannot reach the shared server")?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut answers = BufReader::new(&stream);
    let call = |request| {
        let line = serde_json::to_string(&Envelope { version: VERSION, request })? + "\n";
        let (mut answer, start) = (String::new(), clock::now());
        (&stream).write_all(line.as_bytes())?;
        answers.read_line(&mut answer).context("the server does not answer")?;
        let seconds = clock::now() - start;
        match serde_json::from_str::<Response<IgnoredAny>>(&answer).context("cannot read the server's answer")? {
            Response::Ok(_) => Ok(seconds),
            Response::Error(message) => bail!(message),
        }
    };
    calls.into_iter().map(call).collect()
}

pub fn time_writes(path: &str, texts: &[String]) -> Result<Vec<f64>> {
    let write = |text| {
        let start = clock::now();
        std::fs::write(path, text).with_context(|| format!("cannot write {path}")).map(|()| clock::now() - start)
    };
    texts.iter().map(write).collect()
}
