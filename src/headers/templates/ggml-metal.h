// Apple's GPUs. These functions are in libggml-metal, which exists only on macOS.

#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
