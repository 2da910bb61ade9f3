//! The selection in full, and its flows, busiest first.

use super::{cut_top, text};
use crate::output;
use crate::top::app::App;
use crate::top::board::{Board, Speeds};
use crate::top::columns::{self, Column};
use crate::top::figures;
use crate::top::rows::{self, Row};
use netweir_control::protocol::Flow;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

type Measured<'a> = (&'a Flow, Option<Speeds>);
type Shows = fn(Measured) -> String;

pub fn draw(buffer: &mut Buffer, mut area: Rect, app: &mut App) {
    let Some(row) = app.rows.get(app.tree.at) else { return };
    let board = &app.boards[&row.subject.server];
    let flows = chosen(row, board);
    let rule = cut_top(&mut area, 1);
    text(buffer, rule, &"─".repeat(rule.width.into()), Style::new().dim());
    text(buffer, rule, &title(row, board), Style::new().not_dim());
    if flows.is_empty() {
        return text(buffer, cut_top(&mut area, 1), "no flows", Style::new().dim());
    }

    let column = |heading, rank, width, shows: Shows| Column { shows, heading, rank, width, widest: width };
    let wide = |heading, rank, least: usize, shows: Shows| {
        let widest = flows.iter().map(|flow| columns::width(&shows(*flow))).max().unwrap_or(0).max(str::len(heading));
        Column { shows, heading, rank, width: least.min(widest), widest }
    };
    let all = [
        wide("GUEST", 2, 10, |(flow, _)| flow.guest.clone()),
        column(">PID", 6, 7, |(flow, _)| flow.pid.map_or("-".into(), |pid| pid.to_string())),
        wide("VIF", 4, 16, |(flow, _)| flow.vif.clone()),
        column("PROTO", 1, 5, |(flow, _)| flow.protocol.to_string()),
        wide("LOCAL", 7, 30, |(flow, _)| flow.local.to_string()),
        wide("REMOTE", 0, 21, |(flow, _)| flow.remote.to_string()),
        column("STATE", 5, 11, |(flow, _)| flow.state.clone()),
        column(">UP", 0, 5, |(_, speeds)| speeds.map_or("-".into(), |speeds| figures::short(speeds[0]))),
        column(">DOWN", 0, 5, |(_, speeds)| speeds.map_or("-".into(), |speeds| figures::short(speeds[1]))),
        column(">SENT", 3, 8, |(flow, _)| output::size(flow.up_bytes)),
        column(">RECEIVED", 3, 8, |(flow, _)| output::size(flow.down_bytes)),
    ];
    let columns = columns::fit(&all, area.width.into());
    super::table(buffer, area, &columns, (&mut app.flows, flows.len(), app.in_flows), |index, column| {
        ((column.shows)(flows[index]), Style::new())
    });
}

fn chosen<'a>(row: &Row, board: &'a Board) -> Vec<Measured<'a>> {
    let guest = row.guest.map(|guest| &board.snapshot.guests[guest].name);
    let mut flows: Vec<_> = (board.snapshot.flows.iter().zip(&board.flow_speeds))
        .filter(|(flow, _)| rows::is_within(&flow.vif, &row.subject.vif))
        .filter(|(flow, _)| guest.is_none_or(|name| *name == flow.guest))
        .map(|(flow, speeds)| (flow, speeds.filter(|_| board.trouble.is_none())))
        .collect();
    let speed = |(_, speeds): &Measured| speeds.map_or(0.0, |[up, down]| up + down);
    flows.sort_by(|a, b| speed(b).total_cmp(&speed(a)));
    flows
}

fn title(row: &Row, board: &Board) -> String {
    let vif = &board.snapshot.vifs[row.vif];
    let guest = row.guest.map(|guest| &board.snapshot.guests[guest]);
    let restarts = board.snapshot.restarts;
    let parts = [
        guest.map_or(vif.path.clone(), |guest| format!("{} [{}] in {}", guest.name, guest.pid, vif.path)),
        figures::policy(vif),
        if vif.owner.is_empty() { String::new() } else { format!("owner {}", vif.owner) },
        if restarts == 0 { String::new() } else { format!("restarts {restarts}") },
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("  ") + " "
}
