//! What stands on the way from each VIF to the root: lists, filters, diversions, plug-ins and captures.

use super::Worker;
use super::plugins::Key;
use crate::guards::{Guards, Resolution, Store};
use crate::plugins::Plugin;
use crate::state::{Berth, GuestId};
use netweir_tree::rules::{Lists, Reason};
use netweir_tree::{Direction, Span, VifId};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

/// Whose a packet is.
#[derive(Clone, Copy)]
pub struct Tag {
    pub guest: GuestId,
    pub vif: VifId,
    /// Zero if unknown.
    pub pid: i32,
}

impl Tag {
    pub fn of(berth: &Berth) -> Tag {
        Tag { guest: berth.guest.get(), vif: berth.vif.get(), pid: berth.pid.get() }
    }
}

/// What looks at single packets in one VIF.
pub struct Gates {
    pub vif: VifId,
    /// How many VIFs of the chain are below it.
    pub height: usize,
    pub guards: Guards,
    /// Its packet services and its viflet, each with its filter.
    pub stops: Vec<(Key, Span)>,
}

/// Each list starts at the VIF itself.
#[derive(Default)]
pub struct Chain {
    pub lists: Vec<(VifId, Lists<'static>)>,
    pub gates: Vec<Gates>,
    /// Something in it needs whole frames. A viflet does not.
    pub reads_frames: bool,
    /// Rows of outlets.
    pub captures: Vec<u32>,
    /// For captures.
    pub path: String,
}

impl Chain {
    pub fn needs_packets(&self) -> bool {
        !self.gates.is_empty() || !self.captures.is_empty()
    }

    pub fn has_filters(&self, direction: Direction) -> bool {
        self.gates.iter().any(|gates| gates.guards.filters[direction].exists())
    }

    pub fn has_names(&self) -> bool {
        self.lists.iter().any(|(_, lists)| lists.has_names())
    }

    pub fn has_allow_list(&self) -> bool {
        self.lists.iter().any(|(_, lists)| lists.allow.is_some())
    }

    /// Every VIF must agree. A denial comes before any other reason.
    pub fn judge(&self, ask: impl Fn(&Lists) -> Result<(), Reason>) -> Result<(), (VifId, Reason)> {
        let refusals = self.lists.iter().filter_map(|(vif, lists)| Some((*vif, ask(lists).err()?)));
        refusals.min_by_key(|(_, reason)| *reason != Reason::Denied).map_or(Ok(()), Err)
    }
}

pub struct Watch {
    pub store: Store,
    guards: FxHashMap<VifId, Guards>,
    chains: RefCell<FxHashMap<VifId, Rc<Chain>>>,
    /// There are no guards, no captures and no plug-ins that take packets.
    idle: bool,
    pub resolution: Resolution,
    resolution_at: Span,
}

impl Watch {
    pub fn is_idle(&self) -> bool {
        self.idle
    }

    pub fn viflets(&self) -> impl Iterator<Item = (VifId, Plugin)> {
        self.guards.iter().map(|(vif, guards)| (*vif, guards.viflet)).filter(|(_, viflet)| viflet.exists())
    }

    pub fn new(store: Store) -> Watch {
        let (guards, chains, resolution, resolution_at) = Default::default();
        Watch { store, guards, chains, idle: true, resolution, resolution_at }
    }
}

impl Worker {
    pub(super) fn tag(&self, guest: GuestId) -> Tag {
        Tag { guest, vif: self.guests[guest].terms.vif, pid: 0 }
    }

    pub(super) fn serial_of(&self, guest: GuestId) -> u32 {
        self.state.guest(guest).serial.get()
    }

    /// A VIF's path, as listings spell it.
    pub(super) fn spell(&self, vif: VifId) -> String {
        crate::policy::spell(&self.settings, &self.policies.path(vif))
    }

    /// If not, the guest's flows skip all that is about rules and packets.
    #[inline]
    pub(super) fn is_watched(&self, guest: GuestId) -> bool {
        let settings = &self.guests[guest].settings;
        !self.watch.idle || settings.learn || settings.proxy.is_some()
    }

    pub(super) fn chain(&self, vif: VifId) -> Rc<Chain> {
        let make = || {
            let mut chain = Chain::default();
            for (height, above) in self.tree[Direction::Up].ancestry(vif).enumerate() {
                chain.captures.extend(self.captures_of(above));
                let (guards, stops) =
                    (self.watch.guards.get(&above).copied().unwrap_or_default(), self.plugins.stops(above));
                chain.lists.extend(guards.has_lists().then(|| (above, self.watch.store.lists(&guards))));
                chain.reads_frames |= guards.has_programs()
                    || stops.iter().any(|(_, filter)| filter.length != 0)
                    || !chain.captures.is_empty();
                chain.gates.extend((guards.has_gates() || !stops.is_empty()).then_some(Gates {
                    vif: above,
                    height,
                    guards,
                    stops,
                }));
            }
            if chain.needs_packets() {
                chain.path = self.spell(vif);
            }
            Rc::new(chain)
        };
        self.watch.chains.borrow_mut().entry(vif).or_insert_with(make).clone()
    }

    /// The chain, if something in it looks at single packets.
    #[inline]
    pub(super) fn packet_chain(&self, vif: VifId) -> Option<Rc<Chain>> {
        if self.watch.idle { None } else { Some(self.chain(vif)).filter(|chain| chain.needs_packets()) }
    }

    pub(super) fn load_guards(&mut self, vif: VifId, serial: u32) {
        let guards = self.policies.guards_of(vif, serial);
        if guards.is_empty() {
            self.watch.guards.remove(&vif)
        } else {
            self.watch.guards.insert(vif, guards)
        };
    }

    pub(super) fn load_resolution(&mut self) {
        let span = self.policies.resolution.get();
        if std::mem::replace(&mut self.watch.resolution_at, span) != span {
            self.watch.resolution = serde_json::from_slice(self.watch.store.bytes(span)).unwrap_or_default();
            for guest in self.guests.ids() {
                self.guests[guest].uplink.resolver = self.watch.resolution.resolvers.first().copied();
            }
        }
    }

    /// After any change to the tree, its guards or the outlets.
    pub(super) fn forget_chains(&mut self) {
        self.watch.chains.get_mut().clear();
        self.watch.idle = self.watch.guards.is_empty() && self.outlets.is_empty() && !self.plugins.has_stops();
    }
}
