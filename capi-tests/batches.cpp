// Batches: their inputs, their outputs, and the errors for invalid ones.
#include <atomic>
#include <thread>

#include "support/runs.h"

static void bad_batches() {
    const auto context = start(plain_model());
    const Floats expected = decode(start(plain_model()), {{0, 0, 5}});
    CHECK(process(context, {{0, 0, 4}}) == 0);

    const auto refused = [&](const std::string & words, std::function<void(llama_batch &)> spoil) {
        llama_batch batch = llama_batch_init(300, 0, 2);
        for (int at = 0; at < 300; at++) batch.token[at] = 1, batch.pos[at] = 4 + at, batch.n_seq_id[at] = 1, batch.seq_id[at][0] = 0;
        batch.n_tokens = 3;
        spoil(batch);
        const int status = llama_decode(context.get(), batch);
        llama_batch_free(batch);
        return status == -1 && logged(words);
    };
    CHECK(refused("empty", [](auto & batch) { batch.n_tokens = 0; }));
    CHECK(refused("-5 tokens", [](auto & batch) { batch.n_tokens = -5; }));
    CHECK(refused("n_batch is 256", [](auto & batch) { batch.n_tokens = 257; }));
    CHECK(refused("token 96", [](auto & batch) { batch.token[1] = N_VOCAB; }));
    CHECK(refused("token -1", [](auto & batch) { batch.token[2] = -1; }));
    CHECK(refused("sequence id 3", [](auto & batch) { batch.seq_id[0][0] = 3; }));
    CHECK(refused("in 0 sequences", [](auto & batch) { batch.n_seq_id[1] = 0; }));
    CHECK(refused("kv_unified", [](auto & batch) { batch.n_seq_id[0] = 2, batch.seq_id[0][1] = 1; }));
    CHECK(refused("ends at position 3", [](auto & batch) { batch.pos[0] = 3; }));
    CHECK(refused("skip", [](auto & batch) { batch.pos[2] = 9; }));
    CHECK(llama_decode(context.get(), llama_batch_get_one(nullptr, 2)) == -1 && logged("neither"));
    CHECK(process(context, {{0, 4, 258}}) == 1);

    CHECK(llama_get_logits_ith(context.get(), 3) && last_position(context, 0) == 3);
    CHECK(near(decode(context, {{0, 4, 5}}), Floats(expected.end() - N_VOCAB, expected.end())));
}

static void bad_batch_ext_calls() {
    const auto context = start(plain_model(), [](auto & params) { params.n_batch = 2; });
    const llama_batch_ext_ptr batch(llama_batch_ext_init(context.get()));
    const Floats row(N_EMBD);
    CHECK(llama_batch_ext_add_token(batch.get(), 3, 1) == -3 && llama_batch_ext_add_token(batch.get(), 0, N_VOCAB) == -2);
    CHECK(llama_batch_ext_add_embd(batch.get(), 0, {row.data(), 1, N_EMBD - 1}) == -2);
    CHECK(llama_batch_ext_add_embd(batch.get(), 0, {row.data(), SIZE_MAX, 2}) == -2);
    CHECK(llama_batch_ext_add_embd(batch.get(), 0, {row.data(), 2, N_EMBD / 2}) == 0 && llama_batch_ext_add(batch.get(), 1) == 1);
    CHECK(llama_batch_ext_add(batch.get(), 0) == -1);
    CHECK(!llama_batch_ext_set_output_logits(batch.get(), 2, true) && !llama_batch_ext_set_pos(batch.get(), 0, nullptr));
    CHECK(llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == -1);
}

static void bad_contexts() {
    const auto refused = [](const std::string & words, std::function<void(llama_context_params &)> spoil) {
        llama_context_params params = small_params();
        spoil(params);
        return !llama_init_from_model(plain_model(), params) && logged(words);
    };
    CHECK(refused("both 0", [](auto & params) { params.n_batch = params.n_ubatch = 0; }));
    CHECK(refused("n_seq_max", [](auto & params) { params.n_seq_max = 257; }));
    CHECK(refused("n_ctx", [](auto & params) { params.n_ctx = UINT32_MAX; }));
    CHECK(refused("type_k", [](auto & params) { params.type_k = GGML_TYPE_COUNT; }));
    CHECK(refused("blocks of 256", [](auto & params) { params.type_k = GGML_TYPE_Q4_K; }));
    CHECK(refused("cannot take", [](auto & params) { params.type_v = GGML_TYPE_I32; }));
    CHECK(refused("needs flash", [](auto & params) {
        params.type_v = GGML_TYPE_Q8_0, params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }));
}

static void outputs_keep_the_callers_order() {
    const Floats alone = decode(start(plain_model()), {{0, 0, 6, 1}});
    const auto context = start(plain_model(), [](auto & params) { params.n_ubatch = 4; });
    llama_batch batch = llama_batch_init(12, 0, 1);
    for (int & at = batch.n_tokens; at < 12; at++) {
        batch.token[at] = token_at(at / 2, at % 2), batch.pos[at] = at / 2, batch.logits[at] = at == 5 || at > 9;
        batch.n_seq_id[at] = 1, batch.seq_id[at][0] = 2 - 2 * (at % 2);
    }
    CHECK(llama_decode(context.get(), batch) == 0);
    llama_batch_free(batch);
    const float * rows = llama_get_logits(context.get());
    CHECK(llama_get_logits_ith(context.get(), 5) == rows && llama_get_logits_ith(context.get(), -1) == rows + 2 * N_VOCAB);
    CHECK(near(floats(rows, N_VOCAB), floats(&alone[2 * N_VOCAB], N_VOCAB)));
    CHECK(near(floats(rows + 2 * N_VOCAB, N_VOCAB), floats(&alone[5 * N_VOCAB], N_VOCAB)));
    for (int index : {0, 12, -4, INT32_MIN}) CHECK(!llama_get_logits_ith(context.get(), index) && logged("last batch"));
}

static void embeddings_in_place_of_tokens() {
    const Floats table = seeded("token_embd.weight", {N_EMBD, N_VOCAB}).values, expected = decode(start(plain_model()), {{0, 0, 6}});
    for (int every : {1, 2}) {
        const auto context = start(plain_model());
        llama_set_embeddings_layer_inp(context.get(), 0, true);
        const llama_batch_ext_ptr batch(llama_batch_ext_init(context.get()));
        for (llama_pos at = 0; at < 6; at++) {
            const llama_embd row{&table[token_at(at) * N_EMBD], 1, N_EMBD};
            CHECK(at == (at % every ? llama_batch_ext_add_token(batch.get(), 0, token_at(at)) : llama_batch_ext_add_embd(batch.get(), 0, row)));
            CHECK(llama_batch_ext_set_pos(batch.get(), at, &at) && llama_batch_ext_set_output_logits(batch.get(), at, true));
        }
        CHECK(llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0);
        CHECK(floats(llama_get_logits(context.get()), expected.size()) == expected);
        CHECK(floats(llama_get_embeddings_layer_inp(context.get(), 0) + N_EMBD, N_EMBD) == floats(&table[token_at(1) * N_EMBD], N_EMBD));
    }
}

static void logits_do_not_depend_on_the_batch() {
    const auto experts = load(Blueprint{"llama", {{".expert_count", 4}, {".expert_used_count", 2}}, "scale$|bias$|^rope_", GGML_TYPE_Q4_0}.write("experts"));
    for (llama_model * model : {experts.get(), window_model()}) {
        const auto logits = [&](int step, bool neighbour, bool unified) {
            const auto context = start(model, [&](auto & params) {
                params.n_ctx = 1536, params.n_ubatch = 64, params.kv_unified = unified, params.swa_full = !neighbour;
            });
            Floats all;
            for (llama_pos at = 0; at < 420; at += step) {
                std::vector<Run> runs{{0, at, at + step}};
                if (neighbour) runs.push_back({2, at, at + step, 1});
                all = std::move(all) + decode(context, runs);
            }
            return all;
        };
        const Floats whole = logits(210, false, false);
        CHECK(logits(1, false, false) == whole);
        CHECK(logits(7, true, false) == whole);
        CHECK(logits(5, true, true) == whole);
    }
}

static void aborting() {
    const auto context = start(plain_model(), [](auto & params) { params.n_ubatch = 4; });
    CHECK(process(context, {{0, 0, 4}}) == 0);
    llama_set_abort_callback(context.get(), [](void *) { return true; }, nullptr);
    CHECK(process(context, {{0, 4, 12}}) == 2 && last_position(context, 0) == 3);
    llama_set_abort_callback(context.get(), nullptr, nullptr);
    CHECK(process(context, {{0, 4, 12}}) == 0);
}

static void a_reentrant_callback() {
    static llama_context * self;
    static int status;
    const auto context = start(plain_model(), [](auto & params) {
        params.cb_eval = [](ggml_tensor *, bool, void *) {
            llama_token token = 1;
            status = llama_n_ctx(self) ? llama_decode(self, llama_batch_get_one(&token, 1)) : 0;
            return false;
        };
    });
    self = context.get();
    CHECK(process(context, {{0, 0, 2}}) == 0 && status == -1 && last_position(context, 0) == 1);
}

static void two_threads_share_a_context() {
    const auto context = start(plain_model());
    std::atomic<int> n_done = 0;
    const auto work = [&] {
        llama_token tokens[] = {1, 2};
        for (int round = 0; round < 40; round++) n_done += llama_decode(context.get(), llama_batch_get_one(tokens, 2)) == 0;
    };
    std::thread other(work);
    work();
    other.join();
    CHECK(n_done == 80 && last_position(context, 0) == 159);
    CHECK(llama_perf_context(context.get()).n_reused == 79);
}

// Batches take turns in more sizes than there are cached graphs. Each must give what it gives in a new context.
static void graphs_that_come_back() {
    const auto set_control_vector = [](const llama_context_ptr & context, int step) {
        const Floats vector(N_EMBD, 0.1f * (step / 25));
        CHECK(llama_set_adapter_cvec(context.get(), vector.data(), vector.size(), N_EMBD, 1, 1) == 0);
    };
    const auto context = start(plain_model());
    for (int step = 0; step < 75; step++) {
        const Run run{0, 0, step % 2 ? 1 + step % 3 : 4 + step / 2 % 11, step};
        const auto fresh = start(plain_model());
        set_control_vector(fresh, step);
        if (step % 25 == 0) set_control_vector(context, step);
        llama_memory_clear(llama_get_memory(context.get()), false);
        CHECK(decode(context, {run}) == decode(fresh, {run}));
    }
}

static void backend_sampling() {
    const auto chain = [] {
        llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
        llama_sampler_chain_add(chain.get(), llama_sampler_init_top_k(5));
        llama_sampler_chain_add(chain.get(), llama_sampler_init_greedy());
        return chain;
    };
    const auto attached = chain(), apart = chain();
    const auto context = start(plain_model(), [](auto & params) { params.n_outputs_max_per_seq = 3; });
    CHECK(!llama_set_sampler(context.get(), 3, attached.get()) && llama_set_sampler(context.get(), 1, attached.get()));
    CHECK(process(context, {{1, 0, 4}}) == -1);
    CHECK(process(context, {{0, 0, 3}, {1, 0, 3}}) == 0);
    for (int at = 0; at < 3; at++) {
        CHECK(llama_get_sampled_token_ith(context.get(), at) == LLAMA_TOKEN_NULL);
        CHECK(llama_get_sampled_token_ith(context.get(), 3 + at) == llama_sampler_sample(apart.get(), context.get(), at));
        CHECK(llama_get_sampled_candidates_count_ith(context.get(), 3 + at) == 5);
    }
}

int main(int argc, char ** argv) {
    return run_tests({
        {"bad batches", bad_batches},
        {"bad llama_batch_ext calls", bad_batch_ext_calls},
        {"bad contexts", bad_contexts},
        {"outputs keep the caller's order", outputs_keep_the_callers_order},
        {"embeddings in place of tokens", embeddings_in_place_of_tokens},
        {"logits do not depend on the batch", logits_do_not_depend_on_the_batch},
        {"aborting", aborting},
        {"a reentrant callback", a_reentrant_callback},
        {"two threads share a context", two_threads_share_a_context},
        {"graphs that come back", graphs_that_come_back},
        {"backend sampling", backend_sampling},
    }, argc, argv);
}
