// Fine-tuning.
#include "support/runs.h"

constexpr int EXAMPLE_LEN = 32;

// The loss on one example, after each of three epochs on another like it.
static Floats train(llama_model * model, uint32_t n_ubatch) {
    const auto context = start(model, [&](auto & params) {
        params.n_batch = EXAMPLE_LEN, params.n_ubatch = n_ubatch, params.type_k = params.type_v = GGML_TYPE_F32;
    });
    const auto fast = [](void *) {
        ggml_opt_optimizer_params params = ggml_opt_get_default_optimizer_params(nullptr);
        params.adamw.alpha = 0.002f;
        return params;
    };
    llama_opt_init(context.get(), model, {EXAMPLE_LEN, llama_opt_param_filter_all, nullptr, fast, nullptr, GGML_OPT_OPTIMIZER_TYPE_ADAMW});

    ggml_opt_dataset_t dataset = ggml_opt_dataset_init(GGML_TYPE_I32, GGML_TYPE_I32, EXAMPLE_LEN, EXAMPLE_LEN, 2, 1);
    for (int at = 0; at < 2 * EXAMPLE_LEN; at++) {
        static_cast<llama_token *>(ggml_opt_dataset_data(dataset)->data)[at] = token_at(at % EXAMPLE_LEN);
        static_cast<llama_token *>(ggml_opt_dataset_labels(dataset)->data)[at] = token_at(at % EXAMPLE_LEN + 1);
    }
    Floats losses;
    for (int epoch = 0; epoch < 3 && errors.empty(); epoch++) {
        ggml_opt_result_t result = ggml_opt_result_init();
        llama_opt_epoch(context.get(), dataset, nullptr, result, 1, nullptr, nullptr);
        double loss, uncertainty;
        ggml_opt_result_loss(result, &loss, &uncertainty);
        if (errors.empty()) losses.push_back(loss);
        ggml_opt_result_free(result);
    }
    ggml_opt_dataset_free(dataset);
    return losses;
}

static llama_model_ptr writable(const std::string & path) {
    llama_model_params params = llama_model_default_params();
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    return load(path, params);
}

static void the_loss_falls_and_the_result_is_saved() {
    for (uint32_t n_ubatch : {EXAMPLE_LEN, EXAMPLE_LEN / 2}) {
        const auto model = writable(Blueprint().write("plain"));
        const Floats losses = train(model.get(), n_ubatch);
        CHECK(losses.size() == 3 && losses[2] < losses[1] && losses[1] < losses[0]);
        llama_model_save_to_file(model.get(), "tuned.gguf");
        const Floats tuned = converse(start(load("tuned.gguf").get()));
        CHECK(near(tuned, converse(start(model.get()))) && !near(tuned, converse(start(plain_model())), 0.1));
    }
}

static void what_cannot_be_trained() {
    CHECK(train(plain_model(), EXAMPLE_LEN).empty() && logged("LLAMA_LOAD_MODE_NONE"));
    CHECK(train(writable(Blueprint().write("plain")).get(), 5).empty() && logged("must divide"));
    CHECK(train(writable(Blueprint{"gemma3"}.write("gelu")).get(), EXAMPLE_LEN).empty() && logged("the gradient of GLU"));
}

int main(int argc, char ** argv) {
    return run_tests({
        {"the loss falls and the result is saved", the_loss_falls_and_the_result_is_saved},
        {"what cannot be trained", what_cannot_be_trained},
    }, argc, argv);
}
