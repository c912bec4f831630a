//! Operators that reduce each row: norms, the softmax and sums.

use ggml_abi::{Tensor, ggml_op, ggml_type};

use super::Lowering;
use super::formula::Output;
use crate::launch::Call;
use crate::view::View;

/// Up to here a float counts exactly.
const MOST_COUNTED: usize = 1 << 24;

impl Lowering<'_> {
    /// The size of a group that walks a row. There are few, since each is another kernel to compile.
    pub(super) fn threads_for_row(&self, len: usize) -> usize {
        let threads: usize = match len {
            ..=128 => 32,
            129..=1024 => 128,
            1025..=8192 => 512,
            _ => 1024,
        };
        threads.clamp(self.limits.subgroup, self.limits.threads)
    }

    fn by_row(&self, call: Call, rows: View) -> Call {
        call.groups(rows.rows(), self.threads_for_row(rows.ne[0]))
    }

    pub(super) fn norm(&mut self, node: Tensor, output: &Output) -> Option<()> {
        let [rows] = self.operands(node)?;
        let call = output.attach(Call::new("norm.c")).reads("ROWS", rows);
        if node.op() == ggml_op::GROUP_NORM {
            let [width, height, channels, images] = rows.ne;
            let channels_each = channels.div_ceil(node.param::<usize>(0).max(1));
            let groups_each = channels.div_ceil(channels_each);
            let call = call.flag("GROUPED").flag("CENTRED").number("epsilon", node.param(1));
            let call = call.count("channels_each", channels_each).count("groups_each", groups_each);
            let call = call.groups(groups_each * images, self.threads_for_row(width * height * channels_each));
            return self.push(call.only_if(rows.len() < 1 << 31));
        }
        let call = call.number("epsilon", node.param(0)).when(node.op() == ggml_op::NORM, |call| call.flag("CENTRED"));
        self.push(self.by_row(call.when(node.op() == ggml_op::L2_NORM, |call| call.flag("BY_LENGTH")), rows))?;
        self.roundable = Some(output.view).filter(|result| result.ne[0].is_multiple_of(32));
        Some(())
    }

    pub(super) fn soft_max(&mut self, node: Tensor, result: View) -> Option<()> {
        let [scores] = self.operands(node)?;
        let call = Call::new("soft_max.c").reads("SCORES", scores).writes("RESULT", result);
        let call = call.may_read("MASK", self.optional(node, 1)?, ggml_type::F32);
        let call = call.may_read("SINKS", self.optional(node, 2)?, ggml_type::F32);
        self.push(self.by_row(call.number("scale", node.param(0)).number("max_bias", node.param(1)), scores))
    }

    pub(super) fn reduce(&mut self, node: Tensor, result: View) -> Option<()> {
        let ([rows], call) = (self.operands(node)?, Call::new("sums.c"));
        let call = match node.op() {
            ggml_op::SUM => return self.sum_all(rows, result),
            ggml_op::COUNT_EQUAL => {
                let call = call.flag("COUNT_EQUAL").reads_indices("ROWS", rows).only_if(rows.len() <= MOST_COUNTED);
                let call = call.reads_indices("OTHERS", self.view(node.src(1)?)?).writes_raw("RESULT", result);
                return self.push(call.groups(1, self.threads_for_row(rows.len())));
            }
            ggml_op::SUM_ROWS => return self.sum_rows(rows, result, 1),
            ggml_op::MEAN => return self.sum_rows(rows, result, rows.ne[0]),
            ggml_op::ARGMAX => call.flag("ARGMAX").only_if(rows.ne[0] <= MOST_COUNTED),
            _ => call.flag("CUMULATIVE"),
        };
        self.push(self.by_row(call.reads("ROWS", rows).writes("RESULT", result), rows))
    }

    fn sum_rows(&mut self, rows: View, result: View, divisor: usize) -> Option<()> {
        let call = Call::new("sums.c").flag("SUM").reads("ROWS", rows).writes("RESULT", result);
        self.push(self.by_row(call.number("divisor", divisor as f32), rows))
    }

    fn sum_all(&mut self, rows: View, result: View) -> Option<()> {
        let [_, n1, n2, n3] = rows.ne;
        let sums = self.scratch(ggml_type::F32, [1, n1, n2, n3]);
        self.sum_rows(rows, sums, 1)?;
        self.sum_rows(sums.reshaped([sums.len(), 1, 1, 1]), result, 1)
    }
}
