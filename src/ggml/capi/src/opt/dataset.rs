//! Datasets.

use ggml_core::opt::{Dataset, Trainer};

use crate::prelude::*;

/// Room for `ndata` examples of `ne_datapoint` elements, each with `ne_label` (which may be 0) of label. They are
/// shuffled in shards of `ndata_shard`. NULL if there is not enough memory.
#[export]
pub extern "C-unwind" fn ggml_opt_dataset_init(
    type_data: CEnum<ggml_type>,
    type_label: CEnum<ggml_type>,
    ne_datapoint: i64,
    ne_label: i64,
    ndata: i64,
    ndata_shard: i64,
) -> Option<Box<Dataset>> {
    // SAFETY: the header forbids the use of a dataset's tensors once it is freed.
    unsafe {
        Dataset::new(
            (known(type_data), size(ne_datapoint)),
            (known(type_label), size(ne_label)),
            size(ndata),
            size(ndata_shard),
        )
    }
    .map(Box::new)
}

/// Frees a dataset and its tensors.
#[export]
pub extern "C-unwind" fn ggml_opt_dataset_free(dataset: Option<Box<Dataset>>) {
    drop(dataset);
}

/// How many examples it has.
#[export]
pub extern "C-unwind" fn ggml_opt_dataset_ndata(dataset: Arg<&Dataset>) -> i64 {
    dataset.n_examples() as i64
}

/// The examples, one a row, in host memory for the caller to fill.
#[export]
pub extern "C-unwind" fn ggml_opt_dataset_data(dataset: Arg<&Dataset>) -> Tensor {
    dataset.data
}

/// Their labels, or NULL.
#[export]
pub extern "C-unwind" fn ggml_opt_dataset_labels(dataset: Arg<&Dataset>) -> Option<Tensor> {
    dataset.labels
}

/// Shuffles the first `idata` examples, or all if that is negative.
#[export]
pub extern "C-unwind" fn ggml_opt_dataset_shuffle(
    mut opt_ctx: Arg<&mut Trainer>,
    mut dataset: Arg<&mut Dataset>,
    idata: i64,
) {
    opt_ctx.shuffle(&mut dataset, idata.try_into().ok());
}

/// Copies batch number `ibatch` into tensors, whose size is that of a batch. `labels_batch` is NULL if there are no
/// labels.
#[export]
pub extern "C-unwind" fn ggml_opt_dataset_get_batch(
    dataset: Arg<&Dataset>,
    data_batch: Arg<Tensor>,
    labels_batch: Option<Tensor>,
    ibatch: i64,
) {
    dataset.upload_batch(size(ibatch), *data_batch, labels_batch);
}

/// Copies batch number `ibatch` into host memory, where a batch of examples has `nb_data_batch` bytes.
#[export]
pub unsafe extern "C-unwind" fn ggml_opt_dataset_get_batch_host(
    dataset: Arg<&Dataset>,
    data_batch: *mut c_void,
    nb_data_batch: usize,
    labels_batch: *mut c_void,
    ibatch: i64,
) {
    // SAFETY: the caller has room for a batch of each.
    let (data, labels) = unsafe {
        (
            array_mut(data_batch.cast(), nb_data_batch),
            array_mut(labels_batch.cast(), dataset.label_bytes(nb_data_batch)),
        )
    };
    dataset.copy_batch(size(ibatch), data, labels);
}
