use ggml_abi::ggml_type::*;
use ggml_abi::{GGML_ROPE_TYPE_NEOX, ggml_type};

use super::*;
use crate::encoding::Param;

fn tensor<const N: usize>(ty: ggml_type, shape: [usize; N]) -> Layout {
    Layout::contiguous(ty, std::array::from_fn(|dim| shape.get(dim).copied().unwrap_or(1)))
}

#[test]
fn flash_attention_shares_kv_heads() {
    let attention = |n_head_kv| {
        let [k, v] = [128, 64].map(|head_dim| tensor(F16, [head_dim, 256, n_head_kv]));
        FlashAttnExt::new(tensor(F32, [128, 7, 32]), k, v)
    };
    assert_eq!(attention(8).infer(), Ok(tensor(F32, [64, 32, 7])));
    assert_eq!(attention(5).infer(), Err(ShapeError("keys that fit the queries")));
}

#[test]
fn a_node_may_be_built_and_not_computed() {
    let params = RopeParams::plain(130, GGML_ROPE_TYPE_NEOX);
    let rope = Op::Rope(Rope { a: tensor(F32, [128, 8, 3]), positions: tensor(I32, [3]), freq_factors: None, params });
    assert!(rope.infer().is_ok());
    assert!(
        rope.validate().unwrap_err().to_string().starts_with("rope needs whole pairs inside a head, and has Rope {")
    );
}

#[test]
fn a_region_must_lie_inside_the_whole() {
    let set = |offset| {
        let region = Region { strides: [40, 400, 400], offset };
        Op::Set(Set { whole: tensor(F32, [10, 10]), part: tensor(F32, [4, 2]), region, inplace: false }).validate()
    };
    assert!(set(344).is_ok());
    assert!(set(348).is_err() && set(2).is_err());
}

#[test]
fn a_result_that_overflows_is_refused() {
    let repeat = Repeat { a: tensor(F32, [1]), ne: [1 << 31; 4] };
    assert_eq!(repeat.infer(), Err(ShapeError("a result of fewer than 2^63 bytes")));
}

#[test]
fn a_depthwise_convolution_keeps_its_channels_innermost() {
    let input = tensor(F32, [3, 8, 6]).permuted([2, 0, 1, 3]);
    let conv = ConvParams::new([1; 2], [0; 2], [1; 2]);
    let output = Conv2dDw { kernel: tensor(F32, [3, 3, 1, 3]), input, conv }.infer().unwrap();
    assert_eq!(output.ne, [6, 4, 3, 1]);
    assert_eq!(output.nb, [12, 72, 4, 288]);
}

#[test]
fn parameters_lie_in_the_slots_that_plugins_read() {
    let params = RopeParams { offset: 4, sections: [5, 6, 7, 8], ..RopeParams::plain(64, GGML_ROPE_TYPE_NEOX) };
    let mut slots = [0; 16];
    params.write(&mut slots, 0);
    let [base, one] = [10000f32, 1.0].map(|number| number.to_bits().cast_signed());
    assert_eq!(slots, [0, 64, 2, 0, 0, base, one, 0, one, 0, 0, 5, 6, 7, 8, 4]);
    assert_eq!(RopeParams::read(&slots, 0), Ok(params));
    slots[1] = -1;
    assert!(RopeParams::read(&slots, 0).is_err());
}
