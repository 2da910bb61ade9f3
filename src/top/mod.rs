//! `weir top`.
//!
//! Only this module, `terminal` and `watch` do I/O or read the clock. The rest takes snapshots
//! and keys, and gives a picture and orders.

mod app;
mod board;
mod columns;
mod draw;
mod figures;
mod limits;
mod rows;
mod terminal;
#[cfg(test)]
mod tests;
mod watch;

use app::{App, Wish};
use netweir_control::registry;
use ratatui::crossterm::event::KeyEvent;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use terminal::Screen;
use watch::{News, Watchers};

/// Watch the tree, guests and flows, and change limits
#[derive(clap::Args)]
#[command(after_help = "Press ? for the keys.\n\nExample:\n  weir top --interval 250ms")]
pub struct Options {
    /// The time between readings (250ms, 2s)
    #[arg(long, value_name = "T", value_parser = interval, default_value = "1s")]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, String> {
    let time = crate::stats::duration(text).ok().filter(|time| time.as_millis() >= 100);
    time.ok_or("write a time from 100ms to 60s, with its unit".into())
}

enum Event {
    Key(KeyEvent),
    Resized,
    Signal(i32),
    Broken(std::io::Error),
    Server(std::path::PathBuf, News),
}

pub fn main(options: &Options) -> Result<(), String> {
    terminal::check()?;
    if registry::selected().is_some() {
        // A mistake in `WEIR_SOCKET` is an error, not an empty screen.
        crate::servers::find(None)?;
    }
    show(options.interval).map_err(|error| format!("cannot use the terminal: {error}"))
}

fn show(interval: Duration) -> std::io::Result<()> {
    let (sender, events) = mpsc::channel();
    let mut screen = Screen::open(&sender)?;
    let mut watchers = Watchers::new(sender, interval);
    let mut app = App::new(std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));
    loop {
        let next_search = watchers.search(Instant::now())?;
        let first = match events.recv_timeout(next_search.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            first => first.ok(),
        };
        // Bounded, so that many servers cannot keep the picture from being drawn.
        for event in first.into_iter().chain(events.try_iter().take(256)) {
            match event {
                Event::Key(key) => match app.press(key) {
                    Some(Wish::Quit) => return Ok(()),
                    Some(Wish::Suspend) => screen.undergo(libc::SIGTSTP)?,
                    Some(Wish::Repaint) => screen.repaint()?,
                    Some(Wish::Change(server, change)) => watchers.order(&server, change),
                    None => {}
                },
                Event::Resized => {}
                Event::Signal(number) => screen.undergo(number)?,
                Event::Broken(error) => return Err(error),
                Event::Server(socket, news) => {
                    if matches!(news, News::Gone) {
                        watchers.forget(&socket);
                    }
                    app.hear(&socket, news);
                }
            }
        }
        screen.draw(|frame| draw::draw(frame, &mut app))?;
    }
}
