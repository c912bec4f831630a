// In every architecture, a token's logits are the same bits whatever else is in the batch.
#include <set>

#include "support/architectures.h"

// Past the first n_kv, which is padded to 256.
constexpr int LENGTH = 270;

static llama_context_ptr context_of(llama_model * model, bool unified, int n_threads) {
    return start(model, [&](auto & params) {
        params.n_ctx = 1024, params.n_seq_max = 2, params.kv_unified = unified, params.swa_full = false;
        params.n_threads = params.n_threads_batch = n_threads;
    });
}

// Decodes sequence 1 in batches of the given lengths. With `crowded`, each starts with a few tokens of another.
static Floats logits_of(const llama_context_ptr & context, const std::vector<int> & pieces, bool crowded) {
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context.get())));
    Floats logits;
    int done = 0, others = 0;
    for (const int length : pieces) {
        std::vector<Run> runs = {{1, done, done + length}};
        if (crowded) runs.insert(runs.begin(), {0, others, others + 3, 1}), others += 3;
        CHECK(process(context, runs) == 0);
        logits = logits + floats(llama_get_logits_ith(context.get(), crowded ? 3 : 0), n_vocab * length);
        done += length;
    }
    CHECK(done == LENGTH);
    return logits;
}

// Some seeded values of ssm_a are positive, and over so many tokens a recurrent state would overflow.
static Blueprint decaying(Blueprint blueprint) {
    blueprint.edit = [earlier = blueprint.edit](Weights & weights) {
        if (earlier) earlier(weights);
        for (auto & [name, weight] : weights) {
            if (name.size() < 5 || name.substr(name.size() - 5) != "ssm_a") continue;
            for (float & rate : weight.values) rate = -std::abs(rate);
        }
    };
    return blueprint;
}

static void same_bits(const std::string & name, const Blueprint & blueprint) {
    const auto model = load(decaying(blueprint).write(name));
    const auto alone = context_of(model.get(), false, 1);
    // Encoders and diffusion models take their text whole.
    if (!llama_get_memory(alone.get()) || llama_model_has_encoder(model.get())) return;
    const Floats expected = logits_of(alone, {256, 14}, false);
    const std::vector<int> pieces = {1, 3, 37, 1, 210, 1, 9, 8};
    CHECK(logits_of(context_of(model.get(), false, 2), pieces, true) == expected);
    const Floats interleaved = logits_of(context_of(model.get(), true, 2), pieces, true);
    // Grok has no flash attention.
    CHECK(name == "grok" ? near(interleaved, expected) : interleaved == expected);
}

// SWA cells are freed and reused, and indexers choose among many keys, at times that depend on n_ubatch.
static void same_bits_past_the_window(const std::string & name, const Blueprint & blueprint) {
    const auto model = load(decaying(blueprint).write(name));
    const auto last_logits = [&](uint32_t n_ubatch, uint32_t n_sequences) {
        const auto context = start(model.get(), [&](auto & params) {
            params.n_ctx = 768 * n_sequences, params.n_batch = 768, params.n_ubatch = n_ubatch, params.n_seq_max = n_sequences;
            params.swa_full = false;
        });
        const llama_seq_id sequence = n_sequences - 1;
        const Floats prompt = decode(context, {{sequence, 0, 650}});
        return prompt + decode(context, {{sequence, 650, 651}});
    };
    CHECK(last_logits(512, 1) == last_logits(48, 2));
}

// Sequences 0 and 1 share their first ten tokens.
static void same_mean(llama_model * model) {
    const auto means = [&](uint32_t n_ubatch) {
        const auto context = start(model, [&](auto & params) {
            params.embeddings = true, params.pooling_type = LLAMA_POOLING_TYPE_MEAN, params.n_ubatch = n_ubatch, params.kv_unified = true;
        });
        llama_batch batch = llama_batch_init(120, 0, 2);
        for (int & at = batch.n_tokens; at < 120; at++) {
            const llama_seq_id sequence = at < 45 ? 0 : at < 90 ? 1 : 2;
            batch.pos[at] = at - std::array{0, 35, 90}[sequence], batch.token[at] = token_at(batch.pos[at], sequence), batch.logits[at] = true;
            batch.n_seq_id[at] = at < 10 ? 2 : 1, batch.seq_id[at][0] = sequence, batch.seq_id[at][1] = 1;
        }
        const int status = llama_decode(context.get(), batch);
        llama_batch_free(batch);
        CHECK(status == 0);
        Floats all;
        for (llama_seq_id sequence : {0, 1, 2}) all = all + floats(llama_get_embeddings_seq(context.get(), sequence), N_EMBD);
        return all;
    };
    const Floats expected = means(256);
    for (uint32_t n_ubatch : {1, 7, 64}) CHECK(means(n_ubatch) == expected);

    const auto unpooled = start(model, [](auto & params) { params.embeddings = true, params.pooling_type = LLAMA_POOLING_TYPE_NONE; });
    CHECK(process(unpooled, {{0, 0, 10}, {0, 10, 55, 1}}) == 0);
    const Floats rows = floats(llama_get_embeddings(unpooled.get()), 55 * N_EMBD);
    Floats mean(N_EMBD);
    for (size_t at = 0; at < rows.size(); at++) mean[at % N_EMBD] += rows[at] / 55;
    CHECK(near(mean, floats(&expected[N_EMBD], N_EMBD), 1e-5));
}

int main(int argc, char ** argv) {
    // Under valgrind all would take hours, so one stands for each of full attention, SWA, an indexer and a hybrid.
    const std::set<std::string> few = {"llama", "gemma3", "deepseek32", "qwen35"};
    Tests tests;
    for (const auto & entry : blueprints()) {
        if (entry.second.settings.count(".attention.causal")) continue;
        if (under_valgrind() && !few.count(entry.first)) continue;
        tests.emplace_back("'" + entry.first + "'", [entry] { same_bits(entry.first, entry.second); });
        const Settings & settings = entry.second.settings;
        const bool has_window = settings.count(".attention.sliding_window") || settings.count(".attention.indexer.top_k");
        if (!has_window || getenv("UNDER_VALGRIND")) continue;
        tests.emplace_back("'" + entry.first + "' past its window", [entry] { same_bits_past_the_window(entry.first, entry.second); });
    }
    for (const std::string name : {"llama", "qwen35"}) {
        tests.emplace_back("mean pooling of '" + name + "'", [name] { same_mean(load(blueprints().at(name).write(name)).get()); });
    }
    return run_tests(tests, argc, argv);
}
