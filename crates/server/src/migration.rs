//! Bringing a running server's state to this binary's version.
//!
//! Version 2 adds to the end of both mappings, uses bytes that version 1 left zero, and has the
//! pool. Each step is safe to repeat, and all but the stamp leave a state that version 1 reads.

use crate::policy::Policies;
use crate::state::{State, VERSION};
use crate::{fixed, guards};
use netweir_sys::{Fd, mapping};

/// Returns the version that the state has, once it has room for ours.
pub fn prepare() -> Result<u32, String> {
    let version = State::version_in(fixed::STATE).ok_or("this is not a server's process; use `weir run`")?;
    if !(1..=VERSION).contains(&version) {
        return Err(format!("the server's state has version {version}, and this binary reads up to version {VERSION}"));
    }
    if version < VERSION {
        let grown = mapping::grow::<State>(fixed::STATE).and(mapping::grow::<Policies>(fixed::POLICY));
        grown.map_err(|error| format!("cannot enlarge the server's state: {error}"))?;
    }
    Ok(version)
}

/// No worker or controller runs meanwhile.
pub fn open_state() -> Result<&'static State, String> {
    let version = prepare()?;
    let state: &State = mapping::map(fixed::STATE).map_err(|error| format!("cannot map the state: {error}"))?;
    if rustix::fs::fcntl_get_seals(fixed::POOL).is_err() {
        let made = guards::new_pool().and_then(|pool| Fd::of(&pool).copy_to(fixed::POOL));
        made.map_err(|error| format!("cannot make the pool: {error}"))?;
    }
    if version == 1 {
        state.names.truncate(0);
        for (_, old) in state.names_of_version_1.rows() {
            state.names.push(|name| name.copy(old));
        }
        state.stamp();
    }
    Ok(state)
}
