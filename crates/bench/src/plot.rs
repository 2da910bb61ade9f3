//! A line chart in SVG.

const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];
const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = HEIGHT - 48.0;

/// From zero to `steps` times `step`.
pub struct Axis {
    pub title: &'static str,
    pub step: u32,
    pub steps: u32,
}

impl Axis {
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        from + (to - from) * value / f64::from(self.step * self.steps)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (0..=self.steps).map(|tick| f64::from(tick * self.step))
    }
}

pub struct Line {
    pub label: &'static str,
    pub points: Vec<(f64, f64)>,
}

pub fn svg(across: &Axis, up: &Axis, lines: &[Line]) -> String {
    let (x, y) = (|value| across.place(value, LEFT, RIGHT), |value| up.place(value, BOTTOM, TOP));
    let mut svg = String::new();
    let mut put = |element: String| svg += &(element + "\n");
    let text = |x: f64, y: f64, anchor: &str, more: &str, words: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}"{more}>{words}</text>"#)
    };
    put(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">"#
    ));
    put(format!(r#"<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#));
    for tick in up.ticks() {
        put(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(tick)));
        put(text(LEFT - 8.0, y(tick) + 4.0, "end", "", &tick.to_string()));
    }
    across.ticks().for_each(|tick| put(text(x(tick), BOTTOM + 18.0, "middle", "", &tick.to_string())));
    put(text(LEFT.midpoint(RIGHT), HEIGHT - 10.0, "middle", "", across.title));
    put(text(-TOP.midpoint(BOTTOM), 16.0, "middle", r#" transform="rotate(-90)""#, up.title));
    for ((line, colour), row) in lines.iter().zip(COLOURS.iter().cycle()).zip(1..) {
        let points: Vec<_> = line.points.iter().map(|point| format!("{:.1},{:.1}", x(point.0), y(point.1))).collect();
        put(format!(r#"<polyline fill="none" stroke="{colour}" stroke-width="2" points="{}"/>"#, points.join(" ")));
        put(text(
            RIGHT - 300.0,
            TOP + 46.0 + 18.0 * f64::from(row),
            "start",
            &format!(r#" fill="{colour}""#),
            line.label,
        ));
    }
    svg + "</svg>\n"
}
