//! A child process that can be talked to in lines, and never waited on for ever.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long to wait for something that should take a few seconds at most.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A running command, with pipes on its three standard descriptors.
///
/// Dropping it closes its input. A program in a lab that does not end then, ends
/// with the lab.
pub struct Process {
    child: Child,
    description: String,
    lines: Receiver<String>,
    stderr: Arc<Mutex<Vec<u8>>>,
    stderr_reader: JoinHandle<()>,
}

/// What a command left behind.
#[derive(Debug)]
pub struct Finished {
    /// The command line, for messages.
    pub command: String,
    /// How it ended.
    pub status: ExitStatus,
    /// The output that [`Process::read_line`] had not taken.
    pub stdout: String,
    /// All of its standard error.
    pub stderr: String,
}

impl Finished {
    /// Turns any status but 0 into an error that shows the output.
    pub fn succeeded(self) -> io::Result<Self> {
        if self.status.success() {
            return Ok(self);
        }
        Err(io::Error::other(format!(
            "`{}` ended with {}\nstdout: {}\nstderr: {}",
            self.command, self.status, self.stdout, self.stderr
        )))
    }
}

impl Process {
    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let description = describe(command);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(|error| {
                let program = command.get_program().display();
                io::Error::new(error.kind(), format!("cannot start {program}: {error}"))
            })?;

        let mut output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut line = Vec::new();
            while let Ok(1..) = output.read_until(b'\n', &mut line) {
                let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
                line.clear();
            }
        });

        let mut errors = child.stderr.take().expect("stderr is piped");
        let stderr = Arc::new(Mutex::new(Vec::new()));
        let collected = Arc::clone(&stderr);
        let stderr_reader = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = errors.read(&mut buffer) {
                let mut collected = collected.lock().unwrap_or_else(PoisonError::into_inner);
                collected.extend_from_slice(&buffer[..length]);
            }
        });

        Ok(Self { child, description, lines, stderr, stderr_reader })
    }

    /// Runs `command` to its end with empty input, within [`PATIENCE`].
    pub fn run(command: &mut Command) -> io::Result<Finished> {
        Self::spawn(command)?.finish(PATIENCE)
    }

    /// The child's pid. For a command in a lab, that of its go-between.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The next line of output, without its newline.
    pub fn read_line(&mut self, limit: Duration) -> io::Result<String> {
        match self.lines.recv_timeout(limit) {
            Ok(line) => Ok(line.trim_end_matches('\n').to_owned()),
            Err(RecvTimeoutError::Timeout) => Err(self.error(io::ErrorKind::TimedOut, "printed no line in time")),
            Err(RecvTimeoutError::Disconnected) => {
                // Its last words are the likely explanation.
                self.wait_until(Instant::now() + Duration::from_secs(1))?;
                Err(self.error(io::ErrorKind::UnexpectedEof, "closed its output"))
            }
        }
    }

    /// Writes a short line to its input.
    pub fn write_line(&mut self, line: &str) -> io::Result<()> {
        let input = self.child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        input.write_all(format!("{line}\n").as_bytes())
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        let collected = self.stderr.lock().unwrap_or_else(PoisonError::into_inner);
        String::from_utf8_lossy(&collected).into_owned()
    }

    /// Closes its input, then waits until it has ended and nothing holds its
    /// output open.
    pub fn finish(&mut self, limit: Duration) -> io::Result<Finished> {
        drop(self.child.stdin.take());
        let deadline = Instant::now() + limit;
        let mut stdout = String::new();
        let closed = loop {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                break false;
            };
            match self.lines.recv_timeout(left) {
                Ok(line) => stdout += &line,
                Err(error) => break error == RecvTimeoutError::Disconnected,
            }
        };
        match self.wait_until(deadline)? {
            Some(status) if closed => {
                Ok(Finished { command: self.description.clone(), status, stdout, stderr: self.stderr() })
            }
            _ => Err(self.error(
                io::ErrorKind::TimedOut,
                &format!("did not end and close its output within {limit:?}\nstdout: {stdout}"),
            )),
        }
    }

    fn wait_until(&mut self, deadline: Instant) -> io::Result<Option<ExitStatus>> {
        loop {
            let status = self.child.try_wait()?;
            if status.is_some() && self.stderr_reader.is_finished() {
                return Ok(status);
            }
            if Instant::now() >= deadline {
                return Ok(None);
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn error(&self, kind: io::ErrorKind, what: &str) -> io::Error {
        let message = format!("`{}` {what}\nstderr: {}", self.description, self.stderr());
        io::Error::new(kind, message)
    }
}

/// The command line, without the words that only enter a lab.
fn describe(command: &Command) -> String {
    let mut words: Vec<_> =
        std::iter::once(command.get_program()).chain(command.get_args()).map(|word| word.to_string_lossy()).collect();
    while ["nsenter", "setpriv", "unshare"].contains(&&*words[0]) {
        match words.iter().position(|word| word == "--") {
            Some(end) if end + 1 < words.len() => drop(words.drain(..=end)),
            _ => break,
        }
    }
    words.join(" ")
}
