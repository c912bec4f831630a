// In every architecture, a token's logits are the same bits whatever is computed beside it.
#include <set>

#include "support/architectures.h"

// Past the 256 columns that a graph starts with.
constexpr int LENGTH = 270;

static llama_context_ptr context_of(llama_model * model, bool unified, int n_threads) {
    return start(model, [&](auto & params) {
        params.n_ctx = 1024, params.n_seq_max = 2, params.kv_unified = unified, params.swa_full = false;
        params.n_threads = params.n_threads_batch = n_threads;
    });
}

// Sequence 1 goes in pieces of the given lengths. With `crowded`, a few tokens of another lie before each.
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

// Some seeded rates are positive, and over so many tokens a state would overflow.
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

int main(int argc, char ** argv) {
    // Under valgrind all would take hours, so one stands for each of plain, windowed, sparse and hybrid memory.
    const std::set<std::string> few = {"llama", "gemma3", "deepseek32", "qwen35"};
    Tests tests;
    for (const auto & entry : blueprints()) {
        if (entry.second.settings.count(".attention.causal")) continue;
        if (getenv("UNDER_VALGRIND") && !few.count(entry.first)) continue;
        tests.emplace_back("'" + entry.first + "'", [entry] { same_bits(entry.first, entry.second); });
    }
    return run_tests(tests, argc, argv);
}
