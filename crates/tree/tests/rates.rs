//! Rates and turns under simulated time.

use netweir_tree::{Allowance, Direction, Framing, MILLISECOND, Path, SECOND, Turns, Vif, VifId};

/// A chain of VIFs with these upward ceilings, the root first.
fn chain(rates: &[Option<u64>]) -> Vec<Vif> {
    let vif = |(rate, index): (&Option<u64>, u32)| {
        let vif = Vif::default();
        vif.parent.set(VifId(index.saturating_sub(1)));
        vif.lanes[Direction::Up].ceiling.set_rate(*rate);
        vif
    };
    rates.iter().zip(0..).map(vif).collect()
}

/// The bits that a greedy stream gets from `start` to `end`, if each wake-up is `late`.
fn greedy(path: &Path, start: u64, end: u64, late: u64) -> u64 {
    let (framing, mut now, mut bits) = (Framing::new(false), start, 0);
    while now < end {
        match path.allowance(now) {
            Allowance::NotBefore(time) => now = time + late,
            Allowance::Bytes(bytes) => {
                let load = framing.stream(framing.stream_payload(bytes));
                path.charge(now, load);
                bits += 8 * load.bytes;
            }
        }
    }
    bits
}

#[test]
fn a_ceiling_gives_its_rate_even_if_we_wake_late() {
    for rate in [256_000, 1_000_000, 8_000_000, 1_000_000_000, 100_000_000_000] {
        for late in [0, 60_000, 15 * MILLISECOND] {
            let vifs = chain(&[Some(rate)]);
            let path = Path::resolve(&vifs, VifId::ROOT, Direction::Up);
            let permille = greedy(&path, SECOND, 101 * SECOND, late) * 10 / rate;
            assert_eq!(permille, 1000, "{rate} bit/s, {late} ns late");
        }
    }
}

#[test]
fn an_idle_hour_earns_only_twenty_milliseconds() {
    let vifs = chain(&[Some(120_000_000)]);
    let path = Path::resolve(&vifs, VifId::ROOT, Direction::Up);
    // And the turn of two milliseconds that begins now.
    assert_eq!(greedy(&path, 3600 * SECOND, 3600 * SECOND + 1, 0), 120_000 * 22);
}

#[test]
fn the_lowest_ceiling_on_the_way_holds_and_every_ancestor_counts() {
    let vifs = chain(&[Some(9_000_000), Some(3_000_000), None]);
    let path = Path::resolve(&vifs, VifId(2), Direction::Up);
    let bits = greedy(&path, SECOND, 101 * SECOND, 0);
    assert_eq!((path.rate(), bits / 300_000), (Some(3_000_000), 1000));
    assert!(vifs.iter().all(|vif| vif.lanes[Direction::Up].counters.bytes.get() == bits / 8));
    assert!(Path::resolve(&vifs, VifId(2), Direction::Down).is_free());
}

#[test]
fn woken_flows_go_first_and_cannot_starve_busy_ones() {
    let mut turns = Turns::default();
    "abc".chars().for_each(|flow| turns.again(flow));
    "XY".chars().for_each(|flow| turns.wake(flow));
    assert_eq!(std::iter::from_fn(|| turns.take()).collect::<String>(), "XaYbc");
}
