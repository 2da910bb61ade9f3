//! A light HTTP load, under which polling and timers show as CPU time.

use super::services::{PAGE_BYTES, PAGE_PATH};
use crate::clock;
use anyhow::{Result, ensure};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(2);

pub fn run(server: SocketAddr, per_second: u32, count: u32) -> Result<()> {
    let stream = TcpStream::connect_timeout(&server, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut reader = BufReader::new(&stream);
    let request = format!("GET {PAGE_PATH} HTTP/1.1\r\nHost: far\r\n\r\n");
    let start = clock::now();
    for index in 1..=count {
        (&stream).write_all(request.as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(reader.read_line(&mut head)? > 0, "the server closed the connection");
        }
        ensure!(head.starts_with("HTTP/1.1 200"), "the server answered {head:?}");
        reader.read_exact(&mut [0; PAGE_BYTES])?;
        clock::sleep_until(start + f64::from(index) / f64::from(per_second));
    }
    Ok(())
}
