//! The scan kernels of every instruction set of this CPU, against their definitions.

use ggml_simd::{Decay, DeltaNetTokens, SsmTokens};

use super::{math, rows_of};
use crate::isa::Isa;
use crate::testing::Random;

const N_ROWS: usize = 32;
const D_STATE: usize = 48;
const N_TOKENS: usize = 3;

/// Checks a kernel's state and outputs against `step(row, token, the row's values)`, which gives an output.
fn check(kernel: impl Fn(&Isa, &mut [f32], &mut [f32]), step: impl Fn(usize, usize, &mut [f32]) -> f32) {
    let start = Random::new(1).floats(N_ROWS * D_STATE);
    let mut expected = start.clone();
    for token in 0..N_TOKENS {
        for row in 0..N_ROWS {
            let output = step(row, token, &mut expected[row * D_STATE..][..D_STATE]);
            expected.push(output);
        }
    }
    for isa in Isa::all() {
        let mut actual = [&start[..], &[f32::NAN; N_TOKENS * N_ROWS]].concat();
        let (state, outputs) = actual.split_at_mut(start.len());
        kernel(&isa, state, outputs);
        for (actual, expected) in actual.iter().zip(&expected) {
            assert!(
                (actual - expected).abs() < 1e-5 * expected.abs().max(10.0),
                "{}: {actual}, not {expected}",
                isa.name
            );
        }
    }
}

#[test]
fn ssm_scan_decays_and_adds_the_input() {
    let mut random = Random::new(2);
    let [x, b, c] = [N_ROWS, D_STATE, D_STATE].map(|len| random.floats(N_TOKENS * len));
    let each_a = random.floats(N_ROWS * D_STATE);
    let dt = random.floats(N_TOKENS * N_ROWS);
    let shared = random.floats(N_TOKENS);
    for decay in [Decay::PerValue(&each_a), Decay::Shared(&shared)] {
        let tokens = SsmTokens {
            d_state: D_STATE,
            dt: rows_of(&dt, N_ROWS),
            x: rows_of(&x, N_ROWS),
            b: rows_of(&b, D_STATE),
            c: rows_of(&c, D_STATE),
            decay,
        };
        check(
            |isa, state, outputs| (isa.kernels.ssm_scan)(state, &tokens, outputs),
            |row, token, state| {
                let dt = dt[token * N_ROWS + row];
                for (at, value) in state.iter_mut().enumerate() {
                    let input = b[token * D_STATE + at] * x[token * N_ROWS + row];
                    let decay = match decay {
                        Decay::Shared(decays) => decays[token],
                        Decay::PerValue(a) => (dt * a[row * D_STATE + at]).exp(),
                    };
                    *value = *value * decay + input * dt;
                }
                math::dot(state, &c[token * D_STATE..])
            },
        );
    }
}

#[test]
fn gated_delta_net_moves_towards_the_value() {
    let mut random = Random::new(3);
    let [q, k, decay, v, beta] = [D_STATE, D_STATE, D_STATE, N_ROWS, 1].map(|len| random.floats(N_TOKENS * len));
    let k: Vec<_> = k.into_iter().map(|k| k / 4.0).collect();
    let tokens = DeltaNetTokens {
        d_state: D_STATE,
        q: rows_of(&q, D_STATE),
        k: rows_of(&k, D_STATE),
        v: rows_of(&v, N_ROWS),
        beta: rows_of(&beta, 1),
        decay: rows_of(&decay, D_STATE),
        scale: 0.5,
    };
    check(
        |isa, state, outputs| (isa.kernels.gated_delta_net)(state, &tokens, outputs),
        |row, token, state| {
            let k = &k[token * D_STATE..];
            for (value, decay) in state.iter_mut().zip(&decay[token * D_STATE..]) {
                *value *= decay;
            }
            math::add_scaled(state, (v[token * N_ROWS + row] - math::dot(state, k)) * beta[token], k);
            0.5 * math::dot(state, &q[token * D_STATE..])
        },
    );
}
