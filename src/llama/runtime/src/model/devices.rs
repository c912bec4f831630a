//! Which devices a model uses, and which of them has each layer.

use anyhow::{Context, Result, ensure};
use ggml_abi::ggml_backend_dev_type as Kind;
use ggml_client::{BufferType, Device};
use llama_models::{Definition, Site};

use super::{LoadParams, slicing};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SplitMode {
    /// Uses only the device with this index, or none if it is negative.
    Single(i32),
    Layers,
    /// Splits each matrix's rows among the devices too, where the backend can.
    Rows,
    /// Tensor parallelism: every device works on a shard of every layer.
    Tensors,
}

pub struct DeviceParams {
    /// `None` for every GPU.
    pub devices: Option<Vec<Device>>,
    pub split_mode: SplitMode,
    /// Each device's share of the layers. If all are 0, shares follow free memory.
    pub tensor_split: Vec<f32>,
    /// How many layers go to devices, counting back from the output.
    pub n_gpu_layers: usize,
    /// Lets the CPU repack weights into its extra buffer types.
    pub use_extra_bufts: bool,
    /// Lets weights that stay on the host be in pinned memory.
    pub use_pinned_memory: bool,
}

pub(crate) struct Devices {
    pub cpu: Device,
    pub accelerators: Vec<Device>,
    pub split_mode: SplitMode,
    shares: Vec<f32>,
    has_overrides: bool,
    /// For each layer, and then for the output.
    layer_devices: Vec<Device>,
}

/// RPC servers come first, since the output then stays on this machine. An integrated GPU serves only if no other does.
fn all_gpus() -> Vec<Device> {
    let is_remote = |device: &Device| device.registry().is_some_and(|registry| registry.name() == "RPC");
    let (mut chosen, local): (Vec<_>, Vec<_>) = Device::of_kind(Kind::GPU).partition(is_remote);
    let mut seen = std::collections::HashSet::new();
    chosen.extend(local.iter().filter(|device| device.properties().id.is_none_or(|id| seen.insert(id))));
    if local.is_empty() {
        let registry = Device::of_kind(Kind::IGPU).next().and_then(Device::registry);
        chosen.extend(Device::of_kind(Kind::IGPU).filter(|device| device.registry() == registry));
    }
    chosen
}

/// For each of `count` layers in order, the index of the share that it falls in.
fn assign_layers(shares: &[f32], count: usize) -> impl Iterator<Item = usize> {
    let total: f32 = shares.iter().sum();
    let mut sum = 0.0;
    let end = |(index, share): (usize, &f32)| {
        sum += share;
        if total > 0.0 { sum / total } else { (index + 1) as f32 / shares.len() as f32 }
    };
    let ends: Vec<f32> = shares.iter().enumerate().map(end).collect();
    (0..count).map(move |layer| ends.partition_point(|&end| end <= layer as f32 / count as f32).min(ends.len() - 1))
}

impl Devices {
    pub fn choose(load: &LoadParams, definition: &Definition, n_layer_all: usize) -> Result<Self> {
        let params = &load.devices;
        let has_overrides = !load.tensor_buft_overrides.is_empty();
        let cpu = Device::cpu().context("no CPU backend is loaded: call ggml_backend_load_all first")?;
        let mut accelerators = params.devices.clone().unwrap_or_else(all_gpus);
        if let SplitMode::Single(index) = params.split_mode {
            let count = accelerators.len();
            ensure!(count == 0 || (index as i64) < count as i64, "main_gpu is {index}, and there are {count} devices");
            accelerators = accelerators.get(index as usize).into_iter().copied().collect();
        }
        let mut shares: Vec<f32> = Vec::new();
        for device in &accelerators {
            let mut props = device.properties();
            let id = props.id.as_deref().unwrap_or("unknown id");
            let free = props.free_bytes >> 20;
            log::info!("llama: using device {device} ({}) ({id}) - {free} MiB free", props.description);
            if props.total_bytes == 0 {
                props = cpu.properties();
            }
            shares.push(props.free_bytes as f32);
        }
        ensure!(
            params.tensor_split.iter().all(|&share| share >= 0.0 && share.is_finite()),
            "a share in tensor_split is negative"
        );
        if params.tensor_split.iter().take(shares.len()).any(|&share| share > 0.0) {
            for (at, share) in shares.iter_mut().enumerate() {
                *share = params.tensor_split.get(at).copied().unwrap_or(0.0);
            }
        }

        if params.split_mode == SplitMode::Tensors && accelerators.len() > 1 {
            let combined = Device::meta(&accelerators, slicing::shard_specs(definition, &shares))?;
            accelerators = vec![combined];
            shares = vec![1.0];
        }

        let n_offloaded = if accelerators.is_empty() { 0 } else { params.n_gpu_layers.min(n_layer_all + 1) };
        let mut layer_devices = vec![cpu; n_layer_all + 1 - n_offloaded];
        layer_devices.extend(assign_layers(&shares, n_offloaded).map(|index| accelerators[index]));
        if !accelerators.is_empty() {
            log::info!("llama: offloaded {n_offloaded}/{} layers to GPU", n_layer_all + 1);
        }
        Ok(Self { cpu, accelerators, split_mode: params.split_mode, shares, has_overrides, layer_devices })
    }

    pub fn device_of(&self, site: Site) -> Device {
        let last = self.layer_devices.len() - 1;
        match site {
            Site::Input => self.cpu,
            Site::Layer(index) => self.layer_devices[index.min(last - 1)],
            Site::Output => self.layer_devices[last],
        }
    }

    pub fn n_layer_all(&self) -> usize {
        self.layer_devices.len() - 1
    }

    /// A device's weight in the tensor split.
    pub fn share(&self, device: Device) -> f32 {
        self.accelerators.iter().position(|&it| it == device).map_or(0.0, |index| self.shares[index])
    }

    /// Whether pipeline parallelism can work: a ubatch passes from device to device without coming back to the host,
    /// and each can queue work.
    pub fn can_pipeline(&self) -> bool {
        let is_async = |device: &Device| matches!(device.properties().caps, can if can.r#async && can.events);
        let uses_several = self.layer_devices.iter().any(|&device| device != self.layer_devices[0]);
        self.split_mode == SplitMode::Layers
            && uses_several
            && self.all_offloaded()
            && !self.has_overrides
            && self.accelerators.iter().all(is_async)
    }

    /// Whether the CPU has no layer.
    pub fn all_offloaded(&self) -> bool {
        !self.layer_devices.contains(&self.cpu)
    }

    /// The pinned host memory of the first device that has any.
    pub fn pinned(&self) -> Option<BufferType> {
        self.accelerators.iter().find_map(|device| device.host_buffer_type())
    }

    /// The row-split buffer type of `device`'s backend, if the split mode wants it.
    pub fn row_split(&self, device: Device) -> Option<BufferType> {
        (self.split_mode == SplitMode::Rows).then(|| device.split_buffer_type(&self.shares)).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_assigned_in_proportion() {
        assert_eq!(assign_layers(&[3.0, 1.0], 8).collect::<Vec<_>>(), [0, 0, 0, 0, 0, 0, 1, 1]);
        assert_eq!(assign_layers(&[0.0, 1.0, 0.0], 2).collect::<Vec<_>>(), [1, 1]);
        assert_eq!(assign_layers(&[0.0, 0.0], 4).collect::<Vec<_>>(), [0, 0, 1, 1]);
    }
}
