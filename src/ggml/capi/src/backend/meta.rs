//! Tensor parallelism.

use std::sync::{Arc, Mutex, PoisonError};

use crate::prelude::*;

/// What a meta device was made from: its members, and the addresses of the callback and of its data.
type Recipe = (Vec<Device>, [usize; 2]);

/// The axis as a digit, or the enumerator's name without its prefix.
#[export]
pub extern "C-unwind" fn ggml_backend_meta_split_axis_name(
    split_axis: CEnum<ggml_backend_meta_split_axis>,
) -> *const c_char {
    use ggml_backend_meta_split_axis::*;
    let name = match split_axis.get().unwrap_or(UNKNOWN) {
        DIM_0 => c"0",
        DIM_1 => c"1",
        DIM_2 => c"2",
        DIM_3 => c"3",
        MIRRORED => c"MIRRORED",
        PARTIAL => c"PARTIAL",
        NONE => c"NONE",
        UNKNOWN => c"UNKNOWN",
    };
    name.as_ptr()
}

/// A device whose members each hold, and compute with, a slice of every large tensor. `get_split_state` is asked about
/// each tensor of a context when that is allocated. The same arguments give the same device, which is never freed.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_meta_device(
    devs: *mut ggml_backend_dev_t,
    n_devs: usize,
    get_split_state: ggml_backend_meta_get_split_state_t,
    get_split_state_ud: *mut c_void,
) -> Device {
    static MADE: Mutex<Vec<(Recipe, Device)>> = Mutex::new(Vec::new());
    let divide = get_split_state.unwrap_or_else(|| abort!("a meta device must be told how to divide tensors"));
    let data = get_split_state_ud.expose_provenance();
    // SAFETY: the array holds that many devices.
    let recipe: Recipe = (unsafe { handles(devs, n_devs) }, [divide as usize, data]);
    let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
    made.iter().find(|(known, _)| *known == recipe).map(|&(_, device)| device).unwrap_or_else(|| {
        // SAFETY: the caller vouches for its callback.
        let divider = move |tensor: Tensor| unsafe {
            divide.may_throw()(tensor.as_ptr(), ptr::with_exposed_provenance_mut(data))
        };
        let device = ggml_meta::device(recipe.0.clone(), Arc::new(divider));
        made.push((recipe, device));
        device
    })
}
