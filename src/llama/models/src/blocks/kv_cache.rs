//! The nodes that write to a layer's KV cache and read from it.

use ggml_client::{Stored, Tensor};

use crate::{Columns, GraphBuilder, KvView, Span};

impl KvView<'_> {
    /// Writes keys and values, both `[head_dim, n_head, n_tokens]`, to the tokens' cells.
    pub(super) fn store<'g>(&self, builder: &GraphBuilder<'g>, keys: Tensor<'g>, values: Tensor<'g>) {
        self.store_rows(builder, self.keys, keys);
        match self.values {
            Some(target) if self.transposed => self.store_columns(builder, target, values),
            Some(target) => self.store_rows(builder, target, values),
            None => {}
        }
    }

    /// The tokens' cells, with KV-cache streams `stream_len` apart.
    pub(super) fn cells<'g>(&self, builder: &GraphBuilder<'g>, stream_len: usize) -> Tensor<'g> {
        let cache = self.cache;
        let n_cells = self.keys.shape()[1];
        builder.input(format_args!("attn_inp_cells_{cache}_{stream_len}"), [builder.n_tokens()], move |source, out| {
            for (out, cell) in out.iter_mut().zip(source.memory.cells(cache)) {
                *out = (cell / n_cells * stream_len + cell % n_cells) as i64;
            }
        })
    }

    pub(super) fn store_rows<'g>(&self, builder: &GraphBuilder<'g>, target: &Stored, rows: Tensor<'g>) {
        let [width, n_cells, n_streams, _] = target.shape();
        let all_streams = builder.graph.import(target).reshape([width, n_cells * n_streams]);
        // llama.cpp's GPU backends fuse ROPE, VIEW and SET_ROWS, but not with a RESHAPE or nothing in the middle.
        let [_, _, token_stride, all] = rows.strides();
        let rows = if rows.is_contiguous() {
            rows.view([rows.dim(0) * rows.dim(1), rows.dim(2), 1, 1], [token_stride, all, all], 0)
        } else {
            rows.flatten_rows()
        };
        all_streams.set_rows(rows, self.cells(builder, n_cells)).emit();
    }

    /// Each element is a row of its own, and one index serves all of a token's elements.
    fn store_columns<'g>(&self, builder: &GraphBuilder<'g>, target: &Stored, rows: Tensor<'g>) {
        let [width, n_cells, n_streams, _] = target.shape();
        let element = target.ty().block_bytes();
        let shape = [1, (n_streams - 1) * n_cells * width + n_cells, width, 1];
        let elements = builder.graph.import(target).view(shape, [element, n_cells * element, target.bytes()], 0);
        let values = rows.reshape([1, width, builder.n_tokens()]).permute([0, 2, 1, 3]);
        elements.set_rows(values, self.cells(builder, n_cells * width)).emit();
    }

    /// `[head_dim, n_kv, n_head_kv, n_seqs]`, or with listed columns all the cells as one sequence.
    pub(super) fn read<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        source: &Stored,
        head_dim: usize,
        span: Span,
    ) -> Tensor<'g> {
        let source = builder.graph.import(source);
        let [width, n_cells, n_streams, _] = source.shape();
        let [_, cell, stream, _] = source.strides();
        let (first, n_kv, n_seqs) = match span.columns {
            Columns::Cells { stream } => (stream, span.n_kv, span.queries.n_seqs),
            _ => (0, n_cells * n_streams, 1),
        };
        let head = source.ty().row_bytes(head_dim);
        source.view([head_dim, n_kv, width / head_dim, n_seqs], [cell, head, stream], first * stream)
    }

    /// Transposed values, as `[n_kv, head_dim, n_head, n_seqs]`.
    pub(super) fn read_transposed<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        source: &Stored,
        head_dim: usize,
        span: Span,
    ) -> Tensor<'g> {
        let Columns::Cells { stream: first } = span.columns else {
            builder.graph.fail("transposed values cannot be listed")
        };
        let source = builder.graph.import(source);
        let [width, n_cells, ..] = source.shape();
        let [element, _, stream, _] = source.strides();
        let shape = [span.n_kv, head_dim, width / head_dim, span.queries.n_seqs];
        source.view(shape, [n_cells * element, head_dim * n_cells * element, stream], first * stream)
    }
}
