// A small model of each architecture.
#pragma once

#include <sstream>

#include "runs.h"

// Where both have a key, the second's value counts.
inline Settings operator+(const Settings & first, Settings second) {
    second.insert(first.begin(), first.end());
    return second;
}

inline std::map<std::string, Blueprint> blueprints() {
    using Counts = std::vector<int>;
    using Flags = std::vector<bool>;
    using Wide = std::vector<uint64_t>;
    const Settings dense{{".attention.head_count_kv", 2}, {".feed_forward_length", 128}, {".rope.dimension_sections", Counts{12, 10, 10, 0}}};
    const Settings gqa = dense + Settings{{".attention.head_count_kv", 1}};
    const Settings moe = gqa + Settings{
        {".expert_count", 4}, {".expert_used_count", 2}, {".expert_feed_forward_length", 128}, {".expert_gating_func", 2},
        {".expert_weights_scale", 1.5}, {".expert_weights_norm", true}, {".interleave_moe_layer_step", 2},
    };
    const Settings shared_expert = moe + Settings{{".expert_shared_count", 1}, {".expert_shared_feed_forward_length", 128}};
    const Settings leading_dense = shared_expert + Settings{{".leading_dense_block_count", 1}};
    const Settings swa{{".attention.sliding_window", 8}, {".attention.sliding_window_pattern", Flags{true, false, true}}, {".rope.freq_base_swa", 500.0}};
    const Settings swa_period = swa + Settings{{".attention.sliding_window_pattern", 2}};
    const Settings scaled{{".logit_scale", 0.5}, {".embedding_scale", 2.0}, {".residual_scale", 0.7}};
    const Settings mla_ranks{{".attention.q_lora_rank", 64}, {".attention.kv_lora_rank", 32}, {".rope.dimension_count", 32}};
    const Settings mla = mla_ranks + Settings{{".attention.key_length", 64}, {".attention.value_length", 32},
                                                {".attention.key_length_mla", 96}, {".attention.value_length_mla", 64}};
    const Settings dsa = leading_dense + mla + Settings{{".attention.indexer.head_count", 16}, {".attention.indexer.key_length", 64}, {".attention.indexer.top_k", 12}};
    const Settings encoder = dense + Settings{{".attention.causal", false}, {"tokenizer.ggml.token_type_count", 2}};
    const Settings mamba{{".ssm.conv_kernel", 4}, {".ssm.inner_size", 256}, {".ssm.state_size", 64}, {".ssm.time_step_rank", 4}};
    const Settings mamba2 = mamba + Settings{{".ssm.group_count", 2}};
    const Settings hybrid{{".attention.head_count_kv", Counts{0, 1, 0}}, {".shortconv.l_cache", 3}, {".kda.head_dim", 64}, {".full_attention_interval", 2}};
    const Settings delta_net = mamba2 + Settings{{".full_attention_interval", 2}};
    const Settings rwkv = dense + Settings{
        {".wkv.head_size", 64}, {".time_mix_extra_dim", 16}, {".time_decay_extra_dim", 16}, {".attention.decay_lora_rank", 16},
        {".attention.iclr_lora_rank", 16}, {".attention.value_residual_mix_lora_rank", 8}, {".attention.gate_lora_rank", 32},
    };
    const Settings per_layer_embd{{".embedding_length_per_layer_input", 256}, {".attention.key_length_swa", 64}, {".attention.value_length_swa", 64}};
    const Settings hyper_connections{{".hyper_connection.count", 4}, {".hyper_connection.sinkhorn_iterations", 3}, {".hyper_connection.epsilon", 1e-6}};
    const Settings ngrams{
        {".ple.layers", Counts{1}}, {".ple.ngram_size", 3}, {".ple.heads_per_ngram", 2}, {".embedding_length_per_layer_input", 32},
        {".ple.layer_multipliers", Wide{0x9e3779b97f4a7, 0x123456789abcd, 0x2545f4914f6cd}},
        {".ple.head_offsets", Wide{0, 11, 24, 41}}, {".ple.head_vocab_sizes", Wide{11, 13, 17, 19}},
    };
    const Settings compressed_kv = shared_expert + mla_ranks + hyper_connections + Settings{
        {".attention.key_length", 64}, {".attention.value_length", 64}, {".attention.sliding_window", 8}, {".expert_gating_func", 4},
        {".attention.output_group_count", 2}, {".attention.output_lora_rank", 32}, {".attention.compress_rope_freq_base", 500.0},
        {".attention.indexer.head_count", 16}, {".attention.indexer.key_length", 128}, {".attention.indexer.top_k", 6}, {".swiglu_clamp_exp", 1.5},
        {".hash_layer_count", 0},
    };
    const Settings inkling = moe + swa + Settings{
        {".shortconv.l_cache", 3}, {".attention.relative_length", 16}, {".attention.relative_extent", 16}, {".attention.qk_clip", 6.0},
        {".attention.relative_clip", 3.0}, {".attention.log_scale_floor", 8}, {".attention.log_scale_alpha", 0.1}, {".attn_res.block_size", 2},
        {".activation.situ_beta", 2.0}, {".activation.situ_linear_beta", 3.0}, {".vocab_size_unpadded", N_VOCAB},
    };
    Counts token_map(N_VOCAB);
    for (int token = 0; token < N_VOCAB; token++) token_map[token] = token / 2;
    const Settings t5 = dense + Settings{{".attention.relative_buckets_count", 32}};

    std::map<std::string, Blueprint> all;
    const auto add = [&](const char * names, const Settings & settings, const std::string & without = "^$") {
        std::istringstream list(names);
        for (std::string name; list >> name;) all[name] = {name, settings, "scale$|" + without};
    };
    add("arcee baichuan bitnet chatglm deci dream ernie4_5 exaone gemma glm4 hunyuan-dense hunyuan_vl internlm2 llada llama "
        "maincoder mistral3 nanbeige olmo olmo2 paddleocr pangu-embedded phi3 plamo qwen2 qwen2vl qwen3 "
        "qwen3tts qwen3vl refact seed_oss smollm3 xverse k2-horizon", gqa);
    add("bloom codeshell cogvlm falcon gpt2 jais jais2 mpt nemotron orion phi2 qwen stablelm starcoder starcoder2", dense);
    add("gptneox", dense + Settings{{".use_parallel_residual", true}});
    add("apertus", gqa + Settings{{"xielu.alpha_n", 0.8}, {"xielu.alpha_p", 0.8}, {"xielu.beta", 0.5}, {"xielu.eps", -1e-6}});
    add("granite minicpm talkie", gqa + scaled);
    add("gemma2 gemma3 exaone4 plamo3 muse-glimmer", gqa + swa_period + scaled);
    add("granite_swa spark2_5", gqa + swa + scaled);
    add("gemma4", gqa + swa + per_layer_embd);
    add("gemma3n", gqa + swa_period + per_layer_embd + Settings{{".block_count", 21}});
    add("hrm_text", gqa + Settings{{".block_count", 6}, {".hrm.layers_per_stack", 1}, {".hrm.h_cycles", 2}, {".hrm.l_cycles", 2}});
    add("sensenova_u1", gqa + Settings{{".rope.freq_base_spatial", 500.0}});
    add("arctic grok llada-moe minimax-m2 phimoe qwen3moe qwen3vlmoe rnd1 smallthinker", moe);
    add("granitemoe", moe + scaled);
    add("dbrx", moe + Settings{{".attention.clamp_kqv", 2.0}}, "bias$");
    add("grovemoe", moe + Settings{{".experts_per_group", 2}, {".expert_group_scale", 0.5}});
    add("gpt-oss", moe + swa_period);
    add("mellum mimo2", moe + swa);
    add("qwen2moe bailingmoe hunyuan-moe", shared_expert);
    add("deepseek bailingmoe2 glm4moe", leading_dense);
    add("afmoe exaone-moe", leading_dense + swa_period + scaled);
    add("step35 laguna kolibri1 beam", leading_dense + swa + scaled);
    add("deepseek2 mistral4", leading_dense + mla);
    add("minicpm3", dense + mla_ranks);
    add("bert neo-bert eurobert llama-embed", encoder);
    add("nomic-bert-moe", moe + encoder + Settings{{".moe_every_n_layers", 2}}, "^cls");
    add("gemma-embedding", encoder + swa_period);
    add("t5", t5, "cross_attn_rel_b|bias$");
    add("t5encoder", t5 + encoder, "bias$");
    add("mamba", gqa + mamba);
    add("mamba2 falcon-h1", gqa + mamba2);
    add("jamba", moe + mamba + hybrid);
    add("plamo2", gqa + mamba + hybrid + Settings{{".ssm.group_count", 0}});
    add("granitehybrid", moe + mamba2 + hybrid + scaled);
    add("nemotron_h", gqa + mamba2 + hybrid + Settings{{".feed_forward_length", Counts{0, 0, 128}}});
    add("nemotron_h_moe", shared_expert + mamba2 + hybrid + Settings{{".feed_forward_length", Counts{0, 0, 128}}, {".moe_latent_size", 64}});
    add("lfm2", gqa + hybrid);
    add("lfm2moe", moe + hybrid + Settings{{".leading_dense_block_count", 1}});
    add("lfm3", gqa + swa + hybrid + Settings{{".attention.head_count_kv", Counts{0, 1, 1}}});
    add("qwen35", gqa + delta_net);
    add("qwen35moe qwen3next", shared_expert + delta_net);
    add("kimi-linear", leading_dense + mla + mamba + hybrid + Settings{{".attention.q_lora_rank", 0}});
    add("minimax-01", moe + delta_net + scaled);
    add("rwkv6 rwkv7", rwkv + Settings{{".token_shift_count", 2}, {".rescale_every_n_layers", 2}});
    add("rwkv6qwen2 arwkv7", rwkv + Settings{{".token_shift_count", 1}, {".attention.head_count_kv", 1}});
    add("command-r cohere2", gqa + swa_period + scaled, "norm.bias|^output.weight");
    add("cohere2moe", leading_dense + swa_period + scaled, "exp_probs_b");
    add("hy_v3", leading_dense);
    add("deepseek2-ocr dots1", leading_dense + dense);
    add("olmoe", moe + dense);
    add("domynedge ricursive moshi", gqa + swa + Settings{{".rope.dimension_count_swa", 32}, {".attention.rope_pattern", Flags{true, false, true}}});
    add("ernie4_5-moe", leading_dense + Settings{{".interleave_moe_layer_step", 1}});
    add("llama4", shared_expert + Settings{{".block_count", 4}});
    add("flint", leading_dense + swa + scaled + Settings{{".attention.rope_pattern", Flags{true, false, true}}});
    add("maion-coder", leading_dense + swa + Settings{{".moe_latent_size", 64}});
    add("maple", moe + swa + Settings{{".swiglu_clamp_exp", 0.5}});
    add("muse-spark", leading_dense + swa + scaled + Settings{{".post_norm_epsilon", 1e-4}, {".final_logit_softcapping", 5.0}, {".moe_latent_size", 64}});
    add("openelm", gqa, "bias$|^output.weight");
    add("pockettts", dense, "(up|down|output).bias$|^output.weight");
    add("jina-bert-v2 jina-bert-v3 nomic-bert", encoder, "^cls");
    add("modern-bert", encoder + swa_period, "norm.bias|^cls");
    add("chameleon", dense + Settings{{".vocab_size", 8256}});
    add("clover_moe", shared_expert + delta_net);
    add("deepseek32 glm-dsa", dsa);
    add("dots3note", dsa + swa + Settings{
        {".attention.kv_lora_rank_swa", 32}, {".attention.key_length_mla_swa", 64}, {".attention.value_length_mla_swa", 32},
        {".attention.key_length_swa", 64}, {".attention.value_length_swa", 32}, {".attention.indexer.types", Flags{false, true, false}},
    });
    add("bailingmoe3", leading_dense + mla + mamba + hybrid + Settings{{".kda.gate_lower_bound", -5.0}, {".rope.dimension_sections", Counts{0, 0, 0, 0}}});
    add("kimi-k3", leading_dense + mla + mamba + hybrid + Settings{
        {".attn_res.block_size", 2}, {".activation.situ_beta", 2.0}, {".activation.situ_linear_beta", 3.0}, {".expert_latent_length", 64},
    });
    add("limite", gqa + swa_period + Settings{
        {".attention.scale", 0.1}, {".mudd.tap_count", 2}, {".mudd.feed_forward_length", 32}, {".mudd.tap_indices", Counts{-1, -1, 0, 1, 0, 2}},
    });
    add("xing4_0", leading_dense + mla + hyper_connections);

    add("kimi-k31", all["kimi-k3"].settings + dsa + hybrid);
    add("glm5-next", dsa + mamba + hybrid + hyper_connections + Settings{
        {".attention.key_length", 32}, {".rope.dimension_count", 0}, {".attention.indexer.kpool", 4}, {".kda.gate_lower_bound", -5.0},
    });
    add("hy_v4", dsa + hyper_connections + Settings{{".hyper_connection.magnitude", 2.0}, {".attention.indexer.types", Flags{true, false, true}}});
    add("minimax-m3", dsa + leading_dense + Settings{
        {".attention.key_length", 64}, {".attention.value_length", 64}, {".attention.indexer.head_count", 1}, {".attention.indexer.top_k", 3},
        {".attention.indexer.block_size", 4}, {".attention.indexer.local_blocks", 1},
    });
    add("mistral-large4", dsa + Settings{
        {".attention.q_lora_rank", 0}, {".attention.rope_pattern", Flags{true, false, true}}, {".attention.kv_source_map", Counts{0, 1, 0}},
        {".attention.indexer.types", Flags{true, true, false}}, {".expert_gating_func", 1},
    });
    add("qwen4exp", shared_expert + delta_net + hyper_connections + ngrams + Settings{
        {".hyper_connection.low_rank", 32}, {".attention.compress_ratios", Counts{0, 4, 0}}, {".attention.indexer.head_count", 4},
        {".attention.indexer.key_length", 64}, {".attention.indexer.top_k", 12}, {".ple.eos_token_id", 5}, {".ple.conv_kernel", 2},
        {".ple.layers", Counts{0}},
    });
    add("deepseek4", compressed_kv + Settings{{".attention.compress_ratios", Counts{0, 4, 128}}, {".hash_layer_count", 1}});
    add("deepseek41", compressed_kv + ngrams + Settings{
        {".block_count", 4}, {".attention.compress_ratios", Counts{2, 2, 1, 1}}, {".attention.kv_source_layers", Counts{0, 2}},
        {".attention.indexer.source_layers", Counts{0, 2, 3}}, {".attention.indexer.candidate_source_layer", 2L},
        {".attention.indexer.candidate_block_size", 4}, {".attention.indexer.candidate_top_k_blocks", 4},
        {".engram.pad_token_id", 2}, {".engram.token_map", token_map},
    });
    add("inkling2", inkling);
    add("inkling2_loop", inkling + Settings{
        {".attn_res.block_size", 1}, {".loop.start", 1}, {".loop.end", 2}, {".loop.count", 3}, {".loop.gate_rank", 16},
    });
    add("metis16", shared_expert + mamba2 + hyper_connections + Settings{
        {".block_count", 4}, {".attention.head_count_kv", Counts{1, 0, 1, 0}}, {".moe_latent_size", 64}, {".ssm.norm_epsilon", 1e-5},
        {".metis.pass_count", 2}, {".metis.memory_length", 32}, {".metis.route_length", 16}, {".metis.continuation_logit_limit", 4.0},
        {".attention.pass_lora_rank", 8},
    });
    add("zaya1", moe + dense + Settings{
        {".attention.head_count", 4}, {".expert_used_count", 1}, {".router_hidden_size", 32}, {".ssm.conv_kernel", 2}, {".rope.dimension_count", 16},
    });
    add("zonos3", moe + delta_net + Settings{
        {".leading_dense_block_count", 1}, {".moe_latent_size", 64}, {".ssm.group_count", 4},
    });
    add("graniteswitch", gqa + scaled + Settings{
        {".adapters.count", 2}, {".adapters.lora_rank", 8}, {".adapters.token_ids_activate", Counts{token_at(7), token_at(25)}},
        {".adapters.token_ids_substitute", Counts{1, 2}},
    });
    add("plm", dense + mla_ranks, "^output.weight");
    add("gemma-embedding2", encoder + swa + per_layer_embd + Settings{{".embedding_length_out", 64}});
    add("kokoro tiny-voca", encoder);
    add("wavtokenizer-dec", encoder + Settings{
        {".embedding_length", 66}, {".features_length", 64}, {".posnet.embedding_length", 64}, {".posnet.block_count", 6}, {".block_count", 6},
        {".convnext.embedding_length", 64}, {".convnext.block_count", 6}, {".attention.group_norm_groups", 8}, {".attention.group_norm_epsilon", 1e-6},
        {".attention.head_count", 1}, {".attention.head_count_kv", 1},
    });
    add("vllm-decision2", gqa + Settings{{".attention.causal", true}}, "^cls");
    add("clef", gqa + delta_net + Settings{{".decision.block_count", 1}, {".decision.routing_block_count", 1}, {".decision.head_count", 2}});

    all["deepseek4"].edit = [](Weights & weights) { weights["blk.0.ffn_gate_tid2eid.weight"] = indices({2, N_VOCAB}, GGML_TYPE_I32, 4); };
    // It does not scale its scores. Were they so large, its 21 layers would magnify the rounding of GELU.
    all["gemma3n"].edit = [](Weights & weights) {
        for (auto & [name, weight] : weights) {
            if (name.find("attn_q_norm") == name.npos && name.find("post_ffw_norm") == name.npos) continue;
            for (float & value : weight.values) value *= 0.25f;
        }
    };
    for (const char * name : {"metis16", "zaya1", "inkling2", "inkling2_loop"}) all[name].edit = fuse_experts;
    // Encoders under a head that scores each token once for each type of question.
    const Settings decision_head{{".block_count", 4}, {".decision.block_count", 1}, {".attention.causal", false}, {"tokenizer.ggml.token_type_count", 3}};
    all["modern-bert deciding"] = {"modern-bert", all["modern-bert"].settings + decision_head, "scale$|(blk.[012]|output|embd).*norm.bias"};
    all["lfm2 deciding"] = {"lfm2", all["lfm2"].settings + decision_head + Settings{{".attention.head_count_kv", Counts{0, 1, 0, 2}}}, "scale$"};
    all["lfm3 deciding"] = all["lfm3"];
    all["lfm3 deciding"].settings[".attention.causal"] = false;
    all["falcon-h1"].renamed = {"(ffn_norm).weight", "$1"};
    all["plamo2"].renamed = all["plamo3"].renamed = {"((post|ssm)_.*norm).weight", "$1"};
    all["hy_v3"].renamed = {"(exp_probs_b).bias", "$1"};
    all["seed_oss"].renamed = {"ffn_norm", "post_attention_norm"};
    all["gemma4"].added = all["lfm3"].added = all["lfm3 deciding"].added = {{"rope_freqs.weight", {32}}};
    all["mistral-large4"].added = {{"rope_freqs.weight", {16}}};
    all["gemma3n"].added = {{"blk.20.attn_k.weight", {N_EMBD, 64}}, {"blk.20.attn_v.weight", {N_EMBD, 64}}, {"blk.20.attn_k_norm.weight", {64}}};
    all["phi2"].added = all["phimoe"].added = {{"output.bias", {N_VOCAB}}};
    all["phimoe"].added["output_norm.bias"] = {N_EMBD};
    all["bailingmoe2"].without += "|attn_[qkv]\\.";
    for (const std::string layer : {"blk.0.", "blk.1.", "blk.2."}) {
        for (const char * name : {"attn_norm.bias", "ffn_norm.bias", "attn_output.bias"}) all["phimoe"].added[layer + name] = {N_EMBD};
        all["bailingmoe2"].added[layer + "attn_qkv.weight"] = {N_EMBD, 2 * N_EMBD};
    }
    return all;
}
