//! The MoE cache: experts whose matrices are in host memory are computed from a device's cache of them.

use ggml_client::{Clock, Device, Stored, Tensor};

use super::FeedForward;
use crate::{GraphBuilder, Weight};

/// What the runtime offers for one layer's experts.
pub struct CachedExperts<'a> {
    pub layer: usize,
    pub device: Device,
    /// `[1, n_expert]`, in host memory: each expert's slot. The runtime fills the cache when the device asks for it.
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

/// The experts that each token goes through, `[n_expert_used, n_tokens]`, and where their matrices are read.
#[derive(Clone, Copy)]
pub struct ExpertIds<'g> {
    pub ids: Tensor<'g>,
    /// What picks the matrices.
    picks: Tensor<'g>,
    is_cached: bool,
    device: Option<Device>,
}

impl<'g> From<Tensor<'g>> for ExpertIds<'g> {
    fn from(ids: Tensor<'g>) -> Self {
        Self { ids, picks: ids, is_cached: false, device: None }
    }
}

impl<'g> ExpertIds<'g> {
    /// A weight of the experts, or what stands for it on the device.
    pub(super) fn weight(self, builder: &GraphBuilder<'g>, weight: Weight) -> Tensor<'g> {
        let twin = self.is_cached.then(|| builder.host.cached_weight(weight)).flatten();
        twin.map_or_else(|| builder.weight(weight), |twin| builder.graph.import(twin))
    }

    pub(super) fn mul_mat(self, builder: &GraphBuilder<'g>, matrices: Weight, x: Tensor<'g>) -> Tensor<'g> {
        let mul_mat = self.weight(builder, matrices).mul_mat_id(x, self.picks);
        self.device.map_or(mul_mat, |device| mul_mat.pin(device))
    }
}

impl CachedExperts<'_> {
    /// `None` if the device cannot look them up, or has done so before in this graph: the table is sent only once.
    fn look_up<'g>(&self, builder: &GraphBuilder<'g>, ids: Tensor<'g>) -> Option<ExpertIds<'g>> {
        let slots = builder.graph.import(self.slots).get_rows(ids.reshape([ids.n_elements()]));
        let first = builder.once(format_args!("ffn_moe_slots-{}", self.layer), || slots);
        (first.as_ptr() == slots.as_ptr() && self.device.supports(slots)).then(|| {
            let picks = slots.pin(self.device).emit().reshape(ids.shape());
            ExpertIds { ids, picks, is_cached: true, device: Some(self.device) }
        })
    }
}

impl FeedForward {
    /// Each token of `x`, `[n_embd, 1 or n_expert_used, n_tokens]`, through the experts that `ids` name.
    pub fn apply_experts<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, ids: Tensor<'g>) -> Tensor<'g> {
        let cache = builder.host.cached_experts(self.down.weight, [ids.dim(0), ids.dim(1)]);
        let cached = cache.as_ref().and_then(|cache| {
            // The input comes before the lookup, so that the CPU can have it while the device is busy with the experts.
            x.emit();
            cache.look_up(builder, ids)
        });
        let (Some(cache), Some(cached)) = (cache, cached) else { return self.apply(builder, x, Some(ids)) };

        let hidden = self.hidden(builder, x, Some(cached));
        let mut sum = self.down.mul_mat(builder, hidden, Some(cached)).emit();
        if let Some(Misses { cpu, ids: missed, clocks }) = cache.misses {
            let timed = |it: Tensor<'g>, at: usize| clocks.map_or(it, |clocks| it.passing(&clocks[at]).pin(cpu).emit());
            let picks = timed(builder.graph.import(missed).narrow(0, 0, ids.n_elements()), 0).reshape(ids.shape());
            let missed = Some(ExpertIds { ids, picks, is_cached: false, device: Some(cpu) });
            let rest = timed(self.down.mul_mat(builder, self.hidden(builder, x, missed), missed), 1);
            sum = (sum + rest).pin(cache.device).emit();
        }
        builder.name(self.down.adjust(builder, hidden, Some(cached), sum), "ffn_moe_down")
    }
}
