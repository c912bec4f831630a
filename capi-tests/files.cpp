// Loading and saving models, and refusing bad files.
#include <fstream>
#include <sstream>

#include "support/runs.h"

const Blueprint QUANTIZED{"llama", {}, "scale$|bias$|^rope_|^output.weight", GGML_TYPE_Q4_0};

static std::string read_file(const std::string & path) {
    std::stringstream bytes;
    bytes << std::ifstream(path, std::ios::binary).rdbuf();
    return bytes.str();
}

static bool refused(const std::string & bytes, const std::string & words) {
    std::ofstream("bad.gguf", std::ios::binary) << bytes;
    return !load("bad.gguf") && logged(words);
}

static void files_that_are_not_models() {
    const std::string whole = read_file(Blueprint().write("plain"));
    CHECK(!load("absent.gguf") && logged("absent.gguf: No such file"));
    CHECK(!load(".") && logged("not a regular file"));
    CHECK(refused("<!DOCTYPE html><title>Sign in</title>", "GGUF"));
    for (size_t size = 0; size < whole.size(); size += 1 + size / 2) CHECK(refused(whole.substr(0, size), "bad.gguf"));
    CHECK(refused(whole.substr(0, whole.size() - 40), "token_embd.weight"));
}

static void inconsistent_models() {
    const auto refused = [](const std::string & words, const Blueprint & blueprint, std::function<void(Weights &)> spoil = {}) {
        Weights weights = Blueprint().weights();
        if (spoil) spoil(weights);
        write_gguf("bad.gguf", blueprint.header(), weights);
        llama_model_params params = llama_model_default_params();
        params.check_tensors = true;
        return !load("bad.gguf", params) && logged(words);
    };
    CHECK(refused("'vicuna' is unknown", {"vicuna"}));
    CHECK(refused("'blk.1.ffn_up.weight' is missing", {}, [](Weights & all) { all.erase("blk.1.ffn_up.weight"); }));
    CHECK(refused("'output_norm.weight' has the shape [64]", {}, [](Weights & all) { all["output_norm.weight"] = seeded("", {64}); }));
    CHECK(refused("'output.weight' has invalid values", {}, [](Weights & all) { all["output.weight"].values[5] = NAN; }));
    CHECK(refused("'blk.2.", {"llama", {{".block_count", 2}}}));
    CHECK(refused("blocks", {"llama", {{".block_count", -1}}}));
    CHECK(refused("cannot share", {"llama", {{".attention.head_count_kv", 0}}}));
    CHECK(refused("rope", {"llama", {{".rope.dimension_count", 65}}}));
    CHECK(refused("not a count", {"llama", {{".embedding_length", std::string("wide")}}}));
}

static void every_way_to_load() {
    const std::string path = QUANTIZED.write("quantized");
    const Floats expected = converse(start(load(path).get()));
    for (int mode = LLAMA_LOAD_MODE_NONE; mode <= LLAMA_LOAD_MODE_DIRECT_IO; mode++) {
        llama_model_params params = llama_model_default_params();
        params.load_mode = llama_load_mode_from_str(llama_load_mode_name(llama_load_mode(mode)));
        params.use_extra_bufts = mode % 2;
        CHECK(params.load_mode == mode && converse(start(load(path, params).get())) == expected);
    }
    // Inside a larger file, where the data may be aligned or not.
    for (const size_t offset : {64, 7}) {
        std::ofstream("archive", std::ios::binary) << std::string(offset, 'x') << read_file(path) << "more";
        FILE * file = fopen("archive", "rb");
        fseek(file, offset, SEEK_SET);
        const llama_model_ptr model(llama_model_load_from_file_ptr(file, llama_model_default_params()));
        fclose(file);
        CHECK(near(converse(start(model.get())), expected, 0.05));
    }
}

static void a_stream_with_no_descriptor() {
    const std::string path = QUANTIZED.write("quantized");
    const Floats expected = converse(start(load(path).get()));
    for (const llama_load_mode mode : {LLAMA_LOAD_MODE_NONE, llama_model_default_params().load_mode}) {
        std::string bytes = "archive" + read_file(path);
        FILE * stream = fmemopen(bytes.data(), bytes.size(), "rb");
        fseek(stream, 7, SEEK_SET);
        llama_model_params params = llama_model_default_params();
        params.load_mode = mode, params.n_gpu_layers = 0;
        const llama_model_ptr model(llama_model_load_from_file_ptr(stream, params));
        CHECK(model && ftell(stream) == 7);
        fclose(stream);
        bytes.assign(bytes.size(), 0);
        CHECK(converse(start(model.get())) == expected);
        llama_model_save_to_file(model.get(), "streamed.gguf");
        CHECK(errors.empty() && read_file("streamed.gguf") == read_file(path));
    }
}

static void split_models() {
    const Weights all = Blueprint().weights();
    const auto middle = std::next(all.begin(), 10);
    char paths[2][64];
    for (int part : {0, 1}) {
        const Metadata header = part ? metadata("llama", {}) : Blueprint().header();
        gguf_set_val_u16(header.get(), "split.no", part);
        gguf_set_val_u16(header.get(), "split.count", 2);
        gguf_set_val_i32(header.get(), "split.tensors.count", all.size());
        CHECK(llama_split_path(paths[part], sizeof paths[part], "split", part, 2) > 0);
        write_gguf(paths[part], header, part ? Weights(middle, all.end()) : Weights(all.begin(), middle));
    }
    const auto model = load(paths[0]);
    CHECK(converse(start(model.get())) == converse(start(plain_model())));
    CHECK(!load(paths[1]) && logged("load the first"));
    const char * twice[] = {paths[0], paths[0]};
    CHECK(!llama_model_load_from_splits(twice, 2, llama_model_default_params()) && logged("not part 2"));

    std::filesystem::remove(paths[1]);
    CHECK(!load(paths[0]) && logged(paths[1]));
    llama_model_save_to_file(model.get(), "joined.gguf");
    CHECK(converse(start(load("joined.gguf").get())) == converse(start(plain_model())));
}

static void saving_over_the_loaded_file() {
    const std::string path = QUANTIZED.write("resaved"), before = read_file(path);
    const auto model = load(path);
    const Floats expected = converse(start(model.get()));
    llama_model_save_to_file(model.get(), path.c_str());
    CHECK(errors.empty() && read_file(path) == before && converse(start(model.get())) == expected);
}

static void overriding_metadata() {
    llama_model_kv_override overrides[3] = {};
    strcpy(overrides[0].key, "llama.context_length");
    overrides[0].tag = LLAMA_KV_OVERRIDE_TYPE_INT, overrides[0].val_i64 = 77;
    strcpy(overrides[1].key, "llama.rope.freq_base");
    overrides[1].tag = LLAMA_KV_OVERRIDE_TYPE_FLOAT, overrides[1].val_f64 = 300;
    llama_model_params params = llama_model_default_params();
    params.kv_overrides = overrides;
    const auto model = load(Blueprint().write("plain"), params);
    CHECK(llama_model_n_ctx_train(model.get()) == 77);
    CHECK(converse(start(model.get())) == converse(start(plain_model(), [](auto & params) { params.rope_freq_base = 300; })));
}

static void progress_and_cancelling() {
    static Floats shares;
    static float limit;
    llama_model_params params = llama_model_default_params();
    params.progress_callback = [](float share, void *) { return shares.push_back(share), share < limit; };
    limit = 2;
    CHECK(load(Blueprint().write("plain"), params) && std::is_sorted(shares.begin(), shares.end()) && shares.back() == 1);
    limit = 0.5;
    CHECK(!load("plain.gguf", params) && errors.empty() && shares.back() < 0.7);
}

static void models_without_weights() {
    for (bool vocab_only : {false, true}) {
        llama_model_params params = llama_model_default_params();
        params.vocab_only = vocab_only, params.no_alloc = !vocab_only;
        const auto model = load(Blueprint().write("plain"), params);
        CHECK(llama_model_n_params(model.get()) == llama_model_n_params(plain_model()));
        CHECK(process(start(model.get()), {{0, 0, 2}}) == -1 && logged(vocab_only ? "vocabulary" : "no_alloc"));
    }
}

int main(int argc, char ** argv) {
    return run_tests({
        {"files that are not models", files_that_are_not_models},
        {"inconsistent models", inconsistent_models},
        {"every way to load", every_way_to_load},
        {"a stream with no descriptor", a_stream_with_no_descriptor},
        {"split models", split_models},
        {"saving over the loaded file", saving_over_the_loaded_file},
        {"overriding metadata", overriding_metadata},
        {"progress and cancelling", progress_and_cancelling},
        {"models without weights", models_without_weights},
    }, argc, argv);
}
