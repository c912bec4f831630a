// Running batches through a context.
#pragma once

#include "models.h"

// Three sequences of 256 tokens, on two threads.
inline llama_context_params small_params() {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 768;
    params.n_batch = params.n_ubatch = 256;
    params.n_seq_max = 3;
    params.n_threads = params.n_threads_batch = 2;
    return params;
}

inline llama_context_ptr start(llama_model * model, std::function<void(llama_context_params &)> change = {}) {
    llama_context_params params = small_params();
    if (change) change(params);
    llama_context_ptr context(llama_init_from_model(model, params));
    CHECK(context);
    return context;
}

// Every sequence has the same text, unless a run names another.
inline llama_token token_at(llama_pos position, int text = 0) {
    return (position * position + 31 * position + 17 * text + 5) % N_VOCAB;
}

struct Run {
    llama_seq_id sequence;
    llama_pos from, to;
    int text = 0;
};

// Processes the runs as one batch, in which every token is an output.
inline int process(const llama_context_ptr & context, const std::vector<Run> & runs, llama_process_type type = LLAMA_PROCESS_TYPE_DECODE) {
    const llama_batch_ext_ptr batch(llama_batch_ext_init(context.get()));
    for (const Run & run : runs) {
        for (llama_pos position = run.from; position < run.to; position++) {
            const int index = llama_batch_ext_add_token(batch.get(), run.sequence, token_at(position, run.text));
            CHECK(llama_batch_ext_set_pos(batch.get(), index, &position));
            CHECK(llama_batch_ext_set_output_logits(batch.get(), index, true));
        }
    }
    return llama_process(context.get(), type, batch.get());
}

inline Floats floats(const float * first, size_t count) {
    CHECK(first);
    return {first, first + count};
}

// The logits of the first run.
inline Floats decode(const llama_context_ptr & context, const std::vector<Run> & runs) {
    CHECK(process(context, runs) == 0);
    return floats(llama_get_logits(context.get()), N_VOCAB * (runs[0].to - runs[0].from));
}

inline Floats operator+(Floats first, const Floats & second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

// The logits of a prefill, of single-token decodes, and of a batch with a second sequence.
inline Floats converse(const llama_context_ptr & context) {
    Floats logits = decode(context, {{0, 0, 24}});
    for (llama_pos at = 24; at < 27; at++) logits = logits + decode(context, {{0, at, at + 1}});
    return logits + decode(context, {{1, 0, 5, 1}, {0, 27, 29}});
}

inline llama_pos last_position(const llama_context_ptr & context, llama_seq_id sequence) {
    return llama_memory_seq_pos_max(llama_get_memory(context.get()), sequence);
}
