//! Operators on several residual streams, `[width, streams, tokens]`.

use crate::Tensor;

impl Tensor<'_> {
    /// For each row of 24, a doubly stochastic `[4, 4]` made from its last 16 by so many rounds of Sinkhorn's method.
    /// They are first multiplied by the last of the three `scale`s, and added to their part of `base`.
    pub fn stream_mixing(self, scale: Self, base: Self, epsilon: f32, rounds: i32) -> Self {
        let fits =
            [self.shape(), scale.shape(), base.shape()] == [[24, self.dim(1), 1, 1], [3, 1, 1, 1], [24, 1, 1, 1]];
        self.require(fits && rounds > 0, "stream_mixing", &[scale, base]);
        let [x, scale, base] = [self, scale, base].map(|it| it.real_rows("stream_mixing"));
        node!(self, ggml_dsv4_hc_comb(x.raw, scale.raw, base.raw, epsilon, rounds))
    }

    /// The sum of the streams, with `weights` of `[streams, tokens]`.
    pub fn weigh_streams(self, weights: Self) -> Self {
        let [_, streams, tokens, rest] = self.shape();
        self.require(rest == 1 && weights.shape() == [streams, tokens, 1, 1], "weigh_streams", &[weights]);
        let [x, weights] = [self, weights].map(|it| it.real_rows("weigh_streams"));
        node!(self, ggml_dsv4_hc_pre(x.raw, weights.raw))
    }

    /// The mean of the streams, with each element weighed by the sigmoid of its gate.
    pub fn gate_streams(self, gates: Self) -> Self {
        self.require(self.dim(3) == 1 && gates.shape() == self.shape(), "gate_streams", &[gates]);
        let [x, gates] = [self, gates].map(|it| it.real_rows("gate_streams"));
        node!(self, ggml_dsv4_hc_pre_gated(x.raw, gates.raw, (self.dim(1) as f32).recip()))
    }

    /// Gives each stream its share of `x`. `mixing`, which is `[to, from, tokens]`, mixes the streams first.
    pub fn add_to_streams(self, x: Self, shares: Self, mixing: Option<Self>) -> Self {
        let [width, streams, tokens, rest] = self.shape();
        let fits = [x.shape(), shares.shape()] == [[width, tokens, 1, 1], [streams, tokens, 1, 1]]
            && mixing.is_none_or(|it| it.shape() == [streams, streams, tokens, 1]);
        self.require(fits && rest == 1, "add_to_streams", &[x, shares]);
        let [all, x, shares] = [self, x, shares].map(|it| it.real_rows("add_to_streams"));
        let mixing = mixing.map(|it| it.real_rows("add_to_streams").raw);
        node!(self, ggml_dsv4_hc_post(x.raw, all.raw, shares.raw, mixing))
    }
}
