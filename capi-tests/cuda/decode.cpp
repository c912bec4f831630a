// Whole models in decode on CUDA's tuned kernels: batch invariance, and the launches of a layer.
#include "../support/device.h"
#include "../support/mock_cuda.h"
#include "../support/runs.h"

static llama_model_ptr offloaded(const std::string & name, const Blueprint & blueprint) {
    ggml_backend_dev_t devices[] = {device(), nullptr};
    llama_model_params params = llama_model_default_params();
    params.devices = devices;
    llama_model_ptr model(llama_model_load_from_file(blueprint.write(name).c_str(), params));
    CHECK(model);
    return model;
}

static Blueprint llama(ggml_type type, int n_layer, Settings settings = {}) {
    settings[".block_count"] = n_layer;
    return {"llama", settings, Blueprint().without, type};
}

// The 32 tokens come after a prompt, which is the same batch every time.
static void logits_are_invariant(const std::string & name, const Blueprint & blueprint, int n_prompt, bool has_unified_cache) {
    const auto prompted = [&](const llama_model_ptr & model) {
        auto context = start(model.get(), [&](auto & params) { params.n_ctx = 1536, params.kv_unified = has_unified_cache; });
        decode(context, {{0, 0, n_prompt}});
        return context;
    };
    const auto run = [&](int from, int to) { return Run{0, n_prompt + from, n_prompt + to}; };
    const auto model = offloaded(name, blueprint), on_the_cpu = load(blueprint.write(name));
    const auto pieces = prompted(model);
    Floats logits = decode(pieces, {run(0, 1)});
    logits = logits + decode(pieces, {run(1, 4), {1, 0, 4, 1}});
    logits = logits + decode(pieces, {run(4, 31)});
    logits = logits + decode(pieces, {run(31, 32)});
    CHECK(logits == decode(prompted(model), {run(0, 32)}));
    CHECK(near(decode(prompted(on_the_cpu), {run(0, 32)}), logits, 0.05));
}

static int launches_for_a_token(int n_layer) {
    const auto model = offloaded("layers" + std::to_string(n_layer), llama(GGML_TYPE_Q8_0, n_layer));
    const auto context = start(model.get());
    decode(context, {{0, 0, 1}});
    const int before = launches_with("");
    decode(context, {{0, 1, 2}});
    return launches_with("") - before;
}

int main(int argc, char ** argv) {
    const Settings experts = {{".expert_count", 4}, {".expert_used_count", 2}};
    return run_tests({
        // The first KV split ends among the 32 tokens.
        {"invariant decode", [] { logits_are_invariant("dense", llama(GGML_TYPE_Q8_0, 2), 240, false); }},
        {"invariant decode of experts", [&] { logits_are_invariant("experts", llama(GGML_TYPE_Q8_0, 1, experts), 1, true); }},
        {"invariant decode of a type that is not tuned", [] { logits_are_invariant("untuned", llama(GGML_TYPE_Q5_0, 1), 1, false); }},
        {"a layer's launches in decode", [] { CHECK(launches_for_a_token(3) - launches_for_a_token(2) == 6); }},
    }, argc, argv);
}
