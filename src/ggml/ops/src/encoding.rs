//! How an operator's struct lies in a node's `src` and `op_params`.

use ggml_abi::*;

use crate::{Result, ShapeError};

/// The `op_params` of a node.
pub type Slots = [i32; 16];

/// A parameter, which takes one or more slots from `at` on.
pub trait Param: Sized {
    fn read(slots: &Slots, at: usize) -> Result<Self>;
    fn write(&self, slots: &mut Slots, at: usize);
}

/// A parameter of one slot.
pub trait Scalar: Copy {
    fn from_slot(slot: i32) -> Result<Self>;
    fn to_slot(self) -> i32;
}

impl<S: Scalar> Param for S {
    #[inline]
    fn read(slots: &Slots, at: usize) -> Result<Self> {
        S::from_slot(slots[at])
    }

    #[inline]
    fn write(&self, slots: &mut Slots, at: usize) {
        slots[at] = self.to_slot();
    }
}

impl<S: Scalar + Default, const N: usize> Param for [S; N] {
    #[inline]
    fn read(slots: &Slots, at: usize) -> Result<Self> {
        let mut values = [S::default(); N];
        for (value, &slot) in values.iter_mut().zip(&slots[at..at + N]) {
            *value = S::from_slot(slot)?;
        }
        Ok(values)
    }

    #[inline]
    fn write(&self, slots: &mut Slots, at: usize) {
        slots[at..at + N].copy_from_slice(&self.map(S::to_slot));
    }
}

macro_rules! scalar {
    ($ty:ty, |$slot:ident| $from:expr, |$value:ident| $to:expr) => {
        impl Scalar for $ty {
            #[inline]
            fn from_slot($slot: i32) -> Result<Self> {
                $from
            }

            #[inline]
            fn to_slot(self) -> i32 {
                let $value = self;
                $to
            }
        }
    };
    ($($enum:ty),+) => {$(
        scalar!($enum, |slot| Self::from_int(slot).ok_or(ShapeError("a known enumerator")), |value| value.to_int());
    )+};
}

scalar!(i32, |slot| Ok(slot), |value| value);
scalar!(u32, |slot| Ok(slot.cast_unsigned()), |value| value.cast_signed());
scalar!(usize, |slot| slot.try_into().map_err(|_| ShapeError("counts that are not negative")), |value| value as i32);
scalar!(f32, |slot| Ok(f32::from_bits(slot.cast_unsigned())), |value| value.to_bits().cast_signed());
scalar!(bool, |slot| Ok(slot != 0), |value| value.into());
scalar!(ggml_unary_op, ggml_glu_op, ggml_tri_type, ggml_op_pool, ggml_sort_order);

/// For a hint, whose unknown values a backend ignores.
impl<E: Enumeration> Scalar for CEnum<E> {
    fn from_slot(slot: i32) -> Result<Self> {
        Ok(Self::from_raw(slot))
    }

    fn to_slot(self) -> i32 {
        self.raw()
    }
}

/// A source that is required, or an `Option` of one that is not.
pub trait Source: Sized {
    fn from_src(src: Option<Tensor>) -> Result<Self>;
}

impl Source for Tensor {
    #[inline]
    fn from_src(src: Option<Tensor>) -> Result<Self> {
        src.ok_or(ShapeError("all of its sources"))
    }
}

impl Source for Option<Tensor> {
    #[inline]
    fn from_src(src: Option<Tensor>) -> Result<Self> {
        Ok(src)
    }
}

/// Declares a group of parameters that several operators share. The slots count from the group's first.
macro_rules! params {
    (
        $(#[$doc:meta])*
        pub struct $name:ident $(<const $n:ident: usize>)? {
            $($(#[$field_doc:meta])* $field:ident: $ty:ty = $slot:expr,)+
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name $(<const $n: usize>)? {
            $($(#[$field_doc])* pub $field: $ty,)+
        }

        impl $(<const $n: usize>)? $crate::encoding::Param for $name $(<$n>)? {
            #[inline]
            fn read(slots: &$crate::encoding::Slots, at: usize) -> $crate::Result<Self> {
                Ok(Self { $($field: $crate::encoding::Param::read(slots, at + $slot)?),+ })
            }

            #[inline]
            fn write(&self, slots: &mut $crate::encoding::Slots, at: usize) {
                $($crate::encoding::Param::write(&self.$field, slots, at + $slot);)+
            }
        }
    };
}

/// Declares an operator's struct, with `decode` and `encode`.
///
/// - `sources` are in the order of `src`.
/// - `params` each give their first slot in `op_params`.
/// - `result` has those fields of the result's [`Layout`] that the caller chooses.
macro_rules! operator {
    (
        $(#[$doc:meta])*
        pub struct $name:ident $(<$operand:ident>)? {
            $(sources { $($(#[$source_doc:meta])* $source:ident: $source_ty:ty),+ $(,)? })?
            $(params { $($(#[$param_doc:meta])* $param:ident: $param_ty:ty = $slot:expr),+ $(,)? })?
            $(result { $($(#[$chosen_doc:meta])* $chosen:ident: $chosen_ty:ty),+ $(,)? })?
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name $(<$operand>)? {
            $($($(#[$source_doc])* pub $source: $source_ty,)+)?
            $($($(#[$param_doc])* pub $param: $param_ty,)+)?
            $($($(#[$chosen_doc])* pub $chosen: $chosen_ty,)+)?
        }

        impl $name $(<operator!(@tensor $operand)>)? {
            /// Reads a node of this operator. It does not look at the node's `op`.
            #[inline]
            pub fn decode(node: ggml_abi::Tensor) -> $crate::Result<Self> {
                $(
                    let [$($source,)+ ..] = node.src_slots();
                    $(let $source = $crate::encoding::Source::from_src($source)?;)+
                )?
                $(
                    let slots = node.op_params();
                    $(let $param = $crate::encoding::Param::read(&slots, $slot)?;)+
                )?
                $(let ggml_abi::Layout { $($chosen,)+ .. } = node.layout();)?
                Ok(Self { $($($source,)+)? $($($param,)+)? $($($chosen,)+)? })
            }

            /// Writes the sources and parameters to a node, and leaves its other fields alone.
            #[inline]
            pub fn encode(&self, node: ggml_abi::Tensor) {
                $(
                    for (index, source) in [$(Option::from(self.$source)),+].into_iter().enumerate() {
                        node.set_src(index, source);
                    }
                )?
                $(
                    let mut slots = node.op_params();
                    $($crate::encoding::Param::write(&self.$param, &mut slots, $slot);)+
                    node.set_op_params(slots);
                )?
            }
        }
    };
    (@tensor $operand:ident) => { ggml_abi::Tensor };
}
