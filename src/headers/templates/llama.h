// Language models: loading them, tokenizing, decoding and sampling.
//
// No function here aborts or throws. One that fails logs the cause, and returns the value that its comment names.

#pragma once

#include "ggml.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml-opt.h"
#include "gguf.h"

#define LLAMA_H
#define LLAMA_API
#define DEPRECATED(declaration, advice) GGML_DEPRECATED(declaration, advice)

#ifdef __cplusplus
extern "C" {
#endif

@TYPES@

typedef struct llama_batch llama_batch;
typedef struct llama_chat_message llama_chat_message;
typedef struct llama_logit_bias llama_logit_bias;
typedef struct llama_model_quantize_params llama_model_quantize_params;
typedef struct llama_sampler_chain_params llama_sampler_chain_params;
typedef struct llama_token_data llama_token_data;
typedef struct llama_token_data_array llama_token_data_array;

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
