//! What a diverting program writes gives the same frames however it is split.
#![no_main]

// The reader is a module of the binary, and only its writing half needs these.
#[allow(dead_code)]
#[path = "../../src/divert/pcap.rs"]
mod pcap;
mod capture {
    pub mod pcapng {
        pub const ETHERNET: u16 = 1;
        pub const SNAPSHOT_LENGTH: u32 = 0;
    }
}

fn frames(stream: &[u8], each: usize) -> (Vec<Vec<u8>>, Option<String>) {
    let (mut reader, mut frames, mut waiting) = (pcap::Reader::default(), Vec::new(), Vec::new());
    for piece in stream.chunks(each) {
        waiting.extend(piece);
        let keep = |frame: &[u8]| {
            frames.push(frame.to_vec());
            true
        };
        match reader.read(&waiting, keep) {
            Ok(done) => drop(waiting.drain(..done)),
            Err(error) => return (frames, Some(error)),
        }
    }
    (frames, None)
}

libfuzzer_sys::fuzz_target!(|stream: &[u8]| assert_eq!(frames(stream, 1), frames(stream, usize::MAX)));
