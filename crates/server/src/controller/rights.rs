//! Who is asking, and what they may do to the tree.
//!
//! 1. Only a VIF's owner, or the server's, changes it, adds to it or puts a guest in it.
//! 2. A process starts in its parent's VIF: see `attaching`.
//! 3. A guest may use only its own VIF and what it has made below it.
//! 4. Only a leaf with no guests can be removed: see `vifs`.

use super::Controller;
use super::clients::Peer;
use crate::state::GuestId;
use netweir_tree::VifId;

#[derive(Clone, Copy)]
pub enum Caller {
    /// The server's owner, or root, in the server's network.
    Owner(Peer),
    /// Another user there.
    User(Peer),
    /// Any process in a guest's network.
    Guest(GuestId, Peer),
}

impl Caller {
    pub fn peer(self) -> Peer {
        let (Caller::Owner(peer) | Caller::User(peer) | Caller::Guest(_, peer)) = self;
        peer
    }

    pub fn must_own_the_server(self) -> Result<(), String> {
        match self {
            Caller::Owner(_) => Ok(()),
            _ => {
                Err("permission denied: only the server's owner may ask this, from the network that it was started in"
                    .into())
            }
        }
    }
}

pub fn owns_the_server(user: u32) -> bool {
    [0, rustix::process::geteuid().as_raw()].contains(&user)
}

/// Whose a VIF is, for promises and quotas.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Party {
    Owner,
    User(u32),
    Guest(u32),
}

impl Party {
    /// Whether a VIF counts towards its quotas. A user may change what the user's guests have made.
    pub fn answers_for(self, terms: &crate::policy::VifTerms) -> bool {
        self == Party::new(terms.owner, terms.maker) || self == Party::User(terms.owner)
    }

    pub fn new(user: u32, maker: u32) -> Party {
        match maker {
            0 if owns_the_server(user) => Party::Owner,
            0 => Party::User(user),
            _ => Party::Guest(maker),
        }
    }
}

pub fn user_name(user: u32) -> String {
    netweir_sys::users::name(user).unwrap_or_else(|| user.to_string())
}

impl Controller {
    pub(super) fn identify(&self, peer: Peer) -> Result<Caller, String> {
        if peer.network == self.network {
            return Ok(if owns_the_server(peer.user) { Caller::Owner(peer) } else { Caller::User(peer) });
        }
        let visitor = self.visitors.values().find(|visitor| visitor.terms.network == peer.network);
        let stranger = "permission denied: a server answers only its guests, and the network that it was started in";
        visitor.map(|visitor| Caller::Guest(visitor.id, peer)).ok_or(stranger.into())
    }

    /// The VIF that a guest's process was given, whatever it has made of it since.
    pub(super) fn given_vif(&self, guest: GuestId, pid: i32) -> VifId {
        self.catalog.anchor(self.vif_of_process(guest, pid), self.visitors[&guest].terms.serial)
    }

    /// Whether the caller may add to a VIF, and move things into it and out of it.
    pub(super) fn may_use(&self, caller: Caller, vif: VifId) -> Result<(), String> {
        match caller {
            Caller::Owner(_) => Ok(()),
            Caller::User(peer) => match self.catalog.terms(vif).owner {
                owner if owner == peer.user => Ok(()),
                owner => Err(format!(
                    "permission denied: {} belongs to {}; ask the server's owner for a VIF with --owner",
                    self.spell(vif),
                    user_name(owner)
                )),
            },
            Caller::Guest(guest, peer) => {
                let own = self.given_vif(guest, peer.pid);
                if self.catalog.anchor(vif, self.visitors[&guest].terms.serial) == own {
                    return Ok(());
                }
                Err(format!(
                    "permission denied: a guest may use only its own VIF, {}, and what it makes below it",
                    self.spell(own)
                ))
            }
        }
    }

    pub(super) fn may_change(&self, caller: Caller, vif: VifId) -> Result<(), String> {
        self.may_use(caller, vif)?;
        match caller {
            Caller::Guest(guest, peer) if vif == self.given_vif(guest, peer.pid) => Err(format!(
                "permission denied: a guest cannot change its own VIF, {}; add one below it, or ask from outside",
                self.spell(vif)
            )),
            _ => Ok(()),
        }
    }

    /// Whether the caller may see a guest's flows and totals.
    pub(super) fn may_watch(&self, caller: Caller, guest: GuestId) -> bool {
        match caller {
            Caller::Owner(_) => true,
            Caller::User(peer) => self.visitors.get(&guest).is_some_and(|visitor| visitor.terms.user == peer.user),
            Caller::Guest(own, _) => own == guest,
        }
    }
}
