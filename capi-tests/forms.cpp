// The variants that real files have and the models of architectures.cpp lack, against llama.cpp.
#include "support/architectures.h"

#include "support/results.h"

const Recorded RECORDED = {
#include "recorded/forms.inc"
};

using Names = std::vector<std::string>;

// Says that the matrices, and perhaps the token embedding, have a Hadamard transform folded in.
static Blueprint folded(const std::string & architecture, bool with_token_embd, bool tied) {
    Blueprint blueprint = blueprints().at(architecture);
    const std::regex matrix("(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_(gate|up|down)(_exps|_shexp)?|^output).weight");
    if (tied) blueprint.without += "|^output.weight";
    Names names;
    for (const auto & entry : blueprint.weights()) {
        if (std::regex_search(entry.first, matrix)) names.push_back(entry.first);
    }
    Random random("signs");
    std::vector<int> signs(3 * N_EMBD);
    for (int & sign : signs) sign = random() < 0 ? -1 : 1;
    const Settings own{
        {"version", tied ? 2 : 1}, {"tied_output", tied}, {"block_size", 64}, {"axis", std::string("input-last-dimension")},
        {"transform", std::string("normalized-sylvester-walsh-hadamard")}, {"sign_mode", std::string(with_token_embd ? "explicit" : "identity")},
        {"sign_widths", std::vector<int>{N_EMBD, 2 * N_EMBD}}, {"sign_values", signs}, {"gdn_v_grouped", true},
        {"weight_names", names}, {"inverse_weight_names", Names(with_token_embd, "token_embd.weight")},
    };
    for (const auto & [key, setting] : own) blueprint.settings["prism.hadamard." + key] = setting;
    return blueprint;
}

static std::map<std::string, Blueprint> forms() {
    const std::map<std::string, Blueprint> plain = blueprints();
    std::map<std::string, Blueprint> all;
    const auto add = [&](const std::string & form, const Names & names, const std::function<void(Blueprint &)> & change) {
        for (const std::string & name : names) change(all[name + " " + form] = plain.at(name));
    };
    const auto with = [](const Settings & more) { return [=](Blueprint & it) { it.settings = it.settings + more; }; };
    const auto without = [](const std::string & pattern) { return [=](Blueprint & it) { it.without += "|" + pattern; }; };
    const std::string original = ".rope.scaling.original_context_length";

    add("tied", {"llama", "qwen2", "qwen3", "qwen35", "gemma3", "gemma4", "phi3", "granitehybrid", "lfm2", "mamba2", "gpt2"}, without("^output.weight"));
    add("without biases", {"llama", "qwen2", "qwen3moe", "granite", "mistral3"}, without("bias$"));
    add("with fused QKV", {"llama", "qwen2", "qwen3", "qwen35", "gemma3", "glm4", "gpt-oss", "bert"}, [](auto & it) { it.edit = fuse_attention; });
    add("with fused experts", {"qwen35moe", "qwen3next", "deepseek2"}, [](auto & it) { it.edit = fuse_experts; });
    add("with scales", {"llama", "qwen3moe", "qwen35"}, [](auto & it) { it.without = "^$"; });
    add("with experts", {"llama", "mistral3"}, with({{".expert_count", 4}, {".expert_used_count", 2}}));
    add("with rope.scale_linear", {"llama"}, with({{".rope.scale_linear", 4.0}}));
    add("with YaRN", {"qwen3", "gpt-oss", "deepseek2", "deepseek32", "glm-dsa", "gemma3", "lfm3"}, with({
        {".rope.scaling.type", std::string("yarn")}, {".rope.scaling.factor", 4.0}, {original, 256}, {".rope.scaling.yarn_log_multiplier", 0.07},
    }));
    add("with LongRoPE", {"phi3"}, [&](Blueprint & it) {
        it.settings[original] = 128, it.settings[".rope.scaling.attn_factor"] = 1.2;
        it.added = {{"rope_factors_long.weight", {32}}, {"rope_factors_short.weight", {32}}};
    });
    add("with Llama 3's RoPE factors", {"llama"}, [](Blueprint & it) { it.added = {{"rope_freqs.weight", {32}}}; });
    add("without absorbed MLA", {"deepseek2"}, [](Blueprint & it) {
        for (const char * key : {".attention.key_length_mla", ".attention.value_length_mla"}) it.settings.erase(key);
        it.settings = it.settings + Settings{{".attention.head_count_kv", 2}, {".attention.key_length", 96}, {".attention.value_length", 64}};
    });
    add("without q_lora_rank", {"deepseek2"}, with({{".attention.q_lora_rank", 0}}));
    add("with K as V", {"gemma4"}, without("blk.1.attn_v"));
    add("with shared KV layers", {"gemma4"}, with({{".attention.shared_kv_layers", 1}}));
    add("with precision hints", {"llama"}, with({
        {"general.tensor_extra.name", Names{"blk.0.ffn_down.weight"}}, {"general.tensor_extra.prec_a4", std::vector<bool>{false}},
    }));
    return all;
}

static Blueprint folded_and_tied() {
    return folded("qwen3", true, true);
}

// Every expert is used, since rounding might change which are picked.
static void quantized(const std::string & name) {
    Blueprint blueprint = blueprints().at(name);
    if (blueprint.settings.count(".expert_count")) blueprint.settings[".expert_used_count"] = 4;
    const std::string source = blueprint.write(name), target = name + "-Q8_0.gguf";
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = LLAMA_FTYPE_MOSTLY_Q8_0;
    CHECK(llama_model_quantize(source.c_str(), target.c_str(), &params) == 0);
    CHECK(std::filesystem::file_size(target) < std::filesystem::file_size(source) / 2);
    CHECK(near(results(load(source).get(), blueprint), results(load(target).get(), blueprint), 0.08));
}

// llama.cpp could not read a saved state with a part more or less, so the sizes must match. They are compared mod 997.
static void state_sizes(const std::string & name) {
    const auto model = load(blueprints().at(name).write(name));
    const auto context = start(model.get());
    decode(context, {{1, 0, 13}, {0, 0, 5, 1}});
    Floats digits;
    for (llama_state_seq_flags flags : {0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY}) {
        digits.push_back(llama_state_seq_get_size_ext(context.get(), 1, flags) % 997);
    }
    expect_recorded(RECORDED, name + " state", digits, 3e-4);
}

static void folded_files_are_saved_without_their_constants() {
    const Blueprint blueprint = folded_and_tied();
    const auto model = load(blueprint.write("qwen3 folded and tied"));
    llama_model_save_to_file(model.get(), "saved.gguf");
    CHECK(near(results(model.get(), blueprint), results(load("saved.gguf").get(), blueprint)));
}

static void wrong_foldings_are_named() {
    const std::vector<std::tuple<std::string, Setting, std::string>> faults{
        {"version", 3, "version 3"}, {"block_size", 48, "block_size"}, {"block_size", 256, "whole blocks"}, {"tied_output", false, "tied_output"},
        {"axis", std::string("rows"), "'rows'"}, {"sign_widths", std::vector<int>{N_EMBD}, "sign_values"},
        {"sign_widths", std::vector<int>{3 * N_EMBD}, "no signs"}, {"weight_names", Names{"output_norm.weight"}, "output_norm"},
        {"weight_names", Names{"blk.7.ffn_up.weight"}, "blk.7"},
    };
    const Blueprint sound = folded_and_tied();
    const Weights weights = sound.weights();
    for (const auto & [key, setting, cause] : faults) {
        Blueprint blueprint = sound;
        blueprint.settings["prism.hadamard." + key] = setting;
        write_gguf("wrong.gguf", blueprint.header(), weights);
        CHECK(!load("wrong.gguf") && logged(cause));
    }
}

int main(int argc, char ** argv) {
    Tests tests;
    const auto compare = [&](const std::string & name, std::function<Blueprint()> make) {
        tests.emplace_back("'" + name + "'", [=] {
            const Blueprint blueprint = make();
            expect_recorded(RECORDED, name, results(load(blueprint.write(name)).get(), blueprint));
        });
    };
    for (const auto & entry : forms()) compare(entry.first, [entry] { return entry.second; });
    for (const std::string name : {"llama", "qwen3next"}) compare(name + " folded", [=] { return folded(name, false, false); });
    for (const std::string name : {"qwen3moe", "qwen35"}) compare(name + " folded with signs", [=] { return folded(name, true, false); });
    compare("qwen3 folded and tied", folded_and_tied);
    for (const std::string name : {"gemma4", "qwen3vl", "rwkv7", "lfm3", "deepseek32", "dots3note", "minimax-m3", "glm5-next", "qwen4exp", "deepseek4"}) {
        tests.emplace_back("'" + name + " state'", [=] { state_sizes(name); });
    }
    for (const char * name : {"qwen3moe", "qwen35", "gemma3", "gpt-oss", "deepseek2", "granitehybrid", "lfm2", "rwkv7", "bert"}) {
        tests.emplace_back(std::string("quantized ") + name, [name] { quantized(name); });
    }
    tests.insert(tests.end(), {{"saved", folded_files_are_saved_without_their_constants}, {"wrong", wrong_foldings_are_named}});
    return run_tests(tests, argc, argv);
}
