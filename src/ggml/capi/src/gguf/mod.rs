//! `gguf.h`.

mod files;
mod metadata;
mod tensors;

/// The result of a change that has no way to fail.
#[track_caller]
fn or_abort<T>(result: Result<T, ggml_gguf::Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => ggml_backend::abort!("{error}"),
    }
}
