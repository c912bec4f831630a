//! Types that C knows by name only.

macro_rules! opaque {
    ($($(#[$doc:meta])* $name:ident)+) => {$(
        $(#[$doc])*
        #[repr(C)]
        pub struct $name([u8; 0]);
    )+};
}

opaque! {
    /// An arena of tensors and graphs.
    ggml_context
    /// One allocation in a context.
    ggml_object
    /// A thread pool.
    ggml_threadpool
    /// A graph allocator.
    ggml_gallocr
    /// A scheduler.
    ggml_backend_sched
    /// The metadata of a GGUF file.
    gguf_context
    /// Training examples.
    ggml_opt_dataset
    /// A training run.
    ggml_opt_context
    /// The losses and predictions of some batches.
    ggml_opt_result
}
