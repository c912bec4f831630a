//! What RoPE's parameters mean, for every backend.

use std::f32::consts::TAU;

/// The pairs between which YaRN passes from extrapolating to interpolating: those that rotate `turns` times over the
/// context that the model was trained on. With `is_truncated` they are whole numbers.
pub fn yarn_ramp(width: i32, trained_context: i32, base: f32, turns: [f32; 2], is_truncated: bool) -> [f32; 2] {
    let [start, end] =
        turns.map(|turns| width as f32 * (trained_context as f32 / (turns * TAU)).ln() / (2.0 * base.ln()));
    let [start, end] = if is_truncated { [start.floor(), end.ceil()] } else { [start, end] };
    [start.max(0.0), end.min((width - 1) as f32)]
}
