//! Rates, shares and priorities under simulated time.

use netweir_tree::{Block, Direction, Load, MILLISECOND, SECOND, Scheduler, Shape, Vif, VifId};

const MBIT: u64 = 1_000_000;

fn rate(mbit: u64) -> Shape {
    Shape { rate: mbit * MBIT, ..Shape::default() }
}

fn weight(weight: u32) -> Shape {
    Shape { weight, ..Shape::default() }
}

fn priority(priority: i32) -> Shape {
    Shape { priority, ..Shape::default() }
}

struct World {
    stored: &'static [Vif],
    tree: Scheduler<'static, usize>,
    /// Each greedy flow's VIF.
    flows: Vec<VifId>,
    now: u64,
    late: u64,
}

impl World {
    /// Each VIF with its parent, the root first; and the VIFs of the greedy flows.
    fn new(vifs: &[(u32, Shape)], flows: &[u32]) -> World {
        let stored = vifs.iter().map(|_| Vif::default()).collect::<Vec<_>>().leak();
        let mut tree = Scheduler::new(stored, Direction::Up);
        for (&(parent, shape), id) in vifs.iter().zip(0..) {
            tree.set(SECOND, VifId(id), (id != 0).then_some(VifId(parent)), shape);
        }
        let flows: Vec<_> = flows.iter().map(|&vif| VifId(vif)).collect();
        flows.iter().enumerate().for_each(|(flow, &vif)| tree.enqueue(SECOND, vif, flow, false));
        World { stored, tree, flows, now: SECOND, late: 0 }
    }

    /// The bytes that each flow sends in so long.
    fn run(&mut self, time: u64) -> Vec<u64> {
        let (end, mut sent) = (self.now + time, vec![0; self.flows.len()]);
        while self.now < end {
            match self.tree.next(self.now) {
                Some((flow, bytes)) => {
                    self.tree.charge(self.now, self.flows[flow], Load { bytes, packets: 1 });
                    self.tree.enqueue(self.now, self.flows[flow], flow, true);
                    sent[flow] += bytes;
                }
                None => self.now = self.tree.due(self.now).map_or(end, |due| (due + self.late).min(end)),
            }
        }
        sent
    }

    /// Each flow's rate over a long run, in tenths of a megabit.
    fn tenths(&mut self) -> Vec<u64> {
        self.run(100 * SECOND).iter().map(|bytes| (bytes * 8 + 5 * MBIT) / (10 * MBIT)).collect()
    }

    /// Whether a short message that comes now goes at once.
    fn overtakes(&mut self, vif: u32) -> bool {
        let admitted = self.tree.admit(self.now, VifId(vif)).is_some();
        if admitted {
            self.tree.charge(self.now, VifId(vif), Load { bytes: 200, packets: 1 });
        }
        admitted
    }
}

#[test]
fn a_ceiling_gives_its_rate_even_if_we_wake_late() {
    for rate in [256_000, MBIT, 8 * MBIT, 1000 * MBIT, 100_000 * MBIT] {
        for late in [0, 60_000, 15 * MILLISECOND] {
            let mut world = World::new(&[(0, Shape { rate, ..Shape::default() })], &[0]);
            world.late = late;
            assert_eq!(world.run(100 * SECOND)[0] * 80 / rate, 1000, "{rate} bit/s, {late} ns late");
        }
    }
}

#[test]
fn an_idle_time_earns_only_twenty_milliseconds() {
    // And the turn of two milliseconds that begins now.
    assert_eq!(World::new(&[(0, rate(120))], &[0]).run(1), [15_000 * 22]);
}

#[test]
fn the_lowest_ceiling_on_the_way_holds_and_every_ancestor_counts() {
    let mut world = World::new(&[(0, rate(9)), (0, rate(3)), (1, rate(0))], &[2]);
    assert_eq!(world.tenths(), [30]);
    let counted: Vec<_> = world.stored.iter().map(|vif| vif.lanes[0].counters.bytes.get() / 100_000).collect();
    assert_eq!(counted, [375; 3]);
}

#[test]
fn siblings_share_by_weight_however_many_flows_they_have() {
    let mut world = World::new(&[(0, rate(60)), (0, weight(1)), (0, weight(2)), (0, weight(3))], &[1, 1, 2, 3]);
    assert_eq!(world.tenths(), [50, 50, 200, 300]);
}

#[test]
fn own_flows_count_as_one_child() {
    assert_eq!(World::new(&[(0, rate(40)), (0, weight(3))], &[0, 0, 1]).tenths(), [50, 50, 300]);
}

#[test]
fn shares_nest_and_what_is_unused_is_lent() {
    let capped = Shape { weight: 9, ..rate(2) };
    let vifs =
        [(0, rate(20)), (0, capped), (0, weight(2)), (0, weight(1)), (2, weight(3)), (2, weight(1)), (0, weight(50))];
    assert_eq!(World::new(&vifs, &[1, 3, 4, 5]).tenths(), [20, 60, 90, 30]);
}

#[test]
fn a_higher_priority_takes_all_that_it_may() {
    let capped = Shape { priority: 2, ..rate(3) };
    let vifs = [(0, rate(10)), (0, priority(-1)), (0, priority(1)), (0, capped)];
    assert_eq!(World::new(&vifs, &[1, 2, 3]).tenths(), [0, 70, 30]);
}

#[test]
fn a_minimum_holds_against_priority_and_weight_and_adds_nothing_to_a_larger_share() {
    let assured = Shape { min: 2 * MBIT, ..Shape::default() };
    for (rival, expected) in [(priority(5), [20, 80]), (weight(99), [20, 80]), (weight(1), [50, 50])] {
        assert_eq!(World::new(&[(0, rate(10)), (0, assured), (0, rival)], &[1, 2]).tenths(), expected);
    }
}

#[test]
fn a_change_applies_to_flows_that_wait() {
    let mut world = World::new(&[(0, rate(10)), (0, weight(1)), (0, weight(1))], &[1, 2]);
    for (shape, expected) in [
        (Shape { block: Block::HOLD, ..Shape::default() }, [0, 100]),
        (weight(4), [80, 20]),
        (Shape { rate: 1000, ..Shape::default() }, [0, 100]),
        (priority(1), [100, 0]),
        (weight(1), [50, 50]),
    ] {
        world.tree.set(world.now, VifId(1), Some(VifId::ROOT), shape);
        assert_eq!(world.tenths(), expected, "{shape:?}");
    }
}

#[test]
fn a_sparse_flow_does_not_wait_behind_bulk_unless_that_has_priority() {
    let vifs = [(0, rate(20)), (0, weight(1)), (0, priority(1)), (0, weight(1)), (0, priority(-1))];
    for (vif, expected) in [(1, true), (2, true), (3, true), (4, false)] {
        let mut world = World::new(&vifs, &[1, 1, 1]);
        world.run(SECOND);
        for _ in 0..100 {
            world.run(10 * MILLISECOND + 137);
            assert_eq!(world.overtakes(vif), expected, "VIF {vif}");
        }
    }
}

#[test]
fn short_messages_can_neither_starve_bulk_nor_exceed_the_rate() {
    let mut world = World::new(&[(0, rate(20))], &[0]);
    let (mut bulk, mut short) = (0, 0);
    for _ in 0..100_000 {
        bulk += world.run(MILLISECOND / 10)[0];
        while world.overtakes(0) {
            short += 200;
        }
    }
    assert_eq!((bulk + short) / 250_000, 100);
    assert!(bulk > short, "{bulk} against {short}");
}

#[test]
fn ten_thousand_busy_siblings_get_equal_shares() {
    let vifs: Vec<_> = [(0, rate(1200))].into_iter().chain((0..10_000).map(|_| (0, weight(1)))).collect();
    let sent = World::new(&vifs, &(1..=10_000).collect::<Vec<_>>()).run(200 * SECOND);
    assert!(sent.iter().all(|bytes| (3_000_000..=3_300_000).contains(bytes)));
}
