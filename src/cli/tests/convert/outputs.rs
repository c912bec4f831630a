//! Converted models compute what transformers computes.

use serde_json::{Value as Json, json};

use crate::inference;
use crate::support::{Model, RECORDED};

/// The most normalized mean squared error. Nearly all of what remains comes from the F16 KV cache.
const MAX_NMSE: f32 = 1e-4;

fn nmse(case: &Json) -> Result<f32, String> {
    let model = Model::recorded(case["name"].as_str().unwrap(), json!({}));
    let output = case["output"].as_str().unwrap();
    if ["mean", "cls", "lasttoken"].contains(&output) {
        model.set_pooling(json!({"pooling_mode": output}));
    }
    let converted = model.try_convert(&["--type", "f32"])?;
    let tokens = RECORDED["inputs"][case["input"].as_u64().unwrap() as usize].clone();
    let expected: Vec<f32> = serde_json::from_value(case["expected"].clone()).unwrap();
    let found =
        inference::run(&converted.path, serde_json::from_value(tokens).unwrap(), output != "logits", expected.len());
    let error: f32 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    Ok(error / expected.iter().map(|expected| expected.powi(2)).sum::<f32>())
}

#[test]
fn logits_embeddings_and_scores_are_those_of_transformers() {
    let mut failures = Vec::new();
    for case in RECORDED["cases"].as_array().unwrap() {
        let outcome = nmse(case);
        println!("{}: {outcome:?}", case["name"]);
        if !outcome.is_ok_and(|nmse| nmse < MAX_NMSE) {
            failures.push(&case["name"]);
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}
