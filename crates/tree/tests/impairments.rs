//! Loss, delay, reordering, queues and traces under simulated time.

use netweir_tree::{BILLION, Direction, Line, Load, MILLISECOND, SECOND, Scheduler, Shape, Stage, Stages, Vif, VifId};
use std::cell::Cell;

const FULL: Load = Load { bytes: 1500, packets: 1 };

/// When each of `count` full packets leaves, if they come `gap` apart from time zero on.
fn fates(shape: Shape, trace: &[u32], count: u64, gap: u64) -> Vec<Option<u64>> {
    let (stored, trace) = ([Vif::default()], trace.iter().map(|&time| Cell::new(time)).collect::<Vec<_>>());
    let mut shape = shape;
    shape.trace.length = u32::try_from(trace.len()).unwrap();
    Scheduler::<()>::new(&stored, Direction::Up).set(0, VifId::ROOT, None, shape);
    let mut stages = Stages::new(&shape, &stored[0].lanes[0], &trace, 0);
    (0..count).map(|number| stages.pass(number * gap, FULL)).collect()
}

fn in_milliseconds(fates: Vec<Option<u64>>) -> Vec<i64> {
    fates.iter().map(|time| time.map_or(-1, |time| (time / MILLISECOND).cast_signed())).collect()
}

#[test]
fn loss_has_its_rate_and_repeats_by_seed() {
    let lossy = |seed| fates(Shape { loss: BILLION / 20, seed, ..Shape::default() }, &[], 100_000, 1);
    let lost = lossy(7).iter().filter(|fate| fate.is_none()).count();
    assert!((4800..5200).contains(&lost), "{lost}");
    assert!(lossy(7) == lossy(7) && lossy(7) != lossy(8));
}

#[test]
fn jitter_spreads_evenly_around_the_delay_and_keeps_order() {
    let shape = Shape { delay: 50 * MILLISECOND, jitter: 10 * MILLISECOND, ..Shape::default() };
    let sparse: Vec<_> = fates(shape, &[], 10_000, SECOND).iter().map(|time| time.unwrap() % SECOND).collect();
    let rounded = |time: u64| (time + MILLISECOND / 2) / MILLISECOND;
    let spread = [*sparse.iter().min().unwrap(), sparse.iter().sum::<u64>() / 10_000, *sparse.iter().max().unwrap()];
    assert_eq!(spread.map(rounded), [40, 50, 60]);
    assert!(fates(shape, &[], 10_000, 1000).is_sorted());
}

#[test]
fn reordered_packets_are_overtaken() {
    let times = fates(Shape { reorder: BILLION / 10, ..Shape::default() }, &[], 10_000, MILLISECOND);
    let late = times.iter().zip(0..).filter(|(time, number)| **time == Some((number + 10) * MILLISECOND)).count();
    assert!((900..1100).contains(&late), "{late}");
}

#[test]
fn a_queue_fills_to_its_depth_and_then_drops() {
    let link = Shape { rate: 12_000_000, ..Shape::default() };
    assert_eq!(in_milliseconds(fates(Shape { queue_packets: 3, ..link }, &[], 5, 0)), [1, 2, 3, -1, -1]);
    let flooded = fates(Shape { queue_time: 100 * MILLISECOND, ..link }, &[], 2000, MILLISECOND / 2);
    assert_eq!(flooded.iter().flatten().count(), 1100);
}

#[test]
fn a_trace_repeats_and_its_unused_chances_are_gone() {
    assert_eq!(in_milliseconds(fates(Shape::default(), &[2, 2, 10], 7, 0)), [2, 2, 10, 12, 12, 20, 22]);
    assert_eq!(in_milliseconds(fates(Shape::default(), &[2, 2, 10], 4, 15 * MILLISECOND)), [2, 20, 30, 50]);
}

#[test]
fn hurried_things_keep_their_order() {
    let mut line = Line::default();
    [(9, 'c'), (5, 'b'), (1, 'a'), (7, 'X')].into_iter().for_each(|(time, item)| line.push(time, item));
    line.hurry(2, char::is_ascii_lowercase);
    assert_eq!(std::iter::from_fn(|| line.pop(2)).map(|(_, item)| item).collect::<String>(), "abc");
    assert_eq!(line.due(), Some(7));
}
