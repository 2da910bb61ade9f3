//! The `bpf` system call, as far as programs on control groups need it.
//!
//! The libraries for this load ELF files, which would need a compiler for BPF to build Netweir.

use crate::fd::check;
use crate::{Errno, Fd, Result};
use std::os::fd::{FromRawFd, OwnedFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kernel's limit of programs for each hook of a control group.
pub const MOST_PROGRAMS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    pub code: u8,
    pub registers: u8,
    pub offset: i16,
    pub value: i32,
}

/// Where on a control group a program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Ingress,
    Egress,
    SocketCreation,
}

/// A command's attributes, or the description of an object. The kernel wants all that is unused to be zero.
#[repr(C, align(8))]
struct Fields([u8; 128]);

impl Fields {
    fn new() -> Fields {
        Fields([0; 128])
    }

    fn with(mut self, offset: usize, value: &(impl IntoBytes + Immutable + ?Sized)) -> Fields {
        self.0[offset..][..size_of_val(value)].copy_from_slice(value.as_bytes());
        self
    }

    fn with_address<T: ?Sized>(self, offset: usize, pointer: *const T) -> Fields {
        self.with(offset, &(pointer.cast::<u8>().expose_provenance() as u64))
    }

    fn word(&self, offset: usize) -> u32 {
        u32::read_from_prefix(&self.0[offset..]).map_or(0, |(word, _)| word)
    }

    /// # Safety
    ///
    /// Each address in it must be valid for what this command does there.
    unsafe fn call(&mut self, command: i32) -> Result<usize> {
        // SAFETY: the fields have the size stated, and the caller vouches for what they point to.
        check(unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) })
    }

    /// # Safety
    ///
    /// As for `call`, and the command must return a new descriptor.
    unsafe fn open(&mut self, command: i32) -> Result<OwnedFd> {
        // SAFETY: the caller vouches for both.
        unsafe { self.call(command).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
    }
}

/// What the kernel tells of a map or a program, given addresses to fill in.
///
/// # Safety
///
/// Each address in `description` must have the room that the count before it states.
unsafe fn describe(object: &OwnedFd, mut description: Fields) -> Result<Fields> {
    const OBJ_GET_INFO_BY_FD: i32 = 15;
    let fields = Fields::new().with(0, &[Fd::of(object).0, 80]);
    // SAFETY: the description has more than the 80 bytes stated.
    unsafe { fields.with_address(8, &raw mut description).call(OBJ_GET_INFO_BY_FD) }.map(|_| description)
}

/// Its keys have four bytes.
pub struct Map {
    fd: OwnedFd,
    value_size: usize,
}

impl Map {
    fn create(fields: &mut Fields) -> Result<Map> {
        // SAFETY: MAP_CREATE takes no address, and returns a descriptor.
        unsafe { fields.open(0) }.map(|fd| Map { fd, value_size: fields.word(8) as usize })
    }

    /// An array of one `T`.
    pub fn single<T>() -> Result<Map> {
        const ARRAY: u32 = 2;
        Map::create(&mut Fields::new().with(0, &[ARRAY, 4, size_of::<T>() as u32, 1]))
    }

    /// A word on each socket, which accepted sockets get from their listener. Its keys are descriptors.
    pub fn on_sockets() -> Result<Map> {
        const SK_STORAGE: u32 = 24;
        const NO_PREALLOC_AND_CLONE: u32 = 1 | 1 << 9;
        const BTF_LOAD: i32 = 18;
        // The kernel wants the types of key and value: a header, one signed integer of 32 bits, and its name.
        let words = [24, 0, 16, 16, 5, 1, 1 << 24, 4, 1 << 24 | 32u32];
        let types = [0xeb9f_u16.as_bytes(), &[1, 0], words.as_bytes(), b"\0int\0"].concat();
        let mut fields = Fields::new().with_address(0, types.as_ptr()).with(16, &(types.len() as u32));
        // SAFETY: the types have the size stated and are only read; it returns a descriptor.
        let types = unsafe { fields.open(BTF_LOAD) }?;
        let fields = Fields::new().with(0, &[SK_STORAGE, 4, 4, 0, NO_PREALLOC_AND_CLONE]);
        Map::create(&mut fields.with(48, &[Fd::of(&types).0, 1, 1]))
    }

    fn by_id(id: u32) -> Result<Map> {
        const MAP_GET_FD_BY_ID: i32 = 14;
        // SAFETY: it takes no address, and returns a descriptor.
        let fd = unsafe { Fields::new().with(0, &id).open(MAP_GET_FD_BY_ID) }?;
        // SAFETY: a map's description has no addresses.
        let description = unsafe { describe(&fd, Fields::new()) }?;
        // Those with a value for each processor would write more than a value's size.
        let is_plain = [2, 24].contains(&description.word(0)) && description.word(8) == 4;
        is_plain.then(|| Map { fd, value_size: description.word(12) as usize }).ok_or(Errno::INVAL)
    }

    pub fn fd(&self) -> Fd {
        Fd::of(&self.fd)
    }

    /// # Safety
    ///
    /// `value` must be valid for what the command does.
    unsafe fn access<T>(&self, command: i32, key: i32, value: *const T) -> Result<()> {
        if size_of::<T>() != self.value_size {
            return Err(Errno::INVAL);
        }
        let fields = Fields::new().with(0, &self.fd().0).with_address(8, &raw const key);
        // SAFETY: key and value have the map's sizes.
        unsafe { fields.with_address(16, value).call(command) }.map(drop)
    }

    pub fn get<T: FromBytes>(&self, key: i32) -> Result<T> {
        let mut value = T::new_zeroed();
        // SAFETY: MAP_LOOKUP_ELEM writes the value, of which any bytes are valid.
        unsafe { self.access(1, key, (&raw mut value).cast_const()) }.map(|()| value)
    }

    pub fn set<T: IntoBytes>(&self, key: i32, value: &T) -> Result<()> {
        // SAFETY: MAP_UPDATE_ELEM reads the value.
        unsafe { self.access(2, key, value) }
    }
}

pub struct Program {
    fd: OwnedFd,
    hook: Hook,
}

impl Program {
    /// The kernel keeps 15 bytes of the name.
    pub fn load(hook: Hook, name: &str, code: &[Instruction]) -> Result<Program> {
        const CGROUP_SKB: u32 = 8;
        const CGROUP_SOCK: u32 = 9;
        let kind = if hook == Hook::SocketCreation { CGROUP_SOCK } else { CGROUP_SKB };
        let mut fields = Fields::new()
            .with(0, &[kind, code.len() as u32])
            .with_address(8, code)
            .with_address(16, c"MIT".as_ptr())
            .with(48, &name.as_bytes()[..name.len().min(15)])
            .with(68, &(hook as u32));
        // SAFETY: PROG_LOAD reads so many instructions and a C string, and returns a descriptor.
        unsafe { fields.open(5) }.map(|fd| Program { fd, hook })
    }

    /// Those that are attached to this very group.
    pub fn of_group(group: Fd, hook: Hook) -> Result<Vec<Program>> {
        const PROG_GET_FD_BY_ID: i32 = 13;
        const PROG_QUERY: i32 = 16;
        let mut ids = [0u32; MOST_PROGRAMS];
        let fields = Fields::new().with(0, &[group.0, hook as i32]).with_address(16, &raw mut ids);
        let mut fields = fields.with(24, &(ids.len() as u32));
        // SAFETY: there is room for as many ids as stated.
        unsafe { fields.call(PROG_QUERY) }?;
        // SAFETY: it takes no address, and returns a descriptor.
        let open = |id: &u32| unsafe { Fields::new().with(0, id).open(PROG_GET_FD_BY_ID) };
        let opened = ids.iter().take(fields.word(24) as usize).map(open);
        // One may be detached meanwhile.
        opened.filter(|fd| !matches!(fd, Err(Errno::NOENT))).map(|fd| Ok(Program { fd: fd?, hook })).collect()
    }

    pub fn name(&self) -> Result<String> {
        // SAFETY: no addresses are given.
        let description = unsafe { describe(&self.fd, Fields::new()) }?;
        Ok(String::from_utf8_lossy(&description.0[64..80]).trim_end_matches('\0').into())
    }

    /// Its first few, in the order of their first use.
    pub fn maps(&self) -> Result<Vec<Map>> {
        let mut ids = [0u32; 4];
        let wanted = Fields::new().with(52, &(ids.len() as u32)).with_address(56, &raw mut ids);
        // SAFETY: there is room for as many ids as stated.
        let count = unsafe { describe(&self.fd, wanted) }?.word(52);
        ids.into_iter().take(count as usize).map(Map::by_id).collect()
    }

    fn bind(&self, command: i32, group: Fd, flags: i32) -> Result<()> {
        let mut fields = Fields::new().with(0, &[group.0, Fd::of(&self.fd).0, self.hook as i32, flags]);
        // SAFETY: neither PROG_ATTACH nor PROG_DETACH takes an address.
        unsafe { fields.call(command) }.map(drop)
    }

    /// Beside the group's other programs. It stays when this process has gone.
    pub fn attach(&self, group: Fd) -> Result<()> {
        const ALLOW_MULTI: i32 = 2;
        self.bind(8, group, ALLOW_MULTI)
    }

    pub fn detach(&self, group: Fd) -> Result<()> {
        self.bind(9, group, 0)
    }
}
