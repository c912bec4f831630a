//! The operators that a model spends its time in, on seeded operands, with what plain loops make of those.
//!
//! The CPU backend is not asked, since under llama.cpp's libggml it may not be loaded.

use ggml_abi::ggml_type::{self, *};
use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_sort_order};
use ggml_core::Context;
use ggml_core::build::Target;
use ggml_ops::{FlashAttnExt, RopeParams};

/// The errors that rounding explains, as shares of a result's size: in F32, with F16, and with activations in int8.
const F32_ERROR: f64 = 1e-3;
const F16_ERROR: f64 = 4e-3;
const INT8_ERROR: f64 = 2e-2;

/// It fills more than half of a large tile, and is no multiple of any tile's side.
const PREFILL_TOKENS: usize = 70;

pub struct Operand {
    pub tensor: Tensor,
    pub bytes: Vec<u8>,
}

pub struct Case {
    pub name: String,
    /// It is contiguous.
    pub result: Tensor,
    pub tolerance: f64,
    expected: Vec<f32>,
}

impl Case {
    /// The largest error of any row, as a share of the size of a typical row. It is NaN if any value is.
    pub fn error(&self, result: &[u8]) -> f64 {
        let mut found = vec![0.0; self.expected.len()];
        if self.result.ty() == I32 {
            found = result.as_chunks().0.iter().map(|&word| i32::from_ne_bytes(word) as f32).collect();
        } else {
            ggml_quant::decode(self.result.ty(), result, &mut found);
        }
        let row_len = self.result.ne()[0];
        let squares: f64 = self.expected.iter().map(|&value| f64::from(value).powi(2)).sum();
        let row_squares = squares / self.result.n_rows() as f64;
        let errors = self.expected.chunks(row_len).zip(found.chunks(row_len)).map(|(expected, found)| {
            let differences = expected.iter().zip(found).map(|(a, b)| f64::from(a - b).powi(2));
            (differences.sum::<f64>() / row_squares).sqrt().abs()
        });
        errors.max_by(f64::total_cmp).unwrap_or(0.0)
    }
}

pub struct Builder {
    context: Context,
    random_state: u64,
    pub operands: Vec<Operand>,
    pub cases: Vec<Case>,
}

pub fn all(builder: &mut Builder) {
    builder.heavy_operators(1);
    builder.heavy_operators(PREFILL_TOKENS);
    builder.get_rows();
    builder.rms_norm();
    builder.swiglu();
    builder.rope_into_cache();
    builder.soft_max();
    builder.argsort();
}

pub fn for_tensor_cores(builder: &mut Builder) {
    builder.heavy_operators(PREFILL_TOKENS);
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// For values of a few units.
fn soft_max(row: &[f32]) -> Vec<f32> {
    let sum: f32 = row.iter().map(|value| value.exp()).sum();
    row.iter().map(|value| value.exp() / sum).collect()
}

impl Builder {
    pub fn new(context: Context) -> Self {
        Self { context, random_state: 1, operands: Vec::new(), cases: Vec::new() }
    }

    /// A tensor of numbers from -1 to 1, and those numbers as its type holds them.
    fn seeded(&mut self, ty: ggml_type, ne: [usize; 4]) -> (Tensor, Vec<f32>) {
        let mut values = vec![0.0; ne.iter().product()];
        for value in &mut values {
            self.random_state = self.random_state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            *value = (self.random_state >> 40) as f32 / (1 << 23) as f32 - 1.0;
        }
        let mut bytes = vec![0; ty.row_bytes(values.len())];
        ggml_quant::encode(ty, &values, &mut bytes, None);
        ggml_quant::decode(ty, &bytes, &mut values);
        let tensor = self.context.tensor(ty, ne);
        self.operands.push(Operand { tensor, bytes });
        (tensor, values)
    }

    /// Indices below a limit, which do not repeat until all have come. The limit is no multiple of 7.
    fn indices(&mut self, limit: usize, ne: [usize; 4]) -> (Tensor, Vec<usize>) {
        let indices: Vec<_> = (1..=ne.iter().product()).map(|at: usize| 7 * at % limit).collect();
        let tensor = self.context.tensor(I32, ne);
        let bytes = indices.iter().flat_map(|&index| (index as i32).to_ne_bytes()).collect();
        self.operands.push(Operand { tensor, bytes });
        (tensor, indices)
    }

    fn expect(&mut self, name: impl Into<String>, result: Tensor, expected: Vec<f32>, tolerance: f64) {
        self.cases.push(Case { name: name.into(), result, tolerance, expected });
    }

    /// Those that have one kernel for decode, and another for prefill.
    fn heavy_operators(&mut self, n_tokens: usize) {
        for ty in [F16, Q8_0, Q4_K, Q6_K] {
            self.mul_mat(ty, n_tokens);
        }
        self.mul_mat_id(n_tokens);
        self.flash_attention(n_tokens.min(12));
    }

    fn mul_mat(&mut self, ty: ggml_type, n_tokens: usize) {
        const LEN: usize = 512;
        let (weights, weight_values) = self.seeded(ty, [LEN, 136, 1, 1]);
        let (activations, activation_values) = self.seeded(F32, [LEN, n_tokens, 1, 1]);
        let columns = activation_values.chunks(LEN);
        let expected = columns.flat_map(|column| weight_values.chunks(LEN).map(move |row| dot(row, column))).collect();
        let tolerance = if ty.is_quantized() { INT8_ERROR } else { F16_ERROR };
        let name = format!("mul_mat of {ty:?} with a batch of {n_tokens}");
        self.expect(name, self.context.mul_mat(weights, activations), expected, tolerance);
    }

    fn mul_mat_id(&mut self, n_tokens: usize) {
        const LEN: usize = 256;
        const N_ROWS: usize = 72;
        const N_EXPERT_USED: usize = 2;
        let (experts, expert_values) = self.seeded(Q4_0, [LEN, N_ROWS, 4, 1]);
        let (activations, activation_values) = self.seeded(F32, [LEN, 1, n_tokens, 1]);
        let (ids, id_values) = self.indices(4, [N_EXPERT_USED, n_tokens, 1, 1]);
        let mut expected = Vec::new();
        for (slot, &id) in id_values.iter().enumerate() {
            let column = &activation_values[slot / N_EXPERT_USED * LEN..][..LEN];
            expected.extend(expert_values.chunks(LEN).skip(id * N_ROWS).take(N_ROWS).map(|row| dot(row, column)));
        }
        let name = format!("mul_mat_id with a batch of {n_tokens}");
        self.expect(name, self.context.mul_mat_id(experts, activations, ids), expected, INT8_ERROR);
    }

    /// GQA: two query heads share one KV head.
    fn flash_attention(&mut self, n_tokens: usize) {
        const HEAD_DIM: usize = 128;
        const N_KV: usize = 256;
        const N_HEAD: usize = 2;
        const SCALE: f32 = 0.3;
        let (q, q_values) = self.seeded(F32, [HEAD_DIM, n_tokens, N_HEAD, 1]);
        let (k, k_values) = self.seeded(F16, [HEAD_DIM, N_KV, 1, 1]);
        let (v, v_values) = self.seeded(F16, [HEAD_DIM, N_KV, 1, 1]);
        let (mask, mask_values) = self.seeded(F16, [N_KV, n_tokens, 1, 1]);
        let mut expected = vec![0.0; q_values.len()];
        for (row, output) in expected.chunks_mut(HEAD_DIM).enumerate() {
            let token = row / N_HEAD;
            let query = &q_values[(row % N_HEAD * n_tokens + token) * HEAD_DIM..][..HEAD_DIM];
            let keys = k_values.chunks(HEAD_DIM).zip(&mask_values[token * N_KV..]);
            let scores: Vec<_> = keys.map(|(key, bias)| SCALE * dot(key, query) + bias).collect();
            for (weight, values) in soft_max(&scores).into_iter().zip(v_values.chunks(HEAD_DIM)) {
                for (sum, value) in output.iter_mut().zip(values) {
                    *sum += weight * value;
                }
            }
        }
        let attention = FlashAttnExt { mask: Some(mask), scale: SCALE, ..FlashAttnExt::new(q, k, v) };
        let name = format!("flash attention with a batch of {n_tokens}");
        self.expect(name, self.context.flash_attn_ext(attention), expected, F16_ERROR);
    }

    fn get_rows(&mut self) {
        const LEN: usize = 256;
        let (table, values) = self.seeded(Q4_K, [LEN, 10, 1, 1]);
        let (ids, id_values) = self.indices(10, [3, 1, 1, 1]);
        let expected = id_values.iter().flat_map(|id| &values[id * LEN..][..LEN]).copied().collect();
        self.expect("get_rows", self.context.get_rows(table, ids), expected, F32_ERROR);
    }

    fn rms_norm(&mut self) {
        const LEN: usize = 2048;
        const EPSILON: f32 = 1e-5;
        let (x, x_values) = self.seeded(F32, [LEN, 2, 1, 1]);
        let (weight, weight_values) = self.seeded(F32, [LEN, 1, 1, 1]);
        let mut expected = Vec::new();
        for row in x_values.chunks(LEN) {
            let rms = (dot(row, row) / LEN as f32 + EPSILON).sqrt();
            expected.extend(row.iter().zip(&weight_values).map(|(x, weight)| x / rms * weight));
        }
        let normalized = self.context.rms_norm(x, EPSILON, Target::New);
        let result = self.context.binary(ggml_op::MUL, normalized, weight, Target::New);
        self.expect("rms_norm", result, expected, F32_ERROR);
    }

    fn swiglu(&mut self) {
        let (gate, gate_values) = self.seeded(F32, [300, 2, 1, 1]);
        let (up, up_values) = self.seeded(F32, [300, 2, 1, 1]);
        let expected = gate_values.iter().zip(up_values).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        self.expect("swiglu", self.context.glu(ggml_glu_op::SWIGLU, gate, Some(up)), expected, F32_ERROR);
    }

    fn rope_into_cache(&mut self) {
        const HEAD_DIM: usize = 64;
        const WIDTH: usize = 2 * HEAD_DIM;
        const N_TOKENS: usize = 5;
        let (keys, key_values) = self.seeded(F32, [HEAD_DIM, 2, N_TOKENS, 1]);
        let (positions, position_values) = self.indices(50, [N_TOKENS, 1, 1, 1]);
        let (cells, cell_values) = self.indices(N_TOKENS, [N_TOKENS, 1, 1, 1]);
        let rope = RopeParams::plain(HEAD_DIM, 0);
        let mut expected = vec![0.0; key_values.len()];
        for at in (0..key_values.len()).step_by(2) {
            let frequency = rope.freq_base.powf(-((at % HEAD_DIM) as f32) / HEAD_DIM as f32);
            let (sin, cos) = (position_values[at / WIDTH] as f32 * frequency).sin_cos();
            let to = cell_values[at / WIDTH] * WIDTH + at % WIDTH;
            expected[to] = key_values[at] * cos - key_values[at + 1] * sin;
            expected[to + 1] = key_values[at] * sin + key_values[at + 1] * cos;
        }
        let rotated = self.context.rope(keys, positions, None, rope, Target::New);
        let rows = self.context.reshape(rotated, [WIDTH, N_TOKENS, 1, 1]);
        let cache = self.context.tensor(F16, rows.ne());
        self.expect("RoPE into the KV cache", self.context.set_rows(cache, rows, cells), expected, F16_ERROR);
    }

    fn soft_max(&mut self) {
        const LEN: usize = 3000;
        let (x, values) = self.seeded(F32, [LEN, 2, 1, 1]);
        let expected = values.chunks(LEN).flat_map(soft_max).collect();
        self.expect("soft_max", self.context.soft_max(x, None, 1.0, 0.0, Target::New), expected, F32_ERROR);
    }

    fn argsort(&mut self) {
        let (x, values) = self.seeded(F32, [100, 1, 1, 1]);
        let mut order: Vec<_> = (0..values.len()).collect();
        order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
        let expected = order.into_iter().map(|index| index as f32).collect();
        self.expect("argsort", self.context.argsort(x, ggml_sort_order::DESC), expected, 0.0);
    }
}
