//! `weir stats`.

use crate::output;
use crate::servers::{self, Found};
use netweir_control::protocol::{Layers, Request, Stats};
use serde::Serialize;
use std::time::Duration;

/// Show where a server's work goes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir stats curl --time 2s")]
pub struct Options {
    /// A guest's name or pid [default: all]
    name: Option<String>,
    /// Watch for this long (250ms, 2s), and show the time in each layer too
    #[arg(long, value_name = "T", value_parser = duration, num_args = 0..=1, default_missing_value = "1s")]
    time: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(0));
    let unit = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0)].into_iter().find(|known| unit.eq_ignore_ascii_case(known.0));
    let seconds = number.trim().parse::<f64>().ok().zip(unit).map(|(number, (_, unit))| number * unit);
    let seconds = seconds.filter(|seconds| (0.001..=60.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("write a time from 1ms to 60s, with its unit".into())
}

#[derive(Serialize)]
struct Ratios {
    system_calls: Option<f64>,
    /// Copies of a frame of average size.
    copies: Option<f64>,
    wakeups: Option<f64>,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    stats: Stats,
    per_frame: Ratios,
    per_megabyte: Ratios,
}

impl Shown {
    fn new(stats: Stats) -> Shown {
        let copies = stats.copied_bytes as f64 / stats.bytes.max(1) as f64 * stats.frames as f64;
        let per = |units: f64| {
            let ratio = |count: f64| (stats.bytes > 0 && units > 0.0).then(|| count / units);
            Ratios {
                system_calls: ratio(stats.system_calls as f64),
                copies: ratio(copies),
                wakeups: ratio(stats.wakeups as f64),
            }
        };
        Shown { per_frame: per(stats.frames as f64), per_megabyte: per(stats.bytes as f64 / 1e6), stats }
    }

    fn text(&self, timed: bool) -> String {
        let Stats { name, bytes, frames, packets, connections, dropped_datagrams, refused_over_quota, .. } =
            &self.stats;
        let mut text = format!(
            "{}: {} in {frames} frames, standing for {packets} packets; {connections} connections, \
             {refused_over_quota} refused over the quota, {dropped_datagrams} datagrams dropped\n",
            netweir_control::printable(name),
            output::size(*bytes),
        );
        let Stats { forged_frames, malformed_frames, .. } = self.stats;
        if forged_frames + malformed_frames > 0 {
            text += &format!(
                "from machines: {forged_frames} frames with a forged source and {malformed_frames} malformed ones dropped\n"
            );
        }
        let row = |name: &str, total: String, pick: fn(&Ratios) -> Option<f64>| {
            let cell = |ratios| pick(ratios).map_or("-".into(), |ratio| format!("{ratio:.2}"));
            vec![name.into(), total, cell(&self.per_frame), cell(&self.per_megabyte)]
        };
        let rows = [
            row("system calls", self.stats.system_calls.to_string(), |ratios| ratios.system_calls),
            row("copies", output::size(self.stats.copied_bytes), |ratios| ratios.copies),
            row("wake-ups", self.stats.wakeups.to_string(), |ratios| ratios.wakeups),
        ];
        text += &output::table(&["WORK", ">TOTAL", ">PER FRAME", ">PER MB"], rows);
        if timed {
            let Layers { flow, guest, uplink, tree, polling, asleep } = self.stats.layers;
            let layers = [
                ("guest", guest),
                ("flow", flow),
                ("tree", tree),
                ("uplink", uplink),
                ("polling", polling),
                ("asleep", asleep),
            ];
            let all = layers.iter().map(|layer| layer.1).sum::<u64>().max(1) as f64;
            let row = |(name, ns): (&str, u64)| {
                vec![name.into(), format!("{:.1} ms", ns as f64 / 1e6), format!("{:.1} %", ns as f64 / all * 100.0)]
            };
            text += &output::table(&["LAYER", ">TIME", ">SHARE"], layers.map(row));
        }
        text
    }
}

/// What was counted between two readings.
fn since(mut after: Stats, mut before: Stats) -> Stats {
    fn counts(stats: &mut Stats) -> [&mut u64; 18] {
        let Stats {
            name: _,
            bytes,
            frames,
            packets,
            system_calls,
            copied_bytes,
            wakeups,
            connections,
            refused_over_quota,
            dropped_datagrams,
            shelved,
            forged_frames,
            malformed_frames,
            layers,
        } = stats;
        let Layers { flow, guest, uplink, tree, polling, asleep } = layers;
        [
            bytes,
            frames,
            packets,
            system_calls,
            copied_bytes,
            wakeups,
            connections,
            refused_over_quota,
            dropped_datagrams,
            shelved,
            forged_frames,
            malformed_frames,
            flow,
            guest,
            uplink,
            tree,
            polling,
            asleep,
        ]
    }
    counts(&mut after)
        .into_iter()
        .zip(counts(&mut before))
        .for_each(|(after, before)| *after = after.saturating_sub(*before));
    after
}

pub fn main(options: &Options) -> Result<(), String> {
    let servers = servers::find(options.name.as_deref())?;
    let read = || servers.iter().map(|server| server.ask::<Stats>(Request::Stats)).collect::<Result<Vec<_>, _>>();
    let time = |milliseconds| {
        servers.iter().try_for_each(|server: &Found| server.ask::<()>(Request::Time { milliseconds }).map(drop))
    };
    let mut readings = read()?;
    if let Some(period) = options.time.filter(|_| !servers.is_empty()) {
        time(u32::try_from(period.as_millis()).unwrap_or(u32::MAX))?;
        std::thread::sleep(period);
        // Wakes an idle worker, which then notes its sleep.
        time(0)?;
        readings = read()?.into_iter().zip(readings).map(|(after, before)| Some(since(after?, before?))).collect();
    }
    let shown: Vec<_> = readings.into_iter().flatten().map(Shown::new).collect();
    if options.json {
        return output::print(&output::json(&serde_json::json!({ "servers": shown })));
    }
    if shown.is_empty() {
        output::say("no server is running; `weir run` starts one");
    }
    output::print(&shown.iter().map(|shown| shown.text(options.time.is_some())).collect::<Vec<_>>().join("\n"))
}
