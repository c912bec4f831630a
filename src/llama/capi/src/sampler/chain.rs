//! A sampler that runs others in turn.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::ptr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ggml_abi::{ggml_backend_buffer_type_t, ggml_cgraph, ggml_context, ggml_tensor};

use super::{
    builtin, call, context_of, create, free_context, llama_sampler, llama_sampler_copy, llama_sampler_data,
    llama_sampler_free, llama_sampler_i, llama_sampler_reset, llama_token_data_array, try_accept, try_clone,
};
use crate::boundary::guard;
use crate::types::llama_token;

/// How to make a chain.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_sampler_chain_params {
    /// Do not measure the time spent.
    pub no_perf: bool,
}

/// What a chain has done since it was made, or since `llama_perf_sampler_reset`.
#[repr(C)]
#[derive(Default)]
pub struct llama_perf_sampler_data {
    pub t_sample_ms: f64,
    /// Tokens accepted.
    pub n_sample: i32,
}

/// It is only ever shared, since a custom member may look at its chain while that runs.
#[derive(Default)]
pub(super) struct Chain {
    /// Null stands for a sampler that could not be made. Sampling without it would ignore, say, a grammar.
    members: RefCell<Vec<*mut llama_sampler>>,
    /// How many of the first members run in a graph.
    n_in_graph: Cell<usize>,
    is_timed: bool,
    time: Cell<Duration>,
    n_accepted: Cell<i32>,
}

impl Chain {
    fn members(&self) -> impl Iterator<Item = *mut llama_sampler> {
        (0..).map_while(|index| self.members.borrow().get(index).copied())
    }

    fn in_graph(&self) -> impl Iterator<Item = *mut llama_sampler> {
        self.members().take(self.n_in_graph.get())
    }

    /// Tells every member, even if one throws, so that they agree about the text. The error is the first.
    pub(super) fn accept(&self, token: llama_token) -> Result<()> {
        let mut outcome = Ok(());
        self.timed(|| {
            for member in self.members() {
                // SAFETY: the chain owns its members.
                let accepted = unsafe { try_accept(member, token) };
                if outcome.is_ok() {
                    outcome = accepted;
                }
            }
        });
        self.n_accepted.update(|count| count.saturating_add(1));
        outcome
    }

    fn timed(&self, work: impl FnOnce()) {
        let start = self.is_timed.then(Instant::now);
        work();
        self.time.update(|time| time + start.map_or(Duration::ZERO, |start| start.elapsed()));
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: the chain owns its members.
        self.members().for_each(|member| unsafe { llama_sampler_free(member) });
    }
}

pub(super) unsafe fn as_chain<'a>(sampler: *const llama_sampler) -> Option<&'a Chain> {
    // SAFETY: the caller's promise, and the table says what the context is.
    unsafe { context_of::<Chain>(sampler, &TABLE)?.as_ref() }
}

unsafe fn open<'a>(sampler: *const llama_sampler) -> Result<&'a Chain> {
    // SAFETY: the caller's promise.
    unsafe { as_chain(sampler) }.context("the sampler is not a chain")
}

/// The sampler and all within it, each chain before its members.
unsafe fn family(sampler: *const llama_sampler) -> Vec<*mut llama_sampler> {
    let (mut all, mut open) = (Vec::new(), vec![sampler.cast_mut()]);
    while let Some(next) = open.pop() {
        all.push(next);
        // SAFETY: the caller's promise.
        if let Some(chain) = unsafe { as_chain(next) } {
            open.extend(chain.members.borrow().iter().rev());
        }
    }
    all
}

/// The samplers within that are not chains, in order.
pub(super) unsafe fn leaves(sampler: *const llama_sampler) -> Vec<*mut llama_sampler> {
    // SAFETY: the caller's promise.
    unsafe { family(sampler).into_iter().filter(|&member| as_chain(member).is_none()).collect() }
}

/// Whether two samplers have members of the same kinds in the same places.
pub(super) unsafe fn are_alike(a: *const llama_sampler, b: *const llama_sampler) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let kind = |it: *mut llama_sampler| {
            (it.as_ref().map(|it| it.iface), builtin::kind(it), as_chain(it).map(|chain| chain.members().count()))
        };
        family(a).into_iter().map(kind).eq(family(b).into_iter().map(kind))
    }
}

/// Defines the entries of the table that return nothing. Each has the chain at hand, and may call its members.
macro_rules! entries {
    ($(fn $name:ident($chain:ident $(, $argument:ident: $ty:ty)*) $body:block)+) => {$(
        unsafe extern "C-unwind" fn $name(sampler: *mut llama_sampler $(, $argument: $ty)*) {
            // SAFETY: the caller's promise, which the members get in turn.
            unsafe { if let Some($chain) = as_chain(sampler) $body }
        }
    )+};
}

entries! {
    fn accept(chain, token: llama_token) {
        guard((), || chain.accept(token));
    }

    fn apply(chain, candidates: *mut llama_token_data_array) {
        if chain.members().any(|member| member.is_null()) {
            log::error!("the chain holds a sampler that is NULL, so it selects nothing");
            return candidates.as_mut().into_iter().for_each(|candidates| candidates.selected = -1);
        }
        chain.timed(|| chain.members().skip(chain.n_in_graph.get()).for_each(|member| _ = call!(member, apply, candidates)));
    }

    fn reset(chain) {
        chain.members().for_each(|member| llama_sampler_reset(member));
    }

    fn backend_accept(chain, context: *mut ggml_context, graph: *mut ggml_cgraph, token: *mut ggml_tensor) {
        chain.in_graph().for_each(|member| _ = call!(member, backend_accept, context, graph, token));
    }

    fn backend_apply(chain, context: *mut ggml_context, graph: *mut ggml_cgraph, data: *mut llama_sampler_data) {
        chain.in_graph().for_each(|member| _ = call!(member, backend_apply, context, graph, data));
    }

    fn backend_set_input(chain) {
        chain.in_graph().for_each(|member| _ = call!(member, backend_set_input));
    }

    fn backend_reset(chain) {
        chain.in_graph().for_each(|member| _ = call!(member, backend_reset));
    }
}

extern "C-unwind" fn name(_: *const llama_sampler) -> *const c_char {
    c"chain".as_ptr()
}

unsafe extern "C-unwind" fn clone(sampler: *const llama_sampler) -> *mut llama_sampler {
    // SAFETY: the caller's promise.
    guard(ptr::null_mut(), || unsafe {
        let (chain, mut clone) = (open(sampler)?, Chain::default());
        clone.is_timed = chain.is_timed;
        for member in chain.members() {
            clone.members.get_mut().push(try_clone(member)?);
        }
        Ok(create(&TABLE, clone))
    })
}

unsafe extern "C-unwind" fn copy_state(source: *const llama_sampler, target: *mut llama_sampler) {
    // SAFETY: the caller's promise.
    unsafe {
        let (Some(source), Some(target)) = (as_chain(source), as_chain(target)) else { return };
        source.members().zip(target.members()).for_each(|(source, target)| llama_sampler_copy(source, target));
        target.time.set(source.time.get());
        target.n_accepted.set(source.n_accepted.get());
    }
}

unsafe extern "C-unwind" fn backend_init(
    sampler: *mut llama_sampler,
    memory: ggml_backend_buffer_type_t,
    n_outputs: u32,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(chain) = as_chain(sampler) else { return false };
        let is_whole = chain.members().all(|member| !member.is_null());
        let runs =
            |&member: &*mut llama_sampler| is_whole && call!(member, backend_init, memory, n_outputs) == Some(true);
        // If a member throws, all run on the CPU.
        for inner in family(sampler).into_iter().filter_map(|member| as_chain(member)) {
            inner.n_in_graph.set(0);
        }
        chain.n_in_graph.set(chain.members().take_while(runs).count());
        // An inner chain that runs only in part runs nowhere but on the CPU.
        for inner in chain.members().skip(chain.n_in_graph.get()).flat_map(|member| family(member)) {
            as_chain(inner).inspect(|inner| inner.n_in_graph.set(0));
        }
        chain.n_in_graph.get() == chain.members().count()
    }
}

static TABLE: llama_sampler_i = llama_sampler_i {
    name: Some(name),
    accept: Some(accept),
    apply: Some(apply),
    reset: Some(reset),
    clone: Some(clone),
    free: Some(free_context::<Chain>),
    backend_init: Some(backend_init),
    backend_accept: Some(backend_accept),
    backend_apply: Some(backend_apply),
    backend_set_input: Some(backend_set_input),
    backend_reset: Some(backend_reset),
    copy_state: Some(copy_state),
};

/// No timing.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_chain_default_params() -> llama_sampler_chain_params {
    llama_sampler_chain_params { no_perf: true }
}

/// An empty chain. Its last member should be one that selects, such as `dist` or `greedy`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_chain_init(params: llama_sampler_chain_params) -> *mut llama_sampler {
    let mut chain = Chain::default();
    chain.is_timed = !params.no_perf;
    create(&TABLE, chain)
}

/// Appends a sampler, which the chain then owns. A chain that is given NULL selects nothing until that is removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_add(chain: *mut llama_sampler, smpl: *mut llama_sampler) {
    // SAFETY: the caller's promise.
    guard((), || unsafe {
        let is_new = smpl.is_null() || !family(chain).contains(&smpl) && !family(smpl).contains(&chain);
        ensure!(is_new, "the sampler is in the chain already, or holds it");
        open(chain)?.members.borrow_mut().push(smpl);
        Ok(())
    });
}

/// Member `i`, or the chain itself for -1. NULL if there is no such member, or if `chain` is another kind of sampler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_get(chain: *mut llama_sampler, i: i32) -> *mut llama_sampler {
    // SAFETY: the caller's promise.
    let member =
        unsafe { as_chain(chain) }.and_then(|it| if i == -1 { Some(chain) } else { it.members().nth(i as usize) });
    member.unwrap_or(ptr::null_mut())
}

/// How many members a chain has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_n(chain: *const llama_sampler) -> i32 {
    // SAFETY: the caller's promise.
    guard(0, || Ok(unsafe { open(chain) }?.members().count() as i32))
}

/// Takes member `i` out and hands it back to the caller. NULL if there is no such member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_remove(chain: *mut llama_sampler, i: i32) -> *mut llama_sampler {
    guard(ptr::null_mut(), || {
        // SAFETY: the caller's promise.
        let (chain, index) = (unsafe { open(chain) }?, i as usize);
        chain.n_in_graph.update(|count| count - usize::from(index < count));
        let mut members = chain.members.borrow_mut();
        Ok(if index < members.len() { members.remove(index) } else { ptr::null_mut() })
    })
}

/// A chain's time and count. The time is 0 if it was made with `no_perf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_sampler(chain: *const llama_sampler) -> llama_perf_sampler_data {
    guard(llama_perf_sampler_data::default(), || {
        // SAFETY: the caller's promise.
        let chain = unsafe { open(chain) }?;
        Ok(llama_perf_sampler_data {
            t_sample_ms: chain.time.get().as_secs_f64() * 1e3,
            n_sample: chain.n_accepted.get(),
        })
    })
}

/// Logs a chain's time and count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_sampler_print(chain: *const llama_sampler) {
    // SAFETY: the caller's promise.
    let llama_perf_sampler_data { t_sample_ms, n_sample } = unsafe { llama_perf_sampler(chain) };
    log::info!("sampling: {t_sample_ms:.2} ms for {n_sample} tokens");
}

/// Sets a chain's time and count to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_sampler_reset(chain: *mut llama_sampler) {
    // SAFETY: the caller's promise.
    guard((), || unsafe { open(chain) }.map(|chain| _ = (chain.time.take(), chain.n_accepted.take())));
}
