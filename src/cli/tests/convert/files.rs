//! The weights that are read, and the file that is written.

use std::fs;

use ggml_abi::ggml_type;
use serde_json::json;

use crate::support::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const LM_HEAD: &str = "lm_head.weight";

fn types(converted: &Converted) -> [ggml_type; 3] {
    ["token_embd", "blk.0.attn_norm", "blk.0.ffn_down"]
        .map(|name| converted.header.tensor(format!("{name}.weight")).unwrap().ty)
}

#[test]
fn matrices_are_quantized_and_vectors_are_not() {
    let converted = Model::llama().try_convert(&["-t", "Q8_0"]).unwrap();
    assert_eq!(types(&converted), [ggml_type::Q8_0, ggml_type::F32, ggml_type::F16]);
}

#[test]
fn a_gguf_file_is_requantized() {
    let model = Model::llama();
    let direct = model.try_convert(&["-t", "Q8_0"]).unwrap();
    fs::rename(model.convert().path, model.path("tiny-F32.gguf")).unwrap();
    let convert = |arguments: &[&str]| Converted::by(convert_command().current_dir(model.path("")).args(arguments));

    let quantized = convert(&["tiny-F32.gguf", "-t", "Q8_0"]).unwrap();
    assert_eq!(quantized.path, model.path("tiny-Q8_0.gguf"));
    for tensor in direct.header.tensors() {
        let its = quantized.header.tensor(&tensor.name).unwrap();
        assert!(
            quantized.header.tensor_data(&quantized.file, its).unwrap()
                == direct.header.tensor_data(&direct.file, tensor).unwrap()
        );
    }
    let again = convert(&["tiny-Q8_0.gguf", "-t", "Q4_0"]).unwrap();
    assert_eq!(types(&again), [ggml_type::Q4_0, ggml_type::F32, ggml_type::F16]);
    assert!(again.stderr.contains("quantized already"));
    assert_fails(convert(&["tiny-F32.gguf"]), "name a type");
    assert_fails(convert(&["tiny-Q8_0.gguf", "-t", "Q8_0"]), "would overwrite");
    assert!(fs::read(&quantized.path).unwrap() == quantized.file);
}

#[test]
fn the_output_never_replaces_an_input() {
    let model = Model::llama();
    model.write("README.md", "a model card");
    std::os::unix::fs::symlink("model.safetensors", model.path("link.gguf")).unwrap();
    fs::hard_link(model.path("config.json"), model.path("twin.gguf")).unwrap();
    for name in ["model.safetensors", "./tokenizer.json", "README.md", "link.gguf", "twin.gguf"] {
        let before = fs::read(model.path(name)).unwrap();
        let outcome = Converted::by(convert_command().current_dir(model.path("")).args([".", "-o", name]));
        assert_fails(outcome, "would overwrite");
        assert!(fs::read(model.path(name)).unwrap() == before);
    }
}

#[test]
fn the_weights_decide_n_vocab() {
    for stated in [3, N_VOCAB, N_VOCAB + 1] {
        let model = Model::recorded("llama", json!({"vocab_size": stated}));
        model.json("added_tokens.json", json!({"<|a|>": 271, "<pad>": 272}));
        model.json("tokenizer_config.json", json!({"pad_token": "<pad>"}));
        let converted = model.convert();
        let vocab = converted.vocab();
        assert_eq!((vocab.len(), vocab.find("<|a|>"), vocab.special.pad), (N_VOCAB, Some(271), None));
        converted.assert_has("llama.vocab_size", N_VOCAB as u32);
    }

    let model = Model::recorded("llama", json!({"tie_word_embeddings": true}));
    model.reshape(&[(EMBEDDING, &[262, N_EMBD]), (LM_HEAD, &[])]);
    model.assert_refused("1 tokens beyond the 262 that the weights have rows for");
    model.reshape(&[(EMBEDDING, &[263, N_EMBD]), (LM_HEAD, &[])]);
    model.json(
        "tokenizer.json",
        with(bpe_tokenizer(), json!({"post_processor": template("<s> A", "A B", &[("<s>", 263)])})),
    );
    model.assert_refused("adds the token 263 to every text");
    model.reshape(&[(LM_HEAD, &[273, N_EMBD])]);
    model.assert_refused("272 rows, but lm_head has 273");
    model.reshape(&[(EMBEDDING, &[])]);
    assert_eq!(model.convert().header.tensor("token_embd.weight").unwrap().ne, [N_EMBD, N_VOCAB, 1, 1]);
}

#[test]
fn an_untied_model_needs_its_lm_head() {
    for changes in [json!({"tie_word_embeddings": false}), json!({})] {
        let model = Model::recorded("llama", changes);
        model.reshape(&[(LM_HEAD, &[])]);
        model.assert_refused("the weights have no lm_head");
    }
}

#[test]
fn shards_and_files_saved_on_windows_give_the_same_model() {
    let model = Model::llama();
    model.write("chat_template.jinja", "a\nb");
    let plain = model.convert().file;
    for name in ["config.json", "tokenizer.json", "chat_template.jinja"] {
        let text = fs::read_to_string(model.path(name)).unwrap();
        model.write(name, format!("\u{FEFF}{}", text.replace('\n', "\r\n")));
    }
    fs::remove_file(model.path("model.safetensors")).unwrap();
    let mut first = model.shapes.clone();
    model.save_weights("2.safetensors", &first.split_off("model.layers.1"));
    model.save_weights("1.safetensors", &first);
    model.json("model.safetensors.index.json", json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}));
    assert!(model.convert().file == plain);
    model.json("model.safetensors.index.json", json!({"weight_map": {"a": "../1.safetensors"}}));
    model.assert_refused("which is outside it");
}

#[test]
fn faults_in_the_weights_are_named_and_leave_the_old_output() {
    let mixtral = Model::recorded("mixtral_with_its_defaults", json!({}));
    mixtral.reshape(&[("model.layers.0.block_sparse_moe.experts.1.w2.weight", &[])]);
    mixtral.assert_refused("it has 2 of 3 experts");

    let model = Model::llama();
    let earlier = model.convert();
    model.reshape(&[("vision.weight", &[1])]);
    model.assert_refused("the tensor 'vision.weight' has no place");
    model.reshape(&[("model.layers.1.self_attn.v_proj.weight", &[])]);
    model.assert_refused("blk.1.attn_v.weight");
    model.reshape(&[("lm_head.bias", &[7])]);
    model.assert_refused("output.bias");

    model.reshape(&[]);
    let mut whole = fs::read(model.path("model.safetensors")).unwrap();
    // The file ends with the last norm, and before it a matrix.
    let in_matrix = whole.len() - 4 * (N_EMBD + 1);
    whole[in_matrix..][..4].copy_from_slice(&1e6f32.to_le_bytes());
    model.write("model.safetensors", &whole);
    model.assert_refused("its values are too large for f16");
    model.write("model.safetensors", &whole[..whole.len() / 2]);
    model.assert_refused("model.safetensors is cut short or damaged");
    assert!(fs::read(&earlier.path).unwrap() == earlier.file);
    assert_eq!(fs::read_dir(model.path("")).unwrap().count(), 4);
}
