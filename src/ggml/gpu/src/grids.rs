//! The grids of the I-quants, as kernels find them in device memory.

use std::sync::LazyLock;

use ggml_abi::ggml_type;
use ggml_quant::codebooks::*;

pub struct Grids {
    pub bytes: Vec<u8>,
    /// A macro for each grid's offset.
    pub definitions: String,
}

pub static GRIDS: LazyLock<Grids> = LazyLock::new(|| {
    let all: [(&str, &[i8], i8); 6] = [
        ("IQ1", IQ1_GRID.points.as_flattened(), 1),
        ("IQ2_XXS", IQ2_XXS_GRID.points.as_flattened(), 0),
        ("IQ2_XS", IQ2_XS_GRID.points.as_flattened(), 0),
        ("IQ2_S", IQ2_S_GRID.points.as_flattened(), 0),
        ("IQ3_XXS", IQ3_XXS_GRID.points.as_flattened(), 0),
        ("IQ3_S", IQ3_S_GRID.points.as_flattened(), 0),
    ];
    let mut grids = Grids { bytes: Vec::new(), definitions: "#define USES_GRIDS\n#define GRIDS p.grids\n".into() };
    for (name, coordinates, bias) in all {
        grids.definitions += &format!("#define {name}_GRID {}u\n", grids.bytes.len());
        grids.bytes.extend(coordinates.iter().map(|coordinate| (coordinate + bias) as u8));
    }
    grids
});

pub fn has_grid(ty: ggml_type) -> bool {
    use ggml_type::*;
    matches!(ty, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S)
}
