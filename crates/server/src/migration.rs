//! Bringing a running server's state to this binary's version.
//!
//! Each version adds to the end of the mappings, and uses bytes that the one before left zero.
//! Version 2 also has the pool. Each step is safe to repeat, and all but the stamp leave a state
//! that the old version reads.

use crate::policy::Policies;
use crate::state::{State, VERSION};
use crate::{fixed, guards};
use netweir_sys::{Fd, mapping};

/// A server's files.
#[derive(Clone, Copy)]
pub struct Files {
    state: Fd,
    policy: Fd,
    pool: Fd,
}

pub const OURS: Files = Files { state: fixed::STATE, policy: fixed::POLICY, pool: fixed::POOL };

/// Returns the version that the state has, once it has room for ours.
pub fn prepare(files: Files) -> Result<u32, String> {
    let version = State::version_in(files.state).ok_or("this is not a server's process; use `weir run`")?;
    if !(1..=VERSION).contains(&version) {
        return Err(format!(
            "the server's state has version {version}, and this binary reads version {VERSION} or earlier"
        ));
    }
    if version < VERSION {
        let grown = mapping::grow::<State>(files.state).and(mapping::grow::<Policies>(files.policy));
        grown.map_err(|error| format!("cannot enlarge the server's state: {error}"))?;
    }
    Ok(version)
}

/// No worker or controller runs meanwhile.
pub fn open_state(files: Files) -> Result<&'static State, String> {
    let version = prepare(files)?;
    let state: &State = mapping::map(files.state).map_err(|error| format!("cannot map the state: {error}"))?;
    if rustix::fs::fcntl_get_seals(files.pool).is_err() {
        let made = guards::new_pool().and_then(|pool| Fd::of(&pool).copy_to(files.pool));
        made.map_err(|error| format!("cannot make the pool: {error}"))?;
    }
    if version == 1 {
        state.names.truncate(0);
        for (_, old) in state.names_of_version_1.rows() {
            state.names.push(|name| name.copy(old));
        }
    }
    if version < 4 {
        let policies = Policies::open(files.policy)?;
        policies.guards.truncate(0);
        for (_, old) in policies.guards_of_version_3.rows() {
            policies.guards.push(|row| row.set(guards::Guards::from_old(old.get())));
        }
    }
    state.stamp();
    Ok(state)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::pwrite;

    /// Where version 1 has its table of names.
    const NAMES: u64 = 36_388_800;

    #[test]
    fn a_state_of_version_2_keeps_all_that_it_has() {
        const SIZE: usize = 167_848_936;
        let state = mapping::create::<[u8; SIZE]>("state").unwrap();
        let (policy, pool) = (mapping::create::<Policies>("policy").unwrap(), guards::new_pool().unwrap());
        let files = Files { state: Fd::of(&state), policy: Fd::of(&policy), pool: Fd::of(&pool) };
        pwrite(&state, &[&b"netweir\0"[..], &2u32.to_ne_bytes()].concat(), 0).unwrap();
        pwrite(&state, &5u32.to_ne_bytes(), std::mem::offset_of!(State, names) as u64).unwrap();
        let opened = open_state(files).unwrap();
        assert_eq!((opened.names.used(), opened.forged_frames.get()), (5, 0));
        assert_eq!(State::version_in(files.state), Some(VERSION));
    }

    #[test]
    fn a_state_of_version_3_keeps_its_guards() {
        const GUARDS: u64 = std::mem::offset_of!(Policies, guards_of_version_3) as u64;
        let state = mapping::create::<[u8; 168_154_104]>("state").unwrap();
        let (policy, pool) = (mapping::create::<[u8; 130_615_904]>("policy").unwrap(), guards::new_pool().unwrap());
        let files = Files { state: Fd::of(&state), policy: Fd::of(&policy), pool: Fd::of(&pool) };
        pwrite(&state, &[&b"netweir\0"[..], &3u32.to_ne_bytes()].concat(), 0).unwrap();
        pwrite(&policy, &2u32.to_ne_bytes(), GUARDS).unwrap();
        // The second row, whose first copy counts.
        pwrite(&policy, &(1..=23u32).flat_map(u32::to_ne_bytes).collect::<Vec<_>>(), GUARDS + 8 + 192 + 8).unwrap();
        open_state(files).unwrap();
        let guards = Policies::open(files.policy).unwrap().guards_of(netweir_tree::VifId(1), 1);
        assert_eq!(
            (guards.allow.start, guards.diversion.edition, guards.path, guards.viflet.exists()),
            (2, 20, 23, false)
        );
    }

    #[test]
    fn a_state_of_version_1_keeps_its_names_in_their_rows() {
        let state = mapping::create::<[u8; 46_342_096]>("state").unwrap();
        let policy = mapping::create::<[u8; 82_315_312]>("policy").unwrap();
        let pool = std::fs::File::open("/dev/null").unwrap();
        let files = Files { state: Fd::of(&state), policy: Fd::of(&policy), pool: Fd::of(&pool) };
        pwrite(&state, &[&b"netweir\0"[..], &1u32.to_ne_bytes()].concat(), 0).unwrap();
        pwrite(&state, &2u32.to_ne_bytes(), NAMES).unwrap();
        let address = std::net::Ipv4Addr::new(192, 0, 2, 2);
        let row = [&7u32.to_ne_bytes()[..], &address.to_ipv6_mapped().octets(), &[0; 2], b"far.test"].concat();
        pwrite(&state, &row, NAMES + 4 + 280).unwrap();
        assert_eq!(std::mem::offset_of!(State, names_of_version_1) as u64, NAMES);

        assert_eq!((prepare(files), State::version_in(files.state)), (Ok(1), Some(1)));
        for _ in 0..2 {
            let names = &open_state(files).unwrap().names;
            assert_eq!((names.used(), names[1].guest.get()), (2, 7));
            assert_eq!((names[1].address.get().ip(), names[1].text()), (address.into(), "far.test".into()));
        }
        assert_eq!(State::version_in(files.state), Some(VERSION));
        assert!(Policies::open(files.policy).is_ok() && netweir_sys::pool::Pool::map(files.pool).is_ok());
    }
}
