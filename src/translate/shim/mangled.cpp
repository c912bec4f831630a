// The C++ functions that libllama-common and node-llama-cpp import from libllama.
//
// llama.h is not included: it declares C functions that have the same names and arguments as some of these.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <vector>

struct ggml_backend_buffer_type;
struct llama_batch_ext;
enum llm_arch : int;

struct llama_memory_breakdown_data {
    size_t model, context, compute;
};

using Breakdown = std::map<ggml_backend_buffer_type *, llama_memory_breakdown_data>;
using Sizes = std::map<ggml_backend_buffer_type *, size_t>;

// Only these methods are called, and `this` is libllama's handle.
struct llama_model {
    Sizes memory_breakdown() const;
};

struct llama_context {
    Breakdown memory_breakdown() const;
};

// Exports `name` under its C++ name, as a call of libllama's C function `c_name`.
#define FORWARD_TO(c_name, result, name, parameters, arguments) \
    result c_function_for_##name parameters asm(#c_name); \
    result name parameters { return c_function_for_##name arguments; }
#define FORWARD(result, name, parameters, arguments) FORWARD_TO(name, result, name, parameters, arguments)

FORWARD(llama_context *, llama_get_ctx_other, (llama_context * context), (context))
FORWARD(bool, llama_supports_embd_row, (const llama_context * context), (context))
FORWARD(int32_t, llama_batch_ext_add_embd_row, (llama_batch_ext * batch, int32_t seq_id, int32_t row), (batch, seq_id, row))
FORWARD(const int32_t *, llama_model_target_layer_ids, (const llama_model * model), (model))
FORWARD(uint32_t, llama_model_target_layer_ids_n, (const llama_model * model), (model))
FORWARD(int32_t, llama_model_dflash_selector_top_k, (const llama_model * model), (model))
FORWARD(void, llama_set_embeddings_layer_inp, (llama_context * context, uint32_t layer, bool value), (context, layer, value))
FORWARD(void, llama_set_embeddings_layer_inp_dev, (llama_context * context, bool value), (context, value))
FORWARD(float *, llama_get_embeddings_layer_inp, (llama_context * context, uint32_t layer), (context, layer))
FORWARD(void, llama_set_nextn_layer_offset, (llama_context * context, int32_t offset), (context, offset))
FORWARD(void, llama_set_embeddings_nextn, (llama_context * context, bool value, bool masked), (context, value, masked))
FORWARD(float *, llama_get_embeddings_nextn, (llama_context * context), (context))
FORWARD(float *, llama_get_embeddings_nextn_ith, (llama_context * context, int32_t index), (context, index))
FORWARD_TO(llama_set_embeddings_nextn, void, llama_set_embeddings_pre_norm, (llama_context * context, bool value, bool masked),
           (context, value, masked))
FORWARD_TO(llama_get_embeddings_nextn, float *, llama_get_embeddings_pre_norm, (llama_context * context), (context))
FORWARD_TO(llama_get_embeddings_nextn_ith, float *, llama_get_embeddings_pre_norm_ith, (llama_context * context, int32_t index),
           (context, index))

// In libllama.
Breakdown llama_get_memory_breakdown(const llama_context * context);
std::vector<llm_arch> llama_arch_all();
const char * llama_arch_name(llm_arch arch);
llm_arch llama_arch_from_string(const std::string & name);
extern "C" {
void guanaco_model_usage(const llama_model * model, void * list, void (*add)(void *, ggml_backend_buffer_type *, size_t));
const char * ggml_backend_buft_name(ggml_backend_buffer_type * type);
void llama_log_get(void (**callback)(int, const char *, void *), void ** user_data);
}

Breakdown llama_context::memory_breakdown() const { return llama_get_memory_breakdown(this); }

Sizes llama_model::memory_breakdown() const {
    Sizes sizes;
    guanaco_model_usage(this, &sizes, [](void * sizes, ggml_backend_buffer_type * type, size_t size) {
        (*static_cast<Sizes *>(sizes))[type] += size;
    });
    return sizes;
}

extern "C" void llama_memory_breakdown_print(const llama_context * context) {
    const int info = 2;
    const auto mib = [](size_t bytes) { return std::to_string(bytes >> 20) + " MiB"; };
    void (*log)(int, const char *, void *);
    void * user_data;
    llama_log_get(&log, &user_data);
    for (const auto & [type, usage] : llama_get_memory_breakdown(context)) {
        const std::string line = std::string("llama: ") + ggml_backend_buft_name(type) + ": model " + mib(usage.model) +
                                 ", context " + mib(usage.context) + ", compute " + mib(usage.compute) + "\n";
        log(info, line.c_str(), user_data);
    }
}

// An app compares an architecture only with LLM_ARCH_UNKNOWN, and passes it back. So ours keep their order, and leave
// out that number, which is this in v0.9.0.
static const int APP_ARCH_UNKNOWN = 169;

static llm_arch app_arch(llm_arch ours) {
    if (ours == llama_arch_from_string("")) return llm_arch(APP_ARCH_UNKNOWN);
    return llm_arch(ours < APP_ARCH_UNKNOWN ? ours : ours + 1);
}

llm_arch llm_arch_from_string(const std::string & name) { return app_arch(llama_arch_from_string(name)); }

const char * llm_arch_name(llm_arch arch) {
    if (arch == APP_ARCH_UNKNOWN) return llama_arch_name(llama_arch_from_string(""));
    return llama_arch_name(llm_arch(arch < APP_ARCH_UNKNOWN ? arch : arch - 1));
}

std::vector<llm_arch> llm_arch_all() {
    std::vector<llm_arch> all = llama_arch_all();
    std::transform(all.begin(), all.end(), all.begin(), app_arch);
    return all;
}

// libllama learns these two facts of a model only as it loads it.
static bool is_among(llm_arch arch, std::initializer_list<const char *> names) {
    return std::any_of(names.begin(), names.end(), [&](const char * name) { return strcmp(name, llm_arch_name(arch)) == 0; });
}

bool llm_arch_is_recurrent(const llm_arch & arch) {
    return is_among(arch, {"mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7"});
}

bool llm_arch_is_hybrid(const llm_arch & arch) {
    return is_among(arch, {
        "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "falcon-h1", "glm5-next", "granitehybrid", "inkling2",
        "inkling2_loop", "jamba", "kimi-k3", "kimi-k31", "kimi-linear", "lfm2", "lfm2moe", "lfm3", "metis16",
        "minimax-01", "nemotron_h", "nemotron_h_moe", "plamo2", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "zaya1",
        "zonos3",
    });
}
