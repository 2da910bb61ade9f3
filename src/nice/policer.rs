//! One limit in the kernel: eBPF programs that mark sockets, and that drop their packets over a rate.
//!
//! Open sockets stay in the control group where they were made, so the policing programs sit on the top group,
//! and pass whatever has no mark. They hold their maps, and through them the limit's whole state.
//!
//! A bucket is the time until which its traffic has been paid for. A packet passes unless that is in the future.

use super::assembler::*;
use netweir_sys::ebpf::{Hook, Instruction, Map, Program};
use netweir_sys::{Errno, Fd, Result};
use std::mem::offset_of;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The number is the version of [`Terms`], of [`Bucket`] and of the order of the maps.
const NAME: &str = "weir_nice_1";
const HOOKS: [Hook; 2] = [Hook::Egress, Hook::Ingress];

/// In nanoseconds: how much an idle process may save up.
const BURST: i32 = 50_000_000;
/// After a drop TCP falls silent, or slows down too much. It may make up for so much of that,
const AMENDS: i32 = 2_000_000_000;
/// until it pauses for this long though its last packet passed.
const PAUSE: i32 = 500_000_000;
/// Acknowledgements pass in debt, so that a full direction does not stall the other.
const SMALL_PACKET: i32 = 128;
const MOST_DEBT: i32 = 1_000_000_000;
/// For each further packet that an offloaded one stands for.
const HEADERS: i32 = 52;

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Terms {
    /// Bits per second.
    pub rate: u64,
    pub pid: i32,
    pub name: [u8; 20],
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Bucket {
    paid_until: u64,
    /// Until then it may make amends.
    owed_until: i64,
    pub bytes: u64,
    pub drops: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    Sized,
    Drop,
    InCredit,
    Cap,
    Pay,
    Pass,
}

pub struct Policer {
    marks: Map,
    terms: Map,
    /// Up, then down.
    buckets: Map,
    programs: Vec<Program>,
}

impl Policer {
    pub fn attach(top: Fd, terms: &Terms) -> Result<Policer> {
        let (marks, buckets) = (Map::on_sockets()?, Map::single::<[Bucket; 2]>()?);
        let mut policer = Policer { marks, terms: Map::single::<Terms>()?, buckets, programs: Vec::new() };
        policer.set(terms)?;
        for hook in HOOKS {
            let program = Program::load(hook, NAME, &policer.policing(hook));
            let attached = program.and_then(|program| program.attach(top).map(|()| program));
            policer.programs.push(attached.or_else(|errno| policer.detach(top).and(Err(errno)))?);
        }
        Ok(policer)
    }

    pub fn all(top: Fd) -> Result<Vec<Policer>> {
        let mut all: Vec<Policer> = Vec::new();
        for hook in HOOKS {
            for program in Program::of_group(top, hook)? {
                if program.name()? != NAME {
                    continue;
                }
                let [marks, terms, buckets] = program.maps()?.try_into().map_err(|_| Errno::INVAL)?;
                let found = Policer { marks, terms, buckets, programs: vec![program] };
                match all.iter_mut().find(|known| known.terms().pid == found.terms().pid) {
                    Some(known) => known.programs.extend(found.programs),
                    None => all.push(found),
                }
            }
        }
        Ok(all)
    }

    /// False if whoever attached it died half-way.
    pub fn is_whole(&self) -> bool {
        self.programs.len() == HOOKS.len()
    }

    pub fn detach(&self, top: Fd) -> Result<()> {
        self.programs.iter().try_for_each(|program| program.detach(top))
    }

    pub fn terms(&self) -> Terms {
        self.terms.get(0).unwrap_or_else(|_| Terms::new_zeroed())
    }

    pub fn set(&self, terms: &Terms) -> Result<()> {
        self.terms.set(0, terms)
    }

    pub fn buckets(&self) -> [Bucket; 2] {
        self.buckets.get(0).unwrap_or_else(|_| FromZeros::new_zeroed())
    }

    pub fn mark(&self, socket: Fd) -> Result<()> {
        self.marks.set(socket.0, &1u32)
    }

    /// Marks each socket that a process in this group makes from now on.
    pub fn mark_new_sockets(&self, group: Fd) -> Result<()> {
        for earlier in Program::of_group(group, Hook::SocketCreation)? {
            earlier.detach(group)?;
        }
        let mut code = Code::<Label>::new();
        code.copy(2, 1).map(1, &self.marks).set(3, 0).set(4, 1).call(SK_STORAGE_GET).exit(1);
        Program::load(Hook::SocketCreation, NAME, &code.finish())?.attach(group)
    }

    fn policing(&self, hook: Hook) -> Vec<Instruction> {
        use Label::*;
        // In the kernel's `__sk_buff`.
        const LENGTH: usize = 0;
        const SEGMENTS: usize = 164;
        const SOCKET: usize = 168;
        let (packet, rate, bucket, size) = (6, 7, 8, 9);
        let mut code = Code::new();

        code.copy(packet, 1).load(1, packet, SOCKET).jump(IS, 1, 0, Pass).call(SK_FULLSOCK).jump(IS, 0, 0, Pass);
        code.copy(2, 0).map(1, &self.marks).set(3, 0).set(4, 0).call(SK_STORAGE_GET).jump(IS, 0, 0, Pass);
        code.only_value(0, &self.terms).load(rate, 0, offset_of!(Terms, rate)).only_value(bucket, &self.buckets);
        code.with(ADD, bucket, if hook == Hook::Egress { 0 } else { size_of::<Bucket>().try_into().unwrap_or(0) });
        code.load_word(size, packet, LENGTH).load_word(1, packet, SEGMENTS).jump(IS, 1, 0, Sized);
        code.with(SUBTRACT, 1, 1).with(MULTIPLY, 1, HEADERS).apply(ADD, size, 1);

        let (now, debt, saved, scratch) = (0, 1, 2, 3);
        code.label(Sized)
            .call(KTIME_GET_NS)
            .load(debt, bucket, offset_of!(Bucket, paid_until))
            .apply(SUBTRACT, debt, now);
        code.jump(AT_MOST, debt, 0, InCredit).jump(ABOVE, size, SMALL_PACKET, Drop).jump(AT_MOST, debt, MOST_DEBT, Pay);

        code.label(Drop).set(scratch, -1).with(SHIFT_RIGHT, scratch, 1).store(
            bucket,
            offset_of!(Bucket, owed_until),
            scratch,
        );
        // Going out, 0 would make `send` fail with EPERM, where 2 is a full queue.
        code.set(scratch, 1)
            .add_to(bucket, offset_of!(Bucket, drops), scratch)
            .exit(2 * i32::from(hook == Hook::Egress));

        code.label(InCredit).set(saved, -BURST).load(scratch, bucket, offset_of!(Bucket, owed_until));
        code.apply(SUBTRACT, scratch, now).jump(AT_MOST, scratch, 0, Cap).set(saved, -AMENDS);
        code.copy(scratch, now).with(ADD, scratch, PAUSE).store(bucket, offset_of!(Bucket, owed_until), scratch);
        code.label(Cap).apply(SUBTRACT, debt, saved).jump(ABOVE, debt, 0, Pay);
        code.apply(ADD, now, saved).store(bucket, offset_of!(Bucket, paid_until), now);

        code.label(Pay).add_to(bucket, offset_of!(Bucket, bytes), size);
        code.with(MULTIPLY, size, 8).with(MULTIPLY, size, 1_000_000_000).apply(DIVIDE, size, rate);
        code.add_to(bucket, offset_of!(Bucket, paid_until), size);
        code.label(Pass).exit(1);
        code.finish()
    }
}
