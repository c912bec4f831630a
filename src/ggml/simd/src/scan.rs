//! The recurrences of Mamba and of the gated delta net, over a head's state.
//!
//! Rows do not depend on each other, so a few of them stay in the L1 cache while all tokens pass. Their dot products
//! are summed across lanes together, in a fixed order.

use crate::mul_mat::Strided;
use crate::prefetch::{LINE, request};
use crate::rows::exp;
use crate::vectors::{Vectors, word_at};

/// The number of a state's rows must be a multiple of this, and so must their length.
pub const SCAN_ROWS: usize = 16;
/// Rows that share each load of a token's operands.
const GROUP: usize = 4;
/// How far ahead the first token prefetches the state, which it finds in memory.
const PREFETCH_DISTANCE: usize = 4096;

/// The factor that a state is multiplied by for each token.
#[derive(Clone, Copy)]
pub enum Decay<'a> {
    /// One for each token: Mamba 2.
    Shared(&'a [f32]),
    /// `exp(dt * a)`, with this `a` for each value of the state: Mamba 1.
    PerValue(&'a [f32]),
}

/// Each operand has a row of `f32` for each token.
pub struct SsmTokens<'a> {
    /// The length of the state's rows.
    pub d_state: usize,
    /// For each row of the state, its step size after the softplus.
    pub dt: Strided<'a>,
    /// For each row of the state.
    pub x: Strided<'a>,
    pub b: Strided<'a>,
    pub c: Strided<'a>,
    pub decay: Decay<'a>,
}

/// Each operand has a row of `f32` for each token.
pub struct DeltaNetTokens<'a> {
    /// The length of the state's rows.
    pub d_state: usize,
    pub q: Strided<'a>,
    pub k: Strided<'a>,
    /// For each row of the state.
    pub v: Strided<'a>,
    /// One value.
    pub beta: Strided<'a>,
    /// A factor for each column of the state.
    pub decay: Strided<'a>,
    /// What the outputs are multiplied by.
    pub scale: f32,
}

#[inline(always)]
fn row_of(operand: Strided<'_>, token: usize, len: usize) -> &[u8] {
    &operand.bytes[token * operand.stride..][..len]
}

/// A token's values for one vector of the state's rows.
#[inline(always)]
fn vector_of<S: Vectors>(operand: Strided<'_>, token: usize, first_row: usize) -> &[u8] {
    &operand.bytes[token * operand.stride + 4 * first_row..][..S::BYTES]
}

/// The value of one of a group's rows, in every lane.
#[inline(always)]
fn splat_each<S: Vectors>(s: S, values: &[u8], first_row: usize) -> [S::Float; GROUP] {
    let mut all = [s.splat_float(0.0); GROUP];
    for row in 0..GROUP {
        all[row] = s.as_float(s.splat(word_at(values, 4 * (first_row + row))));
    }
    all
}

/// For each of `LANES` rows of `row_bytes`, the sum of its terms. `group(first_row, rows)` gives those of [`GROUP`]
/// rows, summed in each lane.
#[inline(always)]
fn sum_rows<S: Vectors>(
    s: S,
    state: &mut [u8],
    row_bytes: usize,
    prefetches: bool,
    mut group: impl FnMut(usize, [&mut [u8]; GROUP]) -> [S::Float; GROUP],
) -> S::Float {
    let mut sums = [s.splat_float(0.0); SCAN_ROWS / GROUP];
    for index in 0..S::LANES / GROUP {
        let rows = &mut state[index * GROUP * row_bytes..][..GROUP * row_bytes];
        if prefetches {
            for offset in (0..rows.len()).step_by(LINE) {
                request(rows.as_ptr().wrapping_add(PREFETCH_DISTANCE + offset));
            }
        }
        let (first, rows) = rows.split_at_mut(row_bytes);
        let (second, rows) = rows.split_at_mut(row_bytes);
        let (third, rows) = rows.split_at_mut(row_bytes);
        let [a, b, c, d] = group(index * GROUP, [first, second, third, &mut rows[..row_bytes]]);
        sums[index] = s.add_neighbours(s.add_neighbours(a, b), s.add_neighbours(c, d));
    }
    for count in [2, 1] {
        if S::LANES / GROUP > count {
            for index in 0..count {
                sums[index] = s.add_neighbours(sums[2 * index], sums[2 * index + 1]);
            }
        }
    }
    sums[0]
}

/// Calls `advance(first_row, rows, token)` for each token and each vector of the state's rows, and stores its outputs.
#[inline(always)]
fn for_each_token<S: Vectors>(
    s: S,
    state: &mut [f32],
    d_state: usize,
    outputs: &mut [f32],
    mut advance: impl FnMut(usize, &mut [u8], usize) -> S::Float,
) {
    assert!(d_state.is_multiple_of(SCAN_ROWS) && state.len().is_multiple_of(SCAN_ROWS * d_state));
    let n_rows = state.len() / d_state;
    for (vector, rows) in state.chunks_exact_mut(S::LANES * d_state).enumerate() {
        for (token, outputs) in outputs.chunks_exact_mut(n_rows).enumerate() {
            let results = advance(vector * S::LANES, bytemuck::cast_slice_mut(rows), token);
            s.store_float(results, bytemuck::cast_slice_mut(&mut outputs[vector * S::LANES..]));
        }
    }
}

pub fn ssm_scan<S: Vectors>(state: &mut [f32], tokens: &SsmTokens, outputs: &mut [f32]) {
    match tokens.decay {
        Decay::Shared(decays) => scan::<S, false>(state, tokens, decays, &[], outputs),
        Decay::PerValue(a) => scan::<S, true>(state, tokens, &[], bytemuck::cast_slice(a), outputs),
    }
}

#[inline(always)]
fn exp_or_infinity<S: Vectors>(s: S, x: S::Float) -> S::Float {
    s.select_less(s.splat_float(88.0), x, s.splat_float(f32::INFINITY), exp(s, x))
}

fn scan<S: Vectors, const PER_VALUE: bool>(
    state: &mut [f32],
    tokens: &SsmTokens,
    shared_decays: &[f32],
    each_a: &[u8],
    outputs: &mut [f32],
) {
    S::enter(
        #[inline(always)]
        move |s| {
            let row_bytes = 4 * tokens.d_state;
            for_each_token(
                s,
                state,
                tokens.d_state,
                outputs,
                #[inline(always)]
                |first, rows, token| {
                    let dt = vector_of::<S>(tokens.dt, token, first);
                    let x = vector_of::<S>(tokens.x, token, first);
                    let b = row_of(tokens.b, token, row_bytes);
                    let c = row_of(tokens.c, token, row_bytes);
                    let mut x_dt = [0; 4 * SCAN_ROWS];
                    s.store_float(s.mul_float(s.load_float(x), s.load_float(dt)), &mut x_dt);
                    let shared_decay = s.splat_float(if PER_VALUE { 0.0 } else { shared_decays[token] });
                    sum_rows(
                        s,
                        rows,
                        row_bytes,
                        token == 0,
                        #[inline(always)]
                        |first_row, rows| {
                            let x_dt = splat_each(s, &x_dt, first_row);
                            let dt = splat_each(s, dt, first_row);
                            let mut sums = [s.splat_float(0.0); GROUP];
                            for at in (0..row_bytes / S::BYTES).map(|column| column * S::BYTES) {
                                let b = s.load_float(&b[at..]);
                                let c = s.load_float(&c[at..]);
                                unroll!(row < GROUP => {
                                    let decay = if PER_VALUE {
                                        let a = s.load_float(&each_a[(first + first_row + row) * row_bytes + at..]);
                                        exp_or_infinity(s, s.mul_float(dt[row], a))
                                    } else {
                                        shared_decay
                                    };
                                    let value = s.mul_add(s.load_float(&rows[row][at..]), decay, s.mul_float(b, x_dt[row]));
                                    s.store_float(value, &mut rows[row][at..]);
                                    sums[row] = s.mul_add(value, c, sums[row]);
                                });
                            }
                            sums
                        },
                    )
                },
            )
        },
    )
}

pub fn gated_delta_net<S: Vectors>(state: &mut [f32], tokens: &DeltaNetTokens, outputs: &mut [f32]) {
    S::enter(
        #[inline(always)]
        move |s| {
            let row_bytes = 4 * tokens.d_state;
            let columns = (0..row_bytes / S::BYTES).map(|column| column * S::BYTES);
            for_each_token(
                s,
                state,
                tokens.d_state,
                outputs,
                #[inline(always)]
                |first, rows, token| {
                    let q = row_of(tokens.q, token, row_bytes);
                    let k = row_of(tokens.k, token, row_bytes);
                    let decay = row_of(tokens.decay, token, row_bytes);
                    let v = s.load_float(vector_of::<S>(tokens.v, token, first));
                    let beta = s.as_float(s.splat(word_at(row_of(tokens.beta, token, 4), 0)));
                    // What the decayed state gives for the key.
                    let recalled = sum_rows(
                        s,
                        rows,
                        row_bytes,
                        token == 0,
                        #[inline(always)]
                        |_, rows| {
                            let mut sums = [s.splat_float(0.0); GROUP];
                            for at in columns.clone() {
                                let key = s.mul_float(s.load_float(&k[at..]), s.load_float(&decay[at..]));
                                for row in 0..GROUP {
                                    sums[row] = s.mul_add(s.load_float(&rows[row][at..]), key, sums[row]);
                                }
                            }
                            sums
                        },
                    );
                    let mut deltas = [0; 4 * SCAN_ROWS];
                    s.store_float(s.mul_float(s.mul_add(recalled, s.splat_float(-1.0), v), beta), &mut deltas);
                    let results = sum_rows(
                        s,
                        rows,
                        row_bytes,
                        false,
                        #[inline(always)]
                        |first_row, rows| {
                            let deltas = splat_each(s, &deltas, first_row);
                            let mut sums = [s.splat_float(0.0); GROUP];
                            for at in columns.clone() {
                                let q = s.load_float(&q[at..]);
                                let k = s.load_float(&k[at..]);
                                let decay = s.load_float(&decay[at..]);
                                for row in 0..GROUP {
                                    let value =
                                        s.mul_add(s.load_float(&rows[row][at..]), decay, s.mul_float(k, deltas[row]));
                                    s.store_float(value, &mut rows[row][at..]);
                                    sums[row] = s.mul_add(value, q, sums[row]);
                                }
                            }
                            sums
                        },
                    );
                    s.mul_float(results, s.splat_float(tokens.scale))
                },
            )
        },
    )
}
