//! How the variants for one problem have fared on one device.

use std::fmt::{self, Write};

/// The name of the shared kernels among the variants.
pub const SHARED: &str = "shared";

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// It agreed with the shared kernels, and took so many microseconds.
    Agreed(f32),
    /// The cause has one line.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trial {
    pub variant: String,
    pub outcome: Outcome,
}

/// Without trials, it leaves the problem to the shared kernels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    pub trials: Vec<Trial>,
}

impl Trial {
    fn microseconds(&self) -> Option<f32> {
        if let Outcome::Agreed(microseconds) = self.outcome { Some(microseconds) } else { None }
    }
}

impl Verdict {
    fn fastest_trial(&self) -> Option<(&str, f32)> {
        let variants = self.trials.iter().filter(|trial| trial.variant != SHARED);
        let timed = variants.filter_map(|trial| Some((trial.variant.as_str(), trial.microseconds()?)));
        timed.min_by(|(_, a), (_, b)| a.total_cmp(b))
    }

    /// The fastest of the driver's variants that agreed.
    pub fn fastest(&self) -> Option<&str> {
        self.fastest_trial().map(|(variant, _)| variant)
    }

    /// The same, unless it takes more than `allowance` times as long as the shared kernels.
    pub fn winner(&self, allowance: f32) -> Option<&str> {
        let (variant, microseconds) = self.fastest_trial()?;
        let shared = self.trials.iter().find(|trial| trial.variant == SHARED).and_then(Trial::microseconds);
        shared.is_none_or(|shared| microseconds <= allowance * shared).then_some(variant)
    }

    /// A line for each trial.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        for Trial { variant, outcome } in &self.trials {
            let _ = match outcome {
                Outcome::Agreed(microseconds) => writeln!(text, "{variant}\tagreed\t{microseconds}"),
                Outcome::Failed(cause) => writeln!(text, "{variant}\tfailed\t{cause}"),
            };
        }
        text
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let trial = |line: &str| {
            let (variant, rest) = line.split_once('\t')?;
            let outcome = match rest.split_once('\t')? {
                ("agreed", microseconds) => Outcome::Agreed(microseconds.parse().ok()?),
                ("failed", cause) => Outcome::Failed(cause.into()),
                _ => return None,
            };
            Some(Trial { variant: variant.into(), outcome })
        };
        Some(Self { trials: str::from_utf8(bytes).ok()?.lines().map(trial).collect::<Option<_>>()? })
    }
}

/// A row for each trial, each after a line break. A star marks the fastest.
impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fastest = self.winner(1.0).unwrap_or(SHARED);
        for Trial { variant, outcome } in &self.trials {
            write!(formatter, "\n  {} {variant:<40}", if variant == fastest { '*' } else { ' ' })?;
            match outcome {
                Outcome::Agreed(microseconds) => write!(formatter, "{microseconds:10.1} us")?,
                Outcome::Failed(cause) => write!(formatter, "FAILED: {cause}")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict() -> Verdict {
        let outcomes = [
            (SHARED, Outcome::Agreed(10.0)),
            ("slow", Outcome::Agreed(30.5)),
            ("wrong", Outcome::Failed("a cause\twith a tab".into())),
            ("close", Outcome::Agreed(11.0)),
        ];
        Verdict { trials: outcomes.map(|(variant, outcome)| Trial { variant: variant.into(), outcome }).into() }
    }

    #[test]
    fn a_verdict_survives_the_disk() {
        assert_eq!(Verdict::decode(verdict().encode().as_bytes()), Some(verdict()));
        assert_eq!(Verdict::decode(b"slow\tagreed\tsoon\n"), None);
    }

    #[test]
    fn a_variant_must_agree_and_keep_up() {
        assert_eq!(verdict().fastest(), Some("close"));
        assert_eq!(verdict().winner(1.0), None);
        assert_eq!(verdict().winner(1.2), Some("close"));
        assert_eq!(Verdict::default().winner(1.2), None);
    }
}
