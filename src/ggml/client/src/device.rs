//! Devices, buffer types and backend registries. All three last as long as the process.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::{fmt, iter, ptr};

use ggml_abi::*;
use ggml_exception::catch;

use crate::{Stored, owned_text, sys};

handle! {
    /// A backend's entry in ggml's registry.
    pub struct Registry(ggml_backend_reg);
}

handle! {
    pub struct Device(ggml_backend_device);
}

handle! {
    /// A `ggml_backend_buffer_type`: a kind of memory that tensors can be allocated in.
    pub struct BufferType(ggml_backend_buffer_type);
}

/// Calls a ggml function that only reads a handle.
macro_rules! query {
    ($function:ident($handle:expr $(, $argument:expr)*)) => {{
        let raw = $handle.as_ptr();
        // SAFETY: the handle is valid for the life of the process, and any index was counted by ggml.
        unsafe { sys::$function(raw $(, $argument)*) }
    }};
}

/// Converts the pointer that such a function returned to a handle or a string.
macro_rules! convert {
    ($convert:path, $raw:expr) => {{
        let raw = $raw;
        // SAFETY: ggml returns null, or a pointer that stays valid while its backend is loaded.
        unsafe { $convert(raw) }
    }};
}

impl Registry {
    pub fn all() -> impl Iterator<Item = Self> {
        // SAFETY: the index is below ggml's count, and registries are never freed.
        unsafe {
            (0..sys::ggml_backend_reg_count()).filter_map(|index| Self::from_raw(sys::ggml_backend_reg_get(index)))
        }
    }

    /// Loads the backends that ggml can find, unless the program has registered some.
    pub fn load_if_empty() {
        // SAFETY: neither function asks anything of its caller.
        unsafe {
            if sys::ggml_backend_reg_count() == 0 {
                sys::ggml_backend_load_all();
            }
        }
    }

    pub fn name(self) -> String {
        convert!(owned_text, query!(ggml_backend_reg_name(self))).unwrap_or_default()
    }

    /// An optional function of the backend, from `ggml_backend_reg_get_proc_address`.
    ///
    /// # Safety
    /// `F` must be the type of that function's pointer.
    pub unsafe fn proc_address<F: Copy>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let address = query!(ggml_backend_reg_get_proc_address(self, name.as_ptr()));
        // SAFETY: the caller promises that `F` is the type of this function's pointer.
        (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
    }

    /// Names and values that describe the build and the hardware.
    pub fn features(self) -> Option<Vec<(String, String)>> {
        type Features = unsafe extern "C-unwind" fn(ggml_backend_reg_t) -> *const ggml_backend_feature;
        // SAFETY: that is the function's type, and its list ends with a null name.
        unsafe {
            let features = self.proc_address::<Features>(c"ggml_backend_get_features")?;
            let list = catch(|| features(self.as_ptr())).ok()?;
            let entry = |index| Some((owned_text((*list.add(index)).name)?, owned_text((*list.add(index)).value)?));
            (!list.is_null()).then(|| (0..).map_while(entry).collect())
        }
    }
}

/// A device's `ggml_backend_dev_props`.
pub struct Properties {
    pub description: String,
    /// The hardware's address, which two backends for one card agree on.
    pub id: Option<String>,
    pub free_bytes: usize,
    pub total_bytes: usize,
    pub caps: ggml_backend_dev_caps,
}

impl Device {
    pub fn all() -> impl Iterator<Item = Self> {
        // SAFETY: the index is below ggml's count, and devices are never freed.
        unsafe {
            (0..sys::ggml_backend_dev_count()).filter_map(|index| Self::from_raw(sys::ggml_backend_dev_get(index)))
        }
    }

    pub fn of_kind(kind: ggml_backend_dev_type) -> impl Iterator<Item = Self> {
        Self::all().filter(move |device| device.kind() == Some(kind))
    }

    pub fn cpu() -> Option<Self> {
        Self::of_kind(ggml_backend_dev_type::CPU).next()
    }

    pub fn kind(self) -> Option<ggml_backend_dev_type> {
        query!(ggml_backend_dev_type(self)).get()
    }

    pub fn registry(self) -> Option<Registry> {
        convert!(Registry::from_raw, query!(ggml_backend_dev_backend_reg(self)))
    }

    pub fn properties(self) -> Properties {
        let mut props = MaybeUninit::<ggml_backend_dev_props>::zeroed();
        query!(ggml_backend_dev_get_props(self, props.as_mut_ptr()));
        // SAFETY: zero is a valid value of every field.
        let props = unsafe { props.assume_init() };
        Properties {
            description: convert!(owned_text, props.description).unwrap_or_default(),
            id: convert!(owned_text, props.device_id),
            free_bytes: props.memory_free,
            total_bytes: props.memory_total,
            caps: props.caps,
        }
    }

    /// The device's default buffer type.
    pub fn buffer_type(self) -> BufferType {
        convert!(BufferType::from_raw, query!(ggml_backend_dev_buffer_type(self))).unwrap_or_else(BufferType::cpu)
    }

    /// Pinned host memory, for fast transfers to and from the device.
    pub fn host_buffer_type(self) -> Option<BufferType> {
        convert!(BufferType::from_raw, query!(ggml_backend_dev_host_buffer_type(self)))
    }

    /// Buffer types that repack weights, which only some operators can then read.
    pub fn extra_buffer_types(self) -> Vec<BufferType> {
        type List = unsafe extern "C-unwind" fn(ggml_backend_dev_t) -> *const ggml_backend_buffer_type_t;
        // SAFETY: that is the function's type, and its list, if there is one, ends with null.
        unsafe {
            let function = self.registry().and_then(|it| it.proc_address::<List>(c"ggml_backend_dev_get_extra_bufts"));
            let list = function.and_then(|function| catch(|| function(self.as_ptr())).ok()).unwrap_or_default();
            if list.is_null() {
                return Vec::new();
            }
            (0..).map_while(|index| BufferType::from_raw(*list.add(index))).collect()
        }
    }

    /// If the extra buffer types can fill a weight piece by piece: the rows that a piece must be a multiple of.
    pub fn repack_row_chunk(self) -> Option<usize> {
        // SAFETY: that is the function's type.
        let rows = unsafe { self.registry()?.proc_address::<extern "C" fn() -> usize>(c"guanaco_repack_row_chunk") };
        rows.map(|rows| rows()).filter(|&rows| rows > 0)
    }

    /// Whether the device says that a token's results are the same bits in any batch. llama.cpp's do not.
    pub fn is_batch_invariant(self) -> bool {
        type Ask = unsafe extern "C" fn(ggml_backend_dev_t) -> bool;
        // SAFETY: that is the function's type, and the device is one of its registration's.
        unsafe {
            let ask = self.registry().and_then(|it| it.proc_address::<Ask>(c"guanaco_dev_is_batch_invariant"));
            ask.is_some_and(|ask| ask(self.as_ptr()))
        }
    }

    /// The row-split buffer type, which divides each matrix's rows among the backend's devices in these proportions.
    pub fn split_buffer_type(self, shares: &[f32]) -> Option<BufferType> {
        type Split = unsafe extern "C-unwind" fn(i32, *const f32) -> ggml_backend_buffer_type_t;
        let registry = self.registry()?;
        let count = query!(ggml_backend_reg_dev_count(registry));
        let index = (0..count).find(|&index| query!(ggml_backend_reg_dev_get(registry, index)) == self.as_ptr())?;
        let most = count.max(GGML_BACKEND_META_MAX_DEVICES);
        let shares: Vec<f32> = shares.iter().copied().chain(iter::repeat(0.0)).take(most).collect();
        // SAFETY: that is the function's type, and it gets a share for every device that it may read.
        unsafe {
            let split = registry.proc_address::<Split>(c"ggml_backend_split_buffer_type")?;
            BufferType::from_raw(catch(|| split(index as i32, shares.as_ptr())).ok()?)
        }
    }

    /// Sets the CPU backend's NUMA strategy.
    pub fn init_numa(self, strategy: ggml_numa_strategy) {
        type Init = extern "C" fn(ggml_numa_strategy);
        let Some(registry) = self.registry() else { return };
        // SAFETY: that is the function's type.
        if let Some(init) = unsafe { registry.proc_address::<Init>(c"ggml_backend_cpu_numa_init") } {
            init(strategy);
        }
    }

    /// Whether [`Self::init_numa`] has found several NUMA nodes.
    pub fn is_numa(self) -> bool {
        let Some(registry) = self.registry() else { return false };
        // SAFETY: that is the function's type.
        unsafe { registry.proc_address::<extern "C" fn() -> bool>(c"ggml_backend_cpu_is_numa") }.is_some_and(|it| it())
    }

    pub fn supports(self, node: crate::Tensor<'_>) -> bool {
        query!(ggml_backend_dev_supports_op(self, node.raw))
    }

    /// Whether the device could compute all of `nodes` if `weight`, which is not allocated yet, were in `buffer_type`.
    ///
    /// # Safety
    /// No other thread may use `weight` during the call, which gives it a dummy buffer for a moment.
    pub unsafe fn supports_with(self, nodes: &[crate::Tensor<'_>], weight: &Stored, buffer_type: BufferType) -> bool {
        let weight = weight.raw;
        assert!(weight.buffer().is_null(), "the weight has memory already");
        let buffer = query!(ggml_backend_buft_alloc_buffer(buffer_type, 0));
        // SAFETY: the caller promises that no other thread uses the weight. It has no data throughout, and lets go of
        // the dummy buffer before that is freed.
        unsafe {
            weight.set_storage(buffer, ptr::null_mut());
            let supported = !buffer.is_null() && nodes.iter().all(|&node| self.supports(node));
            weight.set_storage(ptr::null_mut(), ptr::null_mut());
            sys::ggml_backend_buffer_free(buffer);
            supported
        }
    }
}

impl BufferType {
    /// Plain host memory.
    pub fn cpu() -> Self {
        convert!(Self::from_raw, sys::ggml_backend_cpu_buffer_type()).expect("ggml always has host memory")
    }

    pub fn device(self) -> Option<Device> {
        convert!(Device::from_raw, query!(ggml_backend_buft_get_device(self))).or_else(Device::cpu)
    }

    pub fn is_host(self) -> bool {
        query!(ggml_backend_buft_is_host(self))
    }

    pub fn alignment(self) -> usize {
        query!(ggml_backend_buft_get_alignment(self))
    }

    /// The bytes that a tensor would take in this kind of memory.
    pub fn alloc_size(self, tensor: &Stored) -> usize {
        query!(ggml_backend_buft_get_alloc_size(self, tensor.as_ptr()))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&convert!(owned_text, query!(ggml_backend_dev_name(self))).unwrap_or_default())
    }
}

impl fmt::Display for BufferType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&convert!(owned_text, query!(ggml_backend_buft_name(self))).unwrap_or_default())
    }
}
