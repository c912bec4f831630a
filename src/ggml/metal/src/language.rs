//! The prelude and the limits of Metal's kernels. The emulator shares this file.

use ggml_gpu::Source;
use ggml_gpu::driver::Limits;

const PRELUDE: &str = include_str!("../../../../kernels/metal/prelude.metal");
const ENTRY: &str = include_str!("../../../../kernels/metal/entry.metal");

/// Those of every GPU from the M1 on. Metal does not tell the number of cores, which is from 7 to 80.
pub const LIMITS: Limits = Limits {
    subgroup: 32,
    threads: 1024,
    shared_bytes: 32 << 10,
    dynamic_shared_bytes: 0,
    groups: 65535,
    cores: 32,
    tensor_cores: Some([8; 3]),
    has_int8_tensor_cores: false,
};

pub fn text(source: &Source) -> String {
    format!("#include <metal_stdlib>\n{}{ENTRY}", source.text(PRELUDE))
}
