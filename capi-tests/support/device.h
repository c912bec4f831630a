// The device under test, the first that TEST_DEVICES lists.
#pragma once

#include "check.h"

#include <ggml-cpp.h>

inline ggml_backend_dev_t device() {
    static const ggml_backend_dev_t found = [] {
        ggml_backend_load_all();
        const std::string names = getenv("TEST_DEVICES") ? getenv("TEST_DEVICES") : "";
        return ggml_backend_dev_by_name(names.substr(0, names.find(',')).c_str());
    }();
    if (!found) throw Failure{"TEST_DEVICES names no device"};
    return found;
}

inline ggml_backend_ptr open_backend() {
    ggml_backend_ptr backend(ggml_backend_dev_init(device(), nullptr));
    CHECK(backend);
    return backend;
}
