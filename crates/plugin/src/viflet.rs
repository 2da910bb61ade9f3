//! Taking packets out of a viflet at its VIF's rate, and letting out what an earlier one left.

use crate::Failure;
use crate::machine::Machine;
use crate::packet::{Origin, Packet};
use crate::service::Arrival;
use netweir_control::limits::show_time;
use netweir_tree::{Ceiling, Direction, MILLISECOND, bytes_in};
use std::collections::VecDeque;

/// How much unused time is made up for: enough to cover a late wake-up, but little if there was nothing to send.
const CATCH_UP: u64 = 20 * MILLISECOND;
const BURST: u64 = MILLISECOND;
/// Packets that leave in one direction before other work has its turn.
const AT_ONCE: usize = 256;
/// How many packets may join those that were left, at first.
const SLACK: usize = 64;
/// Half of what the queues after us hold.
const LITTLE: u64 = 50 * MILLISECOND;

#[derive(Default)]
struct Lane<O> {
    ceiling: Ceiling,
    /// The viflet may have a packet.
    hopeful: bool,
    /// It has had one each time since it was last asked in vain.
    busy: bool,
    /// Since when it has been asked in vain, with how many it had given up by then.
    dry: Option<(u64, u64)>,
    leftover: VecDeque<Packet<O>>,
    /// In half packets: how long that line may be. Once those that were left have gone, it shrinks, so that the line ends under any load.
    room: usize,
    /// So many bytes fit the queues that come after us.
    little: u64,
}

impl<O> Lane<O> {
    #[inline]
    fn let_out(&mut self, now: u64, packet: Packet<O>, out: &mut Vec<Packet<O>>) {
        self.ceiling.charge(
            now,
            packet.bytes.size() as u64,
            if std::mem::replace(&mut self.busy, true) { CATCH_UP } else { BURST },
        );
        out.push(packet);
    }
}

/// What stands between a VIF's viflet and its way out. It outlasts the viflet.
#[derive(Default)]
pub struct Outflow<O> {
    lanes: [Lane<O>; 2],
}

impl<O: Origin> Outflow<O> {
    /// Bits per second, or zero.
    pub fn set_rate(&mut self, now: u64, direction: Direction, rate: u64) {
        self.lanes[direction].ceiling.set_rate(now, rate);
        self.lanes[direction].little = bytes_in(LITTLE, rate);
    }

    /// For bytes of its VIF that have passed beside it.
    pub fn owe(&self, now: u64, direction: Direction, bytes: u64) {
        self.lanes[direction].ceiling.charge(now, bytes, CATCH_UP);
    }

    /// For those of a viflet that has gone. They leave before any other.
    pub fn inherit(&mut self, packets: Vec<Packet<O>>) {
        for packet in packets {
            self.lanes[packet.direction].leftover.push_back(Packet { left_over: true, ..packet });
        }
        for lane in &mut self.lanes {
            (lane.room, lane.hopeful, lane.dry) = (2 * (lane.leftover.len() + SLACK), true, None);
        }
    }

    /// Has a packet that no viflet takes wait behind those that were left. False if it is dropped.
    pub fn join(&mut self, packet: Packet<O>) -> bool {
        let lane = &mut self.lanes[packet.direction];
        let fits = 2 * lane.leftover.len() < lane.room;
        lane.leftover.extend(fits.then_some(packet));
        fits
    }

    pub fn has_leftover(&self, direction: Direction) -> bool {
        !self.lanes[direction].leftover.is_empty()
    }

    pub fn leftover(&self) -> impl Iterator<Item = &Packet<O>> {
        self.lanes.iter().flat_map(|lane| &lane.leftover)
    }

    /// Takes the chosen ones out, whatever the rate.
    pub fn flush(&mut self, chosen: impl Fn(&Packet<O>) -> bool) -> Vec<Packet<O>> {
        let mut out = Vec::new();
        for lane in &mut self.lanes {
            for packet in std::mem::take(&mut lane.leftover) {
                if chosen(&packet) { out.push(packet) } else { lane.leftover.push_back(packet) }
            }
        }
        out
    }

    /// Gives the viflet what has come, and takes from it what may leave by now.
    pub fn turn(
        &mut self,
        now: u64,
        machine: Option<&mut Machine<O>>,
        out: &mut Vec<Packet<O>>,
    ) -> Result<(), Failure> {
        for lane in &mut self.lanes {
            for _ in 0..AT_ONCE {
                let Some(packet) = lane.leftover.pop_front_if(|_| lane.ceiling.paid_at() <= now) else { break };
                lane.room = lane.room.saturating_sub((!packet.left_over).into());
                lane.let_out(now, Packet { left_over: true, ..packet }, out);
            }
            let mut sizes = lane.leftover.iter().map(|packet| packet.bytes.size() as u64);
            if machine.is_none() && sizes.try_fold(lane.little, u64::checked_sub).is_some() {
                out.extend(lane.leftover.drain(..));
            }
        }
        let Some(machine) = machine.filter(|machine| machine.rests_until() <= now) else { return Ok(()) };
        if machine.begin_turn(now)? {
            self.lanes.iter_mut().for_each(|lane| lane.hopeful = true);
        }
        let mut any = false;
        // One out for each that comes in, so that a burst needs no room where the rate has some.
        while !machine.core.is_spent()
            && let Some(Arrival::Packet(packet, _)) = machine.core.host().desk.arrivals.pop_front()
        {
            let direction = packet.direction;
            let packet = machine.core.host().holding.put(packet);
            machine.core.call(&machine.exports.take, (packet, direction as u32))?;
            self.pull(now, direction, machine, out)?;
            any = true;
        }
        for direction in Direction::BOTH {
            self.lanes[direction].hopeful |= any;
            let most = out.len() + AT_ONCE;
            while self.lanes[direction].hopeful && out.len() < most && self.pull(now, direction, machine, out)? {
                if machine.core.is_spent() {
                    break;
                }
            }
            self.check_hoarding(now, direction, machine)?;
        }
        Ok(())
    }

    /// False if it may not be asked, or has nothing.
    #[inline]
    fn pull(
        &mut self,
        now: u64,
        direction: Direction,
        machine: &mut Machine<O>,
        out: &mut Vec<Packet<O>>,
    ) -> Result<bool, Failure> {
        let lane = &mut self.lanes[direction];
        let Some(dequeue) = &machine.exports.dequeue else { return Ok(false) };
        if lane.ceiling.paid_at() > now || !lane.leftover.is_empty() {
            return Ok(false);
        }
        let number = machine.core.call(dequeue, direction as u32)?;
        lane.hopeful = number != 0;
        if number == 0 {
            lane.busy = false;
            return Ok(false);
        }
        let holding = &mut machine.core.host().holding;
        if holding.get(number).is_ok_and(|packet| packet.direction != direction) {
            return Err(
                "returned a packet from dequeue that goes the other way; keep a queue for each direction".into()
            );
        }
        let packet = holding
            .take(number)
            .map_err(|_| format!("returned packet {number} from dequeue, which it does not hold"))?;
        lane.let_out(now, packet, out);
        Ok(true)
    }

    fn check_hoarding(&mut self, now: u64, direction: Direction, machine: &Machine<O>) -> Result<(), Failure> {
        let (lane, host) = (&mut self.lanes[direction], machine.host());
        let (held, given_up, most) =
            (host.holding.came[direction], host.holding.given_up[direction], host.terms.limits.hold);
        lane.dry =
            lane.dry.filter(|&(_, then)| then == given_up).or((held != 0 && !lane.hopeful).then_some((now, given_up)));
        match lane.dry {
            Some((since, _)) if now >= since + most => {
                Err(format!("held {held} packets and gave up none, past max-hold={}", show_time(most)))
            }
            _ => Ok(()),
        }
    }

    /// When the next turn has something to do.
    pub fn due(&self, machine: Option<&Machine<O>>) -> Option<u64> {
        let of_lane = |lane: &Lane<O>| {
            let asking =
                machine.filter(|_| lane.hopeful).map(|machine| machine.rests_until().max(lane.ceiling.paid_at()));
            let hoarding =
                machine.zip(lane.dry).map(|(it, (since, _))| it.rests_until().max(since + it.host().terms.limits.hold));
            if lane.leftover.is_empty() {
                asking.into_iter().chain(hoarding).min()
            } else {
                Some(lane.ceiling.paid_at())
            }
        };
        self.lanes.iter().filter_map(of_lane).chain(machine.and_then(Machine::due)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, Bytes};

    /// Leaves so many packets of a millisecond each, and offers so many more in each millisecond. Returns how many were dropped, and when the line ended.
    fn drain(left: u64, offered: u64) -> (usize, u64) {
        let packet = |number| Packet::new(Bytes::Own(Buffer::copy_of(&[0; 1000], 0)), number, Direction::Up, 0);
        let (mut outflow, mut out, mut dropped, mut next) = (Outflow::default(), Vec::new(), 0, left..);
        outflow.set_rate(0, Direction::Up, 8_000_000);
        outflow.inherit((0..left).map(packet).collect());
        let end = (1..100_000).find(|&time| {
            dropped +=
                next.by_ref().take(offered.try_into().unwrap()).filter(|&number| !outflow.join(packet(number))).count();
            outflow.turn(time * MILLISECOND, None, &mut out).unwrap();
            !outflow.has_leftover(Direction::Up)
        });
        assert!(
            out.is_sorted_by_key(|packet| packet.origin) && out[usize::try_from(left).unwrap() - 1].origin == left - 1
        );
        (dropped, end.unwrap())
    }

    #[test]
    fn what_a_viflet_left_all_leaves_and_the_line_ends_under_any_load() {
        assert_eq!(drain(40, 1), (0, 1));
        assert_eq!(drain(500, 0), (0, 449));
        assert!(drain(500, 3).1 < 2000);
    }
}
