//! As much of WASI as languages' runtimes need in order to start. It opens nothing.

use crate::host::{Host, range};
use crate::imports::with_memory;
use crate::packet::Origin;
use wasmtime::{Caller, ExternType, Linker, Module, Result, Val, ValType, bail};

pub const MODULE: &str = "wasi_snapshot_preview1";
const BADF: i32 = 8;
const NOSYS: i32 = 52;
const LONGEST_LINE: usize = 160;

fn store(memory: &mut [u8], place: u32, bytes: &[u8]) -> Result<i32> {
    range(memory, place, bytes.len())?.copy_from_slice(bytes);
    Ok(0)
}

fn write<O: Origin>(host: &mut Host<O>, memory: &mut [u8], parts: u32, count: u32) -> Result<u32> {
    let mut written = 0u32;
    for place in (0..count).map(|index| parts.saturating_add(index.saturating_mul(8))) {
        let [a, b, c, d, size @ ..]: [u8; 8] = range(memory, place, 8)?.try_into()?;
        let size = u32::from_le_bytes(size);
        host.spend(20 + 4 * size as usize)?;
        for &byte in range(memory, u32::from_le_bytes([a, b, c, d]), size as usize)?.iter() {
            if byte == b'\n' {
                let line = std::mem::take(&mut host.unfinished);
                host.spend(100)?;
                host.say(&String::from_utf8_lossy(&line));
            } else if host.unfinished.len() < LONGEST_LINE {
                host.unfinished.push(byte);
            }
        }
        written = written.saturating_add(size);
    }
    Ok(written)
}

/// `proc_exit(0)`, which is how some programs return from `_start`.
#[derive(Debug)]
pub struct Exit(pub i32);

impl std::fmt::Display for Exit {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "exited with status {}", self.0)
    }
}

impl std::error::Error for Exit {}

/// Defines what the module imports of it.
pub fn define<O: Origin>(linker: &mut Linker<Host<O>>, module: &Module) -> Result<()> {
    linker.allow_shadowing(true);
    for import in module.imports().filter(|import| import.module() == MODULE) {
        let (name, ExternType::Func(kind)) = (import.name(), import.ty()) else { continue };
        match name {
            "fd_write" => linker.func_wrap(MODULE, name, |caller: Caller<Host<O>>, fd: u32, parts, count, out| {
                with_memory(caller, |host, memory| match fd {
                    1 | 2 => write(host, memory, parts, count).and_then(|size| store(memory, out, &size.to_le_bytes())),
                    _ => Ok(BADF),
                })
            }),
            "clock_time_get" => linker.func_wrap(MODULE, name, |caller: Caller<Host<O>>, _: u32, _: u64, out| {
                with_memory(caller, |host, memory| store(memory, out, &host.now.to_le_bytes()))
            }),
            // Some runtimes count on a program's name.
            "args_sizes_get" | "environ_sizes_get" => {
                let [entries, bytes] = if name == "args_sizes_get" { [1u32, 5] } else { [0; 2] }.map(u32::to_le_bytes);
                linker.func_wrap(MODULE, name, move |caller: Caller<Host<O>>, count, size| {
                    with_memory(caller, |_, memory| store(memory, count, &entries).and(store(memory, size, &bytes)))
                })
            }
            "args_get" => linker.func_wrap(MODULE, name, |caller: Caller<Host<O>>, list, text: u32| {
                with_memory(caller, |_, memory| {
                    store(memory, list, &text.to_le_bytes()).and(store(memory, text, b"weir\0"))
                })
            }),
            "environ_get" => linker.func_wrap(MODULE, name, |_: u32, _: u32| 0),
            "random_get" => linker.func_wrap(MODULE, name, |caller: Caller<Host<O>>, out, size: u32| {
                with_memory(caller, |host, memory| {
                    host.spend(size as usize)?;
                    let mut state = host.now ^ host.allowance;
                    range(memory, out, size as usize)?.fill_with(|| {
                        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
                        state.to_be_bytes()[0]
                    });
                    Ok(0)
                })
            }),
            "proc_exit" => linker.func_wrap(MODULE, name, |status: i32| -> Result<()> { Err(Exit(status).into()) }),
            _ if matches!(kind.results().collect::<Vec<_>>()[..], [ValType::I32]) => {
                let errno = if name == "fd_prestat_get" { BADF } else { NOSYS };
                linker.func_new(MODULE, name, kind, move |mut caller, _, results| {
                    results[0] = Val::I32(errno);
                    caller.data_mut().spend(100)
                })
            }
            _ => bail!("imports {name}, which WASI does not have"),
        }?;
    }
    Ok(())
}
