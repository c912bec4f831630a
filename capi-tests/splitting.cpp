// One model on two devices. TEST_DEVICES=A,B runs this on real ones.
#include "support/architectures.h"
#include "support/devices.h"

static const float UNEVEN[16] = {1, 3};

// n_head and n_ff are large enough for both devices to get a shard.
static std::string wide(const std::string & name, ggml_type type = GGML_TYPE_F32) {
    Blueprint blueprint = blueprints().at(name);
    blueprint.settings = blueprint.settings + Settings{{".attention.head_count", 8}, {".attention.head_count_kv", 4},
        {".attention.key_length", 64}, {".attention.value_length", 64}, {".rope.dimension_count", 64}};
    blueprint.type = type;
    return blueprint.write(name + "-" + ggml_type_name(type));
}

static void by_tensors(llama_model_params & params) {
    params.split_mode = LLAMA_SPLIT_MODE_TENSOR;
}

static void layers_are_divided_in_proportion() {
    const Devices & devices = test_devices();
    const std::string path = Blueprint{"llama", {{".block_count", 7}}}.write("deep");
    const Floats expected = converse(start(load(path).get()));
    const Log log;
    const auto model = load_on(devices, path, [](auto & params) { params.tensor_split = UNEVEN; });
    CHECK(near(expected, converse(start(model.get()))));
    // The output counts as the eighth layer.
    CHECK(2 * log.size(devices[1], "KV buffer") > 4.9 * log.size(devices[0], "KV buffer"));
    CHECK(2 * log.size(devices[1], "KV buffer") < 5.1 * log.size(devices[0], "KV buffer"));
    CHECK(log.numbers(R"(splits = (\d+))") == std::vector<double>{3});

    const Log partly;
    CHECK(near(expected, converse(start(load_on(devices, path, [](auto & params) { params.n_gpu_layers = 4; }).get()))));
    CHECK(partly.has("offloaded 4/8") && !partly.has("pipeline"));
}

// The simulated devices compute as late as they may, so inputs that are overwritten too soon would show.
static void ubatches_overlap_in_a_pipeline() {
    for (const std::string name : {"llama", "gemma3", "mamba2", "qwen3moe"}) {
        const auto run = [](const llama_model_ptr & model) {
            const auto context = start(model.get(), [](auto & params) { exact(params), params.n_ubatch = 8; });
            CHECK(process(context, {{1, 0, 50, 1}}) == 0);
            const Floats prompt = decode(context, {{0, 0, 100}});
            for (llama_pos at = 50; at < 56; at++) CHECK(process(context, {{1, at, at + 1, 1}}) == 0);
            return prompt + decode(context, {{1, 56, 57, 1}});
        };
        const std::string path = blueprints().at(name).write(name);
        const Log log;
        CHECK(near(run(load(path)), run(load_on(test_devices(), path))));
        CHECK(log.has("pipeline parallelism enabled"));
    }
}

static void overrides_move_tensors_between_devices_and_to_the_host() {
    const Devices & devices = test_devices();
    const std::string path = blueprints().at("qwen3moe").write("qwen3moe");
    const llama_model_tensor_buft_override overrides[] = {
        {R"(blk\.0\.ffn_.*_exps)", ggml_backend_cpu_buffer_type()},
        {"_exps", ggml_backend_dev_buffer_type(devices[1])},
        {},
    };
    const auto run = [](const llama_model_ptr & model) {
        const auto context = start(model.get(), exact);
        const Floats small = converse(context);
        return small + decode(context, {{2, 0, 40}});
    };
    const Floats expected = run(load(path));
    const Log log;
    static const float all_on_first[16] = {1, 0};
    const auto model = load_on(devices, path, [&](auto & params) {
        params.tensor_buft_overrides = overrides, params.tensor_split = all_on_first;
    });
    CHECK(near(expected, run(model)));
    // Two layers of four experts, each with three matrices of 64 KiB.
    CHECK(log.size(devices[1], "model buffer") == 1.5);
}

static void shards_need_no_gathering_and_half_the_memory() {
    for (const std::string name : {"llama", "qwen3", "phi3", "gemma3", "qwen3moe", "gpt-oss"}) {
        const std::string path = wide(name);
        const Log whole;
        const Floats expected = converse(start(load_on({test_devices()[0]}, path).get()));
        const Log log;
        CHECK(near(expected, converse(start(load_on(test_devices(), path, by_tensors).get()))));
        CHECK(!log.has("gathers"));
        for (const std::string purpose : {"model", "KV"}) {
            const auto each = log.numbers(R"(Meta\S+ )" + purpose + R"( buffer size = +([\d.]+))");
            CHECK(!each.empty() && each[0] < 0.53 * whole.size(test_devices()[0], purpose + " buffer"));
        }
    }
}

static void shards_may_be_uneven_and_quantized_and_their_state_moves() {
    const std::string path = wide("llama", GGML_TYPE_Q8_0);
    const auto whole = load(path), sharded = load_on(test_devices(), path, [](auto & params) {
        by_tensors(params), params.tensor_split = UNEVEN;
    });
    const auto quantized = [](auto & params) { params.type_k = params.type_v = GGML_TYPE_Q8_0; };
    CHECK(near(converse(start(whole.get(), quantized)), converse(start(sharded.get(), quantized)), 0.05));

    const auto run = [](const llama_context_ptr & from, const llama_context_ptr & to) {
        converse(from);
        std::vector<uint8_t> state(llama_state_get_size(from.get()));
        CHECK(llama_state_get_data(from.get(), state.data(), state.size()) == state.size());
        CHECK(llama_state_set_data(to.get(), state.data(), state.size()) == state.size());
        const llama_memory_t memory = llama_get_memory(to.get());
        llama_memory_seq_cp(memory, 0, 2, -1, -1);
        CHECK(llama_memory_seq_rm(memory, 2, 4, 9));
        llama_memory_seq_add(memory, 2, 9, -1, -5);
        return decode(to, {{2, 24, 27}});
    };
    const Floats expected = run(start(whole.get()), start(whole.get()));
    CHECK(near(expected, run(start(whole.get()), start(sharded.get())), 0.05));
    CHECK(near(expected, run(start(sharded.get()), start(whole.get())), 0.05));
}

static void every_decoder_can_be_split_by_tensors() {
    std::string failed;
    for (const auto & [name, blueprint] : blueprints()) {
        const auto run = [](const llama_model_ptr & model) {
            const auto context = start(model.get(), [](auto & params) { exact(params), params.n_seq_max = 1, params.n_ctx = 256; });
            if (process(context, {{0, 0, 6}}) != 0 || process(context, {{0, 6, 7}}) != 0) return Floats{};
            Floats logits = floats(llama_get_logits(context.get()), llama_vocab_n_tokens(llama_model_get_vocab(model.get())));
            std::replace_if(logits.begin(), logits.end(), [](float logit) { return logit < -1e30f; }, 0);
            return logits;
        };
        if (blueprint.settings.count(".attention.causal")) continue;
        const std::string path = blueprint.write(name);
        const auto whole = load(path);
        if (llama_model_has_encoder(whole.get()) || !llama_get_memory(start(whole.get()).get())) continue;
        if (!near(run(whole), run(load_on(test_devices(), path, by_tensors)), 0.02)) failed += " " + name;
        std::filesystem::remove(path);
    }
    if (!failed.empty()) throw Failure{"these differ:" + failed};
}

// This is what llama-fit-params relies on.
static void no_alloc_predicts_the_buffer_sizes() {
    const std::string path = blueprints().at("qwen3moe").write("qwen3moe");
    for (const bool has_cache : {false, true}) {
        const auto sizes = [&](bool no_alloc) {
            const Log log;
            const auto model = load_on(test_devices(), path, [&](auto & params) {
                params.no_alloc = no_alloc, params.load_mode = LLAMA_LOAD_MODE_NONE;
                if (has_cache) keep_experts_on_host(params);
            });
            start(model.get(), [&](auto & params) { params.moe_cache_size = has_cache ? 3 << 20 : 0; });
            std::vector<double> all;
            for (const auto device : test_devices()) {
                for (const char * purpose : {"model buffer", "KV buffer", "compute buffer"}) all.push_back(log.size(device, purpose));
                if (has_cache) all.push_back(log.size(device, "MoE cache"));
            }
            return all;
        };
        const auto real = sizes(false);
        CHECK(real == sizes(true) && !std::count(real.begin(), real.end(), 0));
    }
}

int main(int argc, char ** argv) {
    return run_tests({
        {"layers", layers_are_divided_in_proportion},
        {"pipeline", ubatches_overlap_in_a_pipeline},
        {"overrides", overrides_move_tensors_between_devices_and_to_the_host},
        {"shards", shards_need_no_gathering_and_half_the_memory},
        {"uneven", shards_may_be_uneven_and_quantized_and_their_state_moves},
        {"decoders", every_decoder_can_be_split_by_tensors},
        {"memory", no_alloc_predicts_the_buffer_sizes},
    }, argc, argv);
}
