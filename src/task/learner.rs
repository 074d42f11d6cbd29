//! The driver that runs a task's model over a group's batch, forward or forward and backward.

use tch::{Device, Tensor};

use super::batch::{Collator, Pick, padded};
use super::{Dataset, Tally, Trainer};
use crate::compute::{Weights, backward, download, upload};
use crate::model::{Model, Stage};

const USUAL_MOST_SCORES: usize = 1 << 23;

/// A task, its model and its data, on one device.
pub struct Learner<'a> {
    pub trainer: &'a dyn Trainer,
    pub model: &'a Model,
    pub dataset: &'a Dataset,
    pub device: Device,
    /// The most scores that exist at once. A vocabulary's scores for every token would dwarf the rest of a pass.
    pub most_scores: usize,
    collator: Collator,
}

/// A batch's losses and predictions, `[clients, positions]`, still on the device.
pub struct Outcome<'a> {
    clients: Vec<Vec<Pick<'a>>>,
    losses: Tensor,
    predictions: Option<Tensor>,
}

impl<'a> Learner<'a> {
    pub fn new(trainer: &'a dyn Trainer, model: &'a Model, dataset: &'a Dataset, device: Device) -> Self {
        let collator = match &dataset.images {
            Some(format) => Collator::for_images(format, device),
            None => Collator::Text(model.geometry.clone().expect("a model without images reads text")),
        };
        Self { trainer, model, dataset, device, most_scores: USUAL_MOST_SCORES, collator }
    }

    /// Scores each client's examples, with dropout off.
    pub fn evaluate<'e>(&self, clients: Vec<Vec<Pick<'e>>>, weights: &dyn Weights) -> Outcome<'e> {
        self.drive(clients, weights, None)
    }

    /// Adds to each client's gradient that of its summed loss, times the client's entry in `scales`.
    pub fn learn<'e>(&self, clients: Vec<Vec<Pick<'e>>>, weights: &dyn Weights, scales: &[f32]) -> Outcome<'e> {
        let present = padded(&clients, |pick, present| present.extend(pick.example.targets.iter().map(|_| 1.0)));
        let positions = present.len() / clients.len();
        let scaled: Vec<f32> =
            present.iter().enumerate().map(|(index, present)| present * scales[index / positions]).collect();
        let loss_gradient = upload(&scaled, &[clients.len() as i64, -1], self.device);
        self.drive(clients, weights, Some(loss_gradient))
    }

    fn drive<'e>(
        &self,
        clients: Vec<Vec<Pick<'e>>>,
        weights: &dyn Weights,
        loss_gradient: Option<Tensor>,
    ) -> Outcome<'e> {
        let (group, outputs) = (clients.len() as i64, self.model.outputs);
        let batch = self.collator.batch(&clients, loss_gradient.is_some() && self.model.has_dropout, self.device);
        // A class that the model has no score for gets a stand-in here, and its loss is not counted.
        let targets = padded(&clients, |pick, targets| {
            targets.extend(pick.example.targets.iter().map(|&target| i64::from(target).min(outputs as i64 - 1)));
        });
        let targets = upload(&targets, &[group, -1], self.device);
        let pass = batch.pass(weights);
        let features = self.model.body.forward(&batch.input, &pass);

        let positions = targets.size()[1];
        let pieces = (targets.numel() * outputs).div_ceil(self.most_scores);
        let piece_length = (positions as usize).div_ceil(pieces);
        let head_pass = pass.at_read_rows();
        let score = |features: &Tensor, start: i64| {
            let length = features.size()[1];
            let scores = self.model.head.forward(features, &head_pass.piece(start, length)).flatten(0, 1);
            let losses =
                self.trainer.loss(&scores, &targets.narrow(1, start, length).flatten(0, 1)).view([group, length]);
            if let Some(loss_gradient) = &loss_gradient {
                backward(&losses, &loss_gradient.narrow(1, start, length));
            }
            (losses.detach(), self.trainer.predict(&scores.detach()).map(|classes| classes.view([group, length])))
        };
        if pieces == 1 {
            let (losses, predictions) = score(&features, 0);
            return Outcome { clients, losses, predictions };
        }

        // The graph is cut before the head, so that each piece's scores are freed before the next piece's exist.
        let cut = |piece: &Tensor| piece.detach().set_requires_grad(features.requires_grad());
        let pieces: Vec<Tensor> = features.detach().split(piece_length as i64, 1).iter().map(cut).collect();
        let (losses, predictions): (Vec<_>, Vec<_>) =
            pieces.iter().zip((0..).step_by(piece_length)).map(|(piece, start)| score(piece, start)).unzip();
        if features.requires_grad() {
            backward(&features, &Tensor::cat(&pieces.iter().map(Tensor::grad).collect::<Vec<_>>(), 1));
        }
        let predictions = predictions.into_iter().collect::<Option<Vec<_>>>().map(|pieces| Tensor::cat(&pieces, 1));
        Outcome { clients, losses: Tensor::cat(&losses, 1), predictions }
    }

    /// Reads all the outcomes from the device at once, and adds each example to its owner's tally.
    pub fn tally(&self, outcomes: &[Outcome], tallies: &mut [Tally]) {
        let joined =
            |parts: Vec<Tensor>| if parts.is_empty() { Tensor::from_slice::<f32>(&[]) } else { Tensor::cat(&parts, 0) };
        let losses: Vec<f32> = download(&joined(outcomes.iter().map(|outcome| outcome.losses.flatten(0, 1)).collect()));
        let predictions = outcomes.iter().flat_map(|outcome| &outcome.predictions).map(|classes| classes.flatten(0, 1));
        let predictions: Vec<u32> =
            download::<i32>(&joined(predictions.collect())).into_iter().map(|class| class as u32).collect();

        let mut client_start = 0;
        for outcome in outcomes {
            for picks in &outcome.clients {
                let mut start = client_start;
                for pick in picks {
                    let (targets, tally) = (&pick.example.targets, &mut tallies[pick.owner]);
                    let own = start..start + targets.len();
                    start = own.end;
                    let predictions = predictions.get(own.clone()).unwrap_or_default();
                    tally.add_example(targets, &losses[own], predictions, self.model.outputs);
                    self.trainer.count(targets, predictions, &self.dataset.classes, tally);
                }
                client_start += outcome.losses.size()[1] as usize;
            }
        }
    }
}
