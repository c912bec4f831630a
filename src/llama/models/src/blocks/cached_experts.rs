//! Computing experts whose matrices lie in host memory from a device's cache of them.

use ggml_client::{Clock, Device, Stored, Tensor};

use super::FeedForward;
use crate::{GraphBuilder, Weight};

/// What the runtime offers for one layer's experts.
pub struct CachedExperts<'a> {
    pub layer: usize,
    pub device: Device,
    /// `[1, experts]`, in host memory: each expert's slot. The runtime fills the cache when the device asks for it.
    pub slots: &'a Stored,
    pub misses: Option<Misses<'a>>,
}

/// The experts that are left to the CPU. On the device they have slots of zeros.
pub struct Misses<'a> {
    pub cpu: Device,
    /// The chosen experts again, with -1 for those that the device computes.
    pub ids: &'a Stored,
    /// For the start and the end of the CPU's work.
    pub clocks: Option<&'a [Clock; 2]>,
}

/// The experts that each entry goes through, `[used, entries]`, and where their matrices are read.
#[derive(Clone, Copy)]
pub struct Chosen<'g> {
    pub ids: Tensor<'g>,
    /// What picks the matrices.
    picks: Tensor<'g>,
    is_cached: bool,
    device: Option<Device>,
}

impl<'g> From<Tensor<'g>> for Chosen<'g> {
    fn from(ids: Tensor<'g>) -> Self {
        Self { ids, picks: ids, is_cached: false, device: None }
    }
}

impl<'g> Chosen<'g> {
    /// A weight of the experts, or what stands for it on the device.
    pub(super) fn weight(self, pass: &GraphBuilder<'g>, weight: Weight) -> Tensor<'g> {
        let twin = self.is_cached.then(|| pass.host.cached_weight(weight)).flatten();
        twin.map_or_else(|| pass.weight(weight), |twin| pass.graph.import(twin))
    }

    pub(super) fn product(self, pass: &GraphBuilder<'g>, matrices: Weight, x: Tensor<'g>) -> Tensor<'g> {
        let product = self.weight(pass, matrices).mul_mat_id(x, self.picks);
        self.device.map_or(product, |device| product.pin(device))
    }
}

impl CachedExperts<'_> {
    /// `None` if the device cannot look them up, or has done so before in this graph: the table is sent only once.
    fn look_up<'g>(&self, pass: &GraphBuilder<'g>, ids: Tensor<'g>) -> Option<Chosen<'g>> {
        let slots = pass.graph.import(self.slots).get_rows(ids.reshape([ids.n_elements()]));
        let first = pass.shared(format_args!("ffn_moe_slots-{}", self.layer), || slots);
        (first.as_ptr() == slots.as_ptr() && self.device.supports(slots)).then(|| {
            let picks = slots.pin(self.device).emit().reshape(ids.shape());
            Chosen { ids, picks, is_cached: true, device: Some(self.device) }
        })
    }
}

impl FeedForward {
    /// Each entry of `x`, `[width, 1 or used, entries]`, through the experts that `ids` name.
    pub fn through<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, ids: Tensor<'g>) -> Tensor<'g> {
        let cache = pass.host.cached_experts(self.down.weight, [ids.dim(0), ids.dim(1)]);
        let cached = cache.as_ref().and_then(|cache| {
            // The input comes before the lookup, so that the CPU can have it while the device is busy with the experts.
            x.emit();
            cache.look_up(pass, ids)
        });
        let (Some(cache), Some(cached)) = (cache, cached) else { return self.apply(pass, x, Some(ids)) };

        let hidden = self.hidden(pass, x, Some(cached));
        let mut sum = self.down.product(pass, hidden, Some(cached)).emit();
        if let Some(Misses { cpu, ids: missed, clocks }) = cache.misses {
            let timed = |it: Tensor<'g>, at: usize| clocks.map_or(it, |clocks| it.passing(&clocks[at]).pin(cpu).emit());
            let picks = timed(pass.graph.import(missed).narrow(0, 0, ids.n_elements()), 0).reshape(ids.shape());
            let missed = Some(Chosen { ids, picks, is_cached: false, device: Some(cpu) });
            let rest = timed(self.down.product(pass, self.hidden(pass, x, missed), missed), 1);
            sum = (sum + rest).pin(cache.device).emit();
        }
        pass.name(self.down.adjust(pass, hidden, Some(cached), sum), "ffn_moe_down")
    }
}
