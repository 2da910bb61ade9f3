//! The connections that have been handed over: counted, listed and ended, though we hold none of them.
//! A copy of ours would keep the program's `close` from closing it.

use super::choice::Why;
use super::{blank, options};
use crate::controller::Controller;
use crate::controller::census;
use crate::controller::sorting::Seen;
use crate::diagnostics::{self, Diagnostics, Report};
use crate::handed::{Handed, MOST_HANDED};
use crate::orders::{self, Account, Order};
use crate::porter::Place;
use crate::state::{GuestId, HostKey, Protocol, Slots};
use netweir_control::Transport;
use netweir_control::protocol::Flow;
use netweir_sys::{Fd, now};
use netweir_tree::{Block, MILLISECOND, VifId};
use rustc_hash::FxHashMap;
use rustix::event::PollFlags;
use std::collections::{BTreeMap, HashMap};

/// Reports of destroyed sockets are read after this long, or after so many new ones.
const REST: u64 = 20 * MILLISECOND;
const MOST_UNREAD: u32 = 32;
/// The worker is told of totals after this long, unless somebody asks sooner.
const TALLYING: u64 = 1000 * MILLISECOND;
/// The kernel reports a socket a moment after it has gone.
const LAST_REPORT_MS: i32 = 50;

#[derive(Default)]
pub struct Register {
    slots: Slots,
    /// By cookie: its rows, and its state when it was last asked.
    live: FxHashMap<u64, (Vec<u32>, &'static str)>,
    /// By [`Handed::network`].
    diagnostics: BTreeMap<u32, Diagnostics>,
    tallies: HashMap<Account, [u64; 3]>,
    unread: u32,
    /// How many the last change should have ended, and could not find.
    missed: usize,
    resting_until: Option<u64>,
    tally_at: Option<u64>,
}

impl Controller {
    pub(in crate::controller) fn handed(&self) -> impl Iterator<Item = (u32, Handed)> {
        self.handover
            .register
            .live
            .values()
            .flat_map(|(rows, _)| rows)
            .map(|&row| (row, self.policies.handed[row].get()))
    }

    pub(in crate::controller) fn restore_register(&mut self) {
        let table = &self.policies.handed;
        self.handover.register.slots = Slots::scan(table, |row| row.get().socket.cookie != 0);
        for (index, row) in
            table.rows().map(|(index, row)| (index, row.get())).filter(|(_, row)| row.socket.cookie != 0)
        {
            self.handover.register.live.entry(row.socket.cookie).or_insert((Vec::new(), "open")).0.push(index);
            let _ = self.listen_in(
                self.visitors.values().find(|visitor| visitor.terms.serial == row.network).map(|visitor| visitor.id),
            );
        }
        self.forget_departed();
    }

    /// In a guest's network, or else in the host's.
    fn listen_in(&mut self, guest: Option<GuestId>) -> netweir_sys::Result<()> {
        let network = guest.map_or(0, |guest| self.visitors[&guest].terms.serial);
        if let std::collections::btree_map::Entry::Vacant(place) = self.handover.register.diagnostics.entry(network) {
            place.insert(Diagnostics::subscribe(
                guest.map_or_else(diagnostics::socket, |guest| blank(guest, Place::DIAGNOSTICS, false))?,
            )?);
        }
        Ok(())
    }

    /// For one more connection, in a guest's network or else in the host's.
    pub(super) fn make_room(&mut self, network: Option<GuestId>) -> Result<(), Why> {
        self.listen_in(network).map_err(|_| "it could not be counted")?;
        if self.handover.register.slots.live() + 2 > MOST_HANDED { Err("too many are handed over") } else { Ok(()) }
    }

    /// For a socket that has begun to connect, or has been accepted.
    pub(super) fn enrol(&mut self, socket: Fd, rows: Vec<Handed>) {
        let cookie = socket.get(libc::SOL_SOCKET, libc::SO_COOKIE).unwrap_or(0);
        let (local, inode) = (
            socket.local_address().map(Into::into).unwrap_or_default(),
            rustix::fs::fstat(socket).map_or(0, |file| file.st_ino),
        );
        let interface = options::interface(socket);
        for mut row in rows.into_iter().filter(|_| cookie != 0) {
            (row.socket.cookie, row.socket.local, row.socket.interface, row.inode) = (cookie, local, interface, inode);
            let Some(index) = self.handover.register.slots.take(&self.policies.handed) else { return };
            self.policies.handed[index].set(row);
            self.handover.register.live.entry(cookie).or_insert((Vec::new(), "connecting")).0.push(index);
            // The worker has counted a client.
            let is_new = row.inbound == 0 || row.is_mirror();
            self.tally(&row, [is_new.into(), 0, 0]);
            if is_new {
                self.chronicle_handed(&row);
            }
        }
        self.handover.register.unread += 1;
        if self.handover.register.unread >= MOST_UNREAD {
            self.read_reports();
        }
    }

    fn tally(&mut self, row: &Handed, mut amounts: [u64; 3]) {
        let Some(visitor) = self.visitors.get(&row.guest) else { return };
        let ((local, remote), inbound) = (self.ends_of(row), row.inbound != 0);
        if row.is_mirror() {
            amounts.swap(1, 2);
        }
        let peer = HostKey::new(Protocol::TCP, local, remote, inbound).endpoint.address();
        let (account, register) = (
            Account { guest: (row.guest, visitor.terms.serial), vif: row.vif.0, peer, inbound },
            &mut self.handover.register,
        );
        register.tallies.entry(account).or_default().iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount);
        register.tally_at.get_or_insert_with(|| now() + TALLYING);
    }

    fn take_reports(&mut self, reports: &[Report]) {
        for report in reports {
            let Some((rows, state)) = self.handover.register.live.get_mut(&report.cookie) else { continue };
            *state = report.state.unwrap_or("closing");
            for index in rows.clone() {
                let mut row = self.policies.handed[index].get();
                // A socket that is disconnected starts to count again.
                let [up, down] = [0, 1].map(|way| report.bytes[way].saturating_sub(row.bytes[way]));
                if up + down > 0 {
                    row.bytes = [row.bytes[0] + up, row.bytes[1] + down];
                    self.policies.handed[index].set(row);
                    self.tally(&row, [0, up, down]);
                }
            }
            if report.state.is_none() {
                self.strike_off(report.cookie);
            }
        }
    }

    fn strike_off(&mut self, cookie: u64) {
        for index in self.handover.register.live.remove(&cookie).map_or(Vec::new(), |(rows, _)| rows) {
            self.policies.handed[index].set(Handed::default());
            self.handover.register.slots.give_back(index);
        }
    }

    fn read_reports(&mut self) {
        let (register, mut reports) = (&mut self.handover.register, Vec::new());
        register.diagnostics.values_mut().for_each(|diagnostics| diagnostics.drain(&mut reports));
        (register.unread, register.resting_until) = (0, Some(now() + REST));
        self.take_reports(&reports);
    }

    /// Asks the kernel about these. Returns the cookies of those that it no longer lists.
    fn sample(&mut self, rows: &[Handed]) -> Vec<u64> {
        let (mut missing, mut reports) = (Vec::new(), Vec::new());
        for row in rows.iter().filter(|row| !row.is_mirror()) {
            let (cookie, before) = (row.socket.cookie, reports.len());
            if let Some(diagnostics) = self.handover.register.diagnostics.get_mut(&row.network) {
                diagnostics.ask(&row.socket, &mut reports);
            }
            missing.extend(reports[before..].iter().all(|report| report.cookie != cookie).then_some(cookie));
        }
        self.take_reports(&reports);
        missing
    }

    /// Brings every counter and total up to date.
    pub(in crate::controller) fn count_handed(&mut self) {
        if !self.handover.register.live.is_empty() {
            self.read_reports();
            self.handover.register.diagnostics.values_mut().for_each(|diagnostics| diagnostics.overflowed = false);
            let rows: Vec<_> = self.handed().map(|(_, row)| row).collect();
            let mut missing = self.sample(&rows);
            // An answer may have had no room. The next count will tell.
            if self.handover.register.diagnostics.values().any(|diagnostics| diagnostics.overflowed) {
                missing.clear();
            }
            for _ in 0..LAST_REPORT_MS {
                if missing
                    .iter()
                    .any(|cookie| self.handover.register.live.get(cookie).is_some_and(|live| live.1 != "closing"))
                {
                    netweir_sys::process::pause(MILLISECOND);
                    self.read_reports();
                }
            }
            // One that has ended while its program still holds it is reported once that closes it.
            for cookie in missing {
                let row = self.handover.register.live.get(&cookie).map(|(rows, _)| self.policies.handed[rows[0]].get());
                if let Some(socket) = row.and_then(|row| held_by_its_process(&row)) {
                    self.count_last(Fd::of(&socket));
                }
                self.strike_off(cookie);
            }
        }
        self.flush_tallies();
    }

    /// Counts a socket that we hold for the moment, and that is about to forget what it has moved.
    pub(super) fn count_last(&mut self, socket: Fd) {
        let cookie = socket.get(libc::SOL_SOCKET, libc::SO_COOKIE).unwrap_or(0);
        let info = socket.get::<[u8; 232]>(libc::SOL_TCP, libc::TCP_INFO).ok();
        self.take_reports(info.and_then(|info| diagnostics::report(cookie, &info, true)).as_slice());
    }

    fn flush_tallies(&mut self) {
        let tallies: Vec<_> = self.handover.register.tallies.drain().collect();
        self.handover.register.tally_at = None;
        for batch in tallies.chunks(orders::BATCH / 2) {
            let _ = orders::give(&Order::Count(batch.to_vec()));
        }
    }

    /// Not while we rest, nor when there is nothing to hear of.
    pub(in crate::controller) fn report_sources(&self) -> impl Iterator<Item = (Fd, PollFlags)> {
        let register = &self.handover.register;
        let wanted = register.resting_until.is_none() && !register.live.is_empty();
        register.diagnostics.values().filter(move |_| wanted).map(|diagnostics| (diagnostics.fd(), PollFlags::IN))
    }

    pub(in crate::controller) fn register_due(&self) -> Option<u64> {
        self.handover.register.resting_until.into_iter().chain(self.handover.register.tally_at).min()
    }

    pub(in crate::controller) fn tend_register(&mut self, reported: bool) {
        let time = self.register_due().map_or(0, |_| now());
        self.handover.register.resting_until.take_if(|until| *until <= time);
        if reported {
            self.read_reports();
        }
        if self.handover.register.tally_at.is_some_and(|due| due <= time) {
            let lost = self.handover.register.diagnostics.values().any(|diagnostics| diagnostics.overflowed);
            if lost { self.count_handed() } else { self.flush_tallies() }
        }
    }

    /// Drops what belongs to guests that have left.
    pub(in crate::controller) fn forget_departed(&mut self) {
        let stays = |row: &Handed| self.visitors.contains_key(&row.guest) && self.visitors.contains_key(&row.holder);
        let gone: Vec<_> = self.handed().filter(|(_, row)| !stays(row)).map(|(_, row)| row.socket.cookie).collect();
        gone.into_iter().for_each(|cookie| self.strike_off(cookie));
        let present = |serial: u32| {
            self.visitors
                .values()
                .any(|visitor| if serial == 0 { visitor.settings.sockets } else { visitor.terms.serial == serial })
        };
        self.handover.register.diagnostics.retain(|&network, _| present(network));
        self.forget_dead_waits();
    }

    /// After a change: moves each to the VIF that it now belongs in, and ends those that are now blocked or forbidden.
    pub(in crate::controller) fn review_handed(&mut self) {
        self.count_handed();
        let mut doomed = Vec::new();
        for (index, row) in self.handed().collect::<Vec<_>>() {
            let (vif, allowed) = self.weigh(&row);
            if vif != row.vif {
                self.policies.handed[index].set(Handed { vif, ..row });
            }
            let blocked = self
                .catalog
                .ancestry(vif)
                .any(|(_, terms)| terms.shapes.iter().any(|shape| shape.block != Block::NONE));
            doomed.extend((blocked || !allowed).then_some(row));
        }
        self.handover.register.missed = doomed.len() - self.end_handed(&doomed);
    }

    /// Resets both ends, wherever in its guest each socket can be found. Returns for how many it could.
    fn end_handed(&mut self, rows: &[Handed]) -> usize {
        let (mut searches, mut ended) = (HashMap::new(), 0);
        for row in rows {
            let mut search = || {
                let all = searches.entry(row.holder).or_insert_with(|| self.visitors[&row.holder].census.all_sockets());
                all.get(&row.inode).and_then(|&(pid, fd)| held_by_its_process(&Handed { pid, fd, ..*row }))
            };
            if let Some(socket) = held_by_its_process(row).or_else(&mut search) {
                self.count_last(Fd::of(&socket));
                ended += usize::from(Fd::of(&socket).connect_raw(&[0; 2]).is_ok());
            }
        }
        ended
    }

    /// Returns how many.
    pub(in crate::controller) fn kill_handed(&mut self, chosen: impl Fn(&Controller, &Seen) -> bool) -> usize {
        self.count_handed();
        let rows: Vec<_> =
            self.handed().map(|(_, row)| row).filter(|row| self.see(row, |seen, _| chosen(self, seen))).collect();
        self.end_handed(&rows)
    }

    /// What to say of a change to a VIF that handed-over connections escape.
    pub(in crate::controller) fn warn_of_handed(&mut self, top: VifId) -> Option<String> {
        if let missed @ 1.. = std::mem::take(&mut self.handover.register.missed) {
            return Some(format!(
                "of the connections on sockets, {missed} could not be found in a process to be ended; `weir flows` lists them, and ending the guest ends them"
            ));
        }
        let escapes = |controller: &Controller| {
            let within = controller.handed().filter(|(_, row)| controller.catalog.is_within(row.vif, top));
            within.filter(|(_, row)| controller.need_of(row.guest, row.vif).is_some()).count()
        };
        (escapes(self) > 0).then(|| self.count_handed())?;
        let (count, path) = (Some(escapes(self)).filter(|&count| count > 0)?, self.spell(top));
        Some(format!(
            "{path}: this holds for new connections, and not for the {count} already on sockets; `weir flows kill {path}` ends those"
        ))
    }

    pub(in crate::controller) fn describe_handed(&self, row: &Handed) -> Flow {
        let (local, remote) =
            if row.is_mirror() { (row.socket.remote, row.socket.local) } else { (row.socket.local, row.socket.remote) };
        let [sent, received] = row.bytes;
        Flow {
            guest: self.visitors[&row.guest].settings.name.clone(),
            pid: (!row.is_mirror()).then_some(row.pid),
            vif: self.spell(row.vif),
            protocol: Transport::Tcp,
            local: local.address(),
            remote: remote.address(),
            path: "sockets".into(),
            why: None,
            state: self.handover.register.live.get(&row.socket.cookie).map_or("closing", |live| live.1).into(),
            up_bytes: if row.is_mirror() { received } else { sent },
            down_bytes: if row.is_mirror() { sent } else { received },
        }
    }

    /// Has some of a guest's connections follow another attachment.
    pub(in crate::controller) fn retag(&self, guest: GuestId, is_it: impl Fn(&Handed) -> bool, tag: u64) {
        for (index, row) in self.handed().filter(|(_, row)| row.guest == guest && !row.is_mirror() && is_it(row)) {
            self.policies.handed[index].set(Handed { tag, ..row });
        }
    }
}

/// A copy of a row's socket, if it is still where it was put.
fn held_by_its_process(row: &Handed) -> Option<std::os::fd::OwnedFd> {
    census::borrow(row.pid, row.fd)
        .ok()
        .filter(|socket| Fd::of(socket).get(libc::SOL_SOCKET, libc::SO_COOKIE) == Ok(row.socket.cookie))
}
