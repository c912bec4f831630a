// NVIDIA's GPUs. These functions are in libggml-cuda, which libggml also loads by itself.

#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

#define GGML_CUDA_NAME "CUDA"
#define GGML_CUBLAS_NAME "cuBLAS"
#define GGML_CUDA_MAX_DEVICES 16

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
