//! Several devices as one.

use std::ffi::{CStr, CString};
use std::sync::{Arc, LazyLock, OnceLock};

use ggml_abi::{
    GGML_BACKEND_META_MAX_DEVICES, Tensor, ggml_backend_dev_caps, ggml_backend_dev_type, ggml_backend_meta_split_state,
    ggml_guid,
};
use ggml_backend::implement::{DeviceImpl, RegistrationImpl};
use ggml_backend::{Backend, BufferType, Device, Owned, Registration, require};

use crate::backend::MetaBackend;
use crate::buffer::MetaBufferType;

static GUID: ggml_guid = *b"guanaco meta 1.0";

/// Says how to split a tensor that is allocated for good, such as a weight or a KV cache.
pub type SplitStateCallback = dyn Fn(Tensor) -> ggml_backend_meta_split_state + Send + Sync;

/// Meta devices are made on demand, so their registration lists none.
struct MetaRegistration;

impl RegistrationImpl for MetaRegistration {
    fn name(&self) -> &CStr {
        c"Meta"
    }

    fn devices(&self, _: Registration) -> &[Device] {
        &[]
    }
}

/// A new device, which like any other is never freed.
pub fn device(members: Vec<Device>, split_state: Arc<SplitStateCallback>) -> Device {
    static REGISTRATION: LazyLock<Registration> = LazyLock::new(|| Registration::new(MetaRegistration));
    require!(
        (1..=GGML_BACKEND_META_MAX_DEVICES).contains(&members.len()),
        "a meta device cannot have {} members",
        members.len()
    );
    let name = joined(members.iter().map(Device::name));
    let description = joined(members.iter().map(Device::description));
    Device::new(*REGISTRATION, MetaDevice { name, description, members, split_state, buffer_type: OnceLock::new() })
}

fn joined<'a>(names: impl Iterator<Item = &'a CStr>) -> CString {
    let names: Vec<_> = names.map(CStr::to_string_lossy).collect();
    CString::new(format!("Meta({})", names.join(","))).unwrap_or_default()
}

struct MetaDevice {
    name: CString,
    description: CString,
    members: Vec<Device>,
    split_state: Arc<SplitStateCallback>,
    buffer_type: OnceLock<BufferType>,
}

impl DeviceImpl for MetaDevice {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn description(&self) -> &CStr {
        &self.description
    }

    fn memory(&self) -> (usize, usize) {
        let (free, total): (Vec<_>, Vec<_>) = self.members.iter().map(|member| member.memory()).unzip();
        (free.iter().sum(), total.iter().sum())
    }

    fn kind(&self) -> ggml_backend_dev_type {
        ggml_backend_dev_type::META
    }

    fn capabilities(&self) -> ggml_backend_dev_caps {
        let all =
            |has: fn(ggml_backend_dev_caps) -> bool| self.members.iter().all(|member| has(member.properties().caps));
        ggml_backend_dev_caps {
            r#async: all(|caps| caps.r#async),
            mmap_support: all(|caps| caps.mmap_support),
            ..Default::default()
        }
    }

    fn init(&self, this: Device, params: Option<&CStr>) -> Option<Owned<Backend>> {
        // SAFETY: the meta backend keeps its members, and lends them for no longer than it lasts.
        let init = |member: &Device| Some(unsafe { member.init(params)?.aliased() });
        let members = self.members.iter().map(init).collect::<Option<_>>()?;
        Some(Backend::new(this, &GUID, MetaBackend::new(self.name.clone(), members)))
    }

    fn buffer_type(&self, this: Device) -> BufferType {
        *self.buffer_type.get_or_init(|| {
            let parts: Vec<_> = self.members.iter().map(|member| member.buffer_type()).collect();
            let name = joined(parts.iter().map(BufferType::name));
            BufferType::new(Some(this), MetaBufferType { name, parts, split_state: self.split_state.clone() })
        })
    }

    fn supports(&self, node: Tensor) -> bool {
        self.members.iter().all(|member| member.supports(node))
    }

    /// That includes the buffer type of another meta device with the same members, such as a draft model's.
    fn can_use(&self, _: Device, buffer_type: BufferType) -> bool {
        buffer_type
            .device()
            .is_some_and(|other| other.downcast::<Self>().is_some_and(|other| other.members == self.members))
    }
}
