//! To its caller, `weir run` must look like the command itself: signals sent to it reach
//! the command, and it stops and dies when the command does.

use super::witness::Witness;
use crate::guest::print_notices;
use crate::output;
use netweir_server::Running;
use netweir_server::guests::command::{Held, describe};
use netweir_sys::process::{self, Status};
use netweir_sys::signal::{self, Set};
use netweir_sys::{Fd, inherited};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, Pid, getpgid, getpgrp};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

const JOB_CONTROL: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// Lets the command run, and returns how it ended. All signals must be blocked.
pub fn serve(held: Held, server: &Running) -> Result<Status, String> {
    let failed = |errno| format!("cannot watch the command: {}; raise `ulimit -n` or `ulimit -u`", describe(errno));
    let signals = Set::ALL.descriptor().map_err(failed)?;
    let witness = Witness::start().map_err(failed)?;
    let child = held.release(&server.joined.guest.vif);
    close_inherited();

    let mut server_lives = true;
    let mut asked_to_stop = false;
    loop {
        let mut sources = [PollFd::new(&signals, PollFlags::IN), PollFd::new(&server.notices, PollFlags::IN)];
        let _ = rustix::event::poll(&mut sources[..1 + usize::from(server_lives)], None);
        if server_lives && let Some(fate) = print_notices(server) {
            server_lives = false;
            output::say(&format!("{fate}, so the command has no network; start it again"));
        }
        while let Some(delivery) = signal::next(signals) {
            if delivery.number != libc::SIGCHLD {
                asked_to_stop = JOB_CONTROL.contains(&delivery.number);
                pass_on(delivery.number, child, &witness);
            }
        }
        match process::wait(child, libc::WNOHANG | libc::WUNTRACED) {
            Some((_, Status::Stopped(number))) => {
                let terminal = terminal_held_by(child);
                // A SIGSTOP aimed at the command alone is undone the same way, and we would sleep on.
                if number != libc::SIGSTOP || asked_to_stop || terminal.is_some() {
                    signal::undergo(number);
                    asked_to_stop = false;
                }
                // `fg` has given the terminal to our group. The SIGCONT is passed on next.
                if let Some((terminal, group)) = terminal.filter(|(terminal, _)| tcgetpgrp(terminal) == Ok(getpgrp())) {
                    let _ = tcsetpgrp(terminal, group);
                }
            }
            Some((_, status)) => return Ok(status),
            None => {}
        }
    }
}

/// The terminal and the command's process group, if it has taken that into a group of its own, as a shell does.
fn terminal_held_by(child: i32) -> Option<(std::fs::File, Pid)> {
    let group = getpgid(Pid::from_raw(child)).ok().filter(|&group| group != getpgrp())?;
    let terminal = std::fs::File::open("/dev/tty").ok()?;
    (tcgetpgrp(&terminal) == Ok(group)).then_some((terminal, group))
}

/// A signal sent to the whole process group has reached the command already, unless it has left the group.
fn pass_on(number: i32, child: i32, witness: &Witness) {
    let group = getpgid(Pid::from_raw(child)).ok();
    match witness.also_got(number) {
        false => signal::send(child, number),
        true if group == Some(getpgrp()) => {}
        // Natively it would have led our group, so its own group is the one that was meant.
        true => signal::send(if group == Pid::from_raw(child) { -child } else { child }, number),
    }
}

/// Whoever reads the command's output must see its end when the command closes it.
fn close_inherited() {
    output::let_go_of(&[0, 1]);
    inherited::descriptors().into_iter().for_each(Fd::close);
}

/// Dies of the command's signal, without a core file that would replace the command's.
pub fn die_of(number: i32) {
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    signal::undergo(number);
}
