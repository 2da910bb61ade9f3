//! Line charts in SVG.

use anyhow::{Context, Result};
use std::path::Path;

const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];
const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = HEIGHT - 48.0;
/// Above each chart of a sheet, for its title and its legend.
const HEADING: f64 = 20.0;
const LEGEND_PITCH: f64 = 84.0;
/// A line with no more points than this has a ring at each.
const MOST_RINGS: usize = 16;

pub struct Axis {
    title: &'static str,
    /// Without one, each step is a factor of ten.
    step: Option<u32>,
    steps: u32,
}

impl Axis {
    /// From zero to `steps` times `step`.
    pub fn linear(title: &'static str, step: u32, steps: u32) -> Self {
        Self { title, step: Some(step), steps }
    }

    /// From one to ten to the power of `steps`.
    pub fn decades(title: &'static str, steps: u32) -> Self {
        Self { title, step: None, steps }
    }

    /// A value beyond the axis is drawn at its end.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let steps = self.step.map_or_else(|| value.log10(), |step| value / f64::from(step));
        from + (to - from) * (steps / f64::from(self.steps)).clamp(0.0, 1.0)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (0..=self.steps).map(|tick| f64::from(self.step.map_or_else(|| 10u32.pow(tick), |step| tick * step)))
    }
}

pub struct Line {
    pub label: &'static str,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub title: String,
    pub across: Axis,
    pub up: Axis,
    /// With short labels.
    pub lines: Vec<Line>,
}

/// One chart, with its legend inside.
pub fn svg(across: &Axis, up: &Axis, lines: &[Line]) -> String {
    let legend = legend(lines, |index| (RIGHT - 300.0, TOP + 64.0 + 18.0 * index));
    document(WIDTH, HEIGHT, &(draw(across, up, lines) + &legend))
}

/// Columns of charts, each under its title and its legend.
pub fn sheet(columns: &[Vec<Chart>]) -> String {
    let mut body = String::new();
    for (column, charts) in columns.iter().enumerate() {
        for (row, Chart { title, across, up, lines }) in charts.iter().enumerate() {
            let (x, y) = (column as f64 * WIDTH, row as f64 * (HEADING + HEIGHT) + HEADING);
            body += &format!("<g transform=\"translate({x} {y})\">\n");
            body += &text(LEFT, 4.0, "start", r#" font-weight="bold""#, title);
            body += &legend(lines, |index| (RIGHT - LEGEND_PITCH * (lines.len() as f64 - index), 4.0));
            body += &(draw(across, up, lines) + "</g>\n");
        }
    }
    let rows = columns.iter().map(Vec::len).max().unwrap_or(0);
    document(columns.len() as f64 * WIDTH, rows as f64 * (HEADING + HEIGHT), &body)
}

pub fn save(path: &Path, svg: &str) -> Result<()> {
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

fn document(width: f64, height: f64, body: &str) -> String {
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">
<rect width="{width}" height="{height}" fill="white"/>
{body}</svg>
"#
    )
}

fn text(x: f64, y: f64, anchor: &str, more: &str, words: &str) -> String {
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\"{more}>{words}</text>\n")
}

fn legend(lines: &[Line], place: impl Fn(f64) -> (f64, f64)) -> String {
    let entry = |(index, line): (usize, &Line)| {
        let (x, y) = place(index as f64);
        text(x, y, "start", &format!(r#" fill="{}""#, COLOURS[index % COLOURS.len()]), line.label)
    };
    lines.iter().enumerate().map(entry).collect()
}

fn draw(across: &Axis, up: &Axis, lines: &[Line]) -> String {
    let (x, y) = (|value| across.place(value, LEFT, RIGHT), |value| up.place(value, BOTTOM, TOP));
    let mut svg = String::new();
    for tick in up.ticks() {
        svg += &format!("<path d=\"M{LEFT} {:.1}H{RIGHT}\" stroke=\"#ddd\"/>\n", y(tick));
        svg += &text(LEFT - 8.0, y(tick) + 4.0, "end", "", &tick.to_string());
    }
    svg.extend(across.ticks().map(|tick| text(x(tick), BOTTOM + 18.0, "middle", "", &tick.to_string())));
    svg += &text(LEFT.midpoint(RIGHT), HEIGHT - 10.0, "middle", "", across.title);
    svg += &text(-TOP.midpoint(BOTTOM), 16.0, "middle", r#" transform="rotate(-90)""#, up.title);
    // The first is drawn last, and the rings differ in size, so that lines which coincide still show.
    for (index, line) in lines.iter().enumerate().rev() {
        let pen = format!(r#"fill="none" stroke="{}" stroke-width="2""#, COLOURS[index % COLOURS.len()]);
        let places = || line.points.iter().map(|point| (x(point.0), y(point.1)));
        let points: Vec<_> = places().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        svg += &format!("<polyline {pen} points=\"{}\"/>\n", points.join(" "));
        if points.len() <= MOST_RINGS {
            let radius = 2 + 2 * index;
            svg.extend(places().map(|(x, y)| format!("<circle {pen} cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius}\"/>\n")));
        }
    }
    svg
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decades_are_evenly_spaced_and_hold_every_value() {
        let axis = Axis::decades("", 2);
        assert!(axis.ticks().eq([1.0, 10.0, 100.0]));
        assert_eq!([0.0, 10.0, 1e6].map(|value| axis.place(value, 0.0, 8.0)), [0.0, 4.0, 8.0]);
    }
}
