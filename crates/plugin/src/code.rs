//! Compiling modules, and running the result where it lies.
//!
//! The worker may neither map code nor handle signals. So the code checks its own bounds and counts its
//! own instructions, and its memory comes from the heap.
#![allow(unsafe_code)]

use crate::Failure;

use std::sync::{Arc, OnceLock};
use wasmtime::{Config, CustomCodeMemory, Engine, Module, WasmBacktraceDetails, WasmFeatures};

pub(crate) const STACK: usize = 256 << 10;

/// For code that lies in memory which is executable already.
struct InPlace;

impl CustomCodeMemory for InPlace {
    fn required_alignment(&self) -> usize {
        1
    }

    fn publish_executable(&self, _: *const u8, _: usize) -> wasmtime::Result<()> {
        Ok(())
    }

    fn unpublish_executable(&self, _: *const u8, _: usize) -> wasmtime::Result<()> {
        Ok(())
    }
}

fn engine(in_place: bool) -> Result<&'static Engine, Failure> {
    static ENGINES: [OnceLock<Result<Engine, Failure>>; 2] = [OnceLock::new(), OnceLock::new()];
    let make = || {
        let mut config = Config::new();
        config.consume_fuel(true).max_wasm_stack(STACK).signals_based_traps(false).native_unwind_info(false);
        config.memory_reservation(0).memory_reservation_for_growth(0).memory_guard_size(0).memory_init_cow(false);
        config.wasm_backtrace_details(WasmBacktraceDetails::Disable).wasm_backtrace_max_frames(1.try_into().ok());
        // No compiler needs these by default, and each is more for us to trust.
        let spared =
            WasmFeatures::MULTI_MEMORY | WasmFeatures::MEMORY64 | WasmFeatures::RELAXED_SIMD | WasmFeatures::GC;
        config.wasm_features(spared, false).with_custom_code_memory(in_place.then(|| Arc::new(InPlace) as _));
        Engine::new(&config).map_err(|error| format!("cannot run on this machine: {error:#}"))
    };
    ENGINES[usize::from(in_place)].get_or_init(make).as_ref().map_err(Clone::clone)
}

/// Checks a module, and makes an image of machine code.
pub fn compile(module: &[u8]) -> Result<Vec<u8>, Failure> {
    engine(false)?.precompile_module(module).map_err(|error| {
        let cause = error.root_cause().to_string();
        format!("is not a valid WebAssembly module: {}", cause.lines().next().unwrap_or_default())
    })
}

/// A compiled module.
pub struct Code(pub(crate) Module);

impl Code {
    /// `image` must come from [`compile`], in this process or one that it trusts.
    pub fn copy_of(image: &[u8]) -> Result<Code, Failure> {
        // SAFETY: an image is trusted as the pool's filters are: only our own compiler writes one.
        unsafe { Module::deserialize(engine(false)?, image) }.map(Code).map_err(unusable)
    }

    /// As [`Code::copy_of`], for an image in the executable pool. Its place must stay as it is, and get no
    /// second `Code`, until this one and its machines have been dropped.
    pub fn in_place(image: &'static [u8]) -> Result<Code, Failure> {
        // SAFETY: as above, and the pool's writer leaves alone what is in use.
        unsafe { Module::deserialize_raw(engine(true)?, image.into()) }.map(Code).map_err(unusable)
    }
}

fn unusable(error: wasmtime::Error) -> Failure {
    format!("cannot be loaded: {error:#}")
}
