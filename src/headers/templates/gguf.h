// GGUF files: typed metadata, a table of tensors, and then their data.

#pragma once

#include "ggml.h"

// The first four bytes of a file.
#define GGUF_MAGIC "GGUF"
// The key of a `UINT32` that replaces `GGUF_DEFAULT_ALIGNMENT`. It must be a power of two.
#define GGUF_KEY_GENERAL_ALIGNMENT "general.alignment"

#ifdef __cplusplus
extern "C" {
#endif

// The metadata and the table of tensors of one file.
struct gguf_context;

@TYPES@

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
