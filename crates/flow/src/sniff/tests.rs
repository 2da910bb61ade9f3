use super::*;

const UNREADABLE: &str = "?";

/// Each name with its offset, then a fault if there is one.
fn events<'a>(sniffer: &mut Sniffer, pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<(usize, String)> {
    let (mut events, mut offset) = (Vec::new(), 0);
    for mut piece in pieces {
        while !piece.is_empty() {
            let (taken, found) = sniffer.feed(piece);
            (offset, piece) = (offset + taken, &piece[taken..]);
            match found {
                Found::More => assert!(piece.is_empty()),
                Found::Host => events.push((offset, sniffer.host().into())),
                Found::Unreadable => return [events, vec![(offset, UNREADABLE.into())]].concat(),
            }
        }
    }
    events
}

fn after(bytes: &[u8]) -> Sniffer {
    let mut sniffer = Sniffer::default();
    events(&mut sniffer, [bytes]);
    sniffer
}

/// The same at every split, and byte by byte.
fn names(bytes: &[u8]) -> Vec<String> {
    let whole = events(&mut Sniffer::default(), [bytes]);
    assert_eq!(events(&mut Sniffer::default(), bytes.chunks(1)), whole);
    for at in 0..bytes.len() {
        assert_eq!(events(&mut Sniffer::default(), [&bytes[..at], &bytes[at..]]), whole, "split at {at}");
    }
    whole.into_iter().map(|event| event.1).collect()
}

fn sized(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

fn server_names(names: &[&str]) -> Vec<u8> {
    let list: Vec<_> = names.iter().flat_map(|name| [vec![0], sized(2, name.as_bytes())].concat()).collect();
    [vec![0, 0], sized(2, &sized(2, &list))].concat()
}

fn hello(extensions: &[u8]) -> Vec<u8> {
    let lists = [sized(1, &[7; 32]), sized(2, &[0x13, 1]), sized(1, &[0]), sized(2, extensions)].concat();
    [vec![1], sized(3, &[&[3, 3][..], &[9; 32], &lists].concat())].concat()
}

fn records(kind: u8, bytes: &[u8], each: usize) -> Vec<u8> {
    bytes.chunks(each).flat_map(|piece| [vec![kind, 3, 1], sized(2, piece)].concat()).collect()
}

fn greeting(name: &str) -> Vec<u8> {
    records(22, &hello(&server_names(&[name])), 1000)
}

const PADDING: &[u8] = &[0, 21, 0, 3, 0, 0, 0];
const EARLY_DATA: &[u8] = &[0, 42, 0, 0];
const CHANGE_CIPHER_SPEC: &[u8] = &[20, 3, 3, 0, 1, 1];
const NEXT: &str = "GET / HTTP/1.1\r\nHost: next\r\n\r\n";

#[test]
fn a_hello_gives_every_name_in_records_of_any_size() {
    let extensions = [PADDING, &server_names(&["A.Test.", "b.test"]), PADDING, &server_names(&["2001:db8::1"])];
    for each in [1, 2, 7, 1000] {
        assert_eq!(names(&records(22, &hello(&extensions.concat()), each)), ["a.test", "b.test", "2001:db8::1"]);
    }
    assert!(names(&records(22, &hello(PADDING), 1000)).is_empty());
}

#[test]
fn what_servers_overlook_hides_no_hello() {
    let mut odd_version = greeting("a.test");
    odd_version[1] = 0;
    assert_eq!(names(&odd_version), ["a.test"]);
    for before in [&[21, 3, 1, 0, 2, 1, 90][..], &[22, 3, 1, 0, 0], CHANGE_CIPHER_SPEC] {
        assert_eq!(names(&[before, &greeting("a.test")].concat()), ["a.test"]);
    }
}

#[test]
fn a_second_hello_is_read_too() {
    let second = greeting("b.test");
    assert_eq!(names(&[&greeting("a.test"), CHANGE_CIPHER_SPEC, &second].concat()), ["a.test", "b.test"]);
    let eager = records(22, &hello(&[&server_names(&["a.test"]), EARLY_DATA].concat()), 1000);
    assert_eq!(names(&[eager, records(23, &[1; 50], 20), second].concat()), ["a.test", "b.test"]);
}

#[test]
fn a_handshake_that_goes_on_is_opaque() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        // TLS 1.2 resumes with an encrypted message, which may begin like a hello.
        let finished: Vec<_> = [1, 0].into_iter().chain((0..62).map(|_| random.u8(..))).collect();
        let stream = [&greeting("a.test"), CHANGE_CIPHER_SPEC, &records(22, &finished, 64), &[23]].concat();
        assert_eq!(after(&stream).opaque(), u64::MAX);
    }
    assert_eq!(after(&[greeting("a.test"), records(22, &[16, 0, 0, 0], 9)].concat()).opaque(), u64::MAX);
}

#[test]
fn a_malformed_hello_is_unreadable() {
    let whole = hello(&server_names(&["a.test"]));
    let interrupted = [records(22, &whole[..50], 99), records(23, &[0], 1), records(22, &whole[50..], 99)].concat();
    let overrun = records(22, &hello(&[0, 21, 0, 9, 0]), 99);
    let short_list = records(22, &hello(&[0, 0, 0, 6, 0, 3, 0, 0, 1, b'a']), 99);
    let long = greeting(&"a.".repeat(150));
    for stream in [interrupted, overrun, short_list, long, greeting("a.test\0.b.test"), greeting("a b")] {
        assert_eq!(names(&stream), [UNREADABLE]);
    }
}

#[test]
fn a_request_names_its_hosts_in_many_ways() {
    for (request, hosts) in [
        ("GET / HTTP/1.1\r\nAccept: */*\r\nhOsT:\t A.Test.:8080 \r\n\r\n", &["a.test"][..]),
        ("\r\n\nget  /a b  http/1.0\nHost:a\nHost : b\n\n", &["a", "b"]),
        ("GET / HTTP/1.1\r\nHost: [2001:DB8::1]:80\r\nX-Host: b\r\n\r\n", &["2001:db8::1"]),
        ("GET / HTTP/1.1\r\nHost:\r\n a\r\nX: 1\r\n 2\r\n Host: b\r\n\r\n", &["a", "b"]),
        ("GET http://me:pw@a:80/x?http://c HTTP/1.1\r\nHost: b\r\n\r\n", &["a", "b"]),
        ("GET /http://a HTTP/1.0\r\n\r\n", &[]),
        ("CONNECT a:443 HTTP/1.1\r\n\r\n", &["a"]),
        ("GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n", &[]),
        ("POST / HTTP/1.1\r\nContent-Length: 9\r\nContent-Length: 9\r\n\r\nHost: a\r\n\r\n", &[]),
        ("PUT / HTTP/1.1\r\nTransfer-Encoding: gzip, Chunked\r\n\r\nA;x=y\r\n\nHost: a\r\n\r\n1\nx\n0\r\n\r\n", &[]),
        ("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nHost: a\r\n\r\n", &["a"]),
    ] {
        assert_eq!(names(format!("{request}{NEXT}").as_bytes()), [hosts, &["next"]].concat(), "{request:?}");
    }
    assert_eq!([names(b"GET http://a/\r\n"), names(b"GET ftp://a/\r\n")], [["a"]; 2]);
    assert_eq!(names(&[&b"CONNECT a:443 HTTP/1.1\r\n\r\n"[..], &greeting("b")].concat()), ["a", "b"]);
}

#[test]
fn a_request_that_servers_could_read_in_two_ways_is_unreadable() {
    for rest in [
        "Host: a\r\n .b\r\n",
        "Host: a b\r\n",
        "Host: a:80@b\r\n",
        "X: 1\rHost: b\r\n",
        "Content-Length: 1\r\nContent-Length: 2\r\n",
        "Content-Length: +1\r\n",
        "Content-Length : 1\r\n",
        "Content-Length: 99999999999999999999\r\n",
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "Transfer-Encoding: chunked, gzip\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1;\nx",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nxy",
        "Transfer-Encoding: chunked\r\n\r\n10000000000000000\r\n",
        "\r\n\0",
    ] {
        assert_eq!(names(format!("POST / HTTP/1.1\r\n{rest}").as_bytes()).last().unwrap(), UNREADABLE, "{rest:?}");
    }
    for request in
        ["GET http://a\\@b/ HTTP/1.1\n", "GET / HTTP/1.1\rHost: a\n", "PUT / HTTP/1.0\nTransfer-Encoding: chunked\n\n"]
    {
        assert_eq!(names(request.as_bytes()).last().unwrap(), UNREADABLE, "{request:?}");
    }
}

#[test]
fn other_protocols_are_left_alone() {
    for stream in [
        &b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n"[..],
        b"EHLO a.test\r\nHost: b\r\n",
        b"GET key\r\n",
        b"*1\r\n$4\r\nPING\r\n",
        b"OPTIONS rtsp://a.test/ RTSP/1.0\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
    ] {
        assert!(names(stream).is_empty() && after(stream).opaque() == u64::MAX, "{}", stream.escape_ascii());
        assert!((0..stream.len()).all(|end| !after(&stream[..end]).is_in_first_head()));
    }
    for stream in [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0"[..], b"GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n\x81\x80"]
    {
        assert!(names(stream).is_empty() && after(stream).opaque() == u64::MAX, "{}", stream.escape_ascii());
    }
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..100_000 {
        let noise: [u8; 64] = std::array::from_fn(|_| random.u8(..));
        assert_eq!(events(&mut Sniffer::default(), [&noise[..]]), []);
    }
}

#[test]
fn a_body_can_be_skipped() {
    let mut sniffer = after(b"PUT / HTTP/1.1\r\nContent-Length: 5000000000\r\n\r\nab");
    assert_eq!(sniffer.opaque(), 4_999_999_998);
    sniffer.skip(4_999_999_998);
    assert_eq!((sniffer.opaque(), sniffer.feed(NEXT.as_bytes()).1, sniffer.host()), (0, Found::Host, "next"));
}

#[test]
fn the_last_byte_of_a_name_waits_for_the_verdict() {
    let (stream, mut sniffer) = (greeting("a.test"), Sniffer::default());
    assert_eq!(sniffer.feed(&stream), (stream.len() - 1, Found::Host));
    assert!(sniffer.is_in_first_head() && sniffer.is_in_head());
    assert_eq!(sniffer.feed(b"t"), (1, Found::More));
    assert!(!sniffer.is_in_first_head() && !sniffer.is_in_head());
}

#[test]
fn a_host_is_unjudged_until_its_line_ends() {
    let unjudged = |rest: &str| after(format!("GET / HTTP/1.1\r\n{rest}").as_bytes()).unjudged();
    assert_eq!(
        ["Host", "Host: ", "Host: ab", "Host: ab \r", "Host: ab\r\n", "X: ab"].map(unjudged),
        [0, 0, 2, 4, 0, 0]
    );
    assert_eq!(
        [&b"GET http://me@ab"[..], b"GET http://ab/", b"PLAY rtsp://ab"].map(|it| after(it).unjudged()),
        [2, 0, 0]
    );
    assert_eq!(names(b"POST HTTPS://a:1/"), ["a"]);
    assert_eq!(names(format!("GET / HTTP/1.1\r\nHost: {}", "a".repeat(300)).as_bytes()), [UNREADABLE]);
}

#[test]
fn only_the_first_head_is_the_first() {
    let place = |text: &str| Some(after(text.as_bytes())).map(|it| (it.is_in_head(), it.is_in_first_head())).unwrap();
    assert_eq!(
        [place(""), place("GET /"), place("GET / HTTP/1.1\r\nA")],
        [(false, false), (true, false), (true, true)]
    );
    assert_eq!([place(NEXT), place(&format!("{NEXT}GET / HTTP/1.1\r\n"))], [(false, false), (true, false)]);
}

#[test]
fn damaged_streams_and_states_do_no_harm() {
    let chunked = format!("PUT http://a/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n0\r\n\r\n{NEXT}");
    let samples = [[greeting("a.test"), greeting("b.test")].concat(), chunked.into_bytes()];
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..20_000 {
        let mut stream = samples[round % 2].clone();
        for _ in 0..random.usize(1..4) {
            let (at, from) = (random.usize(..stream.len()), random.usize(..stream.len()));
            stream[at] = if random.bool() { random.u8(..) } else { stream[from] };
        }
        let mut sniffer = after(&stream[..random.usize(..stream.len())]);
        for _ in 0..random.usize(..40) {
            sniffer.as_mut_bytes()[random.usize(..size_of::<Sniffer>())] = random.u8(..) >> random.u8(..8);
        }
        for start in [Sniffer::default(), sniffer] {
            let pieces = stream.chunks(random.usize(1..9));
            assert_eq!(events(&mut { start }, pieces), events(&mut { start }, [&stream[..]]));
        }
    }
}
