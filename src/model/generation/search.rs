//! The choice of one prompt's next tokens, by transformers' rules. Greedy choice and sampling are a search with one beam.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use rand_distr::Exp1;

use super::GenerationSettings;

/// A token with its log-probability.
pub type Offer = (u32, f32);

#[derive(Clone, Default)]
pub struct Beam {
    pub tokens: Vec<u32>,
    /// Of the cache. A beam that has just grown has its parent's.
    pub row: usize,
    score: f64,
}

pub struct Search<'a> {
    settings: &'a GenerationSettings,
    random: ChaCha8Rng,
    most_tokens: usize,
    /// From the best. There are none once the search is over.
    pub live: Vec<Beam>,
    /// From the best, with scores that allow for their length.
    ended: Vec<Beam>,
}

impl<'a> Search<'a> {
    pub fn new(settings: &'a GenerationSettings, row: usize, most_tokens: usize, random: ChaCha8Rng) -> Self {
        Self { settings, random, most_tokens, live: vec![Beam { row, ..Beam::default() }], ended: Vec::new() }
    }

    /// Adds a token to each beam. `offers` has each row's likeliest tokens, from the best, of which `weighed` may be taken.
    pub fn advance(&mut self, offers: &[&[Offer]], weighed: usize, has_ended: impl Fn(&[u32]) -> bool) {
        let (beams, parents) = (self.settings.beams.get(), std::mem::take(&mut self.live));
        let Some(length) = parents.first().map(|beam| beam.tokens.len() + 1) else { return };
        let mut grown: Vec<(f64, f64, &Beam, u32)> = Vec::new();
        for parent in &parents {
            for (token, score) in self.allowed(offers[parent.row]) {
                // The largest of scores with Gumbel noise are a sample without replacement.
                let noise = if self.settings.samples() { -self.random.sample::<f64, _>(Exp1).ln() } else { 0.0 };
                grown.push((parent.score + score + noise, parent.score + score, parent, token));
            }
        }
        grown.sort_by(|a, b| b.0.total_cmp(&a.0));
        grown.truncate(weighed);
        grown.sort_by(|a, b| b.1.total_cmp(&a.1));

        let for_length = |score: f64| score / (length as f64).powf(self.settings.length_penalty);
        for (place, (_, score, parent, token)) in grown.into_iter().enumerate() {
            let beam = Beam { tokens: [&parent.tokens[..], &[token]].concat(), row: parent.row, score };
            if length < self.most_tokens && !has_ended(&beam.tokens) {
                self.live.push(beam);
            } else if place < beams {
                self.ended.push(Beam { score: for_length(score), ..beam });
            }
        }
        self.ended.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.ended.truncate(beams);
        let is_hopeless =
            |best: &Beam| self.ended.get(beams - 1).is_some_and(|worst| for_length(best.score) <= worst.score);
        self.live.truncate(if self.live.first().is_some_and(is_hopeless) { 0 } else { beams });
    }

    pub fn best(&self) -> &[u32] {
        &self.ended[0].tokens
    }

    /// After the temperature: the fewest that make up `top_p` of them all.
    fn allowed(&self, offers: &[Offer]) -> Vec<(u32, f64)> {
        let temperature = self.settings.temperature.filter(|_| self.settings.samples()).map_or(1.0, |given| given.0);
        let mut allowed = Vec::from_iter(offers.iter().map(|&(token, score)| (token, f64::from(score) / temperature)));
        if let Some(share) = self.settings.top_p.filter(|_| self.settings.samples()) {
            let odds = Vec::from_iter(allowed.iter().map(|(_, score)| (score - allowed[0].1).exp()));
            let (wanted, mut sum) = (share.0 * odds.iter().sum::<f64>(), 0.0);
            let reaches = |odds: &f64| {
                sum += odds;
                sum >= wanted
            };
            let needed = odds.iter().position(reaches).map_or(odds.len(), |last| last + 1);
            allowed.truncate(needed.max(self.settings.beams.get().min(2)));
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::compute::{Purpose, Seed};

    /// How often each of four tokens, of probabilities 0.4 to 0.1, comes first.
    fn shares(settings: Value) -> Vec<f64> {
        let settings: GenerationSettings = serde_json::from_value(settings).unwrap();
        let (offers, mut counts) = ([0.4_f32, 0.3, 0.2, 0.1].map(f32::ln), vec![0.0; 4]);
        for draw in 0..4000 {
            let mut search = Search::new(&settings, 0, 1, Seed(0).stream(Purpose::Sampling, [draw, 0]));
            search.advance(&[&Vec::from_iter((0..).zip(offers))], 1, |_| false);
            counts[search.best()[0] as usize] += 1.0 / 4000.0;
        }
        counts
    }

    #[test]
    fn samples_follow_the_temperature_and_the_nucleus() {
        for (settings, odds) in [
            (json!({}), [1.0, 0.0, 0.0, 0.0]),
            (json!({"temperature": 0, "top_p": 0.9}), [1.0, 0.0, 0.0, 0.0]),
            (json!({"temperature": 1}), [4.0, 3.0, 2.0, 1.0]),
            (json!({"temperature": 0.5}), [16.0, 9.0, 4.0, 1.0]),
            (json!({"top_p": 0.6}), [4.0, 3.0, 0.0, 0.0]),
            (json!({"top_p": 0.8, "temperature": 0.5}), [16.0, 9.0, 0.0, 0.0]),
        ] {
            let (found, sum) = (shares(settings.clone()), odds.iter().sum::<f64>());
            assert!(
                found.iter().zip(odds).all(|(found, odds)| (found - odds / sum).abs() < 0.025),
                "{settings}: {found:?}"
            );
        }
    }
}
