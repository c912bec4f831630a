//! The inputs that tell an attention node which keys each query sees, and from how far.

use std::fmt;
use std::ops::Range;

use ggml_client::{Element, Tensor, f16};

use crate::{BatchToken, Columns, GraphBuilder, InputSource, NonCausalLayers, Position, Span, Swa, SwaAnchor};

/// Which entries of one sequence are hidden from each other, where there is no cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// Questions that are packed after one shared state, in layers without a window.
    Questions,
    /// Tokens from vectors.
    TextFromMedia,
    /// Each of those kinds from the other.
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
pub(super) struct Sight {
    pub span: Span,
    /// `None` if the keys are the micro-batch's own.
    pub cache: Option<usize>,
    pub window: Option<Swa>,
    /// Whatever the context says.
    always_causal: bool,
    anchor: SwaAnchor,
    pub barrier: Barrier,
}

/// A part of inputs' names, which differs between sights that cannot share them.
impl fmt::Display for Sight {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kept = if self.cache.is_some() { "" } else { "_uncached" };
        let windowed = if self.window.is_some() { "_swa" } else { "" };
        write!(formatter, "{kept}{windowed}_{}_{}", self.barrier as u8, self.span.queries.first)
    }
}

/// The keys that one query sees, in order.
struct Seen<'a> {
    places: &'a [Position],
    columns: SeenColumns<'a>,
}

enum SeenColumns<'a> {
    From(usize),
    Scattered(&'a [u32]),
}

impl Seen<'_> {
    fn iter(&self) -> impl Iterator<Item = (usize, Position)> {
        self.places.iter().enumerate().map(|(at, &place)| match self.columns {
            SeenColumns::From(first) => (first + at, place),
            SeenColumns::Scattered(cells) => (cells[at] as usize, place),
        })
    }
}

impl Sight {
    pub fn new(pass: &GraphBuilder<'_>, span: Span, cache: Option<usize>, window: Option<Swa>) -> Self {
        let always_causal = match pass.traits.non_causal_layers {
            NonCausalLayers::All => false,
            NonCausalLayers::Swa => window.is_none(),
            NonCausalLayers::Full => window.is_some(),
            NonCausalLayers::None => true,
        };
        Self { span, cache, window, always_causal, anchor: pass.traits.swa_anchor, barrier: Barrier::Questions }
    }

    fn shape(&self) -> [usize; 4] {
        [self.span.n_kv, self.span.queries.n_seq_tokens, 1, self.span.queries.n_seqs]
    }

    /// `first` is the first entry of the query's sequence in the micro-batch.
    fn visible(&self, places: &[Position], [first, query]: [&BatchToken; 2], causal: bool) -> Range<usize> {
        let place = if self.anchor == SwaAnchor::Block { first } else { query }.position();
        let Range { mut start, end } =
            self.window.map_or(0..places.len(), |it| it.visible_range(places, place.pos.into()));
        if self.anchor == SwaAnchor::QueryAndBlock && !causal {
            start = start.min(places.partition_point(|&key| key < first.position()));
        }
        let past = if causal { places.partition_point(|&key| key <= place) } else { end };
        start..end.min(past).max(start)
    }

    /// Visits each query with its row of an input in the mask's shape.
    fn each_row<T>(
        &self,
        step: &InputSource<'_>,
        out: &mut [T],
        mut visit: impl FnMut(&[BatchToken], &BatchToken, Seen<'_>, &mut [T]),
    ) {
        let mut rows = out.chunks_exact_mut(self.span.n_kv);
        for slice in self.span.queries.seq_ranges() {
            let entries = &step.ubatch.tokens[slice];
            let own: Vec<Position> =
                entries.iter().filter(|_| self.cache.is_none()).map(BatchToken::position).collect();
            let mut first = &entries[0];
            for (query, row) in entries.iter().zip(&mut rows) {
                first = if first.seq_id() == query.seq_id() { first } else { query };
                let history = self.cache.map(|cache| step.memory.history(cache, query.seq_id()));
                let places = history.map_or(&own[..], |history| history.positions);
                let seen = self.visible(places, [first, query], step.causal || self.always_causal);
                let columns = match (history, self.span.columns) {
                    (Some(history), Columns::Listed) => {
                        let (skipped, lead) = history.listing(self.window, entries[0].positions[0]);
                        SeenColumns::From(lead + seen.start - skipped)
                    }
                    (Some(history), _) if !history.is_contiguous => {
                        SeenColumns::Scattered(&history.cells[seen.clone()])
                    }
                    _ => SeenColumns::From(seen.start),
                };
                visit(entries, query, Seen { places: &places[seen], columns }, row);
            }
        }
    }

    /// 0 for a key that is seen, or under ALiBi minus its distance, and minus infinity for any other.
    pub fn mask<'g>(self, pass: &GraphBuilder<'g>, half: bool, alibi: bool) -> Tensor<'g> {
        if half { self.typed_mask(pass, alibi, f16::from_f32) } else { self.typed_mask(pass, alibi, f32::from) }
    }

    fn typed_mask<'g, T: Element>(self, pass: &GraphBuilder<'g>, alibi: bool, convert: fn(f32) -> T) -> Tensor<'g> {
        let name = format_args!("attn_inp_kq_mask{self}_{}{}", T::TYPE, if alibi { "_alibi" } else { "" });
        pass.input(name, self.shape(), move |step, out| {
            let (open, closed) = (convert(0.0), convert(f32::NEG_INFINITY));
            self.each_row(step, out, |entries, query, seen, row| {
                row.fill(closed);
                match seen.columns {
                    _ if alibi => {
                        let penalty = |key: Position| convert(-(key.pos.abs_diff(query.positions[0]) as f32));
                        seen.iter().for_each(|(column, key)| row[column] = penalty(key));
                    }
                    SeenColumns::From(first) => row[first..][..seen.places.len()].fill(open),
                    SeenColumns::Scattered(cells) => cells.iter().for_each(|&cell| row[cell as usize] = open),
                }
                let asks = query.decision_group != 0 && self.window.is_none();
                if self.cache.is_none() && (asks || self.barrier != Barrier::Questions) {
                    let hidden = row.iter_mut().zip(entries).filter(|(_, key)| self.barrier.hides(query, key));
                    hidden.for_each(|(column, _)| *column = closed);
                }
            });
        })
    }

    /// An input in the mask's shape: for each key that is seen, a function of its position less the query's.
    pub fn by_distance<'g>(
        self,
        pass: &GraphBuilder<'g>,
        name: &str,
        value: impl Fn(i32) -> i32 + Send + 'static,
    ) -> Tensor<'g> {
        pass.input(format_args!("{name}{self}"), self.shape(), move |step, out| {
            self.each_row(step, out, |_, query, seen, row| {
                row.fill(0);
                seen.iter().for_each(|(column, key)| row[column] = value(key.pos - query.positions[0]));
            });
        })
    }

    /// For [`Columns::Listed`]: the cell behind each column of each slice, or -1.
    pub fn rows<'g>(self, pass: &GraphBuilder<'g>) -> Option<Tensor<'g>> {
        self.list(pass, "attn_inp_kv_rows", [self.span.n_kv, self.span.queries.n_seqs], |_| -1)
    }

    /// The same as one row of indices, in which an empty column names the slice's first key.
    pub fn cells_to_gather<'g>(self, pass: &GraphBuilder<'g>) -> Option<Tensor<'g>> {
        self.list(pass, "attn_inp_kv_cells", [self.span.n_kv * self.span.queries.n_seqs, 1], |first| first)
    }

    /// `padding` is given a slice's first cell.
    fn list<'g>(
        self,
        pass: &GraphBuilder<'g>,
        name: &str,
        shape: [usize; 2],
        padding: fn(i32) -> i32,
    ) -> Option<Tensor<'g>> {
        let (Span { queries, columns, n_kv: n_columns }, cache) = (self.span, self.cache?);
        let fill = move |step: &InputSource<'_>, out: &mut [i32]| {
            for (slice, list) in queries.seq_ranges().zip(out.chunks_exact_mut(n_columns)) {
                let first = &step.ubatch.tokens[slice.start];
                let history = step.memory.history(cache, first.seq_id());
                let (skipped, lead) = history.listing(self.window, first.positions[0]);
                let row_of = |cell: u32| (history.stream_start + cell as usize) as i32;
                list.fill(padding(history.cells.get(skipped).map_or(0, |&cell| row_of(cell))));
                for (row, &cell) in list[lead..].iter_mut().zip(&history.cells[skipped..]) {
                    *row = row_of(cell);
                }
            }
        };
        (columns == Columns::Listed).then(|| pass.input(format_args!("{name}{self}"), shape, fill))
    }
}

/// A mask that shows each entry the encoder's rows for its own sequences.
pub(super) fn cross_mask<'g>(pass: &GraphBuilder<'g>) -> Tensor<'g> {
    let n_encoded = pass.key.n_encoded;
    pass.input("attn_inp_cross_mask", [n_encoded, pass.n_tokens()], move |step, out| {
        for (query, row) in step.ubatch.tokens.iter().zip(out.chunks_exact_mut(n_encoded)) {
            for (column, &owners) in row.iter_mut().zip(&step.encoded.seq_ids) {
                *column = if owners.intersection(query.seq_ids).is_empty() { f16::NEG_INFINITY } else { f16::ZERO };
            }
        }
    })
}
