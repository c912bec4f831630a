// What each architecture computes, against llama.cpp.
#include "support/architectures.h"

#include "support/runs.h"

const Recorded RECORDED = {
#include "recorded/architectures.inc"
};

// Logits, or from an encoder its embeddings.
static Floats results(llama_model * model, bool encoder) {
    // All in F32, so that rounding does not decide which experts or keys are picked.
    const auto one_sequence = [](auto & params) {
        params.n_seq_max = 1, params.n_ctx = 256, params.type_k = params.type_v = GGML_TYPE_F32;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    };
    const auto context = start(model, one_sequence);
    if (encoder || !llama_get_memory(context.get())) {
        const auto reader = start(model, [&](auto & params) {
            one_sequence(params);
            params.embeddings = true, params.pooling_type = LLAMA_POOLING_TYPE_NONE;
        });
        CHECK(process(reader, {{0, 0, 24}}, LLAMA_PROCESS_TYPE_ENCODE) == 0);
        return floats(llama_get_embeddings(reader.get()), 24 * WIDTH);
    }
    if (llama_model_has_encoder(model)) CHECK(process(context, {{0, 0, 30, 1}}, LLAMA_PROCESS_TYPE_ENCODE) == 0);
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    Floats logits;
    for (const Run & run : {Run{0, 0, 24}, Run{0, 24, 25}, Run{0, 25, 28}}) {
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

int main(int argc, char ** argv) {
    Tests tests;
    for (const auto & entry : blueprints()) {
        tests.emplace_back("'" + entry.first + "'", [entry] {
            const auto model = load(entry.second.write(entry.first));
            CHECK(model);
            // Gemma 3n's 21 layers magnify the differences between two builds of ggml.
            const double error = entry.first == "gemma3n" ? 0.1 : 0.02;
            expect_recorded(RECORDED, entry.first, results(model.get(), entry.second.settings.count(".attention.causal")), error);
        });
    }
    return run_tests(tests, argc, argv);
}
