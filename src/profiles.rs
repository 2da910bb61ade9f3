//! `weir profiles`.

use crate::output;
use netweir_control::profiles::{PROFILES, Profile};
use netweir_control::values::{show_queue, show_time};
use netweir_control::{Policy, Rate, Way};

/// List the named links that --profile takes
#[derive(clap::Args)]
#[command(after_help = "\
Delay, jitter, loss and queue are for each direction.

Example:
  weir profiles && weir run --profile 3g -- curl -O https://example.org/app.js")]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let links = PROFILES.iter().filter(|profile| profile.name != "none");
    if options.json {
        let entry = |profile: &Profile| {
            let Policy { up, down, .. } = profile.policy();
            let [up, down] = [up, down].map(|way| Way { trace: None, ..way });
            serde_json::json!({ "name": profile.name, "about": profile.about, "up": up, "down": down })
        };
        return output::print(&output::json(&serde_json::json!({ "profiles": links.map(entry).collect::<Vec<_>>() })));
    }
    let row = |profile: &Profile| {
        let Policy { up, down, .. } = profile.policy();
        vec![
            profile.name.into(),
            Rate(up.rate).to_string(),
            Rate(down.rate).to_string(),
            show_time(up.delay_us.unwrap_or_default()),
            show_time(up.jitter_us.unwrap_or_default()),
            format!("{}%", up.loss.unwrap_or_default()),
            show_queue(up.queue.unwrap_or_default()),
            profile.about.into(),
        ]
    };
    let headings = ["NAME", ">UP", ">DOWN", ">DELAY", ">JITTER", ">LOSS", ">QUEUE", "LIKE"];
    output::print(&output::table(&headings, links.map(row)))
}
