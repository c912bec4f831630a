// The CPU back end, and computing a graph without a back end.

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
