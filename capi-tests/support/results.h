// What a model of any kind computes from a fixed text.
#pragma once

#include "runs.h"

// From llama.cpp's llama-ext.h, which it does not install.
enum llama_decision_order { QUESTION = 2, OPTION = 4 };
bool llama_batch_ext_set_decision_order(llama_batch_ext * batch, int32_t index, llama_decision_order order);
bool llama_batch_ext_set_decision_group(llama_batch_ext * batch, int32_t index, int32_t group);

// An F32 KV cache and no flash attention, so that rounding does not decide which experts or keys are picked.
inline void exactly(llama_context_params & params) {
    params.n_seq_max = 1, params.n_ctx = 256, params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
}

// Flash attention and an F16 KV cache, as programs have them unless they ask.
inline void by_default(llama_context_params & params) {
    params.n_seq_max = 1, params.n_ctx = 256;
}

using Configure = void (*)(llama_context_params &);

// The text ends with a question and three options, which only a decision head looks at.
inline Floats embeddings(llama_model * model, Configure configure) {
    const auto context = start(model, [&](auto & params) {
        configure(params);
        params.embeddings = true, params.pooling_type = LLAMA_POOLING_TYPE_NONE;
    });
    const llama_batch_ext_ptr batch(llama_batch_ext_init(context.get()));
    for (llama_pos at = 0; at < 24; at++) {
        const int index = llama_batch_ext_add_token(batch.get(), 0, token_at(at));
        CHECK(llama_batch_ext_set_pos(batch.get(), index, &at) && llama_batch_ext_set_output_logits(batch.get(), index, true));
        if (at >= 12 && at % 3) CHECK(llama_batch_ext_set_decision_order(batch.get(), index, at < 15 ? QUESTION : OPTION));
    }
    const int width = llama_model_n_embd_out(model);
    CHECK(llama_process(context.get(), width == 1 ? LLAMA_PROCESS_TYPE_DECODE : LLAMA_PROCESS_TYPE_ENCODE, batch.get()) == 0);
    return floats(llama_get_embeddings(context.get()), width == 1 ? 3 : 24 * width);
}

// Logits, or from an encoder its embeddings.
inline Floats results(llama_model * model, const Blueprint & blueprint, Configure configure = exactly) {
    CHECK(model);
    const auto context = start(model, [&](auto & params) {
        configure(params);
        // Without flash attention it sees every key.
        if (blueprint.architecture == "minimax-m3") params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    });
    if (blueprint.settings.count(".attention.causal") || !llama_get_memory(context.get())) return embeddings(model, configure);
    if (llama_model_has_encoder(model)) CHECK(process(context, {{0, 0, 30, 1}}, LLAMA_PROCESS_TYPE_ENCODE) == 0);
    // DeepSeek 4 compresses its KV in blocks of 128 tokens.
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model)), prompt = blueprint.architecture == "deepseek4" ? 126 : 24;
    Floats logits;
    for (const Run & run : {Run{0, 0, prompt}, Run{0, prompt, prompt + 1}, Run{0, prompt + 1, prompt + 4}}) {
        CHECK(process(context, {run}) == 0);
        logits = logits + floats(llama_get_logits(context.get()), n_vocab * (run.to - run.from));
    }
    // Some models rule tokens out, which llama.cpp may do only in a batch's first row.
    Floats possible;
    for (size_t at = 0; at < logits.size(); at++) {
        if (logits[at % n_vocab] > -1e30f) possible.push_back(logits[at]);
    }
    return possible;
}
