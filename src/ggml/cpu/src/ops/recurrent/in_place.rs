//! A recurrent operator that advances its states in their table. A graph fetches them by `GET_ROWS` and stores them by
//! `SET_ROWS`, which in decode would pass over them three times.

use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag, ggml_type};
use ggml_ops::{GetRows, Op, SetRows};

use super::scan::{Scan, Shape};
use crate::ops::{self, Node};
use crate::plan::overlap;
use crate::threads::Workers;
use crate::view::{Row, View};

#[derive(Clone, Copy)]
pub struct InPlaceScan {
    /// `SSM_SCAN` has none, since it takes the table itself.
    get_rows: Option<Tensor>,
    scan: Tensor,
    pub set_rows: Tensor,
}

impl InPlaceScan {
    /// For supported nodes that follow each other. `None` unless they are a scan and what fetches and stores its states,
    /// and nothing else reads those.
    pub fn new(graph: Graph, get_rows: Option<Tensor>, scan: Tensor, set_rows: Tensor) -> Option<Self> {
        if set_rows.op() != ggml_op::SET_ROWS {
            return None;
        }
        let (shape, states) = Shape::of(&Op::decode(scan).ok()?)?;
        let is_table = |table: Tensor| {
            let is_aligned = table.data().cast::<f32>().is_aligned() && table.nb()[1].is_multiple_of(4);
            let has_states = table.ty() == ggml_type::F32 && table.ne()[0] == shape.state_len();
            has_states && is_aligned && table.is_matrix() && table.is_contiguous_rows() && !overlap(table, scan)
        };
        let other_operands = || scan.sources().filter(|&source| source != states);

        let SetRows { rows, ids, table } = SetRows::decode(set_rows).ok()?;
        let offset = 4 * shape.outputs_len();
        let stores_states = rows.view_src() == Some(scan)
            && rows.view_offs() == offset
            && rows.ty() == ggml_type::F32
            && rows.is_contiguous()
            && rows.ne()[1] == shape.n_seqs * shape.n_snapshots
            && shape.n_snapshots <= shape.n_tokens
            && is_table(table)
            && !overlap(ids, scan)
            && scan.sources().filter(|&source| source == states).count() == 1
            && other_operands().all(|operand| !overlap(operand, table))
            && is_only_reader(graph, set_rows, scan, offset);
        let fetches_states = |node: Tensor| {
            scan.op() != ggml_op::SSM_SCAN
                && states.owner() == node
                && states.n_bytes() == node.n_bytes()
                && GetRows::decode(node).is_ok_and(|op| is_table(op.table))
                && other_operands().all(|operand| operand.owner() != node)
                && is_only_reader(graph, scan, node, 0)
        };
        (stores_states && get_rows.is_none_or(fetches_states)).then_some(Self { get_rows, scan, set_rows })
    }

    pub fn nodes(self) -> impl Iterator<Item = Tensor> {
        self.get_rows.into_iter().chain([self.scan, self.set_rows])
    }

    /// # Safety
    /// The nodes' operands must be computed, in host memory that no other thread uses.
    pub unsafe fn compute(self, workers: &Workers) {
        const DECODES: &str = "a supported node decodes";
        let op = Op::decode(self.scan).expect(DECODES);
        // SAFETY: the caller has promised the operands, and `new` has checked that the tables lie apart from the result
        // and from the other operands.
        unsafe {
            let from = self.get_rows.map(|node| GetRows::decode(node).expect(DECODES));
            let from = from.map(|op| chosen_rows(View::new(op.table), View::new(op.ids)));
            let to = SetRows::decode(self.set_rows).expect(DECODES);
            let to = chosen_rows(View::new(to.table), View::new(to.ids));
            let node = Node::new(self.scan, workers);
            match Scan::new(&node, &op).redirected(from, to) {
                Some(scan) => super::advance(scan, &op),
                None => self.nodes().for_each(|node| ops::compute(&Node::new(node, workers))),
            }
        }
    }
}

fn chosen_rows<'a>(table: View<'a>, ids: View) -> Vec<Row<'a>> {
    (0..ids.ne[0]).map(|slot| table.row([ids.row([0; 3]).index(slot, table.ne[1]), 0, 0])).collect()
}

/// Whether only `reader` gets at a node's result, from byte `offset` on, through `tensor`: the node or a view of it.
fn is_only_reader(graph: Graph, reader: Tensor, tensor: Tensor, offset: usize) -> bool {
    if tensor.view_offs() + tensor.n_bytes() <= offset {
        return true;
    }
    let later = graph.nodes().iter().copied().skip_while(|&node| node != tensor);
    let uses = later.flat_map(|node| node.sources().filter(move |&source| source == tensor).map(move |_| node));
    let is_allowed =
        |user: Tensor| user == reader || user.op().is_empty() && is_only_reader(graph, reader, user, offset);
    // The count includes the uses in other splits of the graph.
    let count = graph.use_count(tensor);
    count > 0
        && !tensor.has_flag(ggml_tensor_flag::OUTPUT)
        && uses.take(count).filter(|&user| is_allowed(user)).count() == count
}
