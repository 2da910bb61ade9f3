//! The terminal: taken over, listened to, and given back however we end.

use super::Event;
use netweir_sys::signal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, KeyEventKind};
use ratatui::crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute, style};
use ratatui::{Frame, Terminal};
use std::io::{self, BufWriter, IsTerminal, Stdout};
use std::mem::ManuallyDrop;
use std::sync::mpsc::Sender;
use std::thread;

/// Those that end or stop a process, and that a user or a terminal sends.
const SIGNALS: [i32; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGTSTP,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
];

pub fn check() -> Result<(), String> {
    let why = if !io::stdin().is_terminal() {
        "standard input is not a terminal"
    } else if !io::stdout().is_terminal() {
        "standard output is not a terminal"
    } else if std::env::var_os("TERM").is_some_and(|name| name == "dumb") {
        "TERM=dumb cannot move the cursor"
    } else {
        return Ok(());
    };
    Err(format!("cannot show the live view: {why}; use `weir vif ls --json` and `weir flows --json` in scripts"))
}

fn take() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen)
}

fn give_back() {
    let _ = execute!(io::stdout(), style::ResetColor, LeaveAlternateScreen, cursor::Show);
    let _ = terminal::disable_raw_mode();
}

/// Never dropped, because its `drop` panics if the terminal has gone.
pub struct Screen(ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>);

impl Screen {
    /// Must come before any other thread starts, since threads inherit the blocked signals.
    pub fn open(events: &Sender<Event>) -> io::Result<Screen> {
        let signals = signal::Set::of(&SIGNALS);
        signals.block_only();
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            give_back();
            report(panic);
        }));
        let backend = CrosstermBackend::new(BufWriter::with_capacity(64 << 10, io::stdout()));
        let screen = Screen(ManuallyDrop::new(Terminal::new(backend)?));
        take()?;

        let sender = events.clone();
        thread::Builder::new().spawn(move || {
            while signals.take(true).is_none_or(|number| sender.send(Event::Signal(number)).is_ok()) {}
        })?;
        let sender = events.clone();
        thread::Builder::new().spawn(move || {
            loop {
                let _ = match event::read() {
                    Ok(event::Event::Key(key)) if key.kind != KeyEventKind::Release => sender.send(Event::Key(key)),
                    Ok(event::Event::Resize(..)) => sender.send(Event::Resized),
                    Ok(_) => Ok(()),
                    Err(error) => return drop(sender.send(Event::Broken(error))),
                };
            }
        })?;
        Ok(screen)
    }

    pub fn draw(&mut self, picture: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.0.draw(picture).map(drop)
    }

    /// Makes the next picture be written whole.
    pub fn repaint(&mut self) -> io::Result<()> {
        self.0.swap_buffers();
        execute!(io::stdout(), Clear(ClearType::All))
    }

    /// Dies by a signal, or stops until continued, with the terminal as we found it.
    pub fn undergo(&mut self, number: i32) -> io::Result<()> {
        give_back();
        signal::undergo_in_thread(number);
        take()?;
        self.repaint()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}
