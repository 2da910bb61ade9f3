//! A VIF's `port`: reading it captures, and writing to it injects. Both are classic pcap.

use super::failure::{Outcome, fail};
use crate::capture::tap::{self, Tap};
use crate::divert::pcap;
use crate::subtree::Subtree;
use fuser::Errno;
use netweir_control::Error;
use netweir_control::protocol::Request;
use netweir_sys::Fd;
use rustix::event::PollFlags;

const RING_SIZE: usize = 16 << 20;
/// In milliseconds: how soon a reader's signal is noticed.
const NAP: u16 = 50;

pub struct Capture {
    tap: Tap,
    unread: Vec<u8>,
}

impl Capture {
    pub fn open(subtree: &Subtree, path: &str) -> Outcome<Capture> {
        let request = Request::Capture { path: path.into(), guest: None, filter: None };
        let tap = Tap::open(&subtree.client()?, request, RING_SIZE, None).map_err(Error::Refused)?;
        Ok(Capture { tap, unread: pcap::file_header() })
    }

    /// What is there now. It is empty once the VIF has gone.
    pub fn take(&mut self, most: usize) -> Option<Vec<u8>> {
        let (is_open, mut record) = (self.tap.is_open(), Vec::new());
        while self.unread.len() < most && self.tap.ring.pop(&mut record) {
            pcap::push_packet(&mut self.unread, &mut record);
        }
        (!self.unread.is_empty() || !is_open).then(|| self.unread.drain(..most.min(self.unread.len())).collect())
    }

    pub fn wait(&self) {
        if self.tap.ring.fall_asleep() {
            tap::wait([(Some(Fd::of(&self.tap.socket)), PollFlags::IN)], NAP);
        }
    }

    pub fn missed(&self) -> u64 {
        self.tap.ring.dropped()
    }
}

/// Takes a pcap stream, or else one frame a write.
#[derive(Default)]
pub struct Injector {
    stream: Option<pcap::Reader>,
    unsent: Vec<u8>,
}

impl Injector {
    pub fn write(&mut self, subtree: &Subtree, path: &str, bytes: &[u8]) -> Outcome<()> {
        let send = |frame: &[u8]| match frame.len() {
            ..=pcap::LONGEST_FRAME => {
                Ok(subtree.ask::<()>(Request::Inject { path: path.into(), frame: frame.into() })?)
            }
            _ => fail(Errno::EMSGSIZE, format!("a frame has {} bytes at most", pcap::LONGEST_FRAME)),
        };
        if self.stream.is_none() && !pcap::begins_a_capture(bytes) {
            return send(bytes);
        }
        self.unsent.extend(bytes);
        let mut sent = Ok(());
        let read = self.stream.get_or_insert_default().read(&self.unsent, |frame| {
            sent = send(frame);
            sent.is_ok()
        });
        match read.map_err(|what| format!("the writer wrote {what}").into()).and_then(|done| sent.map(|()| done)) {
            Ok(done) => drop(self.unsent.drain(..done)),
            Err(failure) => {
                *self = Injector::default();
                return Err(failure);
            }
        }
        Ok(())
    }
}
