//! A converted tokenizer gives the tokens of tokenizer.json, or is refused.

use serde_json::{Value as Json, json};

use crate::support::*;

fn llama_with(tokenizer: Json) -> Model {
    let model = Model::llama();
    model.json("tokenizer.json", tokenizer);
    model
}

fn bpe_with(changes: Json) -> Model {
    llama_with(with(bpe_tokenizer(), changes))
}

/// `<unk>`, `<s>` and `</s>`, the bytes from 3, and these pieces from 259.
fn sentence_pieces(pieces: &[&str]) -> Vec<String> {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    ["<unk>", "<s>", "</s>"]
        .map(String::from)
        .into_iter()
        .chain(bytes)
        .chain(pieces.iter().map(|&it| it.into()))
        .collect()
}

fn sentence_piece_tokenizer(model: Json) -> Json {
    json!({
        "added_tokens": [special_token(0, "<unk>"), special_token(1, "<s>"), special_token(2, "</s>")],
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "post_processor": template("<s> A", "<s> A <s> B", &[("<s>", 1)]),
        "model": model,
    })
}

fn sentence_piece_bpe() -> Json {
    let vocab = Json::from_iter(sentence_pieces(&["▁", "a", "▁a", "aa"]).into_iter().zip(0..));
    let model =
        json!({"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": vocab, "merges": ["a a", "▁ a"]});
    sentence_piece_tokenizer(model)
}

#[test]
fn the_post_processor_decides_on_bos_and_eos() {
    assert_eq!(Model::llama().convert().tokens("ab a"), [257, 256]);
    let both = template("<s> A </s>", "A B", &[("<s>", 263), ("</s>", 264)]);
    assert_eq!(bpe_with(json!({"post_processor": both})).convert().tokens("ab"), [263, 257, 264]);
    let twice = template("<s> <s> A", "A B", &[("<s>", 263)]);
    bpe_with(json!({"post_processor": twice})).assert_refused("adds 2 tokens before every text");
}

#[test]
fn byte_level_may_add_a_prefix_space() {
    let by_settings = Model::llama();
    by_settings.json("tokenizer_config.json", json!({"add_prefix_space": true}));
    for model in [bpe_with(json!({"pre_tokenizer": byte_level(true)})), by_settings] {
        let converted = model.convert();
        assert_eq!(["a", " a", "a<s>a"].map(|text| converted.tokens(text)), [&[256][..], &[256], &[256, 263, 256]]);
        assert!(converted.stderr.contains("llama.cpp's own libllama ignores add_prefix_space"));
    }
}

#[test]
fn sentence_piece_may_add_no_prefix_space() {
    let model = llama_with(sentence_piece_bpe());
    assert_eq!(model.convert().tokens("a"), [1, 261]);
    model.json("tokenizer_config.json", json!({"add_prefix_space": false}));
    assert_eq!(model.convert().tokens("a"), [1, 260]);
}

#[test]
fn metaspace_adds_its_prefix_where_it_says() {
    for (scheme, after_special_token) in [("always", 261), ("first", 260)] {
        let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        let tokenizer = with(sentence_piece_bpe(), json!({"normalizer": null, "pre_tokenizer": metaspace}));
        let converted = llama_with(tokenizer).convert();
        assert_eq!(converted.tokens("a</s>a"), [1, 261, 2, after_special_token]);
        assert_eq!(converted.tokens(" a"), [1, 261]);
        assert!(!converted.stderr.contains("other tokens than in transformers"), "{}", converted.stderr);
    }
}

#[test]
fn normalizers_apply_between_special_tokens() {
    let normalized_by = |class: &str| bpe_with(json!({"normalizer": {"type": class}})).convert();
    assert_eq!(normalized_by("Lowercase").tokens("He<s>É"), [259, 263, 0xC3, 0xA9]);
    assert_eq!(normalized_by("NFC").tokens("e\u{301}"), [0xC3, 0xA9]);
    assert_eq!(normalized_by("NFKC").tokens("ａｂ"), [257]);
}

#[test]
fn byte_level_with_byte_fallback_is_still_byte_level() {
    let mut tokenizer = bpe_tokenizer();
    tokenizer["model"]["byte_fallback"] = true.into();
    assert_eq!(llama_with(tokenizer).convert().tokens("ab a\né"), [257, 256, 10, 0xC3, 0xA9]);
}

#[test]
fn a_unigram_model_keeps_its_byte_fallback() {
    // Merging the best pair first would give "ab" and "c".
    let scores = [0.0; 259].into_iter().chain([-2.0, -3.0, -3.0, -9.0, -1.0, -2.0]);
    let vocab = Vec::from_iter(sentence_pieces(&["▁", "a", "b", "c", "ab", "bc"]).into_iter().zip(scores));
    let model = json!({"type": "Unigram", "unk_id": 0, "byte_fallback": true, "vocab": vocab});
    let converted = llama_with(sentence_piece_tokenizer(model)).convert();
    assert_eq!(converted.tokens("abc\né"), [1, 259, 260, 264, 3 + 0x0A, 3 + 0xC3, 3 + 0xA9]);
    // The only type for which llama.cpp has byte fallback.
    converted.assert_has("tokenizer.ggml.model", "llama");
}

#[test]
fn sentence_piece_comes_from_either_file() {
    let model = llama_with(sentence_piece_bpe());
    assert_eq!(model.convert().tokens("aa"), [1, 259, 262]);

    // Its scores prefer "▁a" to "aa", unlike the merges.
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let piece = |(text, id): (String, i16)| {
        let kind = match id {
            0 => 2,
            1..3 => 3,
            3..259 => 6,
            _ => 1,
        };
        field(
            1,
            &[&field(1, text.as_bytes())[..], &[2 << 3 | 5], &f32::from(-id).to_le_bytes(), &[3 << 3, kind]].concat(),
        )
    };
    let pieces = sentence_pieces(&["▁", "a", "▁a", "aa"]).into_iter().zip(0..).flat_map(piece);
    model.write("tokenizer.model", Vec::from_iter(pieces.chain(field(2, &[3 << 3, 2]))));
    assert_eq!(model.convert().tokens("aa"), [1, 259, 262]);
    std::fs::remove_file(model.path("tokenizer.json")).unwrap();
    assert_eq!(model.convert().tokens("aa"), [1, 261, 260]);
}

#[test]
fn word_piece_follows_its_settings() {
    let model = Model::recorded("bert", json!({}));
    assert_eq!(model.convert().tokens("Aa a"), [1, 3, 4, 3, 2]);
    model.json("tokenizer_config.json", json!({"do_lower_case": false}));
    assert_eq!(model.convert().tokens("Aa a"), [1, 0, 3, 2]);
}

#[test]
fn stripping_accents_keeps_hangul_and_vowel_signs() {
    let mut tokenizer = word_piece_tokenizer();
    let pieces = json!({"\u{1100}": 5, "##\u{1161}": 6, "\u{915}": 7, "##\u{93E}": 8});
    tokenizer["model"]["vocab"] = with(tokenizer["model"]["vocab"].take(), pieces);
    let model = Model::recorded("bert", json!({}));
    model.json("tokenizer.json", tokenizer);
    assert_eq!(model.convert().tokens("\u{C1} \u{AC00} \u{915}\u{93E}"), [1, 3, 5, 6, 7, 8, 2]);
}

#[test]
fn a_reranker_tells_programs_how_to_join_a_pair() {
    let flags = |model: Model| {
        let converted = model.convert();
        ["bos", "eos", "sep"]
            .map(|token| converted.header.get(format!("tokenizer.ggml.add_{token}_token")) == Some(&true.into()))
    };
    assert_eq!(flags(Model::recorded("bert_reranker", json!({}))), [true, true, false]);
    let roberta = Model::recorded("xlm_roberta_classifier", json!({}));
    let pair = template("<s> A </s>", "<s> A </s> </s> B </s>", &[("<s>", 263), ("</s>", 264)]);
    roberta.json("tokenizer.json", with(bpe_tokenizer(), json!({"post_processor": pair})));
    assert_eq!(flags(roberta), [true, true, true]);
}

#[test]
fn an_added_token_strips_the_spaces_that_it_says() {
    let added = [
        with(special_token(263, "<s>"), json!({"lstrip": true})),
        with(special_token(264, "</s>"), json!({"rstrip": true})),
    ];
    let converted = bpe_with(json!({"added_tokens": added})).convert();
    assert_eq!(converted.tokens("b <s> b </s> b"), [98, 263, 32, 98, 32, 264, 98]);
}

#[test]
fn an_unknown_pre_tokenizer_may_be_named_but_must_split_alike() {
    let splitting_by = |regex: &str| {
        let split = json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
        let bytes = with(byte_level(false), json!({"use_regex": false}));
        bpe_with(json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]}}))
    };
    let by_words = splitting_by(r" ?\p{L}+");
    by_words.assert_refused(r"name it with --pre-tokenizer. It splits by:  ?\p{L}+");
    by_words.try_convert(&["--pre-tokenizer", "gpt-2"]).unwrap().assert_has("tokenizer.ggml.pre", "gpt-2");
    assert_fails(splitting_by(".").try_convert(&["--pre-tokenizer", "gpt-2"]), "differs from tokenizer.json");
}

#[test]
fn what_cannot_be_converted_is_named() {
    let replace = json!({"type": "Replace", "pattern": {"String": "q"}, "content": "k"});
    bpe_with(json!({"normalizer": replace})).assert_refused("the normalizer {\"content\":\"k\"");
    bpe_with(json!({"pre_tokenizer": {"type": "Whitespace"}})).assert_refused("neither a ByteLevel pre-tokenizer");
    let mut suffixed = bpe_tokenizer();
    suffixed["model"]["end_of_word_suffix"] = "</w>".into();
    llama_with(suffixed).assert_refused("end_of_word_suffix");
    let damaged = json!({"type": "Precompiled", "precompiled_charsmap": "AA=="});
    let unigram = json!({"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0]]});
    llama_with(json!({"normalizer": damaged, "model": unigram})).assert_refused("Tokenizers cannot read it");
}
