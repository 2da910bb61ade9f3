//! Enough HTTP for one page: one request a connection.
//!
//! No socket blocks. Clients that are given the page and all others have separate room, and a
//! newcomer replaces the idlest of its kind, so slow clients cannot keep a scraper out.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::convert::Infallible;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::rc::Rc;
use std::time::{Duration, Instant};

pub struct Limits {
    request_bytes: usize,
    /// For sending the request, and again for taking the answer.
    time: Duration,
    waiting: usize,
    /// Few, because each may hold a page of several megabytes.
    receiving: usize,
}

pub const LIMITS: Limits = Limits { request_bytes: 8 << 10, time: Duration::from_secs(10), waiting: 64, receiving: 8 };

enum Phase {
    Asking(Vec<u8>),
    Receiving {
        answer: Rc<Answer>,
        sent: usize,
        end: usize,
    },
    /// Closing with bytes unread would reset the connection, and could lose the answer.
    Leaving,
    Gone,
}

struct Answer {
    text: String,
    head: usize,
}

impl Answer {
    fn new(status: &str, body: &str) -> Rc<Answer> {
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        Rc::new(Answer { head: head.len(), text: head + body })
    }
}

struct Connection {
    stream: TcpStream,
    phase: Phase,
    deadline: Instant,
    active: Instant,
}

impl Connection {
    fn is_receiving(&self) -> bool {
        matches!(self.phase, Phase::Receiving { .. })
    }

    /// Makes one read or write.
    fn advance(&mut self, limits: &Limits, page: &mut impl FnMut() -> Rc<Answer>) -> io::Result<()> {
        let mut buffer = [0; 4096];
        match &mut self.phase {
            Phase::Receiving { answer, sent, end } => {
                *sent += self.stream.write(&answer.text.as_bytes()[*sent..*end])?;
                if sent == end {
                    self.stream.shutdown(Shutdown::Write)?;
                    self.phase = Phase::Leaving;
                }
            }
            phase => match (self.stream.read(&mut buffer)?, phase) {
                (0, phase) => *phase = Phase::Gone,
                (length, Phase::Asking(request)) => {
                    request.extend(&buffer[..length]);
                    if let Some(answer) = answer(request, limits, page) {
                        let end = if request.starts_with(b"HEAD ") { answer.head } else { answer.text.len() };
                        self.phase = Phase::Receiving { answer, sent: 0, end };
                        self.deadline = Instant::now() + limits.time;
                    }
                }
                _ => {}
            },
        }
        self.active = Instant::now();
        Ok(())
    }
}

/// `None` while the request is incomplete.
fn answer(request: &[u8], limits: &Limits, page: &mut impl FnMut() -> Rc<Answer>) -> Option<Rc<Answer>> {
    let text = String::from_utf8_lossy(&request[..request.len().min(limits.request_bytes)]);
    if !text.contains("\n\r\n") && !text.contains("\n\n") {
        let too_long = || Answer::new("431 Request Header Fields Too Large", "the request is too long\n");
        return (request.len() >= limits.request_bytes).then(too_long);
    }
    Some(match text.lines().next()?.split(' ').collect::<Vec<_>>()[..] {
        [method, target, "HTTP/1.0" | "HTTP/1.1"] => match (method, target.split('?').next()) {
            ("GET" | "HEAD", Some("/metrics")) => page(),
            (_, Some("/metrics")) => Answer::new("405 Method Not Allowed", "use GET\n"),
            _ => Answer::new("404 Not Found", "the only page is /metrics\n"),
        },
        _ => Answer::new("400 Bad Request", "this is not HTTP/1; ask like `GET /metrics HTTP/1.1`\n"),
    })
}

/// Waits for something to do. Gives whether the listener, and then each connection, is ready.
fn wait(listener: &TcpListener, connections: &[Connection]) -> io::Result<Vec<bool>> {
    let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
    watched.extend(connections.iter().map(|connection| {
        PollFd::new(&connection.stream, if connection.is_receiving() { PollFlags::OUT } else { PollFlags::IN })
    }));
    let first = connections.iter().map(|connection| connection.deadline).min();
    let time = first.and_then(|first| Timespec::try_from(first.saturating_duration_since(Instant::now())).ok());
    rustix::io::retry_on_intr(|| poll(&mut watched, time.as_ref()))?;
    Ok(watched.iter().map(|watched| !watched.revents().is_empty()).collect())
}

fn make_room(connections: &mut Vec<Connection>, limits: &Limits) {
    connections.sort_by_key(|connection| std::cmp::Reverse(connection.active));
    let mut room = [limits.waiting, limits.receiving];
    connections.retain(|connection| {
        let room = &mut room[usize::from(connection.is_receiving())];
        room.checked_sub(1).map(|left| *room = left).is_some()
    });
}

/// Serves `page` at `/metrics`, or its error with status 503.
pub fn serve(
    listener: &TcpListener,
    limits: &Limits,
    page: impl Fn() -> Result<String, String>,
) -> io::Result<Infallible> {
    listener.set_nonblocking(true)?;
    let mut connections = Vec::new();
    loop {
        let ready = wait(listener, &connections)?;
        // Taken before the page, whose time is not the clients' fault.
        let now = Instant::now();
        let mut made = None;
        let mut page_once = || {
            Rc::clone(made.get_or_insert_with(|| match page() {
                Ok(page) => Answer::new("200 OK", &page),
                Err(error) => Answer::new("503 Service Unavailable", &format!("{error}\n")),
            }))
        };
        for (connection, _) in connections.iter_mut().zip(&ready[1..]).filter(|(_, ready)| **ready) {
            if connection.advance(limits, &mut page_once).is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                connection.phase = Phase::Gone;
            }
        }
        connections.retain(|connection| connection.deadline > now && !matches!(connection.phase, Phase::Gone));
        if ready[0] {
            // Half of the room, so that each is read before it can be replaced.
            for _ in 0..limits.waiting / 2 {
                match listener.accept().and_then(|(stream, _)| stream.set_nonblocking(true).map(|()| stream)) {
                    Ok(stream) => {
                        let (active, phase) = (Instant::now(), Phase::Asking(Vec::new()));
                        connections.push(Connection { stream, phase, deadline: active + limits.time, active });
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    // Out of descriptors, the listener stays ready.
                    Err(_) => std::thread::sleep(Duration::from_millis(2)),
                }
            }
        }
        make_room(&mut connections, limits);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::SocketAddr;

    const GET: &str = "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n";
    /// So that a test cannot pass by waiting for slow clients to time out.
    const PATIENT: Limits = Limits { time: Duration::from_secs(3600), ..LIMITS };

    fn start(limits: Limits, page: Result<String, String>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || serve(&listener, &limits, || page.clone()));
        address
    }

    fn send(address: SocketAddr, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn ask(address: SocketAddr, request: &str) -> String {
        io::read_to_string(send(address, request)).unwrap()
    }

    #[test]
    fn each_request_gets_its_status() {
        let address = start(PATIENT, Ok("up 1\n".into()));
        for (request, status, end) in [
            (GET, "200", "\r\n\r\nup 1\n"),
            ("GET /metrics?a=b HTTP/1.0\n\n", "200", "up 1\n"),
            ("HEAD /metrics HTTP/1.1\r\n\r\n", "200", "\r\n\r\n"),
            ("GET / HTTP/1.1\r\n\r\n", "404", "/metrics\n"),
            (&format!("POST /metrics HTTP/1.1\r\n\r\n{}", "a".repeat(50_000)), "405", "GET\n"),
            ("é\r\n\r\n", "400", "\n"),
            (&format!("GET /{}", "a".repeat(50_000)), "431", "long\n"),
        ] {
            let answer = ask(address, request);
            assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")) && answer.ends_with(end), "{answer}");
        }
    }

    #[test]
    fn a_silent_server_is_unavailable() {
        let answer = ask(start(PATIENT, Err("the server is not running".into())), GET);
        assert!(answer.starts_with("HTTP/1.1 503 ") && answer.ends_with("not running\n"), "{answer}");
    }

    #[test]
    fn slow_clients_do_not_keep_a_scraper_out() {
        let page = "up 1\n".repeat(2_000_000);
        let address = start(PATIENT, Ok(page.clone()));
        let _mute: Vec<_> = (0..LIMITS.waiting + 9).map(|_| send(address, "GET /met")).collect();
        let deaf = |_| Some(send(address, GET)).filter(|stream| stream.peek(&mut [0]).is_ok());
        let _deaf: Vec<_> = (0..LIMITS.receiving + 2).map(deaf).collect();
        assert!(ask(address, GET).ends_with(&page));
    }

    #[test]
    fn an_unfinished_request_is_ended() {
        let address = start(Limits { time: Duration::from_millis(50), ..LIMITS }, Ok(String::new()));
        assert_eq!(ask(address, ""), "");
    }
}
