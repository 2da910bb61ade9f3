//! A link with a delay, in user space, since many kernels lack netem.
//!
//! Both hosts' veths end in a third namespace. A thread for each direction reads
//! frames from a packet socket there, and writes them to the other when due.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

use crate::{Lab, PATIENCE};

/// Room for a 64 KiB packet and its Ethernet and virtio headers.
const LARGEST_FRAME: usize = 66_000;
/// Bytes in flight in one direction, beyond which frames are dropped.
const CAPACITY: usize = 256 << 20;
/// How soon an idle thread notices that the lab has gone.
const IDLE_WAIT: Duration = Duration::from_millis(200);

pub(crate) struct DelayLine {
    stop: Arc<AtomicBool>,
}

impl DelayLine {
    pub(crate) fn start(lab: &Lab, delay: Duration) -> io::Result<Self> {
        let [host, far] = open_sides(lab)?;
        let stop = Arc::new(AtomicBool::new(false));
        for (from, to) in [(host.try_clone()?, far.try_clone()?), (far, host)] {
            let stop = Arc::clone(&stop);
            thread::spawn(move || carry(&from, &to, delay, &stop));
        }
        Ok(Self { stop })
    }
}

impl Drop for DelayLine {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

/// A helper opens the sockets, because a process with threads cannot enter the
/// lab's user namespace.
fn open_sides(lab: &Lab) -> io::Result<[OwnedFd; 2]> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(PATIENCE))?;
    let mut helper = lab
        .root_in(Some("wire"), "python3")
        .args(["-c", include_str!("wire.py")])
        .stdin(OwnedFd::from(theirs))
        .spawn()?;

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    helper.wait()?;
    let sides = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(sides)) => sides.collect(),
        _ => Vec::new(),
    };
    sides.try_into().map_err(|_| io::Error::other("cannot delay the link: it needs python3 and packet sockets"))
}

fn carry(from: &OwnedFd, to: &OwnedFd, delay: Duration, stop: &AtomicBool) {
    let mut in_flight = VecDeque::<(Instant, Vec<u8>)>::new();
    let mut bytes = 0;
    let mut buffer = vec![0; LARGEST_FRAME];
    while !stop.load(Ordering::Relaxed) {
        let now = Instant::now();
        while let Some((_, frame)) = in_flight.pop_front_if(|(due, _)| *due <= now) {
            bytes -= frame.len();
            // A frame that the other side cannot take is lost, as on a wire.
            let _ = net::send(to, &frame, SendFlags::DONTWAIT);
        }
        if let Ok((length, _)) = net::recv(from, &mut buffer[..], RecvFlags::DONTWAIT) {
            if bytes + length <= CAPACITY {
                bytes += length;
                in_flight.push_back((Instant::now() + delay, buffer[..length].to_vec()));
            }
            continue;
        }
        let wait = in_flight.front().map_or(IDLE_WAIT, |(due, _)| due.saturating_duration_since(Instant::now()));
        let wait = Timespec::try_from(wait).ok();
        let _ = poll(&mut [PollFd::new(from, PollFlags::IN)], wait.as_ref());
    }
}
