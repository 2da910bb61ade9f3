//! The names under which a plug-in finds the host's functions.

use crate::host::Host;
use crate::packet::Origin;
use wasmtime::{Caller, Linker, Result, format_err};

pub const MODULE: &str = "weir";
/// What the way to the host and back costs.
const CROSSING: usize = 10;

/// Runs a function of the host's with the plug-in's memory.
#[inline]
pub fn with_memory<O: Origin, R>(
    mut caller: Caller<Host<O>>,
    function: impl FnOnce(&mut Host<O>, &mut [u8]) -> Result<R>,
) -> Result<R> {
    let memory = caller.data().memory.ok_or_else(|| format_err!("called the host before its start"))?;
    let (memory, host) = memory.data_and_store_mut(&mut caller);
    host.spend(CROSSING).and_then(|()| function(host, memory))
}

pub fn define<O: Origin>(linker: &mut Linker<Host<O>>) -> Result<()> {
    macro_rules! plain {
        ($($name:ident($($argument:ident: $kind:ty),*);)*) => {$(
            linker.func_wrap(MODULE, stringify!($name), |mut caller: Caller<Host<O>>, $($argument: $kind),*| {
                let host = caller.data_mut();
                host.spend(CROSSING).and_then(|()| host.$name($($argument),*))
            })?;
        )*};
    }
    macro_rules! using_memory {
        ($($name:ident($($argument:ident),*);)*) => {$(
            linker.func_wrap(MODULE, stringify!($name), |caller: Caller<Host<O>>, $($argument: u32),*| {
                with_memory(caller, |host, memory| host.$name(memory, $($argument),*))
            })?;
        )*};
    }
    linker.func_wrap(MODULE, "now", |caller: Caller<Host<O>>| caller.data().now)?;
    plain! {
        set_timer(id: u32, time: u64);
        count(id: u32, amount: i64);
        matches(packet: u32, id: u32);
        size(packet: u32);
        resize(packet: u32, size: u32);
        seal(packet: u32);
        copy(packet: u32);
        answer(packet: u32, size: u32);
        drop(packet: u32);
        send(packet: u32);
        create(size: u32);
        send_on(packet: u32, connection: u32);
        finish(connection: u32);
        abort(connection: u32);
        defer(packet: u32);
    }
    using_memory! {
        setting(key, size, nth, out, room);
        log(text, size);
        fail(text, size);
        counter(name, size);
        checksum(bytes, size);
        classifier(text, size);
        parse_address(text, size, out);
        describe(packet, out);
        read(packet, offset, out, size);
        write(packet, offset, bytes, size);
        send_to(packet, address);
        connect(address);
    }
    Ok(())
}
