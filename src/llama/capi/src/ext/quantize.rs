//! For shim/quantize.cpp: asking which types quantizing would choose, without doing it.

use anyhow::Result;
use ggml_abi::{CEnum, Tensor, ggml_tensor, ggml_type};
use llama_abi::{llama_ftype, llama_model_quantize_params};
use llama_quantize::{Ftype, Model, Recipe, Shape};

use crate::boundary::{Handle, array, array_mut, guard, required};
use crate::model::llama_model;
use crate::quantize::{mix, recipe};

struct Chooser {
    model: Model,
    recipe: Recipe,
}

unsafe fn shape(tensor: *const ggml_tensor) -> Result<Shape> {
    // SAFETY: the tensor is null or live, and is only read.
    let tensor = required(unsafe { Tensor::from_raw(tensor.cast_mut()) }, "a tensor")?;
    Ok(Shape { name: tensor.name().to_string(), ty: tensor.ty(), ne: tensor.ne() })
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_quant_main_type(ftype: i32) -> i32 {
    Ftype::from_code(ftype).map_or(ggml_type::COUNT as i32, |mix| mix.default_type() as i32)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_quant_new(
    model: Option<&llama_model>,
    params: Option<&llama_model_quantize_params>,
) -> Handle<Chooser> {
    guard(Handle::NULL, || {
        let model = Model::from_header(required(model, "the model")?.inner.header());
        // SAFETY: the lists in `params` end as its fields say.
        Ok(Handle::new(Chooser { model, recipe: unsafe { recipe(required(params, "params")?) }? }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_quant_free(chooser: Handle<Chooser>) {
    // SAFETY: the shim gives the chooser up.
    drop(unsafe { chooser.take() });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_quant_allows(chooser: Option<&Chooser>, tensor: *const ggml_tensor) -> bool {
    guard(false, || {
        let Chooser { model, recipe } = required(chooser, "the quantizer")?;
        // SAFETY: the tensor is null or live.
        Ok(recipe.may_quantize(model, &unsafe { shape(tensor) }?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_quant_types(
    chooser: Option<&Chooser>,
    ftype: CEnum<llama_ftype>,
    tensors: *const *const ggml_tensor,
    types: *mut i32,
    count: usize,
) {
    // SAFETY: `tensors` and `types` have `count` elements, and the tensors are null or live.
    guard((), || unsafe {
        let types = array_mut(types, count, "the list of types")?;
        types.fill(ggml_type::COUNT as i32);
        let Chooser { model, recipe } = required(chooser, "the quantizer")?;
        let recipe = Recipe { ftype: recipe.ftype.map(|_| mix(ftype)).transpose()?, ..recipe.clone() };
        let shapes: Vec<_> =
            array(tensors, count, "the list of tensors")?.iter().map(|&it| shape(it)).collect::<Result<_>>()?;
        for (slot, ty) in types.iter_mut().zip(recipe.choose(model, &shapes, false)) {
            *slot = ty as i32;
        }
        Ok(())
    });
}
