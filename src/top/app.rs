//! The view's state, and what news and keys do to it.

use super::board::Board;
use super::limits::{self, Ways};
use super::rows::{self, Row, Subject};
use super::watch::News;
use netweir_control::protocol::{Changed, Vif, VifChange};
use netweir_control::{Block, Policy, Rate};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::rc::Rc;

const LONGEST_INPUT: usize = 24;

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Wish {
    Quit,
    Suspend,
    Repaint,
    Change(Rc<Path>, VifChange),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Done,
    Warning,
    Error,
}

/// A rate being typed. It keeps its VIF, whatever happens to the selection meanwhile.
pub struct Prompt {
    pub subject: Subject,
    pub ways: Ways,
    pub text: String,
}

/// A position in a list.
#[derive(Default)]
pub struct Scroll {
    pub at: usize,
    pub first: usize,
    /// As last drawn.
    pub height: usize,
}

#[derive(Default)]
pub struct App {
    pub colour: bool,
    pub boards: BTreeMap<Rc<Path>, Board>,
    pub rows: Vec<Row>,
    pub tree: Scroll,
    pub flows: Scroll,
    pub in_flows: bool,
    pub helping: bool,
    pub prompt: Option<Prompt>,
    pub message: Option<(Tone, String)>,
    /// The trouble with each server that has given no snapshot yet.
    unseen: BTreeMap<Rc<Path>, String>,
    folded: HashSet<Subject>,
    /// Whether `rows` is older than `boards`.
    stale: bool,
    /// Changes without an answer yet, oldest first.
    asked: Vec<(Rc<Path>, VifChange)>,
}

impl App {
    pub fn new(colour: bool) -> App {
        App { colour, ..App::default() }
    }

    pub fn hear(&mut self, server: &Path, news: News) {
        self.unseen.remove(server);
        match news {
            News::Snapshot(mut snapshot) => {
                rows::sort(&mut snapshot.vifs);
                let board = Board::next(self.boards.remove(server), snapshot);
                self.boards.insert(server.into(), board);
                self.stale = true;
            }
            News::Trouble(trouble) => match self.boards.get_mut(server) {
                Some(board) => board.trouble = Some(trouble),
                None => drop(self.unseen.insert(server.into(), trouble)),
            },
            News::Answer(answer) => self.answered(server, answer),
            News::Gone => {
                self.stale |= self.boards.remove(server).is_some();
                self.folded.retain(|subject| *subject.server != *server);
                while self.asked.iter().any(|asked| *asked.0 == *server) {
                    self.answered(server, Err("its server has ended".into()));
                }
            }
        }
    }

    fn answered(&mut self, server: &Path, answer: Result<Changed, String>) {
        let Some(place) = self.asked.iter().position(|asked| *asked.0 == *server) else { return };
        let (_, VifChange { path, policy, .. }) = self.asked.remove(place);
        let done = format!("{path}: {}", limits::describe(&policy));
        self.message = Some(match answer {
            Ok(Changed { warnings, .. }) if warnings.is_empty() => (Tone::Done, done),
            Ok(Changed { warnings, .. }) => (Tone::Warning, format!("{done}; warning: {}", warnings.join("; "))),
            Err(error) => (Tone::Error, format!("{path} is unchanged: {error}")),
        });
    }

    /// Brings the rows up to date. The selection stays on its subject, or else in its place.
    pub fn lay_out(&mut self) {
        if !std::mem::take(&mut self.stale) {
            return;
        }
        let selected = self.selected().map(|row| row.subject.clone());
        self.rows = self.boards.iter().flat_map(|(server, board)| rows::rows(server, board, &self.folded)).collect();
        let place = selected.and_then(|subject| self.rows.iter().position(|row| row.subject == subject));
        self.tree.at = place.unwrap_or(self.tree.at.min(self.rows.len().saturating_sub(1)));
    }

    pub fn selected(&self) -> Option<&Row> {
        self.rows.get(self.tree.at)
    }

    /// Why the selection's server, or one that has no rows, gives no figures.
    pub fn trouble(&self) -> Option<String> {
        let selected = self.selected().and_then(|row| self.boards.get(&row.subject.server)?.trouble.clone());
        selected.or_else(|| self.unseen.iter().next().map(|(socket, why)| format!("{}: {why}", socket.display())))
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Wish> {
        if key.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT) {
            return match key.code {
                KeyCode::Char('c') => Some(Wish::Quit),
                KeyCode::Char('z') => Some(Wish::Suspend),
                KeyCode::Char('l') => Some(Wish::Repaint),
                // Some terminals send these for Backspace and Enter.
                KeyCode::Char('h') => self.press(KeyCode::Backspace.into()),
                KeyCode::Char('j') => self.press(KeyCode::Enter.into()),
                _ => None,
            };
        }
        self.message = None;
        if self.prompt.is_some() {
            return self.edit(key.code);
        }
        if std::mem::take(&mut self.helping) {
            return None;
        }
        match key.code {
            KeyCode::Char('q') => return Some(Wish::Quit),
            KeyCode::Char('?') | KeyCode::F(1) => self.helping = true,
            KeyCode::Tab | KeyCode::BackTab => self.in_flows = !self.in_flows,
            KeyCode::Left | KeyCode::Char('h') => self.fold(true),
            KeyCode::Right | KeyCode::Char('l') => self.fold(false),
            KeyCode::Char(key @ ('r' | 'u' | 'd')) => {
                let ways = [key != 'd', key != 'u'];
                self.prompt =
                    self.selected().map(|row| Prompt { subject: row.subject.clone(), ways, text: String::new() });
            }
            KeyCode::Char(key @ ('+' | '=' | '-' | 'n' | 'b')) => return self.adjust(key),
            other => self.scroll(other),
        }
        None
    }

    fn scroll(&mut self, key: KeyCode) {
        let list = if self.in_flows { &mut self.flows } else { &mut self.tree };
        list.at = match key {
            KeyCode::Up | KeyCode::Char('k') => list.at.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => list.at.saturating_add(1),
            KeyCode::PageUp => list.at.saturating_sub(list.height),
            KeyCode::PageDown => list.at.saturating_add(list.height),
            KeyCode::Home | KeyCode::Char('g') => 0,
            KeyCode::End | KeyCode::Char('G') => usize::MAX,
            _ => return,
        };
        if !self.in_flows {
            self.tree.at = self.tree.at.min(self.rows.len().saturating_sub(1));
            self.flows.at = 0;
        }
    }

    /// Folding a row that has nothing to hide goes to its parent.
    fn fold(&mut self, fold: bool) {
        let Some(row) = self.rows.get(self.tree.at) else { return };
        if !fold {
            self.folded.remove(&row.subject);
        } else if self.rows.get(self.tree.at + 1).is_some_and(|next| next.depth > row.depth) {
            self.folded.insert(row.subject.clone());
        } else if let Some(parent) = self.rows[..self.tree.at].iter().rposition(|above| above.depth < row.depth) {
            self.tree.at = parent;
        }
        self.stale = true;
        self.lay_out();
    }

    fn edit(&mut self, key: KeyCode) -> Option<Wish> {
        let prompt = self.prompt.as_mut()?;
        match key {
            KeyCode::Char(letter) if prompt.text.len() < LONGEST_INPUT => prompt.text.push(letter),
            KeyCode::Backspace => drop(prompt.text.pop()),
            KeyCode::Esc => self.prompt = None,
            KeyCode::Enter if prompt.text.is_empty() => self.prompt = None,
            KeyCode::Enter => match prompt.text.parse() {
                Ok(rate) => {
                    let Prompt { subject, ways, .. } = self.prompt.take()?;
                    return self.ask(subject, |_, _| Ok(limits::rate(ways, rate)));
                }
                Err(error) => self.message = Some((Tone::Error, error)),
            },
            _ => {}
        }
        None
    }

    fn adjust(&mut self, key: char) -> Option<Wish> {
        self.ask(self.selected()?.subject.clone(), |board, vif| match key {
            '-' => limits::lowered([vif.up.rate, vif.down.rate], board.speeds(vif)),
            'n' => Ok(limits::rate([true; 2], Rate(None))),
            'b' if [vif.up.block, vif.down.block] == [Block::None; 2] => Ok(limits::block(Block::Hold)),
            'b' => Ok(limits::block(Block::None)),
            _ => limits::raised([vif.up.rate, vif.down.rate]),
        })
    }

    fn ask(
        &mut self,
        subject: Subject,
        choose: impl FnOnce(&Board, &Vif) -> Result<Policy, &'static str>,
    ) -> Option<Wish> {
        let found = self.expected(&subject).ok_or("it has gone");
        match found.and_then(|(board, vif)| choose(board, &vif)) {
            Ok(policy) => {
                let change = VifChange { path: subject.vif, policy, ..VifChange::default() };
                self.asked.push((subject.server.clone(), change.clone()));
                Some(Wish::Change(subject.server, change))
            }
            Err(why) => {
                self.message = Some((Tone::Error, format!("{} is unchanged: {why}", subject.vif)));
                None
            }
        }
    }

    /// A VIF as it will be after the changes under way, so that a key pressed twice counts twice.
    fn expected(&self, subject: &Subject) -> Option<(&Board, Vif)> {
        let board = self.boards.get(&subject.server)?;
        let mut vif = board.snapshot.vifs.iter().find(|vif| vif.path == subject.vif)?.clone();
        for (_, change) in self.asked.iter().filter(|asked| asked.0 == subject.server && asked.1.path == subject.vif) {
            for (lane, way) in [(&mut vif.up, &change.policy.up), (&mut vif.down, &change.policy.down)] {
                lane.rate = way.rate.map_or(lane.rate, |rate| Rate(Some(rate).filter(|rate| *rate != 0)));
                lane.block = way.block.unwrap_or(lane.block);
            }
        }
        Some((board, vif))
    }
}
