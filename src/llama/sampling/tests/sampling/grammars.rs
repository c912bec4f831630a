use llama_sampling::*;

use crate::{END, vocab};

fn grammar(source: &str) -> Grammar {
    Grammar::new(vocab(&[]), source, "root", None).unwrap()
}

fn allowed_among(grammar: &mut Grammar, tokens: impl Iterator<Item = Token>) -> Vec<Token> {
    let mut all = Vec::from_iter(tokens.map(|id| Candidate { id, logit: 0.0, p: 0.0 }));
    grammar.apply(&mut Candidates::new(&mut all));
    all.iter().filter(|it| it.logit == 0.0).map(|it| it.id).collect()
}

/// Tokens are judged one by one first, and then by a mask. Both must agree.
fn allowed(grammar: &mut Grammar) -> Vec<Token> {
    let singly = allowed_among(grammar, 0..400);
    assert_eq!(allowed_among(grammar, -1..1000), singly);
    singly
}

fn feed(grammar: &mut Grammar, text: impl AsRef<[u8]>) {
    for &byte in text.as_ref().iter() {
        grammar.accept(byte.into());
    }
}

fn matches(grammar: &Grammar, text: &str) -> bool {
    let mut grammar = grammar.clone();
    text.bytes().map(Token::from).chain([END]).all(|token| {
        let is_allowed = allowed_among(&mut grammar, [token].into_iter()) == [token];
        grammar.accept(token);
        is_allowed
    })
}

fn check(source: &str, good: &[&str], bad: &[&str]) {
    let grammar = grammar(source);
    for text in good.iter() {
        assert!(matches(&grammar, text), "{source} refuses {text:?}");
    }
    for text in bad.iter() {
        assert!(!matches(&grammar, text), "{source} allows {text:?}");
    }
}

#[test]
fn syntax() {
    check(r#"root ::= "\x41\u00e9\U0001F999\n\"" [\]a-c-] ."#, &["Aé🦙\n\"]語", "Aé🦙\n\"-x"], &["Aé🦙\n\"dx"]);
    check("root ::= [^a-z]+ # no small letters", &["1É語"], &["", "1z", "a"]);
    check(
        "\u{FEFF}# hi\r\nroot ::=\r\n  a |\r\n  ( a # x\r\n b\r\n )\r\na ::= \"a\"\r\nb ::= | \"b\"",
        &["a", "ab"],
        &["b"],
    );
    check(r#"root ::= "ab"{ 2 , } "c"{0} "d"?"#, &["abab", "abababd"], &["ab", "abb", "ababc"]);
    check(r#"root ::= "(" root ")" root | """#, &["", "(()())()"], &["(()", ")("]);
}

#[test]
fn errors_are_named() {
    let message = |source| Grammar::new(vocab(&[]), source, "root", None).err().unwrap().to_string();
    assert_eq!(message("root ::= a\na = \"x\""), "grammar, line 2, column 3: expected '::=', but found '='");
    assert_eq!(message("root ::= (\"a\""), "grammar, line 1, column 14: expected ')', but found the end");
    assert_eq!(message("root ::= word"), "the grammar does not define 'word'");
    assert_eq!(message("top ::= \"a\""), "the grammar does not define 'root'");
    assert!(message("root ::= \"a\"{3,2}").contains("an upper bound of at least 3"));
    assert!(message("root ::= <nothing>").contains("<nothing>, which is not one token"));
    assert!(
        message("root ::= sum\nsum ::= gap (sum \"+\"){2} | \"1\"\ngap ::= \" \"*")
            .contains("'sum' can start with itself")
    );
    assert!(Triggers::new(&[b"("], &[]).is_err());
}

/// What an expression means: from the places of a text where it may start to those where it may end, as bits.
type Meaning = Box<dyn Fn(&str, u32) -> u32>;

/// Some of its parts become rules of their own.
fn random_expression(random: &mut fastrand::Rng, depth: u32, rules: &mut Vec<String>) -> (String, Meaning) {
    if depth == 0 {
        let word = random.choice(["a", "b", "ab", ""]).unwrap();
        let found =
            move |text: &str| (0..=text.len()).map(|at| u32::from(text[at..].starts_with(word)) << at).sum::<u32>();
        return (format!("{word:?}"), Box::new(move |text, starts| (starts & found(text)) << word.len()));
    }
    let [(left, first), (right, second)] = [(); 2].map(|()| random_expression(random, depth - 1, rules));
    let is_choice = random.bool();
    let mut source = format!("({left} {} {right})", if is_choice { "|" } else { "" });
    if random.bool() {
        rules.push(format!("r{} ::= {source}\n", rules.len()));
        source = format!("r{}", rules.len() - 1);
    }
    let counts =
        [("", 1, 1), ("", 1, 1), ("?", 0, 1), ("*", 0, 8), ("+", 1, 8), ("{2}", 2, 2), ("{0,2}", 0, 2), ("{2,}", 2, 8)];
    let (sign, min, max) = random.choice(counts).unwrap();
    let once = move |text: &str, at| {
        if is_choice { first(text, at) | second(text, at) } else { second(text, first(text, at)) }
    };
    let meaning = move |text: &str, starts| {
        let rounds = std::iter::successors(Some(starts), |&at| Some(once(text, at)));
        rounds.take(max + 1).skip(min).fold(0, |all, ends| all | ends)
    };
    (source + sign, Box::new(meaning))
}

#[test]
fn random_grammars_mean_what_they_say() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..150 {
        let mut rules = Vec::new();
        let (expression, meaning) = random_expression(&mut random, 3, &mut rules);
        let source = format!("root ::= {expression}\n{}", rules.concat());
        let grammar = grammar(&source);
        for _ in 0..30 {
            let text = String::from_iter((0..random.usize(..7)).map(|_| if random.bool() { 'a' } else { 'b' }));
            assert_eq!(matches(&grammar, &text), meaning(&text, 1) >> text.len() == 1, "{source} on {text:?}");
        }
    }
}

#[test]
fn counts_are_exact_at_any_size() {
    // This many states overflow the cache, so the position moves to a new automaton on the way.
    let mut long = grammar(
        r#"root ::= "[" inner "]"
        inner ::= "a"{70000,70001}"#,
    );
    feed(&mut long, format!("[{}", "a".repeat(69_999)));
    for expected in [&b"a"[..], b"]a", b"]"] {
        assert_eq!(allowed(&mut long), Vec::from_iter(expected.iter().map(|&byte| Token::from(byte))));
        feed(&mut long, &expected[expected.len() - 1..]);
    }
    assert_eq!(allowed(&mut long), [END]);
    check(r#"root ::= ("a"?){4000000000} "b""#, &["b", "aaab"], &["a"]);
}

#[test]
fn neither_depth_nor_ambiguity_overwhelms_it() {
    check(&format!("root ::= {}\"a\"{}", "(".repeat(100_000), ")*".repeat(100_000)), &["aa"], &["b"]);
    let nested = format!("{}{}", "(".repeat(20_000), ")".repeat(20_000));
    check(r#"root ::= "(" root ")" | """#, &[&nested], &[&nested[1..]]);
    // Separate stacks would double with each character.
    check(r#"root ::= "a" root "b" | "a" root "c" | """#, &[&("a".repeat(200) + &"bc".repeat(100))], &["aab"]);
}

#[test]
fn tokens_may_span_items_and_split_characters() {
    let more: &[&[u8]] = &[b"a\xC3", b"\xA9b", b"a\xC3\xA9", b"a\xC3\xA8", b"a\xE6", b"ab"];
    let mut grammar = Grammar::new(vocab(more), r#"root ::= "a" ("é" "b")?"#, "root", None).unwrap();
    assert_eq!(allowed(&mut grammar), [b'a'.into(), 257, 259]);
    grammar.accept(257);
    assert_eq!(allowed(&mut grammar), [0xA9, 258]);
    grammar.accept(258);
    assert_eq!(allowed(&mut grammar), [END]);
}

#[test]
fn named_tokens_match_only_by_name() {
    let mut grammar =
        Grammar::new(vocab(&[b"ab", b"cd"]), "root ::= <[257]> !<[0-96,100-257]> [a-d]+", "root", None).unwrap();
    assert_eq!(allowed(&mut grammar), [257]);
    grammar.accept(257);
    assert_eq!(allowed(&mut grammar), [97, 98, 99, 258]);
    grammar.accept(258);
    assert_eq!(allowed(&mut grammar), [97, 98, 99, 258]);
    grammar.accept(97);
    assert_eq!(allowed(&mut grammar), [97, 98, 99, END, 258]);
}

#[test]
fn a_forbidden_token_leaves_only_the_end_until_a_reset() {
    let mut grammar = grammar(r#"root ::= "a"+"#);
    for forbidden in [b'b'.into(), END, -1, 1 << 30] {
        grammar.accept(forbidden);
        assert_eq!(allowed(&mut grammar), [END]);
        grammar.reset();
        assert_eq!(allowed(&mut grammar), [b'a'.into()]);
    }
}

#[test]
fn a_lazy_grammar_starts_at_its_trigger() {
    let triggers = Triggers::new(&["é:(<)(?=x)".as_bytes(), b"^<|<x$"], &[258]).unwrap();
    let mut lazy = Grammar::new(vocab(&[b":<", b"<x"]), r#"root ::= "<x>""#, "root", Some(triggers)).unwrap();
    feed(&mut lazy, "say <x é");
    lazy.accept(257);
    assert_eq!(allowed_among(&mut lazy, 0..259).len(), 259);
    feed(&mut lazy, "x");
    assert_eq!(allowed(&mut lazy), [b'>'.into()]);
    lazy.reset();
    feed(&mut lazy, "so ");
    lazy.accept(258);
    assert_eq!(allowed(&mut lazy), [b'>'.into()]);
}
