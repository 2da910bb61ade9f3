//! `weir vif ls`.

use crate::{output, properties, servers};
use netweir_control::FlowPath;
use netweir_control::protocol::{Lane, Request, Vif};

/// List VIFs with their policies and counters
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir vif ls\n  weir vif ls /bulk --json")]
pub struct Options {
    /// Only this VIF and those below it [default: all, on all servers]
    path: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let (servers, path) = match &options.path {
        Some(vif) => servers::locate_all(vif).map(|(servers, path)| (servers, Some(path)))?,
        None => (servers::find(None)?, None),
    };
    let mut vifs = Vec::new();
    for server in servers {
        vifs.extend(server.ask::<Vec<Vif>>(Request::Vifs { path: path.clone() })?.unwrap_or_default());
    }
    if options.json {
        return output::print(&output::json(&serde_json::json!({ "vifs": vifs })));
    }
    let row = |vif: &Vif| {
        vec![
            vif.path.clone(),
            vif.owner.clone(),
            vif.guests.to_string(),
            vif.flows.to_string(),
            vif.up.rate.to_string(),
            vif.down.rate.to_string(),
            output::size(vif.up.bytes),
            output::size(vif.down.bytes),
            vif.up.drops.saturating_add(vif.down.drops).to_string(),
            policy(vif),
        ]
    };
    let headings = ["VIF", "OWNER", ">GUESTS", ">FLOWS", ">UP-RATE", ">DOWN-RATE", ">UP", ">DOWN", ">DROPS", "POLICY"];
    output::print(&output::table(&headings, vifs.iter().map(row)))
}

/// What differs from a new VIF, with values as the flags take them.
fn policy(vif: &Vif) -> String {
    let usual = words(&Lane { weight: 1, ..Lane::default() });
    let mut shown = Vec::new();
    for (((word, up), (_, down)), (_, usual)) in words(&vif.up).into_iter().zip(words(&vif.down)).zip(usual) {
        if up != down {
            shown.push(format!("{word}={up},{down}"));
        } else if up != usual {
            shown.push(format!("{word}={up}"));
        }
    }
    shown.extend(vif.matching.iter().map(|matching| format!("match='{matching}'")));
    shown.extend(vif.allow.map(|count| format!("allow={}", rules(count))));
    shown.extend((vif.deny > 0).then(|| format!("deny={}", rules(vif.deny))));
    let filters = match [&vif.up.filter, &vif.down.filter] {
        [up, down] if up == down => vec![("", up)],
        [up, down] => vec![("up.", up), ("down.", down)],
    };
    shown.extend(filters.into_iter().filter_map(|(way, text)| Some(format!("{way}filter='{}'", text.as_ref()?))));
    shown.extend([("up", &vif.up), ("down", &vif.down)].into_iter().filter_map(|(way, lane)| counters(way, lane)));
    shown.extend(
        vif.divert.iter().map(|text| if text.is_empty() { "divert=all".into() } else { format!("divert='{text}'") }),
    );
    shown.extend(
        vif.viflet.iter().map(|name| format!("viflet={name}{}", if vif.viflet_failed { "(failed)" } else { "" })),
    );
    shown.extend((vif.captures > 0).then(|| format!("captures={}", vif.captures)));
    shown.extend((vif.flow_path != FlowPath::Inherit).then(|| format!("path={}", vif.flow_path.word())));
    shown.join(" ")
}

fn rules(count: u32) -> String {
    match count {
        0 => "none".into(),
        1 => "(1 rule)".into(),
        _ => format!("({count} rules)"),
    }
}

/// A filter's scratch words, up to the last that is not zero.
fn counters(way: &str, lane: &Lane) -> Option<String> {
    let used = &lane.filter_counters[..=lane.filter_counters.iter().rposition(|&word| word != 0)?];
    Some(format!("{way}.counters={}", used.iter().map(u32::to_string).collect::<Vec<_>>().join(",")))
}

/// A seed is of no interest without something random.
fn words(lane: &Lane) -> [(&'static str, String); 12] {
    let is_random = lane.jitter_us > 0 || lane.loss > 0.0 || lane.reorder > 0.0;
    properties::of_lane(&Lane { seed: if is_random { lane.seed } else { 0 }, ..lane.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_set_is_shown() {
        let lane = Lane { weight: 1, seed: 7, ..Lane::default() };
        let mut vif = Vif { up: lane.clone(), down: lane, ..Vif::default() };
        assert_eq!(policy(&vif), "");
        (vif.up.priority, vif.down.priority, vif.down.delay_us, vif.matching) = (2, 2, 1500, Some("udp".into()));
        assert_eq!(policy(&vif), "priority=2 delay=none,1.5ms match='udp'");
    }

    #[test]
    fn rules_filters_and_their_counters_are_shown() {
        let lane = Lane { weight: 1, filter: Some("tcp".into()), ..Lane::default() };
        let mut vif = Vif { up: lane.clone(), down: lane, allow: Some(0), deny: 2, ..Vif::default() };
        assert_eq!(policy(&vif), "allow=none deny=(2 rules) filter='tcp'");
        (vif.allow, vif.deny, vif.down.filter, vif.up.filter_counters) = (None, 0, None, vec![0, 7, 0]);
        (vif.divert, vif.captures) = (Some(String::new()), 1);
        assert_eq!(policy(&vif), "up.filter='tcp' up.counters=0,7 divert=all captures=1");
    }
}
