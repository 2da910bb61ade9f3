//! The flags that make a policy, for `weir run` and `weir vif`.

use crate::output;
use netweir_control::lists::{self, Entry};
use netweir_control::{FlowPath, Plugin, Policy, Way, proxies, words};
use std::path::{Path, PathBuf};

// Each flag holds its own part of the policy. (clap would show a doc comment as help.)
#[derive(clap::Args, Default)]
pub struct PolicyFlags {
    /// The most that may pass each way, or none
    #[arg(long, value_name = "R", value_parser = word("rate"), help_heading = "Policy", allow_hyphen_values = true)]
    rate: Option<Box<Policy>>,
    /// The most that may be sent; overrides --rate
    #[arg(long, value_name = "R", value_parser = word("up"), help_heading = "Policy", allow_hyphen_values = true)]
    up: Option<Box<Policy>>,
    /// The most that may be received; overrides --rate
    #[arg(long, value_name = "R", value_parser = word("down"), help_heading = "Policy", allow_hyphen_values = true)]
    down: Option<Box<Policy>>,
    /// The rate that is guaranteed, or none
    #[arg(long, value_name = "R", value_parser = word("min"), help_heading = "Policy", allow_hyphen_values = true)]
    min: Option<Box<Policy>>,
    /// The share among siblings of equal priority, 1 at first
    #[arg(long, value_name = "N", value_parser = word("weight"), help_heading = "Policy", allow_hyphen_values = true)]
    weight: Option<Box<Policy>>,
    /// A higher one goes first, 0 at first
    #[arg(long, value_name = "N", value_parser = word("priority"), help_heading = "Policy", allow_hyphen_values = true)]
    priority: Option<Box<Policy>>,
    /// Give way to programs outside weir: slow down when the real link's round trip rises by T (15ms)
    #[arg(long, value_name = "T", value_parser = word("background"), help_heading = "Policy")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = words::USUAL_BACKGROUND)]
    background: Option<Box<Policy>>,
    /// Stop giving way
    #[arg(long, overrides_with = "background", help_heading = "Policy")]
    no_background: bool,
    /// Cut the link: traffic waits (hold, the default), vanishes (drop) or is reset (refuse)
    #[arg(long, value_name = "hold|drop|refuse", value_parser = word("block"), help_heading = "Policy")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = words::USUAL_BLOCK)]
    block: Option<Box<Policy>>,
    /// Restore the link
    #[arg(long, overrides_with = "block", help_heading = "Policy")]
    no_block: bool,
    /// Delay each direction, so that 50ms adds 100 ms to a round trip; or UP,DOWN
    #[arg(long, value_name = "T", value_parser = word("delay"), help_heading = "Policy", allow_hyphen_values = true)]
    delay: Option<Box<Policy>>,
    /// Vary the delay by this much; or UP,DOWN
    #[arg(long, value_name = "T", value_parser = word("jitter"), help_heading = "Policy", allow_hyphen_values = true)]
    jitter: Option<Box<Policy>>,
    /// Lose this share of the packets; or UP,DOWN
    #[arg(long, value_name = "P%", value_parser = word("loss"), help_heading = "Policy", allow_hyphen_values = true)]
    loss: Option<Box<Policy>>,
    /// Deliver this share of the packets out of order; or UP,DOWN
    #[arg(long, value_name = "P%", value_parser = word("reorder"), help_heading = "Policy", allow_hyphen_values = true)]
    reorder: Option<Box<Policy>>,
    /// Make jitter, loss and reordering repeatable
    #[arg(long, value_name = "N", value_parser = word("seed"), help_heading = "Policy", allow_hyphen_values = true)]
    seed: Option<Box<Policy>>,
    /// A drop-tail queue this deep (200ms, 100p), as on a bloated link, or none; needs a rate or a trace
    #[arg(long, value_name = "T|Np", value_parser = word("queue"), help_heading = "Policy", allow_hyphen_values = true)]
    queue: Option<Box<Policy>>,
    /// A named link: 3g, 4g, dsl, satellite or none; other flags override it
    #[arg(long, value_name = "NAME", value_parser = word("profile"), help_heading = "Policy")]
    profile: Option<Box<Policy>>,
    /// Deliver packets at the times of a Mahimahi trace; or UP,DOWN, or none
    #[arg(long, value_name = "FILE", help_heading = "Policy")]
    trace: Option<String>,
    /// Queue packets with this WebAssembly module; or none
    #[arg(long, value_name = "FILE[:KEY=VALUE,...]", help_heading = "Policy")]
    viflet: Option<String>,
    /// With sockets, TCP runs at native speed wherever no policy needs its packets; frames is safer
    #[arg(long = "path", value_name = "frames|sockets", help_heading = "Policy")]
    flow_path: Option<FlowPath>,
    /// Refuse all but this HOST[:PORTS][/tcp|/udp|/icmp|/dns]; may be repeated. none allows nothing, all lifts the list
    #[arg(long, value_name = "RULE", help_heading = "Firewall")]
    allow: Vec<Entry>,
    /// Allow the rules in this file, one a line; may be repeated
    #[arg(long, value_name = "FILE", help_heading = "Firewall")]
    allow_from: Vec<PathBuf>,
    /// Refuse this, even if it is allowed; may be repeated. none lifts the list
    #[arg(long, value_name = "RULE", help_heading = "Firewall")]
    deny: Vec<Entry>,
    /// Pass only the packets that match a tcpdump expression or what `tcpdump -ddd` prints; or none
    #[arg(long, value_name = "EXPR", help_heading = "Firewall")]
    filter: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Direction {
    Up,
    Down,
}

fn word(name: &'static str) -> impl Fn(&str) -> Result<Box<Policy>, String> + Clone {
    move |text| words::parse(name, text, Path::new("")).map(Box::new)
}

impl PolicyFlags {
    /// Reads the traces and the lists, which may be pipes: call it once.
    pub fn policy(&self) -> Result<Policy, String> {
        let parsed = [
            &self.profile,
            &self.rate,
            &self.up,
            &self.down,
            &self.min,
            &self.weight,
            &self.priority,
            &self.background,
            &self.block,
            &self.delay,
            &self.jitter,
            &self.loss,
            &self.reorder,
            &self.seed,
            &self.queue,
        ];
        let mut parts: Vec<_> = parsed.into_iter().flatten().cloned().collect();
        parts.extend(self.no_background.then(|| word("background")("none")).transpose()?);
        parts.extend(self.no_block.then(|| word("block")("none")).transpose()?);
        parts.extend(self.trace.as_deref().map(word("trace")).transpose()?);
        parts.extend(
            self.filter.as_deref().map(word("filter")).transpose().map_err(|cause| format!("--filter: {cause}"))?,
        );
        let viflet = self.viflet.as_deref().map(|text| Plugin::parse(text, Path::new(""))).transpose();
        let viflet = viflet.map_err(|cause| format!("--viflet: {cause}"))?;
        Ok(words::combine(parts.into_iter().map(|part| *part).chain([Policy {
            path: self.flow_path,
            viflet,
            ..self.lists()?
        }])))
    }

    fn lists(&self) -> Result<Policy, String> {
        let mut allowed = self.allow.clone();
        for file in &self.allow_from {
            allowed.extend(lists::read(file)?);
        }
        let given = |entries: Vec<Entry>| Some(entries).filter(|entries| !entries.is_empty());
        let allow = given(allowed).map(lists::allow).transpose().map_err(|cause| format!("--allow: {cause}"))?;
        let deny =
            given(self.deny.clone()).map(lists::rules).transpose().map_err(|cause| format!("--deny: {cause}"))?;
        let policy = Policy { allow, deny, ..Policy::default() };
        proxies::warning(&policy).inspect(|warning| output::say(warning));
        Ok(policy)
    }

    /// The policy for one direction, with the other left as it is.
    pub fn one_way(&self, direction: Direction) -> Result<Policy, String> {
        let mut policy = match direction {
            _ if !(self.allow.is_empty() && self.allow_from.is_empty() && self.deny.is_empty()) => {
                Err("--allow and --deny hold for both directions; give them in a command without --dir".to_owned())
            }
            Direction::Up if self.down.is_none() => Ok(Policy { down: Way::default(), ..self.policy()? }),
            Direction::Down if self.up.is_none() => Ok(Policy { up: Way::default(), ..self.policy()? }),
            _ => Err("--dir leaves out the direction that --up or --down is for; drop one of them".into()),
        }?;
        if let Some(viflet) = &mut policy.viflet {
            if viflet.module.is_empty() {
                return Err("a VIF has one viflet for both directions; remove it without --dir".into());
            }
            viflet.settings.push(("dir".into(), ["up", "down"][direction as usize].into()));
        }
        Ok(policy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::{CommandFactory, Parser};
    use netweir_control::{Allow, Block, Filter, Queue, Trace};

    #[derive(Parser)]
    #[command(args_override_self = true)]
    struct Command {
        #[command(flatten)]
        flags: PolicyFlags,
        rest: Vec<String>,
    }

    fn policy(line: &str) -> Policy {
        Command::try_parse_from(format!("weir {line}").split_whitespace()).unwrap().flags.policy().unwrap()
    }

    #[test]
    fn every_word_is_a_flag_with_an_effect() {
        for word in words::WORDS.into_iter().chain(lists::WORDS) {
            assert!(Command::command().get_arguments().any(|flag| flag.get_long() == Some(word)), "{word}");
        }
        let all = policy(
            "--rate 2mbit --min 1mbit --weight 3 --priority -4 --background --block --delay 5ms --jitter 6us \
             --loss 7% --reorder 8% --seed 9 --queue 10p --trace none --filter none",
        );
        let way = Way {
            rate: Some(2_000_000),
            min: Some(1_000_000),
            weight: Some(3),
            priority: Some(-4),
            background_us: Some(15_000),
            block: Some(Block::Hold),
            delay_us: Some(5000),
            jitter_us: Some(6),
            loss: Some(7.0),
            reorder: Some(8.0),
            seed: Some(9),
            queue: Some(Queue::Packets(10)),
            trace: Some(Trace::default()),
            filter: Some(Filter::default()),
        };
        assert_eq!(all, Policy { up: way.clone(), down: way, ..Policy::default() });
        assert!(policy("").is_empty());
    }

    #[test]
    fn rules_add_up() {
        let rules = |text: &str| text.split_whitespace().map(|rule| rule.parse().unwrap()).collect::<Vec<_>>();
        let Policy { allow, deny, .. } = policy("--allow b --deny c --allow a:1,2 --deny d --allow-from /dev/null");
        assert_eq!((allow, deny), (Some(Allow::Only(rules("a:1,2 b"))), Some(rules("c d"))));
        assert_eq!(policy("--allow-from /dev/null"), policy("--allow none"));
        let Policy { allow, deny, .. } = policy("--allow all --deny none");
        assert_eq!((allow, deny), (Some(Allow::All), Some(Vec::new())));
    }

    #[test]
    fn the_narrower_flag_wins_in_any_order() {
        let Policy { up, down, .. } = policy("--up 1mbit --rate 2mbit --delay 0 --profile 3g");
        assert_eq!((up.rate, down.rate), (Some(1_000_000), Some(2_000_000)));
        assert_eq!((up.delay_us, up.jitter_us), (Some(0), Some(10_000)));
    }

    #[test]
    fn an_optional_value_needs_its_sign_and_the_last_word_counts() {
        assert_eq!(policy("--block drop").up.block, Some(Block::Hold));
        assert_eq!(policy("--no-block --block=drop").up.block, Some(Block::Drop));
        assert_eq!(policy("--block --no-block").up.block, Some(Block::None));
        assert_eq!(policy("--background=5ms").down.background_us, Some(5000));
        assert_eq!(policy("--background --no-background").down.background_us, Some(0));
    }
}
