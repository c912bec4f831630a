//! A matrix of weights, and its `mul_mat` with activations, one tile of rows at a time.

use std::ops::Range;
use std::sync::LazyLock;

use ggml_abi::ggml_type;
use ggml_quant::{Expansion, codebooks};
use ggml_simd::{
    Codebook, Kernels, MulMatKernels, PANEL_ROWS, PanelSums, Panels, Prefetch, STEP, STREAMS, Streams, Strided,
    StridedMut, TILE_ROWS, Unpacked, WeightFormat,
};

use crate::convert;

/// About how much of the L1 cache a tile takes.
const TILE_BYTES: usize = 24 << 10;
/// How far ahead decode prefetches packed weights in each stream, unless a panel's block is longer: enough to cover the
/// latency of memory. More only lengthens the start of each stream, which is not prefetched.
const PREFETCH_DISTANCE: usize = 2048;

/// The kernels for one type of weights.
#[derive(Clone, Copy)]
pub struct Format {
    pub ty: ggml_type,
    pub kernels: &'static MulMatKernels,
    codebook: &'static Codebook,
    /// How the type's blocks become those that the kernels read, if the two differ.
    pub expansion: Option<&'static Expansion>,
}

impl Format {
    /// `None` for the types that cannot be weights.
    pub fn new(ty: ggml_type, kernels: &Kernels) -> Option<Self> {
        macro_rules! same_name {
            ($($name:ident)+) => {
                match ty {
                    $(ggml_type::$name => WeightFormat::$name,)+
                    _ => return None,
                }
            };
        }
        let format = same_name!(F32 F16 BF16 F8_E4M3 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS
            MXFP4 NVFP4 Q1_0 Q2_0 TQ1_0 TQ2_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S);
        Some(Self { ty, kernels: (kernels.mul_mat)(format), codebook: codebook(ty), expansion: None })
    }

    /// The format that this one is repacked to. Looking up a codebook would take most of decode's time, so that is done
    /// once.
    pub fn repacked(self, kernels: &Kernels) -> Self {
        let expanded = match self.ty {
            ggml_type::IQ2_XXS | ggml_type::IQ2_XS | ggml_type::IQ2_S => WeightFormat::IQ2_EXPANDED,
            ggml_type::IQ3_XXS => WeightFormat::IQ3_XXS_EXPANDED,
            ggml_type::IQ3_S => WeightFormat::IQ3_S_EXPANDED,
            _ => return self,
        };
        Self { kernels: (kernels.mul_mat)(expanded), expansion: Expansion::of(self.ty), ..self }
    }

    /// Bytes that a row of `len` weights takes.
    pub fn row_bytes(self, len: usize) -> usize {
        match self.expansion {
            Some(expansion) => len / self.ty.block_len() * expansion.block_bytes,
            None => self.ty.row_bytes(len),
        }
    }

    /// Bytes of a prepared activation row of `len` values: an odd number of cache lines, so that neighbouring
    /// activation rows do not compete for the same sets of the cache.
    pub fn activation_bytes(self, len: usize) -> usize {
        ((len.div_ceil(STEP) * self.kernels.activation_step_bytes).div_ceil(64) | 1) * 64
    }

    /// Converts an activation row for [`Weights::multiply_tile`], with zeros up to a whole step.
    pub fn prepare(self, activation: &[f32], prepared: &mut [u8]) {
        let (steps, rest) = activation.as_chunks::<STEP>();
        (self.kernels.prepare)(steps.as_flattened(), prepared);
        if !rest.is_empty() {
            let mut last = [0.0; STEP];
            last[..rest.len()].copy_from_slice(rest);
            (self.kernels.prepare)(&last, &mut prepared[steps.len() * self.kernels.activation_step_bytes..]);
        }
    }

    fn steps_per_block(self) -> usize {
        self.kernels.layout.block_len / STEP
    }
}

fn codebook(ty: ggml_type) -> &'static Codebook {
    macro_rules! from_grid {
        ($grid:ident) => {{
            static CODEBOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::new(&codebooks::$grid.points));
            &CODEBOOK
        }};
    }
    match ty {
        ggml_type::IQ1_S | ggml_type::IQ1_M => from_grid!(IQ1_GRID),
        ggml_type::IQ2_XXS => from_grid!(IQ2_XXS_GRID),
        ggml_type::IQ2_XS => from_grid!(IQ2_XS_GRID),
        ggml_type::IQ2_S => from_grid!(IQ2_S_GRID),
        ggml_type::IQ3_XXS => from_grid!(IQ3_XXS_GRID),
        ggml_type::IQ3_S => from_grid!(IQ3_S_GRID),
        _ => &Codebook::EMPTY,
    }
}

/// One thread's memory for [`Weights::multiply_tile`].
pub struct Staging<'a> {
    tile: &'a mut [u8],
    panel: &'a mut [u8],
    padded_rows: &'a mut [u8],
}

impl<'a> Staging<'a> {
    pub const BYTES: usize = 3 * TILE_BYTES;

    pub fn new(memory: &'a mut [u8]) -> Self {
        let (tile, rest) = memory.split_at_mut(TILE_BYTES);
        let (panel, padded_rows) = rest.split_at_mut(TILE_BYTES);
        Self { tile, panel, padded_rows }
    }
}

/// Memory to prefetch while a tile is multiplied.
#[derive(Clone, Copy)]
pub struct Upcoming {
    start: *const u8,
    /// From one stream to the next, and the bytes of each.
    gap: usize,
    len: usize,
}

impl Upcoming {
    pub const NOTHING: Self = Self { start: std::ptr::null(), gap: 0, len: 0 };

    pub fn new(start: *const u8, len: usize) -> Self {
        let stream_len = len.div_ceil(STREAMS * 64) * 64;
        Self { start, gap: stream_len, len: stream_len }
    }

    /// One of `count` pieces, each of which continues the streams of the one before.
    pub fn piece(self, index: usize, count: usize) -> Self {
        let len = self.len.div_ceil(count * 64) * 64;
        Self { start: self.start.wrapping_add(index * len), len, ..self }
    }

    fn streams(self) -> Option<Streams> {
        (self.len > 0).then_some(Streams { next: self.start, gap: self.gap })
    }

    pub fn spread_over(self, steps: usize) -> Prefetch {
        Prefetch::new(self.start, self.gap, self.len, steps)
    }
}

#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
    /// Bytes from one row to the next.
    pub stride: usize,
    pub rows: usize,
    /// Weights in a row.
    pub len: usize,
    /// Whether `bytes` are whole panels and not rows.
    pub is_packed: bool,
}

impl<'a> Weights<'a> {
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.len)
    }

    /// A row as its type lays it out, from `spare` if it has to be put together.
    pub fn row<'b>(&'b self, row: usize, spare: &'b mut [u8]) -> &'b [u8] {
        let Format { ty, kernels, expansion, .. } = self.format;
        if !self.is_packed {
            return &self.bytes[row * self.stride..][..self.row_bytes()];
        }
        let panel = &self.bytes[row / PANEL_ROWS * PANEL_ROWS * self.stride..][..PANEL_ROWS * self.stride];
        let blocks = &mut spare[..ty.row_bytes(self.len)];
        if let Some(expansion) = expansion {
            let expanded = &mut [0; Expansion::MAX_BLOCK_BYTES][..expansion.block_bytes];
            for (packed, block) in panel.chunks(PANEL_ROWS * expanded.len()).zip(blocks.chunks_mut(ty.block_bytes())) {
                kernels.layout.extract_row(packed, row % PANEL_ROWS, expanded);
                (expansion.contract)(expanded, block);
            }
        } else {
            kernels.layout.extract_row(panel, row % PANEL_ROWS, blocks);
        }
        blocks
    }

    /// The tile at `first_row` as rows of `f32`, in `memory`, which has room for one row more.
    pub fn decode_tile<'b>(&self, first_row: usize, floats: Format, memory: &'b mut [u8]) -> Weights<'b> {
        let rows = TILE_ROWS.min(self.rows - first_row);
        let stride = 4 * self.len;
        let (spare, bytes) = memory.split_at_mut(stride);
        for (row, values) in (first_row..first_row + rows).zip(bytes.chunks_exact_mut(stride)) {
            convert::to_floats(self.format.ty, self.row(row, spare), bytemuck::cast_slice_mut(values));
        }
        Weights { format: floats, bytes, stride, rows, len: self.len, is_packed: false }
    }

    /// The `n_rows` rows after those at `first_row`, unless rows lie far apart.
    fn after(&self, first_row: usize, n_rows: usize) -> Upcoming {
        let start = self.bytes.as_ptr().wrapping_add((first_row + n_rows) * self.stride);
        if self.stride > 2 * self.row_bytes() { Upcoming::NOTHING } else { Upcoming::new(start, n_rows * self.stride) }
    }

    /// Sets the sums of a few prepared activation rows with packed panels: number `first`, and every `gap`th after it.
    pub fn multiply_panels(&self, first: usize, gap: usize, activations: Strided, sums: &mut [PanelSums]) {
        let Format { kernels, codebook, .. } = self.format;
        let size = PANEL_ROWS * self.stride;
        let bytes = &self.bytes[first * size..];
        let distance = PREFETCH_DISTANCE.max(PANEL_ROWS * kernels.layout.block_bytes);
        let panels = Panels {
            bytes,
            gap: gap * size,
            count: (self.rows.div_ceil(PANEL_ROWS) - first).div_ceil(gap),
            n_blocks: self.len / kernels.layout.block_len,
            unpacked: None,
            codebook,
            upcoming: Streams { next: bytes.as_ptr().wrapping_add(distance), gap: gap * size },
        };
        sums.fill(PanelSums::ZERO);
        (kernels.multiply_panels)(panels, activations, sums);
    }

    /// [`Self::multiply_tile`] for a few activation rows and a whole tile that is not packed.
    fn stream_tile(
        &self,
        first_row: usize,
        activations: Strided,
        n_activations: usize,
        sums: StridedMut,
        staging: &mut Staging,
        upcoming: Option<Upcoming>,
    ) {
        let Format { kernels, codebook, .. } = self.format;
        let totals: &mut [PanelSums] =
            bytemuck::cast_slice_mut(&mut staging.tile[..n_activations * size_of::<PanelSums>()]);
        for half in 0..2 {
            let first_row = first_row + half * PANEL_ROWS;
            let bytes = &self.bytes[first_row * self.stride..];
            let upcoming = upcoming.map_or_else(|| self.after(first_row, PANEL_ROWS), |all| all.piece(half, 2));
            let panel = Panels {
                bytes,
                gap: 0,
                count: 1,
                n_blocks: self.len / kernels.layout.block_len,
                unpacked: Some(Unpacked { row_stride: self.stride, block: staging.panel }),
                codebook,
                // The kernel always prefetches, and an address that is not mapped would cost a walk of the page tables.
                upcoming: upcoming.streams().unwrap_or(Streams { next: bytes.as_ptr(), gap: 0 }),
            };
            for PanelSums([first, ..]) in totals.iter_mut() {
                first.fill(0.0);
            }
            (kernels.multiply_panels)(panel, activations, totals);
            for (activation, PanelSums([first, ..])) in totals.iter().enumerate() {
                let start = activation * sums.stride + 4 * half * PANEL_ROWS;
                sums.bytes[start..][..4 * PANEL_ROWS].copy_from_slice(bytemuck::bytes_of(first));
            }
        }
    }

    /// Sets [`TILE_ROWS`] sums for each of `n_activations` prepared activation rows: its dot products with the rows
    /// from `first_row` on, which must start a tile. The sums of rows past the last are unspecified.
    ///
    /// Without `upcoming`, the rows that follow are prefetched.
    pub fn multiply_tile(
        &self,
        first_row: usize,
        activations: Strided,
        n_activations: usize,
        sums: StridedMut,
        staging: &mut Staging,
        upcoming: Option<Upcoming>,
    ) {
        let Format { kernels, codebook, .. } = self.format;
        let is_whole_rows = !self.is_packed && self.len.is_multiple_of(STEP) && first_row + TILE_ROWS <= self.rows;
        let is_long_enough = self.format.ty.is_quantized() || self.row_bytes() >= 64;
        if is_whole_rows && is_long_enough && n_activations <= kernels.max_streamed {
            return self.stream_tile(first_row, activations, n_activations, sums, staging, upcoming);
        }
        for activation in 0..n_activations {
            sums.bytes[activation * sums.stride..][..4 * TILE_ROWS].fill(0);
        }
        let panels = (first_row..self.rows.min(first_row + TILE_ROWS)).step_by(PANEL_ROWS);
        let blocks = self.len.div_ceil(kernels.layout.block_len);
        let steps_per_block = self.format.steps_per_block();
        let steps = blocks * steps_per_block;
        let tile_block_bytes = steps_per_block * kernels.tile_step_bytes;
        let packing_steps = if self.is_packed { 0 } else { 2 * steps };
        let activation_from =
            |block: usize| &activations.bytes[block * steps_per_block * kernels.activation_step_bytes..];
        let runs = |run: usize| (0..blocks).step_by(run.max(1)).map(move |first| first..blocks.min(first + run));

        let upcoming = upcoming.unwrap_or_else(|| self.after(first_row, TILE_ROWS));
        let mut prefetch =
            upcoming.spread_over(packing_steps + 2 * steps + kernels.prefetch_steps(steps, n_activations));
        for run in runs(TILE_BYTES / tile_block_bytes) {
            let tile = &mut staging.tile[..run.len() * tile_block_bytes];
            for (half, row) in panels.clone().enumerate() {
                let panel = self.panel(row, run.clone(), staging.panel, staging.padded_rows, &mut prefetch);
                (kernels.unpack)(panel, codebook, tile, half, &mut prefetch);
            }
            let activations = Strided { bytes: activation_from(run.start), ..activations };
            (kernels.multiply_tile)(
                tile,
                activations,
                n_activations,
                StridedMut { bytes: sums.bytes, ..sums },
                &mut prefetch,
            );
        }
    }

    /// Some blocks of the panel that starts at `first_row`, packed into `packed` unless they are already.
    pub fn panel<'b>(
        &'b self,
        first_row: usize,
        blocks: Range<usize>,
        packed: &'b mut [u8],
        padded_rows: &mut [u8],
        prefetch: &mut Prefetch,
    ) -> &'b [u8] {
        let block_bytes = self.format.kernels.layout.block_bytes;
        let skipped = blocks.start * block_bytes;
        let width = blocks.len() * block_bytes;
        let start = first_row * self.stride;
        if self.is_packed {
            return &self.bytes[start + PANEL_ROWS * skipped..][..PANEL_ROWS * width];
        }
        let mut rows = Strided { bytes: &self.bytes[start + skipped..], stride: self.stride };
        let present_rows = (self.rows - first_row).min(PANEL_ROWS);
        let present_width = width.min(self.row_bytes() - skipped);
        if present_rows < PANEL_ROWS || present_width < width {
            let padded_rows = &mut padded_rows[..PANEL_ROWS * width];
            padded_rows.fill(0);
            for (row, padded) in padded_rows.chunks_exact_mut(width).take(present_rows).enumerate() {
                padded[..present_width].copy_from_slice(&rows.bytes[row * self.stride..][..present_width]);
            }
            rows = Strided { bytes: padded_rows, stride: width };
        }
        let packed = &mut packed[..PANEL_ROWS * width];
        (self.format.kernels.pack)(rows, packed, prefetch);
        packed
    }
}
