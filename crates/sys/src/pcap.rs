//! libpcap, loaded when it is first needed, so that Netweir builds and runs without it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

/// Debian's name for it, then everyone else's.
const NAMES: [&CStr; 3] = [c"libpcap.so.0.8", c"libpcap.so.1", c"libpcap.so"];
const ETHERNET: c_int = 1;
const WHOLE_PACKET: c_int = 262_144;
const NETMASK_UNKNOWN: u32 = u32::MAX;

/// `struct bpf_insn`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction(u16, u8, u8, u32);

/// `struct bpf_program`.
#[repr(C)]
struct Compiled {
    count: c_uint,
    instructions: *mut Instruction,
}

type Handle = *mut c_void;

pub struct Library {
    open_dead: unsafe extern "C" fn(c_int, c_int) -> Handle,
    compile: unsafe extern "C" fn(Handle, *mut Compiled, *const c_char, c_int, u32) -> c_int,
    geterr: unsafe extern "C" fn(Handle) -> *const c_char,
    freecode: unsafe extern "C" fn(*mut Compiled),
    close: unsafe extern "C" fn(Handle),
    validate: unsafe extern "C" fn(*const Instruction, c_int) -> c_int,
    filter: unsafe extern "C" fn(*const Instruction, *const u8, c_uint, c_uint) -> c_uint,
}

/// # Safety
/// `library` is from `dlopen`, and `F` is the type of a pointer to that function.
unsafe fn function<F: Copy>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: as the caller promises.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

impl Library {
    /// `None` if it is not installed. It stays loaded.
    pub fn load() -> Option<Library> {
        // SAFETY: a C string; libpcap may be loaded at any time.
        let open = |name: &CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        let library = NAMES.into_iter().map(open).find(|library| !library.is_null())?;
        // SAFETY: each field has the type that pcap.h gives its function.
        unsafe {
            Some(Library {
                open_dead: function(library, c"pcap_open_dead")?,
                compile: function(library, c"pcap_compile")?,
                geterr: function(library, c"pcap_geterr")?,
                freecode: function(library, c"pcap_freecode")?,
                close: function(library, c"pcap_close")?,
                validate: function(library, c"bpf_validate")?,
                filter: function(library, c"bpf_filter")?,
            })
        }
    }

    /// A program for Ethernet frames, or libpcap's complaint. It looks up the host names in the expression.
    pub fn compile(&self, expression: &CStr, optimise: bool) -> Result<Vec<(u16, u8, u8, u32)>, String> {
        let mut compiled = Compiled { count: 0, instructions: std::ptr::null_mut() };
        // SAFETY: the calls are made as their manuals say, and the results are copied before they are freed.
        unsafe {
            let handle = (self.open_dead)(ETHERNET, WHOLE_PACKET);
            if handle.is_null() {
                return Err("out of memory".into());
            }
            let status =
                (self.compile)(handle, &raw mut compiled, expression.as_ptr(), optimise.into(), NETMASK_UNKNOWN);
            let result = if status == 0 && !compiled.instructions.is_null() {
                let all = std::slice::from_raw_parts(compiled.instructions, compiled.count as usize);
                Ok(all.iter().map(|&Instruction(code, yes, no, operand)| (code, yes, no, operand)).collect())
            } else {
                Err(CStr::from_ptr((self.geterr)(handle)).to_string_lossy().into_owned())
            };
            (self.freecode)(&raw mut compiled);
            (self.close)(handle);
            result
        }
    }

    /// libpcap's own interpreter, to compare ours with. `None` for a program that it refuses.
    /// It aborts on an unknown instruction, and a scratch word is arbitrary until it is stored.
    pub fn interpreter(&self, program: &[(u16, u8, u8, u32)]) -> Option<impl Fn(&[u8]) -> u32 + use<>> {
        let program: Vec<_> = program.iter().map(|&(code, yes, no, k)| Instruction(code, yes, no, k)).collect();
        let (filter, count) = (self.filter, c_int::try_from(program.len()).ok()?);
        // SAFETY: it reads so many instructions.
        let valid = unsafe { (self.validate)(program.as_ptr(), count) } != 0;
        valid.then_some(move |packet: &[u8]| {
            // SAFETY: the program's jumps stay within it, and its loads are checked against the size.
            unsafe { filter(program.as_ptr(), packet.as_ptr(), packet.len() as c_uint, packet.len() as c_uint) }
        })
    }
}
