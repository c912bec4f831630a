//! What `shim/shim.cpp` calls. The library does not export these.

use std::io::{self, Write};

use ggml_core::gguf::File;

use crate::prelude::*;

#[unsafe(no_mangle)]
extern "C-unwind" fn guanaco_abort(file: Arg<Text>, line: c_int, message: Arg<Text>) -> ! {
    ::ggml_backend::abort::with_message(format!(
        "{}:{line}: {}",
        file.path().display(),
        message.c_str().to_string_lossy()
    ))
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_log(level: CEnum<ggml_log_level>, text: Arg<Text>) {
    ::ggml_backend::log::text(level, text.c_str());
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_gguf_type_size(ty: CEnum<gguf_type>) -> usize {
    ty.get().and_then(ggml_gguf::type_size).unwrap_or(0)
}

type Append = extern "C" fn(to: *mut c_void, bytes: *const u8, len: usize);

struct Vector(Append, *mut c_void);

impl Write for Vector {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0(self.1, bytes.as_ptr(), bytes.len());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_gguf_write(file: Arg<&File>, only_meta: bool, append: Append, to: *mut c_void) {
    file.write(Vector(append, to), only_meta).unwrap_or_else(|error| abort!("cannot write a GGUF file: {error}"));
}
