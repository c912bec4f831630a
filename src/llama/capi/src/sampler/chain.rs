//! A sampler that runs others in turn.

use std::cell::RefCell;
use std::ffi::c_char;
use std::ptr;

use anyhow::{Context, Result, ensure};
use ggml_abi::{ggml_backend_buffer_type_t, ggml_cgraph, ggml_context, ggml_tensor};
use llama::{SamplerChain, SamplerPerf};
use llama_abi::*;

use super::{
    builtin, call, context_of, create, free_context, llama_sampler_copy, llama_sampler_free, llama_sampler_reset,
    try_accept, try_clone,
};
use crate::boundary::guard;

/// It owns its members. Null stands for a sampler that could not be made: sampling without it would ignore, say, a grammar.
///
/// A custom member may look at its chain while that runs, so no borrow lasts through a call to a member.
pub(super) struct Chain(RefCell<SamplerChain<*mut llama_sampler>>);

impl Chain {
    fn new(is_timed: bool) -> Self {
        Self(RefCell::new(SamplerChain::new(is_timed)))
    }

    pub(super) fn len(&self) -> usize {
        self.0.borrow().members().len()
    }

    fn members(&self) -> impl Iterator<Item = *mut llama_sampler> {
        (0..).map_while(|index| self.0.borrow().members().get(index).copied())
    }

    fn n_on_backend(&self) -> usize {
        self.0.borrow().n_on_backend()
    }

    fn on_backend(&self) -> impl Iterator<Item = *mut llama_sampler> {
        self.members().take(self.n_on_backend())
    }

    /// Tells every member, even if one throws, so that they agree about the text. The error is the first.
    pub(super) fn accept(&self, token: llama_token) -> Result<()> {
        let start = self.0.borrow().start_timer();
        let mut outcome = Ok(());
        for member in self.members() {
            // SAFETY: the chain owns its members.
            let accepted = unsafe { try_accept(member, token) };
            outcome = outcome.and(accepted);
        }
        let mut chain = self.0.borrow_mut();
        chain.stop_timer(start);
        chain.perf.n_accepted += 1;
        outcome
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        for member in self.members() {
            // SAFETY: the chain owns its members.
            unsafe { llama_sampler_free(member) };
        }
    }
}

pub(super) unsafe fn as_chain<'a>(sampler: *const llama_sampler) -> Option<&'a Chain> {
    // SAFETY: the sampler is null or live, and the table says what the context is.
    unsafe { context_of::<Chain>(sampler, &TABLE)?.as_ref() }
}

unsafe fn open<'a>(sampler: *const llama_sampler) -> Result<&'a Chain> {
    // SAFETY: the sampler is null or live.
    unsafe { as_chain(sampler) }.context("the sampler is not a chain")
}

/// The sampler and all within it, each chain before its members.
unsafe fn family(sampler: *const llama_sampler) -> Vec<*mut llama_sampler> {
    let mut all = Vec::new();
    let mut unvisited = vec![sampler.cast_mut()];
    while let Some(next) = unvisited.pop() {
        all.push(next);
        // SAFETY: the sampler is null or live, and so are a chain's members.
        if let Some(chain) = unsafe { as_chain(next) } {
            unvisited.extend(chain.0.borrow().members().iter().rev());
        }
    }
    all
}

/// The samplers within that are not chains, in order.
pub(super) unsafe fn leaves(sampler: *const llama_sampler) -> Vec<*mut llama_sampler> {
    // SAFETY: the sampler is null or live.
    unsafe { family(sampler).into_iter().filter(|&member| as_chain(member).is_none()).collect() }
}

/// Whether two samplers have members of the same kinds in the same places.
pub(super) unsafe fn are_alike(a: *const llama_sampler, b: *const llama_sampler) -> bool {
    // SAFETY: both samplers are null or live.
    unsafe {
        let kind =
            |it: *mut llama_sampler| (it.as_ref().map(|it| it.iface), builtin::kind(it), as_chain(it).map(Chain::len));
        family(a).into_iter().map(kind).eq(family(b).into_iter().map(kind))
    }
}

/// Defines the entries of the table that return nothing. Each has the chain at hand, and may call its members.
macro_rules! entries {
    ($(fn $name:ident($chain:ident $(, $argument:ident: $ty:ty)*) $body:block)+) => {$(
        unsafe extern "C-unwind" fn $name(sampler: *mut llama_sampler $(, $argument: $ty)*) {
            // SAFETY: the sampler and the other arguments are null or live, and the members get them in turn.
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
            if let Some(candidates) = candidates.as_mut() {
                candidates.selected = -1;
            }
            return;
        }
        let start = chain.0.borrow().start_timer();
        for member in chain.members().skip(chain.n_on_backend()) {
            call!(member, apply, candidates);
        }
        chain.0.borrow_mut().stop_timer(start);
    }

    fn reset(chain) {
        for member in chain.members() {
            llama_sampler_reset(member);
        }
    }

    fn backend_accept(chain, context: *mut ggml_context, graph: *mut ggml_cgraph, token: *mut ggml_tensor) {
        for member in chain.on_backend() {
            call!(member, backend_accept, context, graph, token);
        }
    }

    fn backend_apply(chain, context: *mut ggml_context, graph: *mut ggml_cgraph, data: *mut llama_sampler_data) {
        for member in chain.on_backend() {
            call!(member, backend_apply, context, graph, data);
        }
    }

    fn backend_set_input(chain) {
        for member in chain.on_backend() {
            call!(member, backend_set_input);
        }
    }

    fn backend_reset(chain) {
        for member in chain.on_backend() {
            call!(member, backend_reset);
        }
    }
}

extern "C-unwind" fn name(_: *const llama_sampler) -> *const c_char {
    c"chain".as_ptr()
}

unsafe extern "C-unwind" fn clone(sampler: *const llama_sampler) -> *mut llama_sampler {
    // SAFETY: the sampler is null or live.
    guard(ptr::null_mut(), || unsafe {
        let chain = open(sampler)?;
        let clone = Chain::new(chain.0.borrow().is_timed());
        for member in chain.members() {
            let member = try_clone(member)?;
            clone.0.borrow_mut().push(member);
        }
        Ok(create(&TABLE, clone))
    })
}

unsafe extern "C-unwind" fn copy_state(source: *const llama_sampler, target: *mut llama_sampler) {
    // SAFETY: both samplers are null or live.
    unsafe {
        let (Some(source), Some(target)) = (as_chain(source), as_chain(target)) else { return };
        for (source, target) in source.members().zip(target.members()) {
            llama_sampler_copy(source, target);
        }
        let perf = source.0.borrow().perf;
        target.0.borrow_mut().perf = perf;
    }
}

/// Makes every chain within a sampler run on the CPU.
unsafe fn take_off_backend(sampler: *mut llama_sampler) {
    // SAFETY: the sampler is null or live, and so are a chain's members.
    unsafe {
        for chain in family(sampler).into_iter().filter_map(|member| as_chain(member)) {
            chain.0.borrow_mut().set_n_on_backend(0);
        }
    }
}

unsafe extern "C-unwind" fn backend_init(
    sampler: *mut llama_sampler,
    buffer_type: ggml_backend_buffer_type_t,
    n_outputs: u32,
) -> bool {
    // SAFETY: the sampler and the buffer type are null or live, and so are a chain's members.
    unsafe {
        let Some(chain) = as_chain(sampler) else { return false };
        let is_whole = chain.members().all(|member| !member.is_null());
        let runs = |&member: &*mut llama_sampler| {
            is_whole && call!(member, backend_init, buffer_type, n_outputs) == Some(true)
        };
        // If a member throws, all run on the CPU.
        take_off_backend(sampler);
        let n_on_backend = chain.members().take_while(runs).count();
        chain.0.borrow_mut().set_n_on_backend(n_on_backend);
        // So does an inner chain that the backend supports only in part.
        for member in chain.members().skip(n_on_backend) {
            take_off_backend(member);
        }
        n_on_backend == chain.len()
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
    create(&TABLE, Chain::new(!params.no_perf))
}

/// Appends a sampler, which the chain then owns. A chain that is given NULL selects nothing until that is removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_add(chain: *mut llama_sampler, smpl: *mut llama_sampler) {
    // SAFETY: both samplers are null or live.
    guard((), || unsafe {
        let is_new = smpl.is_null() || !family(chain).contains(&smpl) && !family(smpl).contains(&chain);
        ensure!(is_new, "the sampler is in the chain already, or holds it");
        open(chain)?.0.borrow_mut().push(smpl);
        Ok(())
    });
}

/// Member `i`, or the chain itself for -1. NULL if there is no such member, or if `chain` is another kind of sampler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_get(chain: *mut llama_sampler, i: i32) -> *mut llama_sampler {
    // SAFETY: the sampler is null or live.
    let member =
        unsafe { as_chain(chain) }.and_then(|it| if i == -1 { Some(chain) } else { it.members().nth(i as usize) });
    member.unwrap_or(ptr::null_mut())
}

/// How many members a chain has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_n(chain: *const llama_sampler) -> i32 {
    // SAFETY: the sampler is null or live.
    guard(0, || Ok(unsafe { open(chain) }?.len() as i32))
}

/// Takes member `i` out and hands it back to the caller. NULL if there is no such member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_chain_remove(chain: *mut llama_sampler, i: i32) -> *mut llama_sampler {
    guard(ptr::null_mut(), || {
        // SAFETY: the sampler is null or live.
        let chain = unsafe { open(chain) }?;
        Ok(chain.0.borrow_mut().remove(i as usize).unwrap_or_default())
    })
}

/// A chain's time and count. The time is 0 if it was made with `no_perf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_sampler(chain: *const llama_sampler) -> llama_perf_sampler_data {
    guard(llama_perf_sampler_data::default(), || {
        // SAFETY: the sampler is null or live.
        let SamplerPerf { time, n_accepted } = unsafe { open(chain) }?.0.borrow().perf;
        let n_sample = n_accepted.try_into().unwrap_or(i32::MAX);
        Ok(llama_perf_sampler_data { t_sample_ms: time.as_secs_f64() * 1e3, n_sample })
    })
}

/// Logs a chain's time and count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_sampler_print(chain: *const llama_sampler) {
    // SAFETY: the sampler is null or live.
    let llama_perf_sampler_data { t_sample_ms, n_sample } = unsafe { llama_perf_sampler(chain) };
    log::info!("sampling: {t_sample_ms:.2} ms for {n_sample} tokens");
}

/// Sets a chain's time and count to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_sampler_reset(chain: *mut llama_sampler) {
    guard((), || {
        // SAFETY: the sampler is null or live.
        unsafe { open(chain) }?.0.borrow_mut().perf = SamplerPerf::default();
        Ok(())
    });
}
