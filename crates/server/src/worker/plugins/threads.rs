//! What services' own threads have done, and the threads of those that have gone.

use super::{Key, Origin, Site};
use crate::state::PluginRecord;
use crate::worker::Worker;
use netweir_plugin::{Action, Code, Failure, Packet, Thread};
use netweir_tree::VifId;
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;

/// About how many of its actions are carried out before other work has its turn.
const AT_ONCE: usize = 256;

/// A thread that is finishing its last packet. It keeps its code in the pool.
pub struct Lingering {
    pub record: &'static PluginRecord,
    key: Key,
    vif: VifId,
    /// Its packets may go on without it.
    passes: bool,
    thread: Thread<Origin>,
    _code: Arc<Code>,
}

impl Worker {
    /// After the bell, which threads ring.
    pub(in crate::worker) fn hear_bell(&mut self) {
        let has_news = |site: &Site| {
            site.running.as_ref().is_some_and(|it| it.thread.as_ref().is_some_and(|it| it.origins().next().is_some()))
        };
        self.plugins.awake.extend(self.plugins.sites.values().filter(|site| has_news(site)).map(|site| site.key));
        if self.plugins.lingering.is_empty() {
            return;
        }
        for mut lingering in std::mem::take(&mut self.plugins.lingering) {
            let mut leaving = Vec::new();
            let ended = loop {
                match lingering.thread.outcome() {
                    Ok(outcome) => leaving.extend(outcome.actions.into_iter().filter_map(|action| match action {
                        Action::Send(packet, _) => Some(packet),
                        Action::Defer(packet) if lingering.passes && !packet.made => Some(packet),
                        _ => None,
                    })),
                    Err(why) => break why == TryRecvError::Disconnected,
                }
            };
            self.let_go(lingering.key, lingering.vif, false, &mut leaving);
            self.plugins.lingering.extend((!ended).then_some(lingering));
        }
        self.free_records();
    }

    pub(super) fn linger(&mut self, site: &Site, mut thread: Thread<Origin>, code: Arc<Code>) {
        thread.stop();
        if let Some(loaded) = &site.loaded {
            let (record, passes) = (loaded.record, !loaded.blocks);
            self.plugins.lingering.push(Lingering {
                record,
                key: site.key,
                vif: site.vif,
                passes,
                thread,
                _code: code,
            });
        }
    }

    pub(super) fn defer(&self, site: &mut Site, packet: Packet<Origin>) {
        if let Some(port) = &mut site.port {
            port.note_deferred(&packet.origin, true);
        }
        if let Some(thread) = site.running.as_mut().and_then(|running| running.thread.as_mut()) {
            thread.give(self.now, packet);
        }
    }

    pub(super) fn hear_from_thread(
        &mut self,
        site: &mut Site,
        leaving: &mut Vec<Packet<Origin>>,
    ) -> Result<(), Failure> {
        let (start, mut taken) = (netweir_sys::now(), 0);
        while let Some(running) = site.running.as_mut().filter(|running| running.machine.rests_until() <= start) {
            if taken > AT_ONCE {
                self.plugins.wake(site.key);
                break;
            }
            let Some(mut outcome) = running.thread.as_mut().and_then(|thread| thread.outcome().ok()) else { break };
            taken += 1 + outcome.actions.len();
            running.machine.finished_work(outcome.actions.len());
            site.loaded.as_ref().inspect(|loaded| self.take_note(site.vif, loaded, &mut outcome.report, false));
            for action in outcome.actions {
                match (action, &site.port) {
                    (Action::Defer(packet), port) => {
                        let connection = port.as_ref().map_or(Some(0), |port| port.connection_for(&outcome.origin));
                        if let (Some(connection), Some(machine)) = (connection, site.machine()) {
                            machine.resume(packet, connection)?;
                        }
                    }
                    (Action::Send(packet, _), None) => leaving.push(packet),
                    (action, _) => self.carry_out_action(site, action, &[])?,
                }
            }
            if let Some(port) = &mut site.port {
                port.note_deferred(&outcome.origin, false);
            }
            outcome.failure.map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}
