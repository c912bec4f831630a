//! Types that C knows by name only.

/// What `llama_init_from_model` returns.
#[repr(C)]
pub struct llama_context([u8; 0]);
