//! Guessing a sequence's next tokens from its own n-grams, and how likely each guess is to be right.
//!
//! Every earlier occurrence of the last token votes for the token that followed it, and counts for more the further
//! back the two agree. A logistic regression on the vote gives the probability. It learns from every token, whether or
//! not the guess was computed.

/// Longer matches are no more reliable than this one.
const MAX_MATCH_LEN: usize = 32;
/// Only so many of the best matches vote.
const MAX_MATCHES: usize = 64;

const N_FEATURES: usize = 5;
/// Fitted to prose, code, edits of both, and JSON. In the order of [`Vote::features`].
const INITIAL_WEIGHTS: [f32; N_FEATURES] = [0.06, 0.88, 1.79, 0.68, 0.27];
const LEARNING_RATE: f32 = 0.05;
/// The share that the last guess has in the recent hit rate.
const RECENT_SHARE: f32 = 0.15;

/// Stands in a text for an embedding, or a token whose id is not known.
pub const UNKNOWN_TOKEN: i32 = -1;

#[derive(Clone, Copy)]
pub struct Guess {
    pub token: i32,
    /// That it is right, if the guesses before it are.
    pub probability: f32,
    features: [f32; N_FEATURES],
}

/// An earlier place where the text's last `len` tokens occur.
#[derive(Clone, Copy)]
struct Match {
    /// The index of the token that followed.
    next: usize,
    len: usize,
}

impl Match {
    fn weight(self) -> f32 {
        (self.len as f32).powi(3)
    }
}

/// The longest matches first, and among equals the latest.
fn find_matches(text: &[i32]) -> Vec<Match> {
    let Some((last, before)) = text.split_last() else { return Vec::new() };
    let mut matches = Vec::new();
    for (at, _) in before.iter().enumerate().rev().filter(|(_, token)| *token == last) {
        let pairs = text[..=at].iter().rev().zip(text.iter().rev());
        let len = pairs.take(MAX_MATCH_LEN).take_while(|&(a, b)| a == b && *a != UNKNOWN_TOKEN).count();
        matches.push(Match { next: at + 1, len });
    }
    matches.sort_by_key(|it| std::cmp::Reverse(it.len));
    matches.truncate(MAX_MATCHES);
    matches
}

/// What the matches say for one token.
struct Vote {
    token: i32,
    weight: f32,
    n_matches: usize,
    /// The longest of them.
    best: Match,
}

impl Vote {
    /// The token with the most weight, or among equals that of the first match.
    fn winner(text: &[i32], matches: &[Match]) -> Option<Self> {
        let mut votes: Vec<Self> = Vec::new();
        for &found in matches {
            let token = text[found.next];
            match votes.iter_mut().find(|vote| vote.token == token) {
                Some(vote) => {
                    vote.weight += found.weight();
                    vote.n_matches += 1;
                }
                None => votes.push(Self { token, weight: found.weight(), n_matches: 1, best: found }),
            }
        }
        let known = votes.into_iter().filter(|vote| vote.token != UNKNOWN_TOKEN);
        known.rev().max_by(|a, b| a.weight.total_cmp(&b.weight))
    }

    /// Each is near 0 for an ordinary vote, so that the weights can be learned independently.
    fn features(&self, matches: &[Match], recent_hit_rate: f32) -> [f32; N_FEATURES] {
        let share = self.weight / matches.iter().map(|it| it.weight()).sum::<f32>();
        [
            1.0,
            (self.best.len as f32).ln() - 1.0,
            2.0 * share - 1.5,
            (self.n_matches.min(8) as f32).ln() - 0.5,
            // The logarithm tells random tokens from a text with few hits.
            (recent_hit_rate + 0.01).ln() + 1.0,
        ]
    }
}

pub struct Drafter {
    weights: [f32; N_FEATURES],
    recent_hit_rate: f32,
}

impl Default for Drafter {
    fn default() -> Self {
        Self { weights: INITIAL_WEIGHTS, recent_hit_rate: 0.3 }
    }
}

impl Drafter {
    /// Up to `max_len` tokens that may follow `text`.
    pub fn draft(&self, mut text: Vec<i32>, max_len: usize) -> Vec<Guess> {
        let mut matches = find_matches(&text);
        let mut recent_hit_rate = self.recent_hit_rate;
        let mut guesses = Vec::new();
        while guesses.len() < max_len
            && let Some(vote) = Vote::winner(&text, &matches)
        {
            let features = vote.features(&matches, recent_hit_rate);
            let logit: f32 = features.iter().zip(self.weights).map(|(feature, weight)| feature * weight).sum();
            guesses.push(Guess { token: vote.token, probability: 1.0 / (1.0 + (-logit).exp()), features });

            text.push(vote.token);
            recent_hit_rate += RECENT_SHARE * (1.0 - recent_hit_rate);
            matches.retain(|it| text[it.next] == vote.token);
            for found in &mut matches {
                *found = Match { next: found.next + 1, len: MAX_MATCH_LEN.min(found.len + 1) };
            }
        }
        guesses
    }

    /// Takes the token that came, and the first guess of the draft before it, if there was one.
    pub fn learn(&mut self, guess: Option<Guess>, token: i32) {
        let outcome = f32::from(guess.is_some_and(|guess| guess.token == token));
        self.recent_hit_rate += RECENT_SHARE * (outcome - self.recent_hit_rate);
        if let Some(guess) = guess {
            for (weight, feature) in self.weights.iter_mut().zip(guess.features) {
                *weight += LEARNING_RATE * (outcome - guess.probability) * feature;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guessed(text: &[i32]) -> Vec<i32> {
        Drafter::default().draft(text.to_vec(), 4).iter().map(|guess| guess.token).collect()
    }

    #[test]
    fn the_longest_match_is_continued() {
        assert_eq!(guessed(&[1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 9, 3, 8, 1, 2, 3]), [4, 5, 6, 7]);
        assert_eq!(guessed(&[1, 2, 1, 3, 1]), [3, 1, 3, 1]);
        assert_eq!(guessed(&[7, 7]), [7; 4]);
        assert_eq!(guessed(&[1, 2, 3]), []);
    }

    #[test]
    fn an_unknown_token_is_never_guessed() {
        assert_eq!(guessed(&[1, 2, UNKNOWN_TOKEN, 3, 1]), [2]);
    }
}
