//! One instance of a plug-in: starting it, calling it within its limits, and saying why it failed.

use crate::budget::Budget;
use crate::code::{Code, STACK};
use crate::host::{Host, Kind, Report};
use crate::packet::{Origin, Packet};
use crate::service::Arrival;
use crate::{Failure, imports, wasi};
use netweir_control::{Limits, limits, printable};
use netweir_tree::MILLISECOND;
use wasmtime::{Instance, Linker, Module, Store, Trap, TypedFunc, WasmBacktrace, WasmParams, WasmResults};

const MARKER: &str = "weir_interface_";
const LONGEST_START: u64 = 100 * MILLISECOND;
/// After about so many instructions, a plug-in lets other work have its turn.
const TURN: u64 = 1_000_000;
/// Packets that wait for a plug-in that is slow or rests. More are dropped.
const MOST_ARRIVALS: usize = 4096;
/// About what it takes the worker to carry a packet, in nanoseconds.
const CARRIAGE: u64 = 1000;

/// What a plug-in is, and how it is set up.
#[derive(Clone)]
pub struct Terms {
    pub kind: Kind,
    pub limits: Limits,
    /// Without the limits.
    pub settings: Vec<(String, String)>,
}

impl Terms {
    pub fn new(kind: Kind, settings: &[(String, String)], of_owner: bool) -> Result<Terms, String> {
        let limits = Limits::parse(settings, of_owner)?;
        if !kind.has_headers() && limits.sees != [true; 2] {
            return Err("dir: a port service has no direction; leave it out".into());
        }
        let is_its_own = |(key, _): &&(String, String)| !limits::KEYS.iter().any(|ours| ours.eq_ignore_ascii_case(key));
        Ok(Terms { kind, limits, settings: settings.iter().filter(is_its_own).cloned().collect() })
    }
}

pub(crate) struct Exports {
    pub timer: Option<TypedFunc<u32, ()>>,
    /// `enqueue` or `receive`.
    pub take: TypedFunc<(u32, u32), ()>,
    pub dequeue: Option<TypedFunc<u32, u32>>,
    pub event: Option<TypedFunc<(u32, u32), ()>>,
    pub work: Option<TypedFunc<u32, ()>>,
    pub resume: Option<TypedFunc<(u32, u32), ()>>,
}

/// The store, and what has been used of it since the last charge.
pub(crate) struct Core<O: 'static> {
    pub store: Store<Host<O>>,
    /// For one call, and the words before that limit.
    pub fuel: (u64, &'static str),
    instructions: u64,
    calls: u64,
}

impl<O: Origin> Core<O> {
    #[inline]
    pub fn host(&mut self) -> &mut Host<O> {
        self.store.data_mut()
    }

    #[inline]
    pub fn call<P: WasmParams, R: WasmResults>(
        &mut self,
        function: &TypedFunc<P, R>,
        arguments: P,
    ) -> Result<R, Failure> {
        let fuel = self.fuel.0;
        self.host().allowance = fuel;
        let result = self.store.set_fuel(fuel).and_then(|()| function.call(&mut self.store, arguments));
        self.instructions += 2 * fuel - self.store.get_fuel().unwrap_or(0) - self.store.data().allowance;
        self.calls += 1;
        match result {
            Ok(value) => self.store.data().holding.check().map(|()| value),
            error => error,
        }
        .map_err(|error| self.explain(&error))
    }

    pub fn is_spent(&self) -> bool {
        self.instructions + self.store.data().caused * CARRIAGE > TURN
    }

    #[cold]
    pub fn explain(&self, error: &wasmtime::Error) -> Failure {
        let frame = error.downcast_ref::<WasmBacktrace>().and_then(|trace| trace.frames().first()?.func_name());
        let place =
            frame.map_or(String::new(), |name| format!(" in {}", printable(&name[..name.floor_char_boundary(60)])));
        match error.downcast_ref::<Trap>() {
            Some(Trap::OutOfFuel) => {
                let sequel = if self.store.data().starting { " that a start may take" } else { "" };
                format!("ran too long{place}, past {}{}{sequel}", self.fuel.1, limits::show_time(self.fuel.0))
            }
            Some(Trap::StackOverflow) => format!("used up its stack of {} KiB{place}", STACK >> 10),
            Some(trap) => format!("trapped{place}: {}", trap.to_string().trim_start_matches("wasm trap: ")),
            None => printable(&error.root_cause().to_string()),
        }
    }

    fn export<P: WasmParams, R: WasmResults>(
        &mut self,
        instance: Instance,
        name: &str,
    ) -> Result<Option<TypedFunc<P, R>>, Failure> {
        let typed = instance.get_func(&mut self.store, name).map(|function| function.typed(&self.store));
        typed.transpose().map_err(|_| format!("exports {name} with other arguments or results than the interface has"))
    }
}

pub struct Machine<O: 'static> {
    pub(crate) core: Core<O>,
    pub(crate) exports: Exports,
    budget: Budget,
    count: u64,
    misfit: Option<String>,
}

fn check_interface(module: &Module) -> Result<(), Failure> {
    let versions: Vec<_> = module.exports().filter_map(|export| export.name().strip_prefix(MARKER)).collect();
    let foreign = module.imports().find(|import| ![imports::MODULE, wasi::MODULE].contains(&import.module()));
    match (&versions[..], foreign) {
        ([], _) => Err(format!("is not a plug-in: it does not export {MARKER}1; start from `weir viflet new`")),
        ([other, ..], _) if !versions.contains(&"1") => Err(format!(
            "is for version {} of the interface, and this weir has version 1; upgrade weir",
            printable(other)
        )),
        (_, Some(import)) => Err(printable(&format!(
            "imports {}.{}, which the interface does not have; link it into the module",
            import.module(),
            import.name()
        ))),
        _ => Ok(()),
    }
}

/// A module that can call only another kind's functions was most likely written for that.
fn misfit(module: &Module, kind: Kind) -> Option<String> {
    let has = |name| module.imports().any(|import| (import.module(), import.name()) == (imports::MODULE, name));
    let (other, function) = match (has("send_to"), has("connect")) {
        (true, false) => (Kind::Udp, "send_to"),
        (false, true) => (Kind::Tcp, "connect"),
        _ => return None,
    };
    (![other, Kind::Viflet].contains(&kind))
        .then(|| format!("imports {function}, and will fail if it calls that: it seems to be {}", other.noun()))
}

impl<O: Origin> Machine<O> {
    /// Makes an instance, and runs its start.
    pub fn new(code: &Code, terms: Terms, now: u64) -> Result<Machine<O>, Failure> {
        let (module, kind, limits) = (&code.0, terms.kind, terms.limits);
        check_interface(module)?;
        let fuel = ((10 * limits.call).min(LONGEST_START), "the ");
        let mut core =
            Core { store: Store::new(module.engine(), Host::new(terms, now)), fuel, instructions: 0, calls: 0 };
        core.store.limiter(|host| host);
        let mut linker = Linker::new(module.engine());
        let linked = imports::define(&mut linker).and_then(|()| wasi::define(&mut linker, module));
        let linked = linked.and_then(|()| linker.instantiate_pre(module));
        let linked = linked.map_err(|error| printable(&format!("does not fit the interface: {error:#}")))?;
        let instance = core.store.set_fuel(fuel.0).and_then(|()| linked.instantiate(&mut core.store));
        let instance = instance.map_err(|error| core.explain(&error))?;
        let memory = instance.get_memory(&mut core.store, "memory").ok_or("does not export its memory")?;
        core.host().memory = Some(memory);

        let taker = if kind == Kind::Viflet { "enqueue" } else { "receive" };
        let lacks = |name: &str| format!("is not {}: it does not export {name}", kind.noun());
        let exports = Exports {
            timer: core.export(instance, "timer")?,
            take: core.export(instance, taker)?.ok_or_else(|| lacks(taker))?,
            dequeue: core.export(instance, "dequeue")?,
            event: core.export(instance, "event")?,
            work: core.export(instance, "work")?,
            resume: core.export(instance, "resume")?,
        };
        if kind == Kind::Viflet && exports.dequeue.is_none() {
            return Err(lacks("dequeue"));
        }
        core.host().desk.has_thread = exports.work.is_some();
        if let Some(first) = core.export::<(), ()>(instance, "_initialize")?.or(core.export(instance, "_start")?) {
            core.call(&first, ()).or_else(|why| if why == wasi::Exit(0).to_string() { Ok(()) } else { Err(why) })?;
        }
        if let Some(start) = core.export::<(), ()>(instance, "start")? {
            core.call(&start, ())?;
        }
        (core.host().starting, core.fuel, core.instructions, core.calls) = (false, (limits.call, "max-call="), 0, 0);
        Ok(Machine { core, exports, budget: Budget::new(now, limits.cpu), count: 0, misfit: misfit(module, kind) })
    }

    pub(crate) fn host(&self) -> &Host<O> {
        self.core.store.data()
    }

    /// About the settings that its start did not ask for, and about its kind.
    pub fn warnings(&self) -> Vec<String> {
        let unread = self.host().terms.settings.iter().zip(&self.host().asked).filter(|(_, asked)| !**asked);
        unread
            .map(|((key, value), _)| printable(&format!("did not read {key}={value}; check its spelling")))
            .chain(self.misfit.clone())
            .collect()
    }

    /// Has a packet wait for the next turn. `connection` is zero but for TCP services.
    #[inline]
    pub fn offer(&mut self, packet: Packet<O>, connection: u32) {
        let host = self.core.host();
        // A stream cannot lose a part. Its reader stops instead.
        if host.desk.arrivals.len() >= MOST_ARRIVALS && connection == 0 {
            return host.report.dropped.push((packet.origin, packet.direction));
        }
        self.count += 1;
        host.desk.arrivals.push_back(Arrival::Packet(Packet { order: self.count, ..packet }, connection));
    }

    /// Whether anything waits for its turn.
    pub fn is_behind(&self) -> bool {
        !self.host().desk.arrivals.is_empty()
    }

    pub fn rests_until(&self) -> u64 {
        self.budget.rests_until()
    }

    /// Begins a turn, and runs the timers that are due. True if there were any.
    pub(crate) fn begin_turn(&mut self, now: u64) -> Result<bool, Failure> {
        self.core.host().now = now;
        let mut any = false;
        while let Some(id) = self.host().timers.iter().position(|time| (1..=now).contains(time))
            && !self.core.is_spent()
        {
            (self.core.host().timers[id], any) = (0, true);
            if let Some(timer) = &self.exports.timer {
                self.core.call(timer, u32::try_from(id).unwrap_or(0))?;
            }
        }
        Ok(any)
    }

    /// When it next has something to do, other than give packets up.
    pub fn due(&self) -> Option<u64> {
        let timers = self.host().timers.into_iter().filter(|&time| time != 0);
        timers.chain(self.is_behind().then_some(0)).min().map(|time| time.max(self.rests_until()))
    }

    /// How many it has run in the turn at hand. A call to the host counts for what it costs.
    pub fn instructions(&self) -> u64 {
        self.core.instructions
    }

    /// Ends a turn that took this long.
    pub fn charge(&mut self, now: u64, spent: u64) -> Result<(), Failure> {
        self.core.instructions = 0;
        let caused = std::mem::take(&mut self.core.host().caused);
        self.budget.charge(now, spent + caused * CARRIAGE, std::mem::take(&mut self.core.calls) + caused)
    }

    /// The caller empties it, but leaves the counters' names.
    pub fn report(&mut self) -> &mut Report<O> {
        &mut self.core.host().report
    }

    pub fn held(&self) -> usize {
        self.host().holding.count()
    }

    pub fn memory(&self) -> usize {
        self.host().memory.map_or(0, |memory| memory.data_size(&self.core.store))
    }

    /// Those that it holds, and those that wait for it.
    pub fn packets(&self) -> impl Iterator<Item = &Packet<O>> {
        let waiting = self.host().desk.arrivals.iter().filter_map(|arrival| match arrival {
            Arrival::Packet(packet, _) | Arrival::Resumed(packet, _) => Some(packet),
            Arrival::Event(..) => None,
        });
        self.host().holding.all().chain(waiting)
    }

    /// Ends it, and returns the packets that came and have not left, in their order.
    pub fn into_packets(self) -> Vec<Packet<O>> {
        let mut host = self.core.store.into_data();
        let waiting = host.desk.arrivals.into_iter().filter_map(|arrival| match arrival {
            Arrival::Packet(packet, _) | Arrival::Resumed(packet, _) => Some(packet),
            Arrival::Event(..) => None,
        });
        host.holding.take_all().into_iter().chain(waiting).collect()
    }
}
