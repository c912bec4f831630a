// A saved state. The first byte chooses the model and its KV-cache layout, and the second what the rest is restored as.
#include "../capi-tests/support/architectures.h"
#include "support/target.h"

enum Form { WHOLE, SEQUENCE, PARTIAL, WHOLE_FILE, SEQUENCE_FILE, N_FORMS };

static Bytes saved(const llama_context_ptr & context, Form form) {
    const llama_token tokens[] = {1, 2};
    if (form == WHOLE_FILE || form == SEQUENCE_FILE) {
        CHECK(form == WHOLE_FILE ? llama_state_save_file(context.get(), "seed.state", tokens, 2) : llama_state_seq_save_file(context.get(), "seed.state", 0, tokens, 2));
        return read_file("seed.state");
    }
    const llama_state_seq_flags flags = form == PARTIAL ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0;
    Bytes state(form == WHOLE ? llama_state_get_size(context.get()) : llama_state_seq_get_size_ext(context.get(), 0, flags), 0);
    uint8_t * data = reinterpret_cast<uint8_t *>(state.data());
    CHECK(state.size() == (form == WHOLE ? llama_state_get_data(context.get(), data, state.size()) : llama_state_seq_get_data_ext(context.get(), data, state.size(), 0, flags)));
    return state;
}

static bool restore(const llama_context_ptr & context, Form form, const Bytes & state) {
    const uint8_t * data = reinterpret_cast<const uint8_t *>(state.data());
    llama_token tokens[4];
    size_t count = 0;
    switch (form) {
        case WHOLE: return llama_state_set_data(context.get(), data, state.size());
        case SEQUENCE: return llama_state_seq_set_data(context.get(), data, state.size(), 1);
        case PARTIAL: return llama_state_seq_set_data_ext(context.get(), data, state.size(), 1, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        case WHOLE_FILE: return llama_state_load_file(context.get(), MemoryFile(state).path.c_str(), tokens, 4, &count);
        default: return llama_state_seq_load_file(context.get(), MemoryFile(state).path.c_str(), 1, tokens, 4, &count);
    }
}

struct Subject {
    llama_context_ptr context;
    Bytes at_first;
};

// A small n_embd, so that a state is mostly structure and not keys and values.
static const std::vector<Subject> & subjects() {
    static const std::vector<Subject> all = [] {
        std::vector<Subject> all;
        const Settings narrow{{".embedding_length", 8}, {".feed_forward_length", 8}, {".rope.dimension_sections", std::vector<int>{1, 1, 0, 0}},
                              {".ssm.inner_size", 16}, {".ssm.state_size", 2}, {".ssm.conv_kernel", 2}};
        for (const std::string name : {"llama", "gemma3", "qwen2vl", "mamba", "lfm2"}) {
            Blueprint blueprint = blueprints().at(name);
            blueprint.settings = blueprint.settings + narrow;
            const llama_model_ptr model = load(blueprint.write(name));
            for (const bool unified : {false, true}) {
                auto context = start(model.get(), [&](auto & params) {
                    params.n_ctx = 256, params.n_ubatch = 8, params.n_seq_max = 2, params.n_threads = params.n_threads_batch = 1;
                    params.kv_unified = unified, params.swa_full = false;
                    if (unified) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
                });
                CHECK(process(context, {{0, 0, 3}, {1, 0, 2, 1}}) == 0);
                const Bytes state = saved(context, WHOLE);
                all.push_back({std::move(context), state});
            }
        }
        return all;
    }();
    return all;
}

static bool attempt(const Bytes & input) {
    if (input.size() < 2) return false;
    const auto & [context, at_first] = subjects()[uint8_t(input[0]) % subjects().size()];
    const bool restored = restore(context, Form(uint8_t(input[1]) % N_FORMS), input.substr(2));
    if (restored) {
        // Whatever was accepted can be used, edited, saved and restored.
        const llama_memory_t memory = llama_get_memory(context.get());
        llama_token token = 1;
        llama_decode(context.get(), llama_batch_get_one(&token, 1));
        llama_memory_seq_cp(memory, 1, 0, -1, -1);
        if (llama_memory_can_shift(memory)) llama_memory_seq_add(memory, 0, -1, -1, 1);
        llama_decode(context.get(), llama_batch_get_one(&token, 1));
        CHECK(restore(context, WHOLE, saved(context, WHOLE)) && restore(context, WHOLE, at_first));
    }
    CHECK(saved(context, WHOLE) == at_first);
    return restored;
}

static std::vector<Bytes> seeds() {
    std::vector<Bytes> all;
    for (size_t subject = 0; subject < subjects().size(); subject++) {
        for (int form = 0; form < N_FORMS; form++) all.push_back(Bytes{char(subject), char(form)} + saved(subjects()[subject].context, Form(form)));
    }
    return all;
}
