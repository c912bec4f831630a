//! Convolutions within one micro-batch, which keep nothing for the next.

use std::ops::RangeInclusive;

use ggml_client::Tensor;

use super::Route;
use crate::GraphBuilder;

/// `[channels, offsets, entries]`: the rows that lie so far from each in its sequence, or zeros.
/// With `media_apart`, a vector has no tokens among its later neighbours.
pub fn neighbours<'g>(
    pass: &GraphBuilder<'g>,
    x: Tensor<'g>,
    offsets: RangeInclusive<isize>,
    media_apart: bool,
) -> Tensor<'g> {
    let (count, n, name) = (offsets.clone().count(), x.dim(1), format!("inp_neighbours_{offsets:?}"));
    let rows = pass.input(name, [count * n], move |step, out| {
        let entries = &step.ubatch.tokens;
        for (at, rows) in out.chunks_exact_mut(count).enumerate() {
            for (row, offset) in rows.iter_mut().zip(offsets.clone()) {
                let hidden = |other: usize| {
                    media_apart && offset > 0 && entries[at].token.is_none() && entries[other].token.is_some()
                };
                let near =
                    |&other: &usize| other < n && entries[other].seq_id() == entries[at].seq_id() && !hidden(other);
                *row = at.checked_add_signed(offset).filter(near).unwrap_or(n) as i32;
            }
        }
    });
    x.contiguous().pad([0, 1, 0, 0]).get_rows(rows).unflatten(1, count)
}

/// Convolves each channel by itself, with a kernel `[taps, channels]` that is centred on the entry.
pub fn depthwise<'g>(pass: &GraphBuilder<'g>, x: Tensor<'g>, kernel: Tensor<'g>, media_apart: bool) -> Tensor<'g> {
    let (taps, before) = (kernel.dim(0), (kernel.dim(0) as isize - 1) / 2);
    let kernel = kernel.cast(x.ty()).reshape([taps, x.dim(0)]).transpose().cont();
    Route::sum(neighbours(pass, x, -before..=taps as isize - 1 - before, media_apart) * kernel)
}
