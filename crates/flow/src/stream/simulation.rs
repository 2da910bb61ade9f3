//! Streams on a simulated kernel, with the worker dying before and after every system call.

use super::*;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// A byte, and whether it is urgent.
type Byte = (u8, bool);

struct Crash;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Fin,
    Reset,
    FinThenReset,
}

#[derive(Default)]
struct Socket {
    /// What its peer has yet to send.
    future: VecDeque<Byte>,
    unread: VecDeque<Byte>,
    read: u64,
    got_fin: bool,
    got_reset: bool,
    /// The first call that reports the reset clears this.
    error: bool,
    room: usize,
    written: Vec<Byte>,
    shut: bool,
}

struct Simulated {
    sockets: [Socket; 2],
    pipes: [VecDeque<Byte>; 2],
    leased: [bool; 2],
    random: fastrand::Rng,
    moments: usize,
    crashes: Vec<usize>,
}

impl Simulated {
    fn moment(&mut self) {
        self.moments += 1;
        if self.crashes.contains(&self.moments) {
            resume_unwind(Box::new(Crash));
        }
    }

    fn call<T>(&mut self, effect: impl FnOnce(&mut Simulated) -> T) -> T {
        self.moment();
        let result = effect(self);
        self.moment();
        result
    }

    fn write(&mut self, to: Side, byte: Byte) -> Result<(), Stop> {
        let socket = &mut self.sockets[to as usize];
        assert!(!socket.shut, "wrote after the FIN");
        if socket.got_reset {
            socket.error = false;
            return Err(Stop::Reset);
        }
        socket.room = socket.room.checked_sub(1).ok_or(Stop::WouldBlock)?;
        socket.written.push(byte);
        Ok(())
    }

    fn pipe(&mut self, pipe: PipeId) -> &mut VecDeque<Byte> {
        &mut self.pipes[usize::from(pipe.0) - 1]
    }
}

impl Kernel for Simulated {
    fn lease(&mut self, _: Side) -> Result<(PipeId, usize), Pause> {
        let index = self.leased.iter().position(|leased| !leased).expect("a pipe leaked");
        assert!(self.pipes[index].is_empty(), "a free pipe holds bytes");
        self.leased[index] = true;
        Ok((PipeId(u8::try_from(index).unwrap() + 1), self.random.usize(1..20)))
    }

    fn release(&mut self, pipe: PipeId) {
        self.leased[usize::from(pipe.0) - 1] = false;
    }

    fn fill(&mut self, from: Side, pipe: PipeId, most: usize) -> Result<usize, Stop> {
        self.call(|kernel| {
            let socket = &mut kernel.sockets[from as usize];
            let size = socket.unread.iter().take(most).take_while(|byte| !byte.1).count();
            if size == 0 && !socket.got_fin {
                if std::mem::take(&mut socket.error) {
                    return Err(Stop::Reset);
                } else if !socket.got_reset {
                    return Err(Stop::WouldBlock);
                }
            }
            socket.read += size as u64;
            let bytes: Vec<_> = socket.unread.drain(..size).collect();
            kernel.pipe(pipe).extend(bytes);
            Ok(size)
        })
    }

    fn drain(&mut self, pipe: PipeId, to: Side, most: usize) -> Result<usize, Stop> {
        self.call(|kernel| {
            assert_eq!(most, kernel.pipe(pipe).len(), "the record and the pipe disagree");
            for done in 0..most {
                let byte = kernel.pipe(pipe)[0];
                match kernel.write(to, byte) {
                    Ok(()) => drop(kernel.pipe(pipe).pop_front()),
                    Err(stop) if done == 0 => return Err(stop),
                    Err(_) => return Ok(done),
                }
            }
            Ok(most)
        })
    }

    fn discard(&mut self, pipe: PipeId) {
        self.call(|kernel| kernel.pipe(pipe).clear());
    }

    fn pipe_size(&mut self, pipe: PipeId) -> usize {
        self.call(|kernel| kernel.pipe(pipe).len())
    }

    fn shut_down(&mut self, to: Side) {
        self.call(|kernel| kernel.sockets[to as usize].shut = true);
    }

    fn peek_urgent(&mut self, from: Side) -> Option<u8> {
        self.call(|kernel| kernel.sockets[from as usize].unread.front().filter(|byte| byte.1).map(|byte| byte.0))
    }

    fn read_byte(&mut self, from: Side, place: &Cell<u8>) {
        self.call(|kernel| {
            let socket = &mut kernel.sockets[from as usize];
            socket.read += 1;
            place.set(socket.unread.pop_front().unwrap().0);
        });
    }

    fn send_urgent(&mut self, to: Side, byte: u8) -> Result<(), Stop> {
        self.call(|kernel| kernel.write(to, (byte, true)))
    }

    fn write_position(&mut self, to: Side) -> u64 {
        self.call(|kernel| 1 + kernel.sockets[to as usize].written.len() as u64)
    }

    fn read_position(&mut self, from: Side) -> u64 {
        self.call(|kernel| kernel.sockets[from as usize].read + u64::from(kernel.sockets[from as usize].got_fin))
    }

    fn is_closed(&mut self, side: Side) -> bool {
        self.call(|kernel| {
            let socket = &kernel.sockets[side as usize];
            socket.got_reset || (socket.got_fin && socket.shut)
        })
    }
}

/// The peers act, and epoll reports what it would.
fn let_time_pass(kernel: &mut Simulated, stream: &Stream, endings: [Ending; 2]) {
    for ((socket, side), ending) in kernel.sockets.iter_mut().zip(Side::BOTH).zip(endings) {
        socket.room += kernel.random.usize(..12);
        let arriving = kernel.random.usize(..30).min(socket.future.len());
        socket.unread.extend(socket.future.drain(..arriving));
        let mut news = arriving > 0;
        if socket.future.is_empty() && kernel.random.bool() {
            if ending != Ending::Reset && !socket.got_fin {
                (socket.got_fin, news) = (true, true);
            } else if ending != Ending::Fin && !socket.got_reset {
                (socket.got_reset, socket.error, news) = (true, true, true);
            }
        }
        let half = stream.from(side);
        if news {
            half.readable.set(true);
            half.hung_up.set(socket.got_fin || socket.got_reset);
            half.saw_urgent.set(half.saw_urgent.get() || socket.unread.iter().any(|byte| byte.1));
        }
        // Often a read or a write comes upon the error before epoll does.
        if socket.error && kernel.random.usize(..4) == 0 {
            stream.break_side(side);
        }
    }
}

/// Carries one seeded connection to its end, checks it, and returns how many moments it had.
fn transfer(seed: u64, endings: [Ending; 2], crashes: Vec<usize>) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let sent: [Vec<Byte>; 2] =
        [(); 2].map(|()| (0..random.usize(..120)).map(|_| (random.u8(..), random.usize(..25) == 0)).collect());
    let sockets = sent.each_ref().map(|bytes| Socket { future: bytes.iter().copied().collect(), ..Socket::default() });
    let story = format!("seed {seed}, {endings:?}, crashes at {crashes:?}");
    let mut kernel = Simulated { sockets, pipes: Default::default(), leased: [false; 2], random, moments: 0, crashes };
    let stream = Stream::default();
    let resets = endings != [Ending::Fin; 2];
    let mut crashed = false;
    for turn in 0.. {
        assert!(turn < 2000, "stalled: {story}");
        if !crashed && stream.is_over() && (stream.is_broken() || !resets) {
            break;
        }
        let_time_pass(&mut kernel, &stream, endings);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if crashed {
                kernel.leased =
                    [1, 2].map(|pipe| Side::BOTH.iter().any(|&side| stream.from(side).pipe.get() == PipeId(pipe)));
                stream.recover(&mut kernel);
            }
            for side in Side::BOTH {
                let budget = kernel.random.usize(..40);
                stream.pump(&mut kernel, side, budget, false);
            }
        }));
        crashed = outcome.map_err(|panic| assert!(panic.is::<Crash>(), "{story}")).is_err();
    }

    assert_eq!(stream.is_broken(), resets, "{story}");
    for side in Side::BOTH {
        let (from, to) = (side as usize, side.other() as usize);
        let arrived = &kernel.sockets[to];
        if endings[to] == Ending::Fin {
            assert_eq!(arrived.written, sent[from], "{story}");
            assert_eq!(arrived.shut, endings[from] != Ending::Reset, "{story}");
            assert_eq!(stream.from(side).given.get(), sent[from].len() as u64, "{story}");
        } else {
            assert!(sent[from].starts_with(&arrived.written), "{story}");
        }
    }
    assert!(kernel.pipes.iter().all(VecDeque::is_empty), "{story}");
    kernel.moments
}

fn stories() -> impl Iterator<Item = (u64, [Ending; 2])> {
    use Ending::*;
    let endings = [[Fin, Fin], [Reset, Fin], [Fin, Reset], [FinThenReset, Fin], [Fin, FinThenReset]];
    (0..).zip(endings.into_iter().cycle())
}

#[test]
fn a_crash_at_any_one_moment_changes_nothing() {
    for (seed, endings) in stories().take(200) {
        let moments = transfer(seed, endings, Vec::new());
        assert!(moments > 0);
        for moment in 1..=moments {
            transfer(seed, endings, vec![moment]);
        }
    }
}

#[test]
fn crashes_during_recovery_change_nothing() {
    for (seed, endings) in stories().take(1000) {
        let mut random = fastrand::Rng::with_seed(!seed);
        transfer(seed, endings, (0..80).map(|_| random.usize(1..400)).collect());
    }
}
