//! Prometheus's text format, version 0.0.4.

use netweir_control::Block;
use netweir_control::protocol::{Lane, Server, Stats, Vif};
use std::fmt::{Display, Write};

/// A metric's name after `weir_`, and its help. It is a counter if the name ends in `_total`.
type Metric = (&'static str, &'static str);
/// `None` leaves the series out.
type Reading = fn(&Lane) -> Option<f64>;

const LANES: [(Metric, Reading); 7] = [
    (("vif_bytes_total", "IP bytes carried, with the VIFs below."), |lane| Some(lane.bytes as f64)),
    (("vif_packets_total", "Packets of up to 1500 bytes, with the VIFs below."), |lane| Some(lane.packets as f64)),
    (("vif_drops_total", "Packets dropped, with the VIFs below."), |lane| Some(lane.drops as f64)),
    (("vif_rate_bytes_per_second", "The ceiling, if there is one."), |lane| Some(lane.rate.0? as f64 / 8.0)),
    (("vif_min_bytes_per_second", "The guaranteed rate, if there is one."), |lane| Some(lane.min.0? as f64 / 8.0)),
    (("vif_queue_delay_seconds", "How long traffic has lately waited."), |lane| Some(lane.queue_delay_us as f64 / 1e6)),
    (("vif_blocked", "1 while the VIF itself is blocked."), |lane| Some(f64::from(lane.block != Block::None))),
];

pub fn page(server: &Server, vifs: &[Vif], stats: &Stats) -> String {
    let mut page = String::new();
    let identity = format!("{{name=\"{}\",version=\"{}\"}}", escaped(&server.name), escaped(&server.version));
    family(&mut page, ("server_info", "The server's name and version."), [(identity, 1)]);
    for (metric, value) in [
        (("guests", "Guests of the server."), server.guests.len() as u64),
        (("vifs", "VIFs in the tree."), vifs.len() as u64),
        (("worker_restarts_total", "Workers replaced after dying."), server.restarts.into()),
        (("upgrades_total", "Moves to a new binary."), server.upgrades.into()),
        (("connections_total", "TCP connections opened."), stats.connections),
        (("quota_refusals_total", "Flows refused because a guest was over a quota."), stats.refused_over_quota),
        (("forged_frames_total", "Frames of machines dropped for their source address."), stats.forged_frames),
        (
            ("malformed_frames_total", "Frames and descriptors of machines dropped as malformed."),
            stats.malformed_frames,
        ),
        (("payload_bytes_total", "Payload carried, both ways."), stats.bytes),
        (("worker_frames_total", "Spliced runs, and frames read or written."), stats.frames),
        (("worker_system_calls_total", "System calls of the worker."), stats.system_calls),
        (("worker_wakeups_total", "Times that the worker was woken."), stats.wakeups),
        (("worker_copied_bytes_total", "Bytes copied into or out of the worker."), stats.copied_bytes),
    ] {
        family(&mut page, metric, [("", value)]);
    }

    let vifs: Vec<_> = vifs.iter().map(|vif| (escaped(&vif.path), vif)).collect();
    let each = |count: fn(&Vif) -> u32| vifs.iter().map(move |(path, vif)| (format!("{{vif=\"{path}\"}}"), count(vif)));
    family(&mut page, ("vif_guests", "Guests of the VIF itself."), each(|vif| vif.guests));
    family(&mut page, ("vif_flows", "Open flows of the VIF itself."), each(|vif| vif.flows));
    for (metric, reading) in LANES {
        let lanes = vifs.iter().flat_map(|(path, vif)| [(path, "up", &vif.up), (path, "down", &vif.down)]);
        let series = lanes.filter_map(|(path, direction, lane)| {
            reading(lane).map(|value| (format!("{{vif=\"{path}\",direction=\"{direction}\"}}"), value))
        });
        family(&mut page, metric, series);
    }
    page
}

fn family(page: &mut String, (name, help): Metric, series: impl IntoIterator<Item = (impl Display, impl Display)>) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let _ = writeln!(page, "# HELP weir_{name} {help}\n# TYPE weir_{name} {kind}");
    for (labels, value) in series {
        let _ = writeln!(page, "weir_{name}{labels} {value}");
    }
}

fn escaped(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use netweir_control::Rate;
    use serde_json::{from_value, json};

    fn page_of(vifs: &[Vif]) -> String {
        let server = json!({"name": "shared", "version": "1.2.3", "socket": "/s", "keeper_pid": 1, "spare_pid": 2,
            "worker_pid": 3, "controller_pid": 4, "porter_pid": 5, "restarts": 6, "upgrades": 7, "shared": true,
            "guests": [], "vifs": []});
        let stats = json!({"name": "shared", "bytes": 1, "frames": 2, "packets": 3, "system_calls": 4,
            "copied_bytes": 5, "wakeups": 6, "connections": 7, "refused_over_quota": 8, "dropped_datagrams": 9,
            "shelved": 0, "layers": {"flow": 0, "guest": 0, "uplink": 0, "tree": 0, "polling": 0, "asleep": 0}});
        page(&from_value(server).unwrap(), vifs, &from_value(stats).unwrap())
    }

    #[test]
    fn figures_are_in_base_units_and_no_ceiling_is_no_series() {
        let up = Lane { rate: Rate(Some(8_000_000)), bytes: 1 << 40, queue_delay_us: 2500, ..Lane::default() };
        let down = Lane { drops: 3, block: Block::Hold, ..Lane::default() };
        let page = page_of(&[Vif { path: "/a".into(), flows: 2, up, down, ..Vif::default() }]);
        for line in [
            "# TYPE weir_vif_bytes_total counter",
            "# TYPE weir_vif_flows gauge",
            r#"weir_server_info{name="shared",version="1.2.3"} 1"#,
            "weir_worker_restarts_total 6",
            "weir_quota_refusals_total 8",
            r#"weir_vif_flows{vif="/a"} 2"#,
            r#"weir_vif_bytes_total{vif="/a",direction="up"} 1099511627776"#,
            r#"weir_vif_rate_bytes_per_second{vif="/a",direction="up"} 1000000"#,
            r#"weir_vif_queue_delay_seconds{vif="/a",direction="up"} 0.0025"#,
            r#"weir_vif_drops_total{vif="/a",direction="down"} 3"#,
            r#"weir_vif_blocked{vif="/a",direction="down"} 1"#,
        ] {
            assert!(page.lines().any(|found| found == line), "{line} is not in\n{page}");
        }
        assert!(!page.contains(r#"weir_vif_rate_bytes_per_second{vif="/a",direction="down"}"#));
    }

    #[test]
    fn a_name_stays_inside_its_label() {
        let page = page_of(&[Vif { path: "a\\\"} 1\nb:/".into(), ..Vif::default() }]);
        assert!(page.contains(r#"weir_vif_flows{vif="a\\\"} 1\nb:/"} 0"#), "{page}");
        assert!(page.lines().all(|line| line.starts_with("# ") || line.starts_with("weir_")));
    }
}
