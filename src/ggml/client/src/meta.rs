//! The meta device, for tensor parallelism: several devices, each of which holds a shard of the large tensors.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use ggml_abi::{
    Enumeration, GGML_BACKEND_META_MAX_DEVICES, Tensor, ggml_backend_meta_split_axis as Axis,
    ggml_backend_meta_split_state, ggml_tensor,
};

use crate::{Device, Error, Result, sys};

const MAX_SEGMENTS: usize = 16;

/// How a tensor is sharded. One without a spec is mirrored on every device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShardSpec {
    /// The axis is cut into segments, such as the parts of a fused matrix, and each segment into a shard per device.
    Sliced { axis: usize, segments: Vec<Vec<usize>> },
    /// It is added to a sum of which each device has a term, so only one of them may add it.
    Addend,
}

#[derive(PartialEq)]
struct MetaConfig {
    members: Vec<Device>,
    by_name: HashMap<String, ShardSpec>,
}

impl MetaConfig {
    fn split_state(&self, tensor: Tensor) -> ggml_backend_meta_split_state {
        let mut split_state =
            ggml_backend_meta_split_state { axis: Axis::MIRRORED.into(), ne: [0; _], nr: [1; _], n_segments: 1 };
        match self.by_name.get(&tensor.name().to_string()) {
            Some(ShardSpec::Addend) => split_state.axis = Axis::PARTIAL.into(),
            // Another tensor may have the same name, and then has another size.
            Some(ShardSpec::Sliced { axis, segments }) if tensor.ne()[*axis] == segments.iter().flatten().sum() => {
                split_state.axis = Axis::from_int(*axis as i32).expect("it was checked").into();
                for (out, &len) in split_state.ne.iter_mut().zip(segments.iter().flatten()) {
                    *out = len as i64;
                }
                split_state.n_segments = segments.len() as u32;
            }
            _ => {}
        }
        split_state
    }
}

unsafe extern "C" fn get_split_state(tensor: *const ggml_tensor, config: *mut c_void) -> ggml_backend_meta_split_state {
    // SAFETY: ggml passes a live tensor, and configs are never freed.
    unsafe {
        (*config.cast::<MetaConfig>()).split_state(Tensor::from_raw(tensor.cast_mut()).expect("there is a tensor"))
    }
}

impl Device {
    /// Like any device it is never freed, but the same arguments give the same one again.
    pub fn meta(members: &[Device], by_name: HashMap<String, ShardSpec>) -> Result<Self> {
        static CREATED: Mutex<Vec<(&MetaConfig, Device)>> = Mutex::new(Vec::new());
        let unsupported = || Error::NoBackend(format!("a combination of {} devices", members.len()));
        if !(1..=GGML_BACKEND_META_MAX_DEVICES).contains(&members.len()) {
            return Err(unsupported());
        }
        for spec in by_name.values() {
            let ShardSpec::Sliced { axis, segments } = spec else { continue };
            assert!(*axis < 4 && segments.len() <= MAX_SEGMENTS && segments.iter().all(|it| it.len() == members.len()));
        }
        let config = MetaConfig { members: members.to_vec(), by_name };
        let mut created = CREATED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, device)) = created.iter().find(|(known, _)| **known == config) {
            return Ok(device);
        }
        let config: &MetaConfig = Box::leak(Box::new(config));
        let mut raw: Vec<_> = members.iter().map(|it| it.as_ptr()).collect();
        let data = std::ptr::from_ref(config);
        // SAFETY: the array has that many devices, and `get_split_state` takes a `MetaConfig`.
        let device = unsafe {
            Self::from_raw(sys::ggml_backend_meta_device(
                raw.as_mut_ptr(),
                raw.len(),
                Some(get_split_state),
                data.cast_mut().cast(),
            ))
        };
        let device = device.ok_or_else(unsupported)?;
        created.push((config, device));
        Ok(device)
    }
}
