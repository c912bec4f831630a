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
    /// Spreads each matrix's rows too, where the back end can.
    Rows,
    /// Every device works on a slice of every layer.
    Tensors,
}

pub struct DeviceParams {
    /// `None` for every GPU.
    pub devices: Option<Vec<Device>>,
    pub split_mode: SplitMode,
    /// Each device's share of the layers. If all are 0, shares follow free memory.
    pub shares: Vec<f32>,
    /// How many layers go to devices, counting back from the output.
    pub n_offloaded: usize,
    /// Lets the CPU keep weights in a layout of its own.
    pub repack: bool,
    /// Lets weights that stay on the host lie in memory that a device reaches quickly.
    pub pin: bool,
}

pub(crate) struct Devices {
    pub cpu: Device,
    pub accelerators: Vec<Device>,
    pub split_mode: SplitMode,
    shares: Vec<f32>,
    has_overrides: bool,
    /// For each block, and then for the output.
    homes: Vec<Device>,
}

/// Servers come first, since the output then stays on this machine. An integrated GPU serves only if no other does.
fn all_gpus() -> Vec<Device> {
    let is_remote = |device: &Device| device.registry().is_some_and(|registry| registry.name() == "RPC");
    let (mut chosen, local): (Vec<_>, Vec<_>) = Device::of_kind(Kind::GPU).partition(is_remote);
    let mut seen = std::collections::HashSet::new();
    chosen.extend(local.iter().filter(|device| device.properties().id.is_none_or(|id| seen.insert(id))));
    if local.is_empty() {
        let back_end = Device::of_kind(Kind::IGPU).next().and_then(Device::registry);
        chosen.extend(Device::of_kind(Kind::IGPU).filter(|device| device.registry() == back_end));
    }
    chosen
}

/// For each of `count` layers in order, the index of the share that it falls in.
fn deal(shares: &[f32], count: usize) -> impl Iterator<Item = usize> {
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
    pub fn choose(load: &LoadParams, definition: &Definition, n_blocks: usize) -> Result<Self> {
        let (params, has_overrides) = (&load.devices, !load.overrides.is_empty());
        let cpu = Device::cpu().context("no CPU back end is loaded: call ggml_backend_load_all first")?;
        let mut accelerators = params.devices.clone().unwrap_or_else(all_gpus);
        if let SplitMode::Single(index) = params.split_mode {
            let count = accelerators.len();
            ensure!(count == 0 || (index as i64) < count as i64, "main_gpu is {index}, and there are {count} devices");
            accelerators = accelerators.get(index as usize).into_iter().copied().collect();
        }
        let mut shares: Vec<f32> = Vec::new();
        for device in &accelerators {
            let mut about = device.properties();
            let (id, free) = (about.id.as_deref().unwrap_or("unknown id"), about.free_bytes >> 20);
            log::info!("llama: using device {device} ({}) ({id}) - {free} MiB free", about.description);
            if about.total_bytes == 0 {
                about = cpu.properties();
            }
            shares.push(about.free_bytes as f32);
        }
        ensure!(
            params.shares.iter().all(|&share| share >= 0.0 && share.is_finite()),
            "a share in tensor_split is negative"
        );
        if params.shares.iter().take(shares.len()).any(|&share| share > 0.0) {
            shares
                .iter_mut()
                .enumerate()
                .for_each(|(at, share)| *share = params.shares.get(at).copied().unwrap_or(0.0));
        }

        if params.split_mode == SplitMode::Tensors && accelerators.len() > 1 {
            let combined = Device::combine(&accelerators, slicing::spreads(definition, n_blocks, &shares))?;
            (accelerators, shares) = (vec![combined], vec![1.0]);
        }

        let n_offloaded = if accelerators.is_empty() { 0 } else { params.n_offloaded.min(n_blocks + 1) };
        let mut homes = vec![cpu; n_blocks + 1 - n_offloaded];
        homes.extend(deal(&shares, n_offloaded).map(|index| accelerators[index]));
        if !accelerators.is_empty() {
            log::info!("llama: offloaded {n_offloaded}/{} layers to GPU", n_blocks + 1);
        }
        Ok(Self { cpu, accelerators, split_mode: params.split_mode, shares, has_overrides, homes })
    }

    pub fn home(&self, site: Site) -> Device {
        let last = self.homes.len() - 1;
        match site {
            Site::Input => self.cpu,
            Site::Layer(index) => self.homes[index.min(last - 1)],
            Site::Output => self.homes[last],
        }
    }

    pub fn n_blocks(&self) -> usize {
        self.homes.len() - 1
    }

    /// What a device's part of the layers is in proportion to.
    pub fn share(&self, device: Device) -> f32 {
        self.accelerators.iter().position(|&it| it == device).map_or(0.0, |index| self.shares[index])
    }

    /// Whether a micro-batch passes from device to device without coming back to the host, and each can queue work.
    pub fn form_pipeline(&self) -> bool {
        let queues = |device: &Device| matches!(device.properties().can, can if can.r#async && can.events);
        let is_spread = self.homes.iter().any(|&home| home != self.homes[0]);
        self.split_mode == SplitMode::Layers
            && is_spread
            && self.all_offloaded()
            && !self.has_overrides
            && self.accelerators.iter().all(queues)
    }

    /// Whether the CPU has no layer.
    pub fn all_offloaded(&self) -> bool {
        !self.homes.contains(&self.cpu)
    }

    /// Host memory that the first device reaches quickly.
    pub fn pinned(&self) -> Option<BufferType> {
        self.accelerators.iter().find_map(|device| device.host_buffer_type())
    }

    /// Memory that spreads a matrix's rows over the devices of `device`'s back end, if that is wanted.
    pub fn row_split(&self, device: Device) -> Option<BufferType> {
        (self.split_mode == SplitMode::Rows).then(|| device.split_buffer_type(&self.shares)).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_dealt_in_proportion() {
        assert_eq!(deal(&[3.0, 1.0], 8).collect::<Vec<_>>(), [0, 0, 0, 0, 0, 0, 1, 1]);
        assert_eq!(deal(&[0.0, 1.0, 0.0], 2).collect::<Vec<_>>(), [1, 1]);
        assert_eq!(deal(&[0.0, 0.0], 4).collect::<Vec<_>>(), [0, 0, 1, 1]);
    }
}
