// Experts in host memory, cached on a device. TEST_DEVICES=Vulkan0 runs this on a real one.
#include <fstream>

#include "support/architectures.h"
#include "support/devices.h"

constexpr int N_EXPERT = 16, N_EXPERT_USED = 4;
// Three matrices of 128 by 128 floats.
constexpr size_t EXPERT_BYTES = 3 * 4 * N_EMBD * N_EMBD;

static std::string file(const std::string & name = "qwen3moe") {
    Blueprint blueprint = blueprints().at(name);
    blueprint.settings[".expert_count"] = N_EXPERT;
    blueprint.settings[".expert_used_count"] = N_EXPERT_USED;
    return blueprint.write(name);
}

static llama_model_ptr offloaded(const std::string & name = "qwen3moe") {
    return load_on({test_devices()[0]}, file(name), keep_experts_on_host);
}

// The budget also pays for a spare slot, and for blank ones if the CPU has a share.
static llama_context_params cached(int n_slots, float share) {
    llama_context_params params = small_params();
    exact(params);
    params.moe_cache_size = (n_slots + 1 + (share > 0 ? N_EXPERT_USED : 0)) * EXPERT_BYTES;
    params.moe_cache_cpu_share = share;
    return params;
}

static llama_context_ptr start(const llama_model_ptr & model, int n_slots, float share) {
    return start(model.get(), [&](auto & params) { params = cached(n_slots, share); });
}

static Floats steps(const llama_context_ptr & context, llama_pos from, llama_pos to) {
    Floats logits;
    for (llama_pos at = from; at < to; at++) logits = logits + decode(context, {{0, at, at + 1}});
    return logits;
}

// Single tokens, a few, as many as the cache takes, and more.
static Floats every_size(const llama_context_ptr & context) {
    Floats logits = steps(context, 0, 16);
    for (const Run & run : {Run{0, 16, 19}, Run{0, 19, 51}, Run{0, 51, 91}}) logits = logits + decode(context, {run});
    return logits + steps(context, 91, 95);
}

static Floats on_cpu(const std::string & name = "qwen3moe") {
    return every_size(start(load(file(name)).get(), exact));
}

struct Counts {
    double hits, misses, on_cpu, mebibytes;

    explicit Counts(const Log & log, const std::string & sizes = "<=") {
        const auto found = log.numbers("llama_moe_cache: ubatch " + sizes +
            R"( 8: hits = (\d+), misses = (\d+) \((\d+) on the CPU\), hit rate = [\d.]+%, uploaded = ([\d.]+) MiB)");
        CHECK(found.size() == 4);
        hits = found[0], misses = found[1], on_cpu = found[2], mebibytes = found[3];
    }
};

// With biases, with weighted inputs and a shared expert, and without a gate.
static void logits_do_not_depend_on_the_cache() {
    for (const std::string name : {"qwen3moe", "gpt-oss", "llama4", "nemotron_h_moe"}) {
        const Floats expected = on_cpu(name);
        const auto model = offloaded(name);
        CHECK(near(expected, every_size(start(model.get(), exact))));
        for (float share : {0.0f, 0.5f, 1.0f}) {
            const Log log;
            CHECK(near(expected, every_size(start(model, 17, share))));
            CHECK(Counts(log).hits > 0 && Counts(log, " >").hits > 0);
        }
    }
}

static void the_cpu_takes_its_share_once_the_cache_is_full() {
    const auto model = offloaded();
    for (float share : {0.0f, 0.25f, 1.0f}) {
        const Log log;
        steps(start(model, 12, share), 0, 40);
        const Counts counts(log);
        CHECK(log.numbers(R"( 3 layers, f32: +(\d+) slots)") == std::vector<double>{12});
        CHECK(counts.hits + counts.misses == 40 * N_LAYER * N_EXPERT_USED);
        CHECK(std::abs(counts.on_cpu - share * (counts.misses - 12)) < N_LAYER);
        CHECK(std::abs(counts.mebibytes - (counts.misses - counts.on_cpu) * EXPERT_BYTES / 1048576) < 0.01);
    }
    const Log log;
    steps(start(model, N_LAYER * N_EXPERT + 1, 1), 0, 40);
    CHECK(Counts(log).on_cpu == 0 && Counts(log).misses <= N_LAYER * N_EXPERT);
}

static void a_measured_share_gives_the_same_logits() {
    const Log log;
    setenv("GUANACO_MOE_CPU_SHARE", "auto", true);
    const Floats logits = every_size(start(offloaded(), 21, 0));
    unsetenv("GUANACO_MOE_CPU_SHARE");
    CHECK(near(on_cpu(), logits) && log.has("a measured share") && Counts(log).on_cpu > 0);
}

static void a_large_batch_reads_the_cache_and_leaves_it_as_it_is() {
    const auto model = offloaded();
    const auto counts = [&](bool interrupted) {
        const Log log;
        {
            const auto context = start(model, 17, 0);
            steps(context, 0, 12);
            if (interrupted) decode(context, {{1, 0, 64, 1}});
            steps(context, 12, 24);
        }
        const auto copied = log.numbers(R"(large batches: (\d+) experts copied from the cache)");
        CHECK(interrupted ? !copied.empty() && copied[0] > 0 && copied[0] <= 3 * 17 : copied.empty());
        return std::pair(Counts(log).hits, Counts(log).misses);
    };
    CHECK(counts(true) == counts(false));
}

template <typename T>
static std::vector<T> take(std::istream & input, size_t count) {
    std::vector<T> values(count);
    CHECK(input.read(reinterpret_cast<char *>(values.data()), count * sizeof(T)));
    return values;
}

static void the_trace_has_the_experts_that_the_router_chose() {
    using Words = std::vector<uint32_t>;
    std::vector<Words> chosen;
    const auto watch = [](ggml_tensor * node, bool asks, void * chosen) {
        if (asks) return strncmp(node->name, "ffn_moe_topk-", 13) == 0 && !strchr(node->name, '(');
        Words ids(ggml_nelements(node));
        for (int row = 0; row < node->ne[1]; row++) ggml_backend_tensor_get(node, &ids[row * N_EXPERT_USED], row * node->nb[1], 4 * N_EXPERT_USED);
        static_cast<std::vector<Words> *>(chosen)->push_back(ids);
        return true;
    };
    setenv("LLAMA_MOE_CACHE_TRACE", "trace", true);
    auto context = start(offloaded().get(), [&](auto & params) {
        params = cached(17, 0), params.cb_eval = watch, params.cb_eval_user_data = &chosen;
    });
    unsetenv("LLAMA_MOE_CACHE_TRACE");
    steps(context, 0, 2);
    for (const Run & run : {Run{0, 2, 5}, Run{0, 5, 45}}) decode(context, {run});
    context.reset();

    std::ifstream trace("trace", std::ios::binary);
    const uint64_t all = N_LAYER * N_EXPERT * EXPERT_BYTES;
    const size_t alignment = ggml_backend_buft_get_alignment(ggml_backend_dev_buffer_type(test_devices()[0]));
    CHECK(take<char>(trace, 4) == std::vector{'M', 'C', 'T', '1'});
    CHECK(take<uint32_t>(trace, 9) == Words{N_LAYER, N_EXPERT_USED, 1, 0, N_EXPERT, N_LAYER, 0, 1, 2});
    const auto shares = take<double>(trace, 2);
    CHECK(shares[0] > 0 && shares[0] == shares[1]);
    CHECK(take<uint64_t>(trace, 3) == std::vector<uint64_t>{all, all, alignment});
    CHECK(take<uint32_t>(trace, 1)[0] == 3 && take<uint64_t>(trace, 3) == std::vector<uint64_t>(3, EXPERT_BYTES / 3));
    // The large batch makes no lookups.
    CHECK(chosen.size() == 4 * N_LAYER);
    for (uint32_t at = 0; at < 3 * N_LAYER; at++) {
        CHECK(take<uint32_t>(trace, 3) == Words{at % N_LAYER, N_EXPERT_USED, uint32_t(chosen[at].size())});
        CHECK(take<uint32_t>(trace, chosen[at].size()) == chosen[at]);
    }
    CHECK(trace.peek() == EOF);
}

static void devices_divide_the_budget_as_they_do_the_layers() {
    const Devices & devices = test_devices();
    static const float shares[16] = {1, 3};
    const auto model = load_on(devices, file(), [](auto & params) { keep_experts_on_host(params), params.tensor_split = shares; });
    const Log log;
    CHECK(near(on_cpu(), every_size(start(model, 35, 0.5))));
    CHECK(log.size(devices[0], "MoE cache") == 1.88 && log.size(devices[1], "MoE cache") == 5.62);
}

static void what_cannot_work_is_refused_with_its_cause() {
    const auto refused = [](llama_model * model, llama_context_params params, const char * cause) {
        return !llama_context_ptr(llama_init_from_model(model, params)) && logged(cause);
    };
    const auto model = offloaded();
    CHECK(refused(load_on({test_devices()[0]}, Blueprint().write("plain")).get(), cached(17, 0), "dense"));
    CHECK(refused(load(file()).get(), cached(17, 0), "needs a GPU"));
    CHECK(refused(model.get(), cached(N_EXPERT_USED - 1, 0), "too small"));
    steps(start(model, N_EXPERT_USED, 0), 0, 2);
    for (float share : {-0.1f, 1.1f, NAN}) CHECK(refused(model.get(), cached(17, share), "from 0 to 1"));
    for (const auto & [name, cause] : {std::pair("GUANACO_MOE_CPU_SHARE", "'auto'"), {"LLAMA_MOE_CACHE_TRACE", "trace"}}) {
        setenv(name, "no/such/thing", true);
        const bool is_refused = refused(model.get(), cached(17, 0), cause);
        unsetenv(name);
        CHECK(is_refused);
    }
    const Log log;
    steps(start(load_on({test_devices()[0]}, file()), 17, 0), 0, 2);
    CHECK(log.has("there is no MoE cache"));
}

int main(int argc, char ** argv) {
    Tests tests{
        {"logits", logits_do_not_depend_on_the_cache},
        {"share", the_cpu_takes_its_share_once_the_cache_is_full},
        {"auto", a_measured_share_gives_the_same_logits},
        {"large", a_large_batch_reads_the_cache_and_leaves_it_as_it_is},
        {"trace", the_trace_has_the_experts_that_the_router_chose},
        {"refusals", what_cannot_work_is_refused_with_its_cause},
    };
    const char * asked = getenv("TEST_DEVICES");
    if (!asked || strchr(asked, ',')) tests.emplace_back("budget", devices_divide_the_budget_as_they_do_the_layers);
    return run_tests(tests, argc, argv);
}
