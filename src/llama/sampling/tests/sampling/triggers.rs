use std::sync::{Arc, LazyLock};

use llama_sampling::*;
use llama_tokenizer::Vocab;

use crate::{END, vocab};

/// Its tokens past the bytes, which let several bytes arrive at once.
const WORDS: [&str; 5] = ["ab", "ba ", ">>>all", " to=user<|message|>", "aaaaaaaaaaaaaaaa"];

static VOCAB: LazyLock<Arc<Vocab>> = LazyLock::new(|| vocab(&WORDS.map(str::as_bytes)));

/// The longest tokens that spell a text.
fn tokens(mut text: &str) -> Vec<Token> {
    let mut all = Vec::new();
    while !text.is_empty() {
        let word = WORDS.iter().position(|word| text.starts_with(word));
        all.push(word.map_or(text.as_bytes()[0].into(), |word| END + 1 + word as Token));
        text = &text[word.map_or(1, |word| WORDS[word].len())..];
    }
    all
}

/// How many bytes had come when the grammar woke, and from where it applied. The grammar counts what it is given.
fn wake(patterns: &[&str], text: &str) -> Option<(usize, usize)> {
    let triggers = Triggers::new(&Vec::from_iter(patterns.iter().map(|it| it.as_bytes())), &[]).unwrap();
    let source = format!("root ::= .{{{}}}", text.len() + 1);
    let mut grammar = Grammar::new(VOCAB.clone(), &source, "root", Some(triggers)).unwrap();
    let may_end = |grammar: &mut Grammar| {
        let mut end = [Candidate { id: END, logit: 0.0, p: 0.0 }];
        grammar.apply(&mut Candidates::new(&mut end));
        end[0].logit == 0.0
    };
    let mut len = 0;
    for token in tokens(text) {
        grammar.accept(token);
        len += VOCAB.piece(token, true).unwrap().len();
        if !may_end(&mut grammar) {
            let mut n_covered = text.len() + 1;
            while !may_end(&mut grammar) {
                grammar.accept(b'x'.into());
                n_covered -= 1;
            }
            return Some((len, len - n_covered));
        }
    }
    None
}

#[test]
fn the_patterns_of_chat_templates_work() {
    assert_eq!(wake(&[">>>(?!all)"], ">>>all ok >>>f"), Some((13, 10)));
    assert_eq!(wake(&[r"^\s+to$"], " \nto x"), Some((4, 0)));
    assert_eq!(wake(&[r"^\s+to$"], "x to"), None);
    assert_eq!(wake(&[r"<\|start\|>\s*assistant(\s+to)"], "<|start|>assistant to"), Some((21, 18)));
    let call = r"assistant( to=(?!self<\|message\|>)(?!user<\|message\|>)[^<]*?<\|message\|>)";
    assert_eq!(wake(&[call], "assistant to=user<|message|>assistant to=f<|message|>"), Some((53, 37)));
    assert_eq!(wake(&[r"^(?:<think>[\s\S]*?</think>\s*)?(\{)[\s\S]*$"], "<think>{</think> {"), Some((18, 17)));
}

#[test]
fn the_dialect_is_that_of_std_regex() {
    assert_eq!(wake(&[r"[[:digit:]_]\x41\u0042\cJ[\b][^]"], "x_AB\n\x08\n"), Some((7, 1)));
    assert_eq!(wake(&[r"^x|y$"], "xy"), Some((1, 0)));
    assert_eq!(wake(&[r"^x|y$"], "zy"), None);
    assert_eq!(wake(&[r"x(?:(y)|z)+!"], "xyz!"), Some((4, 1)));
    assert_eq!(wake(&[r"(x)?y\1|\{[]]|z{"], "y{]z{"), Some((5, 3)));
    assert_eq!(wake(&[r"<(?<tag>\w+)>.*</\1>"], "<i></u> <u></u>"), Some((15, 9)));
    for faulty in ["(", ")", "*", "a|+", "[a", "[b-a]", "a{2,1}", r"\1", "\\", r"\xg0", "(?i:a)", "[[:x:]]"] {
        assert!(matches!(Triggers::new(&[faulty.as_bytes()], &[]), Err(GrammarError::Trigger { .. })), "{faulty}");
    }
}

/// Nothing that captures is repeated, since `std::regex` keeps captures that ECMAScript resets.
fn random_pattern(random: &mut fastrand::Rng, depth: usize, may_capture: bool) -> String {
    let mut pattern = String::new();
    for _ in 0..random.usize(1..4) {
        let quantifier = random.choice(["", "", "", "", "", "*", "+", "?", "*?", "+?", "{2}", "{1,3}"]).unwrap();
        let atom = random.choice(["a", "b", " ", ".", "[ab]", r"\W"]).unwrap();
        pattern += &match random.usize(..if depth == 0 { 5 } else { 11 }) {
            0..4 => format!("{atom}{quantifier}"),
            4 => random.choice(["(?:^)", "(?:$)", r"\b", r"\B", "|b", "(?<=a)", "(?<!b+ )"]).unwrap().into(),
            5 | 6 => format!("(?:{atom}(?:{})){quantifier}", random_pattern(random, depth - 1, false)),
            kind => {
                let opening = ["(?=", "(?!", if may_capture { "(" } else { "(?:" }][(kind - 7).min(2)];
                format!("{opening}{})", random_pattern(random, depth - 1, may_capture))
            }
        };
    }
    pattern
}

#[test]
fn it_agrees_with_a_search_of_the_whole_text_after_each_token() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut n_woken = 0;
    for round in 0..3000 {
        let mut pattern = random_pattern(&mut random, 2, true);
        if round % 4 == 0 {
            pattern = format!(r"([ab]+)(?:{pattern})\1");
        }
        let text = String::from_iter((0..14).map(|_| random.choice(['a', 'b', ' ']).unwrap()));
        let regex = regress::Regex::new(&pattern).unwrap();
        let mut len = 0;
        let expected = tokens(&text).into_iter().find_map(|token| {
            len += VOCAB.piece(token, true).unwrap().len();
            let found = regex.find(&text[..len])?;
            Some((len, found.captures.iter().flatten().find(|group| !group.is_empty()).unwrap_or(&found.range).start))
        });
        assert_eq!(wake(&[&pattern], &text), expected, "{pattern} in {text:?}");
        n_woken += usize::from(expected.is_some());
    }
    assert!((1000..2900).contains(&n_woken), "{n_woken}");
}

#[test]
fn what_would_take_exponential_or_quadratic_time_is_still_found() {
    let text = "a".repeat(50_000) + "c";
    for pattern in ["(?:a*)*(c)", "(?:a|aa)+b|(c)", r"^[\s\S]*?(c)[\s\S]*$", "a(?!a)(c)", "(?:a+a+)+(?=c)(.)"] {
        assert_eq!(wake(&[pattern], &text), Some((text.len(), 50_000)), "{pattern}");
    }
}

#[test]
fn a_pattern_that_backtracks_too_much_is_dropped_and_the_others_go_on() {
    let text = "a".repeat(64) + "c";
    assert_eq!(wake(&[r"(a*)*\1b|ac", "a(?=(?:a*)*b)|ac", "(?=c)c"], &text), Some((65, 64)));
}

#[test]
fn no_pattern_overflows_a_small_stack() {
    let tests = || {
        for opening in ["(", "(?:b|", "(?=", "(?<="] {
            let nested = format!("{}x{}", opening.repeat(1000), ")".repeat(1000));
            assert!(wake(&[&nested], "yx").is_some(), "{opening}");
        }
        assert_eq!(wake(&[&("xy|".repeat(20_000) + "z")], "xxz"), Some((3, 2)));
        assert_eq!(wake(&[&format!("({}z)", "x?".repeat(30_000))], "xxz"), Some((3, 0)));
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(tests).unwrap().join().unwrap();
}

#[test]
fn patterns_that_are_too_large_are_refused() {
    let stacked = format!("a{}", "?".repeat(60_000));
    for patterns in [&["((a{1000}){1000}){1000}"][..], &["a{99999999999999999999}"], &[&stacked], &["a{60000}"; 5]] {
        let patterns = Vec::from_iter(patterns.iter().map(|pattern| pattern.as_bytes()));
        assert!(matches!(Triggers::new(&patterns, &[]), Err(GrammarError::TriggersTooLarge)));
    }
}
