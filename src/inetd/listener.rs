//! One service, inside its guest: it waits for clients, and starts the program for each.

use super::table::Service;
use crate::capture::tap;
use crate::{output, servers};
use netweir_control::protocol::{Changed, Request, Vif};
use netweir_control::{Client, Error, Fault, Policy, Way};
use netweir_server::guests::command::describe;
use netweir_sys::signal::{self, Set};
use netweir_sys::users::{self, Account};
use netweir_sys::{Errno, Fd, now, process};
use netweir_tree::SECOND;
use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// A program that leaves its datagram unread would otherwise be started without end.
const MOST_WAITERS_A_SECOND: usize = 20;

pub fn bind(service: &Service) -> Result<OwnedFd, Errno> {
    let family = if service.address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let kind = if service.is_stream { SocketType::STREAM } else { SocketType::DGRAM };
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, service.is_stream)?;
    if service.address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, !service.is_dual)?;
    }
    net::bind(&socket, &service.address).map(|()| socket)
}

/// Prints its pid once it listens. It ends by a signal, and its programs go on.
pub fn serve(service: &Service) -> Result<u8, String> {
    let failed = |errno| format!("{}: cannot listen at {}: {}", service.name, service.address, describe(errno));
    let socket = bind(service).map_err(failed)?;
    if service.is_stream {
        net::listen(&socket, 128).and_then(|()| rustix::io::ioctl_fionbio(&socket, !service.waits)).map_err(failed)?;
    }
    let place = service.each.0.map(|_| servers::locate(".")).transpose()?.map(|(found, path)| (found.client, path));
    netweir_sys::inherited::descriptors().into_iter().for_each(Fd::close);
    let ends = Set::of(&[libc::SIGCHLD]);
    ends.block_only();
    signal::ignore(libc::SIGCHLD, false);
    let signals = ends.descriptor().map_err(failed)?;
    output::print(&format!("{}\n", std::process::id()))?;

    let (most, period) = match service.per_minute {
        Some(most) => (most as usize, 60 * SECOND),
        None => (if service.waits { MOST_WAITERS_A_SECOND } else { usize::MAX }, SECOND),
    };
    let (mut running, mut starts) = (0, VecDeque::new());
    loop {
        ends.take(false);
        while process::wait(-1, libc::WNOHANG).is_some() {
            running -= 1;
        }
        while starts.pop_front_if(|start| *start + period <= now()).is_some() {}
        // Past a limit, clients wait in the socket.
        let has_room = running < if service.waits { 1 } else { service.at_once } && starts.len() < most;
        let sources = [has_room.then(|| Fd::of(&socket)), Some(signals)].map(|fd| (fd, PollFlags::IN));
        if !tap::wait(sources, if has_room { u16::MAX } else { 100 })[0] {
            continue;
        }
        let client = if service.waits {
            rustix::io::fcntl_dupfd_cloexec(&socket, 0)
        } else {
            net::accept_with(&socket, SocketFlags::CLOEXEC)
        };
        let listener = Fd::of(&socket);
        match client.and_then(|client| process::fork(|| become_program(service, listener, client, place.as_ref()))) {
            Ok(_) => {
                running += 1;
                starts.push_back(now());
            }
            Err(Errno::AGAIN | Errno::CONNABORTED) => process::pause(SECOND / 1000),
            Err(errno) => {
                output::say(&format!(
                    "{}: cannot serve a client: {}; raise `ulimit -n` or -u",
                    service.name,
                    describe(errno)
                ));
                process::pause(SECOND / 2);
            }
        }
    }
}

/// Gives this process and its socket a VIF, which goes when they have. Returns its path.
fn confine(service: &Service, (server, parent): &(Client, String), socket: Fd) -> Result<String, Error> {
    let way = Way { rate: service.each.0, ..Way::default() };
    let (name, policy) =
        (format!("client-{}", std::process::id()), Policy { up: way.clone(), down: way, ..Policy::default() });
    let enter =
        || server.ask::<Changed>(Request::Enter { name: name.clone(), path: parent.clone(), policy: policy.clone() });
    let Changed { path, .. } = match enter() {
        // A listing sweeps up the VIFs of the connections that have ended.
        Err(Error::Refused(why)) if Fault::of(&why) == Fault::Full => {
            server.ask::<Vec<Vif>>(Request::Vifs { path: Some(parent.clone()) }).and_then(|_| enter())
        }
        entered => entered,
    }?;
    server.ask(Request::Move { pid: None, fd: Some(socket.0), path }).map(|changed: Changed| changed.path)
}

/// In a child. Returns only if the program cannot be run, and the client is then turned away.
fn become_program(service: &Service, listener: Fd, socket: OwnedFd, place: Option<&(Client, String)>) -> i32 {
    listener.close();
    let log = rustix::io::fcntl_dupfd_cloexec(Fd(2), 3);
    let run = || -> Result<std::io::Error, String> {
        let mut command = Command::new(&service.program);
        command.arg0(&service.arguments[0]).args(&service.arguments[1..]).current_dir("/");
        if let Some(place) = place {
            command.env("WEIR_VIF", confine(service, place, Fd::of(&socket)).map_err(|error| error.to_string())?);
        }
        if let Some((user, group)) = service.user.filter(|_| rustix::process::geteuid().is_root()) {
            let account = users::account(user).ok_or(format!("there is no user {user}"))?;
            users::become_user(&Account { group: group.unwrap_or(account.group), ..account.clone() })
                .map_err(describe)?;
            if user != 0 {
                // Root's variables may be secrets.
                let is_kept = |name: &OsString| ["PATH", "LANG", "TZ"].iter().any(|kept| name == kept);
                std::env::vars_os()
                    .filter(|(name, _)| !is_kept(name) && name != "WEIR_VIF")
                    .for_each(|(name, _)| _ = command.env_remove(name));
            }
            command.env("HOME", account.home).env("USER", &account.name).env("LOGNAME", account.name);
        }
        let _ = rustix::process::setsid();
        Set::of(&[]).block_only();
        let copy = || socket.try_clone().map(Stdio::from).map_err(describe);
        Ok(command.stdin(copy()?).stdout(copy()?).stderr(copy()?).exec())
    };
    let why = run().map_or_else(|why| why, describe);
    let _ = log.and_then(|log| Fd::of(&log).copy_to(Fd(2)));
    output::say(&format!("{}: cannot run {}: {why}", service.name, service.program));
    1
}
