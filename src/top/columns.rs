//! Tables that fit any width: the columns that matter least are left out first.

use netweir_control::printable;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Span;

#[derive(Clone, Copy)]
pub struct Column<T> {
    pub shows: T,
    /// With `>` first, the column is aligned to the right.
    pub heading: &'static str,
    /// Columns of one rank come and go together. Rank 0 always stays.
    pub rank: u8,
    pub width: usize,
    /// What it may grow to.
    pub widest: usize,
}

/// The columns that fit, at their final widths.
pub fn fit<T: Copy>(all: &[Column<T>], width: usize) -> Vec<Column<T>> {
    let needed = |rank| all.iter().filter(|column| column.rank <= rank).map(|column| column.width + 1).sum::<usize>();
    let rank = all.iter().map(|column| column.rank).filter(|rank| needed(*rank) <= width + 1).max().unwrap_or(0);
    let mut columns: Vec<_> = all.iter().filter(|column| column.rank <= rank).copied().collect();
    let mut spare = (width + 1).saturating_sub(needed(rank));
    loop {
        let growing: Vec<_> = columns.iter_mut().filter(|column| column.width < column.widest).take(spare).collect();
        if growing.is_empty() {
            return columns;
        }
        spare -= growing.len();
        growing.into_iter().for_each(|column| column.width += 1);
    }
}

/// The columns of a terminal that a text takes.
pub fn width(text: &str) -> usize {
    Span::raw(text).width()
}

/// Safe to print, and at most `room` wide.
pub fn clip(text: &str, room: usize) -> String {
    let text = printable(text);
    if width(&text) <= room {
        return text;
    }
    let mut used = 1;
    let fits = |letter: &char| {
        used += width(letter.encode_utf8(&mut [0; 4]));
        used <= room
    };
    text.chars().take_while(fits).chain((room > 0).then_some('…')).collect()
}

/// Writes one row into `line`.
pub fn write<T>(
    buffer: &mut Buffer,
    line: Rect,
    columns: &[Column<T>],
    mut cell: impl FnMut(&Column<T>) -> (String, Style),
) {
    let mut left = 0;
    for column in columns {
        let (text, style) = cell(column);
        let text = clip(&text, column.width);
        let start = left + if column.heading.starts_with('>') { column.width.saturating_sub(width(&text)) } else { 0 };
        if let Some(start) = u16::try_from(start).ok().filter(|start| *start < line.width && line.height > 0) {
            buffer.set_stringn(line.x + start, line.y, text, usize::from(line.width - start), style);
        }
        left += column.width + 1;
    }
}
