// Giving tensors memory: one after another for good, or for as long as a graph needs them.

#pragma once

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_backend;
struct ggml_backend_buffer_type;
struct ggml_gallocr;

@TYPES@

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
