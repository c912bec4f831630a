// GPUs through Vulkan. These functions are in libggml-vulkan, which libggml also loads by itself.

#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

#define GGML_VK_NAME "Vulkan"
#define GGML_VK_MAX_DEVICES 16

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
