use ggml_gguf::{Header, Strings, Value};
use llama_tokenizer::{Attributes, Error, Specials, Token, Vocab, VocabType, bytes_to_unicode};

const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

struct Builder {
    header: Header,
    tokens: Vec<(String, f32, i32)>,
}

impl Builder {
    fn new(model: &str) -> Self {
        Self { header: Header::default(), tokens: Vec::new() }.set("model", model)
    }

    fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.header.set(format!("tokenizer.ggml.{key}"), value).unwrap();
        self
    }

    fn typed(mut self, ty: i32, texts: &[&str]) -> Self {
        self.tokens.extend(texts.iter().map(|&text| (text.into(), 0.0, ty)));
        self
    }

    fn scored(mut self, tokens: &[(&str, f32)]) -> Self {
        self.tokens.extend(tokens.iter().map(|&(text, score)| (text.into(), score, 1)));
        self
    }

    fn with_bytes(mut self) -> Self {
        self.tokens.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), 0.0, BYTE)));
        self
    }

    fn try_load(self) -> Result<Vocab, Error> {
        let texts = Strings::from_iter(self.tokens.iter().map(|token| &token.0));
        let (scores, types): (Vec<f32>, Vec<i32>) = self.tokens.iter().map(|token| (token.1, token.2)).unzip();
        let header = self.set("tokens", texts).set("scores", scores).set("token_type", types).header;
        Vocab::load(&|key| header.get(key))
    }

    fn load(self) -> Vocab {
        self.try_load().unwrap()
    }
}

fn byte_pair(pre: &str, merges: &[&str]) -> Builder {
    let bytes = bytes_to_unicode(&Vec::from_iter(0..=255)).map(String::from).collect::<Vec<_>>();
    let texts: Vec<String> = bytes.into_iter().chain(merges.iter().map(|merge| merge.replace(' ', ""))).collect();
    let builder = Builder::new("gpt2").set("pre", pre).set("merges", Strings::from_iter(merges));
    builder.typed(1, &Vec::from_iter(texts.iter().map(String::as_str)))
}

fn sentence_piece(model: &str) -> Builder {
    Builder::new(model).typed(UNKNOWN, &["<unk>"]).typed(CONTROL, &["<s>", "</s>", "<pad>"])
}

/// The tokens as the file writes them, divided by `|`.
fn token_texts(vocab: &Vocab, text: impl AsRef<[u8]>, specials: Specials) -> String {
    let tokens = vocab.tokenize(text.as_ref(), specials).unwrap();
    Vec::from_iter(tokens.iter().map(|&token| vocab.text(token).unwrap().to_str().unwrap())).join("|")
}

fn plain(vocab: &Vocab, text: impl AsRef<[u8]>) -> String {
    token_texts(vocab, text, Specials::NONE)
}

#[test]
fn merges_go_by_rank_and_then_from_the_left() {
    let vocab = byte_pair("gpt-2", &["b c", "a b", "a a", "Ġ a"]).load();
    assert_eq!(plain(&vocab, "abc ab aaa"), "a|bc|Ġ|ab|Ġ|aa|a");
}

#[test]
fn some_pre_tokenizers_ignore_merges() {
    let [merging, whole] = ["dbrx", "llama-bpe"].map(|pre| byte_pair(pre, &["a b"]).typed(1, &["abc"]).load());
    assert_eq!([plain(&merging, "abc"), plain(&whole, "abc")], ["ab|c", "abc"]);
}

/// Merges the best pair, over and over, with no cleverness at all.
fn naive_merge(mut parts: Vec<String>, rank: impl Fn(&str, &str) -> Option<usize>) -> String {
    while let Some((_, at)) = (1..parts.len()).filter_map(|at| Some((rank(&parts[at - 1], &parts[at])?, at))).min() {
        let right = parts.remove(at);
        parts[at - 1] += &right;
    }
    parts.join("|")
}

#[test]
fn cutting_and_caching_words_changes_no_token() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20 {
        let mut texts = Vec::from(["a", "b", "é", "語", "▁"].map(String::from));
        let mut merges = Vec::new();
        while merges.len() < 12 {
            let [left, right] = [(); 2].map(|()| random.choice(&texts).unwrap().clone());
            if !texts.contains(&format!("{left}{right}")) {
                merges.push(format!("{left} {right}"));
                texts.push(left + &right);
            }
        }
        let scored: Vec<_> = texts.iter().zip(0..).map(|(text, rank)| (text.as_str(), -(rank as f32))).collect();
        let by_score = sentence_piece("llama").set("add_space_prefix", false).scored(&scored).load();
        let by_rank = Builder::new("gemma4").set("merges", Strings::from_iter(&merges)).scored(&scored).load();
        for _ in 0..50 {
            let parts: Vec<String> = (0..random.usize(1..40)).map(|_| texts[random.usize(..5)].clone()).collect();
            let text = parts.concat().replace('▁', " ");
            let token_rank = |a: &str, b: &str| texts.iter().position(|text| *text == format!("{a}{b}"));
            let merge_rank = |a: &str, b: &str| merges.iter().position(|merge| *merge == format!("{a} {b}"));
            assert_eq!(plain(&by_score, &text), naive_merge(parts.clone(), token_rank));
            assert_eq!(plain(&by_rank, &text), naive_merge(parts, merge_rank));
        }
    }
}

#[test]
fn spm_adds_a_space_and_falls_back_to_bytes() {
    let vocab = sentence_piece("llama").with_bytes().scored(&[("▁", -3.0), ("a", -4.0), ("▁a", -1.0)]).load();
    assert_eq!(token_texts(&vocab, "aé</s>a", Specials::ALL), "<s>|▁a|<0xC3>|<0xA9>|</s>|▁a");
    let broken = b"a a\xFF\xE6";
    assert_eq!(vocab.detokenize(&vocab.tokenize(broken, Specials::NONE).unwrap(), Specials::NONE).unwrap(), broken);
    assert_eq!(vocab.text(vocab.special.newline.unwrap()), Some(c"<0x0A>"));
}

#[test]
fn bpe_replaces_what_is_not_utf8_and_survives_long_words() {
    let vocab = byte_pair("qwen2", &["Z Z", "ZZ ZZ"]).load();
    let round_trip =
        |text: &[u8]| vocab.detokenize(&vocab.tokenize(text, Specials::NONE).unwrap(), Specials::NONE).unwrap();
    assert_eq!(round_trip(b"ok \xE6\xAD\0"), "ok \u{FFFD}\u{FFFD}\0".as_bytes());
    assert_eq!(vocab.tokenize(&[b'Z'; 200_001], Specials::NONE).unwrap().len(), 50_001);
}

#[test]
fn some_families_normalize_first() {
    let characters = |model, pre| byte_pair(pre, &[]).set("model", model).typed(1, &["▁", "\n", " "]).load();
    assert_eq!(plain(&characters("gpt2", "mmbert"), "a b\n\n c"), "▁|a|▁|b|\n|\n|▁|c");
    assert_eq!(plain(&characters("gpt2", "soprano"), "A \n b"), "a| |b");
    assert_eq!(plain(&characters("whitespace", "whitespace"), "A \n b"), "A|b");
}

#[test]
fn wpm_folds_case_and_gives_up_on_whole_words() {
    let builder = Builder::new("bert")
        .typed(CONTROL, &["[UNK]", "[CLS]", "[SEP]"])
        .typed(1, &["▁cafe", "▁caf", "s", "▁!", "▁語"]);
    let vocab = builder.set("unknown_token_id", 0u32).set("bos_token_id", 1u32).set("seperator_token_id", 2u32).load();
    assert_eq!(token_texts(&vocab, "CAFÉs!語 cafx", Specials::ALL), "[CLS]|▁cafe|s|▁!|▁語|[UNK]|[SEP]");
    assert_eq!(vocab.detokenize(&[3, 6], Specials::NONE).unwrap(), b" cafe!");
}

#[test]
fn ugm_finds_the_best_sum_and_joins_unknowns() {
    let pieces = [("▁", -1.0), ("▁a", -1.0), ("▁ab", -1.0), ("bc", -2.0), ("c", -9.0)];
    let builder = sentence_piece("t5").scored(&pieces).set("unknown_token_id", 0u32).set("eos_token_id", 2u32);
    let vocab = builder.set("add_space_prefix", true).set("remove_extra_whitespaces", true).load();
    assert_eq!(token_texts(&vocab, "  abc   xy ", Specials::ALL), "▁a|bc|▁|<unk>|</s>");
}

#[test]
fn ugm_has_byte_fallback() {
    let tokens = [("▁", -1.0), ("a", -1.0)];
    let vocab = sentence_piece("t5").set("unknown_token_id", 0u32).scored(&tokens).with_bytes().load();
    assert_eq!(plain(&vocab, "aéé a"), "a|<0xC3>|<0xA9>|<0xC3>|<0xA9>|▁|a");
    let text = "a 🦒b".as_bytes();
    assert_eq!(vocab.detokenize(&vocab.tokenize(text, Specials::NONE).unwrap(), Specials::NONE).unwrap(), text);

    let some = sentence_piece("t5").set("unknown_token_id", 0u32).scored(&tokens).typed(BYTE, &["<0x62>", "<0xC3>"]);
    assert_eq!(plain(&some.load(), "ééb"), "<unk>|<0x62>");
}

#[test]
fn long_words_merge_as_short_ones_do() {
    let merges = ["b a", "a a", "a b", "aa ba", "ab aa", "aa aa", "ba ba", "aaba aaaa", "b b"];
    let vocab = byte_pair("gpt-2", &merges).load();
    let mut random = fastrand::Rng::with_seed(1);
    for len in 1..150 {
        let word = String::from_iter((0..len).map(|_| random.choice(['a', 'a', 'b']).unwrap()));
        let rank = |left: &str, right: &str| merges.iter().position(|&merge| merge == format!("{left} {right}"));
        assert_eq!(plain(&vocab, &word), naive_merge(word.chars().map(String::from).collect(), rank));
    }
}

#[test]
fn overlapping_special_tokens_are_cut_out_longest_first() {
    let specials = ["xyxxy", "xxxx", "yxx", "xxx", "xyy", "yx", "xx"];
    let vocab = byte_pair("gpt-2", &[]).typed(USER_DEFINED, &specials).load();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let text = String::from_iter((0..30).map(|_| random.choice(['x', 'x', 'y']).unwrap()));
        let marked = (b'0'..)
            .zip(specials)
            .fold(text.clone(), |text, (digit, it)| text.replace(it, &char::from(digit).to_string()));
        let token = |byte: u8| if byte.is_ascii_digit() { 256 + Token::from(byte - b'0') } else { byte.into() };
        assert_eq!(
            vocab.tokenize(text.as_bytes(), Specials::NONE).unwrap(),
            Vec::from_iter(marked.bytes().map(token)),
            "{text}"
        );
    }
}

#[test]
fn ugm_applies_its_charsmap() {
    // A double array with the one rule "X" -> "a".
    let mut units = [0u32; 128];
    units[usize::from(b'X')] = 1 << 10 | 1 << 8 | u32::from(b'X');
    units[usize::from(b'X') ^ 1] = 1 << 31;
    let map = [&512u32.to_le_bytes()[..], units.map(u32::to_le_bytes).as_flattened(), b"a\0"].concat();
    let with_map = |map: &[u8]| sentence_piece("t5").scored(&[("aa", -1.0)]).set("precompiled_charsmap", map.to_vec());
    assert_eq!(plain(&with_map(&map).load(), "Xa"), "aa");
    assert!(matches!(with_map(&map[..100]).try_load(), Err(Error::BadKey { .. })));
}

#[test]
fn plamo_3_keeps_runs_apart() {
    let pieces = [("a", -3.0), ("b", -3.0), ("ab", -1.0)];
    let [second, third] = ["plamo2", "plamo3"].map(|model| sentence_piece(model).with_bytes().scored(&pieces).load());
    assert_eq!(plain(&second, "\u{FEFF}aaaabé"), "a|a|a|ab|<0xC3>|<0xA9>");
    assert_eq!(plain(&third, "aaaaba\u{EE00}b"), "a|a|a|a|b|a|b");
    assert!(matches!(sentence_piece("plamo2").try_load(), Err(Error::MissingByte(0))));
}

#[test]
fn rwkv_takes_the_longest_and_reads_escapes() {
    let vocab = Builder::new("rwkv").typed(1, &["a", r"a\n", r"a\n\nb", r"\xc3\xa9", r"\n"]).load();
    assert_eq!(vocab.tokenize("a\n\naé".as_bytes(), Specials::ALL).unwrap(), [1, 4, 0, 3]);
    assert_eq!(vocab.piece(3, false), Some("é".as_bytes()));
}

#[test]
fn the_test_tokenizer_hashes() {
    let vocab = sentence_piece("test").typed(1, &["a", "b", "c"]).load();
    assert_eq!(vocab.tokenize(b"\x01\x02\0\0\0\x09", Specials::ALL).unwrap(), [(31 + 2) * 31 * 31 * 31 % 7, 2]);
}

#[test]
fn dna_is_encoded_as_6_mers() {
    let texts = ["<dna>", "</dna>", "<oov>", "ACGTAC\u{E000}", "GTAAAA\u{E000}"];
    let vocab = byte_pair("qwen2", &[]).set("model", "hybriddna").set("dna_auto_tags", true).typed(1, &texts).load();
    assert_eq!(plain(&vocab, "x<dna>acgtacgt</dna>"), "x|<dna>|ACGTAC|GTAAAA|</dna>");
    assert_eq!(plain(&vocab, "AC GT AC TT TT TT."), "<dna>|ACGTAC|<oov>|</dna>|.");
}

#[test]
fn control_tokens_need_asking_for_and_the_longer_token_wins() {
    let vocab = byte_pair("gpt-2", &[]).typed(CONTROL, &["<c>"]).typed(USER_DEFINED, &["ab", "bcd"]).load();
    assert_eq!(plain(&vocab, "<c>abcd ab"), "<|c|>|a|bcd|Ġ|ab");
    assert_eq!(token_texts(&vocab, "<c>a", Specials::ALL), "<c>|a");
    assert_eq!([false, true].map(|show| vocab.piece(256, show).unwrap()), [&b""[..], b"<c>"]);
}

#[test]
fn phi_3_special_tokens_strip_the_space_after_them() {
    let mut builder = byte_pair("gpt-2", &[]).typed(CONTROL, &["<|user|>", "<s>"]);
    builder.header.set("general.name", "Phi-3 Mini").unwrap();
    assert_eq!(token_texts(&builder.load(), "<|user|> \na<s> b", Specials::ALL), "<|user|>|a|<s>|Ġ|b");
}

#[test]
fn keys_of_our_own_replace_guesses_and_are_checked() {
    let phi_3 = || {
        let mut builder = byte_pair("gpt-2", &[]).typed(CONTROL, &["<|user|>", "<s>"]);
        builder.header.set("general.name", "Phi-3 Mini").unwrap();
        builder
    };
    let vocab = phi_3().set("guanaco.lstrip_token_ids", vec![257]).load();
    assert_eq!(token_texts(&vocab, "<|user|> a <s> b", Specials::ALL), "<|user|>|Ġ|a|<s>|Ġ|b");
    let steps = Strings::from_iter(["NFKC", "Lowercase", "PrefixSpace"]);
    assert_eq!(plain(&phi_3().set("guanaco.normalizers", steps).load(), "\u{FF21}B"), "Ġ|a|b");

    let faults = [
        phi_3().set("guanaco.rstrip_token_ids", vec![258]),
        phi_3().set("guanaco.eog_token_ids", vec![-1]),
        phi_3().set("guanaco.normalizers", Strings::from_iter(["NFX"])),
        phi_3().set("guanaco.normalizers", Strings::from_iter(["NFC"; 9])),
    ];
    for builder in faults {
        assert!(matches!(builder.try_load(), Err(Error::BadKey { .. })));
    }
}

#[test]
fn special_tokens_come_from_keys_and_from_known_texts() {
    let markers = ["<|im_end|>", "<|fim_prefix|>", "<|end|>", "<|call|>", "<|return|>"];
    let vocab =
        byte_pair("gpt-2", &[]).typed(1, &markers).set("eos_token_id", 5u32).set("bos_token_id", 9999u32).load();
    assert_eq!((vocab.special.bos, vocab.special.eot, vocab.special.fim_pre), (Some(11), Some(256), Some(257)));
    assert_eq!(vocab.special.eog, [5, 256, 259, 260]);
    assert_eq!(
        (vocab.attributes(256), vocab.attributes(258)),
        (Attributes::NORMAL | Attributes::CONTROL, Attributes::USER_DEFINED)
    );
}

#[test]
fn clean_spaces_removes_spaces_before_punctuation() {
    let vocab = byte_pair("gpt-2", &[]).load();
    let tokens = Vec::from_iter(b"a , b ' c 's d 'll .".map(Token::from));
    assert_eq!(vocab.detokenize(&tokens, Specials::NONE).unwrap(), b"a, b'c's d 'll.");
}

#[test]
fn errors_are_named() {
    let message = |builder: Builder| builder.try_load().err().unwrap().to_string();
    assert_eq!(message(Builder::new("morse")), "unknown tokenizer 'morse'");
    assert_eq!(message(byte_pair("morse", &[])), "unknown pre-tokenizer 'morse'");
    assert_eq!(message(Builder::new("gpt2")), "the model has no key 'tokenizer.ggml.merges'");
    assert_eq!(
        message(Builder::new("llama").set("add_bos_token", "yes")),
        "key 'tokenizer.ggml.add_bos_token' must be true or false"
    );

    let vocab = sentence_piece("llama").typed(1, &["a", "a", ""]).load();
    assert_eq!((vocab.len(), vocab.find("a"), vocab.text(6)), (7, Some(5), Some(c"[EMPTY_6]")));
    assert!(vocab.piece(-1, true).is_none() && vocab.text(7).is_none());
    assert!(matches!(vocab.detokenize(&[7], Specials::NONE), Err(Error::NoSuchToken(7))));

    let none = Builder::new("none").load();
    assert!(
        none.vocab_type() == VocabType::None && matches!(none.tokenize(b"a", Specials::NONE), Err(Error::NoTokenizer))
    );
}
