//! A context's timings.

use llama_abi::llama_perf_context_data;

use super::{llama_context, locked, update};
use crate::boundary::{Handle, guard};

/// What a context has counted since it was made or reset.
#[unsafe(no_mangle)]
pub extern "C" fn llama_perf_context(ctx: Option<&llama_context>) -> llama_perf_context_data {
    if ctx.is_none() {
        return Default::default();
    }
    let Some(timings) = guard(None, || locked(ctx, |runtime| Ok(Some(runtime.timings())))) else {
        return Default::default();
    };
    let milliseconds = |time: i64| time as f64 / 1e3;
    let count = |count: usize| i32::try_from(count).unwrap_or(i32::MAX);
    llama_perf_context_data {
        t_start_ms: milliseconds(timings.start),
        t_load_ms: milliseconds(timings.load),
        t_p_eval_ms: milliseconds(timings.prefill),
        t_eval_ms: milliseconds(timings.decode),
        n_p_eval: count(timings.n_prefill_tokens.max(1)),
        n_eval: count(timings.n_decode_tokens.max(1)),
        n_reused: count(timings.n_reused),
        n_reallocs_same: timings.n_reallocations[0],
        n_reallocs_diff: timings.n_reallocations[1],
    }
}

/// Logs the timings.
#[unsafe(no_mangle)]
pub extern "C" fn llama_perf_context_print(ctx: Option<&llama_context>) {
    let data = llama_perf_context(ctx);
    let line = |what: &str, text: String| log::info!("llama_perf_context_print: {what:>16} = {text}");
    let rate = |time: f64, count: i32, unit: &str| {
        let each = time / f64::from(count);
        format!("{time:10.2} ms / {count:5} {unit:6} ({each:8.2} ms per token, {:8.2} tokens per second)", 1e3 / each)
    };
    let total = ggml_client::time_us() as f64 / 1e3 - data.t_start_ms;
    line("load time", format!("{:10.2} ms", data.t_load_ms));
    line("prompt eval time", rate(data.t_p_eval_ms, data.n_p_eval, "tokens"));
    line("eval time", rate(data.t_eval_ms, data.n_eval, "runs"));
    line("total time", format!("{total:10.2} ms / {:5} tokens", data.n_p_eval.saturating_add(data.n_eval)));
    line("graphs reused", format!("{:10}", data.n_reused));
    if let Some(timings) = ctx.and_then(|_| guard(None, || locked(ctx, |runtime| Ok(Some(runtime.timings())))))
        && timings.n_guesses > 0
    {
        line("lookahead", format!("{:10} of {} guesses accepted", timings.n_guesses_accepted, timings.n_guesses));
    }
}

/// Starts counting anew.
#[unsafe(no_mangle)]
pub extern "C" fn llama_perf_context_reset(ctx: Handle<llama_context>) {
    guard((), || update(ctx.get(), |runtime| runtime.reset_timings()));
}
