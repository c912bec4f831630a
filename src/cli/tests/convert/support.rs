//! Model folders with seeded weights, and the command that converts them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use ggml_gguf::{Header, Value};
use llama_tokenizer::{Specials, Token, Vocab, bytes_to_unicode};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value as Json, json};

pub const N_VOCAB: usize = 272;
pub const N_EMBD: usize = 32;

/// What record.py wrote.
pub static RECORDED: LazyLock<Json> = LazyLock::new(|| serde_json::from_str(include_str!("recorded.json")).unwrap());

/// An installation with the command that is being tested, and the libraries in `target/dist`.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let libraries = scratch.with_file_name("dist").join("lib");
    assert!(libraries.is_dir(), "run `cargo xtask dist` first");
    let prefix = scratch.join("convert");
    _ = fs::remove_dir_all(&prefix);
    fs::create_dir_all(prefix.join("bin")).unwrap();
    fs::hard_link(env!("CARGO_BIN_EXE_guanaco"), prefix.join("bin/guanaco")).unwrap();
    std::os::unix::fs::symlink(libraries, prefix.join("lib")).unwrap();
    prefix
});

/// The shape of each tensor.
pub type Shapes = BTreeMap<String, Vec<usize>>;

/// The same as `seeded` in record.py.
fn seeded(name: &str, shape: &[usize]) -> Vec<f32> {
    let (low, high) = name.bytes().fold((1, 0), |(low, high), byte| {
        let low = (low + u32::from(byte)) % 65521;
        (low, (high + low) % 65521)
    });
    let adler32 = high << 16 | low;
    let is_norm = shape.len() == 1 && name.ends_with("weight");
    let mix = |x: u32| (x ^ (x >> 16)).wrapping_mul(0x45D9F3B);
    let value = |index: usize| {
        let x = mix(mix(adler32.wrapping_mul(7919).wrapping_add(index as u32)));
        (x >> 16) as f32 / 65536.0 * 0.6 - 0.3 + f32::from(is_norm)
    };
    (0..shape.iter().product()).map(value).collect()
}

/// `base` with the entries of `changes` in place of its own.
pub fn with(mut base: Json, changes: Json) -> Json {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

pub fn special_token(id: usize, content: &str) -> Json {
    json!({
        "id": id, "content": content, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// A post-processor. The templates are words, of which `A` and `B` are the texts, and the others are in `tokens`.
pub fn template(single: &str, pair: &str, tokens: &[(&str, u32)]) -> Json {
    let pieces = |template: &str| {
        let piece = |word: &str, type_id: u32| match word {
            "A" | "B" => json!({"Sequence": {"id": word, "type_id": type_id}}),
            _ => json!({"SpecialToken": {"id": word, "type_id": type_id}}),
        };
        let words = Vec::from_iter(template.split(' '));
        Json::from_iter((0..words.len()).map(|at| piece(words[at], words[..=at].contains(&"B").into())))
    };
    let tokens = tokens.iter().map(|&(text, id)| (text, json!({"id": text, "ids": [id], "tokens": [text]})));
    json!({
        "type": "TemplateProcessing", "single": pieces(single), "pair": pieces(pair),
        "special_tokens": Json::from_iter(tokens),
    })
}

pub fn byte_level(add_prefix_space: bool) -> Json {
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true})
}

/// A byte's id is its value. The merges follow from 256, and then `<s>` is 263 and `</s>` 264.
pub fn bpe_tokenizer() -> Json {
    let merges = ["Ġ a", "a b", "H e", "h e", "n o", "y e", "ye s"];
    let bytes = Vec::from_iter(0..=255);
    let texts = bytes_to_unicode(&bytes).map(String::from).chain(merges.map(|merge| merge.replace(' ', "")));
    json!({
        "added_tokens": [special_token(263, "<s>"), special_token(264, "</s>")],
        "pre_tokenizer": byte_level(false),
        "model": {"type": "BPE", "vocab": Json::from_iter(texts.zip(0..)), "merges": merges},
    })
}

pub fn word_piece_tokenizer() -> Json {
    json!({
        "added_tokens": [special_token(0, "[UNK]"), special_token(1, "[CLS]"), special_token(2, "[SEP]")],
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": template("[CLS] A [SEP]", "[CLS] A [SEP] B [SEP]", &[("[CLS]", 1), ("[SEP]", 2)]),
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "##a": 4},
        },
    })
}

/// `guanaco convert`, with no variables.
pub fn convert_command() -> Command {
    let mut command = Command::new(PREFIX.join("bin/guanaco"));
    command.env_clear().arg("convert");
    command
}

pub struct Model {
    folder: tempfile::TempDir,
    pub shapes: Shapes,
}

impl Model {
    /// One of record.py's cases, with changes to its config.json.
    pub fn recorded(name: &str, changes: Json) -> Self {
        let case = RECORDED["cases"].as_array().unwrap().iter().find(|case| case["name"] == name).expect(name);
        let shapes = RECORDED["checkpoints"][case["checkpoint"].as_u64().unwrap() as usize].clone();
        let model = Self { folder: tempfile::tempdir().unwrap(), shapes: serde_json::from_value(shapes).unwrap() };
        model.json("config.json", with(case["config"].clone(), changes));
        model.save_weights("model.safetensors", &model.shapes);
        model.json("tokenizer.json", if name.starts_with("bert") { word_piece_tokenizer() } else { bpe_tokenizer() });
        model
    }

    pub fn llama() -> Self {
        Self::recorded("llama", json!({}))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn json(&self, name: &str, json: Json) {
        self.write(name, format!("{json:#}"));
    }

    pub fn set_pooling(&self, config: Json) {
        let modules = ["Transformer", "Pooling", "Normalize"]
            .map(|class| json!({"type": format!("sentence_transformers.models.{class}"), "path": class}));
        self.json("modules.json", json!(modules));
        self.json("Pooling/config.json", config);
    }

    pub fn save_weights(&self, name: &str, shapes: &Shapes) {
        let bytes = |(name, shape): (&String, &Vec<usize>)| {
            Vec::from_iter(seeded(name, shape).into_iter().flat_map(f32::to_le_bytes))
        };
        let data = Vec::from_iter(shapes.iter().map(bytes));
        let views = shapes.iter().zip(&data);
        let views =
            views.map(|((name, shape), data)| (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap()));
        self.write(name, safetensors::serialize(views, None).unwrap());
    }

    /// Gives these tensors other shapes. An empty shape removes one.
    pub fn reshape(&self, changes: &[(&str, &[usize])]) {
        let mut shapes = self.shapes.clone();
        shapes.extend(changes.iter().map(|&(name, shape)| (name.into(), shape.into())));
        shapes.retain(|_, shape| !shape.is_empty());
        self.save_weights("model.safetensors", &shapes);
    }

    pub fn try_convert(&self, arguments: &[&str]) -> Result<Converted, String> {
        Converted::by(convert_command().arg(self.path("")).arg("-o").arg(self.path("out.gguf")).args(arguments))
    }

    #[track_caller]
    pub fn convert(&self) -> Converted {
        self.try_convert(&["--type", "f32"]).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, cause: &str) {
        assert_fails(self.try_convert(&[]), cause);
    }
}

#[track_caller]
pub fn assert_fails(outcome: Result<Converted, String>, cause: &str) {
    let message = outcome.err().expect(cause);
    assert!(message.starts_with("error: ") || message.contains("\nerror: "), "{message}");
    assert!(message.contains(cause) && !message.contains("panicked"), "{message}");
}

pub struct Converted {
    pub path: PathBuf,
    pub header: Header,
    pub file: Vec<u8>,
    pub stderr: String,
}

impl Converted {
    /// The file whose path the command prints, or else its messages.
    pub fn by(command: &mut Command) -> Result<Self, String> {
        let output = command.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        if !output.status.success() {
            return Err(stderr);
        }
        let folder = command.get_current_dir().unwrap_or("".as_ref());
        let path = folder.join(String::from_utf8(output.stdout).unwrap().trim_end());
        let file = fs::read(&path).unwrap();
        Ok(Self { path, header: Header::parse(&file).unwrap(), file, stderr })
    }

    #[track_caller]
    pub fn assert_has(&self, key: &str, value: impl Into<Value>) {
        assert_eq!(self.header.get(key), Some(&value.into()), "{key}");
    }

    pub fn vocab(&self) -> Vocab {
        Vocab::load(&|key| self.header.get(key)).unwrap()
    }

    pub fn tokens(&self, text: &str) -> Vec<Token> {
        self.vocab().tokenize(text.as_bytes(), Specials::ALL).unwrap()
    }
}
