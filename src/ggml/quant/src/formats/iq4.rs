//! Four bits a value, which index integers that lie closer together near zero.

use ggml_abi::ggml_type;

use crate::bits::Fields;
use crate::block::{Block, Encode, layout};
use crate::codebooks::IQ4_VALUES;
use crate::floats::Half;
use crate::search::{NonLinear, fit_block, fit_group};

type Nibbles = Fields<4, 16>;

layout! {
    /// 32 values and a scale.
    IQ4_NL { scale: Half, nibbles: [u8; 16] }
}
layout! {
    /// Eight groups of 32 values, whose scales are signed multiples of six bits.
    IQ4_XS { scale: Half, multiples_high: [u8; 2], multiples_low: [u8; 4], nibbles: [u8; 128] }
}

impl Block for IQ4_NL {
    const TYPE: ggml_type = ggml_type::IQ4_NL;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (IQ4_VALUES[0], IQ4_VALUES[15]);
    const TABLE: Option<[i8; 16]> = Some(IQ4_VALUES);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        Nibbles::unpack(&self.nibbles, 0, codes);
    }

    #[inline(always)]
    fn scale(&self, _group: usize) -> f32 {
        self.scale.get()
    }
}

impl Encode for IQ4_NL {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fit = fit_group(values, importance, NonLinear);
        Self { scale: fit.scale, nibbles: Nibbles::pack(&fit.codes, 0) }
    }
}

impl Block for IQ4_XS {
    const TYPE: ggml_type = ggml_type::IQ4_XS;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = IQ4_NL::RANGE;
    const TABLE: Option<[i8; 16]> = IQ4_NL::TABLE;

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        Nibbles::unpack(&self.nibbles, 0, codes);
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        let low = Fields::<4, 1>::get(&self.multiples_low, group);
        let high = Fields::<2, 1>::get(&self.multiples_high, group);
        self.scale.get() * f32::from((low | high << 4) as i8 - 32)
    }
}

impl Encode for IQ4_XS {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fit = fit_block::<8, 16, 4>(values, importance, NonLinear, (-32, 31));
        Self {
            scale: fit.scale,
            multiples_high: Fields::<2, 1>::pack(&fit.scales, 4),
            multiples_low: Fields::<4, 1>::pack(&fit.scales, 0),
            nibbles: Nibbles::pack(&fit.codes, 0),
        }
    }
}
