//! QuickJS, with caps on time and memory, and errors that name a file and a line.

use super::host::Host;
use netweir_control::limits::show_size;
use netweir_sys::cpu_time;
use rquickjs::context::EvalOptions;
use rquickjs::{Coerced, Context, Ctx, Exception, FromJs, Function, Module, Object, Persistent, Runtime, Value};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

const STACK: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Caps {
    /// Processor time, so that neither a slow server nor a suspended machine counts.
    pub time: Duration,
    pub memory: u64,
}

pub struct Engine {
    /// These two come first, since they must not outlive the context.
    prelude: Persistent<Object<'static>>,
    /// The reasons of the promises that were rejected with no handler, each with its promise.
    rejected: Rc<RefCell<Vec<[Persistent<Value<'static>>; 2]>>>,
    context: Context,
    deadline: Rc<Cell<u64>>,
    file: String,
    caps: Caps,
}

impl Engine {
    pub fn new(host: Rc<Host>, file: &str, caps: Caps) -> Result<Engine, String> {
        let failed = |error: rquickjs::Error| format!("cannot start the script: {error}; raise --max-memory");
        let runtime = Runtime::new().map_err(failed)?;
        runtime.set_memory_limit(caps.memory.try_into().unwrap_or(usize::MAX));
        runtime.set_max_stack_size(STACK);
        let (deadline, rejected) = (Rc::new(Cell::new(u64::MAX)), Rc::new(RefCell::new(Vec::new())));
        let (end, ender, noted) = (Rc::clone(&deadline), Rc::clone(&host), Rc::downgrade(&rejected));
        runtime.set_interrupt_handler(Some(Box::new(move || ender.status().is_some() || cpu_time() > end.get())));
        runtime.set_host_promise_rejection_tracker(Some(Box::new(move |ctx, promise, reason, is_handled| {
            let Some(noted) = noted.upgrade() else { return };
            let [promise, reason] = [promise, reason].map(|value| Persistent::save(&ctx, value));
            match is_handled {
                true => noted.borrow_mut().retain(|[other, _]: &[_; 2]| *other != promise),
                false => noted.borrow_mut().push([promise, reason]),
            }
        })));
        let context = Context::full(&runtime).map_err(failed)?;
        let prelude = context.with(|ctx| {
            let end = Rc::clone(&deadline);
            // The engine asks only now and then whether to stop, and a call takes long.
            let call = move |ctx: Ctx, call: String| match cpu_time() > end.get() {
                true => Err(Exception::throw_internal(&ctx, "interrupted")),
                false => host.call(&call).map_err(|why| Exception::throw_message(&ctx, &why)),
            };
            let mut options = EvalOptions::default();
            options.filename = Some("(weir)".into());
            let prelude: Function = ctx.eval_with_options(include_str!("prelude.js"), options)?;
            Ok(Persistent::save(&ctx, prelude.call::<_, Object>((Function::new(ctx.clone(), call)?,))?))
        });
        Ok(Engine { prelude: prelude.map_err(failed)?, rejected, context, deadline, file: file.into(), caps })
    }

    pub fn start(&self, source: &str) -> Result<(), String> {
        if let Some(before) = source.find('\0').map(|at| &source[..at]) {
            return Err(format!(
                "{}:{}: there is a zero byte; save the script as UTF-8",
                self.file,
                before.split('\n').count()
            ));
        }
        self.run(|ctx| {
            let module = Module::evaluate(ctx.clone(), self.file.as_str(), source)?;
            self.prelude.clone().restore(ctx)?.get::<_, Function>("follow")?.call((module,))
        })
    }

    /// Gives it the news, and runs the callbacks that are due. Returns the milliseconds until a timer
    /// is, or `None` if nothing can happen any more.
    pub fn step(&self, news: &str) -> Result<Option<u16>, String> {
        for _ in 0..self.call::<u32>("gather", news)? {
            self.call::<()>("runOne", "")?;
        }
        self.call("patience", "")
    }

    fn call<T: for<'js> FromJs<'js>>(&self, name: &str, argument: &str) -> Result<T, String> {
        self.run(|ctx| self.prelude.clone().restore(ctx)?.get::<_, Function>(name)?.call((argument,)))
    }

    /// Runs a task and the promises that it settles, all within the cap.
    fn run<T>(&self, task: impl FnOnce(&Ctx) -> rquickjs::Result<T>) -> Result<T, String> {
        self.deadline.set(cpu_time() + u64::try_from(self.caps.time.as_nanos()).unwrap_or(0));
        self.context.with(|ctx| {
            let result = task(&ctx).map_err(|error| match error {
                rquickjs::Error::Exception => self.explain(ctx.catch()),
                other => format!("{}: {other}", self.file),
            })?;
            ctx.drain_jobs().map_err(|job| self.explain(job.into_value(&ctx).unwrap_or_else(|_| ctx.catch())))?;
            let first = self.rejected.take().into_iter().next().and_then(|[_, reason]| reason.restore(&ctx).ok());
            first.map_or(Ok(result), |reason| Err(self.explain(reason)))
        })
    }

    fn explain(&self, thrown: Value) -> String {
        let is_late = cpu_time() > self.deadline.get();
        // Its `toString` may be the script's own.
        self.deadline.set(cpu_time() + 100_000_000);
        let stack = thrown.as_object().and_then(|error| error.get::<_, String>("stack").ok()).unwrap_or_default();
        let text = (!is_late).then(|| thrown.get::<Coerced<String>>().ok()).flatten().map(|text| text.0);
        let more = format!("more than {} of memory; keep less, or raise --max-memory", show_size(self.caps.memory));
        let what = match text.as_deref() {
            _ if is_late => format!(
                "it computed for more than {:?} without a pause; use timers, or raise --max-time",
                self.caps.time
            ),
            Some("InternalError: out of memory") => format!("it needs {more}"),
            Some("null") => format!("null was thrown, as it is when a script needs {more}"),
            None => format!("something was thrown that has no text, or it needs {more}"),
            Some(text) => text[..text.floor_char_boundary(2000)].into(),
        };
        format!("{}: {what}", place(&stack, &self.file).unwrap_or(&self.file))
    }
}

/// The innermost `FILE:LINE:COLUMN` of the script in a trace of the stack.
fn place<'a>(stack: &'a str, file: &str) -> Option<&'a str> {
    stack.lines().find_map(|line| Some(line[line.find(&format!("{file}:"))?..].trim_end_matches(')')))
}
