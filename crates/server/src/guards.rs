//! What guards a VIF: its lists, its filters, its diversion and its viflet, as the policy mapping has them.
//!
//! What is large lies in the pool. The controller writes there only where no row points, and
//! frees a place only once the worker has followed the row that gave it up.

use crate::fixed;
use crate::plugins::Plugin;
use netweir_control::FlowPath;
use netweir_sys::pool::Pool;
use netweir_sys::{Fd, Result};
use netweir_tree::Span;
use netweir_tree::rules::{Lists, RuleSet};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use zerocopy::FromBytes;

/// Only what is in use takes memory.
const POOL_SIZE: u64 = 1 << 30;

pub fn new_pool() -> Result<OwnedFd> {
    let file = rustix::fs::memfd_create("weir-pool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, getrlimit(Resource::Fsize).current.map_or(POOL_SIZE, |most| most.min(POOL_SIZE)))?;
    rustix::fs::fcntl_add_seals(Fd::of(&file), SealFlags::SHRINK)?;
    Ok(file)
}

/// The pool, for reading.
#[derive(Clone, Copy)]
pub struct Store(&'static Pool);

impl Store {
    pub fn open() -> std::result::Result<Store, String> {
        let pool = Pool::map(fixed::POOL).map_err(|error| format!("cannot map the pool: {error}"))?;
        Ok(Store(Box::leak(Box::new(pool))))
    }

    pub fn bytes(self, span: Span) -> &'static [u8] {
        self.0.bytes(span.start as usize, span.length as usize)
    }

    pub fn runs_code(self) -> bool {
        self.0.is_executable()
    }

    pub fn text(self, span: Span) -> String {
        String::from_utf8_lossy(self.bytes(span)).into_owned()
    }

    pub fn lists(self, guards: &Guards) -> Lists<'static> {
        let set = |span| RuleSet::new(self.bytes(span));
        Lists { allow: (guards.allow.length != 0).then(|| set(guards.allow)), deny: set(guards.deny) }
    }

    /// Whether a program takes an Ethernet frame. With no program, every frame is taken.
    pub fn accepts(self, image: Span, frame: &[u8], scratch: &mut [u32; 16]) -> bool {
        image.length == 0
            || netweir_sandbox::run(self.0, image.start as usize, image.length as usize, frame, scratch) != 0
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct Program {
    pub image: Span,
    pub text: Span,
    /// Zero if there is none. When it changes, the scratch words start again.
    pub edition: u32,
}

impl Program {
    pub fn exists(&self) -> bool {
        self.edition != 0
    }
}

/// A row counts only while its VIF has the same serial number, so it can be written first.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct Guards {
    pub serial: u32,
    /// Empty without an allow-list. A list without rules still takes room.
    pub allow: Span,
    pub deny: Span,
    pub filters: [Program; 2],
    /// Without an image, it takes every packet.
    pub diversion: Program,
    /// The image that stands for the VIF's match.
    pub matcher: Span,
    /// A `FlowPath`.
    pub path: u32,
    pub viflet: Plugin,
}

/// [`Guards`] up to the viflet, as state version 3 had them.
pub type OldGuards = [u32; 23];

impl Guards {
    pub fn from_old(old: OldGuards) -> Guards {
        let mut words = [0; 30];
        words[..old.len()].copy_from_slice(&old);
        zerocopy::transmute!(words)
    }

    pub fn is_empty(&self) -> bool {
        *self == Guards { serial: self.serial, ..Guards::default() }
    }

    pub fn flow_path(&self) -> FlowPath {
        FlowPath::ALL.get(self.path as usize).copied().unwrap_or(FlowPath::Frames)
    }

    pub fn has_lists(&self) -> bool {
        self.allow.length != 0 || self.deny.length != 0
    }

    /// Whether it looks at single packets.
    pub fn has_gates(&self) -> bool {
        self.has_programs() || self.viflet.exists()
    }

    pub fn has_programs(&self) -> bool {
        self.filters.iter().any(Program::exists) || self.diversion.exists()
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> + use<> {
        let programs = self.filters.into_iter().chain([self.diversion]);
        programs
            .flat_map(|program| [program.image, program.text])
            .chain([self.allow, self.deny, self.matcher])
            .chain(self.viflet.spans())
    }
}

/// How names are looked up on the host, and so in its guests. It is in the pool as JSON.
#[derive(Default, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resolution {
    pub resolvers: Vec<IpAddr>,
    pub search: Vec<String>,
    /// A name with fewer dots is tried with the search domains first.
    pub dots: usize,
    pub own_name: String,
    /// From `/etc/hosts`, in order of address.
    pub hosts: Vec<(IpAddr, String)>,
}

impl Resolution {
    pub fn names_of(&self, ip: IpAddr) -> impl Iterator<Item = &String> {
        let from = &self.hosts[self.hosts.partition_point(|host| host.0 < ip)..];
        from.iter().take_while(move |host| host.0 == ip).map(|host| &host.1)
    }
}
