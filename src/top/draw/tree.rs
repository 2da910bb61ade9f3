//! The table of VIFs and guests.

use crate::top::app::App;
use crate::top::board::{Board, HISTORY};
use crate::top::columns::{self, Column};
use crate::top::figures;
use crate::top::rows::Row;
use netweir_control::Block;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

#[derive(Clone, Copy)]
enum Shows {
    Name,
    Speed(usize),
    Graph(usize),
    Queue,
    Drops,
    Flows,
    Policy,
}

pub fn draw(buffer: &mut Buffer, area: Rect, app: &mut App) {
    let App { rows, boards, tree, in_flows, .. } = app;
    let longest = rows.iter().map(|row| columns::width(&name(row, &boards[&row.subject.server]))).max().unwrap_or(0);
    let column = |shows, heading, rank, width, widest| Column { shows, heading, rank, width, widest };
    let room = usize::from(area.width);
    let all = [
        column(Shows::Name, "VIF", 0, longest.min(room / 4).max(10), longest),
        column(Shows::Speed(0), ">UP bit/s", 0, 11, 11),
        column(Shows::Graph(0), "", 3, 6, HISTORY.min(room / 7)),
        column(Shows::Speed(1), ">DOWN bit/s", 0, 11, 11),
        column(Shows::Graph(1), "", 3, 6, HISTORY.min(room / 7)),
        column(Shows::Queue, ">QUEUE", 1, 6, 6),
        column(Shows::Drops, ">DROPS", 2, 5, 5),
        column(Shows::Flows, ">FLOWS", 4, 5, 5),
        column(Shows::Policy, " POLICY", 5, 24, usize::MAX),
    ];
    super::table(buffer, area, &columns::fit(&all, room), (tree, rows.len(), !*in_flows), |index, column| {
        cell(&rows[index], &boards[&rows[index].subject.server], column)
    });
}

fn name(row: &Row, board: &Board) -> String {
    let name = match row.guest.map(|guest| &board.snapshot.guests[guest]) {
        Some(guest) => format!("{} [{}]", guest.name, guest.pid),
        None if row.depth == 0 => row.subject.vif.clone(),
        None => row.subject.vif.rsplit('/').next().unwrap_or_default().into(),
    };
    format!("{}{}{}", row.branch, netweir_control::printable(&name), if row.folded { " +" } else { "" })
}

fn cell(row: &Row, board: &Board, column: &Column<Shows>) -> (String, Style) {
    let vif = &board.snapshot.vifs[row.vif];
    let (lanes, meter, plain) = ([&vif.up, &vif.down], board.meter(vif), Style::new());
    let count = |count: u64| (figures::round(count as f64), if count == 0 { plain.dim() } else { plain });
    match column.shows {
        Shows::Name => {
            // A deep row gives up its outer lines before its name.
            let excess = (row.depth * 2).saturating_sub(column.width.saturating_sub(6).max(2));
            let name: String = name(row, board).chars().skip(excess).collect();
            (name, if row.guest.is_some() { plain.cyan() } else { plain })
        }
        _ if row.guest.is_some() => (String::new(), plain),
        Shows::Speed(_) if board.trouble.is_some() => ("no answer".into(), plain.red()),
        Shows::Speed(way) if lanes[way].block != Block::None => ("blocked".into(), plain.red()),
        Shows::Speed(way) => {
            let (speed, limit) = (board.speeds(vif).map(|speeds| speeds[way]), lanes[way].rate.0);
            let full = speed.zip(limit).is_some_and(|(speed, limit)| speed >= limit as f64 * 0.9);
            let limit = limit.map_or(String::new(), |limit| format!("/{}", figures::round(limit as f64)));
            (speed.map_or("-".into(), figures::short) + &limit, if full { plain.yellow() } else { plain })
        }
        Shows::Graph(way) => {
            let readings: Vec<_> = meter.iter().flat_map(|meter| &meter.history).map(|speeds| speeds[way]).collect();
            (figures::graph(&readings, lanes[way].rate.0, column.width), [plain.magenta(), plain.green()][way])
        }
        Shows::Queue => match vif.up.queue_delay_us.max(vif.down.queue_delay_us) {
            0 => count(0),
            wait => (figures::time(wait), plain),
        },
        Shows::Drops => {
            let (text, style) = count(vif.up.drops.saturating_add(vif.down.drops));
            (text, if meter.is_some_and(|meter| meter.dropping) { style.red().bold() } else { style })
        }
        Shows::Flows => count(row.flows),
        Shows::Policy => (format!(" {}", figures::policy(vif)), plain),
    }
}
