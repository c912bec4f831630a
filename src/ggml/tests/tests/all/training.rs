//! A linear model that learns which of two inputs is larger.

use ggml_abi::ggml_opt_loss_type::{self, CROSS_ENTROPY, MEAN_SQUARED_ERROR};
use ggml_abi::ggml_opt_optimizer_type::{self, ADAMW, SGD};
use ggml_abi::{ggml_opt_adamw_params, ggml_opt_build_type, ggml_opt_optimizer_params, ggml_opt_sgd_params, ggml_type};
use ggml_core::opt::{Dataset, Model, Outcome, Settings, Trainer};
use ggml_core::{graph, tensor};
use ggml_tests::*;

const N_EXAMPLES: usize = 32;

fn dataset() -> Dataset {
    // SAFETY: the tests reach its tensors only through it.
    let dataset = unsafe { Dataset::new((ggml_type::F32, 2), (ggml_type::F32, 2), N_EXAMPLES, 1) }.unwrap();
    let data = Random(3).values(2 * N_EXAMPLES);
    let labels: Vec<f32> =
        data.chunks(2).flat_map(|pair| [pair[0] > pair[1], pair[0] <= pair[1]].map(f32::from)).collect();
    set(dataset.data, &data);
    set(dataset.labels.unwrap(), &labels);
    dataset
}

fn settings(loss: ggml_opt_loss_type, optimizer: ggml_opt_optimizer_type, period: usize) -> Settings {
    let adamw = ggml_opt_adamw_params { alpha: 0.1, beta1: 0.9, beta2: 0.999, eps: 1e-8, wd: 0.0 };
    let schedule =
        Box::new(move || ggml_opt_optimizer_params { adamw, sgd: ggml_opt_sgd_params { alpha: 0.5, wd: 0.0 } });
    Settings { loss, depth: ggml_opt_build_type::OPT, period, optimizer, schedule }
}

/// The weights after some epochs with a step every 8 examples, and the outcome of the last epoch.
fn train(
    loss: ggml_opt_loss_type,
    optimizer: ggml_opt_optimizer_type,
    batch_len: usize,
    is_fixed: bool,
) -> (Vec<f32>, Outcome) {
    let (device, _) = mock::device(Default::default());
    let gpu = start(device);
    let cpu = cpu();
    let stored = context();
    let dataset = dataset();
    let matrix = floats(*stored, &[2, 2]);
    let fixed_inputs = floats(*stored, &[2, batch_len]);
    tensor::mark_parameter(matrix);
    let _buffer = weights(*stored, device.buffer_type(), 1);
    let model = |context: ggml_core::Context| {
        let inputs = if is_fixed { fixed_inputs } else { floats(context, &[2, batch_len]) };
        let graph = context.graph(64, true);
        let outputs = context.mul_mat(matrix, inputs);
        graph::expand(graph, outputs);
        Model { context, graph, inputs, outputs }
    };

    let scheduler = scheduler(&[*gpu, *cpu], false);
    let fixed_context = context();
    let fixed = is_fixed.then(|| model(*fixed_context));
    // SAFETY: the trainer outlasts each use of its graphs.
    let mut trainer = unsafe { Trainer::new(&scheduler, settings(loss, optimizer, 8 / batch_len), fixed) };
    let mut outcome = Outcome::default();
    for _ in 0..12 {
        outcome = Outcome::default();
        for index in 0..N_EXAMPLES / batch_len {
            let context = context();
            if !is_fixed {
                trainer.prepare(model(*context));
            }
            trainer.run_batch(&dataset, index, true, Some(&mut outcome));
        }
    }
    (get(matrix), outcome)
}

#[test]
fn both_optimizers_learn() {
    for optimizer in [ADAMW, SGD] {
        let (_, outcome) = train(CROSS_ENTROPY, optimizer, 8, true);
        assert_eq!((outcome.n_examples, outcome.predictions.len()), (N_EXAMPLES, N_EXAMPLES));
        assert!(
            outcome.accuracy().value > 0.9 && outcome.loss().value < 0.25,
            "{:?}",
            (outcome.accuracy(), outcome.loss())
        );
    }
}

#[test]
fn small_batches_and_new_graphs_take_the_same_steps() {
    for (loss, optimizer) in [(CROSS_ENTROPY, ADAMW), (MEAN_SQUARED_ERROR, SGD)] {
        let (expected, outcome) = train(loss, optimizer, 8, true);
        assert_eq!(outcome.accuracy().value.is_nan(), loss != CROSS_ENTROPY);
        for (batch_len, is_fixed) in [(2, true), (8, false), (4, false)] {
            let (weights, other) = train(loss, optimizer, batch_len, is_fixed);
            assert_close(&weights, &expected, 1e-4);
            assert!((other.loss().value - outcome.loss().value).abs() < 1e-4);
        }
    }
}

#[test]
fn shuffling_keeps_labels_with_their_examples_and_the_tail_in_place() {
    let cpu = cpu();
    let mut dataset = dataset();
    let scheduler = scheduler(&[*cpu], false);
    let examples = |dataset: &Dataset| {
        let mut data = [[0u8; 8]; N_EXAMPLES];
        let mut labels = [[0u8; 8]; N_EXAMPLES];
        dataset.copy_batch(0, data.as_flattened_mut(), labels.as_flattened_mut());
        data.into_iter().zip(labels).collect::<Vec<_>>()
    };
    let mut before = examples(&dataset);
    // SAFETY: it makes no graph.
    unsafe { Trainer::new(&scheduler, settings(CROSS_ENTROPY, SGD, 1), None) }.shuffle(&mut dataset, Some(24));
    let mut after = examples(&dataset);
    assert!(before[..24] != after[..24] && before[24..] == after[24..]);
    before.sort();
    after.sort();
    assert_eq!(before, after);
}
