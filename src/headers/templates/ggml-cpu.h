// The CPU backend, and computing a graph without a backend.

#pragma once

#include "ggml.h"
#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

@TYPES@

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
