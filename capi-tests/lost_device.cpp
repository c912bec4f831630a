// A simulated GPU that fails while its work is queued, which a decode that has returned could not report.
#include "support/architectures.h"
#include "support/devices.h"

// One of the two simulated GPUs has failed for as long as this lives.
struct Outage {
    size_t index;

    explicit Outage(size_t index) : index(index) { set(true); }
    ~Outage() { set(false); }

    void set(bool has_failed) const {
        void * function = ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("Mock"), "ggml_mock_set_failed");
        reinterpret_cast<void (*)(size_t, bool)>(function)(index, has_failed);
    }
};

static void pending_results_fail(llama_split_mode mode, size_t victim) {
    const auto model = load_on(test_devices(), blueprints().at("llama").write("llama"), [&](auto & params) { params.split_mode = mode; });
    const auto embed = [](auto & params) { params.embeddings = true, params.pooling_type = LLAMA_POOLING_TYPE_NONE; };
    const auto context = start(model.get(), embed), finished = start(model.get());
    const Floats received = decode(finished, {{0, 0, 4}});
    CHECK(process(context, {{0, 0, 4}}) == 0);
    const Outage outage(victim);
    llama_context * ctx = context.get();
    CHECK(!llama_get_logits(ctx) && logged("has failed") && !llama_get_logits_ith(ctx, -1) && logged("has failed"));
    CHECK(!llama_get_embeddings(ctx) && !llama_get_embeddings_ith(ctx, 0));
    CHECK(llama_sampler_sample(llama_sampler_ptr(llama_sampler_init_greedy()).get(), ctx, -1) == LLAMA_TOKEN_NULL);
    CHECK(process(context, {{0, 4, 5}}) == -3 && !llama_state_save_file(ctx, "state", nullptr, 0));
    CHECK(floats(llama_get_logits(finished.get()), received.size()) == received);
    errors.clear();
    llama_model_save_to_file(model.get(), "copy.gguf");
    CHECK(logged("has failed") && !std::filesystem::exists("copy.gguf"));
}

int main(int argc, char ** argv) {
    unsetenv("TEST_DEVICES");
    return run_tests({
        {"the first layers", [] { pending_results_fail(LLAMA_SPLIT_MODE_LAYER, 0); }},
        {"the last layers", [] { pending_results_fail(LLAMA_SPLIT_MODE_LAYER, 1); }},
        {"a shard", [] { pending_results_fail(LLAMA_SPLIT_MODE_TENSOR, 0); }},
    }, argc, argv);
}
