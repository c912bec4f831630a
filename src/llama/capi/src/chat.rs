//! Turning a conversation into a prompt.

use std::ffi::c_char;

use anyhow::Result;
use llama_abi::llama_chat_message;
use llama_chat::{Message, Template};

use crate::boundary::{array, array_mut, c_str, guard};

/// Formats a conversation, and returns the length of the whole prompt, or -1 if the template is not known.
///
/// `tmpl` is the name of a built-in template, or a Jinja template that resembles one, or NULL for ChatML. `add_ass`
/// ends the prompt where the assistant's answer begins. At most `length` bytes are written, with NUL if it fits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_chat_apply_template(
    tmpl: *const c_char,
    chat: *const llama_chat_message,
    n_msg: usize,
    add_ass: bool,
    buf: *mut c_char,
    length: i32,
) -> i32 {
    // SAFETY: the texts are null or C strings, `chat` has `n_msg` messages, and `buf` is null or has `length` bytes.
    guard(-1, || unsafe {
        let name = if tmpl.is_null() { c"chatml" } else { c_str(tmpl, "the template")? };
        // Callers probe for support in this way, so it is no error.
        let Some(template) = Template::find(name.to_bytes()) else { return Ok(-1) };
        let read = |message: &llama_chat_message| {
            let role = c_str(message.role, "a role")?;
            let text = c_str(message.content, "a message's content")?;
            Ok(Message { role: role.to_bytes(), content: text.to_bytes() })
        };
        let messages: Vec<_> = array(chat, n_msg, "the conversation")?.iter().map(read).collect::<Result<_>>()?;
        let mut prompt = template.apply(&messages, add_ass);
        let len = i32::try_from(prompt.len())?;
        if !buf.is_null() {
            prompt.push(0);
            prompt.truncate(length.max(0) as usize);
            array_mut(buf.cast(), prompt.len(), "the buffer")?.copy_from_slice(&prompt);
        }
        Ok(len)
    })
}

/// Writes up to `len` names of built-in templates, and returns how many there are. `output` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_chat_builtin_templates(output: *mut *const c_char, len: usize) -> i32 {
    let names = llama_chat::names();
    let count = names.len();
    // SAFETY: `output` is null or has room for `len` pointers.
    let slots = unsafe { array_mut(output, len.min(count), "the output") }.unwrap_or_default();
    for (slot, name) in slots.iter_mut().zip(names) {
        *slot = name.as_ptr();
    }
    count as i32
}
