//! Runs the command on small folders that it makes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use ggml_abi::ggml_type;
use ggml_gguf::{Header, Value};
use llama_tokenizer::{Specials, Vocab};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value as Json, json};

const N_EMBD: usize = 32;

/// A name and a shape. Each element's value is its index.
type Tensors = Vec<(String, Vec<usize>)>;

struct Model(tempfile::TempDir);

struct Converted {
    header: Header,
    file: Vec<u8>,
}

impl Model {
    fn new(config: Json, tensors: &Tensors) -> Self {
        let model = Self(tempfile::tempdir().unwrap());
        model.json("config.json", config);
        model.weights("model.safetensors", tensors);
        model.json("tokenizer.json", bpe_tokenizer());
        model
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn json(&self, name: &str, json: Json) {
        fs::write(self.path(name), format!("{json:#}")).unwrap();
    }

    fn weights(&self, name: &str, tensors: &[(String, Vec<usize>)]) {
        let counting =
            |shape: &[usize]| (0..shape.iter().product()).flat_map(|at: usize| (at as f32).to_le_bytes()).collect();
        let data: Vec<Vec<u8>> = tensors.iter().map(|(_, shape)| counting(shape)).collect();
        let views = tensors
            .iter()
            .zip(&data)
            .map(|((name, shape), data)| (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap()));
        fs::write(self.path(name), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    fn try_convert(&self, arguments: &[&str]) -> Result<Converted, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_guanaco"));
        let output = command
            .arg("convert")
            .arg(self.0.path())
            .arg("-o")
            .arg(self.path("out.gguf"))
            .args(arguments)
            .output()
            .unwrap();
        if !output.status.success() {
            return Err(String::from_utf8(output.stderr).unwrap());
        }
        let file = fs::read(self.path("out.gguf")).unwrap();
        Ok(Converted { header: Header::parse(&file).unwrap(), file })
    }

    fn convert(&self) -> Converted {
        self.try_convert(&["--type", "f32"]).unwrap()
    }

    fn assert_refused(&self, cause: &str) {
        let message = self.try_convert(&[]).err().expect(cause);
        assert!(message.contains(cause), "{message}");
    }
}

impl Converted {
    fn values(&self, name: &str) -> Vec<f32> {
        let tensor = self.header.tensor(name).expect(name);
        let mut values = vec![0.0; tensor.n_elements()];
        ggml_quant::decode(tensor.ty, self.header.tensor_data(&self.file, tensor).unwrap(), &mut values);
        values
    }

    /// Which row of the original each row is.
    fn rows(&self, name: &str) -> Vec<usize> {
        self.values(name).chunks(N_EMBD).map(|row| row[0] as usize / N_EMBD).collect()
    }

    fn tokens(&self, text: &str) -> Vec<i32> {
        Vocab::load(&|key| self.header.get(key)).unwrap().tokenize(text.as_bytes(), Specials::ALL).unwrap()
    }
}

fn bpe_tokenizer() -> Json {
    json!({
        "added_tokens": [{"id": 4, "content": "<s>", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel"},
        "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3}, "merges": [["a", "b"]]},
    })
}

fn config(class: &str, more: Json) -> Json {
    let mut config = json!({
        "architectures": [class], "vocab_size": 8, "num_hidden_layers": 1, "hidden_size": N_EMBD,
        "intermediate_size": 2, "max_position_embeddings": 64,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4,
    });
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config
}

fn tensors(list: &[(&str, &[usize])]) -> Tensors {
    list.iter().map(|(name, shape)| (name.to_string(), shape.to_vec())).collect()
}

fn decoder(feed_forward: &[(&str, &[usize])]) -> Tensors {
    let attention: &[(&str, &[usize])] =
        &[("input_layernorm", &[N_EMBD]), ("self_attn.q_proj", &[8, N_EMBD]), ("self_attn.k_proj", &[4, N_EMBD])];
    let layer = attention
        .iter()
        .chain(feed_forward)
        .map(|(name, shape)| (format!("model.layers.0.{name}.weight"), shape.to_vec()));
    layer.chain(tensors(&[("model.embed_tokens.weight", &[8, N_EMBD])])).collect()
}

fn dense() -> Tensors {
    decoder(&[("mlp.down_proj", &[N_EMBD, 2])])
}

fn llama(more: Json) -> Model {
    Model::new(config("LlamaForCausalLM", more), &dense())
}

#[test]
fn llama_permutes_q_and_k_for_rope_and_qwen_does_not() {
    let converted = llama(json!({"rope_theta": 5e5})).convert();
    assert_eq!(converted.rows("blk.0.attn_q.weight"), [0, 2, 1, 3, 4, 6, 5, 7]);
    assert_eq!(converted.rows("blk.0.attn_k.weight"), [0, 2, 1, 3]);
    assert_eq!(converted.header.get("llama.rope.freq_base"), Some(&Value::F32(5e5)));
    assert_eq!(converted.tokens("ab a"), [4, 3, 2, 0]);
    let qwen = Model::new(config("Qwen3ForCausalLM", json!({})), &dense()).convert();
    assert_eq!(qwen.rows("blk.0.attn_k.weight"), [0, 1, 2, 3]);
}

#[test]
fn llama_3_rope_scaling_becomes_rope_freqs() {
    let scaling = json!({"rope_type": "llama3", "factor": 32.0, "rope_theta": 1e8});
    assert_eq!(llama(json!({"rope_parameters": scaling})).convert().values("rope_freqs.weight"), [1.0, 32.0]);
}

#[test]
fn matrices_are_quantized_and_vectors_are_not() {
    let header = llama(json!({})).try_convert(&["-t", "Q8_0"]).unwrap().header;
    let types = ["token_embd", "blk.0.attn_norm", "blk.0.ffn_down"]
        .map(|name| header.tensor(format!("{name}.weight")).unwrap().ty);
    assert_eq!(types, [ggml_type::Q8_0, ggml_type::F32, ggml_type::F16]);
}

#[test]
fn experts_are_stacked_and_fused_gate_up_is_split() {
    let experts = json!({"num_local_experts": 2, "num_experts_per_tok": 1});
    let mut parts =
        decoder(&[("block_sparse_moe.experts.0.w2", &[2, N_EMBD]), ("block_sparse_moe.experts.1.w2", &[2, N_EMBD])]);
    let mixtral = Model::new(config("MixtralForCausalLM", experts.clone()), &parts);
    assert_eq!(mixtral.convert().header.tensor("blk.0.ffn_down_exps.weight").unwrap().ne, [N_EMBD, 2, 2, 1]);
    parts.retain(|(name, _)| !name.contains("experts.1"));
    mixtral.weights("model.safetensors", &parts);
    mixtral.assert_refused("it has 1 of 2 experts");

    let fused = decoder(&[
        ("block_sparse_moe.input_linear", &[2, 4, N_EMBD]),
        ("block_sparse_moe.output_linear", &[2, N_EMBD, 2]),
    ]);
    let granite = Model::new(config("GraniteMoeForCausalLM", experts), &fused).convert();
    assert_eq!(
        ["gate", "up"].map(|half| granite.rows(&format!("blk.0.ffn_{half}_exps.weight"))),
        [[0, 1, 4, 5], [2, 3, 6, 7]]
    );
}

#[test]
fn gpt_2_is_transposed() {
    let config = config("GPT2LMHeadModel", json!({"n_layer": 1, "n_positions": 8, "n_embd": N_EMBD, "n_head": 2}));
    let weights =
        tensors(&[("wte.weight", &[8, N_EMBD]), ("h.0.attn.bias", &[1, 1, 8, 8]), ("h.0.mlp.c_proj.weight", &[2, 3])]);
    assert_eq!(Model::new(config, &weights).convert().values("blk.0.ffn_down.weight"), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
}

#[test]
fn bert_gets_word_piece_prefixes_and_pooling() {
    let weights = [
        ("bert.embeddings.word_embeddings.weight", &[8, N_EMBD][..]),
        ("bert.encoder.layer.0.output.dense.weight", &[2, 2]),
    ];
    let model = Model::new(config("BertModel", json!({})), &tensors(&weights));
    model.json("tokenizer.json", json!({
        "added_tokens": [{"id": 0, "content": "[CLS]", "special": true}, {"id": 1, "content": "[SEP]", "special": true}],
        "normalizer": {"type": "BertNormalizer", "lowercase": true},
        "model": {"continuing_subword_prefix": "##", "vocab": {"[CLS]": 0, "[SEP]": 1, "a": 2, "##a": 3}},
    }));
    model.json("tokenizer_config.json", json!({"cls_token": "[CLS]", "sep_token": {"content": "[SEP]"}}));
    model.json("modules.json", json!([{"type": "sentence_transformers.models.Pooling", "path": "pool"}]));
    fs::create_dir(model.path("pool")).unwrap();
    model.json("pool/config.json", json!({"pooling_mode_cls_token": true}));
    let converted = model.convert();
    assert_eq!(
        (converted.tokens("Aa a"), converted.header.get("bert.pooling_type")),
        (vec![0, 2, 3, 2, 1], Some(&Value::U32(2)))
    );
}

#[test]
fn sentence_piece_comes_from_either_file() {
    let model = llama(json!({}));
    let vocab = json!({"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5, "aa": 6});
    let bpe = json!({"byte_fallback": true, "vocab": vocab, "merges": ["a a", "▁ a"]});
    model.json("tokenizer.json", json!({"normalizer": {"type": "Prepend"}, "model": bpe}));
    assert_eq!(model.convert().tokens("aa"), [1, 3, 6]);

    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let piece = |(text, rank): (&str, i8)| {
        field(1, &[&field(1, text.as_bytes())[..], &[2 << 3 | 5], &f32::from(-rank).to_le_bytes()].concat())
    };
    let pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "aa"].into_iter().zip(0..).flat_map(piece);
    fs::write(model.path("tokenizer.model"), Vec::from_iter(pieces.chain(field(2, &[3 << 3, 2])))).unwrap();
    assert_eq!(model.convert().tokens("aa"), [1, 5, 4]);
}

#[test]
fn a_unigram_model_keeps_its_byte_fallback() {
    let model = llama(json!({}));
    let vocab = json!([["<unk>", 0], ["a", -1], ["<0xC3>", 0], ["<0xA9>", 0]]);
    model.json(
        "tokenizer.json",
        json!({"model": {"type": "Unigram", "unk_id": 0, "byte_fallback": true, "vocab": vocab}}),
    );
    assert_eq!(model.convert().tokens("aé")[..3], [1, 2, 3]);
}

#[test]
fn a_base_class_converts_as_the_class_with_a_head_does() {
    let unprefixed: Tensors = dense().into_iter().map(|(name, shape)| (name.replace("model.", ""), shape)).collect();
    let gpt2 = tensors(&[("wte.weight", &[8, N_EMBD]), ("h.0.mlp.c_proj.weight", &[2, 3])]);
    let t5 = tensors(&[("shared.weight", &[8, N_EMBD]), ("encoder.block.0.layer.1.DenseReluDense.wo.weight", &[2, 3])]);
    let settings = json!({
        "n_layer": 1, "n_positions": 8, "n_embd": N_EMBD, "n_head": 2, "tie_word_embeddings": false,
        "num_layers": 1, "d_model": N_EMBD, "d_ff": 2, "num_heads": 2, "d_kv": 4, "relative_attention_num_buckets": 4,
    });
    let families = [
        ("Llama", "llama", &unprefixed),
        ("Mistral", "llama", &unprefixed),
        ("Mixtral", "llama", &unprefixed),
        ("Granite", "granite", &unprefixed),
        ("GraniteMoe", "granitemoe", &unprefixed),
        ("Qwen2", "qwen2", &unprefixed),
        ("Qwen3", "qwen3", &unprefixed),
        ("Qwen3Moe", "qwen3moe", &unprefixed),
        ("GPT2", "gpt2", &gpt2),
        ("T5", "t5", &t5),
        ("T5Encoder", "t5encoder", &t5),
    ];
    for (family, architecture, weights) in families {
        let model = Model::new(config(&format!("{family}Model"), settings.clone()), weights);
        model.json("modules.json", json!([{"type": "sentence_transformers.models.Pooling", "path": "pool"}]));
        fs::create_dir(model.path("pool")).unwrap();
        model.json("pool/config.json", json!({"pooling_mode_lasttoken": true}));
        let converted = model.convert();
        assert_eq!(converted.header.get(format!("{architecture}.pooling_type")), Some(&Value::U32(3)), "{family}");
        if architecture == "llama" {
            assert_eq!(converted.rows("blk.0.attn_k.weight"), [0, 2, 1, 3]);
        }
    }
}

#[test]
fn the_weights_decide_n_vocab() {
    let with_rows = |name: &str, n_rows| {
        let mut weights = dense();
        weights.pop();
        [weights, tensors(&[(name, &[n_rows, N_EMBD])])].concat()
    };
    for stated in [3, 8, 9] {
        let model = llama(json!({"vocab_size": stated}));
        model.json("added_tokens.json", json!({"<|a|>": 7, "<pad>": 8}));
        model.json("tokenizer_config.json", json!({"pad_token": "<pad>"}));
        let Converted { header, .. } = model.convert();
        let vocab = Vocab::load(&|key| header.get(key)).unwrap();
        assert_eq!((vocab.len(), vocab.find("<|a|>"), vocab.special.pad), (8, Some(7), None));
        assert_eq!(header.get("llama.vocab_size"), Some(&Value::U32(8)));
    }

    let model = llama(json!({"tie_word_embeddings": true}));
    model.weights("model.safetensors", &with_rows("model.embed_tokens.weight", 3));
    model.assert_refused("1 tokens beyond the 3 that the weights have rows for");
    model.weights("model.safetensors", &with_rows("model.embed_tokens.weight", 4));
    model.assert_refused("adds '<s>' to every text");
    model.weights("model.safetensors", &[dense(), tensors(&[("lm_head.weight", &[9, N_EMBD])])].concat());
    model.assert_refused("8 rows, but lm_head has 9");
    model.weights("model.safetensors", &with_rows("lm_head.weight", 8));
    assert_eq!(model.convert().rows("token_embd.weight").len(), 8);
}

#[test]
fn shards_and_files_saved_on_windows_give_the_same_model() {
    let model = llama(json!({}));
    fs::write(model.path("chat_template.jinja"), "a\nb").unwrap();
    let plain = model.convert().file;
    for name in ["config.json", "tokenizer.json", "chat_template.jinja"] {
        let text = fs::read_to_string(model.path(name)).unwrap();
        fs::write(model.path(name), format!("\u{FEFF}{}", text.replace('\n', "\r\n"))).unwrap();
    }
    fs::remove_file(model.path("model.safetensors")).unwrap();
    model.weights("1.safetensors", &dense()[..2]);
    model.weights("2.safetensors", &dense()[2..]);
    model.json("model.safetensors.index.json", json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}));
    assert!(model.convert().file == plain);
    model.json("model.safetensors.index.json", json!({"weight_map": {"a": "../1.safetensors"}}));
    model.assert_refused("which is outside it");
}

#[test]
fn faults_are_named() {
    let by_config = [
        (json!({"architectures": ["MambaForCausalLM"]}), "the architecture MambaForCausalLM cannot be converted"),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "quantized with gptq"),
        (json!({"rope_scaling": {"type": "longrope"}}), "rope scaling 'longrope' is not supported"),
        (json!({"hidden_size": "wide"}), "'hidden_size' must be a whole number above 0"),
        (json!({"num_attention_heads": null}), "config.json has no 'num_attention_heads'"),
        (json!({"num_hidden_layers": 2}), "gives 2 layers, but the weights have 1"),
        (json!({"tie_word_embeddings": false}), "the weights have no lm_head"),
    ];
    for (more, cause) in by_config {
        llama(more).assert_refused(cause);
    }

    let model = llama(json!({}));
    let mut tokenizer = bpe_tokenizer();
    tokenizer["pre_tokenizer"] = json!({"type": "Split", "pattern": {"Regex": "x+"}});
    model.json("tokenizer.json", tokenizer);
    model.assert_refused("name it with --pre-tokenizer. It splits by: x+");
    let earlier = model.try_convert(&["--pre-tokenizer", "qwen2"]).unwrap();
    assert_eq!(earlier.header.get("tokenizer.ggml.pre"), Some(&"qwen2".into()));

    model.json("tokenizer.json", bpe_tokenizer());
    model.weights("model.safetensors", &[dense(), tensors(&[("vision.weight", &[1])])].concat());
    model.assert_refused("the tensor 'vision.weight' has no place");
    model.weights("model.safetensors", &decoder(&[("mlp.down_proj", &[N_EMBD, 4096])]));
    model.assert_refused("its values are too large for f16");
    let whole = fs::read(model.path("model.safetensors")).unwrap();
    fs::write(model.path("model.safetensors"), &whole[..whole.len() / 2]).unwrap();
    model.assert_refused("model.safetensors is cut short or damaged");
    assert!(
        fs::read(model.path("out.gguf")).unwrap() == earlier.file && fs::read_dir(model.0.path()).unwrap().count() == 4
    );
}

#[test]
fn a_model_on_the_hub_is_fetched_whole_and_once() {
    static CUTS_WEIGHTS: AtomicBool = AtomicBool::new(true);
    let model = llama(json!({}));
    let folder = model.path("");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
            let name = lines[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            let (status, body) = fs::read(folder.join(name)).map_or((404, Vec::new()), |body| (200, body));
            let len =
                body.len() + usize::from(name == "model.safetensors" && CUTS_WEIGHTS.swap(false, Ordering::Relaxed));
            let head = format!(
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len}\r\nX-Repo-Commit: {:040}\r\n\r\n",
                7
            );
            _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    let convert = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_guanaco"));
        command
            .env_clear()
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HOME", model.path("home"))
            .current_dir(model.path(""));
        String::from_utf8(command.args(["convert", "owner/tiny"]).output().unwrap().stdout).unwrap()
    };
    assert_eq!([convert(), convert()], ["", "tiny-F16.gguf\n"]);
    fs::remove_file(model.path("model.safetensors")).unwrap();
    assert_eq!(convert(), "tiny-F16.gguf\n");
}
