//! The servers' trees, laid out as rows: each VIF, then its guests, then its children.

use super::board::Board;
use netweir_control::protocol::{Guest, Vif};
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::rc::Rc;

/// What a row is about. It outlasts a snapshot, as a row's position does not.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub server: Rc<Path>,
    pub vif: String,
    pub guest: Option<u32>,
}

pub struct Row {
    pub subject: Subject,
    /// Places in the server's snapshot.
    pub vif: usize,
    pub guest: Option<usize>,
    pub depth: usize,
    /// The tree's lines, left of the name.
    pub branch: String,
    pub folded: bool,
    /// Those of the VIF and all below it.
    pub flows: u64,
}

/// Whether `path` is `ancestor` or below it.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || ancestor.ends_with('/'))
}

/// `vifs` has each VIF before its children, and those before its next sibling.
fn depths_and_flows(vifs: &[Vif]) -> Vec<(usize, u64)> {
    let mut found = Vec::<(usize, u64)>::with_capacity(vifs.len());
    let mut ancestors = Vec::<usize>::new();
    for (index, vif) in vifs.iter().enumerate() {
        while ancestors.pop_if(|last| !is_within(&vif.path, &vifs[*last].path)).is_some() {}
        found.push((ancestors.len(), 0));
        ancestors.push(index);
        ancestors.iter().for_each(|&ancestor| found[ancestor].1 += u64::from(vif.flows));
    }
    found
}

/// Puts each VIF just before those below it, and siblings in the order of their names.
pub fn sort(vifs: &mut [Vif]) {
    vifs.sort_by(|a, b| a.path.trim_end_matches('/').split('/').cmp(b.path.trim_end_matches('/').split('/')));
}

pub fn rows(server: &Rc<Path>, board: &Board, folded: &HashSet<Subject>) -> Vec<Row> {
    let vifs = &board.snapshot.vifs;
    let mut guests = HashMap::<&str, Vec<(usize, &Guest)>>::new();
    for (index, guest) in board.snapshot.guests.iter().enumerate() {
        guests.entry(&guest.vif).or_default().push((index, guest));
    }
    let mut rows = Vec::new();
    let mut hidden_below = usize::MAX;
    for (index, (vif, (depth, flows))) in vifs.iter().zip(depths_and_flows(vifs)).enumerate() {
        if depth > hidden_below {
            continue;
        }
        let subject = |guest| Subject { server: server.clone(), vif: vif.path.clone(), guest };
        let row = |subject, guest, depth, folded| Row {
            subject,
            vif: index,
            guest,
            depth,
            branch: String::new(),
            folded,
            flows,
        };
        let folded = folded.contains(&subject(None));
        hidden_below = if folded { depth } else { usize::MAX };
        rows.push(row(subject(None), None, depth, folded));
        let own = guests.get(vif.path.as_str()).filter(|_| !folded).into_iter().flatten();
        rows.extend(own.map(|(place, guest)| row(subject(Some(guest.id)), Some(*place), depth + 1, false)));
    }
    draw_branches(&mut rows);
    rows
}

fn draw_branches(rows: &mut [Row]) {
    // Going upwards: whether a later row continues the line at each depth.
    let mut continues = Vec::new();
    for row in rows.iter_mut().rev() {
        continues.resize(row.depth, false);
        if let Some((own, above)) = continues.split_last_mut() {
            row.branch = above.iter().map(|line| if *line { "│ " } else { "  " }).collect();
            row.branch += if std::mem::replace(own, true) { "├ " } else { "└ " };
        }
    }
}
