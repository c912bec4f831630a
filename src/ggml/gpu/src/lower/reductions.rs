//! Operators that reduce each row: norms, softmax and sums.

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::{CountEqual, GroupNorm, Norm, SoftMax};

use super::{Lowering, Output};
use crate::{Call, View};

/// Up to here an f32 counts exactly.
const MAX_EXACT_COUNT: usize = 1 << 24;

impl Lowering<'_> {
    /// The size of a group that walks a row. There are few sizes, since each is another kernel to compile.
    pub fn threads_for_row(&self, len: usize) -> usize {
        let threads: usize = match len {
            ..=128 => 32,
            129..=1024 => 128,
            1025..=8192 => 512,
            _ => 1024,
        };
        threads.clamp(self.limits.subgroup, self.limits.threads)
    }

    /// Adds a launch with a group for each row.
    fn each_row(&mut self, call: Call, rows: View) -> Option<()> {
        self.push(call.groups(rows.n_rows(), self.threads_for_row(rows.ne[0])))
    }

    /// `variant` is the kernel's flag, and without one it is RMS norm.
    pub(super) fn norm(&mut self, op: Norm<Tensor>, variant: Option<&str>, output: &Output) -> Option<()> {
        self.norm_rows(self.view(op.a)?, op.eps, variant, output)
    }

    pub(super) fn norm_rows(&mut self, rows: View, eps: f32, variant: Option<&str>, output: &Output) -> Option<()> {
        let mut call = output.attach(Call::new("norm.c")).reads("ROWS", rows).float("eps", eps);
        if let Some(variant) = variant {
            call = call.flag(variant);
        }
        self.each_row(call, rows)?;
        if output.view.ne[0].is_multiple_of(32) {
            self.quantizable = Some(output.view);
        }
        Some(())
    }

    pub(super) fn group_norm(&mut self, op: GroupNorm<Tensor>, output: &Output) -> Option<()> {
        let images = self.view(op.a)?;
        let [width, height, n_channels, n_images] = images.ne;
        let channels_per_group = n_channels.div_ceil(op.n_groups.max(1));
        let n_groups = n_channels.div_ceil(channels_per_group);
        let call = output
            .attach(Call::new("norm.c"))
            .reads("ROWS", images)
            .flag("GROUP_NORM")
            .flag("SUBTRACTS_MEAN")
            .float("eps", op.eps)
            .uint("channels_per_group", channels_per_group)
            .uint("n_groups", n_groups)
            .groups(n_groups * n_images, self.threads_for_row(width * height * channels_per_group))
            .only_if(images.n_elements() < 1 << 31);
        self.push(call)
    }

    pub(super) fn soft_max(&mut self, op: SoftMax<Tensor>, result: View) -> Option<()> {
        let scores = self.view(op.scores)?;
        let call = Call::new("soft_max.c")
            .reads("SCORES", scores)
            .writes("RESULT", result)
            .may_read("MASK", self.optional_view(op.mask)?, ggml_type::F32)
            .may_read("SINKS", self.optional_view(op.sinks)?, ggml_type::F32)
            .float("scale", op.scale)
            .float("max_bias", op.max_bias);
        self.each_row(call, scores)
    }

    pub(super) fn count_equal(&mut self, op: CountEqual<Tensor>, result: View) -> Option<()> {
        let n_elements = op.a.n_elements();
        let call = Call::new("sum_rows.c")
            .flag("COUNT_EQUAL")
            .reads_indices("ROWS", self.view(op.a)?)
            .reads_indices("OTHERS", self.view(op.b)?)
            .writes_raw("RESULT", result)
            .groups(1, self.threads_for_row(n_elements))
            .only_if(n_elements <= MAX_EXACT_COUNT);
        self.push(call)
    }

    pub(super) fn argmax(&mut self, rows: View, result: View) -> Option<()> {
        self.each_row(row_reduction("ARGMAX", rows, result).only_if(rows.ne[0] <= MAX_EXACT_COUNT), rows)
    }

    pub(super) fn cumsum(&mut self, rows: View, result: View) -> Option<()> {
        self.each_row(row_reduction("CUMSUM", rows, result), rows)
    }

    pub(super) fn sum_rows(&mut self, rows: View, result: View, divisor: usize) -> Option<()> {
        self.each_row(row_reduction("SUM", rows, result).float("divisor", divisor as f32), rows)
    }

    pub(super) fn sum(&mut self, rows: View, result: View) -> Option<()> {
        let [_, ne1, ne2, ne3] = rows.ne;
        let sums = self.scratch(ggml_type::F32, [1, ne1, ne2, ne3]);
        self.sum_rows(rows, sums, 1)?;
        self.sum_rows(sums.reshaped([sums.n_elements(), 1, 1, 1]), result, 1)
    }
}

fn row_reduction(variant: &str, rows: View, result: View) -> Call {
    Call::new("sum_rows.c").flag(variant).reads("ROWS", rows).writes("RESULT", result)
}
