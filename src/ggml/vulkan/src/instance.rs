//! The loader, and the choice among its devices.

use std::env;
use std::sync::LazyLock;

use ash::{Entry, Instance, khr, vk};
use ggml_backend::{debug, warn};

use crate::adapter::PhysicalDevice;

/// `GGML_VK_MAX_DEVICES`.
const MAX_DEVICES: usize = 16;

pub struct Api {
    pub entry: Entry,
    pub instance: Instance,
}

fn start() -> Result<Api, Box<dyn std::error::Error>> {
    // SAFETY: the system's loader is trusted, and it is never unloaded. Each structure outlives the call that takes it.
    unsafe {
        let entry = Entry::load()?;
        let application = vk::ApplicationInfo::default().engine_name(c"Guanaco").api_version(vk::API_VERSION_1_3);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        // Drivers that are layered on another API, such as MoltenVK, are listed only on request.
        let layered = [khr::portability_enumeration::NAME.as_ptr()];
        let extensions = entry.enumerate_instance_extension_properties(None)?;
        if extensions.iter().any(|found| found.extension_name_as_c_str() == Ok(khr::portability_enumeration::NAME)) {
            info = info.enabled_extension_names(&layered).flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        Ok(Api { instance: entry.create_instance(&info, None)?, entry })
    }
}

/// The devices that `GGML_VK_VISIBLE_DEVICES` numbers, or else every GPU once.
pub fn adapters() -> Vec<PhysicalDevice> {
    static API: LazyLock<Option<Api>> =
        LazyLock::new(|| start().inspect_err(|cause| debug!("Vulkan is absent: no loader or driver ({cause})")).ok());
    let chosen = env::var("GGML_VK_VISIBLE_DEVICES").ok();
    let numbers: Option<Vec<_>> =
        chosen.as_ref().map(|list| list.split([',', ' ']).filter(|word| !word.is_empty()).collect());
    // An empty list spares a program even the drivers' start.
    if numbers.as_ref().is_some_and(Vec::is_empty) {
        debug!("Vulkan is absent: GGML_VK_VISIBLE_DEVICES is empty");
        return Vec::new();
    }
    let Some(api) = API.as_ref() else { return Vec::new() };
    // SAFETY: the instance is valid.
    let all = unsafe { api.instance.enumerate_physical_devices() }.unwrap_or_default();
    if all.is_empty() {
        debug!("Vulkan is absent: the drivers show no device");
    }
    let mut adapters: Vec<PhysicalDevice> = Vec::new();
    if let Some(numbers) = numbers {
        for number in numbers {
            let handle = number.parse().ok().and_then(|index: usize| all.get(index));
            let found = handle
                .ok_or(format!("there are {} devices", all.len()))
                .and_then(|&handle| PhysicalDevice::new(api, handle));
            adapters.extend(found.inspect_err(|cause| warn!("GGML_VK_VISIBLE_DEVICES names '{number}', but {cause}")));
        }
    } else {
        for (index, &handle) in all.iter().enumerate() {
            match PhysicalDevice::new(api, handle) {
                Ok(found) if found.is_software => {
                    debug!("Vulkan device {index} is a software driver: GGML_VK_VISIBLE_DEVICES={index} would use it")
                }
                // Two drivers may offer one GPU.
                Ok(found) if adapters.iter().any(|known| known.uuid == found.uuid) => {}
                Ok(found) => adapters.push(found),
                Err(cause) => warn!("Vulkan device {index} is not used: {cause}"),
            }
        }
    }
    adapters.truncate(MAX_DEVICES);
    adapters
}
