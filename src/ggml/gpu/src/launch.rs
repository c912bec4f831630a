//! A launch of a kernel. Its parameters are declared to the kernel by the same calls that give their values, so the
//! two cannot disagree.

use std::fmt::{Display, Write};
use std::ops::Range;

use ggml_abi::ggml_type;

use crate::driver::Limits;
use crate::grids::{GRIDS, has_grid};
use crate::view::{View, overlap};
use crate::{KernelFile, LaunchAttributes, Source};

/// Kernels count elements, threads and groups in 32 bits, and may step a little past the end.
const MAX_ITEMS: usize = 0xf000_0000;

/// What a thread is taken to cost in a kernel that does not count its work. It moves a few values.
const FLOPS_PER_THREAD: usize = 128;

const ABSENT: u64 = 0;

const PLAIN_TYPES: [ggml_type; 7] = {
    use ggml_type::*;
    [F32, F16, BF16, F8_E4M3, I32, I64, I8]
};

/// The types that kernels can quantize to. The preprocessor compares them, so each always has its number.
pub const QUANTIZABLE_TYPES: [ggml_type; 6] = {
    use ggml_type::*;
    [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL]
};

/// A kernel with its grid and parameters.
pub struct Launch {
    pub source: Source,
    /// The groups along x and y.
    pub grid: [u32; 2],
    /// The bytes of the struct that `PARAMETERS` declares: a multiple of 8.
    pub parameters: Vec<u8>,
    /// A byte of each piece of memory that it may use.
    pub addresses: Vec<u64>,
    /// In the order in which they were declared, for a launch that a driver hands to a library.
    pub operands: Vec<View>,
    /// An estimate of its work.
    pub flops: u64,
}

/// Builds a [`Launch`].
pub struct Call {
    file: &'static str,
    driver_files: &'static [KernelFile],
    attributes: LaunchAttributes,
    threads: usize,
    groups: usize,
    flops: u64,
    definitions: String,
    operands: Vec<Operand>,
    scalars: Vec<Scalar>,
    reads: Vec<Range<u64>>,
    writes: Vec<Range<u64>>,
    is_possible: bool,
}

struct Operand {
    name: String,
    view: View,
}

struct Scalar {
    name: String,
    /// In the kernel's language.
    ty: &'static str,
    bits: u32,
}

fn is_scalar_type(ty: ggml_type) -> bool {
    PLAIN_TYPES[..5].contains(&ty)
}

fn is_dequantizable(ty: ggml_type) -> bool {
    ty.is_quantized() && !matches!(ty, ggml_type::Q8_1 | ggml_type::Q8_K)
}

impl Call {
    /// A kernel of `kernels/shared`.
    pub fn new(file: &'static str) -> Self {
        Self::of_driver(&[], file)
    }

    /// A kernel among a driver's own files. It may include those and the shared ones.
    pub fn of_driver(driver_files: &'static [KernelFile], file: &'static str) -> Self {
        Self {
            file,
            driver_files,
            attributes: LaunchAttributes::default(),
            threads: 0,
            groups: 0,
            flops: 0,
            definitions: String::new(),
            operands: Vec::new(),
            scalars: Vec::new(),
            reads: Vec::new(),
            writes: Vec::new(),
            is_possible: true,
        }
    }

    pub fn attributes(self, attributes: LaunchAttributes) -> Self {
        Self { attributes, ..self }
            .constant("DYNAMIC_SHARED_BYTES", attributes.dynamic_shared_bytes)
            .only_if(attributes.shared_carveout_percent.is_none_or(|percent| percent <= 100))
    }

    pub fn groups(self, groups: usize, threads: usize) -> Self {
        Self { groups, threads, ..self }.only_if(groups < MAX_ITEMS)
    }

    /// Enough groups for a thread to take each item.
    pub fn items(self, items: usize) -> Self {
        const THREADS: usize = 128;
        self.groups(items.div_ceil(THREADS), THREADS).only_if(items < MAX_ITEMS)
    }

    /// The kernel's work is the product of these. One whose threads run long loops must say so.
    pub fn multiply_adds(self, factors: &[usize]) -> Self {
        Self { flops: factors.iter().fold(2, |flops, &factor| flops.saturating_mul(factor as u64)), ..self }
    }

    /// Without the condition, the device does not support the call.
    pub fn only_if(self, condition: bool) -> Self {
        Self { is_possible: self.is_possible && condition, ..self }
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.definitions, "#define {name} {value}");
        self
    }

    pub fn flag(self, name: &str) -> Self {
        self.define(name, 1)
    }

    pub fn flag_if(self, condition: bool, name: &str) -> Self {
        if condition { self.flag(name) } else { self }
    }

    /// A number that the kernel is compiled for.
    pub fn constant(self, name: &str, value: usize) -> Self {
        self.define(name, format_args!("{value}u"))
    }

    pub fn on_tensor_cores(self, [m, n, k]: [usize; 3]) -> Self {
        self.flag("USES_TENSOR_CORES").constant("MMA_M", m).constant("MMA_N", n).constant("MMA_K", k)
    }

    /// A parameter, which the kernel has as `p.NAME`.
    pub fn uint(mut self, name: &str, value: usize) -> Self {
        self.scalars.push(Scalar { name: name.into(), ty: "uint", bits: value as u32 });
        self.only_if(u32::try_from(value).is_ok())
    }

    pub fn float(mut self, name: &str, value: f32) -> Self {
        self.scalars.push(Scalar { name: name.into(), ty: "float", bits: value.to_bits() });
        self
    }

    /// Four parameters, which the kernel has as `NAME`.
    pub fn uvec4(mut self, name: &str, values: [usize; 4]) -> Self {
        for (index, value) in values.into_iter().enumerate() {
            self = self.uint(&format!("{name}_{index}"), value);
        }
        self.define(name, format_args!("uvec4(p.{name}_0, p.{name}_1, p.{name}_2, p.{name}_3)"))
    }

    fn operand(mut self, name: &str, view: View, is_aligned: bool) -> Self {
        let alignment = 1 << (view.ty.block_bytes() | 16).trailing_zeros();
        let fits = view.ne.iter().chain(&view.broadcast_strides()).all(|&value| u32::try_from(value).is_ok())
            && view.row_alignment() >= alignment
            && view.broadcast_strides()[0].is_multiple_of(alignment)
            && (view.is_contiguous_rows() || !view.ty.is_quantized());
        self.operands.push(Operand { name: name.into(), view });
        self.define(name, format_args!("typed(p.{name}_, {:?}, {is_aligned})", view.ty)).only_if(fits)
    }

    /// An operand whose bytes the kernel interprets itself.
    pub fn reads_raw(mut self, name: &str, view: View) -> Self {
        self.reads.push(view.bytes());
        self.operand(name, view, false)
    }

    pub fn writes_raw(mut self, name: &str, view: View) -> Self {
        self.writes.push(view.bytes());
        self.operand(name, view, false)
    }

    pub fn reads(self, name: &str, view: View) -> Self {
        self.reads_raw(name, view).only_if(is_scalar_type(view.ty) || is_dequantizable(view.ty))
    }

    /// An operand that is read eight values at a time.
    pub fn reads_rows(mut self, name: &str, view: View) -> Self {
        self.reads.push(view.bytes());
        self.operand(name, view, view.has_aligned_rows() && !view.ty.is_quantized())
            .only_if(is_scalar_type(view.ty) || is_dequantizable(view.ty))
    }

    pub fn reads_indices(self, name: &str, view: View) -> Self {
        self.reads_raw(name, view).only_if(matches!(view.ty, ggml_type::I32 | ggml_type::I64))
    }

    /// An absent operand has the type that it usually has, so that both cases share a kernel.
    pub fn may_read(self, name: &str, view: Option<View>, usual: ggml_type) -> Self {
        match view {
            Some(view) => self.reads(name, view),
            None => self.operand(name, View::contiguous(usual, ABSENT, [1; 4]), false),
        }
    }

    pub fn writes(self, name: &str, view: View) -> Self {
        self.writes_raw(name, view).only_if(is_scalar_type(view.ty))
    }

    /// An operand that is written by `put`, or if it is quantized by `store_block`.
    pub fn quantizes(self, name: &str, view: View) -> Self {
        if !view.ty.is_quantized() {
            return self.writes(name, view);
        }
        let call = self.writes_raw(name, view).define("QUANTIZES_TO", format_args!("{:?}", view.ty));
        call.only_if(QUANTIZABLE_TYPES.contains(&view.ty))
    }

    /// Notes bytes that the operands' own views do not cover.
    pub fn also_uses(mut self, read: View, written: View) -> Self {
        self.reads.push(read.bytes());
        self.writes.push(written.bytes());
        self
    }

    pub(crate) fn is_possible(&self, limits: &Limits) -> bool {
        self.is_possible
            && self.threads <= limits.threads
            && self.attributes.dynamic_shared_bytes <= limits.dynamic_shared_bytes
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.groups == 0
    }

    pub(crate) fn overwrites(&self, bytes: &Range<u64>) -> bool {
        self.writes.iter().any(|written| overlap(written, bytes))
    }

    /// Whether the order of the two matters.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        other.reads.iter().chain(&other.writes).any(|bytes| self.overwrites(bytes))
            || self.reads.iter().any(|bytes| other.overwrites(bytes))
    }

    fn define_types(mut self) -> Self {
        let mut used: Vec<_> = self.operands.iter().map(|operand| operand.view.ty).collect();
        used.sort_unstable_by_key(|&ty| ty as u32);
        used.dedup();
        let others = used.iter().filter(|ty| !PLAIN_TYPES.contains(ty) && !QUANTIZABLE_TYPES.contains(ty));
        for (number, ty) in PLAIN_TYPES.iter().chain(&QUANTIZABLE_TYPES).chain(others).enumerate() {
            self = self.define(&format!("{ty:?}"), number);
        }
        let decoders: String =
            used.iter().filter(|&&ty| is_dequantizable(ty)).map(|ty| format!("DECODER({ty:?}) ")).collect();
        if used.iter().any(|&ty| has_grid(ty)) {
            self.definitions += &GRIDS.definitions;
        }
        for ty in used {
            self = self.flag(&format!("USES_{ty:?}"));
        }
        if !decoders.is_empty() {
            self = self.define("DECODERS", decoders);
        }
        self.constant("FIRST_QUANTIZED", PLAIN_TYPES.len())
    }

    /// `grids` is the address of [`GRIDS`].
    pub(crate) fn finish(self, limits: &Limits, grids: u64) -> Launch {
        let Self { groups, threads, .. } = self;
        let flops = self.flops.max((groups * threads * FLOPS_PER_THREAD) as u64);
        let call = self.define_types().uint("groups", groups);
        let mut fields = String::from("Address grids; ");
        let mut parameters = grids.to_le_bytes().to_vec();
        for Operand { name, view } in &call.operands {
            let _ = write!(fields, "Operand {name}_; ");
            parameters.extend(if view.address == ABSENT { grids } else { view.address }.to_le_bytes());
            parameters.extend(
                view.ne.into_iter().chain(view.broadcast_strides()).flat_map(|value| (value as u32).to_le_bytes()),
            );
        }
        for Scalar { name, ty, bits } in &call.scalars {
            let _ = write!(fields, "{ty} {name}; ");
            parameters.extend(bits.to_le_bytes());
        }
        parameters.resize(parameters.len().next_multiple_of(8), 0);
        let addresses = call.operands.iter().map(|operand| operand.view.address).chain([grids]).collect();
        let operands = call.operands.iter().map(|operand| operand.view).collect();
        let call = call.define("PARAMETERS", fields).define("PARAMETER_BYTES", parameters.len());
        let Self { file, driver_files, attributes, definitions, .. } =
            call.constant("THREADS", threads).constant("SUBGROUP", limits.subgroup);
        let height = groups.div_ceil(limits.groups);
        let grid = [groups.div_ceil(height), height].map(|side| side as u32);
        Launch {
            source: Source { file, threads, attributes, driver_files, definitions },
            grid,
            parameters,
            addresses,
            operands,
            flops,
        }
    }
}
