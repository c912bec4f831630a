//! The checksums and errors here were recorded from llama.cpp 1.0.0, on the same seeded inputs.

use ggml_abi::ggml_type::*;
use ggml_abi::{Enumeration, ggml_type};
use ggml_quant::{Block, Expansion, InvalidData, can_encode, decode, encode, validate, with_block};

const LEN: usize = 8192;

fn random_bytes(len: usize, mut state: u64) -> Vec<u8> {
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    (0..len).map(next).collect()
}

/// Bell-shaped, with a spread that changes from group to group.
fn weights() -> Vec<f32> {
    let bell = |bytes: &[u8]| bytes.iter().map(|&byte| f32::from(byte)).sum::<f32>() - 510.0;
    let spread = |i: usize| (1 + i / 32 % 3) as f32 / 4096.0;
    random_bytes(4 * LEN, 1).chunks(4).enumerate().map(|(i, bytes)| bell(bytes) * spread(i)).collect()
}

fn importance() -> Vec<f32> {
    random_bytes(1024, 2).into_iter().map(|byte| (f32::from(byte) + 1.0).powi(2) / 4096.0).collect()
}

fn checksum(bytes: impl IntoIterator<Item = u8>) -> u32 {
    bytes.into_iter().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

// Both helpers work one byte into their buffer, so that every test also shows that alignment does not matter.
fn encoded(ty: ggml_type, values: &[f32], importance: Option<&[f32]>) -> Vec<u8> {
    let mut bytes = vec![0xaa; 1 + ty.row_bytes(values.len())];
    encode(ty, values, &mut bytes[1..], importance);
    bytes.split_off(1)
}

fn decoded(ty: ggml_type, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / ty.block_bytes() * ty.block_len()];
    decode(ty, &[&[0], bytes].concat()[1..], &mut values);
    values
}

fn relative_error(ty: ggml_type, values: &[f32], importance: Option<&[f32]>) -> f32 {
    let restored = decoded(ty, &encoded(ty, values, importance));
    let weight = |i: usize| importance.map_or(1.0, |row| row[i % row.len()]);
    let total = |term: &dyn Fn(usize) -> f32| (0..values.len()).map(|i| weight(i) * term(i).powi(2)).sum::<f32>();
    total(&|i| restored[i] - values[i]) / total(&|i| values[i])
}

fn quantized_types() -> impl Iterator<Item = ggml_type> {
    ggml_type::ALL.iter().copied().filter(|ty| ty.is_quantized())
}

#[test]
fn any_bytes_decode_to_the_recorded_bits() {
    let recorded = [
        (F16, 0x0687_0b04),
        (BF16, 0x4e43_b327),
        (F8_E4M3, 0xbb7e_fb31),
        (Q4_0, 0x62aa_ae9c),
        (Q4_1, 0x3ac2_600c),
        (Q5_0, 0x951e_c819),
        (Q5_1, 0xb26d_22ab),
        (Q8_0, 0x71b1_24fd),
        (Q8_K, 0xee99_5139),
        (Q1_0, 0x980e_40c5),
        (Q2_0, 0x9b1e_07e6),
        (TQ1_0, 0x38bd_87c9),
        (TQ2_0, 0x779c_ceb5),
        (MXFP4, 0x82fd_be00),
        (NVFP4, 0x03d2_1503),
        (Q2_K, 0xcff9_d731),
        (Q3_K, 0x9b86_43fb),
        (Q4_K, 0x8210_70d5),
        (Q5_K, 0xa63a_c896),
        (Q6_K, 0xba20_9e67),
        (IQ4_NL, 0xc980_e9d1),
        (IQ4_XS, 0xf7a9_43c2),
        (IQ1_S, 0x8aae_8066),
        (IQ1_M, 0x19cf_df0c),
        (IQ2_XXS, 0xb653_f5db),
        (IQ2_XS, 0x03a2_9ddd),
        (IQ2_S, 0x49c6_7d88),
        (IQ3_XXS, 0x365f_06e6),
        (IQ3_S, 0x5938_93a3),
    ];
    for (ty, expected) in recorded {
        let values = decoded(ty, &random_bytes(ty.row_bytes(LEN), 3));
        let bytes = values.into_iter().flat_map(|value| if value.is_nan() { [0; 4] } else { value.to_le_bytes() });
        assert_eq!(checksum(bytes), expected, "{ty}");
    }
}

#[test]
fn encoders_without_a_search_write_the_recorded_bytes() {
    let recorded = [
        (F16, 0xba93_ba8f),
        (BF16, 0x2dbc_a5d0),
        (F8_E4M3, 0x47b5_8e6b),
        (Q4_0, 0xa78d_b9a1),
        (Q4_1, 0x9a3d_bef9),
        (Q5_0, 0xbd50_51f5),
        (Q5_1, 0x2216_6b26),
        (Q8_0, 0xaa6f_143a),
        (Q8_1, 0x22b7_bee9),
        (Q8_K, 0xa0d1_f783),
        (Q1_0, 0x190c_ddd9),
        (Q2_0, 0x07b2_944e),
        (TQ1_0, 0xecf3_4787),
        (TQ2_0, 0xb756_a4f5),
        (MXFP4, 0x1619_96c2),
        (NVFP4, 0x7fa0_f10a),
    ];
    for (ty, expected) in recorded {
        assert_eq!(checksum(encoded(ty, &weights(), None)), expected, "{ty}");
    }
}

#[test]
fn searches_err_no_more_than_recorded() {
    let recorded = [
        (Q4_0, None, 5.627e-03),
        (Q4_1, None, 4.023e-03),
        (Q5_0, None, 1.356e-03),
        (Q5_1, None, 9.324e-04),
        (Q2_K, Some(8.534e-02), 5.964e-02),
        (Q3_K, Some(2.094e-02), 1.740e-02),
        (Q4_K, Some(4.766e-03), 4.180e-03),
        (Q5_K, Some(1.200e-03), 1.080e-03),
        (Q6_K, Some(2.812e-04), 2.492e-04),
        (IQ4_NL, Some(5.250e-03), 4.690e-03),
        (IQ4_XS, Some(5.350e-03), 4.835e-03),
        (IQ1_S, None, 1.925e-01),
        (IQ1_M, Some(3.222e-01), 1.558e-01),
        (IQ2_XXS, None, 1.147e-01),
        (IQ2_XS, None, 6.444e-02),
        (IQ2_S, Some(6.708e-02), 5.029e-02),
        (IQ3_XXS, Some(4.399e-02), 2.220e-02),
        (IQ3_S, Some(2.584e-02), 1.408e-02),
    ];
    for (ty, plain, weighted) in recorded {
        for (importance, bound) in [(None, plain), (Some(&importance()[..]), Some(weighted))] {
            let Some(bound) = bound else { continue };
            let error = relative_error(ty, &weights(), importance);
            assert!(error <= bound, "{ty}, importance {}: {error} > {bound}", importance.is_some());
        }
    }
}

#[test]
fn zeros_stay_zero() {
    for ty in ggml_type::ALL.iter().copied().filter(|&ty| can_encode(ty)) {
        for importance in [None, Some(&[1.0; 256][..])] {
            assert_eq!(decoded(ty, &encoded(ty, &[0.0; 256], importance)), [0.0; 256], "{ty}");
        }
    }
}

#[test]
fn constant_and_one_sided_rows_survive() {
    let rows = [vec![0.75; 256], vec![-0.75; 256], weights().iter().map(|value| value.abs()).collect()];
    for ty in [Q4_0, Q4_1, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ2_XS, IQ3_S] {
        for row in &rows {
            let error = relative_error(ty, row, Some(&[1.0; 256]));
            assert!(error < 0.1, "{ty} from {}: {error}", row[0]);
        }
    }
}

#[test]
fn an_importance_of_zero_counts_as_even() {
    for ty in [Q4_0, Q4_K, IQ4_XS, IQ2_XXS] {
        let restored = decoded(ty, &encoded(ty, &weights(), Some(&[0.0; 256])));
        let even = decoded(ty, &encoded(ty, &weights(), Some(&[1.0; 256])));
        let differing = restored.iter().zip(&even).filter(|(a, b)| (*a - *b).abs() > 1e-3).count();
        assert!(differing < LEN / 100, "{ty}: {differing}");
    }
}

#[test]
fn a_block_of_infinities_and_nans_leaves_its_neighbour_alone() {
    for ty in quantized_types() {
        for wild in [f32::NAN, f32::INFINITY, f32::MIN, 1e-42] {
            let mut values = weights()[..512].to_vec();
            for value in values[..256].iter_mut().step_by(3) {
                *value = wild;
            }
            for importance in [None, Some(&values[..256])] {
                let bytes = encoded(ty, &values, importance);
                assert_eq!(bytes[bytes.len() / 2..], encoded(ty, &values[256..], importance), "{ty} {wild}");
            }
        }
    }
}

#[test]
fn unpacked_integers_are_in_range_and_give_the_values() {
    fn check<B: Block>() {
        let bytes = random_bytes(B::TYPE.row_bytes(LEN), 4);
        let mut integers = [0; 256];
        let mut scales = [0.0; 16];
        let mut offsets = [0.0; 16];
        for (block, values) in B::from_bytes(&bytes).iter().zip(decoded(B::TYPE, &bytes).chunks(B::LEN)) {
            block.unpack(&mut integers, &mut scales, &mut offsets);
            for (i, &value) in values.iter().enumerate().filter(|(_, value)| value.is_finite()) {
                assert!((B::RANGE.0..=B::RANGE.1).contains(&integers[i]), "{}", B::TYPE);
                assert_eq!(scales[i / B::GROUP_LEN] * f32::from(integers[i]) + offsets[i / B::GROUP_LEN], value);
            }
        }
    }
    for ty in quantized_types() {
        with_block!(ty, B => check::<B>(), _ => panic!("{ty} has no block"));
    }
}

#[test]
fn validation_names_the_first_bad_block() {
    for ty in ggml_type::ALL.iter().copied().filter(|&ty| can_encode(ty) && ty != NVFP4) {
        let mut bytes = encoded(ty, &weights()[..1024], None);
        assert_eq!(validate(ty, &bytes), Ok(()));
        bytes[2 * ty.block_bytes()..].fill(0xff);
        assert_eq!(validate(ty, &bytes), Err(InvalidData::NotFinite { ty, block: 2 }));
    }
    assert_eq!(validate(Q4_0, &[0; 19]), Err(InvalidData::PartialBlock { ty: Q4_0, bytes: 19 }));
    assert_eq!(validate(I32, &[0xff; 8]), Ok(()));
}

/// There are enough blocks to reach every point of the largest grid.
#[test]
fn expanded_blocks_contract_to_the_same_bytes() {
    for ty in [IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S] {
        let expansion = Expansion::of(ty).unwrap();
        let blocks = random_bytes(400 * ty.block_bytes(), 7);
        let mut expanded = vec![0; 400 * expansion.block_bytes];
        let mut contracted = vec![0; blocks.len()];
        (expansion.expand)(&blocks, &mut expanded);
        (expansion.contract)(&expanded, &mut contracted);
        assert!(contracted == blocks, "{ty}");
    }
}
