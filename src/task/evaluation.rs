//! Scoring any number of examples, in batches that fit the device.

use std::cmp::Reverse;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::{Learner, Pick, Verdict};
use crate::activity;
use crate::compute::Weights;
use crate::model::{Generator, Prompt, Tokenizer};

/// The activations of one stage of a batch.
const ACTIVATION_BYTES_ON_CPU: usize = 32 << 20;
const CACHE_BYTES_ON_CPU: usize = 1 << 30;

pub struct Evaluator {
    /// In the units of a model's footprint.
    most_values: usize,
    cache_bytes: usize,
    /// Present if the task generates.
    tokenizer: Option<Tokenizer>,
}

impl Evaluator {
    /// `gpu_bytes` is what the weights leave for it, on a GPU.
    pub fn new(learner: &Learner, gpu_bytes: Option<usize>) -> Result<Self> {
        let bytes = gpu_bytes.map_or(ACTIVATION_BYTES_ON_CPU, |bytes| (bytes / 4).min(1 << 30));
        Ok(Self {
            most_values: bytes / size_of::<f32>() * learner.model.body.len(),
            cache_bytes: Self::cache_bytes(gpu_bytes),
            tokenizer: learner.trainer.generation().map(|_| learner.model.tokenizer()).transpose()?,
        })
    }

    pub fn cache_bytes(gpu_bytes: Option<usize>) -> usize {
        gpu_bytes.unwrap_or(CACHE_BYTES_ON_CPU)
    }

    /// Visits each pick once, in no particular order.
    pub fn assess<'e>(
        &self,
        learner: &Learner,
        picks: &[Pick<'e>],
        weights: &dyn Weights,
        mut visit: impl FnMut(&Pick<'e>, Verdict),
    ) -> Result<()> {
        let answers = self.answers(learner, picks, weights)?;
        let batches = self.batches(learner, picks);
        learner.expect(batches.iter().flatten().map(|&place| picks[place]));
        for places in batches {
            let outcome = learner.evaluate(vec![places.iter().map(|&place| picks[place]).collect()], weights);
            activity::advance(places.iter().filter(|&&place| answers[place].is_none()).count());
            let mut answers = places.iter().map(|&place| answers[place].as_deref());
            learner.verdicts(&[outcome], |pick, verdict| {
                visit(pick, Verdict { answer: answers.next().flatten(), ..verdict })
            });
        }
        Ok(())
    }

    /// Places among the picks. Examples of like length share a batch.
    pub(super) fn batches(&self, learner: &Learner, picks: &[Pick]) -> Vec<Vec<usize>> {
        let rows = |place: usize| learner.collator.rows(picks[place].example);
        let mut order: Vec<usize> = (0..picks.len()).collect();
        order.sort_by_key(|&place| Reverse(rows(place)));
        let (mut rest, mut batches) = (&order[..], Vec::new());
        while let Some(&longest) = rest.first() {
            let count = (self.most_values / learner.model.footprint.of(rows(longest))).clamp(1, rest.len());
            batches.push(rest.split_off(..count).unwrap_or_default().to_vec());
        }
        batches
    }

    /// One for each pick that has a question.
    fn answers(&self, learner: &Learner, picks: &[Pick], weights: &dyn Weights) -> Result<Vec<Option<String>>> {
        let questions = || picks.iter().map(|pick| pick.example.question.as_ref());
        let mut answers = Vec::new().into_iter();
        if let Some((settings, tokenizer)) = learner.trainer.generation().zip(self.tokenizer.as_ref()) {
            // A prompt's samples must not depend on the rank that it falls to.
            let prompts = questions().flatten().map(|question| Prompt {
                tokens: &question.prompt,
                key: xxh3_64(bytemuck::cast_slice(&question.prompt)) as usize,
            });
            let Learner { model, spread, .. } = learner;
            let generator = Generator {
                model,
                spread,
                weights,
                tokenizer,
                settings,
                seed: model.seed,
                most_bytes: self.cache_bytes,
            };
            answers = generator.generate(&Vec::from_iter(prompts), activity::advance)?.into_iter();
        }
        Ok(questions().map(|question| Some(question.and_then(|_| answers.next())?.text)).collect())
    }
}
