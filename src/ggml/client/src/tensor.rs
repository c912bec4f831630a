//! A tensor in a graph. Its operators are in `ops/`.

use std::fmt::{self, Write};

use ggml_abi::{Name, Tensor as Raw, ggml_tensor, ggml_tensor_flag};

use crate::{Device, Graph, Op, Port, Stored, Type, f16, sys};

/// A Rust type that has the layout of a ggml type.
///
/// # Safety
/// It must have no padding, and every pattern of bits must be one of its values.
pub unsafe trait Element: Copy + Default + 'static {
    const TYPE: Type;
}

macro_rules! elements {
    ($($rust:ty: $ggml:ident),+) => {$(
        // SAFETY: it is a plain number.
        unsafe impl Element for $rust {
            const TYPE: Type = Type::$ggml;
        }
    )+};
}

elements!(f32: F32, f16: F16, u8: I8, i32: I32, i64: I64);

/// A shape with ones for the dimensions left out.
pub(crate) fn padded<const N: usize>(shape: [usize; N]) -> [usize; 4] {
    const { assert!(N <= 4) };
    std::array::from_fn(|dim| shape.get(dim).copied().unwrap_or(1))
}

/// A value in a graph. Shapes list the innermost dimension first, so a matrix is `[columns, rows]`.
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(crate) raw: Raw,
    pub(crate) graph: &'g Graph,
}

impl<'g> Tensor<'g> {
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    pub fn ty(self) -> Type {
        self.raw.ty()
    }

    pub fn op(self) -> Op {
        self.raw.op()
    }

    pub fn shape(self) -> [usize; 4] {
        self.raw.ne()
    }

    pub fn dim(self, dim: usize) -> usize {
        self.shape()[dim]
    }

    /// ggml's `nb`: the stride of each dimension, in bytes.
    pub fn strides(self) -> [usize; 4] {
        self.raw.nb()
    }

    pub fn n_elements(self) -> usize {
        self.raw.n_elements()
    }

    pub fn is_contiguous(self) -> bool {
        self.raw.is_contiguous()
    }

    pub fn sources(self) -> impl Iterator<Item = Self> + Clone {
        self.raw.sources().map(move |raw| Self { raw, ..self })
    }

    /// Whether this is the imported form of `stored`.
    pub fn is(self, stored: &Stored) -> bool {
        self.raw == stored.raw
    }

    /// Whether an optimizer changes it.
    pub fn is_trained(self) -> bool {
        self.raw.has_flag(ggml_tensor_flag::PARAM)
    }

    pub fn as_ptr(self) -> *mut ggml_tensor {
        self.raw.as_ptr()
    }

    /// Names a node or an input. An imported tensor keeps its name, since other graphs share it.
    pub fn named(self, name: impl fmt::Display) -> Self {
        if self.op() != Op::NONE || self.raw.has_flag(ggml_tensor_flag::INPUT) {
            let mut text = Name::new(b"");
            let _ = write!(text, "{name}");
            self.raw.set_name(text);
        }
        self
    }

    /// `ggml_build_forward_expand`: appends this tensor to the graph's nodes, after those of its sources that are not
    /// there yet.
    pub fn emit(self) -> Self {
        // SAFETY: the graph has a slot for each tensor that its context can hold or import.
        unsafe { sys::ggml_build_forward_expand(self.graph.raw, self.raw) };
        self
    }

    /// Emits the tensor, and keeps its memory from being reused, so that it can be read after the run.
    pub fn output(self) -> Port {
        let output = if self.is_contiguous() && self.op() != Op::NONE { self } else { self.cont() };
        output.raw.add_flag(ggml_tensor_flag::OUTPUT);
        if output.raw.owner().buffer().is_null() {
            output.raw.owner().add_flag(ggml_tensor_flag::OUTPUT);
        }
        output.emit().port()
    }

    pub fn port(self) -> Port {
        Port { graph: self.graph.id, raw: self.raw, ty: self.ty(), shape: self.shape() }
    }

    /// Asks the scheduler to compute this node on `device`, if the device can.
    pub fn pin(self, device: Device) -> Self {
        if device.supports(self) {
            self.graph.pins.borrow_mut().push((self.raw, device));
        }
        self
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(formatter)
    }
}
