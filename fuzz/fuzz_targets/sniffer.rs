//! The same names are found at the same places however a stream is split, and from any stored state.
#![no_main]

use netweir_flow::sniff::{Found, Sniffer};
use zerocopy::FromBytes;

fn names(mut sniffer: Sniffer, stream: &[u8], each: usize) -> Vec<(usize, Option<String>)> {
    let (mut names, mut offset) = (Vec::new(), 0);
    while offset < stream.len() {
        let piece = &stream[offset..stream.len().min(offset + each)];
        let (taken, found) = sniffer.feed(piece);
        offset += taken;
        match found {
            Found::More => assert_eq!(taken, piece.len()),
            Found::Host => {
                assert!((1..=253).contains(&sniffer.host().len()));
                names.push((offset, Some(sniffer.host().into())));
            }
            Found::Unreadable => return [names, vec![(offset, None)]].concat(),
        }
    }
    names
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for (start, stream) in [(Sniffer::default(), bytes)].into_iter().chain(Sniffer::read_from_prefix(bytes).ok()) {
        let whole = names(start, stream, stream.len());
        for each in [1, 2 + stream.len() % 7] {
            assert_eq!(names(start, stream, each), whole);
        }
    }
});
