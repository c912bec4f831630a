//! The nodes that write to a layer's cache and read from it.

use ggml_client::{Stored, Tensor};

use crate::{Columns, GraphBuilder, KvView, Span};

impl KvView<'_> {
    /// Writes keys and values, both `[head size, heads, entries]`, to the entries' cells.
    pub(super) fn store<'g>(&self, pass: &GraphBuilder<'g>, keys: Tensor<'g>, values: Tensor<'g>) {
        self.store_rows(pass, self.keys, keys);
        match self.values {
            Some(target) if self.transposed => self.store_columns(pass, target, values),
            Some(target) => self.store_rows(pass, target, values),
            None => {}
        }
    }

    /// The entries' cells, with streams `stream_len` apart.
    pub(super) fn cells<'g>(&self, pass: &GraphBuilder<'g>, stream_len: usize) -> Tensor<'g> {
        let (cache, n_cells) = (self.cache, self.keys.shape()[1]);
        pass.input(format_args!("attn_inp_cells_{cache}_{stream_len}"), [pass.n_tokens()], move |step, out| {
            for (out, cell) in out.iter_mut().zip(step.memory.cells(cache)) {
                *out = (cell / n_cells * stream_len + cell % n_cells) as i64;
            }
        })
    }

    pub(super) fn store_rows<'g>(&self, pass: &GraphBuilder<'g>, target: &Stored, rows: Tensor<'g>) {
        let [width, n_cells, n_streams, _] = target.shape();
        let all_streams = pass.graph.import(target).reshape([width, n_cells * n_streams]);
        // llama.cpp's GPU backends fuse ROPE, VIEW and SET_ROWS, but not with a RESHAPE or nothing in the middle.
        let [_, _, entry, all] = rows.strides();
        let rows = match rows.is_contiguous() {
            true => rows.view([rows.dim(0) * rows.dim(1), rows.dim(2), 1, 1], [entry, all, all], 0),
            false => rows.flatten_rows(),
        };
        all_streams.set_rows(rows, self.cells(pass, n_cells)).emit();
    }

    /// Each element is a row of its own, and one index serves all of an entry's elements.
    fn store_columns<'g>(&self, pass: &GraphBuilder<'g>, target: &Stored, rows: Tensor<'g>) {
        let ([width, n_cells, n_streams, _], element) = (target.shape(), target.ty().block_bytes());
        let shape = [1, (n_streams - 1) * n_cells * width + n_cells, width, 1];
        let elements = pass.graph.import(target).view(shape, [element, n_cells * element, target.bytes()], 0);
        let values = rows.reshape([1, width, pass.n_tokens()]).permute([0, 2, 1, 3]);
        elements.set_rows(values, self.cells(pass, n_cells * width)).emit();
    }

    /// `[head size, columns, heads, slices]`, or with listed columns one slice of all the cells.
    pub(super) fn read<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        source: &Stored,
        head_size: usize,
        span: Span,
    ) -> Tensor<'g> {
        let source = pass.graph.import(source);
        let ([width, n_cells, n_streams, _], [_, cell, stream, _]) = (source.shape(), source.strides());
        let (first, n_columns, slices) = match span.columns {
            Columns::Cells { stream } => (stream, span.n_kv, span.queries.n_seqs),
            _ => (0, n_cells * n_streams, 1),
        };
        let head = source.ty().row_bytes(head_size);
        source.view([head_size, n_columns, width / head_size, slices], [cell, head, stream], first * stream)
    }

    /// Transposed values, as `[columns, head size, heads, slices]`.
    pub(super) fn read_transposed<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        source: &Stored,
        head_size: usize,
        span: Span,
    ) -> Tensor<'g> {
        let Columns::Cells { stream: first } = span.columns else {
            pass.graph.fail("transposed values cannot be listed")
        };
        let source = pass.graph.import(source);
        let ([width, n_cells, ..], [element, _, stream, _]) = (source.shape(), source.strides());
        let shape = [span.n_kv, head_size, width / head_size, span.queries.n_seqs];
        source.view(shape, [n_cells * element, head_size * n_cells * element, stream], first * stream)
    }
}
