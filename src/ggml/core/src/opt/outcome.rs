//! The losses and predictions of a run of batches.

use ggml_abi::Tensor;
use ggml_backend::{require, transfer};

use super::Loss;

/// A value and its standard error, which is NaN for fewer than two samples.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub value: f64,
    pub error: f64,
}

#[derive(Default)]
pub struct Outcome {
    pub n_examples: usize,
    pub predictions: Vec<i32>,
    /// One for each batch.
    losses: Vec<f64>,
    /// Whether the batches' losses add up. Otherwise they are means.
    is_sum: bool,
    /// `None` unless the model is a classifier.
    n_correct: Option<i64>,
}

fn read<const N: usize>(tensor: Tensor) -> Vec<[u8; N]> {
    let mut elements = vec![[0; N]; tensor.n_elements()];
    transfer::read(tensor, 0, elements.as_flattened_mut());
    elements
}

impl Outcome {
    /// Adds a batch that was just computed. For a mean, `period` is what the loss was divided by.
    pub(super) fn record(&mut self, loss: Loss, n_examples: usize, period: Option<usize>) {
        require!(
            self.losses.is_empty()
                || (self.is_sum, self.n_examples) == (period.is_none(), n_examples * self.losses.len()),
            "the batches of one result must have the same size and kind of loss"
        );
        self.is_sum = period.is_none();
        self.n_examples += n_examples;
        self.losses.push(f64::from(f32::from_ne_bytes(read(loss.value)[0]) * period.unwrap_or(1) as f32));
        self.predictions.extend(loss.predictions.into_iter().flat_map(read).map(i32::from_ne_bytes));
        self.n_correct = loss.n_correct.map(|count| self.n_correct.unwrap_or(0) + i64::from_ne_bytes(read(count)[0]));
    }

    pub fn loss(&self) -> Estimate {
        let count = self.losses.len() as f64;
        let sum = self.losses.iter().fold(0.0, |sum, loss| sum + loss);
        if self.losses.is_empty() {
            return Estimate { value: 0.0, error: f64::NAN };
        }
        let mean = sum / count;
        let variance = self.losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / (count - 1.0);
        if self.is_sum {
            Estimate { value: sum, error: variance.sqrt() }
        } else {
            Estimate { value: mean, error: (variance / count).sqrt() }
        }
    }

    /// The share of correct predictions. NaN unless the model is a classifier.
    pub fn accuracy(&self) -> Estimate {
        let count = self.n_examples as f64;
        let value = self.n_correct.map_or(f64::NAN, |n_correct| n_correct as f64 / count);
        Estimate { value, error: (value * (1.0 - value) / (count - 1.0)).sqrt() }
    }
}
