//! Batches as plain arrays, which the caller fills.

use std::ptr;

use anyhow::{Context, Result, ensure};
use llama_models::Stage;
use llama_runtime::{Batch, BatchLimits, ProcessError};

use crate::batch_ext::status;
use crate::boundary::{Handle, array, guard, required, terminated};
use crate::context::{llama_context, lock};
use crate::types::{llama_pos, llama_seq_id, llama_token};

/// Arrays with an element for each of `n_tokens` entries. `llama_batch_ext` can do all this and more.
#[repr(C)]
pub struct llama_batch {
    pub n_tokens: i32,
    /// NULL if the entries are embeddings.
    pub token: *mut llama_token,
    /// A row of `llama_model_n_embd_inp` for each entry, or NULL.
    pub embd: *mut f32,
    /// With NULL, each entry follows its sequence. Embeddings under M-RoPE have four such arrays, one after another.
    pub pos: *mut llama_pos,
    /// How many sequences each entry is in. NULL stands for one.
    pub n_seq_id: *mut i32,
    /// Which those are. NULL stands for sequence 0.
    pub seq_id: *mut *mut llama_seq_id,
    /// Whether each entry is an output. With NULL, the last is.
    pub logits: *mut i8,
}

impl llama_batch {
    const EMPTY: Self = Self {
        n_tokens: 0,
        token: ptr::null_mut(),
        embd: ptr::null_mut(),
        pos: ptr::null_mut(),
        n_seq_id: ptr::null_mut(),
        seq_id: ptr::null_mut(),
        logits: ptr::null_mut(),
    };

    unsafe fn convert(&self, limits: BatchLimits, stage: Stage) -> Result<Batch> {
        /// An array that may be absent, with so many elements for each entry.
        unsafe fn optional<'a, T>(data: *mut T, len: usize) -> Result<Option<&'a [T]>> {
            // SAFETY: the caller's promise.
            (!data.is_null()).then(|| unsafe { array(data, len, "an array") }).transpose()
        }
        let len = usize::try_from(self.n_tokens).ok().filter(|&len| len <= limits.capacity);
        let len = len
            .with_context(|| format!("the batch has {} entries, and n_batch is {}", self.n_tokens, limits.capacity))?;
        // Beside tokens, the rows are their states.
        let state_width = limits.state_width.filter(|_| !self.token.is_null());
        let width =
            state_width.unwrap_or(if stage == Stage::Encode { limits.encoded_width } else { limits.n_embd_inp });
        let n_positions = if self.token.is_null() { limits.n_positions } else { 1 };
        // SAFETY: the caller's promise.
        let (tokens, vectors, positions) = unsafe {
            (optional(self.token, len)?, optional(self.embd, len * width)?, optional(self.pos, len * n_positions)?)
        };
        // SAFETY: the caller's promise.
        let (counts, lists, outputs) =
            unsafe { (optional(self.n_seq_id, len)?, optional(self.seq_id, len)?, optional(self.logits, len)?) };

        let mut batch = Batch::new(limits);
        for at in 0..len {
            let count = counts.map_or(1, |counts| counts[at]);
            ensure!((1..=llama_models::MAX_SEQUENCES as i32).contains(&count), "entry {at} is in {count} sequences");
            // SAFETY: the caller's promise.
            let sequences =
                lists.map_or(Ok(&[0][..]), |lists| unsafe { array(lists[at], count, "a list of sequences") })?;
            batch.add(sequences[0])?;
            sequences[1..].iter().try_for_each(|&sequence| batch.add_sequence(at, sequence))?;
            match (tokens, vectors) {
                (Some(tokens), _) => batch.set_token(at, tokens[at])?,
                (None, Some(vectors)) => batch.set_embd(at, &vectors[at * width..][..width])?,
                (None, None) => {}
            }
            if let Some(states) = vectors.filter(|_| state_width.is_some()) {
                batch.set_state(at, &states[at * width..][..width])?;
            }
            if let Some(positions) = positions {
                let own: [i32; 4] = std::array::from_fn(|axis| positions.get(axis * len + at).copied().unwrap_or(0));
                batch.set_positions(at, &own[..n_positions])?;
            }
            batch.set_output(at, outputs.map_or(at + 1 == len, |outputs| outputs[at] != 0))?;
        }
        Ok(batch)
    }

    /// # Safety
    /// Each array must be null or as long as the batch says.
    unsafe fn process(&self, context: Option<&llama_context>, stage: Stage) -> Result<(), ProcessError> {
        let prepare = || {
            // SAFETY: the arrays are as this function requires.
            let mut batch = unsafe { self.convert(required(context, "the context")?.limits, stage) }?;
            let context = lock(context)?;
            if self.pos.is_null() {
                context.continue_sequences(stage, &mut batch)?;
            }
            Ok((context, batch))
        };
        let (mut context, batch) = prepare().map_err(ProcessError::before_start)?;
        context.process(stage, &batch)
    }
}

/// A batch that continues sequence 0 with the caller's tokens, and has the last as its output. It needs no freeing.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_get_one(tokens: *mut llama_token, n_tokens: i32) -> llama_batch {
    llama_batch { n_tokens, token: tokens, ..llama_batch::EMPTY }
}

/// Programs replace and free single arrays themselves, so these come from C's allocator.
fn zeros<T>(len: usize, failed: &mut bool) -> *mut T {
    // The other arrays of an impossible batch are vast too, and some allocators would fill them.
    if *failed {
        return ptr::null_mut();
    }
    // SAFETY: `calloc` takes any sizes.
    let data = unsafe { libc::calloc(len.max(1), size_of::<T>()) };
    *failed |= data.is_null();
    data.cast()
}

/// An empty batch with room for `n_tokens` entries, each in up to `n_seq_max` sequences. The entries are tokens if
/// `embd` is 0, and else embeddings of that length. If it cannot be made, all its arrays are NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_init(n_tokens: i32, embd: i32, n_seq_max: i32) -> llama_batch {
    guard(llama_batch::EMPTY, || {
        ensure!(n_tokens >= 0 && embd >= 0 && n_seq_max >= 0, "a size is negative");
        let (len, failed) = (n_tokens as usize, &mut false);
        let batch = llama_batch {
            n_tokens: 0,
            token: if embd == 0 { zeros(len, failed) } else { ptr::null_mut() },
            embd: if embd == 0 { ptr::null_mut() } else { zeros(len.saturating_mul(embd as usize), failed) },
            pos: zeros(len * if embd == 0 { 1 } else { 4 }, failed),
            n_seq_id: zeros(len, failed),
            seq_id: zeros(len + 1, failed),
            logits: zeros(len, failed),
        };
        for at in 0..len {
            if *failed {
                break;
            }
            // SAFETY: the array was allocated, with a null after the last list.
            unsafe { batch.seq_id.add(at).write(zeros(n_seq_max as usize, failed)) };
        }
        if *failed {
            // SAFETY: each array is null or was just allocated.
            unsafe { llama_batch_free(batch) };
            anyhow::bail!("there is no memory for {len} entries");
        }
        Ok(batch)
    })
}

/// Frees the arrays of a batch from `llama_batch_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_batch_free(batch: llama_batch) {
    let llama_batch { token, embd, pos, n_seq_id, seq_id, logits, .. } = batch;
    // SAFETY: each array is null or from C's allocator, and the lists end with null.
    unsafe {
        terminated(seq_id, |list| list.is_null()).iter().for_each(|list| libc::free(list.cast()));
        [token.cast(), embd.cast(), pos.cast(), n_seq_id.cast(), seq_id.cast(), logits.cast()]
            .into_iter()
            .for_each(|it| libc::free(it));
    }
}

/// `llama_process` with `LLAMA_PROCESS_TYPE_ENCODE`, for a plain batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_encode(ctx: Handle<llama_context>, batch: llama_batch) -> i32 {
    // SAFETY: the caller's promise.
    guard(-1, || status("llama_encode", unsafe { batch.process(ctx.get(), Stage::Encode) }))
}

/// `llama_process` with `LLAMA_PROCESS_TYPE_DECODE`, for a plain batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_decode(ctx: Handle<llama_context>, batch: llama_batch) -> i32 {
    // SAFETY: the caller's promise.
    guard(-1, || status("llama_decode", unsafe { batch.process(ctx.get(), Stage::Decode) }))
}
