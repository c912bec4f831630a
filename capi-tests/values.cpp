// Logits and embeddings of the variants that real files have, against llama.cpp's.
#include "support/runs.h"

const Recorded RECORDED = {
#include "recorded/values.inc"
};

using Change = std::function<void(llama_context_params &)>;

static std::pair<std::string, std::function<void()>> decoder(std::string name, Blueprint blueprint, Change change = {}) {
    return {name, [=] { expect_recorded(RECORDED, name, converse(start(load(blueprint.write(name)).get(), change))); }};
}

static void fused_projections() {
    Weights weights = Blueprint().weights();
    for (int layer = 0; layer < N_LAYER; layer++) {
        const std::string prefix = "blk." + std::to_string(layer) + ".attn_";
        Floats rows;
        for (const char * part : {"q", "k", "v"}) rows = rows + weights.extract(prefix + part + ".weight").mapped().values;
        weights[prefix + "qkv.weight"] = {{N_EMBD, 2 * N_EMBD, 1, 1}, rows};
    }
    write_gguf("fused.gguf", Blueprint().header(), weights);
    CHECK(near(converse(start(load("fused.gguf").get())), converse(start(plain_model()))));
}

static void sliding_window() {
    const auto context = start(window_model(), [](auto & params) {
        params.n_ctx = 1024, params.n_seq_max = 1, params.n_ubatch = 32, params.swa_full = false;
    });
    for (llama_pos at = 0; at < 600; at += 100) decode(context, {{0, at, at + 100}});
    CHECK(llama_memory_seq_pos_min(llama_get_memory(context.get()), 0) > 300);
    expect_recorded(RECORDED, "sliding window", decode(context, {{0, 600, 620}}));
}

static void pooling() {
    const Settings settings{{"tokenizer.ggml.token_type_count", 2}, {".attention.causal", false}, {".attention.head_count_kv", 2}};
    const auto model = load(Blueprint{"bert", settings, "scale$|attn_qkv"}.write("bert"));
    for (const auto type : {LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_LAST, LLAMA_POOLING_TYPE_RANK}) {
        const auto context = start(model.get(), [&](auto & params) {
            params.embeddings = true, params.pooling_type = type, params.n_seq_max = 4;
        });
        CHECK(process(context, {{2, 0, 9}, {0, 0, 14, 1}, {1, 0, 9, 2}}) == 0);
        Floats all;
        const size_t width = type == LLAMA_POOLING_TYPE_RANK ? 1 : N_EMBD;
        for (llama_seq_id sequence : {0, 1, 2}) all = all + floats(llama_get_embeddings_seq(context.get(), sequence), width);
        expect_recorded(RECORDED, "pooling " + std::to_string(type), all);
    }
}

static void mean_pooling_across_ubatches() {
    const auto mean = [](uint32_t n_ubatch) {
        const auto context = start(plain_model(), [&](auto & params) {
            params.embeddings = true, params.pooling_type = LLAMA_POOLING_TYPE_MEAN, params.n_ubatch = n_ubatch;
        });
        CHECK(process(context, {{0, 0, 5}, {1, 0, 30, 1}}) == 0);
        return floats(llama_get_embeddings_seq(context.get(), 1), N_EMBD);
    };
    CHECK(near(mean(64), mean(8)));
}

static void encoder_and_decoder() {
    const Settings settings{{".attention.relative_buckets_count", 32}, {".attention.head_count_kv", 2},
                            {".attention.key_length", 8}, {".attention.value_length", 8}};
    const auto model = load(Blueprint{"t5", settings, "scale$|bias$|cross_attn_rel_b"}.write("t5"));
    const auto one_sequence = [](auto & params) { params.n_seq_max = 1; };
    const auto context = start(model.get(), one_sequence);
    CHECK(llama_model_has_encoder(model.get()) && process(context, {{0, 0, 30, 1}}, LLAMA_PROCESS_TYPE_ENCODE) == 0);
    const Floats prompt = decode(context, {{0, 0, 20}});
    expect_recorded(RECORDED, "t5", prompt + decode(context, {{0, 20, 21}}));
    CHECK(process(start(model.get(), one_sequence), {{0, 0, 1}}) == -1 && logged("must be encoded"));
}

static void rank_without_a_classifier() {
    llama_context_params params = small_params();
    params.pooling_type = LLAMA_POOLING_TYPE_RANK, params.embeddings = true;
    CHECK(!llama_init_from_model(plain_model(), params) && logged("no classifier"));

    const auto context = start(plain_model(), [](auto & params) { params.pooling_type = LLAMA_POOLING_TYPE_RANK; });
    CHECK(process(context, {{0, 0, 4}}) == 0);
    llama_set_embeddings(context.get(), true);
    CHECK(process(context, {{1, 0, 4}}) < 0 && logged("no classifier") && !llama_get_embeddings_seq(context.get(), 1));
}

int main(int argc, char ** argv) {
    const Settings experts{{".expert_count", 4}, {".expert_used_count", 2}};
    const Settings yarn{{".rope.scaling.type", std::string("yarn")}, {".rope.scaling.factor", 8.0},
                        {".rope.scaling.original_context_length", 32}};
    return run_tests({
        decoder("plain", {}),
        decoder("biases and scales", {"llama", {}, "input_scale$|[kv]_scale$|^rope_"}),
        decoder("tied F16", {"llama", {}, "scale$|bias$|^rope_|^output.weight", GGML_TYPE_F16}),
        decoder("experts", {"llama", experts}),
        decoder("YaRN", {"llama", yarn}),
        decoder("other RoPE", {}, [](auto & params) { params.rope_freq_base = 300, params.rope_freq_scale = 0.5; }),
        decoder("no flash attention", {}, [](auto & params) { params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; }),
        decoder("not causal", {}, [](auto & params) { params.attention_type = LLAMA_ATTENTION_TYPE_NON_CAUSAL; }),
        {"fused projections", fused_projections},
        {"sliding window", sliding_window},
        {"pooling", pooling},
        {"encoder and decoder", encoder_and_decoder},
        {"rank without a classifier", rank_without_a_classifier},
        {"mean pooling across ubatches", mean_pooling_across_ubatches},
    }, argc, argv);
}
