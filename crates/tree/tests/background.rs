//! A background stream on a simulated link with a bottomless queue.

use netweir_tree::{MILLISECOND, Sample, Yielding, bytes_in, time_of};

const BASE: u64 = 20 * MILLISECOND;
const TOLERANCE: u64 = 15 * MILLISECOND;

/// For each millisecond, with the link's rate and the queue that others cause: our own
/// queue in milliseconds, and the bytes that we delivered.
fn play(milliseconds: u64, link: impl Fn(u64) -> (u64, u64)) -> Vec<(u64, u64)> {
    let (mut stream, mut delivered) = (Yielding::default(), 0);
    let step = |now| {
        let (rate, others) = link(now);
        let round_trip = time_of(stream.window(), rate).max(BASE + others);
        let moved = bytes_in(MILLISECOND, rate).min(stream.window() * MILLISECOND / round_trip);
        delivered += moved;
        if stream.is_due(now * MILLISECOND) {
            stream.look(now * MILLISECOND, Sample { delivered, round_trip, base: BASE }, TOLERANCE);
        }
        ((round_trip - BASE - others) / MILLISECOND, moved)
    };
    (1..=milliseconds).map(step).collect()
}

#[test]
fn it_fills_the_link_and_keeps_the_queue_short_also_after_the_link_slows() {
    let steps = play(4000, |now| (if now < 2000 { 20_000_000 } else { 5_000_000 }, 0));
    for (range, bytes) in [(1000..1999, 2500), (2100..4000, 625)] {
        assert!(steps[range].iter().all(|&(queue, moved)| queue < 15 && moved == bytes));
    }
}

#[test]
fn it_gives_way_to_anothers_queue_and_comes_back() {
    let steps = play(6000, |now| (20_000_000, if (2000..4000).contains(&now) { 100 * MILLISECOND } else { 0 }));
    assert_eq!([1999 - 1, 3900, 5999].map(|now| steps[now].1), [2500, 25, 2500]);
}
