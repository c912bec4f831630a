// Training: datasets, losses and optimizers. `ggml_opt_fit` does it all in one call.

#pragma once

#include "ggml.h"
#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_opt_context;
struct ggml_opt_dataset;
struct ggml_opt_result;

@TYPES@

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
