//! The built-in samplers.

use std::ffi::c_char;
use std::ptr;

use anyhow::{Context, Result};
use llama_abi::{LLAMA_DEFAULT_SEED, LLAMA_DRY_MAX_SEQ_BREAKERS, llama_logit_bias, llama_sampler, llama_token};
use llama_sampling::*;

use super::builtin::{idle, wrap};
use crate::boundary::{array, c_str, guard};
use crate::vocab::{llama_vocab, open};

fn random(seed: u32) -> Random {
    Random::new((seed != LLAMA_DEFAULT_SEED).then_some(seed))
}

fn count(value: i32) -> usize {
    value.max(0) as usize
}

/// Selects the likeliest token.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_greedy() -> *mut llama_sampler {
    wrap("greedy", Greedy)
}

/// Selects at random, in proportion to the probabilities. It selects nothing if every logit is NaN.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_dist(seed: u32) -> *mut llama_sampler {
    wrap("dist", Dist::new(random(seed)))
}

/// Keeps the `k` likeliest, in order. 0 or less keeps all.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_top_k(k: i32) -> *mut llama_sampler {
    wrap("top-k", TopK { k: count(k) })
}

/// Keeps the fewest that have a probability of `p` together, and at least `min_keep`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_top_p(p: f32, min_keep: usize) -> *mut llama_sampler {
    wrap("top-p", TopP { p, min_keep })
}

/// Keeps those at least `p` times as likely as the likeliest, and at least `min_keep`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_min_p(p: f32, min_keep: usize) -> *mut llama_sampler {
    wrap("min-p", MinP { p, min_keep })
}

/// Locally typical sampling: keeps those whose surprise is nearest the entropy, up to a summed probability of `p`, and at least `min_keep`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_typical(p: f32, min_keep: usize) -> *mut llama_sampler {
    wrap("typical", Typical { p, min_keep })
}

/// Divides the logits by `t`. At 0 or below, only the likeliest token stays possible.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_temp(t: f32) -> *mut llama_sampler {
    wrap("temp", Temperature::fixed(t))
}

/// Dynamic temperature: from `t - delta` to `t + delta`, which rises with the relative entropy to the power of `exponent`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_temp_ext(t: f32, delta: f32, exponent: f32) -> *mut llama_sampler {
    wrap("temp-ext", Temperature { temp: t, delta, exponent })
}

/// XTC (exclude top choices): with probability `p`, drops all but the last of the tokens whose probability reaches `t`, if `min_keep` remain.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_xtc(p: f32, t: f32, min_keep: usize, seed: u32) -> *mut llama_sampler {
    wrap("xtc", Xtc { probability: p, threshold: t, min_keep, random: random(seed) })
}

/// Rules out the logits more than `n` standard deviations below the highest.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_top_n_sigma(n: f32) -> *mut llama_sampler {
    wrap("top-n-sigma", TopNSigma { n })
}

/// Mirostat 1: selects so that the surprise stays near `tau` bits, learning at rate `eta`. Zipf's law is fitted to `m` tokens.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_mirostat(
    n_vocab: i32,
    seed: u32,
    tau: f32,
    eta: f32,
    m: i32,
) -> *mut llama_sampler {
    let n_fitted = if m > 0 { count(m) } else { usize::MAX };
    wrap("mirostat", Mirostat::v1(tau, eta, n_vocab, n_fitted, random(seed)))
}

/// Mirostat 2: selects so that the surprise stays near `tau` bits, learning at rate `eta`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_mirostat_v2(seed: u32, tau: f32, eta: f32) -> *mut llama_sampler {
    wrap("mirostat-v2", Mirostat::v2(tau, eta, random(seed)))
}

/// Selects tokens whose probability is near `target`, on average over about `1 / (1 - decay)` tokens.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_adaptive_p(target: f32, decay: f32, seed: u32) -> *mut llama_sampler {
    wrap("adaptive-p", AdaptiveP::new(target, decay, random(seed)))
}

/// Repetition penalties for the last `penalty_last_n` tokens.
///
/// A positive logit is divided by `penalty_repeat`, and a negative one multiplied. Then it loses `penalty_freq` for
/// each occurrence, and `penalty_present` once.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_penalties(
    n_vocab: i32,
    penalty_last_n: i32,
    penalty_repeat: f32,
    penalty_freq: f32,
    penalty_present: f32,
) -> *mut llama_sampler {
    wrap(
        "penalties",
        Penalties::new(count(n_vocab), count(penalty_last_n), penalty_repeat, penalty_freq, penalty_present),
    )
}

const _: () = assert!(LLAMA_DRY_MAX_SEQ_BREAKERS as usize == SequenceBreakers::MAX_TEXTS);

/// DRY: discourages the token that would lengthen a repetition within the last `dry_penalty_last_n` tokens.
///
/// After `n` repeated tokens it loses `dry_multiplier * dry_base ^ (n - dry_allowed_length)`. A repetition does not
/// reach across any of the texts in `seq_breakers`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_init_dry(
    vocab: Option<&llama_vocab>,
    dry_multiplier: f32,
    dry_base: f32,
    dry_allowed_length: i32,
    dry_penalty_last_n: i32,
    seq_breakers: *mut *const c_char,
    num_breakers: usize,
) -> *mut llama_sampler {
    let dry = Dry::new(dry_multiplier, dry_base, dry_allowed_length, count(dry_penalty_last_n));
    if dry.is_noop() || seq_breakers.is_null() || num_breakers == 0 {
        return wrap("dry", dry);
    }
    // SAFETY: `seq_breakers` has `num_breakers` pointers, each null or a C string.
    guard(ptr::null_mut(), || unsafe {
        let pointers = array(seq_breakers, num_breakers, "the list of breakers")?;
        let texts = pointers.iter().filter_map(|&text| Some(c_str(text, "a breaker").ok()?.to_bytes()));
        Ok(wrap("dry", dry.with_breakers(SequenceBreakers::from_texts(open(vocab)?, texts)?)))
    })
}

/// Adds a constant to some tokens' logits. Minus infinity forbids a token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_init_logit_bias(
    n_vocab: i32,
    n_logit_bias: i32,
    logit_bias: *const llama_logit_bias,
) -> *mut llama_sampler {
    guard(ptr::null_mut(), || {
        // SAFETY: `logit_bias` has `n_logit_bias` elements.
        let entries = unsafe { array(logit_bias, count(n_logit_bias), "the list of biases") }?;
        Ok(wrap("logit-bias", LogitBias::new(count(n_vocab), entries.iter().map(|entry| (entry.token, entry.bias)))))
    })
}

/// For filling in code, after top-k and top-p: pools tokens that start alike, and ends the text when none is likely.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_infill(vocab: Option<&llama_vocab>) -> *mut llama_sampler {
    guard(ptr::null_mut(), || Ok(wrap("infill", Infill { vocab: open(vocab)?.clone() })))
}

/// # Safety
/// `source` and `root` must be null or C strings.
unsafe fn grammar(
    vocab: Option<&llama_vocab>,
    source: *const c_char,
    root: *const c_char,
    triggers: Option<Triggers>,
) -> Result<*mut llama_sampler> {
    // SAFETY: the texts are null or C strings.
    let text =
        |pointer, name| unsafe { c_str(pointer, name) }?.to_str().with_context(|| format!("{name} is not UTF-8"));
    match if source.is_null() { "" } else { text(source, "the grammar")? } {
        "" => Ok(idle("grammar")),
        source => Ok(wrap("grammar", Grammar::new(open(vocab)?.clone(), source, text(root, "the root")?, triggers)?)),
    }
}

/// Allows only text that matches the rule `grammar_root` of a GBNF grammar. An empty grammar allows anything.
///
/// It returns NULL for a faulty grammar. After accepting a token that it forbids, it allows only the end of the text
/// until it is reset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_init_grammar(
    vocab: Option<&llama_vocab>,
    grammar_str: *const c_char,
    grammar_root: *const c_char,
) -> *mut llama_sampler {
    // SAFETY: the texts are null or C strings.
    guard(ptr::null_mut(), || unsafe { grammar(vocab, grammar_str, grammar_root, None) })
}

/// A grammar that allows anything until one of `trigger_tokens` comes, or the text matches one of `trigger_patterns`.
///
/// The grammar then applies from that token, or from the first group of that ECMAScript pattern that is not empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_init_grammar_lazy_patterns(
    vocab: Option<&llama_vocab>,
    grammar_str: *const c_char,
    grammar_root: *const c_char,
    trigger_patterns: *mut *const c_char,
    num_trigger_patterns: usize,
    trigger_tokens: *const llama_token,
    num_trigger_tokens: usize,
) -> *mut llama_sampler {
    // SAFETY: the texts are null or C strings, and each list is as long as its count says.
    guard(ptr::null_mut(), || unsafe {
        let pointers = array(trigger_patterns, num_trigger_patterns, "the list of patterns")?;
        let patterns: Vec<_> =
            pointers.iter().map(|&it| Ok(c_str(it, "a pattern")?.to_bytes())).collect::<Result<_>>()?;
        let triggers = Triggers::new(&patterns, array(trigger_tokens, num_trigger_tokens, "the list of tokens")?)?;
        grammar(vocab, grammar_str, grammar_root, Some(triggers))
    })
}
