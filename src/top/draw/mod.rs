//! The picture: a summary, the tree, the selection's flows, and a line for keys and messages.

mod flows;
mod tree;

use super::app::{App, Scroll, Tone};
use super::columns::{self, Column, clip};
use netweir_control::printable;
use ratatui::Frame;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};

const HELP: &str = "\
Limits of the selected VIF
  r      type a rate, such as 5mbit
  u, d   the same, only up or down
  +, -   a step higher or lower
  n      no limit
  b      block (hold), or unblock
Moving
  ↑ ↓ PgUp PgDn Home End, j k g G
  ← →    fold or unfold, also h l
  Tab    between tree and flows
  q      quit
Figures
  Rates are bit/s: now/limit.
  VIFs count IP bytes, flows payload.
  QUEUE is the wait for a turn.
  A full bar is the limit, or the peak.";

/// The longest that fits is shown.
const KEYS: [&str; 3] = [
    "r rate  u up  d down  +/- step  n no limit  b block  Tab flows  ? help  q quit",
    "r rate  +/- step  n no limit  b block  ? help  q quit",
    "r rate  +/-  b block  ? help  q quit",
];

pub fn draw(frame: &mut Frame, app: &mut App) {
    app.lay_out();
    let mut area = frame.area();
    let cursor = footer(frame.buffer_mut(), &mut area, app);
    let buffer = frame.buffer_mut();
    text(buffer, cut_top(&mut area, 1), &summary(app), Style::new().bold());
    if app.helping {
        HELP.lines().for_each(|line| text(buffer, cut_top(&mut area, 1), line, Style::new()));
    } else if app.rows.is_empty() {
        let advice = "No server is running. `weir run` or `weir serve` starts one, and it will appear here.";
        wrap(advice, area.width.into()).iter().for_each(|line| text(buffer, cut_top(&mut area, 1), line, Style::new()));
    } else {
        // The tree takes what it needs of two thirds. A low terminal shows one list at a time.
        let height = match area.height {
            0..10 if app.in_flows => 0,
            0..10 => area.height,
            all => u16::try_from(app.rows.len() + 2).unwrap_or(all).clamp(all / 3, all - all / 3),
        };
        tree::draw(buffer, cut_top(&mut area, height), app);
        flows::draw(buffer, area, app);
    }
    if !app.colour {
        buffer.content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
    }
    if let Some(cursor) = cursor {
        frame.set_cursor_position(cursor);
    }
}

fn summary(app: &App) -> String {
    let count = |noun: &str, of: fn(&super::watch::Snapshot) -> usize| {
        let count: usize = app.boards.values().map(|board| of(&board.snapshot)).sum();
        format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
    };
    let parts = [
        count("server", |_| 1),
        count("VIF", |all| all.vifs.len()),
        count("guest", |all| all.guests.len()),
        count("flow", |all| all.flows.len()),
    ];
    parts.join(", ")
}

/// Takes its lines from the bottom of `area`. Gives the cursor's place if a rate is being typed.
fn footer(buffer: &mut Buffer, area: &mut Rect, app: &App) -> Option<(u16, u16)> {
    let (line, width) = (cut_bottom(area, 1), usize::from(area.width));
    if let Some((tone, message)) = app.message.clone().or_else(|| Some((Tone::Error, app.trouble()?))) {
        let colour = match tone {
            Tone::Done => Color::Green,
            Tone::Warning => Color::Yellow,
            Tone::Error => Color::Red,
        };
        for part in wrap(&message, width).iter().take(usize::from(area.height / 2).max(1)).rev() {
            text(buffer, cut_bottom(area, 1), part, Style::new().fg(colour).bold());
        }
    }
    let Some(prompt) = &app.prompt else {
        let keys = KEYS.iter().find(|keys| keys.len() <= width).unwrap_or(&"? help  q quit");
        text(buffer, line, if app.helping { "Any key goes back." } else { keys }, Style::new().dim());
        return None;
    };
    let what = match prompt.ways {
        [true, false] => "up",
        [false, true] => "down",
        _ => "rate",
    };
    let typed = printable(&prompt.text);
    let name = clip(&prompt.subject.vif, width.saturating_sub(columns::width(&typed) + what.len() + 7));
    let asked = format!("{what} of {name}: {typed}");
    if typed.is_empty() {
        text(buffer, line, &format!("{asked} 5mbit, 500kB/s or none; Esc cancels"), Style::new().dim());
    }
    text(buffer, line, &asked, Style::new().not_dim());
    Some((u16::try_from(columns::width(&asked)).ok()?.min(line.width.saturating_sub(1)), line.y))
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in printable(text).split(' ') {
        match lines.last_mut() {
            Some(line) if columns::width(line) + 1 + columns::width(word) <= width => *line += &format!(" {word}"),
            _ => lines.push(word.into()),
        }
    }
    lines
}

fn cut_top(area: &mut Rect, lines: u16) -> Rect {
    let top = Rect { height: lines.min(area.height), ..*area };
    *area = Rect { y: top.bottom(), height: area.height - top.height, ..*area };
    top
}

fn cut_bottom(area: &mut Rect, lines: u16) -> Rect {
    let mut bottom = *area;
    *area = cut_top(&mut bottom, area.height.saturating_sub(lines));
    bottom
}

fn text(buffer: &mut Buffer, line: Rect, text: &str, style: Style) {
    if !line.is_empty() {
        buffer.set_string(line.x, line.y, clip(text, line.width.into()), style);
    }
}

/// A heading, and those of `length` rows that keep the selection in view.
fn table<T>(
    buffer: &mut Buffer,
    mut area: Rect,
    columns: &[Column<T>],
    (scroll, length, focused): (&mut Scroll, usize, bool),
    cell: impl Fn(usize, &Column<T>) -> (String, Style),
) {
    let heading = |column: &Column<T>| (column.heading.trim_start_matches('>').to_owned(), Style::new().bold());
    columns::write(buffer, cut_top(&mut area, 1), columns, heading);
    scroll.height = usize::from(area.height).max(1);
    scroll.at = scroll.at.min(length.saturating_sub(1));
    let first = scroll.first.min(length.saturating_sub(scroll.height));
    scroll.first = first.clamp(scroll.at.saturating_sub(scroll.height - 1), scroll.at);
    for (index, line) in (scroll.first..length).zip(area.rows()) {
        columns::write(buffer, line, columns, |column| cell(index, column));
        if index == scroll.at && focused {
            buffer.set_style(line, Style::new().fg(Color::Reset).not_dim().reversed());
        }
    }
}
