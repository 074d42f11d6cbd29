//! The driver that runs a task's model over a group's batch, forward or forward and backward.

use tch::{Device, Tensor};

use super::batch::{Batch, Collator, Pick, padded};
use super::scoring::{Scored, Scoring};
use super::{Dataset, Example, Found, Objective, Tally, Trainer};
use crate::compute::{Weights, download, upload};
use crate::model::{Model, Pass, Spread, Trace, Training};

const USUAL_MOST_SCORES: usize = 1 << 24;

/// A task, its model and its data, on a worker's devices.
pub struct Learner<'a> {
    pub trainer: &'a dyn Trainer,
    pub model: &'a Model,
    pub dataset: &'a Dataset,
    pub spread: Spread,
    /// The first of the spread's.
    pub device: Device,
    /// The most scores that exist at once. A vocabulary's scores for every token would dwarf the rest of a pass.
    pub most_scores: usize,
    pub collator: Collator,
}

/// What a batch gave, still on the device.
pub struct Outcome<'a> {
    clients: Vec<Vec<Pick<'a>>>,
    scored: Scored,
}

/// What the model made of one example.
#[derive(Clone, Copy)]
pub struct Verdict<'a> {
    /// One for each position, or one for a pair.
    pub losses: &'a [f32],
    /// One for each position, if the task predicts.
    pub predictions: &'a [u32],
    /// Of a pair.
    pub margin: Option<f32>,
    /// In a scene, in its own pixels and the most confident first. Training does not look for them.
    pub found: &'a [Found],
    /// To the example's question, if the model was asked.
    pub answer: Option<&'a str>,
}

impl<'a> Learner<'a> {
    pub fn new(trainer: &'a dyn Trainer, model: &'a Model, dataset: &'a Dataset, devices: &[Device]) -> Self {
        let (spread, device) = (Spread::new(model, devices), devices[0]);
        let collator = match &dataset.images {
            Some(format) => Collator::for_images(format, &dataset.augmentations, model.precision.kind(), device),
            None => Collator::Text(model.geometry.clone().expect("a model without images reads text")),
        };
        Self { trainer, model, dataset, spread, device, most_scores: USUAL_MOST_SCORES, collator }
    }

    /// How many losses an example has.
    pub fn terms(&self, example: &Example) -> usize {
        if matches!(self.trainer.objective(), Objective::Positions) { example.targets.len() } else { 1 }
    }

    /// What the summed loss of a step's examples is divided by.
    pub fn divisor(&self, picks: &[Pick]) -> usize {
        if matches!(self.trainer.objective(), Objective::Scenes(_)) {
            1
        } else {
            picks.iter().map(|pick| self.terms(pick.example)).sum()
        }
    }

    /// Says which picks the next passes will read, in order, so that their images can be made ready.
    pub fn expect<'e>(&self, picks: impl Iterator<Item = Pick<'e>>) {
        self.collator.loader().inspect(|loader| loader.expect(picks));
    }

    /// Scores each client's examples, with dropout off.
    pub fn evaluate<'e>(&self, clients: Vec<Vec<Pick<'e>>>, weights: &dyn Weights) -> Outcome<'e> {
        let scored = self.drive(&clients, weights, false, |scoring, features| scoring.score(features, None));
        Outcome { clients, scored }
    }

    /// Adds to each client's gradient that of its summed loss, times the client's entry in `scales`.
    pub fn learn<'e>(&self, clients: Vec<Vec<Pick<'e>>>, weights: &dyn Weights, scales: &[f32]) -> Outcome<'e> {
        let loss_gradient = self.loss_gradient(&clients, scales);
        let scored =
            self.drive(&clients, weights, true, |scoring, features| scoring.score(features, Some(&loss_gradient)));
        Outcome { clients, scored }
    }

    /// The end of a pass whose body was run elsewhere. With `scales`, this starts the backward pass, as in [`Self::learn`].
    pub fn conclude<'e>(
        &self,
        clients: Vec<Vec<Pick<'e>>>,
        features: &Tensor,
        pass: &Pass,
        scales: Option<&[f32]>,
    ) -> Outcome<'e> {
        let loss_gradient = scales.map(|scales| self.loss_gradient(&clients, scales));
        let scored = Scoring::new(self, &clients, pass.at_read_rows(), &[]).score(features, loss_gradient.as_ref());
        Outcome { clients, scored }
    }

    fn loss_gradient(&self, clients: &[Vec<Pick>], scales: &[f32]) -> Tensor {
        let present = padded(clients, |pick, present| present.extend((0..self.terms(pick.example)).map(|_| 1.0)));
        let terms = present.len() / clients.len();
        let scaled = Vec::from_iter(present.iter().enumerate().map(|(index, present)| present * scales[index / terms]));
        upload(&scaled, &[clients.len() as i64, -1], self.device)
    }

    /// Runs the body, and has `finish` take its features on. With `trains`, that starts a backward pass.
    pub(super) fn drive<T>(
        &self,
        clients: &[Vec<Pick>],
        weights: &dyn Weights,
        trains: bool,
        finish: impl FnOnce(&Scoring, &Tensor) -> T,
    ) -> T {
        let batch = |&device: &Device| self.collator.batch(clients, trains && self.model.has_dropout(), device);
        let batches: Vec<Batch> = self.spread.devices.iter().map(batch).collect();
        let examples = Vec::from_iter(clients.iter().map(Vec::len));
        let training = trains.then_some(Training { examples: &examples, is_repeat: false });
        let passes: Vec<Pass> = batches.iter().map(|batch| Pass { training, ..batch.pass(weights) }).collect();
        let stages = self.spread.stages(self.model, &passes);
        let trace = Trace::new(&stages, &batches[0].input, self.model.forgets_activations());
        let result = finish(
            &Scoring::new(self, clients, passes[0].at_read_rows(), &batches[0].views),
            &trace.output.to(self.device),
        );
        trace.finish(&stages);
        result
    }

    /// Adds each example of the outcomes to its owner's tally.
    pub fn tally(&self, outcomes: &[Outcome], tallies: &mut [Tally]) {
        self.verdicts(outcomes, |pick, verdict| self.count(pick.example, &verdict, &mut tallies[pick.owner]));
    }

    pub fn count(&self, example: &Example, verdict: &Verdict, tally: &mut Tally) {
        // An example that has one loss is one position.
        let targets =
            if matches!(self.trainer.objective(), Objective::Positions) { &example.targets[..] } else { &[0] };
        tally.add_example(targets, verdict, self.model.outputs);
        self.trainer.count(example, verdict, &self.dataset.classes, tally);
    }

    /// Reads all the outcomes from the device at once.
    pub(super) fn verdicts<'e>(&self, outcomes: &[Outcome<'e>], mut visit: impl FnMut(&Pick<'e>, Verdict)) {
        let joined = |part: fn(&Scored) -> Option<&Tensor>| {
            let parts =
                Vec::from_iter(outcomes.iter().filter_map(|outcome| Some(part(&outcome.scored)?.flatten(0, 1))));
            if parts.is_empty() { Tensor::from_slice::<f32>(&[]) } else { Tensor::cat(&parts, 0) }
        };
        let losses: Vec<f32> = download(&joined(|scored| Some(&scored.losses)));
        let margins: Vec<f32> = download(&joined(|scored| scored.margins.as_ref()));
        let predictions: Vec<i32> = download(&joined(|scored| scored.predictions.as_ref()));
        let (predictions, mut client_start): (&[u32], _) = (bytemuck::cast_slice(&predictions), 0);
        for outcome in outcomes {
            let mut found = outcome.scored.found.iter();
            for picks in &outcome.clients {
                let mut start = client_start;
                for pick in picks {
                    let own = start..start + self.terms(pick.example);
                    let (predictions, margin) =
                        (predictions.get(own.clone()).unwrap_or_default(), margins.get(start).copied());
                    start = own.end;
                    let found = found.next().map_or(&[][..], Vec::as_slice);
                    visit(pick, Verdict { losses: &losses[own], predictions, margin, found, answer: None });
                }
                client_start += outcome.scored.losses.size()[1] as usize;
            }
        }
    }
}
