//! One device made of several, each of which holds a slice of the large tensors.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use ggml_abi::{
    Enumeration, GGML_BACKEND_META_MAX_DEVICES, Tensor, ggml_backend_meta_split_axis as Axis,
    ggml_backend_meta_split_state, ggml_tensor,
};

use crate::{Device, Error, Result, sys};

const MAX_SEGMENTS: usize = 16;

/// How a tensor is spread. One without a rule is whole on every device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShardSpec {
    /// The axis is cut into segments, such as the parts of a fused matrix, and each segment into a slice per device.
    Sliced { axis: usize, segments: Vec<Vec<usize>> },
    /// It is added to a sum of which each device has a term, so only one of them may add it.
    Addend,
}

#[derive(PartialEq)]
struct Recipe {
    members: Vec<Device>,
    by_name: HashMap<String, ShardSpec>,
}

impl Recipe {
    fn state(&self, tensor: Tensor) -> ggml_backend_meta_split_state {
        let mut state =
            ggml_backend_meta_split_state { axis: Axis::MIRRORED.into(), ne: [0; _], nr: [1; _], n_segments: 1 };
        match self.by_name.get(&tensor.name().to_string()) {
            Some(ShardSpec::Addend) => state.axis = Axis::PARTIAL.into(),
            // Another tensor may have the same name, and then has another size.
            Some(ShardSpec::Sliced { axis, segments }) if tensor.ne()[*axis] == segments.iter().flatten().sum() => {
                state.axis = Axis::from_int(*axis as i32).expect("it was checked").into();
                state.ne.iter_mut().zip(segments.iter().flatten()).for_each(|(out, &len)| *out = len as i64);
                state.n_segments = segments.len() as u32;
            }
            _ => {}
        }
        state
    }
}

unsafe extern "C" fn divide(tensor: *const ggml_tensor, recipe: *mut c_void) -> ggml_backend_meta_split_state {
    // SAFETY: ggml passes a live tensor, and recipes are never freed.
    unsafe { (*recipe.cast::<Recipe>()).state(Tensor::from_raw(tensor.cast_mut()).expect("there is a tensor")) }
}

impl Device {
    /// Like any device it is never freed, but the same arguments give the same one again.
    pub fn combine(members: &[Device], by_name: HashMap<String, ShardSpec>) -> Result<Self> {
        static MADE: Mutex<Vec<(&Recipe, Device)>> = Mutex::new(Vec::new());
        let refusal = || Error::NoBackend(format!("a combination of {} devices", members.len()));
        if !(1..=GGML_BACKEND_META_MAX_DEVICES).contains(&members.len()) {
            return Err(refusal());
        }
        for spread in by_name.values() {
            let ShardSpec::Sliced { axis, segments } = spread else { continue };
            assert!(*axis < 4 && segments.len() <= MAX_SEGMENTS && segments.iter().all(|it| it.len() == members.len()));
        }
        let (recipe, mut made) =
            (Recipe { members: members.to_vec(), by_name }, MADE.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(&(_, device)) = made.iter().find(|(known, _)| **known == recipe) {
            return Ok(device);
        }
        let recipe: &Recipe = Box::leak(Box::new(recipe));
        let (mut raw, data): (Vec<_>, _) = (members.iter().map(|it| it.as_ptr()).collect(), std::ptr::from_ref(recipe));
        // SAFETY: the array has that many devices, and `divide` takes a recipe.
        let device = unsafe {
            Self::from_raw(sys::ggml_backend_meta_device(
                raw.as_mut_ptr(),
                raw.len(),
                Some(divide),
                data.cast_mut().cast(),
            ))
        };
        device.inspect(|&device| made.push((recipe, device))).ok_or_else(refusal)
    }
}
