//! Numbers and policies in few columns.

use netweir_control::protocol::{Lane, Vif};
use netweir_control::{Block, Queue};

/// Three digits and a prefix, in powers of 1000.
pub fn short(number: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let Some((unit, prefix)) = units.into_iter().find(|unit| number >= unit.0 * 0.9995) else {
        return format!("{number:.0}");
    };
    let number = number / unit;
    let decimals = [9.995, 99.95].into_iter().filter(|bound| number < *bound).count();
    format!("{number:.decimals$}{prefix}")
}

/// As [`short`], without zeroes after the point.
pub fn round(number: f64) -> String {
    let text = short(number);
    let (digits, prefix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    if digits.contains('.') { format!("{}{prefix}", digits.trim_end_matches('0').trim_end_matches('.')) } else { text }
}

pub fn time(microseconds: u64) -> String {
    match microseconds {
        0 => "0".into(),
        1..1000 => format!("{microseconds}us"),
        _ => round(microseconds as f64).replace('k', "ms").replace('M', "s").replace('G', "ks"),
    }
}

/// The last `width` readings, newest on the right. A full bar is the limit, or the peak if that is higher.
pub fn graph(readings: &[f64], limit: Option<u64>, width: usize) -> String {
    let readings = &readings[readings.len().saturating_sub(width)..];
    let top = readings.iter().copied().fold(limit.unwrap_or(0) as f64, f64::max);
    let bar = |reading: &f64| {
        let mut bars = "▁▂▃▄▅▆▇█".chars().zip(1..).filter(|_| *reading > 0.0);
        bars.find(|(_, eighths)| reading / top * 8.0 < f64::from(*eighths) + 0.5).map_or(' ', |bar| bar.0)
    };
    format!("{:>width$}", readings.iter().map(bar).collect::<String>())
}

/// A word of policy, and its value in a lane unless that is the default.
type Word = (&'static str, fn(&Lane) -> Option<String>);

const WORDS: [Word; 12] = [
    ("block", |lane| (lane.block != Block::None).then(|| format!("{:?}", lane.block).to_lowercase())),
    ("priority", |lane| (lane.priority != 0).then(|| lane.priority.to_string())),
    ("weight", |lane| (lane.weight > 1).then(|| lane.weight.to_string())),
    ("min", |lane| lane.min.0.map(|_| lane.min.to_string())),
    ("background", |lane| (lane.background_us != 0).then(|| time(lane.background_us))),
    ("delay", |lane| (lane.delay_us != 0).then(|| time(lane.delay_us))),
    ("jitter", |lane| (lane.jitter_us != 0).then(|| time(lane.jitter_us))),
    ("loss", |lane| (lane.loss > 0.0).then(|| format!("{}%", lane.loss))),
    ("reorder", |lane| (lane.reorder > 0.0).then(|| format!("{}%", lane.reorder))),
    ("queue", |lane| match lane.queue {
        Queue::None => None,
        Queue::Us(depth) => Some(time(depth)),
        Queue::Packets(depth) => Some(format!("{depth}p")),
    }),
    ("trace", |lane| lane.trace.clone()),
    ("filter", |lane| lane.filter.clone()),
];

/// All but the ceilings. Values that differ by direction are `UP,DOWN`.
pub fn policy(vif: &Vif) -> String {
    let words = WORDS.iter().filter_map(|(word, value)| match [value(&vif.up), value(&vif.down)] {
        [up, down] if up == down => Some(format!("{word} {}", up?)),
        both => Some(format!("{word} {}", both.map(|value| value.unwrap_or("-".into())).join(","))),
    });
    let matching = vif.matching.iter().filter(|rule| !rule.is_empty()).map(|rule| format!("match {rule}"));
    let marks = [
        vif.allow.map(|rules| format!("allow {rules}")),
        (vif.deny > 0).then(|| format!("deny {}", vif.deny)),
        vif.divert.as_ref().map(|_| "diverted".into()),
        (vif.captures > 0).then(|| "captured".into()),
    ];
    marks.into_iter().flatten().chain(words).chain(matching).collect::<Vec<_>>().join("  ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_five_columns_at_most() {
        let numbers = [0.0, 999.4, 999.6, 9_996.0, 99_960.0, 4_096_000.0, 1e12];
        assert_eq!(numbers.map(short), ["0", "999", "1.00k", "10.0k", "100k", "4.10M", "1.00T"]);
        assert_eq!(numbers.map(round), ["0", "999", "1k", "10k", "100k", "4.1M", "1T"]);
        assert_eq!([0, 250, 50_000, 1_500_000].map(time), ["0", "250us", "50ms", "1.5s"]);
    }

    #[test]
    fn lists_are_shown_by_their_sizes() {
        let up = Lane { filter: Some("tcp".into()), ..Lane::default() };
        let vif = Vif { allow: Some(0), deny: 2, captures: 1, up, ..Vif::default() };
        assert_eq!(policy(&vif), "allow 0  deny 2  captured  filter tcp,-");
    }

    #[test]
    fn a_graph_is_scaled_to_the_limit_or_the_peak() {
        assert_eq!(graph(&[0.0, 1.0, 40.0, 80.0], None, 5), "  ▁▄█");
        assert_eq!(graph(&[900.0, 40.0, 80.0], Some(160), 2), "▂▄");
    }
}
