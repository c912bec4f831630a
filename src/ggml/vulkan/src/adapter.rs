//! What a physical device can do.

use std::env;
use std::ffi::{CStr, CString};

use ash::{ext, khr, nv, vk};
use ggml_gpu::driver::{Adapter, Limits, Properties, Result};

use crate::coopmat::Identity;
use crate::device::Device;
use crate::instance::Api;

/// For a device that does not say how many cores it has.
const USUAL_CORES: usize = 64;

pub struct PhysicalDevice {
    pub api: &'static Api,
    pub handle: vk::PhysicalDevice,
    pub properties: Properties,
    pub uuid: [u8; vk::UUID_SIZE],
    pub is_software: bool,
    pub pushed_bytes: usize,
    /// Whether a pipeline can ask for its subgroups' size. If not, the device has only one.
    pub sets_subgroup: bool,
    /// Of the host memory that it can import, if any.
    pub import_alignment: Option<usize>,
    /// The queue family that it computes on, and how many of its queues are used.
    pub queue_family: u32,
    pub n_queues: u32,
    pub extensions: Vec<CString>,
}

/// The features that every kernel may use.
#[derive(Default)]
pub struct Features {
    pub core: vk::PhysicalDeviceFeatures,
    pub v11: vk::PhysicalDeviceVulkan11Features<'static>,
    pub v12: vk::PhysicalDeviceVulkan12Features<'static>,
    pub v13: vk::PhysicalDeviceVulkan13Features<'static>,
    pub matrix: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
}

impl Features {
    pub fn required(&mut self) -> [(&'static str, &mut vk::Bool32); 11] {
        [
            ("shaderInt16", &mut self.core.shader_int16),
            ("shaderInt64", &mut self.core.shader_int64),
            ("storageBuffer16BitAccess", &mut self.v11.storage_buffer16_bit_access),
            ("storageBuffer8BitAccess", &mut self.v12.storage_buffer8_bit_access),
            ("shaderInt8", &mut self.v12.shader_int8),
            ("bufferDeviceAddress", &mut self.v12.buffer_device_address),
            ("timelineSemaphore", &mut self.v12.timeline_semaphore),
            ("shaderIntegerDotProduct", &mut self.v13.shader_integer_dot_product),
            ("subgroupSizeControl", &mut self.v13.subgroup_size_control),
            ("computeFullSubgroups", &mut self.v13.compute_full_subgroups),
            ("maintenance4", &mut self.v13.maintenance4),
        ]
    }

    pub fn for_coopmat(&mut self) -> [&mut vk::Bool32; 3] {
        [&mut self.matrix.cooperative_matrix, &mut self.v12.shader_float16, &mut self.v12.vulkan_memory_model]
    }
}

/// The largest cooperative matrix shape, for f16 with f32 sums, that the kernels can be built on.
fn coopmat_shape(api: &Api, handle: vk::PhysicalDevice) -> Option<[usize; 3]> {
    let functions = khr::cooperative_matrix::Instance::new(&api.entry, &api.instance);
    // SAFETY: the caller has seen that the device has the extension.
    let shapes = unsafe { functions.get_physical_device_cooperative_matrix_properties(handle) }.ok()?;
    let fitting = shapes.iter().filter(|shape| {
        [shape.a_type, shape.b_type] == [vk::ComponentTypeKHR::FLOAT16; 2]
            && [shape.c_type, shape.result_type] == [vk::ComponentTypeKHR::FLOAT32; 2]
            && shape.scope == vk::ScopeKHR::SUBGROUP
    });
    let sides = fitting.map(|shape| [shape.m_size, shape.n_size, shape.k_size].map(|side| side as usize));
    sides.filter(|sides| sides.iter().all(|side| [8, 16].contains(side))).max()
}

impl PhysicalDevice {
    /// Gives the reason if the kernels cannot run on the device.
    pub fn new(api: &'static Api, handle: vk::PhysicalDevice) -> std::result::Result<Self, String> {
        // SAFETY: the handle is the instance's.
        let (basics, extensions, families) = unsafe {
            (
                api.instance.get_physical_device_properties(handle),
                api.instance.enumerate_device_extension_properties(handle).unwrap_or_default(),
                api.instance.get_physical_device_queue_family_properties(handle),
            )
        };
        let description = basics.device_name_as_c_str().unwrap_or_default().to_owned();
        let lacks = |what: &str| format!("{} lacks {what}", description.to_string_lossy());
        if basics.api_version < vk::API_VERSION_1_3 {
            return Err(lacks("Vulkan 1.3"));
        }
        let extensions: Vec<CString> =
            extensions.iter().filter_map(|found| Some(found.extension_name_as_c_str().ok()?.into())).collect();
        let has = |name: &CStr| extensions.iter().any(|found| found.as_c_str() == name);

        let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut v13 = vk::PhysicalDeviceVulkan13Properties::default();
        let mut pci = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
        let mut imports = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut cores = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
        let mut features = Features::default();
        let mut properties = vk::PhysicalDeviceProperties2::default();
        properties = properties.push_next(&mut v11).push_next(&mut v12).push_next(&mut v13);
        let mut offered = vk::PhysicalDeviceFeatures2::default();
        offered = offered.push_next(&mut features.v11).push_next(&mut features.v12).push_next(&mut features.v13);
        if has(ext::pci_bus_info::NAME) {
            properties = properties.push_next(&mut pci);
        }
        if has(ext::external_memory_host::NAME) {
            properties = properties.push_next(&mut imports);
        }
        if has(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut cores);
        }
        if has(khr::cooperative_matrix::NAME) {
            offered = offered.push_next(&mut features.matrix);
        }
        // SAFETY: the chains hold only structures that the device knows.
        unsafe {
            api.instance.get_physical_device_properties2(handle, &mut properties);
            api.instance.get_physical_device_features2(handle, &mut offered);
        }
        features.core = offered.features;
        if let Some((name, _)) = features.required().iter().find(|(_, is_offered)| **is_offered == vk::FALSE) {
            return Err(lacks(name));
        }

        let sets_subgroup = v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        let subgroup =
            if sets_subgroup { v13.max_subgroup_size.min(32).max(v13.min_subgroup_size) } else { v11.subgroup_size };
        let mut threads =
            basics.limits.max_compute_work_group_invocations.min(basics.limits.max_compute_work_group_size[0]);
        if sets_subgroup {
            threads = threads.min(v13.max_compute_workgroup_subgroups.saturating_mul(subgroup));
        }
        let is_software = basics.device_type == vk::PhysicalDeviceType::CPU;
        let identity = Identity {
            vendor: basics.vendor_id,
            driver: v12.driver_id,
            kind: basics.device_type,
            min_subgroup: v13.min_subgroup_size,
            has_mixed_dot: v13.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == vk::TRUE,
            has_float8: has(c"VK_EXT_shader_float8"),
            has_matrix_conversion: has(c"VK_QCOM_cooperative_matrix_conversion"),
        };
        let has_coopmat = env::var_os("GGML_VK_DISABLE_COOPMAT").is_none()
            && (identity.gains_from_coopmat() || env::var_os("GUANACO_VK_EMULATED_COOPMAT").is_some())
            && features.for_coopmat().iter().all(|is_offered| **is_offered == vk::TRUE);
        let limits = Limits {
            subgroup: subgroup as usize,
            threads: 1 << threads.clamp(1, 1024).ilog2(),
            shared_bytes: basics.limits.max_compute_shared_memory_size as usize,
            dynamic_shared_bytes: 0,
            groups: basics.limits.max_compute_work_group_count[..2].iter().min().map_or(1, |&count| count as usize),
            cores: if cores.shader_sm_count > 0 { cores.shader_sm_count as usize } else { USUAL_CORES },
            tensor_cores: if has_coopmat { coopmat_shape(api, handle) } else { None },
            has_int8_tensor_cores: false,
        };
        if !v11.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE) || subgroup < 4 {
            return Err(lacks("shuffles among four threads"));
        }
        if limits.threads < 128 || limits.shared_bytes < 32 << 10 {
            return Err(lacks("groups of 128 threads with 32 KiB of shared memory"));
        }

        // A family that does not draw is not held up by the desktop.
        let computing = (0..).zip(&families).filter(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let family = computing.min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS));
        let (queue_family, family) = family.ok_or_else(|| lacks("a compute queue"))?;
        let address =
            format!("{:04x}:{:02x}:{:02x}.{:x}", pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function);
        let properties = Properties {
            description,
            driver: format!("Vulkan {:?}", (basics.pipeline_cache_uuid, basics.device_id, basics.driver_version)),
            pci_address: CString::new(address).ok().filter(|_| has(ext::pci_bus_info::NAME)),
            is_integrated: basics.device_type == vk::PhysicalDeviceType::INTEGRATED_GPU,
            // Most drivers import only memory that is anonymous and writable.
            maps_files: false,
            max_allocation: v11.max_memory_allocation_size.min(v13.max_buffer_size).try_into().unwrap_or(usize::MAX),
            limits,
        };
        Ok(Self {
            api,
            handle,
            properties,
            uuid: v11.device_uuid,
            is_software,
            pushed_bytes: basics.limits.max_push_constants_size as usize,
            sets_subgroup,
            import_alignment: Some(imports.min_imported_host_pointer_alignment as usize)
                .filter(|&alignment| alignment > 0),
            queue_family,
            n_queues: family.queue_count.min(4),
            extensions,
        })
    }

    pub fn has(&self, extension: &CStr) -> bool {
        self.extensions.iter().any(|found| found.as_c_str() == extension)
    }
}

impl Adapter for PhysicalDevice {
    type Gpu = Device;

    fn properties(&self) -> &Properties {
        &self.properties
    }

    /// Of the largest heap on a discrete GPU, and of all heaps on an integrated device.
    fn memory(&self) -> (usize, usize) {
        let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default();
        let has_budgets = self.has(ext::memory_budget::NAME);
        if has_budgets {
            properties = properties.push_next(&mut budgets);
        }
        // SAFETY: the chain holds only structures that the device knows.
        unsafe { self.api.instance.get_physical_device_memory_properties2(self.handle, &mut properties) };
        let memory = properties.memory_properties;
        let heaps = memory.memory_heaps_as_slice().iter().enumerate();
        let usable = heaps.filter(|(_, heap)| {
            self.properties.is_integrated || heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL)
        });
        let figures = usable.map(|(index, heap)| {
            let free = if has_budgets {
                budgets.heap_budget[index].saturating_sub(budgets.heap_usage[index])
            } else {
                heap.size
            };
            (free as usize, heap.size as usize)
        });
        if self.properties.is_integrated {
            figures.fold((0, 0), |(free, total), (more_free, more)| (free + more_free, total + more))
        } else {
            figures.max_by_key(|&(_, total)| total).unwrap_or_default()
        }
    }

    fn open(&self) -> Result<Device> {
        Device::open(self)
    }
}
