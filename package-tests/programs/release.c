// A mock of another release's libraries, in one file: what a probe calls, and the names that release_app.c links.
// release.h has that release's structs and their defaults.
#include <stdlib.h>

#include "release.h"

struct llama_model_params llama_model_default_params(void) { return LLAMA_MODEL_PARAMS; }
struct llama_context_params llama_context_default_params(void) { return LLAMA_CONTEXT_PARAMS; }
struct llama_model_quantize_params llama_model_quantize_default_params(void) { return LLAMA_MODEL_QUANTIZE_PARAMS; }
struct llama_perf_context_data llama_perf_context(void * context) { return LLAMA_PERF_CONTEXT_DATA; }

size_t ggml_tensor_overhead(void) { return 368; }
const char * ggml_op_name(int op) { return "ADD1"; }
void ggml_backend_load_all(void) {}
void ggml_backend_load_all_from_path(const char * folder) {}
size_t ggml_backend_dev_count(void) { return getenv("MOCK_GPU") != NULL; }
const char * ggml_backend_dev_name(void * device) { return "CUDA0"; }
void * ggml_backend_dev_get(size_t index) { return NULL; }
void * ggml_backend_dev_buffer_type(void * device) { return NULL; }
_Bool ggml_backend_buft_is_host(void * type) { return 0; }

#define ABORTS(name) void name(void) { abort(); }
ABORTS(MARK)
ABORTS(ggml_add_id)
ABORTS(ggml_add1)
ABORTS(ggml_backend_load)
ABORTS(ggml_graph_plan)
ABORTS(llama_decode)
ABORTS(llama_free_model)
ABORTS(llama_load_model_from_file)
ABORTS(llama_n_ctx)
ABORTS(llama_n_threads_batch)
ABORTS(llama_new_context_with_model)
ABORTS(llama_pooling_type)
ABORTS(llama_print_system_info)
ABORTS(llama_sampler_apply)
ABORTS(llama_sampler_accept)
ABORTS(llama_sampler_init_penalties)
