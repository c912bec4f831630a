// NaN in the KV cache or a recurrent state reaches only the tokens that attend to it, and is gone once the tokens that
// caused it are removed.
#include "support/architectures.h"
#include "support/runs.h"

// From llama.cpp's llama-ext.h, which it does not install.
std::vector<ggml_tensor *> llama_memory_get_tensors(llama_memory_t memory);

using Bytes = std::vector<uint8_t>;

// Text 0 has no even token.
constexpr llama_token POISON = 2;

static llama_model_ptr poisoned(const std::string & name) {
    Blueprint blueprint = blueprints().at(name);
    blueprint.edit = [earlier = blueprint.edit](Weights & weights) {
        if (earlier) earlier(weights);
        Weight & table = weights.at("token_embd.weight");
        std::fill_n(&table.values[POISON * table.shape[0]], table.shape[0], NAN);
    };
    return load(blueprint.write(name));
}

// Forty tokens, of which the one at position 20 is the poison. With no output, nothing shows that it was there.
static int poison(const llama_context_ptr & context, llama_seq_id sequence, bool with_output = false) {
    llama_batch batch = llama_batch_init(40, 0, 1);
    for (int & at = batch.n_tokens; at < 40; at++) {
        batch.pos[at] = at, batch.token[at] = at == 20 ? POISON : token_at(at), batch.logits[at] = with_output && at == 39;
        batch.n_seq_id[at] = 1, batch.seq_id[at][0] = sequence;
    }
    const int status = llama_decode(context.get(), batch);
    llama_batch_free(batch);
    return status;
}

static void forgotten(const std::string & name, llama_flash_attn_type flash) {
    const auto model = poisoned(name);
    const auto fresh = [&] { return start(model.get(), [&](auto & params) { params.flash_attn_type = flash, params.kv_unified = true; }); };
    const auto clean = fresh(), context = fresh();
    const llama_memory_t memory = llama_get_memory(context.get());
    // The poison's own logit is NaN where the output matrix is tied to the token embedding.
    const auto answer = [](const llama_context_ptr & context, llama_pos from) {
        Floats logits = decode(context, {{0, from, from + 4}});
        for (size_t at = POISON; at < logits.size(); at += N_VOCAB) logits[at] = 0;
        return logits;
    };
    const Floats first = answer(clean, 0);
    Bytes state(llama_state_get_size(clean.get()));
    CHECK(llama_state_get_data(clean.get(), state.data(), state.size()) == state.size());
    const Floats second = answer(clean, 4);
    decode(clean, {{0, 8, 20}});
    const Floats third = answer(clean, 20);

    CHECK(poison(context, 0) == 0 && std::isnan(decode(context, {{0, 40, 41}})[0]));
    llama_memory_clear(memory, true);
    CHECK(answer(context, 0) == first);

    CHECK(llama_memory_seq_rm(memory, 0, -1, -1) && poison(context, 0) == 0 && llama_memory_seq_rm(memory, 0, -1, -1));
    CHECK(answer(context, 0) == first);

    llama_memory_clear(memory, false);
    CHECK(poison(context, 1) == 0 && near(answer(context, 0), first));
    llama_memory_seq_keep(memory, 0);
    CHECK(near(answer(context, 4), second));

    llama_memory_clear(memory, false);
    CHECK(poison(context, 0) == 0 && llama_state_set_data(context.get(), state.data(), state.size()) == state.size());
    CHECK(answer(context, 4) == second);

    // The tokens before the poison were in its batch.
    llama_memory_clear(memory, false);
    CHECK(poison(context, 0) == 0);
    if (llama_memory_seq_rm(memory, 0, 20, -1)) CHECK(answer(context, 20) == third);

    llama_memory_clear(memory, false);
    int n_asked = 0;
    llama_set_abort_callback(context.get(), [](void * n_asked) { return ++*static_cast<int *>(n_asked) > 25; }, &n_asked);
    CHECK(poison(context, 0) == 2);
    llama_set_abort_callback(context.get(), nullptr, nullptr);
    CHECK(answer(context, 0) == first);
}

// Other backends do not ignore what is masked, so once NaN has shown, none may be left in a free cell.
static void zeroed(const std::string & name, llama_flash_attn_type flash) {
    const auto model = poisoned(name);
    const auto context = start(model.get(), [&](auto & params) { params.flash_attn_type = flash; });
    const llama_memory_t memory = llama_get_memory(context.get());
    const auto has_nan = [&] {
        for (const ggml_tensor * tensor : llama_memory_get_tensors(memory)) {
            const auto * values = static_cast<const ggml_fp16_t *>(tensor->data);
            const auto is_nan = [](ggml_fp16_t value) { return std::isnan(ggml_fp16_to_fp32(value)); };
            if (tensor->type == GGML_TYPE_F16 && std::any_of(values, values + ggml_nelements(tensor), is_nan)) return true;
        }
        return false;
    };
    CHECK(poison(context, 0, true) == 0 && llama_get_logits(context.get()));
    llama_memory_seq_cp(memory, 0, 1, -1, -1);
    CHECK(llama_memory_seq_rm(memory, 0, -1, -1));
    decode(context, {{2, 0, 4}});
    CHECK(has_nan() && llama_memory_seq_rm(memory, 1, -1, -1));
    decode(context, {{2, 4, 5}});
    CHECK(!has_nan());

    CHECK(poison(context, 0, true) == 0 && has_nan());
    llama_memory_clear(memory, false);
    decode(context, {{0, 0, 4}});
    CHECK(!has_nan());
}

int main(int argc, char ** argv) {
    Tests tests;
    for (const auto flash : {LLAMA_FLASH_ATTN_TYPE_ENABLED, LLAMA_FLASH_ATTN_TYPE_DISABLED}) {
        const std::string how = flash == LLAMA_FLASH_ATTN_TYPE_ENABLED ? " with flash attention" : " without flash attention";
        // One for each kind of memory and of attention.
        for (const std::string name : {"llama", "gemma3", "gpt-oss", "bloom", "deepseek2", "deepseek32", "minimax-m3", "glm5-next", "qwen4exp", "deepseek4",
                                       "deepseek41", "inkling2", "metis16", "mamba", "rwkv7", "qwen35", "minimax-01"}) {
            tests.emplace_back("forgotten by " + name + how, [=] { forgotten(name, flash); });
        }
        for (const std::string name : {"llama", "gemma3", "deepseek4"}) tests.emplace_back("zeroed by " + name + how, [=] { zeroed(name, flash); });
    }
    return run_tests(tests, argc, argv);
}
