//! The changes that keys make to a VIF's policy.

use super::board::Speeds;
use netweir_control::{Block, Policy, Rate, Way};

/// Up and down.
pub type Ways = [bool; 2];

pub fn rate(ways: Ways, rate: Rate) -> Policy {
    rates(ways.map(|chosen| chosen.then_some(rate.0.unwrap_or(0))))
}

fn rates(rates: [Option<u64>; 2]) -> Policy {
    let [up, down] = rates.map(|rate| Way { rate, ..Way::default() });
    Policy { up, down, ..Policy::default() }
}

pub fn block(block: Block) -> Policy {
    let way = Way { block: Some(block), ..Way::default() };
    Policy { up: way.clone(), down: way, ..Policy::default() }
}

/// Round rates, from the lowest that a VIF can have to the highest.
fn ladder() -> impl DoubleEndedIterator<Item = u64> {
    let decade = |power| [10, 15, 20, 30, 40, 50, 60, 80].map(|step| step * 10u64.pow(power));
    (2..11).flat_map(decade).chain([1_000_000_000_000])
}

pub fn raised(limits: [Rate; 2]) -> Result<Policy, &'static str> {
    if limits == [Rate(None); 2] {
        return Err("there is no limit to raise; press r to type one");
    }
    Ok(rates(limits.map(|limit| limit.0.map(|limit| ladder().find(|step| *step > limit).unwrap_or(limit)))))
}

/// Without any limit, it starts below the speed of the busier direction, and limits only that:
/// the other often carries just acknowledgements.
pub fn lowered(limits: [Rate; 2], speeds: Option<Speeds>) -> Result<Policy, &'static str> {
    let below = |rate: f64| ladder().rfind(|step| (*step as f64) < rate);
    if limits != [Rate(None); 2] {
        return Ok(rates(limits.map(|limit| limit.0.map(|limit| below(limit as f64).unwrap_or(limit)))));
    }
    let [up, down] = speeds.unwrap_or_default();
    let step = below(up.max(down)).ok_or("there is no limit or traffic to start from; press r to type a rate")?;
    Ok(rates([up >= down, down >= up].map(|busier| busier.then_some(step))))
}

/// A change in a few words.
pub fn describe(policy: &Policy) -> String {
    let limit = |rate: u64| Rate(Some(rate).filter(|rate| *rate != 0));
    match (policy.up.block, policy.up.rate, policy.down.rate) {
        (Some(Block::None), ..) => "unblocked".into(),
        (Some(_), ..) => "blocked; b lets it go on".into(),
        (_, Some(up), Some(down)) if up == down => format!("rate {}", limit(up)),
        (_, up, down) => {
            let ways = [("up", up), ("down", down)].into_iter();
            ways.filter_map(|(way, rate)| Some(format!("{way} {}", limit(rate?)))).collect::<Vec<_>>().join(", ")
        }
    }
}
