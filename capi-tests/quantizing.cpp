// Writing a model in smaller types.
#include "support/runs.h"

using Change = std::function<void(llama_model_quantize_params &)>;

static uint32_t quantize(const std::string & from, const std::string & to, Change change = {}) {
    llama_model_quantize_params params = llama_model_quantize_default_params();
    if (change) change(params);
    return llama_model_quantize(from.c_str(), to.c_str(), &params);
}

static Change to_type(llama_ftype type) {
    return [=](llama_model_quantize_params & params) { params.ftype = type; };
}

static void a_model_can_replace_itself_and_still_runs() {
    const std::string path = Blueprint().write("replaced");
    const auto before = std::filesystem::file_size(path);
    CHECK(quantize(path, path) == 0 && std::filesystem::file_size(path) < before / 3);
    const llama_model_ptr model = load(path);
    CHECK(llama_model_ftype(model.get()) == LLAMA_FTYPE_MOSTLY_Q8_0);
    CHECK(near(converse(start(plain_model())), converse(start(model.get())), 0.1));
    CHECK(quantize(path, "again.gguf", to_type(LLAMA_FTYPE_MOSTLY_Q4_0)) == 1 && logged("requantizing"));
}

static void layers_can_be_left_out() {
    static const int32_t layers[] = {1, -1};
    const Change prune = [](auto & params) { params.prune_layers = layers, params.keep_split = true; };
    CHECK(quantize(Blueprint().write("plain"), "pruned", prune) == 0);
    CHECK(llama_model_n_layer(load("pruned-00001-of-00001.gguf").get()) == N_LAYER - 1);
}

static void a_refusal_or_a_dry_run_writes_nothing() {
    const std::string path = Blueprint().write("plain");
    CHECK(quantize("absent.gguf", "out.gguf") == 1 && logged("absent.gguf"));
    CHECK(quantize(path, "out.gguf", to_type(llama_ftype(77))) == 1 && logged("file type 77"));
    CHECK(quantize(path, "out.gguf", [](auto & params) { params.dry_run = true; }) == 0);
    CHECK(!std::filesystem::exists("out.gguf"));
}

int main(int argc, char ** argv) {
    return run_tests({
        {"a model can replace itself and still runs", a_model_can_replace_itself_and_still_runs},
        {"layers can be left out", layers_can_be_left_out},
        {"a refusal or a dry run writes nothing", a_refusal_or_a_dry_run_writes_nothing},
    }, argc, argv);
}
