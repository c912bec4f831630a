// The device under test, which TEST_DEVICE names.
#pragma once

#include "check.h"

#include <ggml-cpp.h>

inline ggml_backend_dev_t device() {
    static const ggml_backend_dev_t found = [] {
        ggml_backend_load_all();
        return getenv("TEST_DEVICE") ? ggml_backend_dev_by_name(getenv("TEST_DEVICE")) : nullptr;
    }();
    if (!found) throw Failure{"TEST_DEVICE names no device"};
    return found;
}

inline ggml_backend_ptr open_backend() {
    ggml_backend_ptr backend(ggml_backend_dev_init(device(), nullptr));
    CHECK(backend);
    return backend;
}
