//! From the protocol's policy to the shapes that the worker reads, and back.

use crate::policy::{Text, VifTerms};
use netweir_control::policy::{HIGHEST_PRIORITY, HIGHEST_WEIGHT, LONGEST_QUEUE, LONGEST_TIME_US, LONGEST_TRACE};
use netweir_control::protocol::Lane;
use netweir_control::{Policy, Queue, Rate, Trace, Way};
use netweir_tree::{BILLION, Block, Direction, MICROSECOND, Shape, Span};

const BLOCKS: [(netweir_control::Block, Block); 4] = [
    (netweir_control::Block::None, Block::NONE),
    (netweir_control::Block::Hold, Block::HOLD),
    (netweir_control::Block::Drop, Block::DROP),
    (netweir_control::Block::Refuse, Block::REFUSE),
];
const PER_CENT: f64 = BILLION as f64 / 100.0;

/// Finds a place for a trace's times.
pub type Store<'a> = dyn FnMut(&[u32]) -> Result<Span, String> + 'a;

pub fn apply(terms: &mut VifTerms, policy: &Policy, store: &mut Store) -> Result<(), String> {
    for (direction, way) in Direction::BOTH.into_iter().zip([&policy.up, &policy.down]) {
        let shape = &mut terms.shapes[direction];
        apply_way(shape, way)?;
        if let Some(trace) = &way.trace {
            shape.trace = if trace.gaps.is_empty() { Span::default() } else { store(&times(trace)?)? };
            let name = &trace.name[trace.name.ceil_char_boundary(trace.name.len().saturating_sub(64))..];
            terms.trace_names[direction] = Text::new(name).unwrap_or_default();
        }
    }
    let queued = |shape: &Shape| shape.queue_time != 0 || shape.queue_packets != 0;
    let asked = [&policy.up, &policy.down].iter().any(|way| way.queue.is_some_and(|queue| queue != Queue::None));
    if asked && terms.shapes.iter().any(queued) && !terms.shapes.iter().any(Shape::has_queue) {
        return Err("a queue fills only behind a limit; give the same VIF a rate or a trace".into());
    }
    Ok(())
}

fn apply_way(shape: &mut Shape, way: &Way) -> Result<(), String> {
    let rate = |rate: u64| match rate {
        0 | 1000..=1_000_000_000_000 => Ok(rate),
        _ => Err("a rate must be between 1kbit and 1tbit".to_owned()),
    };
    let time = |time: u64| match time {
        0..=LONGEST_TIME_US => Ok(time * MICROSECOND),
        _ => Err(format!("a time may be {} s at most", LONGEST_TIME_US / 1_000_000)),
    };
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
    let chance = |percent: f64| match percent {
        0.0..=100.0 => Ok((percent * PER_CENT).round() as u32),
        _ => Err("a percentage must be between 0 and 100".to_owned()),
    };
    shape.rate = way.rate.map_or(Ok(shape.rate), rate)?;
    shape.min = way.min.map_or(Ok(shape.min), rate)?;
    shape.background = way.background_us.map_or(Ok(shape.background), time)?;
    shape.delay = way.delay_us.map_or(Ok(shape.delay), time)?;
    shape.jitter = way.jitter_us.map_or(Ok(shape.jitter), time)?;
    shape.loss = way.loss.map_or(Ok(shape.loss), chance)?;
    shape.reorder = way.reorder.map_or(Ok(shape.reorder), chance)?;
    shape.seed = way.seed.unwrap_or(shape.seed);
    shape.block = BLOCKS.iter().find(|pair| Some(pair.0) == way.block).map_or(shape.block, |pair| pair.1);
    shape.weight = match way.weight {
        Some(weight @ 1..=HIGHEST_WEIGHT) => weight,
        Some(_) => return Err(format!("a weight must be between 1 and {HIGHEST_WEIGHT}")),
        None => shape.weight,
    };
    shape.priority = way.priority.unwrap_or(shape.priority);
    if !(-HIGHEST_PRIORITY..=HIGHEST_PRIORITY).contains(&shape.priority) {
        return Err(format!("a priority must be between -{HIGHEST_PRIORITY} and {HIGHEST_PRIORITY}"));
    }
    (shape.queue_time, shape.queue_packets) = match way.queue {
        None => (shape.queue_time, shape.queue_packets),
        Some(Queue::None) => (0, 0),
        Some(Queue::Us(depth)) => (time(depth)?, 0),
        Some(Queue::Packets(depth @ 0..=LONGEST_QUEUE)) => (0, depth),
        Some(Queue::Packets(_)) => return Err(format!("a queue may hold {LONGEST_QUEUE} packets at most")),
    };
    if shape.rate != 0 && shape.min > shape.rate {
        let (min, rate) = (Rate(Some(shape.min)), Rate(Some(shape.rate)));
        return Err(format!("its minimum of {min} is above its rate of {rate}; lower the one or raise the other"));
    }
    Ok(())
}

fn times(trace: &Trace) -> Result<Vec<u32>, String> {
    let add = |sum: &mut Option<u32>, gap: &u32| {
        *sum = sum.and_then(|sum| sum.checked_add(*gap));
        Some(*sum)
    };
    let times: Option<Vec<_>> = trace.gaps.iter().scan(Some(0), add).collect();
    let times = times.filter(|times| times.len() <= LONGEST_TRACE && times.last() != Some(&0));
    times.ok_or(format!("a trace has {LONGEST_TRACE} lines at most, and lasts from 1 ms to 49 days"))
}

/// Whether the random numbers or the trace must start again.
pub fn starts_afresh(before: &Shape, after: &Shape) -> bool {
    let chances = |shape: &Shape| (shape.seed, shape.loss, shape.jitter, shape.reorder, shape.trace);
    chances(before) != chances(after)
}

/// A lane's policy. Its counters are zero.
pub fn describe(terms: &VifTerms, direction: Direction) -> Lane {
    let shape = &terms.shapes[direction];
    let rate = |rate| Rate((rate != 0).then_some(rate));
    Lane {
        rate: rate(shape.rate),
        min: rate(shape.min),
        weight: shape.weight.max(1),
        priority: shape.priority,
        background_us: shape.background / MICROSECOND,
        block: BLOCKS.iter().find(|pair| pair.1 == shape.block).map(|pair| pair.0).unwrap_or_default(),
        delay_us: shape.delay / MICROSECOND,
        jitter_us: shape.jitter / MICROSECOND,
        loss: f64::from(shape.loss) / PER_CENT,
        reorder: f64::from(shape.reorder) / PER_CENT,
        seed: shape.seed,
        queue: match (shape.queue_time, shape.queue_packets) {
            (0, 0) => Queue::None,
            (0, packets) => Queue::Packets(packets),
            (time, _) => Queue::Us(time / MICROSECOND),
        },
        trace: (shape.trace.length != 0).then(|| terms.trace_names[direction].as_str().into()),
        ..Lane::default()
    }
}
