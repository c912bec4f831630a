//! Strided access to tensors of any type.
//!
//! An operator may run in place, so a [`View`] holds no reference to its tensor. It lends a [`Row`] at a time for
//! reading. Writing is `unsafe`, for the few loops that keep threads and rows apart.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::slice;

use bytemuck::Pod;
use ggml_abi::{Layout, Tensor, ggml_type};

use crate::convert;
use crate::failure::checked_index;

/// The coordinates of a row: those of dimensions 1 to 3.
pub type RowIndex = [usize; 3];

/// A [`Layout`] over host memory that lives for `'a`.
#[derive(Clone, Copy)]
pub struct View<'a> {
    layout: Layout,
    data: *mut u8,
    /// The end of the memory that the view was first made over.
    end: *mut u8,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a view either borrows its memory, or has the promise to `View::new` that reads do not race. Each write is
// `unsafe`.
unsafe impl Sync for View<'_> {}

impl Deref for View<'_> {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl<'a> View<'a> {
    /// # Safety
    /// The tensor must stay in host memory during `'a`, and no part of it may be written while it is read through the
    /// view or a slice from it.
    #[inline]
    pub unsafe fn new(tensor: Tensor) -> Self {
        let layout = tensor.layout();
        let data = tensor.data();
        assert!(layout.is_empty() || !data.is_null(), "{tensor:?} has no memory");
        Self { layout, data, end: data.wrapping_add(layout.n_bytes()), memory: PhantomData }
    }

    /// A view for reading only.
    pub fn of_bytes(layout: Layout, bytes: &'a [u8]) -> Self {
        assert!(layout.n_bytes() <= bytes.len());
        let Range { start, end } = bytes.as_ptr_range();
        Self { layout, data: start.cast_mut(), end: end.cast_mut(), memory: PhantomData }
    }

    pub fn of_floats(values: &'a mut [f32], ne: [usize; 4]) -> Self {
        let layout = Layout::contiguous(ggml_type::F32, ne);
        assert_eq!(values.len(), layout.n_elements());
        let Range { start, end } = values.as_mut_ptr_range();
        Self { layout, data: start.cast(), end: end.cast(), memory: PhantomData }
    }

    pub fn overlaps(&self, other: &View) -> bool {
        self.data < other.data.wrapping_add(other.n_bytes()) && other.data < self.data.wrapping_add(self.n_bytes())
    }

    /// Whether both name the same elements at the same addresses.
    pub fn is_same(&self, other: &View) -> bool {
        self.data == other.data && self.layout == other.layout
    }

    /// The coordinates of some rows, counted in order.
    #[inline]
    pub fn row_indices(&self, rows: Range<usize>) -> impl Iterator<Item = RowIndex> + use<> {
        let [_, n1, n2, _] = self.ne;
        let mut next = if rows.start == 0 { [0; 3] } else { self.row_index(rows.start) };
        rows.map(move |_| {
            let at @ [i1, i2, i3] = next;
            next = if i1 + 1 < n1 {
                [i1 + 1, i2, i3]
            } else if i2 + 1 < n2 {
                [0, i2 + 1, i3]
            } else {
                [0, 0, i3 + 1]
            };
            at
        })
    }

    #[inline]
    pub fn row(&self, at @ [i1, i2, i3]: RowIndex) -> Row<'a> {
        let Layout { ty, ne: [len, n1, n2, n3], nb } = self.layout;
        assert!(i1 < n1 && i2 < n2 && i3 < n3, "there is no row {at:?} in {:?}", [n1, n2, n3]);
        Row { ty, len, stride: nb[0], data: self.data.wrapping_add(self.row_offset(at)), memory: PhantomData }
    }

    /// The bytes from the start of a row to the end of the view's memory, for kernels that take many rows at once.
    #[inline]
    pub fn bytes_from(&self, at: RowIndex) -> &'a [u8] {
        let bytes = match self.end.addr() - self.data.addr() {
            0 => &[],
            // SAFETY: the range lies in the view's memory, which lives for `'a` and is not written while it is read.
            len => unsafe { slice::from_raw_parts(self.data, len) },
        };
        &bytes[self.row_offset(at)..]
    }

    /// An element of an `I32` view.
    #[inline]
    pub fn i32_at(&self, i0: usize, row: RowIndex) -> i32 {
        bytemuck::pod_read_unaligned(&self.bytes_from(row)[i0 * self.nb[0]..][..4])
    }

    /// The row that lands on `at` when the view is broadcast.
    #[inline]
    pub fn broadcast_row(&self, at: RowIndex) -> Row<'a> {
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
        let [i0, row @ ..] = start;
        let offset = i0 / self.ty.block_len() * self.nb[0] + self.row_offset(row);
        // Only an empty part can start past the end.
        let data = self.data.wrapping_add(offset).min(self.end);
        Self { layout: Layout { ne, ..self.layout }, data, ..*self }
    }

    /// Elements in another layout, from `offset` bytes into a contiguous view.
    pub fn region(&self, layout: Layout, offset: usize) -> Self {
        assert!(self.is_contiguous() && (layout.is_empty() || offset + layout.n_bytes() <= self.n_bytes()));
        Self { layout, data: self.data.wrapping_add(offset).min(self.end), ..*self }
    }

    /// A contiguous view in another shape.
    pub fn reshaped(&self, ne: [usize; 4]) -> Self {
        let layout = Layout::contiguous(self.ty, ne);
        assert_eq!(self.n_elements(), layout.n_elements());
        self.region(layout, 0)
    }

    /// Dimension `i` becomes dimension `axes[i]`, as in `ggml_permute`.
    pub fn permute(&self, axes: [usize; 4]) -> Self {
        assert!(axes[0] == 0 || self.ty.block_len() == 1);
        Self { layout: self.layout.permuted(axes), ..*self }
    }

    pub fn transpose(&self) -> Self {
        self.permute([1, 0, 2, 3])
    }

    /// All elements of a contiguous view.
    pub fn flat(&self) -> Row<'a> {
        self.reshaped([self.n_elements(), 1, 1, 1]).row([0; 3])
    }
}

/// Elements of a [`View`] at equal distances.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub ty: ggml_type,
    pub len: usize,
    stride: usize,
    data: *mut u8,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a row comes from a view, whose reads do not race. Each write is `unsafe`.
unsafe impl Sync for Row<'_> {}

impl<'a> Row<'a> {
    /// The range must consist of whole blocks.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let skipped = if self.ty.is_quantized() { range.start / self.ty.block_len() } else { range.start };
        Self { len: range.len(), data: self.data.wrapping_add(skipped * self.stride), ..self }
    }

    pub fn address(self) -> usize {
        self.data.addr()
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
    pub fn bytes(self) -> &'a [u8] {
        assert!(!self.has_gaps());
        // SAFETY: the row lies in its tensor, and is not written while it is read.
        unsafe { &*self.memory() }
    }

    /// The elements where they lie, if they are an ordinary slice of `f32`.
    #[inline]
    pub fn try_floats(self) -> Option<&'a [f32]> {
        // SAFETY: the row is aligned and lies in its tensor, and is not written while it is read.
        self.is_f32_slice().then(|| unsafe { slice::from_raw_parts(self.data.cast(), self.len) })
    }

    #[inline]
    fn is_f32_slice(self) -> bool {
        self.ty == ggml_type::F32 && (self.stride == 4 || self.len == 1) && self.data.cast::<f32>().is_aligned()
    }

    /// For operators that take nothing but contiguous rows of `f32`.
    #[inline]
    pub fn as_f32(self) -> &'a [f32] {
        self.try_floats().expect("the operand's rows must be f32 without gaps")
    }

    /// The values, in `spare` unless they can be read where they are.
    #[inline]
    pub fn floats(self, spare: &'a mut [f32]) -> &'a [f32] {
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
            for (index, value) in values.iter_mut().enumerate() {
                *value = self.element(index);
            }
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
    /// The row must be writable, and nothing else may use it while the slice is in use.
    #[inline]
    pub unsafe fn try_floats_mut(self) -> Option<&'a mut [f32]> {
        // SAFETY: the row lies in its tensor and is aligned, and the caller has it alone.
        self.is_f32_slice().then(|| unsafe { slice::from_raw_parts_mut(self.data.cast(), self.len) })
    }

    /// # Safety
    /// The row must be writable, and nothing else may use it while the slice is in use.
    pub unsafe fn elements_mut<T: Pod>(self) -> &'a mut [T] {
        assert!(!self.has_gaps() && size_of::<T>() == self.ty.block_bytes());
        // SAFETY: the row lies in its tensor, and the caller has it alone.
        bytemuck::cast_slice_mut(unsafe { &mut *self.memory() })
    }

    /// # Safety
    /// The row must be writable, and nothing else may be using it.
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
    /// This row must be writable, and nothing else may be using it. If the types differ, it must not overlap the
    /// source.
    pub unsafe fn assign(self, source: Row, spare: &mut [f32]) {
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
                size => {
                    for index in 0..self.blocks() {
                        self.data.add(index * self.stride).copy_from(source.data.add(index * source.stride), size);
                    }
                }
            }
        }
    }
}
