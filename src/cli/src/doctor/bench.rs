//! Timing the seeded model on a device.

use std::ffi::{CStr, CString, c_void};
use std::io::Seek;
use std::os::fd::AsRawFd;
use std::time::Instant;
use std::{env, ptr, slice};

use anyhow::{Context, Result, ensure};

use super::api::{Api, Device, Owned, n_threads};
use super::model::{self, FileType};

/// A slow device is given fewer tokens than these.
pub const MAX_PROMPT_LEN: usize = 512;
const MAX_GENERATED: usize = 128;
const SECONDS_OF_GENERATION: f64 = 3.0;

pub struct Speed {
    weight_bytes: usize,
    prompt_len: usize,
    /// Tokens a second.
    prompt: f64,
    generation: f64,
}

impl Speed {
    pub fn describe(&self, bandwidth: f64) -> String {
        let Self { weight_bytes, prompt_len, prompt, generation } = *self;
        let share = 100.0 * generation * weight_bytes as f64 / bandwidth;
        format!(
            "{generation:.1} tokens/s, {share:.0}% of the bandwidth; {prompt:.1} tokens/s on a prompt of {prompt_len}"
        )
    }
}

/// A model on one device.
pub struct Session<'a> {
    api: &'a Api,
    /// It is freed before its model.
    context: Owned<c_void>,
    _model: Owned<c_void>,
    n_vocab: usize,
}

impl<'a> Session<'a> {
    pub fn new(device: &Device<'a>, path: &CStr) -> Result<Self> {
        let api = device.api;
        let mut devices = [if device.is_cpu() { ptr::null_mut() } else { device.raw }, ptr::null_mut()];
        // SAFETY: the list ends with null. The context is freed before its model.
        unsafe {
            let mut params = (api.llama_model_default_params)();
            params.devices = devices.as_mut_ptr();
            let model = (api.llama_model_load_from_file)(path.as_ptr(), params);
            let model = Owned::new(model, api.llama_model_free, "the model does not load")?;
            let n_vocab = (api.llama_vocab_n_tokens)((api.llama_model_get_vocab)(*model)) as usize;
            ensure!(n_vocab > 0, "the model has no vocabulary");
            let mut params = (api.llama_context_default_params)();
            params.n_ctx = MAX_PROMPT_LEN as u32;
            params.n_threads = n_threads();
            params.n_threads_batch = n_threads();
            let context = (api.llama_init_from_model)(*model, params);
            Ok(Self {
                api,
                context: Owned::new(context, api.llama_free, "there is no context")?,
                _model: model,
                n_vocab,
            })
        }
    }

    /// The seconds until the logits of some more tokens have arrived.
    fn decode(&self, count: usize) -> Result<f64> {
        let api = self.api;
        let mut tokens: Vec<_> = (0..count).map(|at| (at * 7919 % self.n_vocab) as i32).collect();
        let start = Instant::now();
        // SAFETY: the context is valid, and the tokens outlive the call. There is a logit for each of the vocabulary.
        unsafe {
            let status =
                (api.llama_decode)(*self.context, (api.llama_batch_get_one)(tokens.as_mut_ptr(), count as i32));
            ensure!(status == 0, "llama_decode returned {status}");
            let logits = (api.llama_get_logits_ith)(*self.context, -1);
            let seconds = start.elapsed().as_secs_f64();
            let are_numbers =
                !logits.is_null() && slice::from_raw_parts(logits, self.n_vocab).iter().all(|it| it.is_finite());
            ensure!(are_numbers, "the logits are not numbers");
            Ok(seconds)
        }
    }

    /// The same from an empty KV cache.
    pub fn begin_with(&self, count: usize) -> Result<f64> {
        // SAFETY: the context is valid.
        unsafe { (self.api.llama_memory_clear)((self.api.llama_get_memory)(*self.context), false) };
        self.decode(count)
    }

    /// Kernels are compiled and graphs recorded on first use, so that is not timed.
    fn speed(&self, weight_bytes: usize) -> Result<Speed> {
        self.begin_with(1)?;
        let first = self.decode(1)?.min(self.decode(1)?);
        let count = ((SECONDS_OF_GENERATION / first) as usize).clamp(1, MAX_GENERATED);
        let generation = count as f64 / (0..count).map(|_| self.decode(1)).sum::<Result<f64>>()?;

        // Prefill goes at ten times that rate or more.
        let prompt_len = ((10.0 * generation) as usize).next_power_of_two().clamp(16, MAX_PROMPT_LEN);
        self.begin_with(prompt_len)?;
        let prompt = prompt_len as f64 / self.begin_with(prompt_len)?.min(self.begin_with(prompt_len)?);
        Ok(Speed { weight_bytes, prompt_len, prompt, generation })
    }
}

pub fn measure(device: &Device, file_type: &FileType) -> Result<Speed> {
    // The file has no name, so nothing is left of it if the command is interrupted.
    let written = || -> Result<_> {
        let mut file = tempfile::tempfile()?;
        let weight_bytes = model::write(file_type, &file)?;
        // On macOS, whoever opens it again shares this position.
        file.rewind()?;
        Ok((file, weight_bytes))
    };
    let (file, weight_bytes) = written().with_context(|| format!("cannot write to {}", env::temp_dir().display()))?;
    Session::new(device, &CString::new(format!("/dev/fd/{}", file.as_raw_fd()))?)?.speed(weight_bytes)
}
