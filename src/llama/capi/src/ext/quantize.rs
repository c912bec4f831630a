//! For shim/quantize.cpp: asking which types quantizing would choose, without doing it.

use anyhow::Result;
use ggml_abi::{CEnum, Tensor, ggml_tensor, ggml_type};
use llama_quantize::{Mix, Model, Recipe, Shape};

use crate::boundary::{Handle, array, array_mut, guard, required};
use crate::model::llama_model;
use crate::quantize::{llama_model_quantize_params, mix};
use crate::types::llama_ftype;

struct Chooser {
    model: Model,
    recipe: Recipe,
}

unsafe fn shape(tensor: *const ggml_tensor) -> Result<Shape> {
    // SAFETY: the caller's promise. The tensor is only read.
    let tensor = required(unsafe { Tensor::from_raw(tensor.cast_mut()) }, "a tensor")?;
    Ok(Shape { name: tensor.name().to_string(), ty: tensor.ty(), ne: tensor.ne() })
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_quant_main_type(ftype: i32) -> i32 {
    Mix::from_code(ftype).map_or(ggml_type::COUNT as i32, |mix| mix.main_type() as i32)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_quant_new(
    model: Option<&llama_model>,
    params: Option<&llama_model_quantize_params>,
) -> Handle<Chooser> {
    guard(Handle::NULL, || {
        let model = Model::from_header(required(model, "the model")?.header());
        // SAFETY: the caller's promise.
        Ok(Handle::new(Chooser { model, recipe: unsafe { required(params, "params")?.recipe() }? }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_quant_free(chooser: Handle<Chooser>) {
    // SAFETY: the caller's promise.
    drop(unsafe { chooser.take() });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_quant_allows(chooser: Option<&Chooser>, tensor: *const ggml_tensor) -> bool {
    guard(false, || {
        let Chooser { model, recipe } = required(chooser, "the quantizer")?;
        // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise.
    guard((), || unsafe {
        let types = array_mut(types, count, "the list of types")?;
        types.fill(ggml_type::COUNT as i32);
        let Chooser { model, recipe } = required(chooser, "the quantizer")?;
        let recipe = Recipe { mix: recipe.mix.map(|_| mix(ftype)).transpose()?, ..recipe.clone() };
        let shapes: Vec<_> =
            array(tensors, count, "the list of tensors")?.iter().map(|&it| shape(it)).collect::<Result<_>>()?;
        types.iter_mut().zip(recipe.choose(model, &shapes, false)).for_each(|(slot, ty)| *slot = ty as i32);
        Ok(())
    });
}
