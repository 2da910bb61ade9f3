//! `weir vif rules`.

use crate::{output, servers};
use netweir_control::protocol::{Request, Rules};
use netweir_control::{Allow, Rule};

/// Print a VIF's own allow-list and deny-list; those of the VIFs above hold too
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir vif rules /build\n  weir vif rules pip:/ --json")]
pub struct Options {
    /// /a/b on the shared server, or NAME:/a/b on a guest's private one
    path: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let (server, path) = servers::locate(&options.path)?;
    let rules: Rules = server.client.ask(Request::Rules { path }).map_err(|error| error.to_string())?;
    let sorted = |mut rules: Vec<Rule>| {
        rules.sort_unstable();
        rules
    };
    let allow = if let Allow::Only(rules) = rules.allow { Some(sorted(rules)) } else { None };
    let deny = sorted(rules.deny);
    if options.json {
        return output::print(&output::json(&serde_json::json!({ "allow": allow, "deny": deny })));
    }
    let lines = |word, rules: &[Rule]| rules.iter().map(|rule| format!("{word} {rule}\n")).collect::<String>();
    let allowed = match allow.as_deref() {
        None => "allow all\n".into(),
        Some([]) => "allow none\n".into(),
        Some(rules) => lines("allow", rules),
    };
    output::print(&(allowed + &lines("deny", &deny)))
}
