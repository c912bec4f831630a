use llama_sampling::*;

use crate::{END, vocab};

fn seeded(seed: u32) -> Random {
    Random::new(Some(seed))
}

fn applied(sampler: &mut dyn Sampler, logits: &[f32]) -> (Vec<Candidate>, Option<Token>) {
    let mut all = Vec::from_iter(Candidate::from_logits(logits));
    let mut candidates = Candidates::new(&mut all);
    sampler.apply(&mut candidates);
    (candidates.to_vec(), candidates.selected_token())
}

/// The tokens that stay possible.
fn kept(mut sampler: impl Sampler, probabilities: &[f32]) -> Vec<Token> {
    let (left, _) = applied(&mut sampler, &Vec::from_iter(probabilities.iter().map(|p| p.ln())));
    left.iter().filter(|it| it.logit > f32::NEG_INFINITY).map(|it| it.id).collect()
}

fn logits_after(mut sampler: impl Sampler, history: &[Token], logits: &[f32]) -> Vec<f32> {
    for &token in history.iter() {
        sampler.accept(token);
    }
    applied(&mut sampler, logits).0.iter().map(|it| it.logit).collect()
}

fn picks(sampler: &mut dyn Sampler, count: usize) -> Vec<Token> {
    let logits = Vec::from_iter((0..20).map(|id| id as f32 * -0.25));
    let pick = |_| applied(sampler, &logits).1.inspect(|&token| sampler.accept(token)).unwrap();
    (0..count).map(pick).collect()
}

fn selectors() -> [Box<dyn Sampler>; 4] {
    [
        Box::new(Dist::new(seeded(42))),
        Box::new(Mirostat::v1(3.0, 0.1, 20, 10, seeded(42))),
        Box::new(Mirostat::v2(3.0, 0.1, seeded(42))),
        Box::new(AdaptiveP::new(0.1, 0.9, seeded(42))),
    ]
}

#[test]
fn a_seed_picks_what_llama_cpp_picks() {
    let recorded = [
        [6, 0, 5, 3, 2, 0, 2, 1, 0, 4, 0, 5],
        [6, 0, 5, 3, 2, 0, 2, 1, 0, 4, 0, 5],
        [5, 0, 5, 3, 2, 0, 2, 1, 0, 3, 0, 4],
        [14, 3, 13, 8, 5, 1, 6, 4, 2, 10, 1, 12],
    ];
    assert_eq!(selectors().map(|mut sampler| picks(&mut *sampler, 12)), recorded);
}

#[test]
fn a_clone_goes_on_alike_and_a_reset_starts_over() {
    for mut sampler in selectors() {
        let first = picks(&mut *sampler, 10);
        assert_eq!(picks(&mut *sampler.clone(), 10), picks(&mut *sampler, 10));
        sampler.reset();
        assert_eq!(picks(&mut *sampler, 10), first);
    }
}

#[test]
fn truncation() {
    let p = [0.1, 0.4, 0.2, 0.3];
    assert_eq!(kept(TopK { k: 3 }, &p), [1, 3, 2]);
    assert_eq!(kept(TopP { p: 0.65, min_keep: 0 }, &p), [1, 3]);
    assert_eq!(kept(TopP { p: 0.0, min_keep: 3 }, &p), [1, 3, 2]);
    assert_eq!(kept(MinP { p: 0.4, min_keep: 0 }, &p), [1, 2, 3]);
    assert_eq!(kept(MinP { p: 1.5, min_keep: 0 }, &p), [1]);
    assert_eq!(kept(MinP { p: 0.9, min_keep: 2 }, &p), [1, 3]);
    assert_eq!(kept(Typical { p: 0.45, min_keep: 0 }, &p), [3, 2]);
    assert_eq!(kept(TopNSigma { n: 1.0 }, &p), [1, 3]);
    assert_eq!(kept(Temperature::fixed(0.0), &p), [1]);
    let xtc = |min_keep| Xtc { probability: 1.0, threshold: 0.15, min_keep, random: seeded(1) };
    assert_eq!([kept(xtc(0), &p), kept(xtc(3), &p)], [vec![2, 0], vec![1, 3, 2, 0]]);
}

#[test]
fn partial_sorting_agrees_with_sorting_everything() {
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..60 {
        // Coarse values give ties, and a rising list replaces its best all the time.
        let logit = |id| if round % 3 == 0 { id as f32 / 500.0 } else { random.u32(..300) as f32 / 50.0 };
        let logits = Vec::from_iter((0..3000).map(logit));
        let mut order = Vec::from_iter(0..logits.len() as Token);
        order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let ids = |left: Vec<Candidate>| Vec::from_iter(left.iter().map(|it| it.id));
        let k = random.usize(1..1000);
        assert_eq!(ids(applied(&mut TopK { k }, &logits).0), order[..k]);
        let (left, _) = applied(&mut TopP { p: 0.9, min_keep: 0 }, &logits);
        let sum: f32 = left.iter().map(|it| it.p).sum();
        assert!(sum >= 0.9 && sum - left.last().unwrap().p < 0.9001);
        assert_eq!(order[..left.len()], ids(left));
    }
}

#[test]
fn temperature_follows_the_entropy() {
    let dynamic = Temperature { temp: 1.0, delta: 0.5, exponent: 1.0 };
    assert_eq!(logits_after(Temperature::fixed(2.0), &[], &[3.0, -1.0]), [1.5, -0.5]);
    assert_eq!(logits_after(dynamic, &[], &[3.0, 3.0]), [2.0, 2.0]);
    assert_eq!(logits_after(dynamic, &[], &[200.0, 0.0]), [400.0, 0.0]);
}

#[test]
fn penalties_count_within_their_window() {
    let penalties = Penalties::new(4, 3, 2.0, 0.5, 0.25);
    assert_eq!(logits_after(penalties, &[3, 0, 1, 0], &[4.0, -1.0, 1.0, 1.0]), [0.75, -2.75, 1.0, 1.0]);
    let bias = LogitBias::new(2, [(1, 1.0), (1, 0.5), (-1, 9.0), (77, 9.0)]);
    assert_eq!(logits_after(bias, &[], &[0.0, 0.0]), [0.0, 1.5]);
}

#[test]
fn dry_grows_with_the_repetition_and_stops_at_breakers() {
    let dry = Dry::new(1.0, 2.0, 2, 64);
    let history = [0, 1, 2, 3, 4, 0, 1, 2];
    assert_eq!(logits_after(dry.clone(), &history, &[0.0; 5]), [0.0, 0.0, 0.0, -2.0, 0.0]);
    assert_eq!(logits_after(Dry::new(1.0, 2.0, 2, 5), &history, &[0.0; 5]), [0.0; 5]);
    let broken_by = |text: &[u8]| dry.clone().with_breakers(SequenceBreakers::from_texts(&vocab(&[]), [text]).unwrap());
    assert_eq!(logits_after(broken_by(b"\x04\x00"), &history, &[0.0; 5])[3], -1.0);
    assert_eq!(logits_after(broken_by(b"\x03"), &history, &[0.0; 5])[3], 0.0);
}

#[test]
fn infill_merges_prefixes_and_ends_when_unsure() {
    let infill = Infill { vocab: vocab(&[b"he", b"hel"]) };
    let with = |entries: &[(usize, f32)]| {
        let mut probabilities = [0.0; 259];
        for &(token, p) in entries.iter() {
            probabilities[token] = p;
        }
        kept(infill.clone(), &probabilities)
    };
    assert_eq!(with(&[(104, 0.15), (257, 0.3), (258, 0.15), (120, 0.4)]), [120, 257]);
    assert_eq!(with(&[(104, 0.9), (END as usize, 0.1)]), [END]);
    assert_eq!(with(&Vec::from_iter((0..10).map(|token| (token, 0.1)))), [END]);
}

#[test]
fn odd_logits_never_empty_the_list_or_select_outside_it() {
    let filters: [Box<dyn Sampler>; _] = [
        Box::new(Greedy),
        Box::new(TopK { k: 2 }),
        Box::new(TopP { p: f32::NAN, min_keep: usize::MAX }),
        Box::new(MinP { p: 0.1, min_keep: 0 }),
        Box::new(Typical { p: 0.0, min_keep: 0 }),
        Box::new(TopNSigma { n: 1.0 }),
        Box::new(Temperature { temp: 1.0, delta: 0.5, exponent: 1.0 }),
        Box::new(Xtc { probability: 1.0, threshold: 0.0, min_keep: 0, random: seeded(1) }),
        Box::new(Infill { vocab: vocab(&[]) }),
    ];
    let mut random = fastrand::Rng::with_seed(4);
    for mut sampler in filters.into_iter().chain(selectors()) {
        for len in (0..6).chain([100]).cycle().take(300) {
            let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, 0.0];
            let logits = Vec::from_iter((0..len).map(|_| random.choice(odd).unwrap()));
            let (left, selected) = applied(&mut *sampler, &logits);
            assert_eq!(left.is_empty(), len == 0);
            assert!(selected.is_none_or(|token| token < len));
        }
    }
    let mut dist = Dist::new(seeded(1));
    assert_eq!(applied(&mut dist, &[f32::NAN; 3]).1, None);
    assert_eq!(applied(&mut dist, &[f32::NAN, 5.0, f32::INFINITY]).1, Some(2));
}
