//! The KQ mask, and the other inputs that tell an attention node which keys each query sees, and from how far.

use std::fmt;
use std::ops::Range;

use ggml_client::{Element, Tensor, f16};

use crate::{BatchToken, Columns, GraphBuilder, InputSource, NonCausalLayers, Position, Span, Swa, SwaAnchor};

/// Which tokens of one sequence are hidden from each other, where there is no KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// Questions that are packed after one shared state, in layers without SWA.
    Questions,
    /// Media embeddings do not see text.
    TextFromMedia,
    /// Neither text nor media sees the other.
    Kinds,
}

impl Barrier {
    fn hides(self, query: &BatchToken, key: &BatchToken) -> bool {
        match self {
            Self::Questions => ![0, query.decision_group].contains(&key.decision_group),
            Self::TextFromMedia => query.token.is_none() && key.token.is_some(),
            Self::Kinds => query.token.is_some() != key.token.is_some(),
        }
    }
}

/// The queries of one attention node, and where their keys come from.
#[derive(Clone, Copy)]
pub(super) struct MaskSpec {
    pub span: Span,
    /// `None` if the keys are the ubatch's own.
    pub cache: Option<usize>,
    pub swa: Option<Swa>,
    /// Whatever the context says.
    always_causal: bool,
    anchor: SwaAnchor,
    pub barrier: Barrier,
}

/// A part of the inputs' names, which differs between masks that cannot share them.
impl fmt::Display for MaskSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cache_suffix = if self.cache.is_some() { "" } else { "_uncached" };
        let swa_suffix = if self.swa.is_some() { "_swa" } else { "" };
        write!(formatter, "{cache_suffix}{swa_suffix}_{}_{}", self.barrier as u8, self.span.queries.first)
    }
}

/// The keys that one query sees, in order.
struct VisibleKeys<'a> {
    positions: &'a [Position],
    columns: VisibleColumns<'a>,
}

enum VisibleColumns<'a> {
    From(usize),
    Scattered(&'a [u32]),
}

impl VisibleKeys<'_> {
    fn iter(&self) -> impl Iterator<Item = (usize, Position)> {
        self.positions.iter().enumerate().map(|(at, &position)| match self.columns {
            VisibleColumns::From(first) => (first + at, position),
            VisibleColumns::Scattered(cells) => (cells[at] as usize, position),
        })
    }
}

impl MaskSpec {
    pub fn new(builder: &GraphBuilder<'_>, span: Span, cache: Option<usize>, swa: Option<Swa>) -> Self {
        let always_causal = match builder.traits.non_causal_layers {
            NonCausalLayers::All => false,
            NonCausalLayers::Swa => swa.is_none(),
            NonCausalLayers::Full => swa.is_some(),
            NonCausalLayers::None => true,
        };
        Self { span, cache, swa, always_causal, anchor: builder.traits.swa_anchor, barrier: Barrier::Questions }
    }

    fn shape(&self) -> [usize; 4] {
        [self.span.n_kv, self.span.queries.n_seq_tokens, 1, self.span.queries.n_seqs]
    }

    /// `first` is the first token of the query's sequence in the ubatch.
    fn visible(&self, positions: &[Position], [first, query]: [&BatchToken; 2], causal: bool) -> Range<usize> {
        let position = if self.anchor == SwaAnchor::Block { first } else { query }.position();
        let Range { mut start, end } =
            self.swa.map_or(0..positions.len(), |it| it.visible_range(positions, position.pos.into()));
        if self.anchor == SwaAnchor::QueryAndBlock && !causal {
            start = start.min(positions.partition_point(|&key| key < first.position()));
        }
        let past = if causal { positions.partition_point(|&key| key <= position) } else { end };
        start..end.min(past).max(start)
    }

    /// Visits each query with its row of an input in the mask's shape.
    fn each_row<T>(
        &self,
        source: &InputSource<'_>,
        out: &mut [T],
        mut visit: impl FnMut(&[BatchToken], &BatchToken, VisibleKeys<'_>, &mut [T]),
    ) {
        let mut rows = out.chunks_exact_mut(self.span.n_kv);
        for range in self.span.queries.seq_ranges() {
            let tokens = &source.ubatch.tokens[range];
            let own: Vec<Position> =
                if self.cache.is_none() { tokens.iter().map(BatchToken::position).collect() } else { Vec::new() };
            let mut first = &tokens[0];
            for (query, row) in tokens.iter().zip(&mut rows) {
                first = if first.seq_id() == query.seq_id() { first } else { query };
                let history = self.cache.map(|cache| source.memory.history(cache, query.seq_id()));
                let positions = history.map_or(&own[..], |history| history.positions);
                let seen = self.visible(positions, [first, query], source.causal || self.always_causal);
                let columns = match (history, self.span.columns) {
                    (Some(history), Columns::Listed) => {
                        let (n_skipped, n_padding) = history.listing(self.swa, tokens[0].positions[0]);
                        VisibleColumns::From(n_padding + seen.start - n_skipped)
                    }
                    (Some(history), _) if !history.is_contiguous => {
                        VisibleColumns::Scattered(&history.cells[seen.clone()])
                    }
                    _ => VisibleColumns::From(seen.start),
                };
                visit(tokens, query, VisibleKeys { positions: &positions[seen], columns }, row);
            }
        }
    }

    /// 0 for a key that is seen, or under ALiBi minus its distance, and minus infinity for any other.
    pub fn mask<'g>(self, builder: &GraphBuilder<'g>, is_f16: bool, alibi: bool) -> Tensor<'g> {
        if is_f16 { self.typed_mask(builder, alibi, f16::from_f32) } else { self.typed_mask(builder, alibi, f32::from) }
    }

    fn typed_mask<'g, T: Element>(self, builder: &GraphBuilder<'g>, alibi: bool, convert: fn(f32) -> T) -> Tensor<'g> {
        let name = format_args!("attn_inp_kq_mask{self}_{}{}", T::TYPE, if alibi { "_alibi" } else { "" });
        builder.input(name, self.shape(), move |source, out| {
            let visible = convert(0.0);
            let hidden_value = convert(f32::NEG_INFINITY);
            self.each_row(source, out, |tokens, query, seen, row| {
                row.fill(hidden_value);
                match seen.columns {
                    _ if alibi => {
                        let penalty = |key: Position| convert(-(key.pos.abs_diff(query.positions[0]) as f32));
                        for (column, key) in seen.iter() {
                            row[column] = penalty(key);
                        }
                    }
                    VisibleColumns::From(first) => row[first..][..seen.positions.len()].fill(visible),
                    VisibleColumns::Scattered(cells) => {
                        for &cell in cells {
                            row[cell as usize] = visible;
                        }
                    }
                }
                let asks = query.decision_group != 0 && self.swa.is_none();
                if self.cache.is_none() && (asks || self.barrier != Barrier::Questions) {
                    let hidden = row.iter_mut().zip(tokens).filter(|(_, key)| self.barrier.hides(query, key));
                    for (column, _) in hidden {
                        *column = hidden_value;
                    }
                }
            });
        })
    }

    /// An input in the mask's shape: for each key that is seen, a function of its position less the query's.
    pub fn by_distance<'g>(
        self,
        builder: &GraphBuilder<'g>,
        name: &str,
        value: impl Fn(i32) -> i32 + Send + 'static,
    ) -> Tensor<'g> {
        builder.input(format_args!("{name}{self}"), self.shape(), move |source, out| {
            self.each_row(source, out, |_, query, seen, row| {
                row.fill(0);
                for (column, key) in seen.iter() {
                    row[column] = value(key.pos - query.positions[0]);
                }
            });
        })
    }

    /// For [`Columns::Listed`]: the cell behind each column of each sequence, or -1.
    pub fn rows<'g>(self, builder: &GraphBuilder<'g>) -> Option<Tensor<'g>> {
        self.list(builder, "attn_inp_kv_rows", [self.span.n_kv, self.span.queries.n_seqs], |_| -1)
    }

    /// The same as one row of indices, in which an empty column names the sequence's first key.
    pub fn cells_to_gather<'g>(self, builder: &GraphBuilder<'g>) -> Option<Tensor<'g>> {
        self.list(builder, "attn_inp_kv_cells", [self.span.n_kv * self.span.queries.n_seqs, 1], |first| first)
    }

    /// `padding` is given a sequence's first cell.
    fn list<'g>(
        self,
        builder: &GraphBuilder<'g>,
        name: &str,
        shape: [usize; 2],
        padding: fn(i32) -> i32,
    ) -> Option<Tensor<'g>> {
        let Span { queries, columns, n_kv } = self.span;
        let cache = self.cache?;
        let fill = move |source: &InputSource<'_>, out: &mut [i32]| {
            for (range, list) in queries.seq_ranges().zip(out.chunks_exact_mut(n_kv)) {
                let first = &source.ubatch.tokens[range.start];
                let history = source.memory.history(cache, first.seq_id());
                let (n_skipped, n_padding) = history.listing(self.swa, first.positions[0]);
                let row_of = |cell: u32| (history.stream_start + cell as usize) as i32;
                list.fill(padding(history.cells.get(n_skipped).map_or(0, |&cell| row_of(cell))));
                for (row, &cell) in list[n_padding..].iter_mut().zip(&history.cells[n_skipped..]) {
                    *row = row_of(cell);
                }
            }
        };
        (columns == Columns::Listed).then(|| builder.input(format_args!("{name}{self}"), shape, fill))
    }
}

/// A mask that shows each token the encoder's rows for its own sequences.
pub(super) fn cross_mask<'g>(builder: &GraphBuilder<'g>) -> Tensor<'g> {
    let n_encoded = builder.key.n_encoded;
    builder.input("attn_inp_cross_mask", [n_encoded, builder.n_tokens()], move |source, out| {
        for (query, row) in source.ubatch.tokens.iter().zip(out.chunks_exact_mut(n_encoded)) {
            for (column, &owners) in row.iter_mut().zip(&source.encoded.seq_ids) {
                *column = if owners.intersection(query.seq_ids).is_empty() { f16::NEG_INFINITY } else { f16::ZERO };
            }
        }
    })
}
