//! What a VIF does to single packets. Each such policy is a [`Stage`].

use crate::bottleneck::Bottleneck;
use crate::{BILLION, Block, Lane, Load, MILLISECOND, Shape, scale};
use std::cell::Cell;

/// A reordered packet is held back by the delay, and by this much at least.
const SHORTEST_DETOUR: u64 = 10 * MILLISECOND;

/// One policy of one VIF, in one direction.
pub trait Stage {
    /// When a packet that comes at `time` goes on, or `None` if it is lost.
    fn pass(&mut self, time: u64, load: Load) -> Option<u64>;
}

/// The stages of one VIF that do something. Make them again when its shape changes.
pub struct Stages<'a>(Vec<Box<dyn Stage + 'a>>);

impl<'a> Stages<'a> {
    /// `trace` has the milliseconds at which 1500 bytes can be delivered. `stream` keeps the
    /// random numbers of the two directions apart.
    pub fn new(shape: &Shape, lane: &'a Lane, trace: &'a [Cell<u32>], stream: u64) -> Stages<'a> {
        let dice =
            |kind: usize| Dice { key: mix(shape.seed) ^ mix(3 * stream + kind as u64), draws: &lane.draws[kind] };
        let mut stages: Vec<Box<dyn Stage>> = Vec::new();
        let loss = if shape.block == Block::DROP { BILLION } else { shape.loss };
        if loss != 0 {
            stages.push(Box::new(Loss { chance: loss, dice: dice(0) }));
        }
        if shape.has_queue() {
            stages.push(Box::new(Bottleneck::new(shape, lane, trace)));
        }
        if shape.delay != 0 || shape.jitter != 0 {
            stages.push(Box::new(Delay { delay: shape.delay, jitter: shape.jitter, last: 0, dice: dice(1) }));
        }
        if shape.reorder != 0 {
            let detour = shape.delay.max(SHORTEST_DETOUR);
            stages.push(Box::new(Reorder { chance: shape.reorder, detour, dice: dice(2) }));
        }
        Stages(stages)
    }
}

impl Stage for Stages<'_> {
    fn pass(&mut self, time: u64, load: Load) -> Option<u64> {
        self.0.iter_mut().try_fold(time, |time, stage| stage.pass(time, load))
    }
}

/// SplitMix64. Its only state is a count, so a new worker goes on with the same sequence,
/// and a seed gives the same numbers in every release.
struct Dice<'a> {
    key: u64,
    draws: &'a Cell<u64>,
}

fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

impl Dice<'_> {
    fn below(&self, bound: u64) -> u64 {
        let draw = self.draws.replace(self.draws.get().wrapping_add(1));
        scale(mix(self.key.wrapping_add(draw)) >> 32, bound, 1 << 32)
    }

    fn hits(&self, chance: u32) -> bool {
        self.below(BILLION.into()) < chance.into()
    }
}

struct Loss<'a> {
    chance: u32,
    dice: Dice<'a>,
}

impl Stage for Loss<'_> {
    /// A datagram is lost with any of its fragments.
    fn pass(&mut self, time: u64, load: Load) -> Option<u64> {
        (0..load.packets).all(|_| !self.dice.hits(self.chance)).then_some(time)
    }
}

struct Delay<'a> {
    delay: u64,
    jitter: u64,
    /// Jitter keeps packets in order.
    last: u64,
    dice: Dice<'a>,
}

impl Stage for Delay<'_> {
    fn pass(&mut self, time: u64, _: Load) -> Option<u64> {
        let delay = (self.delay + self.dice.below(2 * self.jitter + 1)).saturating_sub(self.jitter);
        self.last = self.last.max(time + delay);
        Some(self.last)
    }
}

struct Reorder<'a> {
    chance: u32,
    detour: u64,
    dice: Dice<'a>,
}

impl Stage for Reorder<'_> {
    fn pass(&mut self, time: u64, _: Load) -> Option<u64> {
        Some(if self.dice.hits(self.chance) { time + self.detour } else { time })
    }
}
