use regress::Regex;

use super::*;

fn words(name: &str, text: &str) -> Vec<String> {
    let mut words = Vec::new();
    PreTokenizer::named(name).unwrap().split(text, &mut |word| words.push(word.to_owned()));
    words
}

fn random_texts() -> impl Iterator<Item = String> {
    let singles = " \n\t\r'.,!/`$_0189aAsZéÉ\u{301}\u{200D}\u{A0}\u{3000}語かन\u{93F}๑½。🦙".split_inclusive(|_| true);
    let parts: Vec<&str> = singles.chain(["   ", "\r\n", "'s", "'LL", "Hello", " world", "HTTP", "1234567"]).collect();
    let mut random = fastrand::Rng::with_seed(1);
    (0..400).map(move |_| (0..random.usize(1..20)).map(|_| parts[random.usize(..parts.len())]).collect())
}

/// What a backtracking engine makes of a text: the matches of each expression in turn, and the gaps between them.
fn by_regexes(regexes: &[Regex], text: &str) -> Vec<String> {
    let Some((first, later)) = regexes.split_first() else { return vec![text.to_owned()] };
    let mut cuts: Vec<usize> = first.find_iter(text).flat_map(|found| [found.start(), found.end()]).collect();
    cuts.extend([0, text.len()]);
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).flat_map(|pair| by_regexes(later, &text[pair[0]..pair[1]])).collect()
}

#[test]
fn splits_as_the_regular_expressions_do() {
    let parts = [
        ("GPT2", r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+|SIGNS|\s+(?!\S)|\s+"),
        ("CASED", r"LEADUP*LOW+END|LEADUP+LOW*END"),
        ("END", "(?:SHORT)?"),
        ("SHORT", "'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]"),
        ("LEAD", r"[^\r\n\p{L}\p{N}]?"),
        ("UP", r"(?:(?![a-z])[\p{L}\p{M}])"),
        ("LOW", r"(?:(?![A-Z])[\p{L}\p{M}])"),
        ("SIGNS", r" ?[^\s\p{L}\p{N}]+"),
        ("SPACES", r"\s*[\r\n]+|\s+(?!\S)|\s+"),
    ];
    let cases: &[(&str, &[&str])] = &[
        ("gpt-2", &["GPT2"]),
        ("smollm", &[r"\p{N}", "GPT2"]),
        ("falcon", &[r"[\p{P}$+<=>^~|`]+", "GPT2", "[0-9]{3}"]),
        ("llama-bpe", &[r"SHORT|LEAD\p{L}+|\p{N}{1,3}|SIGNS[\r\n]*|SPACES"]),
        ("qwen2", &[r"SHORT|LEAD\p{L}+|\p{N}|SIGNS[\r\n]*|SPACES"]),
        ("qwen35", &[r"SHORT|LEAD[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|SPACES"]),
        ("gpt-4o", &[r"CASED|\p{N}{1,3}|SIGNS[\r\n/]*|SPACES"]),
        ("tekken-num3", &[r"LEADUP*LOW+|LEADUP+LOW*|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|SIGNS[\r\n/]*|SPACES"]),
        ("exaone-moe", &[r"SHORT|LEAD(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}|SIGNS[\r\n/]?|SPACES"]),
        ("superbpe", &[r"\p{N}+", r"(?=(\d{3})+(?!\d))"]),
        ("zonos3", &[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),
        (
            "deepseek-v3",
            &[
                r"\p{N}{1,3}",
                r"[\u3040-\u30FF\u4E00-\u9FA5]+",
                r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|SPACES",
            ],
        ),
    ];
    for (name, expressions) in cases {
        let in_full =
            |short: &&str| parts.iter().fold(short.to_string(), |text, (name, part)| text.replace(name, part));
        let regexes: Vec<_> =
            expressions.iter().map(|short| Regex::with_flags(&in_full(short), "u").unwrap()).collect();
        for text in random_texts() {
            assert_eq!(words(name, &text), by_regexes(&regexes, &text), "{name}");
        }
    }
}

#[test]
fn every_name_is_listed_once_and_loses_no_text() {
    let names: std::collections::HashSet<_> = pre_tokenizer_names().collect();
    assert_eq!((names.len(), pre_tokenizer_names().count()), (101, 101));
    for name in names {
        for text in random_texts().take(40) {
            let words = words(name, &text);
            assert!(words.concat() == text && !words.contains(&String::new()), "{name}: {words:?}");
        }
    }
}

#[test]
fn groups_numbers_and_spaces() {
    assert_eq!(words("tiny_aya", "1234567"), ["1", "234", "567"]);
    assert_eq!(words("jais-2", "        x"), ["    ", "  ", " ", " x"]);
}

#[test]
fn long_runs_need_no_stack() {
    for pre in table::ALL {
        for unit in [" ", "7", "A", "\u{301}"] {
            let text = unit.repeat(20_000) + "x";
            let mut len = 0;
            pre.split(&text, &mut |word| len += word.len());
            assert_eq!(len, text.len(), "{}", pre.names);
        }
    }
}
