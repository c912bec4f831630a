//! The scheduler's copy callback, which takes over when a weight is about to be copied from host memory to a device.

use std::any::Any;
use std::collections::HashSet;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use ggml_abi::{Tensor as Raw, ggml_backend_t, ggml_cgraph, ggml_tensor};

use crate::graph::Arena;
use crate::{Device, Error, Op, Result, Storage, Stored, sys};

/// Returns true if it has sent all that the device will read of the weight, and false to have it copied whole.
pub type CopyCallback<'a> = dyn FnMut(&mut WeightCopy<'_>) -> Result<bool> + 'a;

/// What the weight copies of one graph share.
pub(crate) struct CopyState<'a> {
    /// The weights that several nodes read.
    pub shared_weights: &'a HashSet<Raw>,
    /// Keeps memory alive until the scheduler has been waited for.
    pub in_flight: &'a mut Vec<Storage>,
    /// The expert ids that were read last. The matrices of a MoE layer share them.
    pub indices: Option<(Raw, Vec<i32>)>,
}

pub(crate) struct Dispatch<'a> {
    pub copy_state: CopyState<'a>,
    pub copy_callback: &'a mut CopyCallback<'a>,
    /// The first error or panic, which cannot cross ggml's frames.
    pub outcome: std::result::Result<Result<()>, Box<dyn Any + Send>>,
}

/// # Safety
/// It must be called as a scheduler's copy callback, with a [`Dispatch`] that nothing else is using.
pub(crate) unsafe extern "C" fn dispatch(
    backend: ggml_backend_t,
    weight: *const ggml_tensor,
    copy: *mut ggml_tensor,
    split: *mut ggml_cgraph,
    dispatch: *mut c_void,
) -> bool {
    // SAFETY: the caller promises that `dispatch` points to a `Dispatch` that nothing else is using.
    let Dispatch { copy_state, copy_callback, outcome } = unsafe { &mut *dispatch.cast::<Dispatch<'_>>() };
    // SAFETY: a scheduler passes its copy callback tensors that are live during the call.
    let [weight, copy] = unsafe { [Raw::from_raw(weight.cast_mut()), Raw::from_raw(copy)] };
    let (Some(weight), Some(copy), Ok(Ok(()))) = (weight, copy, &outcome) else { return false };
    let CopyState { shared_weights, in_flight, indices } = copy_state;
    let mut weight_copy =
        WeightCopy { backend, weight, copy, split, is_shared: shared_weights.contains(&weight), in_flight, indices };
    let result = panic::catch_unwind(AssertUnwindSafe(|| copy_callback(&mut weight_copy)));
    let is_sent = matches!(result, Ok(Ok(true)));
    *outcome = result.map(|result| result.map(drop));
    is_sent
}

/// A weight on its way to a device. Transfers are queued there, ahead of the nodes that read the weight.
pub struct WeightCopy<'a> {
    backend: ggml_backend_t,
    weight: Raw,
    copy: Raw,
    split: *mut ggml_cgraph,
    is_shared: bool,
    in_flight: &'a mut Vec<Storage>,
    indices: &'a mut Option<(Raw, Vec<i32>)>,
}

impl WeightCopy<'_> {
    /// Equals the weight's [`Stored::id`].
    pub fn weight_id(&self) -> usize {
        self.weight.as_ptr().addr()
    }

    /// n_expert, and the bytes of each expert.
    pub fn experts(&self) -> (usize, usize) {
        (self.weight.ne()[2], self.weight.nb()[2])
    }

    /// Whether the weight is going to the device whose memory holds `tensor`.
    pub fn goes_to_device_of(&self, tensor: &Stored) -> bool {
        // SAFETY: the backend is live, and devices are never freed.
        tensor.storage.buffer_type().device() == unsafe { Device::from_raw(sys::ggml_backend_get_device(self.backend)) }
    }

    /// The row or expert ids that are read of the weight, if its only reader is the next node and that is an `op`. This
    /// waits for the device.
    pub fn selected_ids(&mut self, op: Op) -> Result<Option<Vec<usize>>> {
        let (slot, limit) = match op {
            Op::GET_ROWS => (1, self.weight.ne()[1]),
            _ => (2, self.weight.ne()[2]),
        };
        // SAFETY: the split is live, and each index is below its count.
        let mut nodes =
            unsafe { (0..sys::ggml_graph_n_nodes(self.split)).map(|at| sys::ggml_graph_node(self.split, at)) };
        let reader = nodes.find(|node| !node.op().is_empty());
        let reader = reader.filter(|node| !self.is_shared && node.op() == op && node.src(0) == Some(self.copy));
        let Some(indices) = reader.and_then(|node| node.src(slot)) else { return Ok(None) };
        if self.indices.as_ref().is_none_or(|(known, _)| *known != indices) {
            *self.indices = Some((indices, self.read(indices)));
        }
        // A device that has failed gives indices that are out of range.
        let checked = |&index: &i32| usize::try_from(index).ok().filter(|&it| it < limit).ok_or(Error::ComputeFailed);
        self.indices.iter().flat_map(|(_, values)| values).map(checked).collect::<Result<_>>().map(Some)
    }

    fn read(&self, indices: Raw) -> Vec<i32> {
        if indices.is_empty() {
            return Vec::new();
        }
        let mut all = vec![0i32; indices.n_bytes() / 4];
        // SAFETY: the vector is as large as the tensor, which an earlier split has computed, and we wait for it.
        unsafe { sys::ggml_backend_tensor_get_async(self.backend, indices, all.as_mut_ptr().cast(), 0, 4 * all.len()) };
        self.wait();
        let [len, rows, ..] = indices.ne();
        let [step, row_step, ..] = indices.nb();
        (0..len * rows).map(|at| all[(at % len * step + at / len * row_step) / 4]).collect()
    }

    /// Sends some bytes of the weight.
    pub fn send(&mut self, bytes: Range<usize>) {
        assert!(bytes.start <= bytes.end && bytes.end <= self.weight.n_bytes());
        let from = self.weight.data().wrapping_add(bytes.start);
        let len = bytes.len();
        // SAFETY: the range lies in the weight and its copy, and the graph keeps the weight alive.
        unsafe { sys::ggml_backend_tensor_set_async(self.backend, self.copy, from.cast(), bytes.start, len) };
    }

    /// Fills some bytes of the weight's copy from a tensor of the same type on the device, from `offset` on.
    pub fn send_from(&mut self, bytes: Range<usize>, source: &Stored, offset: usize) -> Result<()> {
        let ty = source.ty();
        source.check_range(offset, bytes.len());
        assert!(self.goes_to_device_of(source) && ty == self.copy.ty() && bytes.end <= self.copy.n_bytes());
        let arena = Arena::new(2, 0)?;
        let len = (bytes.len() / ty.block_bytes() * ty.block_len()) as i64;
        self.keep(source);
        // SAFETY: the arena has room for the two views, which lie inside their tensors and have one layout.
        unsafe {
            let [from, to] = [(source.raw, offset), (self.copy, bytes.start)].map(|(tensor, offset)| {
                let view = sys::ggml_view_1d(arena.raw.as_ptr(), tensor, len, offset);
                sys::ggml_backend_view_init(view);
                view
            });
            sys::ggml_backend_tensor_copy_async(self.backend, self.backend, from, to);
        }
        Ok(())
    }

    /// Sends some bytes of any tensor in host memory to another on the device, from `offset` on.
    pub fn upload(&mut self, source: &Stored, bytes: Range<usize>, target: &Stored, offset: usize) {
        source.check_range(bytes.start, bytes.len());
        target.check_range(offset, bytes.len());
        assert!(self.goes_to_device_of(target) && target.is_writable());
        let from = source.host_address().expect("the source lies in host memory").wrapping_add(bytes.start);
        for tensor in [source, target] {
            self.keep(tensor);
        }
        // SAFETY: both ranges were checked, and both tensors are kept until the transfer ends.
        unsafe { sys::ggml_backend_tensor_set_async(self.backend, target.raw, from.cast(), offset, bytes.len()) };
    }

    /// Waits until the device has done all that is queued.
    pub fn wait(&self) {
        // SAFETY: the backend is live.
        unsafe { sys::ggml_backend_synchronize(self.backend) };
    }

    fn keep(&mut self, tensor: &Stored) {
        if !self.in_flight.contains(&tensor.storage) {
            self.in_flight.push(tensor.storage.clone());
        }
    }
}
