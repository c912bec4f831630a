// The mangled names by which llama.cpp's tools ask how a model would be quantized. src/ext/quantize.rs answers.

#include <cstddef>

struct ggml_tensor;
struct llama_model;
struct llama_model_quantize_params;
struct quantize_state_impl;
enum ggml_type : int;
enum llama_ftype : int;

using Chooser = quantize_state_impl;

extern "C" {
ggml_type guanaco_quant_main_type(llama_ftype);
Chooser * guanaco_quant_new(const llama_model *, const llama_model_quantize_params *);
void guanaco_quant_free(Chooser *);
bool guanaco_quant_allows(const Chooser *, const ggml_tensor *);
void guanaco_quant_types(const Chooser *, llama_ftype, ggml_tensor **, ggml_type *, size_t);
}

ggml_type llama_ftype_get_default_type(llama_ftype ftype) {
    return guanaco_quant_main_type(ftype);
}

Chooser * llama_quant_init(const llama_model * model, const llama_model_quantize_params * params) {
    return guanaco_quant_new(model, params);
}

void llama_quant_free(Chooser * chooser) {
    guanaco_quant_free(chooser);
}

bool llama_quant_tensor_allows_quantization(const Chooser * chooser, const ggml_tensor * tensor) {
    return guanaco_quant_allows(chooser, tensor);
}

void llama_quant_compute_types(Chooser * chooser, llama_ftype ftype, ggml_tensor ** tensors, ggml_type * types, size_t count) {
    guanaco_quant_types(chooser, ftype, tensors, types, count);
}
