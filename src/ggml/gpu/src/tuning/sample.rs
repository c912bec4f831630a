//! A problem posed again, on seeded operands in memory of its own.

use ggml_abi::{Layout, ggml_type};
use ggml_ops::{FlashAttnExt, GatedDeltaNet, Rope};

use crate::View;
use crate::driver::Limits;
use crate::problem::{CacheWrite, MAX_TUNED_TOKENS, Matrix, MulMats, Problem, RmsNorm};

/// Larger weights are read where the model has them, since the device may have no room for more.
const MAX_SEEDED_WEIGHT_BYTES: usize = 64 << 20;
/// The host compares every element of a result.
const MAX_RESULT_ELEMENTS: usize = 1 << 24;
/// Seeded values repeat after this many: whole blocks of any type, and a prime number of them.
const PERIOD: usize = 256 * 127;

/// What an operand holds.
#[derive(Clone, Copy)]
pub enum Contents {
    /// Seeded numbers from `low` to `high`.
    Values { low: f32, high: f32 },
    /// Numbers below a limit, which do not repeat until all have come.
    Indices { limit: usize },
    /// A causal mask, with some cells that no token sees and some that have a bias.
    Mask,
}

const UNIT_VALUES: Contents = Contents::Values { low: -1.0, high: 1.0 };

pub struct Operand {
    pub view: View,
    pub contents: Contents,
}

pub struct Sample {
    pub problem: Problem,
    pub operands: Vec<Operand>,
    /// They are contiguous, and the problem writes all of each.
    pub results: Vec<View>,
    /// The memory that it takes from its address on.
    pub n_bytes: usize,
}

impl Operand {
    /// The start of its bytes, which the rest repeats. Each seed gives other values.
    pub fn first_bytes(&self, seed: u64) -> Vec<u8> {
        let mut state = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut random = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 40) as f32 / (1 << 24) as f32
        };
        let Layout { ty, ne, .. } = self.view.layout;
        let n_elements = self.view.n_elements();
        let values: Vec<f32> = match self.contents {
            Contents::Values { low, high } => {
                (0..n_elements.min(PERIOD)).map(|_| low + (high - low) * random()).collect()
            }
            Contents::Mask => {
                let bias = |at: usize| match at % ne[0] {
                    cell if cell + ne[1] > ne[0] + at / ne[0] % ne[1] => f32::NEG_INFINITY,
                    60..140 => f32::NEG_INFINITY,
                    140..170 => 4.0 * random() - 2.0,
                    _ => 0.0,
                };
                (0..n_elements).map(bias).collect()
            }
            Contents::Indices { limit } => {
                // It is a prime, so it reaches every index below a limit that is no multiple of it.
                const STEP: usize = 1_000_003;
                let indices = (1..=n_elements).map(|at| (at * STEP % limit) as u64);
                return indices.flat_map(|index| index.to_le_bytes().into_iter().take(ty.block_bytes())).collect();
            }
        };
        let mut bytes = vec![0; ty.row_bytes(values.len())];
        ggml_quant::encode(ty, &values, &mut bytes, None);
        bytes
    }
}

struct Builder {
    address: u64,
    n_bytes: usize,
    operands: Vec<Operand>,
    results: Vec<View>,
}

impl Sample {
    /// The samples that a variant must get right. The first is also timed. `address` is a multiple of 256.
    pub fn all_for(problem: &Problem, limits: &Limits, address: u64) -> Vec<Self> {
        let sample = |pose: &dyn Fn(&mut Builder) -> Problem| {
            let mut builder = Builder { address, n_bytes: 0, operands: Vec::new(), results: Vec::new() };
            let problem = pose(&mut builder);
            Self { problem, operands: builder.operands, results: builder.results, n_bytes: builder.n_bytes }
        };
        match problem {
            Problem::MulMat(mul_mats) => vec![sample(&|builder| builder.mul_mats(mul_mats))],
            Problem::GatedDeltaNet { op, .. } => vec![sample(&|builder| builder.gated_delta_net(*op))],
            Problem::FlashAttn { op, .. } => {
                // The KV cache is short when a graph first runs, so its length is set by the size of the device.
                let n_kv = (32 * limits.cores).next_multiple_of(256);
                let (timed, listed) = if problem.is_decode() {
                    (Batch { n_tokens: 1, n_seqs: 1, n_kv }, Batch { n_tokens: 5, n_seqs: 2, n_kv: 297 })
                } else {
                    let n_tokens = problem.n_tokens().min(MAX_TUNED_TOKENS);
                    let n_kv = (n_kv / 2).max(n_tokens).next_multiple_of(256);
                    (Batch { n_tokens, n_seqs: 1, n_kv }, Batch { n_tokens: 17, n_seqs: 2, n_kv: 201 })
                };
                vec![
                    sample(&|builder| builder.flash_attn(*op, timed, false)),
                    sample(&|builder| builder.flash_attn(*op, listed, true)),
                ]
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Batch {
    n_tokens: usize,
    n_seqs: usize,
    n_kv: usize,
}

impl Builder {
    fn allocate(&mut self, ty: ggml_type, ne: [usize; 4]) -> View {
        let view = View::contiguous(ty, self.address + self.n_bytes as u64, ne);
        self.n_bytes += view.n_bytes().next_multiple_of(256);
        view
    }

    fn operand(&mut self, ty: ggml_type, ne: [usize; 4], contents: Contents) -> View {
        let view = self.allocate(ty, ne);
        self.operands.push(Operand { view, contents });
        view
    }

    fn result(&mut self, ty: ggml_type, ne: [usize; 4]) -> View {
        let view = self.allocate(ty, ne);
        self.results.push(view);
        view
    }

    fn like(&mut self, view: View, contents: Contents) -> View {
        self.operand(view.ty, view.ne, contents)
    }

    fn mul_mats(&mut self, problem: &MulMats) -> Problem {
        let token_axis = if problem.ids.is_some() { 2 } else { 1 };
        let results = problem.matrices.iter().map(|matrix| matrix.output.view);
        let elements_per_token: usize = results.map(|view| view.n_elements() / view.ne[token_axis]).sum();
        let most_tokens = (MAX_RESULT_ELEMENTS / elements_per_token).clamp(64, MAX_TUNED_TOKENS);
        let n_tokens = problem.activations.ne[token_axis].min(most_tokens);
        let shortened = |view: View| {
            let mut ne = view.ne;
            ne[token_axis] = ne[token_axis].min(n_tokens);
            ne
        };
        let near_one = Contents::Values { low: 0.5, high: 1.5 };
        let norm = problem.norm.map(|norm| RmsNorm { weight: norm.weight.map(|it| self.like(it, near_one)), ..norm });
        let choices = Contents::Indices { limit: problem.matrices[0].weights.ne[2] };
        let ids = problem.ids.map(|ids| self.operand(ids.ty, [ids.ne[0], n_tokens, 1, 1], choices));
        let activations = self.operand(ggml_type::F32, shortened(problem.activations), UNIT_VALUES);
        let rope = problem.rope().map(|op| Rope {
            positions: self.like(op.positions, Contents::Indices { limit: 1000 }),
            freq_factors: op.freq_factors.map(|factors| self.like(factors, near_one)),
            ..op
        });

        let mut matrices = Vec::new();
        for matrix in &problem.matrices {
            // This gives results of about 1, which neither hide nor drown the epilogue's other operands.
            let high = 3.0 / (matrix.weights.ne[0] as f32).sqrt();
            let mut seeded = |weights: View| {
                let stays = matrix.is_resident && weights.n_bytes() > MAX_SEEDED_WEIGHT_BYTES;
                if stays { weights } else { self.like(weights, Contents::Values { low: -high, high }) }
            };
            let weights = seeded(matrix.weights);
            let gate = matrix.gate.map(seeded);
            let ty = matrix.cache.map_or(matrix.output.view.ty, |cache| cache.table.ty);
            let result = self.result(ty, shortened(matrix.output.view));
            let output =
                matrix.output.moved(View::contiguous(matrix.output.view.ty, result.address, result.ne), |it| {
                    let contents = if it.ty == ggml_type::I32 { Contents::Indices { limit: 2 } } else { UNIT_VALUES };
                    self.operand(it.ty, shortened(it), contents)
                });
            let heads = matrix.rope.map(|op| output.view.reshaped([op.a.ne[0], op.a.ne[1], n_tokens, 1]));
            let rope = rope.zip(heads).map(|(op, a)| Rope { a, ..op });
            let cache = matrix.cache.map(|cache| CacheWrite {
                table: result,
                rows: self.operand(cache.rows.ty, [n_tokens, 1, 1, 1], Contents::Indices { limit: n_tokens }),
            });
            matrices.push(Matrix { weights, gate, is_resident: true, output, rope, cache });
        }
        Problem::MulMat(MulMats { activations, norm, ids, src_prec: problem.src_prec, matrices })
    }

    /// Its operands have the strides that they have in a model.
    fn flash_attn(&mut self, op: FlashAttnExt<View>, batch: Batch, lists_cells: bool) -> Problem {
        let Batch { n_tokens, n_seqs, n_kv } = batch;
        let n_streams = if lists_cells { 1 } else { n_seqs };
        let mut heads = |view: View, n_rows, n_seqs| {
            self.operand(view.ty, [view.ne[0], view.ne[2], n_rows, n_seqs], UNIT_VALUES).permuted([0, 2, 1, 3])
        };
        let op = FlashAttnExt {
            q: heads(op.q, n_tokens, n_seqs),
            k: heads(op.k, n_kv, n_streams),
            v: heads(op.v, n_kv, n_streams),
            mask: op.mask.map(|mask| self.operand(mask.ty, [n_kv, n_tokens, 1, n_seqs], Contents::Mask)),
            sinks: op.sinks.map(|sinks| self.like(sinks, Contents::Values { low: 2.0, high: 8.0 })),
            // A few are out of range.
            kv_rows: lists_cells
                .then(|| self.operand(ggml_type::I32, [n_kv, n_seqs, 1, 1], Contents::Indices { limit: n_kv + 3 })),
            // Scores then spread by about 2, so that the softmax and the soft cap both matter.
            scale: 6.0 / (op.q.ne[0] as f32).sqrt(),
            logit_softcap: if op.logit_softcap == 0.0 { 0.0 } else { 4.0 },
            ..op
        };
        Problem::FlashAttn { op, result: self.result(ggml_type::F32, [op.v.ne[0], op.q.ne[2], n_tokens, n_seqs]) }
    }

    fn gated_delta_net(&mut self, op: GatedDeltaNet<View>) -> Problem {
        let [head_dim, n_head, n_tokens, n_seqs] = op.v.ne;
        let n_tokens = n_tokens.min(MAX_TUNED_TOKENS);
        let n_seqs = n_seqs.min(2);
        // Keys are no longer than 1, or the state would grow without bound.
        let high = 1.5 / (head_dim as f32).sqrt();
        let mut tokens = |view: View, low, high| {
            self.operand(view.ty, [view.ne[0], view.ne[1], n_tokens, n_seqs], Contents::Values { low, high })
        };
        let op = GatedDeltaNet {
            q: tokens(op.q, -1.0, 1.0),
            k: tokens(op.k, -high, high),
            v: tokens(op.v, -1.0, 1.0),
            gate: tokens(op.gate, -0.1, 0.0),
            beta: tokens(op.beta, 0.2, 1.0),
            state: self.operand(
                op.state.ty,
                [head_dim, head_dim, n_head, n_seqs],
                Contents::Values { low: -0.3, high: 0.3 },
            ),
            n_snapshots: op.n_snapshots,
        };
        let n_rows = (n_tokens + op.n_snapshots * head_dim) * n_seqs;
        Problem::GatedDeltaNet { op, result: self.result(ggml_type::F32, [head_dim * n_head, n_rows, 1, 1]) }
    }
}

/// The largest error of any 64 neighbours, as a share of their size or of the typical size, whichever is greater. It is
/// infinite if the expected values show nothing, and NaN if a value is NaN that should not be.
pub fn largest_error(expected: &[f32], found: &[f32]) -> f64 {
    let mean_square = |values: &[f32]| {
        let finite = values.iter().filter(|value| value.is_finite());
        finite.map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64
    };
    let typical = mean_square(expected);
    if typical == 0.0 {
        return f64::INFINITY;
    }
    let errors = expected.chunks(64).zip(found.chunks(64)).map(|(expected, found)| {
        let differing = expected.iter().zip(found).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
        let squares: f64 = differing.map(|(a, b)| f64::from(a - b).powi(2)).sum();
        (squares / expected.len() as f64 / mean_square(expected).max(typical)).sqrt().abs()
    });
    errors.max_by(f64::total_cmp).unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_value_among_many_shows() {
        let expected = vec![1.0; 1 << 16];
        let with = |value| {
            let mut found = expected.clone();
            found[777] = value;
            largest_error(&expected, &found)
        };
        assert_eq!(with(1.0), 0.0);
        assert_eq!(with(0.0), 0.125);
        assert!(with(f32::NAN).is_nan());
    }

    #[test]
    fn results_that_show_nothing_do_not_agree() {
        for value in [0.0, f32::NAN] {
            assert_eq!(largest_error(&[value; 4], &[value; 4]), f64::INFINITY);
        }
    }
}
