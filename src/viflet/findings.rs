//! What a viflet's test has shown: order, delay, drops and cost.

use crate::output;
use netweir_control::printable;
use netweir_plugin::{Packet, Report, Vetted};
use netweir_tree::Direction;
use netweir_wire::{Ends, TCP, UDP};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

/// The text shows no more.
const FLOWS_SHOWN: usize = 20;
const ORDER_SHOWN: usize = 24;
const MOST_LINES: usize = 1000;

#[derive(Default)]
struct Flow {
    name: String,
    direction: &'static str,
    came: u64,
    dropped: u64,
    bytes: u64,
    delays: Vec<u64>,
    /// Those that left after a later one of their flow.
    reordered: u64,
    latest: u64,
}

/// What became of a packet.
struct Fate {
    number: u64,
    word: &'static str,
    time: u64,
    delay: Option<u64>,
}

#[derive(Default)]
pub struct Findings {
    pub came: u64,
    pub made: u64,
    pub skipped: u64,
    pub memory: usize,
    pub failure: Option<String>,
    left: u64,
    dropped: u64,
    changed: u64,
    forged: u64,
    /// Those that left after a later one of any flow.
    overtaken: u64,
    latest: [u64; 2],
    end: u64,
    flows: Vec<Flow>,
    index: HashMap<(Option<Ends>, Direction), usize>,
    /// By packet.
    flow_of: Vec<usize>,
    /// All of them with `each`, or else the first few.
    fates: Vec<Fate>,
    each: bool,
    counters: BTreeMap<String, i64>,
    log: Vec<String>,
    /// In the viflet, and in a native queue.
    time: [Duration; 2],
    instructions: u64,
}

/// In microseconds: the mean, the median, the 99th percentile and the longest.
fn summary(mut delays: Vec<u64>) -> [f64; 4] {
    delays.sort_unstable();
    let at = |share: usize| delays.get(delays.len().saturating_sub(1) * share / 100).map_or(0.0, |&delay| delay as f64);
    [delays.iter().map(|&delay| delay as f64).sum::<f64>() / delays.len().max(1) as f64, at(50), at(99), at(100)]
        .map(|it| it.abs() / 1e3)
}

fn delay_json(delays: Vec<u64>) -> Value {
    let [mean, median, p99, most] = summary(delays);
    json!({ "mean_us": mean, "median_us": median, "p99_us": p99, "max_us": most })
}

fn milliseconds(microseconds: f64) -> String {
    format!("{:.3} ms", microseconds / 1e3)
}

impl Findings {
    pub fn new(each: bool) -> Findings {
        Findings { each, ..Findings::default() }
    }

    pub fn held(&self) -> u64 {
        self.came - self.left - self.dropped
    }

    /// Returns the packet's number, counted from 1.
    pub fn arrive(&mut self, direction: Direction, bytes: &[u8]) -> u64 {
        let ends = netweir_wire::Packet::parse(bytes)
            .and_then(|packet| Ends::of(&packet))
            .map(|ends| Ends { opens: false, ..ends });
        let flow = *self.index.entry((ends, direction)).or_insert_with(|| {
            let name = ends.map_or(String::new(), |Ends { protocol, source, destination, .. }| match protocol {
                TCP => format!("tcp {source} > {destination}"),
                UDP => format!("udp {source} > {destination}"),
                _ => format!("icmp {} > {}", source.ip(), destination.ip()),
            });
            self.flows.push(Flow { name, direction: ["up", "down"][direction as usize], ..Flow::default() });
            self.flows.len() - 1
        });
        self.flows[flow].came += 1;
        self.flow_of.push(flow);
        self.came += 1;
        self.came
    }

    fn flow(&self, number: u64) -> usize {
        usize::try_from(number - 1).map_or(0, |index| self.flow_of[index])
    }

    fn note(&mut self, fate: Fate) {
        self.end = self.end.max(fate.time);
        if self.each || (self.fates.len() < ORDER_SHOWN && fate.delay.is_some()) {
            self.fates.push(fate);
        }
    }

    fn lose(&mut self, number: u64, word: &'static str, time: u64) {
        let flow = self.flow(number);
        self.dropped += 1;
        self.flows[flow].dropped += 1;
        self.note(Fate { number, word, time, delay: None });
    }

    pub fn leave(&mut self, time: u64, delay: u64, mut packet: Packet<u64>) {
        let (number, vetted) = (packet.origin, packet.vet());
        self.forged += u64::from(vetted == Vetted::Forged);
        if packet.made {
            self.made += 1;
            let word = if vetted == Vetted::Forged { "forged" } else { "created" };
            return self.note(Fate { number, word, time, delay: None });
        }
        if vetted == Vetted::Forged {
            return self.lose(number, "forged", time);
        }
        let index = self.flow(number);
        let (flow, latest) = (&mut self.flows[index], &mut self.latest[packet.direction]);
        flow.reordered += u64::from(number < flow.latest);
        self.overtaken += u64::from(number < *latest);
        (flow.latest, *latest) = (flow.latest.max(number), number.max(*latest));
        flow.bytes += packet.bytes.size() as u64;
        flow.delays.push(delay);
        self.left += 1;
        self.changed += u64::from(vetted != Vetted::Untouched);
        self.note(Fate {
            number,
            word: if vetted == Vetted::Untouched { "left" } else { "changed" },
            time,
            delay: Some(delay),
        });
    }

    pub fn take_note(&mut self, time: u64, report: &mut Report<u64>) {
        for (name, amount) in &mut report.counters {
            match self.counters.get_mut(name) {
                Some(sum) => *sum = sum.wrapping_add(std::mem::take(amount)),
                None => drop(self.counters.insert(name.clone(), std::mem::take(amount))),
            }
        }
        self.log.extend(report.lines.drain(..).take(MOST_LINES.saturating_sub(self.log.len())));
        report.dropped.drain(..).for_each(|(number, _)| self.lose(number, "dropped", time));
    }

    pub fn add_cost(&mut self, viflet: Duration, native: Duration, instructions: u64) {
        self.time = [self.time[0] + viflet, self.time[1] + native];
        self.instructions += instructions;
    }

    /// For each packet: nanoseconds in the viflet, those in a native queue, and instructions.
    fn cost(&self) -> [f64; 3] {
        let [viflet, native] = self.time.map(|time| time.as_secs_f64() * 1e9);
        [viflet, native, self.instructions as f64].map(|total| total / self.came.max(1) as f64)
    }

    fn delays(&self) -> Vec<u64> {
        self.flows.iter().flat_map(|flow| &flow.delays).copied().collect()
    }

    fn reordered(&self) -> u64 {
        self.flows.iter().map(|flow| flow.reordered).sum()
    }

    fn order(&self) -> impl Iterator<Item = u64> {
        self.fates.iter().filter(|fate| fate.delay.is_some()).map(|fate| fate.number)
    }

    pub fn json(&self) -> Value {
        let flow = |flow: &Flow| {
            json!({
                "flow": flow.name, "direction": flow.direction, "in": flow.came, "out": flow.delays.len(), "bytes": flow.bytes,
                "dropped": flow.dropped, "reordered": flow.reordered, "delay": delay_json(flow.delays.clone()),
            })
        };
        let fate = |fate: &Fate| {
            let (time, delay) = (fate.time as f64 / 1e3, fate.delay.map(|delay| delay as f64 / 1e3));
            json!({ "number": fate.number, "flow": self.flow(fate.number), "fate": fate.word, "time_us": time, "delay_us": delay })
        };
        let [nanoseconds, baseline, instructions] = self.cost();
        json!({
            "in": self.came, "out": self.left, "dropped": self.dropped, "held": self.held(), "changed": self.changed,
            "created": self.made, "forged": self.forged, "skipped": self.skipped, "overtaken": self.overtaken,
            "reordered": self.reordered(), "order": self.order().collect::<Vec<_>>(), "duration_us": self.end as f64 / 1e3,
            "delay": delay_json(self.delays()), "flows": self.flows.iter().map(flow).collect::<Vec<_>>(),
            "cost": { "nanoseconds": nanoseconds, "baseline_nanoseconds": baseline, "instructions": instructions, "memory_bytes": self.memory },
            "counters": self.counters, "log": self.log, "failure": self.failure,
            "packets": self.each.then(|| self.fates.iter().map(fate).collect::<Vec<_>>()),
        })
    }

    pub fn text(&self) -> String {
        let rare = [
            (self.held(), "still held"),
            (self.changed, "changed"),
            (self.made, "created"),
            (self.forged, "forged"),
            (self.skipped, "skipped"),
        ];
        let rare: String =
            rare.iter().filter(|(count, _)| *count != 0).map(|(count, word)| format!(", {count} {word}")).collect();
        let order: Vec<_> = self.order().take(ORDER_SHOWN).map(|number| number.to_string()).collect();
        let ([mean, median, p99, most], [nanoseconds, _, instructions]) =
            (summary(self.delays()).map(milliseconds), self.cost());
        let counters: Vec<_> = self.counters.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let mut lines = vec![
            format!(
                "packets   {} in, {} out, {} dropped{rare}, in {:.3} s",
                self.came,
                self.left,
                self.dropped,
                self.end as f64 / 1e9
            ),
            format!("order     {}{}", order.join(" "), if self.left > order.len() as u64 { " ..." } else { "" }),
            format!("          {} were overtaken, {} of them within their flow", self.overtaken, self.reordered()),
            format!("delay     mean {mean}, median {median}, p99 {p99}, longest {most}"),
            format!(
                "cost      {instructions:.0} instructions and {nanoseconds:.0} ns a packet, {} of memory",
                output::size(self.memory as u64)
            ),
        ];
        lines.extend((!counters.is_empty()).then(|| format!("counters  {}", counters.join(" "))));
        lines.extend(self.log.iter().map(|line| format!("log       {}", printable(line))));
        let mut flows: Vec<_> = self.flows.iter().collect();
        flows.sort_by_key(|flow| std::cmp::Reverse(flow.came));
        let row = |flow: &&Flow| {
            let [mean, _, p99, _] = summary(flow.delays.clone()).map(milliseconds);
            let counts =
                [flow.came, flow.delays.len() as u64, flow.dropped, flow.reordered].map(|count| count.to_string());
            [flow.name.clone(), flow.direction.into()].into_iter().chain(counts).chain([mean, p99]).collect()
        };
        let headings = ["FLOW", "DIR", ">IN", ">OUT", ">DROPPED", ">REORDERED", ">MEAN-DELAY", ">P99-DELAY"];
        let mut text = lines.join("\n") + "\n\n" + &output::table(&headings, flows.iter().take(FLOWS_SHOWN).map(row));
        text.extend(
            (flows.len() > FLOWS_SHOWN)
                .then(|| format!("and {} more, which --json lists\n", flows.len() - FLOWS_SHOWN)),
        );
        if self.each {
            let row = |fate: &Fate| {
                let [time, delay] = [Some(fate.time), fate.delay]
                    .map(|it| it.map_or(String::new(), |it| milliseconds(it as f64 / 1e3)));
                vec![
                    fate.number.to_string(),
                    fate.word.into(),
                    time,
                    delay,
                    self.flows[self.flow(fate.number)].name.clone(),
                ]
            };
            text =
                text + "\n" + &output::table(&[">PACKET", "FATE", ">AT", ">DELAY", "FLOW"], self.fates.iter().map(row));
        }
        text
    }
}
