//! Examples in host memory, in shards that can be shuffled.

use ggml_abi::{Tensor, ggml_type};
use ggml_backend::{Aliased, Buffer, host, require, transfer};

use crate::{Context, TENSOR_OVERHEAD, alloc};

pub struct Dataset {
    /// One row for each example.
    pub data: Tensor,
    pub labels: Option<Tensor>,
    shard_len: usize,
    /// The shards in the order in which batches take them.
    order: Vec<usize>,
    _storage: (Aliased<Buffer>, Aliased<Context>),
}

impl Dataset {
    /// `data` and `labels` give the type and length of a row. `None` if there is not enough memory.
    ///
    /// # Safety
    /// The tensors `data` and `labels` must not be used after the dataset is dropped.
    pub unsafe fn new(
        data: (ggml_type, usize),
        labels: (ggml_type, usize),
        len: usize,
        shard_len: usize,
    ) -> Option<Self> {
        require!(data.1 > 0 && len > 0 && shard_len > 0, "a dataset, its examples and its shards must not be empty");
        // SAFETY: the dataset keeps the context, and the caller is done with the tensors when it drops the dataset.
        let context = unsafe { Context::new(2 * TENSOR_OVERHEAD, true)?.aliased() };
        let matrix = |(ty, row_len)| context.tensor(ty, [row_len, len, 1, 1]);
        let data = matrix(data);
        let labels = (labels.1 > 0).then(|| matrix(labels));
        // SAFETY: the dataset keeps the buffer as long as the context.
        let buffer = unsafe { alloc::allocate_context(*context, host::buffer_type()) }?;
        let mut order = Vec::new();
        order.try_reserve_exact(len / shard_len).ok()?;
        order.extend(0..len / shard_len);
        Some(Self { data, labels, shard_len, order, _storage: (buffer, context) })
    }

    pub fn n_examples(&self) -> usize {
        self.data.ne()[1]
    }

    /// Shuffles the first `n_examples`, or all, given a source of numbers below a bound.
    pub(super) fn shuffle(&mut self, n_examples: Option<usize>, mut random_below: impl FnMut(usize) -> usize) {
        let n_shards = n_examples.map_or(self.order.len(), |count| {
            require!(
                count <= self.n_examples() && count.is_multiple_of(self.shard_len),
                "{count} examples are not whole shards"
            );
            count / self.shard_len
        });
        for last in (1..n_shards).rev() {
            self.order.swap(last, random_below(last + 1));
        }
    }

    /// The bytes of the labels that go with this many bytes of data.
    pub fn label_bytes(&self, data_bytes: usize) -> usize {
        self.labels.map_or(0, |labels| data_bytes / self.data.row_bytes() * labels.row_bytes())
    }

    /// Copies the rows of `table` for batch number `index`, whose size follows from that of `batch`.
    fn gather(&self, table: Tensor, index: usize, batch: &mut [u8]) {
        let shard_bytes = self.shard_len * table.row_bytes();
        let n_shards = batch.len() / shard_bytes;
        require!(batch.len().is_multiple_of(shard_bytes), "a batch of {} bytes is not whole shards", batch.len());
        require!(n_shards == 0 || index < self.order.len() / n_shards, "the dataset has no batch {index}");
        for (place, shard) in batch.chunks_exact_mut(shard_bytes).zip(&self.order[index * n_shards..]) {
            transfer::read(table, shard * shard_bytes, place);
        }
    }

    pub fn copy_batch(&self, index: usize, data: &mut [u8], labels: &mut [u8]) {
        require!(
            labels.len() == self.label_bytes(data.len()),
            "the batch must have room for each example's label, if any"
        );
        self.gather(self.data, index, data);
        if let Some(table) = self.labels {
            self.gather(table, index, labels);
        }
    }

    pub fn upload_batch(&self, index: usize, data: Tensor, labels: Option<Tensor>) {
        let form = |tensor: Tensor| (tensor.ty(), tensor.is_contiguous());
        require!(
            form(data) == form(self.data) && labels.map(form) == self.labels.map(form),
            "{data:?} and {labels:?} cannot hold a batch of {:?} and {:?}",
            self.data,
            self.labels
        );
        let mut data_bytes = vec![0; data.n_bytes()];
        let mut label_bytes = vec![0; labels.map_or(0, Tensor::n_bytes)];
        self.copy_batch(index, &mut data_bytes, &mut label_bytes);
        transfer::write(data, 0, &data_bytes);
        if let Some(labels) = labels {
            transfer::write(labels, 0, &label_bytes);
        }
    }
}
