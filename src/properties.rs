//! The words of a policy as the properties of a VIF, which files and scripts read and write one by one.
//!
//! Each reads as its flag would be written.

use crate::subtree::Subtree;
use crate::users;
use netweir_control::lists::{self, Entry};
use netweir_control::protocol::{Lane, Request, Rules, Vif, VifChange};
use netweir_control::values::{show_block, show_queue, show_time};
use netweir_control::{Allow, Error, Matching, Plugin, Policy, words};
use std::path::Path;

/// A word overrides those before it.
pub fn names() -> impl Iterator<Item = &'static str> {
    words::WORDS.into_iter().chain(["allow", "deny", "path", "viflet", "match", "owner"])
}

/// One direction's values, but for its rate and its filter.
pub fn of_lane(lane: &Lane) -> [(&'static str, String); 12] {
    [
        ("min", lane.min.to_string()),
        ("weight", lane.weight.to_string()),
        ("priority", lane.priority.to_string()),
        ("background", show_time(lane.background_us)),
        ("block", show_block(lane.block).into()),
        ("delay", show_time(lane.delay_us)),
        ("jitter", show_time(lane.jitter_us)),
        ("loss", format!("{}%", lane.loss)),
        ("reorder", format!("{}%", lane.reorder)),
        ("seed", lane.seed.to_string()),
        ("queue", show_queue(lane.queue)),
        ("trace", lane.trace.clone().unwrap_or("none".into())),
    ]
}

fn show(name: &str, vif: &Vif) -> String {
    let or_none = |text: &Option<String>| text.clone().unwrap_or("none".into());
    let one = |lane: &Lane| match name {
        "rate" => lane.rate.to_string(),
        "up" => vif.up.rate.to_string(),
        "down" => vif.down.rate.to_string(),
        "filter" => or_none(&lane.filter),
        "path" => vif.flow_path.word().into(),
        "viflet" => or_none(&vif.viflet),
        "match" => or_none(&vif.matching),
        "owner" => vif.owner.clone(),
        // A profile leaves nothing but its values.
        _ => or_none(&of_lane(lane).into_iter().find(|(word, _)| *word == name).map(|(_, value)| value)),
    };
    match [&vif.up, &vif.down].map(one) {
        [up, down] if up == down => up,
        [up, down] => format!("{up},{down}"),
    }
}

/// A list has a line for each rule.
pub fn read(subtree: &Subtree, path: &str, name: &str) -> Result<String, Error> {
    if !["allow", "deny"].contains(&name) {
        return Ok(show(name, &subtree.describe(path, false)?.vif));
    }
    let Rules { allow, deny } = subtree.ask(Request::Rules { path: path.into() })?;
    let Allow::Only(mut rules) = (if name == "allow" { allow } else { Allow::Only(deny) }) else {
        return Ok("all".into());
    };
    rules.sort_unstable();
    Ok(if rules.is_empty() { "none".into() } else { lists::show(&rules).trim_end().into() })
}

fn list(text: &str) -> Result<Vec<Entry>, String> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(vec![Entry::All]);
    }
    lists::parse(text).map_err(|(line, cause)| if line == 1 { cause } else { format!("line {line}: {cause}") })
}

/// Adds one property to a change. The names of files are relative to `directory`.
pub fn write(change: &mut VifChange, name: &str, text: &str, directory: &Path) -> Result<(), String> {
    let mut policy = Policy::default();
    match name {
        "allow" => policy.allow = Some(lists::allow(list(text)?)?),
        "deny" => policy.deny = Some(lists::rules(list(text)?)?),
        "path" => policy.path = Some(text.parse()?),
        "viflet" => policy.viflet = Some(Plugin::parse(text, directory)?),
        "owner" => change.owner = Some(users::id(text)?),
        "match" => {
            let Matching { text, program } = Matching::parse(text)?;
            (change.matching, change.match_program) = (Some(text), program);
        }
        _ => policy = words::parse(name, text, directory)?,
    }
    change.policy = words::combine([std::mem::take(&mut change.policy), policy]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_new_vif_shows_can_be_written_back() {
        let lane = Lane { weight: 1, ..Lane::default() };
        let mut vif = Vif { owner: "root".into(), up: lane.clone(), down: lane, ..Vif::default() };
        vif.down.delay_us = 1500;
        let mut change = VifChange::default();
        for name in names() {
            write(&mut change, name, &show(name, &vif), Path::new("")).unwrap_or_else(|why| panic!("{name}: {why}"));
        }
        assert_eq!((change.policy.up.delay_us, change.policy.down.delay_us), (Some(0), Some(1500)));
        assert_eq!((change.owner, change.matching.as_deref()), (Some(0), Some("")));
    }
}
