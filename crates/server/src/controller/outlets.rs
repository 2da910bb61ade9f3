//! Starting and ending captures and diversions.

use super::Controller;
use super::rights::Caller;
use crate::guards::{Guards, Program};
use crate::guests::command::describe;
use crate::orders::{self, Order};
use crate::state::{GuestId, MOST_OUTLETS, Outlet, Subject};
use netweir_control::Filter;
use netweir_control::protocol::Changed;
use netweir_ring::Ring;
use netweir_sys::{Errno, Fd};
use netweir_tree::{Span, VifId};
use std::os::fd::OwnedFd;

/// For each user but the server's owner, and for a user's guests.
const MOST_OF_A_USER: usize = 8;

impl Controller {
    pub(super) fn outlets(&self) -> impl Iterator<Item = &'static Outlet> + use<> {
        self.state.outlets.rows().map(|(_, outlet)| outlet).filter(|outlet| outlet.is_live())
    }

    pub(super) fn captures(&self) -> impl Iterator<Item = Subject> + use<> {
        self.outlets().filter(|outlet| !outlet.diverts.get()).map(|outlet| outlet.subject.get())
    }

    /// The VIF that listings show a capture in.
    pub(super) fn place_of(&self, subject: &Subject) -> Option<VifId> {
        let guest = || self.visitors.values().find(|visitor| visitor.terms.serial == subject.guest);
        if subject.guest != 0 && subject.vif() == VifId::ROOT {
            guest().map(|guest| guest.terms.vif)
        } else {
            Some(subject.vif())
        }
    }

    /// Takes guests off the detour that only an ended capture needed.
    pub(super) fn follow_outlets(&mut self) {
        if self.outlets().count() != self.known_outlets {
            let _ = self.rearrange(None);
        }
    }

    /// With `guest`, that guest's packets, wherever it is.
    pub(super) fn capture(
        &mut self,
        caller: Caller,
        (vif, guest): (VifId, Option<GuestId>),
        filter: Option<Filter>,
        fds: &[OwnedFd],
    ) -> Result<Changed, String> {
        if guest.is_none() {
            self.may_use(caller, vif)?;
        }
        // A guest may share its VIF with others.
        let only = guest.map(|guest| self.visitors[&guest].terms.serial).or(self.maker(caller));
        let image = self.armourer().image(Span::default(), &filter.unwrap_or_default().program)?;
        let subject =
            Subject { guest: only.unwrap_or(0), filter: [image.start, image.length], ..self.subject(caller, vif) };
        self.open_outlet(caller, subject, 1, fds)?;
        self.rearrange(None)?;
        self.find_processes();
        let vif = self.place_of(&subject).unwrap_or(vif);
        Ok(Changed { path: self.spell(vif), warnings: self.warn_of_handed(vif).into_iter().collect() })
    }

    pub(super) fn divert(
        &mut self,
        caller: Caller,
        vif: VifId,
        filter: Option<Filter>,
        fds: &[OwnedFd],
    ) -> Result<Changed, String> {
        self.may_change(caller, vif)?;
        let (before, mut armourer) = (self.catalog.guards(vif), self.armourer());
        let guards = Guards { diversion: armourer.program(before.diversion, &filter.unwrap_or_default())?, ..before };
        armourer.check(self.party(caller), &[(vif, guards)].into())?;
        self.open_outlet(caller, self.subject(caller, vif), 2, fds)?;
        self.replace_guards(vif, guards)
    }

    pub(super) fn undivert(&mut self, caller: Caller, vif: VifId) -> Result<Changed, String> {
        self.may_change(caller, vif)?;
        let before = self.catalog.guards(vif);
        let mut changed = self.replace_guards(vif, Guards { diversion: Program::default(), ..before })?;
        let _ = orders::give(&Order::CloseDiversion(vif.0));
        changed.warnings.extend((!before.diversion.exists()).then(|| format!("{} was not diverted", changed.path)));
        Ok(changed)
    }

    pub(super) fn replace_guards(&mut self, vif: VifId, guards: Guards) -> Result<Changed, String> {
        let mut draft = self.draft_by(super::rights::Party::Owner);
        draft.guard(vif, guards);
        let checked = draft.check();
        self.commit(vif, checked)
    }

    fn subject(&self, caller: Caller, vif: VifId) -> Subject {
        Subject { row: vif.0, serial: self.catalog.terms(vif).serial, user: caller.peer().user, ..Subject::default() }
    }

    fn open_outlet(&self, caller: Caller, subject: Subject, rings: usize, fds: &[OwnedFd]) -> Result<(), String> {
        let fds: Vec<_> = fds.iter().map(Fd::of).collect();
        let genuine = fds.len() == rings + 1
            && fds[rings].get(libc::SOL_SOCKET, libc::SO_DOMAIN) == Ok(libc::AF_UNIX)
            && fds[..rings].iter().all(|&ring| Ring::open(ring).is_ok());
        if !genuine {
            return Err("the request needs its rings and a socket; use `weir capture` or `weir divert`".into());
        }
        let theirs = self.outlets().filter(|outlet| outlet.subject.get().user == subject.user).count();
        let crowding = theirs >= MOST_OF_A_USER || self.outlets().count() >= MOST_OUTLETS - MOST_OF_A_USER;
        if crowding && !matches!(caller, Caller::Owner(_)) {
            return Err(format!(
                "a user may have {MOST_OF_A_USER} captures and diversions at once, if the server has room; end some"
            ));
        }
        orders::give_with(&Order::OpenOutlet(subject), &fds).map(drop).map_err(|errno| match errno {
            Errno::BUSY => {
                format!("{} is diverted to a running program; end that one first", self.spell(subject.vif()))
            }
            Errno::NOBUFS => format!("a server has {MOST_OUTLETS} captures and diversions at most; end some"),
            errno => format!("the server cannot take the ring: {}; raise its `ulimit -Hn`", describe(errno)),
        })
    }
}
