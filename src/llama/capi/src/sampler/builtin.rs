//! The table of functions that all samplers written in Rust share.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, NonNull};

use anyhow::{Context, Result};
use ggml_abi::{Tensor as RawTensor, ggml_backend_buffer_type_t, ggml_cgraph, ggml_context, ggml_tensor};
use ggml_client::{BufferType, Graph, Tensor, sys};
use llama_abi::{llama_sampler, llama_sampler_data, llama_sampler_i, llama_token, llama_token_data_array};
use llama_sampling::graph::{BackendSampler, Inputs, SamplerData};
use llama_sampling::{Candidate, Candidates, Sampler};

use super::{context_of, create, free_context};
use crate::boundary::{array_mut, guard, required};

struct Builtin {
    kind: &'static str,
    /// The kind, after a sign that says where it runs.
    name: CString,
    /// `None` if it changes nothing.
    sampler: Option<Box<dyn Sampler>>,
    several_outputs: bool,
    /// One entry for each output of the current graph.
    inputs: Vec<Inputs<*mut ggml_tensor>>,
}

static TABLE: llama_sampler_i = llama_sampler_i {
    name: Some(name),
    accept: Some(accept),
    apply: Some(apply),
    reset: Some(reset),
    clone: Some(clone),
    free: Some(free_context::<Builtin>),
    backend_init: Some(backend_init),
    backend_accept: None,
    backend_apply: Some(backend_apply),
    backend_set_input: Some(backend_set_input),
    backend_reset: Some(backend_reset),
    copy_state: Some(copy_state),
};

fn signed(sign: &str, kind: &str) -> CString {
    CString::new([sign, kind].concat()).unwrap_or_default()
}

fn wrap_boxed(kind: &'static str, sampler: Option<Box<dyn Sampler>>) -> *mut llama_sampler {
    let name = signed(if sampler.is_some() { "" } else { "?" }, kind);
    create(&TABLE, Builtin { kind, name, sampler, several_outputs: false, inputs: Vec::new() })
}

pub fn wrap(kind: &'static str, sampler: impl Sampler + 'static) -> *mut llama_sampler {
    wrap_boxed(kind, (!sampler.is_noop()).then(|| Box::new(sampler) as _))
}

pub fn idle(kind: &'static str) -> *mut llama_sampler {
    wrap_boxed(kind, None)
}

unsafe fn inspect<'a>(sampler: *const llama_sampler) -> Option<&'a Builtin> {
    // SAFETY: the sampler is null or live, and the table says what the context is.
    unsafe { context_of::<Builtin>(sampler, &TABLE)?.as_ref() }
}

/// Runs the body of an entry of the table.
unsafe fn with<T: Default>(sampler: *mut llama_sampler, body: impl FnOnce(&mut Builtin) -> Result<T>) -> T {
    // SAFETY: as in `inspect`. One thread uses a sampler at a time, and no body calls out to C that could come back.
    let builtin = unsafe { context_of::<Builtin>(sampler, &TABLE).and_then(|context| context.as_mut()) };
    guard(T::default(), || body(required(builtin, "the sampler")?))
}

impl Builtin {
    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        self.sampler.as_mut()?.backend_sampler()
    }

    fn update(&mut self, change: impl FnOnce(&mut dyn Sampler)) -> Result<()> {
        if let Some(sampler) = &mut self.sampler {
            change(&mut **sampler);
        }
        Ok(())
    }
}

pub unsafe fn kind(sampler: *const llama_sampler) -> Option<&'static str> {
    // SAFETY: the sampler is null or live.
    unsafe { inspect(sampler) }.map(|builtin| builtin.kind)
}

pub unsafe fn seed(sampler: *const llama_sampler) -> Option<u32> {
    // SAFETY: the sampler is null or live.
    unsafe { inspect(sampler) }?.sampler.as_ref()?.seed()
}

pub unsafe fn n_tensors(sampler: *const llama_sampler) -> Option<usize> {
    // SAFETY: the sampler is null or live.
    unsafe { inspect(sampler) }
        .map(|builtin| if builtin.sampler.is_some() { llama_sampling::graph::MAX_TENSORS } else { 0 })
}

pub unsafe fn roll_back(sampler: *mut llama_sampler) {
    // SAFETY: as in `with`.
    let builtin = unsafe { context_of::<Builtin>(sampler, &TABLE).and_then(|context| context.as_mut()) };
    if let Some(BackendSampler::Dist(dist)) =
        builtin.filter(|builtin| builtin.several_outputs).and_then(Builtin::backend_sampler)
    {
        dist.roll_back();
    }
}

unsafe extern "C-unwind" fn name(sampler: *const llama_sampler) -> *const c_char {
    // SAFETY: the sampler is null or live.
    unsafe { inspect(sampler) }.map_or(c"(null)", |builtin| &*builtin.name as &CStr).as_ptr()
}

unsafe extern "C-unwind" fn accept(sampler: *mut llama_sampler, token: llama_token) {
    // SAFETY: the sampler is null or live.
    unsafe { with(sampler, |builtin| builtin.update(|sampler| sampler.accept(token))) }
}

unsafe extern "C-unwind" fn reset(sampler: *mut llama_sampler) {
    // SAFETY: the sampler is null or live.
    unsafe { with(sampler, |builtin| builtin.update(|sampler| sampler.reset())) }
}

unsafe extern "C-unwind" fn apply(sampler: *mut llama_sampler, list: *mut llama_token_data_array) {
    let body = |builtin: &mut Builtin| {
        // SAFETY: the list is null or valid.
        let list = required(unsafe { list.as_mut() }, "the list of candidates")?;
        // SAFETY: `data` has `size` elements, and a `Candidate` is laid out as a `llama_token_data`.
        let mut candidates =
            Candidates::new(unsafe { array_mut(list.data.cast::<Candidate>(), list.size, "its data") }?);
        candidates.selected = list.selected.try_into().ok();
        candidates.sorted = list.sorted;
        builtin.update(|sampler| sampler.apply(&mut candidates))?;
        list.size = candidates.len();
        list.sorted = candidates.sorted;
        list.selected = candidates.selected.map_or(-1, |index| index as i64);
        Ok(())
    };
    // SAFETY: the sampler is null or live.
    unsafe { with(sampler, body) }
}

unsafe extern "C-unwind" fn clone(sampler: *const llama_sampler) -> *mut llama_sampler {
    // SAFETY: the sampler is null or live.
    unsafe { inspect(sampler) }.map_or(ptr::null_mut(), |builtin| wrap_boxed(builtin.kind, builtin.sampler.clone()))
}

unsafe extern "C-unwind" fn copy_state(source: *const llama_sampler, target: *mut llama_sampler) {
    // SAFETY: both samplers are null or live.
    unsafe {
        let state = inspect(source).map(|source| source.sampler.clone());
        with(target, |target| state.map(|state| target.sampler = state).context("the samplers are of different kinds"));
    }
}

unsafe extern "C-unwind" fn backend_init(
    sampler: *mut llama_sampler,
    buffer_type: ggml_backend_buffer_type_t,
    n_outputs: u32,
) -> bool {
    let body = |builtin: &mut Builtin| {
        // SAFETY: the buffer type is null or live.
        let device = unsafe { BufferType::from_raw(buffer_type) }.and_then(BufferType::device);
        let Some(sampler) = &mut builtin.sampler else { return Ok(true) };
        let Some(backend_sampler) = sampler.backend_sampler() else { return Ok(false) };
        builtin.several_outputs = n_outputs > 1;
        let runs = (n_outputs <= 1 || backend_sampler.allows_several_outputs())
            && device.is_some_and(|device| backend_sampler.runs_on(device));
        builtin.name = signed(if runs { "+" } else { "-" }, builtin.kind);
        Ok(runs)
    };
    // SAFETY: the sampler is null or live.
    unsafe {
        let runs = with(sampler, body);
        roll_back(sampler);
        runs
    }
}

unsafe extern "C-unwind" fn backend_apply(
    sampler: *mut llama_sampler,
    context: *mut ggml_context,
    graph: *mut ggml_cgraph,
    data: *mut llama_sampler_data,
) {
    // SAFETY: the tensors in `data` belong to the graph, which has room for its context's.
    unsafe {
        with(sampler, |builtin| {
            let Some(backend_sampler) = builtin.backend_sampler() else { return Ok(()) };
            let data = required(data.as_mut(), "the sampler's data")?;
            let (context, graph) = required(NonNull::new(context).zip(NonNull::new(graph)), "the graph")?;
            let inputs = Graph::extend(context, graph, |graph| {
                let [probabilities, selected, tokens] =
                    [data.probs, data.sampled, data.candidates].map(|it| graph.adopt(it));
                let mut stage = SamplerData { logits: graph.adopt(data.logits)?, probabilities, selected, tokens };
                let Inputs { tensors, table_len } = backend_sampler.build(&mut stage);
                let results = [Some(stage.logits), stage.probabilities, stage.selected, stage.tokens];
                [data.logits, data.probs, data.sampled, data.candidates] =
                    results.map(|it| it.map_or(ptr::null_mut(), Tensor::as_ptr));
                Some(Inputs { tensors: tensors.into_iter().map(Tensor::as_ptr).collect(), table_len })
            })?;
            builtin.inputs.push(required(inputs, "the tensor of logits")?);
            Ok(())
        });
    }
}

unsafe extern "C-unwind" fn backend_set_input(sampler: *mut llama_sampler) {
    // SAFETY: the graph that the inputs were made in is still there. The bits fill each input.
    unsafe {
        with(sampler, |Builtin { sampler, inputs, several_outputs, .. }| {
            let Some(mut backend_sampler) = sampler.as_mut().and_then(|sampler| sampler.backend_sampler()) else {
                return Ok(());
            };
            for Inputs { tensors, table_len } in inputs {
                let tensors: Vec<_> = tensors.iter().filter_map(|&tensor| RawTensor::from_raw(tensor)).collect();
                let len = tensors.first().map_or(0, |first| first.n_elements());
                for (tensor, bits) in
                    tensors.into_iter().zip(backend_sampler.input_bits(len, *table_len, *several_outputs))
                {
                    // An input that no output depends on has no memory.
                    if !tensor.buffer().is_null() {
                        sys::ggml_backend_tensor_set(tensor, bits.as_ptr().cast(), 0, size_of_val(&*bits));
                    }
                }
            }
            Ok(())
        });
    }
}

unsafe extern "C-unwind" fn backend_reset(sampler: *mut llama_sampler) {
    // SAFETY: the sampler is null or live.
    unsafe {
        with(sampler, |builtin| {
            builtin.inputs.clear();
            Ok(())
        });
    }
}
