//! The policy mapping: the tree, the guests' places in it, and what is attached where.
//!
//! Plain data without pointers, under the state's version. Only the controller writes it,
//! a row at a time, and the worker follows a log of the rows that changed.

use crate::guards::{Guards, OldGuards};
use crate::handed::{Handed, History, MOST_HANDED, MOST_WAITING, Waiting};
use crate::plugins::{MOST_PLUGINS, ServiceTerms};
use crate::state::{GuestId, MOST_GUESTS, MOST_VIFS, Table};
use netweir_control::{Proxy, ServerSettings, Settings};
use netweir_flow::Flag;
use netweir_sys::Fd;
use netweir_tree::{DEEPEST, Shape, Span, VifId};
use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use zerocopy::{FromBytes, FromZeros};

pub const MOST_ATTACHMENTS: usize = 4096;
/// For all traces together.
pub const TRACE_LINES: usize = 8 << 20;
const LOG: usize = 1024;

#[derive(FromBytes)]
#[repr(C)]
pub struct Policies {
    changes: AtomicU64,
    log: [AtomicU32; LOG],
    /// The last number given to a VIF, a guest or an edition.
    serial: Cell<u32>,
    /// `weir stop` has been answered.
    pub stopping: Flag,
    /// The path of the configuration file.
    pub config: Row<Text<4096>>,
    pub guests: Table<Row<GuestTerms>, MOST_GUESTS>,
    /// Each guest's [`Settings`], as JSON.
    pub settings: [Cell<Text<2048>>; MOST_GUESTS],
    pub attachments: Table<Row<Attachment>, MOST_ATTACHMENTS>,
    pub vifs: Table<Row<VifTerms>, MOST_VIFS>,
    /// Milliseconds since each trace's start.
    pub traces: [Cell<u32>; TRACE_LINES],

    // Since version 2.
    /// Where the host's [`Resolution`](crate::guards::Resolution) is, once anything has needed it.
    pub resolution: Row<Span>,
    /// The names of processes whose packets are captured, each in the row that its pid picks.
    commands: [Row<Command>; 4096],
    pub guards_of_version_3: Table<Row<OldGuards>, MOST_VIFS>,
    /// Each guest's whole [`Proxy`], as JSON, if its settings have one.
    proxies: [Cell<Text<{ Proxy::LONGEST }>>; MOST_GUESTS],
    pub histories: [History; MOST_GUESTS],
    pub waiting: Table<Row<Waiting>, MOST_WAITING>,
    pub handed: Table<Row<Handed>, MOST_HANDED>,

    // Since version 4.
    /// Has the rows of `vifs`, as far as any was ever guarded.
    pub guards: Table<Row<Guards>, MOST_VIFS>,
    pub services: Table<Row<ServiceTerms>, MOST_PLUGINS>,
    /// A client has asked for events, so the worker notes each new flow.
    pub chronicled: Flag,
}

/// What the log says has changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Vif(VifId),
    /// Also the host's resolution, and the services.
    Guests,
    Everything,
}

impl Policies {
    pub fn open(file: Fd) -> Result<&'static Policies, String> {
        netweir_sys::mapping::map(file).map_err(|error| format!("cannot map the policy: {error}"))
    }

    pub fn next_serial(&self) -> u32 {
        self.serial.set(self.serial.get().checked_add(1).unwrap_or(1));
        self.serial.get()
    }

    pub fn announce(&self, change: Change) {
        let count = self.changes.load(SeqCst);
        let entry = match change {
            Change::Vif(vif) => vif.0,
            Change::Guests => u32::MAX - 1,
            Change::Everything => u32::MAX,
        };
        self.entry(count).store(entry, SeqCst);
        self.changes.store(count + 1, SeqCst);
    }

    fn entry(&self, number: u64) -> &AtomicU32 {
        &self.log[usize::try_from(number % LOG as u64).unwrap_or(0)]
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// The changes with these numbers, or everything if the log no longer has them.
    pub fn changed(&self, numbers: std::ops::Range<u64>) -> Vec<Change> {
        let read = |number| match self.entry(number).load(SeqCst) {
            u32::MAX => Change::Everything,
            entry if entry == u32::MAX - 1 => Change::Guests,
            vif => Change::Vif(VifId(vif)),
        };
        let changes: Vec<_> = numbers.clone().take(LOG).map(read).collect();
        if self.changes() - numbers.start < LOG as u64 { changes } else { vec![Change::Everything] }
    }

    pub fn settings_of(&self, guest: GuestId) -> Settings {
        let mut settings: Settings =
            serde_json::from_slice(self.settings[guest.0 as usize].get().bytes()).unwrap_or_default();
        if settings.proxy.is_some() {
            settings.proxy =
                serde_json::from_slice(self.proxies[guest.0 as usize].get().bytes()).ok().or(settings.proxy);
        }
        settings
    }

    /// `None` if they are too long.
    pub fn store_settings(&self, guest: GuestId, settings: &Settings) -> Option<()> {
        let mut short = settings.clone();
        if let Some(proxy) = &mut short.proxy {
            self.proxies[guest.0 as usize].set(Text::new(serde_json::to_vec(proxy).ok()?)?);
            (proxy.credentials, proxy.direct) = Default::default();
        }
        self.settings[guest.0 as usize].set(Text::new(serde_json::to_vec(&short).ok()?)?);
        Some(())
    }

    /// Those of the VIF with this row and serial number.
    pub fn guards_of(&self, vif: VifId, serial: u32) -> Guards {
        let row = (vif.0 < self.guards.used()).then(|| self.guards[vif.0].get());
        row.filter(|guards| guards.serial == serial && serial != 0).unwrap_or(Guards { serial, ..Guards::default() })
    }

    /// With their rows.
    pub fn services(&self) -> impl Iterator<Item = (u32, ServiceTerms)> {
        self.services.rows().map(|(row, terms)| (row, terms.get())).filter(|(_, terms)| terms.serial != 0)
    }

    /// Zeroes if it is not known.
    pub fn command_of(&self, pid: i32) -> [u8; 16] {
        Some(self.command_row(pid).get()).filter(|known| known.pid == pid).map_or([0; 16], |known| known.name)
    }

    pub fn note_command(&self, pid: i32, name: [u8; 16]) {
        self.command_row(pid).set(Command { pid, name });
    }

    fn command_row(&self, pid: i32) -> &Row<Command> {
        &self.commands[pid.unsigned_abs() as usize % self.commands.len()]
    }

    /// A VIF, then each of its ancestors.
    pub fn ancestry(&self, vif: VifId) -> impl Iterator<Item = (VifId, VifTerms)> {
        let row = |vif: VifId| (vif, self.vifs[vif.0].get());
        let up = move |(vif, terms): &(VifId, VifTerms)| (*vif != VifId::ROOT).then(|| row(terms.parent));
        std::iter::successors(Some(row(vif)), up).take(DEEPEST)
    }

    pub fn path(&self, vif: VifId) -> String {
        path_of(self.ancestry(vif).map(|(_, terms)| terms))
    }

    pub fn trace(&self, span: Span) -> &[Cell<u32>] {
        self.traces.get(span.range()).unwrap_or_default()
    }
}

/// A path as listings spell it.
pub fn spell(server: &ServerSettings, path: &str) -> String {
    if server.shared { path.into() } else { format!("{}:{path}", server.name) }
}

/// From a VIF and its ancestors.
pub fn path_of(ancestry: impl Iterator<Item = VifTerms>) -> String {
    let named = ancestry.map(|terms| terms.name).filter(|name| !name.is_empty());
    let path = named.fold(String::new(), |path, name| format!("/{}{path}", name.as_str()));
    if path.is_empty() { "/".into() } else { path }
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Command {
    pid: i32,
    name: [u8; 16],
}

/// A value that changes as a whole, whenever its writer dies and whenever it is read.
#[derive(FromBytes)]
#[repr(C)]
pub struct Row<T> {
    writes: AtomicU64,
    copies: [Cell<T>; 2],
}

impl<T: Copy> Row<T> {
    pub fn get(&self) -> T {
        loop {
            let writes = self.writes.load(SeqCst);
            let value = self.copies[usize::from(writes % 2 == 1)].get();
            std::sync::atomic::fence(SeqCst);
            if self.writes.load(SeqCst) == writes {
                return value;
            }
        }
    }

    pub fn set(&self, value: T) {
        let writes = self.writes.load(SeqCst) + 1;
        self.copies[usize::from(writes % 2 == 1)].set(value);
        self.writes.store(writes, SeqCst);
    }
}

/// Padded with zeroes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes)]
#[repr(transparent)]
pub struct Text<const SIZE: usize>([u8; SIZE]);

impl<const SIZE: usize> Text<SIZE> {
    /// `None` if it does not fit.
    pub fn new(bytes: impl AsRef<[u8]>) -> Option<Self> {
        let (mut text, bytes) = ([0; SIZE], bytes.as_ref());
        text.get_mut(..bytes.len())?.copy_from_slice(bytes);
        (!bytes.contains(&0)).then_some(Text(text))
    }

    /// As much as fits of text that has no zero.
    pub fn cut(text: &str) -> Self {
        Self::new(&text[..text.floor_char_boundary(SIZE)]).unwrap_or_default()
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(self.bytes()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0[0] == 0
    }
}

impl<const SIZE: usize> Default for Text<SIZE> {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

/// Why a VIF exists, and so when it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct Tenure(u32);

impl Tenure {
    /// It stays until it is removed.
    pub const ADDED: Tenure = Tenure(0);
    /// It stays while the configuration file has it.
    pub const DECLARED: Tenure = Tenure(1);
    /// It goes once nothing uses it.
    pub const TRANSIENT: Tenure = Tenure(2);
    /// It has no name, and holds what one guest has made below its parent, with that guest's
    /// flows. So the guest's subdivisions compete with each other, and with nobody else.
    pub const LODGING: Tenure = Tenure(3);
}

#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct VifTerms {
    pub shapes: [Shape; 2],
    /// Zero in a free row. Older VIFs have lower ones.
    pub serial: u32,
    /// The root is its own parent.
    pub parent: VifId,
    /// A user id.
    pub owner: u32,
    /// The serial number of the guest that made it from inside, or zero.
    pub maker: u32,
    pub tenure: Tenure,
    pub name: Text<64>,
    /// What its maker calls it. The name differs if that was taken.
    pub wish: Text<64>,
    pub matching: Text<256>,
    pub trace_names: [Text<64>; 2],
}

#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct GuestTerms {
    /// The cookie of its network namespace.
    pub network: u64,
    /// Zero in a free row.
    pub serial: u32,
    pub vif: VifId,
    /// The pid of the process that brought it.
    pub launcher: i32,
    pub user: u32,
    pub group: u32,
    /// The lowest port that it may take on the host, if its user is not the server's.
    pub lowest_port: u32,
    /// These three are zero or one. Its user is not the server's.
    pub foreign: u8,
    /// Its flows may belong in other VIFs than its own, so the controller sorts each new one.
    pub sorted: u8,
    /// Some of its sockets escape our notice, so the controller polls for them.
    pub polled: u8,
    /// What its filters were last set to: see `Visitor::divert`.
    pub detour: u8,
}

/// A process, with its future children, or a socket that has been moved to a VIF.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Attachment {
    /// Zero in a free row. Processes carry it as a resource limit.
    pub tag: u64,
    /// The socket's inode, or zero for processes.
    pub socket: u64,
    pub guest: GuestId,
    pub vif: VifId,
}
