// LoRA adapters and control vectors.
#include "support/runs.h"

const Recorded RECORDED = {
#include "recorded/adapters.inc"
};

const Settings LORA{{"general.type", std::string("adapter")}, {"adapter.type", std::string("lora")}, {"adapter.lora.alpha", 2.0}};

static void add_factors(Weights & weights, const std::string & name, std::vector<int64_t> a, std::vector<int64_t> b) {
    weights[name + ".weight.lora_a"] = seeded(name + "a", a);
    weights[name + ".weight.lora_b"] = seeded(name + "b", b);
}

static llama_adapter_lora * adapter(llama_model * model, const Weights & weights, const std::string & architecture = "llama") {
    write_gguf("lora.gguf", metadata(architecture, LORA), weights);
    return llama_adapter_lora_init(model, "lora.gguf");
}

static Floats logits_with(llama_model * model, std::vector<llama_adapter_lora *> adapters, Floats scales) {
    const auto context = start(model);
    CHECK(llama_set_adapters_lora(context.get(), adapters.data(), adapters.size(), scales.data()) == 0);
    return converse(context);
}

static void two_adapters() {
    Weights first, second;
    add_factors(first, "blk.0.attn_q", {N_EMBD, 4}, {4, N_EMBD});
    add_factors(first, "blk.2.ffn_down", {96, 8}, {8, N_EMBD});
    add_factors(second, "token_embd", {4, N_VOCAB}, {4, N_EMBD});
    add_factors(second, "output", {N_EMBD, 2}, {2, N_VOCAB});
    const std::vector adapters{adapter(plain_model(), first), adapter(plain_model(), second)};
    expect_recorded(RECORDED, "two adapters", logits_with(plain_model(), adapters, {1.0f, -0.5f}));
    CHECK(logits_with(plain_model(), adapters, {0, 0}) == converse(start(plain_model())));

    char value[16];
    CHECK(llama_adapter_meta_val_str(adapters[0], "adapter.lora.alpha", value, sizeof value) == 8 && !strcmp(value, "2.000000"));
}

static void adapter_of_experts() {
    const auto model = load(Blueprint{"llama", {{".expert_count", 4}, {".expert_used_count", 2}}}.write("experts"));
    Weights weights;
    add_factors(weights, "blk.1.ffn_up_exps", {N_EMBD, 4, 4}, {4, 96, 4});
    expect_recorded(RECORDED, "adapter of experts", logits_with(model.get(), {adapter(model.get(), weights)}, {2.0f}));
}

static void control_vectors() {
    const Floats vectors = seeded("directions", {N_EMBD * (N_LAYER - 1)}).values, plain = decode(start(plain_model()), {{0, 0, 8}});
    const auto context = start(plain_model());
    CHECK(llama_set_adapter_cvec(context.get(), vectors.data(), vectors.size(), N_EMBD, 1, 2) == 0);
    expect_recorded(RECORDED, "vectors on two layers", decode(context, {{0, 0, 8}}));
    CHECK(llama_set_adapter_cvec(context.get(), vectors.data(), vectors.size(), N_EMBD, 2, 2) == 0);
    expect_recorded(RECORDED, "a vector on one layer", decode(context, {{1, 0, 8}}));
    CHECK(llama_set_adapter_cvec(context.get(), vectors.data(), vectors.size(), N_EMBD / 2, 1, 2) == -1 && logged("n_embd"));
    CHECK(llama_set_adapter_cvec(context.get(), nullptr, 0, 0, 0, 0) == 0 && decode(context, {{2, 0, 8}}) == plain);
}

static void wrong_adapters() {
    Weights fitting, narrow, stray, halved;
    add_factors(fitting, "blk.0.attn_q", {N_EMBD, 4}, {4, N_EMBD});
    add_factors(narrow, "blk.0.attn_q", {64, 4}, {4, N_EMBD});
    add_factors(stray, "blk.7.attn_q", {N_EMBD, 4}, {4, N_EMBD});
    halved.insert(*fitting.rbegin());
    CHECK(!adapter(plain_model(), fitting, "gemma3") && logged("'gemma3', not 'llama'"));
    CHECK(!adapter(plain_model(), narrow) && logged("for another model"));
    CHECK(!adapter(plain_model(), stray) && logged("blk.7.attn_q"));
    CHECK(!adapter(plain_model(), halved) && logged("lora_a' is missing"));
    CHECK(!llama_adapter_lora_init(plain_model(), "plain.gguf") && logged("no LoRA adapter"));

    llama_adapter_lora * foreign = adapter(plain_model(), fitting);
    float scale = 1;
    CHECK(llama_set_adapters_lora(start(window_model()).get(), &foreign, 1, &scale) == -1 && logged("not one of this model's"));
}

// The last layer is an MTP (NextN) layer, so it is in the file and not in the graph.
static void adapter_of_an_unused_matrix() {
    const auto model = load(Blueprint{"llama", {{".nextn_predict_layers", 1}}, Blueprint().without, GGML_TYPE_F32,
                                      {{"blk.2.attn_q.weight", {N_EMBD, N_EMBD}}}}.write("unused"));
    Weights used, narrow;
    add_factors(used, "blk.0.attn_q", {N_EMBD, 4}, {4, N_EMBD});
    Weights both = used;
    add_factors(both, "blk.2.attn_q", {N_EMBD, 4}, {4, N_EMBD});
    add_factors(narrow, "blk.2.attn_q", {64, 4}, {4, N_EMBD});
    CHECK(logits_with(model.get(), {adapter(model.get(), both)}, {1.0f}) == logits_with(model.get(), {adapter(model.get(), used)}, {1.0f}));
    CHECK(!adapter(model.get(), narrow) && logged("for another model"));
}

static void freed_while_in_use() {
    auto model = load(Blueprint().write("plain"));
    Weights weights;
    add_factors(weights, "blk.0.attn_v", {N_EMBD, 4}, {4, 64});
    llama_adapter_lora * lora = adapter(model.get(), weights);
    const Floats expected = logits_with(model.get(), {lora}, {1.0f});
    const auto context = start(model.get());
    float scale = 1;
    CHECK(llama_set_adapters_lora(context.get(), &lora, 1, &scale) == 0);
    llama_adapter_lora_free(lora);
    model.reset();
    CHECK(converse(context) == expected);
}

int main(int argc, char ** argv) {
    return run_tests({
        {"two adapters", two_adapters},
        {"adapter of experts", adapter_of_experts},
        {"control vectors", control_vectors},
        {"wrong adapters", wrong_adapters},
        {"adapter of an unused matrix", adapter_of_an_unused_matrix},
        {"freed while in use", freed_while_in_use},
    }, argc, argv);
}
