//! Convolutions within one ubatch, which keep nothing for the next.

use std::ops::RangeInclusive;

use ggml_client::Tensor;

use super::Route;
use crate::GraphBuilder;

/// `[channels, offsets, n_tokens]`: the rows at these offsets from each token in its sequence, or zeros. With
/// `media_apart`, an embedding does not see the text tokens after it.
pub fn neighbours<'g>(
    builder: &GraphBuilder<'g>,
    x: Tensor<'g>,
    offsets: RangeInclusive<isize>,
    media_apart: bool,
) -> Tensor<'g> {
    let count = offsets.clone().count();
    let n_tokens = x.dim(1);
    let name = format!("inp_neighbours_{offsets:?}");
    let rows = builder.input(name, [count * n_tokens], move |source, out| {
        let tokens = &source.ubatch.tokens;
        for (at, rows) in out.chunks_exact_mut(count).enumerate() {
            for (row, offset) in rows.iter_mut().zip(offsets.clone()) {
                let hidden = |other: usize| {
                    media_apart && offset > 0 && tokens[at].token.is_none() && tokens[other].token.is_some()
                };
                let near = |&other: &usize| {
                    other < n_tokens && tokens[other].seq_id() == tokens[at].seq_id() && !hidden(other)
                };
                *row = at.checked_add_signed(offset).filter(near).unwrap_or(n_tokens) as i32;
            }
        }
    });
    x.contiguous().pad([0, 1, 0, 0]).get_rows(rows).unflatten(1, count)
}

/// A depthwise convolution, with a kernel `[d_conv, channels]` that is centred on the token.
pub fn depthwise<'g>(builder: &GraphBuilder<'g>, x: Tensor<'g>, kernel: Tensor<'g>, media_apart: bool) -> Tensor<'g> {
    let d_conv = kernel.dim(0);
    let before = (kernel.dim(0) as isize - 1) / 2;
    let kernel = kernel.cast(x.ty()).reshape([d_conv, x.dim(0)]).transpose().cont();
    Route::sum(neighbours(builder, x, -before..=d_conv as isize - 1 - before, media_apart) * kernel)
}
