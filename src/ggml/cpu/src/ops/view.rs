//! Strided access to tensors of any type.
//!
//! An operator may run in place, so nothing here borrows a whole tensor: a [`Row`] lends its memory for as long as it
//! is being read, and writing is `unsafe`, for the few drivers that keep threads and rows apart.

use std::ops::Range;
use std::slice;

use bytemuck::Pod;
use ggml_abi::{Tensor, ggml_type};

use crate::convert;
use crate::failure::checked_index;

/// The coordinates of a row: those of dimensions 1 to 3.
pub type At = [usize; 3];

#[derive(Clone, Copy)]
pub struct View {
    pub ty: ggml_type,
    pub ne: [usize; 4],
    pub nb: [usize; 4],
    data: *mut u8,
}

// SAFETY: `View::new` has the promise that reads do not race, and each write is `unsafe`.
unsafe impl Sync for View {}

impl View {
    /// # Safety
    /// The tensor must stay in host memory while the view is in use, and no row may be written while it is read.
    pub unsafe fn new(tensor: Tensor) -> Self {
        assert!(tensor.is_empty() || !tensor.data().is_null(), "{tensor:?} has no memory");
        Self { ty: tensor.ty(), ne: tensor.ne(), nb: tensor.nb(), data: tensor.data() }
    }

    /// # Safety
    /// As for [`Self::new`], of `values`.
    pub unsafe fn of_floats(values: &mut [f32], ne: [usize; 4]) -> Self {
        assert_eq!(values.len(), ne.iter().product());
        Self { ty: ggml_type::F32, ne, nb: ggml_type::F32.strides(ne), data: values.as_mut_ptr().cast() }
    }

    pub fn len(&self) -> usize {
        self.ne.iter().product()
    }

    pub fn rows(&self) -> usize {
        self.ne[1..].iter().product()
    }

    pub fn is_contiguous(&self) -> bool {
        let packed = self.ty.strides(self.ne);
        (0..4).all(|dim| self.nb[dim] == packed[dim] || self.ne[dim] == 1)
    }

    fn extent(&self) -> usize {
        let [first, rest @ ..] = self.ne;
        let steps = [first / self.ty.block_len()].into_iter().chain(rest).zip(self.nb);
        steps.map(|(len, stride)| len.saturating_sub(1) * stride).sum::<usize>() + self.ty.block_bytes()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.data < other.data.wrapping_add(other.extent()) && other.data < self.data.wrapping_add(self.extent())
    }

    /// Whether both name the same elements in the same places.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.data, self.ty, self.ne, self.nb) == (other.data, other.ty, other.ne, other.nb)
    }

    /// The coordinates of some rows, counted in order.
    #[inline]
    pub fn coordinates(&self, rows: Range<usize>) -> impl Iterator<Item = At> + use<> {
        let [_, n1, n2, _] = self.ne;
        let mut next = if rows.start == 0 { [0; 3] } else { self.coordinates_of(rows.start) };
        rows.map(move |_| {
            let at @ [i1, i2, i3] = next;
            next = match (i1 + 1 < n1, i2 + 1 < n2) {
                (true, _) => [i1 + 1, i2, i3],
                (false, true) => [0, i2 + 1, i3],
                (false, false) => [0, 0, i3 + 1],
            };
            at
        })
    }

    #[inline]
    pub fn coordinates_of(&self, row: usize) -> At {
        let [_, n1, n2, _] = self.ne;
        [row % n1, row / n1 % n2, row / (n1 * n2)]
    }

    #[inline]
    pub fn row(&self, at @ [i1, i2, i3]: At) -> Row {
        let ([len, n1, n2, n3], [stride, b1, b2, b3]) = (self.ne, self.nb);
        assert!(i1 < n1 && i2 < n2 && i3 < n3, "there is no row {at:?} in {:?}", [n1, n2, n3]);
        Row { ty: self.ty, len, stride, data: self.data.wrapping_add(i1 * b1 + i2 * b2 + i3 * b3) }
    }

    /// The row that lands on `at` when the view is tiled without end.
    #[inline]
    pub fn repeated_row(&self, at: At) -> Row {
        let wrap = |index: usize, len: usize| {
            if index < len {
                index
            } else if len == 1 {
                0
            } else {
                index % len
            }
        };
        self.row([wrap(at[0], self.ne[1]), wrap(at[1], self.ne[2]), wrap(at[2], self.ne[3])])
    }

    /// The box of shape `ne` whose first element is at `start`.
    pub fn part(&self, start: [usize; 4], ne: [usize; 4]) -> Self {
        assert!((0..4).all(|dim| start[dim] + ne[dim] <= self.ne[dim]));
        let offset =
            start[0] / self.ty.block_len() * self.nb[0] + (1..4).map(|dim| start[dim] * self.nb[dim]).sum::<usize>();
        Self { ne, data: self.data.wrapping_add(offset), ..*self }
    }

    /// Elements with other strides, from `offset` bytes into a contiguous view.
    pub fn window(&self, offset: usize, ne: [usize; 4], nb: [usize; 4]) -> Self {
        let window = Self { ty: self.ty, ne, nb, data: self.data.wrapping_add(offset) };
        assert!(self.is_contiguous() && (window.len() == 0 || offset + window.extent() <= self.extent()));
        window
    }

    /// A contiguous view in another shape.
    pub fn reshaped(&self, ne: [usize; 4]) -> Self {
        assert_eq!(self.len(), ne.iter().product());
        self.window(0, ne, self.ty.strides(ne))
    }

    /// The view whose dimension `n` is dimension `order[n]` of this one.
    pub fn permuted(&self, order: [usize; 4]) -> Self {
        assert!(order[0] == 0 || self.ty.block_len() == 1);
        Self { ne: order.map(|dim| self.ne[dim]), nb: order.map(|dim| self.nb[dim]), ..*self }
    }

    /// All elements of a contiguous view.
    pub fn flat(&self) -> Row {
        self.reshaped([self.len(), 1, 1, 1]).row([0; 3])
    }
}

/// Elements at equal distances.
#[derive(Clone, Copy)]
pub struct Row {
    pub ty: ggml_type,
    pub len: usize,
    stride: usize,
    data: *mut u8,
}

// SAFETY: as for `View`.
unsafe impl Sync for Row {}

impl Row {
    /// The range must consist of whole blocks.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let skipped = if self.ty.is_quantized() { range.start / self.ty.block_len() } else { range.start };
        Self { len: range.len(), data: self.data.wrapping_add(skipped * self.stride), ..self }
    }

    /// The first element, `len` times.
    pub fn stretched(self, len: usize) -> Self {
        Self { len, stride: 0, ..self.slice(0..1) }
    }

    #[inline]
    fn blocks(self) -> usize {
        if self.ty.is_quantized() { self.len / self.ty.block_len() } else { self.len }
    }

    #[inline]
    pub fn has_gaps(self) -> bool {
        self.stride != self.ty.block_bytes() && self.blocks() > 1
    }

    #[inline]
    fn memory(self) -> *mut [u8] {
        debug_assert!(!self.has_gaps());
        std::ptr::slice_from_raw_parts_mut(self.data, self.blocks() * self.ty.block_bytes())
    }

    /// The bytes of a row without gaps.
    pub fn bytes<'a>(self) -> &'a [u8] {
        assert!(!self.has_gaps());
        // SAFETY: the row lies in its tensor, and is not written while it is read.
        unsafe { &*self.memory() }
    }

    /// The elements where they lie, if they are an ordinary slice of `f32`.
    #[inline]
    pub fn try_floats<'a>(self) -> Option<&'a [f32]> {
        // SAFETY: as in `bytes`, and the pointer is aligned.
        self.is_plain().then(|| unsafe { slice::from_raw_parts(self.data.cast(), self.len) })
    }

    #[inline]
    fn is_plain(self) -> bool {
        self.ty == ggml_type::F32 && (self.stride == 4 || self.len == 1) && self.data.cast::<f32>().is_aligned()
    }

    /// For operators that take nothing but plain `f32`.
    #[inline]
    pub fn plain<'a>(self) -> &'a [f32] {
        self.try_floats().expect("the operand's rows must be f32 without gaps")
    }

    /// The values, in `spare` unless they can be read where they are.
    #[inline]
    pub fn floats(self, spare: &mut [f32]) -> &[f32] {
        self.try_floats().unwrap_or_else(|| {
            self.read(&mut spare[..self.len]);
            &spare[..self.len]
        })
    }

    pub fn read(self, values: &mut [f32]) {
        assert_eq!(values.len(), self.len);
        if !self.has_gaps() {
            convert::to_floats(self.ty, self.bytes(), values);
        } else if self.ty == ggml_type::F32 {
            values.iter_mut().enumerate().for_each(|(index, value)| *value = self.element(index));
        } else {
            let len = self.ty.block_len();
            for (index, block) in values.chunks_exact_mut(len).enumerate() {
                convert::to_floats(self.ty, self.slice(index * len..(index + 1) * len).bytes(), block);
            }
        }
    }

    #[inline]
    fn element<T: Pod>(self, index: usize) -> T {
        assert!(index < self.len && size_of::<T>() == self.ty.block_bytes());
        // SAFETY: the element lies in the row, and is not written while it is read.
        unsafe { self.data.add(index * self.stride).cast::<T>().read_unaligned() }
    }

    /// One value of a type without blocks.
    #[inline]
    pub fn float(self, index: usize) -> f32 {
        if self.ty == ggml_type::F32 {
            return self.element(index);
        }
        let mut value = [0.0];
        self.slice(index..index + 1).read(&mut value);
        value[0]
    }

    #[inline]
    pub fn integer(self, index: usize) -> i64 {
        match self.ty {
            ggml_type::I32 => self.element::<i32>(index).into(),
            ggml_type::I64 => self.element(index),
            ty => panic!("indices cannot be {ty}"),
        }
    }

    /// An integer that must be below `limit`.
    #[inline]
    pub fn index(self, index: usize, limit: usize) -> usize {
        checked_index(self.integer(index), limit)
    }

    /// Like [`Self::try_floats`], to write.
    ///
    /// # Safety
    /// Nothing else may use the row during `'a`.
    #[inline]
    pub unsafe fn try_floats_mut<'a>(self) -> Option<&'a mut [f32]> {
        // SAFETY: the row lies in its tensor and is aligned, and the caller has it alone.
        self.is_plain().then(|| unsafe { slice::from_raw_parts_mut(self.data.cast(), self.len) })
    }

    /// # Safety
    /// Nothing else may use the row during `'a`.
    pub unsafe fn elements_mut<'a, T: Pod>(self) -> &'a mut [T] {
        assert!(!self.has_gaps() && size_of::<T>() == self.ty.block_bytes());
        // SAFETY: the row lies in its tensor, and the caller has it alone.
        bytemuck::cast_slice_mut(unsafe { &mut *self.memory() })
    }

    /// # Safety
    /// Nothing else may be using the row.
    pub unsafe fn write(self, values: &[f32]) {
        assert_eq!(values.len(), self.len);
        let len = self.ty.block_len();
        // SAFETY: each piece lies in the row, which the caller has alone.
        unsafe {
            if !self.has_gaps() {
                convert::from_floats(self.ty, values, &mut *self.memory());
            } else if self.ty == ggml_type::F32 {
                for (index, &value) in values.iter().enumerate() {
                    self.data.add(index * self.stride).cast::<f32>().write_unaligned(value);
                }
            } else {
                for (index, block) in values.chunks_exact(len).enumerate() {
                    convert::from_floats(self.ty, block, &mut *self.slice(index * len..(index + 1) * len).memory());
                }
            }
        }
    }

    /// Takes the elements of a row of the same length: bit for bit if it has the same type, and otherwise by way of
    /// `spare`, which must be as long.
    ///
    /// # Safety
    /// Nothing else may be using this row. If the types differ, it must not overlap the source.
    pub unsafe fn assign(self, source: Self, spare: &mut [f32]) {
        /// # Safety
        /// As for `assign`, of rows whose blocks have `N` bytes.
        unsafe fn one_by_one<const N: usize>(target: Row, source: Row) {
            for index in 0..target.blocks() {
                // SAFETY: both blocks lie in their rows.
                unsafe { target.data.add(index * target.stride).copy_from(source.data.add(index * source.stride), N) }
            }
        }
        assert_eq!(self.len, source.len);
        // SAFETY: all that is written lies in this row, which the caller has alone.
        unsafe {
            if self.ty != source.ty {
                return match self.try_floats_mut() {
                    Some(values) => source.read(values),
                    None => self.write(source.floats(spare)),
                };
            }
            match self.ty.block_bytes() {
                _ if !self.has_gaps() && !source.has_gaps() => self.data.copy_from(source.data, self.memory().len()),
                2 => one_by_one::<2>(self, source),
                4 => one_by_one::<4>(self, source),
                size => (0..self.blocks()).for_each(|index| {
                    self.data.add(index * self.stride).copy_from(source.data.add(index * source.stride), size);
                }),
            }
        }
    }
}
