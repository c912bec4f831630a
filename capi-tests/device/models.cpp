// Whole models on a device, against the CPU.
#include "../support/device.h"
#include "../support/runs.h"

static llama_model_ptr offloaded(const std::string & path, int n_gpu_layers = -1) {
    ggml_backend_dev_t devices[] = {device(), nullptr};
    llama_model_params params = llama_model_default_params();
    params.devices = devices;
    params.n_gpu_layers = n_gpu_layers;
    llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    CHECK(model);
    return model;
}

// Counts the nodes that ran elsewhere, but for the lookup of the tokens' embeddings.
static bool count_off_device(ggml_tensor * node, bool is_asking, void * n_off_device) {
    const bool is_here = ggml_backend_buffer_get_type(node->buffer) == ggml_backend_dev_buffer_type(device());
    if (is_asking && !is_here && !node->view_src && node->op != GGML_OP_GET_ROWS) ++*static_cast<int *>(n_off_device);
    return !is_asking;
}

using Change = std::function<void(llama_context_params &)>;

static std::pair<std::string, std::function<void()>> decoder(std::string name, Blueprint blueprint, double tolerance, Change change = {}) {
    return {name, [=] {
        int n_off_device = 0;
        const Floats found = converse(start(offloaded(blueprint.write(name)).get(), [&](auto & params) {
            if (change) change(params);
            params.cb_eval = count_off_device, params.cb_eval_user_data = &n_off_device;
        }));
        CHECK(near(converse(start(load(blueprint.write(name)).get(), change)), found, tolerance));
        CHECK(n_off_device == 0);
    }};
}

static void some_layers() {
    const Floats expected = converse(start(plain_model()));
    CHECK(near(expected, converse(start(offloaded("plain.gguf", 2).get()))));
}

static void k_shift() {
    const auto run = [](llama_model * model) {
        const auto context = start(model);
        decode(context, {{0, 0, 20}});
        CHECK(llama_memory_seq_rm(llama_get_memory(context.get()), 0, 2, 7));
        llama_memory_seq_add(llama_get_memory(context.get()), 0, 7, 20, -5);
        return decode(context, {{0, 15, 17}});
    };
    const Floats expected = run(plain_model());
    CHECK(near(expected, run(offloaded("plain.gguf").get())));
}

static void state_moves_to_the_cpu() {
    const auto target = start(plain_model());
    const auto model = offloaded("plain.gguf");
    const auto source = start(model.get());
    decode(source, {{0, 0, 20}});
    std::vector<uint8_t> state(llama_state_seq_get_size(source.get(), 0));
    CHECK(llama_state_seq_get_data(source.get(), state.data(), state.size(), 0) == state.size());
    CHECK(llama_state_seq_set_data(target.get(), state.data(), state.size(), 0) == state.size());
    CHECK(near(decode(target, {{0, 20, 21}}), decode(source, {{0, 20, 21}})));
}

static std::vector<llama_token> sampled(llama_model * model, int & n_off_device) {
    const llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    for (llama_sampler * sampler : {llama_sampler_init_top_k(20), llama_sampler_init_top_p(0.9f, 1),
                                 llama_sampler_init_min_p(0.05f, 1), llama_sampler_init_temp(0.7f), llama_sampler_init_dist(5)}) {
        llama_sampler_chain_add(chain.get(), sampler);
    }
    llama_sampler_seq_config config = {0, chain.get()};
    const auto context = start(model, [&](auto & params) {
        params.samplers = &config, params.n_samplers = 1;
        params.cb_eval = count_off_device, params.cb_eval_user_data = &n_off_device;
    });
    std::vector<llama_token> tokens = {7};
    while (tokens.size() < 9) {
        CHECK(llama_decode(context.get(), llama_batch_get_one(&tokens.back(), 1)) == 0);
        tokens.push_back(llama_get_sampled_token_ith(context.get(), -1));
        CHECK(tokens.back() != LLAMA_TOKEN_NULL);
    }
    return tokens;
}

static void backend_sampling() {
    int on_the_cpu = 0, n_off_device = 0;
    const auto expected = sampled(plain_model(), on_the_cpu);
    CHECK(sampled(offloaded("plain.gguf").get(), n_off_device) == expected);
    CHECK(on_the_cpu > 0 && n_off_device == 0);
}

static void invariant_logits() {
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q4_0}) {
        const Blueprint blueprint{"llama", {{".expert_count", 4}, {".expert_used_count", 2}}, "scale$|bias$|^rope_", type};
        const auto model = offloaded(blueprint.write(ggml_type_name(type)));
        const auto pieces = start(model.get());
        Floats logits = decode(pieces, {{0, 0, 1}});
        logits = logits + decode(pieces, {{0, 1, 4}, {1, 0, 9, 1}});
        logits = logits + decode(pieces, {{0, 4, 140}});
        CHECK(logits == decode(start(model.get()), {{0, 0, 140}}));
    }
}

int main(int argc, char ** argv) {
    if (getenv("GUANACO_GPU_INVARIANT")) return run_tests({{"invariant logits", invariant_logits}}, argc, argv);
    const std::string usual = Blueprint().without;
    return run_tests({
        decoder("f16", {"llama", {}, usual, GGML_TYPE_F16}, 0.005),
        decoder("quantized", {"qwen3", {}, usual, GGML_TYPE_Q4_0}, 0.05, [](auto & params) {
            params.type_k = params.type_v = GGML_TYPE_Q8_0, params.kv_unified = true;
        }),
        decoder("experts without flash attention", {"llama", {{".expert_count", 4}, {".expert_used_count", 2}}}, 0.005,
                [](auto & params) { params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; }),
        {"some layers", some_layers},
        {"K-shift", k_shift},
        {"state moves to the CPU", state_moves_to_the_cpu},
        {"backend sampling", backend_sampling},
    }, argc, argv);
}
