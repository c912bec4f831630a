//! Holds a converted vocabulary against the model's own tokenizer.

use anyhow::{Result, bail};
use llama_tokenizer::{Attributes, Specials, Token, Vocab, VocabType, bytes_to_unicode};

use super::original::Original;
use crate::convert::Unsupported;

/// Texts that must get the same tokens.
const ORDINARY: &[&str] = &[
    "a",
    "Hello world",
    "The quick brown fox jumps over the lazy dog.",
    "MiXeD CASE, camelCase, HTTPServer and snake_case_name",
    "I'm sure they'll say it's Bob's; WE'VE heard, haven't YOU'D?",
    "In 1969, 3 of 12 paid $1,234.56 (7.89%) for No. 9876543210 at 08:45.",
    "one\ntwo\n\nthree\r\nfour\n\n\nfive",
    "two  spaces,   three,    four\tand\t\ttabs",
    "def main(argv):\n    if argv[0] != \"-v\":\n        return {'a': 1} # done\n}",
    "https://example.org/a/b?q=1&r=2#top, me@example.org, C:\\dir\\file.txt",
    "wait... what?! -- no; (really) [yes] {maybe} a+b=c ~ `code` x/y|z",
    "\u{201C}Quoted\u{201D} \u{2014} \u{AB}cited\u{BB} \u{20AC}5",
    "Caf\u{E9} na\u{EF}ve \u{DC}bergr\u{F6}\u{DF}e se\u{F1}or \u{C5}ngstr\u{F6}m",
    "Привет, мир! Это проверка.",
    "Γεια σου κόσμε",
    "你好，世界。今天是2024年5月1日",
    "こんにちは、カタカナと漢字",
    "مرحبا بالعالم שלום עולם",
    "a llama \u{1F999} smiles \u{1F600}",
];

/// Texts on which GGUF's tokenizers are known to differ from some of Hugging Face's, whoever converts them.
const UNUSUAL: &[(&str, &[&str])] = &[
    ("white space at either end", &[" a", "  Hello", "Hello ", "Hello  ", " ", "\nHello", "Hello\n", "\t"]),
    ("unusual white space", &["a\u{A0}b\u{3000}c\u{2003}d", "a                                        b"]),
    ("combining marks", &["Cafe\u{301} n\u{303}o", "Vi\u{1EC7}t Vie\u{323}\u{302}t"]),
    ("compatibility characters", &["\u{FB01}n \u{FF21}\u{FF22}\u{FF11} x\u{B2} \u{BD} \u{2026}"]),
    ("Hangul", &["안녕하세요 세계"]),
    ("Indic or Thai letters", &["नमस्ते दुनिया", "வணக்கம்", "สวัสดีชาวโลก"]),
    ("control or format characters", &["a\u{1}b\u{7F}c", "a\u{200B}b\u{FEFF}c \u{1F469}\u{200D}\u{1F4BB}"]),
    ("long repetitions", &["1000000 aaaaaaaaaaaaaaa ============= ......."]),
];

/// SentencePiece and Tokenizers break ties differently, so one of this many words may get other tokens.
const WORDS_PER_DIFFERENCE: usize = 1000;
/// The most tokens of a vocabulary that are tried as words, and the most added tokens that are tried within a text.
const MAX_WORDS: usize = 50_000;
const MAX_ADDED_TOKENS: usize = 500;

struct Difference {
    /// Whether the vocabulary lacks a character of the text, so that neither tokenizer can keep it.
    is_lossy: bool,
    description: String,
}

struct Comparison<'a> {
    vocab: &'a Vocab,
    original: &'a Original,
}

impl Comparison<'_> {
    fn difference(&self, text: &str) -> Result<Option<Difference>> {
        let Ok(expected) = self.original.encode(text) else { return Ok(None) };
        let expected = Vec::from_iter(expected.into_iter().map(u32::cast_signed));
        let found = self.vocab.tokenize(text.as_bytes(), Specials { add_special: false, parse_special: true })?;
        // The weights have no row for some added tokens.
        if found == expected || !expected.iter().all(|&id| self.vocab.contains(id)) {
            return Ok(None);
        }
        let lacks = |symbol: char| self.vocab.find(symbol.to_string()).is_none();
        let is_lossy = match self.vocab.vocab_type() {
            VocabType::Bpe => bytes_to_unicode(text.as_bytes()).any(lacks),
            VocabType::Spm if self.vocab.find("<0x0A>").is_none() => text.replace(' ', "\u{2581}").chars().any(lacks),
            _ => self.vocab.special.unk.is_some_and(|unknown| expected.contains(&unknown)),
        };
        Ok(Some(Difference { is_lossy, description: format!("{text:?} gets the tokens {found:?}, not {expected:?}") }))
    }

    /// The vocabulary's tokens that are words. Tokenizing them tries its merges and scores.
    fn words(&self) -> Vec<&str> {
        let is_bpe = self.vocab.vocab_type() == VocabType::Bpe;
        let word = |token: Token| {
            let piece =
                self.vocab.piece(token, false).filter(|_| self.vocab.attributes(token) == Attributes::NORMAL)?;
            let piece = str::from_utf8(piece).ok()?;
            let letters = piece.strip_prefix(' ').unwrap_or(piece);
            // The other types normalize letters beyond ASCII, and put a space before the text themselves.
            let is_word = !letters.is_empty() && letters.chars().all(|c| c.is_alphabetic() && (is_bpe || c.is_ascii()));
            is_word.then_some(if is_bpe { piece } else { letters })
        };
        let words = Vec::from_iter((0..self.vocab.len() as Token).filter_map(word));
        let stride = words.len().div_ceil(MAX_WORDS).max(1);
        words.into_iter().step_by(stride).collect()
    }
}

fn refusal(difference: &Difference) -> Unsupported {
    Unsupported(format!("the converted tokenizer differs from tokenizer.json: {}", difference.description))
}

/// Fails if ordinary text gets other tokens. Returns a description of each unusual kind of text that does.
pub fn compare(vocab: &Vocab, original: &Original) -> Result<Vec<String>> {
    let comparison = Comparison { vocab, original };
    let mut added_tokens = original.added_tokens();
    // In a SentencePiece vocabulary these stand for spaces.
    added_tokens.retain(|(_, text)| !text.contains('\u{2581}'));

    let mut lossy = None;
    for text in ORDINARY.iter().copied().chain(added_tokens.iter().map(|(_, text)| text.as_str())) {
        match comparison.difference(text)? {
            Some(difference) if !difference.is_lossy => bail!(refusal(&difference)),
            difference => lossy = lossy.or(difference),
        }
    }
    let mut kinds = Vec::from_iter(lossy.map(|_| "characters that the vocabulary lacks".to_owned()));

    let words = comparison.words();
    let mut differences = Vec::new();
    for word in &words {
        differences.extend(comparison.difference(word)?.filter(|it| !it.is_lossy).map(|it| (word, it)));
    }
    match differences.first() {
        Some((_, first)) if differences.len() > words.len() / WORDS_PER_DIFFERENCE => bail!(refusal(first)),
        Some((word, _)) => kinds.push(format!("a few rare words, such as {word:?}")),
        None => {}
    }

    let within_text = added_tokens.iter().take(MAX_ADDED_TOKENS).map(|(_, token)| format!("a {token} b{token}c"));
    let within_text = Vec::from_iter(within_text);
    let within_text = Vec::from_iter(within_text.iter().map(String::as_str));
    for (kind, texts) in UNUSUAL.iter().copied().chain([("a special token between words", within_text.as_slice())]) {
        for text in texts {
            if comparison.difference(text)?.is_some() {
                kinds.push(kind.into());
                break;
            }
        }
    }
    Ok(kinds)
}
