//! Convolutions, pooling and resampling.

use ggml_abi::{Enumeration, Tensor, ggml_op, ggml_op_pool, ggml_prec, ggml_scale_flag, ggml_scale_mode, ggml_type};

use super::Lowering;
use super::formula::Output;
use super::products::Product;
use crate::launch::Call;
use crate::view::View;

/// The most memory that the patches of one product take.
const MOST_PATCH_BYTES: usize = 64 << 20;

/// A window along up to three sides. The last entry is for channels.
#[derive(Clone, Copy)]
struct Window {
    taps: [usize; 4],
    strides: [usize; 4],
    padding: [usize; 4],
    dilation: [usize; 4],
}

impl Window {
    const POINT: Self = Self { taps: [1; 4], strides: [1; 4], padding: [0; 4], dilation: [1; 4] };

    /// From a node's strides, paddings and dilations: three of each for three sides, else two.
    fn of_convolution(node: Tensor, kernel: View, sides: usize) -> Self {
        let mut window = Self::POINT;
        for side in 0..sides {
            let [stride, padding, dilation] = [0, 1, 2].map(|kind| node.param::<usize>(kind * sides.max(2) + side));
            (window.taps[side], window.padding[side]) = (kernel.ne[side], padding);
            (window.strides[side], window.dilation[side]) = (stride.max(1), dilation.max(1));
        }
        window
    }

    /// After the kind come the windows' sizes, strides and paddings.
    fn of_pooling(node: Tensor, sides: usize) -> Self {
        let mut window = Self::POINT;
        for side in 0..sides {
            [window.taps[side], window.strides[side], window.padding[side]] =
                [0, 1, 2].map(|kind| node.param(1 + kind * sides + side));
        }
        window
    }

    fn call(self, kind: &str, image: View) -> Call {
        let call = Call::new("windows.c").flag(kind).reads("IMAGE", image).vector("TAPS", self.taps);
        call.vector("STRIDES", self.strides).vector("PADDING", self.padding).vector("DILATION", self.dilation)
    }
}

/// The patches of some images.
struct Patches {
    /// The first image, as x, y, z and channel.
    image: View,
    all: View,
    images: usize,
    image_stride: usize,
    window: Window,
    /// How many windows lie along each side.
    windows: [usize; 4],
}

impl Patches {
    /// `places` are the result's dimensions from x on.
    fn new(node: Tensor, [kernel, all]: [View; 2], sides: usize, places: &[usize]) -> Option<Self> {
        let ([n0, n1, n2, n3], [b0, b1, b2, b3]) = (all.ne, all.nb);
        let (ne, nb, images, image_stride) = match sides {
            1 => ([n0, 1, 1, n1], [b0, 0, 0, b1], n2, b2),
            2 => ([n0, n1, 1, n2], [b0, b1, 0, b2], n3, b3),
            _ => {
                let channels = node.param(9);
                ([n0, n1, n2, channels], all.nb, n3.checked_div(channels)?, channels * b3)
            }
        };
        let mut window = Window::of_convolution(node, kernel, sides);
        window.taps[3] = ne[3];
        let windows = std::array::from_fn(|side| if side < sides { places[side] } else { 1 });
        Some(Self { image: View { ne, nb, ..all }, all, images, image_stride, window, windows })
    }

    fn len(&self) -> usize {
        self.window.taps.iter().product()
    }

    fn count(&self) -> usize {
        self.windows.iter().product()
    }
}

impl Lowering<'_> {
    /// Fills `columns`, which are patch, window and image, from a window on.
    fn gather(&mut self, patches: &Patches, first_window: usize, columns: View) -> Option<()> {
        let call = patches.window.call("TO_COLUMNS", patches.image).also_uses(patches.all, columns);
        let call = call.vector("WINDOWS", patches.windows).count("image_stride", patches.image_stride);
        self.each_element(call.count("first_window", first_window), &Output::plain(columns))
    }

    pub(super) fn image_to_columns(&mut self, node: Tensor, result: View) -> Option<()> {
        let sides = if node.op() == ggml_op::IM2COL_3D { 3 } else { 1 + usize::from(node.param::<i32>(6) == 1) };
        let mut patches = Patches::new(node, self.operands(node)?, sides, &result.ne[1..])?;
        if sides == 3 {
            patches.windows[2] = result.ne[3].checked_div(patches.images)?;
        }
        let columns = result.reshaped([patches.len(), patches.count(), patches.images, 1]);
        (result.is_contiguous() && columns.len() == result.len()).then_some(())?;
        self.gather(&patches, 0, columns)
    }

    /// A matrix product with the patches as its tokens.
    pub(super) fn convolve(&mut self, node: Tensor, result: View) -> Option<()> {
        let (operands @ [kernel, _], sides) = (self.operands(node)?, if node.op() == ggml_op::CONV_3D { 3 } else { 2 });
        let patches = Patches::new(node, operands, sides, &result.ne)?;
        let (len, count, images) = (patches.len(), patches.count(), patches.images);
        if len == 0 {
            return self.evaluate(&Output::filled(result, 0.0));
        }
        let filters = kernel.len() / len;
        let by_patch = match sides {
            2 => View { ne: [filters, count, images, 1], ..result.permuted([2, 0, 3, 1]) },
            _ => result.reshaped([count, filters, images, 1]).permuted([1, 0, 2, 3]),
        };
        let has_whole_planes = result.ne[1] == 1 || result.nb[1] == result.ne[0] * result.nb[0];
        (kernel.is_contiguous() && has_whole_planes && (sides == 2 || result.is_contiguous())).then_some(())?;

        let at_once = (MOST_PATCH_BYTES / (4 * len * images)).clamp(1, count);
        let room = self.scratch(ggml_type::F32, [len, at_once, images, 1]);
        let weights = kernel.reshaped([len, filters, 1, 1]);
        for first in (0..count).step_by(at_once) {
            let tokens = room.reshaped([len, at_once.min(count - first), images, 1]);
            self.gather(&patches, first, tokens)?;
            let output = Output::plain(by_patch.part([0, first, 0, 0], [filters, tokens.ne[1], images, 1]));
            self.multiply(&Product { weights, gates: None, tokens, ids: None, precision: ggml_prec::F16 }, &output)?;
        }
        Some(())
    }

    pub(super) fn slide_window(&mut self, node: Tensor, output: &Output) -> Option<()> {
        /// Gives signals of time, channel and signal a height of one.
        const WITH_HEIGHT: [usize; 4] = [0, 3, 1, 2];
        let ([first], mut output) = (self.operands(node)?, output.clone());
        let stride = node.param::<usize>(0).max(1);
        let call = match node.op() {
            ggml_op::POOL_1D | ggml_op::POOL_2D => {
                let (sides, mean) =
                    if node.op() == ggml_op::POOL_1D { (1, "MEAN_INSIDE") } else { (2, "MEAN_WITH_PADDING") };
                let kind = if node.enum_param(0) == Some(ggml_op_pool::MAX) { "MAXIMUM" } else { mean };
                Window::of_pooling(node, sides).call(kind, first)
            }
            ggml_op::COL2IM_1D => {
                let taps = [first.ne[0].checked_div(node.param(1))?, 1, 1, 1];
                Window { taps, strides: [stride; 4], padding: [node.param(2); 4], ..Window::POINT }
                    .call("FROM_COLUMNS", first)
            }
            ggml_op::SSM_CONV => {
                Call::new("windows.c").flag("SHORT").reads("IMAGE", first).reads("WEIGHTS", self.view(node.src(1)?)?)
            }
            ggml_op::CONV_2D_DW => Window::of_convolution(node, first, 2)
                .call("DEPTHWISE", self.view(node.src(1)?)?)
                .reads("WEIGHTS", first),
            _ => {
                let [mut kernel, mut image] = self.operands(node)?;
                if node.op() == ggml_op::CONV_TRANSPOSE_1D {
                    [kernel, image, output.view] = [kernel, image, output.view].map(|view| view.permuted(WITH_HEIGHT));
                }
                let window = Window { taps: kernel.ne, strides: [stride; 4], ..Window::POINT };
                window.call("TRANSPOSED", image).reads("WEIGHTS", kernel)
            }
        };
        self.each_element(call, &output)
    }

    pub(super) fn resample(&mut self, node: Tensor, output: &Output) -> Option<()> {
        let ([image], settings) = (self.operands(node)?, node.param::<i32>(0));
        let has = |flag: ggml_scale_flag| settings & flag as i32 != 0;
        let (radius, is_antialiased) = match ggml_scale_mode::from_int(settings & 0xFF)? {
            ggml_scale_mode::NEAREST => (0, false),
            ggml_scale_mode::BILINEAR => (1, has(ggml_scale_flag::ANTIALIAS)),
            ggml_scale_mode::BICUBIC => (2, false),
        };
        let is_aligned = has(ggml_scale_flag::ALIGN_CORNERS);
        let mut call =
            Call::new("resample.c").reads("IMAGE", image).constant("RADIUS", radius).only_if(image.len() > 0);
        for (dim, (from, to)) in image.ne.into_iter().zip(output.view.ne).enumerate() {
            let ends = usize::from(is_aligned && dim < 2 && from > 1 && to > 1);
            call = call.number(&format!("zoom{dim}"), (to - ends) as f32 / (from - ends) as f32);
        }
        let call = call.number("offset", if is_aligned { 0.0 } else { 0.5 });
        self.each_element(call.when(is_antialiased, |call| call.flag("ANTIALIASED")), output)
    }
}
