// The C++ functions that llama.cpp's tools import from libllama. Rust can neither mangle their names nor make their
// containers, so each one here does just that, and leaves the work to src/ext/mod.rs.

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

// Only the names of these types are part of the symbols.
struct ggml_backend_buffer;
struct ggml_backend_buffer_type;
struct ggml_backend_device;
struct ggml_cgraph;
struct ggml_tensor;
struct llama_batch_ext;
struct llama_context;
struct llama_memory_i;
struct llama_model;
struct llama_quant_model_desc;
enum llama_decision_order : int;
enum llm_arch : int;
enum llm_kv : int;

struct llama_memory_breakdown_data {
    size_t model, context, compute;
};

using Breakdown = std::map<ggml_backend_buffer_type *, llama_memory_breakdown_data>;
using Tensors = std::vector<ggml_tensor *>;
using Buffers = std::vector<ggml_backend_buffer *>;

extern "C" {
int guanaco_arch_count();
const char * guanaco_arch_name(int);
bool guanaco_arch_is_implemented(int);
bool guanaco_arch_takes_mixed_batches(int);
void guanaco_arch_key(int, int, char *, size_t);
ggml_cgraph * guanaco_graph_reserve(llama_context *, uint32_t, uint32_t);
llama_model * guanaco_model_from_description(const llama_quant_model_desc *);
int32_t guanaco_model_n_experts(const llama_model *);
ggml_backend_device * guanaco_model_device(const llama_model *, int);
void guanaco_model_rotate_cache(const llama_model *, bool);
const char * guanaco_model_decision_label(const llama_model *, uint32_t);
uint32_t guanaco_model_setting(const llama_model *, const char *);
uint32_t guanaco_model_token_embeddings(const llama_model *, const int32_t *, uint32_t, float *);
void guanaco_context_usage(const llama_context *, void *, void (*)(void *, ggml_backend_buffer_type *, size_t, size_t, size_t));
void guanaco_memory_tensors(llama_memory_i *, bool, void *, void (*)(void *, ggml_tensor *, ggml_backend_buffer *));
bool guanaco_batch_set_decision_order(llama_batch_ext *, int32_t, int);
bool guanaco_batch_set_decision_group(llama_batch_ext *, int32_t, int32_t);
}

// Callers go on to load each architecture in the list, so it has those that can be loaded.
std::vector<llm_arch> llama_arch_all() {
    std::vector<llm_arch> all;
    for (int ordinal = 0; ordinal < guanaco_arch_count(); ordinal++) {
        if (guanaco_arch_is_implemented(ordinal)) all.push_back(llm_arch(ordinal));
    }
    return all;
}

const char * llama_arch_name(llm_arch arch) { return guanaco_arch_name(arch); }

llm_arch llama_arch_from_string(const std::string & name) {
    int ordinal = 0;
    while (ordinal < guanaco_arch_count() && name != guanaco_arch_name(ordinal)) ordinal++;
    return llm_arch(ordinal);
}

std::string llama_arch_kv_name(llm_arch arch, llm_kv key) {
    char name[256];
    guanaco_arch_key(arch, key, name, sizeof name);
    return name;
}

// There is no tensor parallelism.
bool llama_arch_supports_sm_tensor(llm_arch) { return false; }

bool llama_arch_supports_mixed_batch(llm_arch arch) { return guanaco_arch_takes_mixed_batches(arch); }

// Saving keeps all of a model's metadata and tensors, whatever they mean.
bool llama_arch_supports_save(llm_arch arch) { return guanaco_arch_is_implemented(arch); }

ggml_cgraph * llama_graph_reserve(llama_context * context, uint32_t n_tokens, uint32_t, uint32_t n_outputs) {
    return guanaco_graph_reserve(context, n_tokens, n_outputs);
}

llama_model * llama_quant_model_from_metadata(const llama_quant_model_desc * description) {
    return guanaco_model_from_description(description);
}

int32_t llama_model_n_expert(const llama_model * model) { return guanaco_model_n_experts(model); }

int32_t llama_model_n_devices(const llama_model * model) {
    int32_t count = 0;
    while (guanaco_model_device(model, count)) count++;
    return count;
}

ggml_backend_device * llama_model_get_device(const llama_model * model, int index) {
    return guanaco_model_device(model, index);
}

void llama_model_set_attn_rot(llama_model * model, bool value) { guanaco_model_rotate_cache(model, value); }

const char * llama_model_decision_label(const llama_model * model, uint32_t index) {
    return guanaco_model_decision_label(model, index);
}

uint32_t llama_model_get_tok_embd(const llama_model * model, float * out) {
    return guanaco_model_token_embeddings(model, nullptr, 0, out);
}

uint32_t llama_model_get_tok_embd_rows(const llama_model * model, const int32_t * tokens, uint32_t count, float * out) {
    return tokens && out ? guanaco_model_token_embeddings(model, tokens, count, out) : 0;
}

uint32_t llama_model_n_tokens_delay(const llama_model * model) { return guanaco_model_setting(model, "realtime_delay_tokens"); }

bool llama_model_classifier_free_guidance(const llama_model * model) {
    return guanaco_model_setting(model, "classifier_free_guidance");
}

Breakdown llama_get_memory_breakdown(const llama_context * context) {
    Breakdown all;
    guanaco_context_usage(context, &all, [](void * all, auto * type, size_t model, size_t memory, size_t compute) {
        (*static_cast<Breakdown *>(all))[type] = {model, memory, compute};
    });
    return all;
}

Tensors llama_memory_get_tensors(llama_memory_i * memory) {
    Tensors all;
    guanaco_memory_tensors(memory, false, &all, [](void * all, ggml_tensor * tensor, ggml_backend_buffer *) {
        static_cast<Tensors *>(all)->push_back(tensor);
    });
    return all;
}

Buffers llama_memory_get_buffers(llama_memory_i * memory) {
    Buffers all;
    guanaco_memory_tensors(memory, true, &all, [](void * list, ggml_tensor *, ggml_backend_buffer * buffer) {
        Buffers & all = *static_cast<Buffers *>(list);
        if (std::find(all.begin(), all.end(), buffer) == all.end()) all.push_back(buffer);
    });
    return all;
}

bool llama_batch_ext_set_decision_order(llama_batch_ext * batch, int32_t index, llama_decision_order order) {
    return guanaco_batch_set_decision_order(batch, index, order);
}

bool llama_batch_ext_set_decision_group(llama_batch_ext * batch, int32_t index, int32_t group) {
    return guanaco_batch_set_decision_group(batch, index, group);
}
