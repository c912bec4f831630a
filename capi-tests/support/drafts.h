// Small models that draft tokens for another.
#pragma once

#include "architectures.h"

// The architecture's model, with `count` MTP (NextN) layers added.
inline Blueprint with_mtp_layers(Blueprint blueprint, int count = 1) {
    blueprint.settings = blueprint.settings + Settings{{".block_count", N_LAYER + count}, {".nextn_predict_layers", count}};
    for (auto & [key, setting] : blueprint.settings) {
        const int last = key == ".attention.head_count_kv" ? 1 : key == ".feed_forward_length" ? 128 : 0;
        auto * counts = std::get_if<std::vector<int>>(&setting);
        if (counts && counts->size() == N_LAYER) counts->insert(counts->end(), count, last);
        if (auto * flags = std::get_if<std::vector<bool>>(&setting)) flags->insert(flags->end(), count, true);
    }
    return blueprint;
}

inline std::map<std::string, Blueprint> mtp_models() {
    std::map<std::string, Blueprint> all, plain = blueprints();
    for (const char * name : {"bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe", "glm5-next", "hy_v3",
                              "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "step35", "xing4_0"}) {
        all[name] = with_mtp_layers(plain.at(name), name == std::string("step35") ? 2 : 1);
    }
    all["bailingmoe3"].renamed = {"nextn.shared_head_norm", "layer_output_norm"};
    all["mimo2"].edit = fuse_attention;
    all["deepseek32"].edit = [](Weights & weights) {
        for (const std::string name : {"attn_k.weight", "attn_q_b.weight", "k_norm.bias", "k_norm.weight", "proj.weight"}) {
            weights["blk.3.indexer." + name] = weights.at("blk.2.indexer." + name);
        }
    };
    all["qwen4exp"].settings[".attention.compress_ratios"] = std::vector<int>{0, 4, 0, 4};
    all["qwen4exp"].without += "|shared_head_norm";
    all["qwen4exp"].added = {{"blk.3.nextn.hnorm.weight", {N_EMBD, 4}}};
    return all;
}

constexpr int BLOCK = 4, CANDIDATES = 3;

// Each reads the inputs of layers 0, 1 and 2 of a target with the same n_embd.
inline std::map<std::string, Blueprint> drafts() {
    const std::map<std::string, Blueprint> plain = blueprints();
    const Settings reads{{".target_layers", std::vector<int>{0, 1, 2}}};
    const Settings block = reads + Settings{{".block_count", 2}, {".block_size", BLOCK}};
    const std::string own = "scale$|^rope_|attn_[qkv].bias", borrowing = own + "|^token_embd|^output.weight";
    const auto some_tokens = [](Weights & weights) {
        weights["d2t"] = indices({32}, GGML_TYPE_I64, N_VOCAB);
        for (const char * name : {"output.weight", "markov_w2.weight"}) {
            if (weights.count(name)) weights[name] = seeded(name, {weights[name].shape[0], 32});
        }
    };
    std::map<std::string, Blueprint> all{
        {"eagle3", {"eagle3", reads + Settings{{".block_count", 1}, {".target_hidden_size", N_EMBD}}, borrowing}},
        {"dflash", {"dflash", block, borrowing}},
        {"dflash2", {"dflash", block + Settings{
            {".selector_rank", 16}, {".selector_top_k", CANDIDATES}, {".conv_kernel_size", 2}, {".conv_group_size", 16}, {".logit_scale", 0.5},
            {".attention.sliding_window", 8}, {".attention.sliding_window_pattern", std::vector<bool>{true, false}},
        }, borrowing}},
        {"lilicorr", {"dflash", block + Settings{
            {"lilicorr.hidden_size", 64}, {"lilicorr.factor_dim", 16}, {"lilicorr.num_layers", 1}, {"lilicorr.num_heads", 2},
            {"lilicorr.mlp_hidden_size", 96}, {"lilicorr.candidate_topk", CANDIDATES}, {"lilicorr.vector_eps", 1e-6}, {"lilicorr.logit_scale", 4.0},
        }, borrowing}},
        {"dspark", {"dflash", block, borrowing}},
        {"dspark for deepseek4", {"dflash", plain.at("deepseek4").settings + block + Settings{
            {".attention.compress_ratios", std::vector<int>{0, 0}}, {".hash_layer_count", 0},
        }, borrowing}},
        {"dspark for mistral-large4", {"dflash", plain.at("deepseek2").settings + block + Settings{
            {".attention.sliding_window", 8}, {".attention.q_lora_rank", 0}, {".expert_count", 0}, {".expert_used_count", 0},
        }, borrowing}},
    };
    for (auto & [name, blueprint] : all) {
        if (name.rfind("dspark", 0) != 0) continue;
        blueprint.settings.erase(".rope.dimension_sections");
        blueprint.added = {{"markov_w1.weight", {16, N_VOCAB}}, {"markov_w2.weight", {16, N_VOCAB}}, {"conf_proj.weight", {N_EMBD + 16, 1}}};
    }
    all["dspark for deepseek41"] = all["dspark for deepseek4"];
    all["dspark for deepseek41"].settings[".hyper_connection.single_pass"] = true;
    for (const std::string name : {"eagle3", "dspark"}) {
        Blueprint & variant = all[name + " with its own tokens"] = all[name];
        variant.without = own, variant.edit = some_tokens;
    }
    Settings & eagle = all["eagle3 with its own tokens"].settings;
    eagle[".norm_before_fc"] = eagle[".norm_before_residual"] = true;
    Blueprint & recurrent = all["dspark with a cell"] = all["dspark for mistral-large4"];
    recurrent.added.insert({{"joint_proj.weight", {N_EMBD + 32, 48}}, {"joint_proj.bias", {48}}});
    recurrent.settings[".sample_from_anchor"] = false;
    return all;
}

// The assistant reads its last two layers, of which the first has SWA.
inline Blueprint assisted_target() {
    Blueprint blueprint = blueprints().at("gemma4");
    blueprint.settings[".attention.sliding_window_pattern"] = std::vector<bool>{false, true, false};
    return blueprint;
}

inline Blueprint assistant() {
    Blueprint blueprint = blueprints().at("gemma4");
    blueprint.architecture = "gemma4-assistant";
    blueprint.settings = blueprint.settings + Settings{
        {".embedding_length", 64}, {".embedding_length_out", N_EMBD}, {".attention.key_length", 64}, {".attention.value_length", 64},
        {".attention.shared_kv_layers", N_LAYER}, {".nextn_predict_layers", N_LAYER}, {".embedding_length_per_layer_input", 0},
    };
    blueprint.without += "|^output.weight|bias$";
    return blueprint;
}
