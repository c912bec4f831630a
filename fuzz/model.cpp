// A model's header, through loading and making a context to the first batches.
//
// If the header lists tensors, it is loaded as a file. If not, the weights take whatever shapes the metadata implies,
// as in a file whose tensors all agree with its metadata.
#include "../capi-tests/support/architectures.h"
#include "support/headers.h"

constexpr size_t MAX_WEIGHT_BYTES = 16 << 20;

static const Bytes & weight_bytes() {
    static const Bytes bytes = [] {
        const Floats values = seeded("weights", {128, MAX_WEIGHT_BYTES / 128 / sizeof(float)}).values;
        return Bytes(reinterpret_cast<const char *>(values.data()), MAX_WEIGHT_BYTES);
    }();
    return bytes;
}

static llama_model_ptr load_as_file(const Bytes & header) {
    static const MemoryFile file(weight_bytes());
    // Puts back the weights that an earlier, longer header has covered.
    file.write(header + weight_bytes().substr(header.size(), 1 << 16));
    return load(file.path);
}

static llama_model_ptr load_as_implied(const Metadata & header) {
    const auto fill = [](ggml_tensor * tensor, void *) {
        if (tensor->type == GGML_TYPE_I32) return ggml_backend_tensor_memset(tensor, 0, 0, ggml_nbytes(tensor));
        ggml_backend_tensor_set(tensor, weight_bytes().data(), 0, ggml_nbytes(tensor));
    };
    llama_model_params params = llama_model_default_params();
    params.no_alloc = true;
    const llama_model_ptr measured(llama_model_init_from_user(header.get(), fill, nullptr, params));
    if (!measured || llama_model_size(measured.get()) > MAX_WEIGHT_BYTES) return nullptr;
    params.no_alloc = false;
    return llama_model_ptr(llama_model_init_from_user(header.get(), fill, nullptr, params));
}

static bool run(llama_model * model, size_t variant) {
    char text[128];
    llama_model_desc(model, text, sizeof text);
    llama_model_n_head_kv(model), llama_model_n_swa(model), llama_model_rope_type(model), llama_model_n_cls_out(model);

    llama_context_params params = small_params();
    params.n_ctx = 256, params.n_batch = params.n_ubatch = 8, params.n_seq_max = 2, params.n_threads = params.n_threads_batch = 1;
    params.kv_unified = variant & 1, params.embeddings = variant & 2, params.swa_full = variant & 4;
    if (variant & 8) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    const llama_context_ptr context(llama_init_from_model(model, params));
    if (!context) return false;

    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::vector<llama_token> tokens{0, n_vocab - 1, n_vocab / 2};
    const llama_memory_t memory = llama_get_memory(context.get());
    if (llama_model_has_encoder(model) || !memory) {
        const bool encoded = llama_encode(context.get(), llama_batch_get_one(tokens.data(), 3)) == 0;
        if (!encoded || !memory) return encoded;
    }
    if (llama_decode(context.get(), llama_batch_get_one(tokens.data(), 3)) != 0) return false;
    if (const float * logits = llama_get_logits_ith(context.get(), -1)) floats(logits, n_vocab);
    if (llama_memory_can_shift(memory)) llama_memory_seq_add(memory, 0, -1, -1, 1);
    return llama_decode(context.get(), llama_batch_get_one(tokens.data(), 1)) == 0;
}

static bool attempt(const Bytes & input) {
    const Metadata header = parse_header(input);
    if (!header) return false;
    const llama_model_ptr model = gguf_get_n_tensors(header.get()) ? load_as_file(input) : load_as_implied(header);
    return model && run(model.get(), std::hash<Bytes>()(input));
}

static std::vector<Bytes> seeds() {
    std::vector<Bytes> all;
    for (auto [name, blueprint] : blueprints()) {
        const Metadata header = blueprint.header();
        llama_model_params params = llama_model_default_params();
        const auto list = [](ggml_tensor * tensor, void * entries) {
            static_cast<std::map<std::string, TensorEntry> *>(entries)->insert({tensor->name, {tensor->name, tensor->type, {tensor->ne, tensor->ne + GGML_MAX_DIMS}}});
        };
        std::map<std::string, TensorEntry> entries;
        const llama_model_ptr model(llama_model_init_from_user(header.get(), list, &entries, params));
        CHECK(model);
        if (llama_model_size(model.get()) > MAX_WEIGHT_BYTES - (1 << 20)) continue;
        all.push_back(header_bytes(header));
        // A file's weights are all floats, which as indices are out of range.
        const auto is_index = [](const auto & entry) { return entry.second.type == GGML_TYPE_I32; };
        if (std::any_of(entries.begin(), entries.end(), is_index)) continue;
        for (const auto & entry : entries) list_tensor(header, entry.second);
        all.push_back(header_bytes(header));
    }
    return all;
}
