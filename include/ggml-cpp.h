// C++ pointers that own ggml's objects.

#pragma once

#include <memory>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml.h"
#include "gguf.h"

// Declares `NAME_ptr`, a `std::unique_ptr` to `struct NAME`, and its `NAME_deleter`.
#define GGML_DECLARE_OWNER(name, release)                         \
    struct name##_deleter {                                       \
        void operator()(name * object) const { release(object); } \
    };                                                            \
    using name##_ptr = std::unique_ptr<name, name##_deleter>

GGML_DECLARE_OWNER(ggml_context, ggml_free);
GGML_DECLARE_OWNER(gguf_context, gguf_free);
GGML_DECLARE_OWNER(ggml_gallocr, ggml_gallocr_free);
GGML_DECLARE_OWNER(ggml_backend, ggml_backend_free);
GGML_DECLARE_OWNER(ggml_backend_buffer, ggml_backend_buffer_free);
GGML_DECLARE_OWNER(ggml_backend_event, ggml_backend_event_free);
GGML_DECLARE_OWNER(ggml_backend_sched, ggml_backend_sched_free);
