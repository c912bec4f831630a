//! A whole generation through the Rust interface, on a small seeded model.

use ggml_capi as _;
use ggml_gguf::Header;
use llama::sampling::{Greedy, TopK};
use llama::{Context, ContextParams, LoadParams, Model, ModelFile, ProcessError, SamplerChain};

const N_VOCAB: u32 = 64;

fn seeded_model() -> Model {
    let mut header = Header::default();
    header.set("general.architecture", "llama").unwrap();
    header.set("tokenizer.ggml.model", "no_vocab").unwrap();
    header.set("llama.attention.layer_norm_rms_epsilon", 1e-5f32).unwrap();
    let sizes = [
        ("vocab_size", N_VOCAB),
        ("context_length", 256),
        ("block_count", 2),
        ("embedding_length", 64),
        ("feed_forward_length", 96),
        ("attention.head_count", 2),
    ];
    for (key, size) in sizes {
        header.set(format!("llama.{key}"), size).unwrap();
    }
    let model = Model::from_file(ModelFile::from_header(header), &LoadParams::default(), &mut |_| true).unwrap();
    let mut state = 1u32;
    let mut random = || {
        state = state.wrapping_mul(1664525).wrapping_add(1013904223);
        (state >> 8) as f32 / (1 << 24) as f32 + 0.25
    };
    for weight in model.weights() {
        let is_matrix = weight.shape()[1] > 1;
        let values: Vec<f32> = (0..weight.bytes() / 4).map(|_| random() - if is_matrix { 0.75 } else { 0.0 }).collect();
        weight.write(0, &values);
    }
    model
}

#[test]
fn greedy_generation_agrees_with_one_prefill_of_its_tokens() {
    let model = seeded_model();
    let context = Context::new(&model, &ContextParams::default()).unwrap();
    let mut sampler = SamplerChain::default().then(TopK { k: 5 }).then(Greedy);
    let mut tokens = vec![3, 1, 4];
    context.decode(&tokens).unwrap();
    for _ in 0..8 {
        let logits = context.logits(-1).unwrap();
        let token = sampler.sample(&context, -1).unwrap();
        assert!(logits.iter().all(|&logit| logit <= logits[token as usize]));
        context.decode(&[token]).unwrap();
        tokens.push(token);
    }
    assert_eq!(sampler.perf.n_accepted, 8);

    let other = Context::new(&model, &ContextParams::default()).unwrap();
    other.decode(&tokens).unwrap();
    assert_eq!(other.logits(-1).unwrap(), context.logits(-1).unwrap());
}

#[test]
fn a_panic_fails_the_context_and_a_bad_batch_does_not() {
    let context = Context::new(&seeded_model(), &ContextParams::default()).unwrap();
    assert!(matches!(context.decode(&[N_VOCAB as i32]), Err(ProcessError::Invalid(_))));
    context.decode(&[0]).unwrap();
    assert!(context.with::<()>(|_| panic!("a fault of ours")).is_err());
    assert!(matches!(context.decode(&[0]), Err(ProcessError::Failed(_))));
    assert!(context.logits(-1).is_err());
}
