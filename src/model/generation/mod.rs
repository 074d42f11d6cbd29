//! Continuing prompts, many at a time, with a cache of keys and values.

mod cache;
mod search;

use std::cmp::Reverse;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use self::cache::Cache;
pub use self::cache::Recall;
use self::search::{Offer, Search};
use super::{Geometry, Model, Packing, Pass, Sequence, Spread, Stage, Tokenizer, Trace};
use crate::compute::{Purpose, Seed, Weights, download};
use crate::data::Name;
use crate::settings::{NonNegative, Positive};

/// As in transformers.
const USUAL_TOP_K: usize = 50;
const MOST_BEAMS: usize = 256;
/// Prompts are read in passes of about this many tokens, whose activations stay small.
const TOKENS_A_PASS: usize = 2048;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GenerationSettings {
    /// The most tokens of an answer.
    pub max_new_tokens: NonZeroUsize,
    /// This, `top_k` or `top_p` turns sampling on, unless this is zero.
    pub temperature: Option<NonNegative>,
    /// Sample among this many tokens: 50 without a value, and with zero all.
    pub top_k: Option<usize>,
    /// Sample among the fewest tokens that have this share of the probability.
    pub top_p: Option<Positive>,
    /// Search with this many.
    pub beams: NonZeroUsize,
    /// A beam's score is divided by its length to this power.
    pub length_penalty: f64,
    /// The text ends before the first of these.
    pub stop: Vec<Name>,
    /// The most prompts at a time. If not given, it follows from the device.
    pub batch_size: Option<NonZeroUsize>,
}

impl Default for GenerationSettings {
    fn default() -> Self {
        Self {
            max_new_tokens: NonZeroUsize::new(64).expect("sixty-four is not zero"),
            temperature: None,
            top_k: None,
            top_p: None,
            beams: NonZeroUsize::MIN,
            length_penalty: 1.0,
            stop: Vec::new(),
            batch_size: None,
        }
    }
}

impl GenerationSettings {
    pub fn check(&self) -> Result<()> {
        ensure!(self.top_p.is_none_or(|share| share.0 <= 1.0), "`top_p` is a share, of 1 at most");
        ensure!(self.beams.get() <= MOST_BEAMS, "`beams` is over the limit of {MOST_BEAMS}");
        ensure!(self.stop.iter().all(|Name(stop)| !stop.is_empty()), "a `stop` string is empty");
        Ok(())
    }

    fn samples(&self) -> bool {
        self.temperature.map_or(self.top_k.is_some() || self.top_p.is_some(), |temperature| temperature.0 > 0.0)
    }

    /// Where the first stop string starts.
    fn stop_in(&self, text: &str) -> Option<usize> {
        self.stop.iter().filter_map(|Name(stop)| text.find(stop)).min()
    }
}

#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    /// At least one, and fewer than the model has positions.
    pub tokens: &'a [u32],
    /// Decides its samples, whatever batch it is in.
    pub key: usize,
}

#[derive(Clone, Default)]
pub struct Continuation {
    /// With the end token, if it came to one.
    pub tokens: Vec<u32>,
    pub text: String,
}

pub struct Generator<'a> {
    pub model: &'a Model,
    pub spread: &'a Spread,
    pub weights: &'a dyn Weights,
    pub tokenizer: &'a Tokenizer,
    pub settings: &'a GenerationSettings,
    pub seed: Seed,
    /// What a batch's cache and scores may take.
    pub most_bytes: usize,
}

impl Generator<'_> {
    /// One continuation for each prompt. `progress` hears how many more are done.
    pub fn generate(&self, prompts: &[Prompt], mut progress: impl FnMut(usize)) -> Result<Vec<Continuation>> {
        let mut order: Vec<usize> = (0..prompts.len()).collect();
        order.sort_by_key(|&place| Reverse(prompts[place].tokens.len()));
        let (mut rest, mut continuations) = (&order[..], vec![Continuation::default(); prompts.len()]);
        while let Some(&longest) = rest.first() {
            let positions =
                self.geometry().first_position() + prompts[longest].tokens.len() + self.room(&prompts[longest]);
            let row_bytes = positions * self.model.cache_bytes_a_token() + 2 * self.model.outputs * size_of::<f32>();
            let fitting = self.most_bytes / (row_bytes * self.settings.beams.get());
            let count = self.settings.batch_size.map_or(fitting, usize::from).clamp(1, rest.len());
            let places = rest.split_off(..count).unwrap_or_default();
            let batch = Vec::from_iter(places.iter().map(|&place| prompts[place]));
            for (search, &place) in self.search(&batch, positions).iter().zip(places) {
                let mut text = self.tokenizer.decode_after(prompts[place].tokens, search.best())?;
                text.truncate(self.settings.stop_in(&text).unwrap_or(text.len()));
                continuations[place] = Continuation { tokens: search.best().to_vec(), text };
            }
            progress(count);
        }
        Ok(continuations)
    }

    fn search(&self, prompts: &[Prompt], positions: usize) -> Vec<Search<'_>> {
        let (settings, geometry, beams) = (self.settings, self.geometry(), self.settings.beams.get());
        // Enough that there are `beams` left after every end token.
        let weighed = if beams == 1 { 1 } else { beams * (1 + self.tokenizer.ends().len()).max(2) };
        let offered = match settings.top_k.unwrap_or(USUAL_TOP_K) {
            _ if !settings.samples() => weighed,
            0 => usize::MAX,
            count => count.max(beams.min(2)),
        };
        let offered = offered.min(self.model.outputs);
        let begin = |(row, prompt): (usize, &Prompt)| {
            Search::new(settings, row, self.room(prompt), self.seed.stream(Purpose::Sampling, [prompt.key, 0]))
        };
        let mut searches: Vec<Search> = prompts.iter().enumerate().map(begin).collect();
        let cache = Cache::new(prompts.len() * beams, positions);
        let mut features = self.read(prompts, &cache);
        loop {
            let offers = self.offers(&features, offered);
            let offers: Vec<&[Offer]> = offers.chunks(offered).collect();
            for (search, prompt) in searches.iter_mut().zip(prompts) {
                search.advance(&offers, weighed, |tokens| self.has_ended(prompt, tokens));
            }
            let mut live = Vec::new();
            for (search, prompt) in searches.iter_mut().zip(prompts) {
                let before = geometry.first_position() + prompt.tokens.len();
                live.extend(search.live.iter_mut().map(|beam| (before + beam.tokens.len() - 1, beam)));
            }
            let Some(length) = live.iter().map(|(position, _)| *position).max() else { return searches };
            let rows = cache.hand_down(&Vec::from_iter(live.iter().map(|(_, beam)| beam.row)), length);
            let (mut tokens, mut places) = (vec![0; rows.len()], vec![0; rows.len()]);
            for ((position, beam), row) in live.into_iter().zip(rows) {
                (beam.row, tokens[row], places[row]) = (row, i64::from(beam.tokens[beam.tokens.len() - 1]), position);
            }
            features = self.run(|device| {
                let positions = places.iter().map(|&place| place as i64).collect();
                (
                    Packing::continuing(tokens.clone(), positions, geometry, device),
                    cache.continuing(&places, geometry, device),
                )
            });
        }
    }

    /// Fills the cache's first rows, and gives the features of each prompt's last token.
    fn read(&self, prompts: &[Prompt], cache: &Cache) -> Tensor {
        let each = (TOKENS_A_PASS / prompts[0].tokens.len()).max(1);
        let read_some = |(prompts, first_row): (&[Prompt], usize)| {
            let sequence = |&Prompt { tokens, .. }| Sequence {
                tokens: tokens.to_vec(),
                read: vec![tokens.len() as u32 - 1],
                ..Sequence::default()
            };
            let sequences: Vec<Sequence> = prompts.iter().map(sequence).collect();
            self.run(|device| {
                let packing = Packing::sharing(&[sequences.iter().collect()], self.geometry(), device);
                let recall = cache.filling(&packing, first_row, device);
                (packing, recall)
            })
        };
        Tensor::cat(&Vec::from_iter(prompts.chunks(each).zip((0..).step_by(each)).map(read_some)), 1)
    }

    fn run<'c>(&self, on_device: impl Fn(Device) -> (Packing, Recall<'c>)) -> Tensor {
        let parts: Vec<(Packing, Recall)> = self.spread.devices.iter().copied().map(on_device).collect();
        let passes = Vec::from_iter(parts.iter().zip(&self.spread.devices).map(|((packing, recall), &device)| Pass {
            weights: self.weights,
            packing: Some(packing),
            keys: None,
            training: None,
            recall: Some(recall),
            device,
        }));
        Trace::new(&self.spread.stages(self.model, &passes), &parts[0].0.tokens, false)
            .output
            .to(self.spread.devices[0])
    }

    /// Each row's `count` likeliest tokens.
    fn offers(&self, features: &Tensor, count: usize) -> Vec<Offer> {
        let pass = Pass::plain(self.weights, features.device());
        let scores = self.model.head.forward(features, &pass).get(0).log_softmax(1, Kind::Float);
        let (scores, tokens) = scores.topk(count as i64, 1, true, true);
        download::<i32>(&tokens).into_iter().map(|token| token as u32).zip(download(&scores)).collect()
    }

    fn has_ended(&self, prompt: &Prompt, tokens: &[u32]) -> bool {
        let stops = || {
            self.tokenizer.decode_after(prompt.tokens, tokens).is_ok_and(|text| self.settings.stop_in(&text).is_some())
        };
        self.tokenizer.ends().contains(&tokens[tokens.len() - 1]) || !self.settings.stop.is_empty() && stops()
    }

    /// The most tokens that can follow.
    fn room(&self, prompt: &Prompt) -> usize {
        self.settings.max_new_tokens.get().min(self.geometry().positions - prompt.tokens.len())
    }

    fn geometry(&self) -> &Geometry {
        self.model.geometry.as_ref().expect("a model that generates reads text")
    }
}
