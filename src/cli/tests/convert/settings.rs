//! The settings in config.json and beside it: each is written, or refused by name.

use ggml_gguf::Strings;
use serde_json::json;

use crate::support::{Model, assert_fails};

#[test]
fn rope_theta_is_found_wherever_it_stands() {
    let places = [
        json!({"rope_theta": 5e5}),
        json!({"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": null}),
        json!({"rope_scaling": {"rope_type": "default", "rope_theta": 5e5}}),
        json!({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}),
    ];
    for place in places {
        Model::recorded("qwen3", place).convert().assert_has("qwen3.rope.freq_base", 5e5f32);
    }
}

#[test]
fn yarn_in_rope_scaling_is_added_to_rope_parameters() {
    let both = json!({
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    });
    let converted = Model::recorded("qwen3", both).convert();
    converted.assert_has("qwen3.rope.freq_base", 1e6f32);
    converted.assert_has("qwen3.rope.scaling.type", "yarn");
    converted.assert_has("qwen3.rope.scaling.factor", 4f32);
    converted.assert_has("qwen3.rope.scaling.original_context_length", 128u32);
}

#[test]
fn mixtral_has_defaults_of_its_own() {
    let converted = Model::recorded("mixtral_with_its_defaults", json!({})).convert();
    converted.assert_has("llama.rope.freq_base", 1e6f32);
    converted.assert_has("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
}

#[test]
fn a_sliding_window_that_libllama_lacks_limits_the_context() {
    let converted = Model::recorded("mistral", json!({"sliding_window": 100})).convert();
    converted.assert_has("llama.context_length", 100u32);
    assert!(converted.stderr.contains("sliding_window"));
    let unused = json!({"sliding_window": 100, "use_sliding_window": false, "max_window_layers": 0});
    Model::recorded("qwen3", unused.clone()).convert().assert_has("qwen3.context_length", 512u32);
    Model::recorded("llama", unused).convert().assert_has("llama.context_length", 512u32);
}

#[test]
fn keys_that_published_models_have_are_understood() {
    let phi3 = json!({
        "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "original_max_position_embeddings": 512,
        "rope_scaling": null, "resid_pdrop": 0.1, "attention_bias": false, "initializer_range": 0.02,
    });
    Model::recorded("phi3", phi3).convert().assert_has("phi3.context_length", 512u32);
    let llama =
        json!({"rope_interleaved": false, "pretraining_tp": 1, "layer_types": ["full_attention", "full_attention"]});
    Model::recorded("llama", llama).convert().assert_has("llama.block_count", 2u32);
}

#[test]
fn a_setting_that_cannot_be_followed_is_refused_by_name() {
    let cases = [
        ("llama", json!({"architectures": ["MambaForCausalLM"]}), "the architecture MambaForCausalLM cannot be"),
        ("llama", json!({"quantization_config": {"quant_method": "gptq"}}), "quantized with gptq"),
        ("llama", json!({"rope_scaling": {"type": "longrope"}}), "rope scaling 'longrope'"),
        ("llama", json!({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}), "rope_scaling/alpha = 3"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor = 0.5"),
        ("llama", json!({"hidden_act": "gelu"}), "hidden_act = \"gelu\""),
        ("llama", json!({"clip_qkv": 8}), "clip_qkv = 8"),
        ("qwen3", json!({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}), "beta_fast = 8"),
        ("qwen3_moe", json!({"norm_topk_prob": false}), "norm_topk_prob = false"),
        ("gemma3", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping = 50"),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": true}), "scale_attn_by_inverse_layer_idx = true"),
        ("bert", json!({"position_embedding_type": "relative_key"}), "position_embedding_type"),
    ];
    for (name, changes, cause) in cases {
        let message = Model::recorded(name, changes).try_convert(&[]).err().expect(cause);
        assert!(message.contains(cause) && message.contains("convert_hf_to_gguf.py"), "{message}");
    }
}

#[test]
fn an_unknown_setting_can_be_ignored_by_name() {
    let model = Model::recorded("llama", json!({"clip_qkv": 8, "logit_scale": 2}));
    assert_fails(model.try_convert(&["--ignore-setting", "clip_qkv"]), "--ignore-setting logit_scale");
    let converted = model.try_convert(&["--ignore-setting", "clip_qkv", "--ignore-setting", "logit_scale"]).unwrap();
    converted.assert_has("llama.block_count", 2u32);
}

#[test]
fn faults_in_the_config_are_named() {
    let cases = [
        (json!({"hidden_size": "wide"}), "'hidden_size' must be a whole number above 0"),
        (json!({"num_attention_heads": null}), "config.json has no 'num_attention_heads'"),
        (json!({"num_hidden_layers": 3}), "gives 3 layers, but the weights have 2"),
        (json!({"intermediate_size": 40}), "the converted model does not load"),
        (json!({"head_dim": 6}), "do not fit the heads"),
    ];
    for (changes, cause) in cases {
        Model::recorded("llama", changes).assert_refused(cause);
    }
}

#[test]
fn every_base_class_gets_its_pooling() {
    let classes = [
        ("mistral", "MistralModel", "llama"),
        ("mixtral_fused", "MixtralModel", "llama"),
        ("granite", "GraniteModel", "granite"),
        ("granite_moe", "GraniteMoeModel", "granitemoe"),
        ("qwen2_bidirectional_embeddings", "Qwen2Model", "qwen2"),
        ("qwen3", "Qwen3Model", "qwen3"),
        ("qwen3_moe", "Qwen3MoeModel", "qwen3moe"),
        ("qwen35", "Qwen3_5TextModel", "qwen35"),
        ("gemma3", "Gemma3TextModel", "gemma3"),
        ("phi3", "Phi3Model", "phi3"),
        ("gpt2", "GPT2Model", "gpt2"),
        ("gpt_neox", "GPTNeoXModel", "gptneox"),
        ("t5", "T5Model", "t5"),
    ];
    for (name, class, architecture) in classes {
        let model = Model::recorded(name, json!({"architectures": [class]}));
        model.reshape(&[("lm_head.weight", &[]), ("embed_out.weight", &[])]);
        model.set_pooling(json!({"pooling_mode_lasttoken": true, "pooling_mode_mean_tokens": false}));
        model.convert().assert_has(&format!("{architecture}.pooling_type"), 3u32);
    }
}

#[test]
fn a_module_of_sentence_transformers_that_libllama_lacks_is_refused() {
    let model = Model::recorded("bert", json!({}));
    model.set_pooling(json!({"pooling_mode_max_tokens": true}));
    model.assert_refused("not [\"max\"]");
    model.json("modules.json", json!([{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]));
    model.assert_refused("the module sentence_transformers.models.Dense");
}

#[test]
fn qwen3_reranker_is_known_by_its_card_or_its_modules() {
    let by_card = Model::recorded("qwen3", json!({}));
    assert!(by_card.convert().header.tensor("cls.output.weight").is_none());
    by_card.write("README.md", "---\nlicense: apache-2.0\n---\n# Qwen3-Reranker-0.6B\n");
    let by_modules = Model::recorded("qwen3", json!({}));
    by_modules.json("modules.json", json!([{"type": "sentence_transformers.LogitScore", "path": "score"}]));
    by_modules.json("score/config.json", json!({"true_token_id": 262, "false_token_id": 260}));
    for converted in [by_card.convert(), by_modules.convert()] {
        converted.assert_has("qwen3.pooling_type", 4u32);
        converted.assert_has("qwen3.classifier.output_labels", Strings::from_iter(["yes", "no"]));
        let prompt = converted.header.get("tokenizer.chat_template.rerank").unwrap().as_str().unwrap();
        assert!(prompt.contains("<Query>: {query}\n<Document>: {document}"));
    }
}

#[test]
fn generation_config_gives_eog_tokens_and_sampling_settings() {
    let model = Model::llama();
    model.json("tokenizer_config.json", json!({"eos_token": "</s>"}));
    let generation = json!({"eos_token_id": [264, 7, 8, 9], "do_sample": true, "temperature": 0.6, "top_k": 20});
    model.json("generation_config.json", generation);
    let converted = model.convert();
    let vocab = converted.vocab();
    assert_eq!(Vec::from_iter((0..272).filter(|&token| vocab.is_eog(token))), [7, 8, 9, 264]);
    converted.assert_has("general.sampling.temp", 0.6f32);
    converted.assert_has("general.sampling.top_k", 20i32);
}

#[test]
fn chat_templates_come_from_each_place() {
    let model = Model::llama();
    model.json("chat_template.json", json!({"chat_template": "of the processor"}));
    model.convert().assert_has("tokenizer.chat_template", "of the processor");
    let listed = json!([{"name": "default", "template": "listed"}, {"name": "rag", "template": "for documents"}]);
    model.json("tokenizer_config.json", json!({"chat_template": listed}));
    model.convert().assert_has("tokenizer.chat_template", "listed");
    model.write("chat_template.jinja", "in a file");
    model.write("additional_chat_templates/tool_use.jinja", "for tools");
    let converted = model.convert();
    converted.assert_has("tokenizer.chat_template", "in a file");
    converted.assert_has("tokenizer.chat_template.rag", "for documents");
    converted.assert_has("tokenizer.chat_template.tool_use", "for tools");
    converted.assert_has("tokenizer.chat_templates", Strings::from_iter(["rag", "tool_use"]));
}
