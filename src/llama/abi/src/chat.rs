//! Conversations.

use std::ffi::c_char;

/// One turn of a conversation.
#[repr(C)]
pub struct llama_chat_message {
    /// Usually "system", "user" or "assistant".
    pub role: *const c_char,
    pub content: *const c_char,
}
