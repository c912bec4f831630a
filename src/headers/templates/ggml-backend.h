// Devices, their memory and their queues of work, and the scheduler that spreads a graph over them.

#pragma once

#include "ggml.h"
#include "ggml-alloc.h"

#define GGML_BACKEND_API GGML_API

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_backend_device;
struct ggml_backend_event;
struct ggml_backend_reg;
struct ggml_backend_sched;

@TYPES@

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
