//! From a batch's features to its losses, and back to their gradient. The scores exist a piece at a time.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::batch::{Pick, padded};
use super::loader::View;
use super::{Found, Objective, SceneLoss};
use super::{Learner, PairLoss};
use crate::compute::{backward, upload};
use crate::model::{Pass, Stage};

/// Each is `[clients, positions]` or, for pairs and scenes, `[clients, examples]`.
pub struct Scored {
    pub losses: Tensor,
    pub predictions: Option<Tensor>,
    pub margins: Option<Tensor>,
    /// For each scene that is evaluated.
    pub found: Vec<Vec<Found>>,
}

pub struct Scoring<'a> {
    learner: &'a Learner<'a>,
    clients: &'a [Vec<Pick<'a>>],
    pass: Pass<'a>,
    targets: Tensor,
    views: &'a [Arc<View>],
}

impl<'a> Scoring<'a> {
    /// `pass` is over the rows that are read.
    pub fn new(learner: &'a Learner, clients: &'a [Vec<Pick>], pass: Pass<'a>, views: &'a [Arc<View>]) -> Self {
        // A class that the model has no score for gets a stand-in here, and its loss is not counted.
        let last = learner.model.outputs as i64 - 1;
        let targets = padded(clients, |pick, targets| {
            targets.extend(pick.example.targets.iter().map(|&target| last.min(target.into())))
        });
        Self {
            learner,
            clients,
            pass,
            targets: upload(&targets, &[clients.len() as i64, (targets.len() / clients.len()) as i64], learner.device),
            views,
        }
    }

    /// Given the losses' gradient, this starts the backward pass.
    pub fn score(&self, features: &Tensor, loss_gradient: Option<&Tensor>) -> Scored {
        match self.learner.trainer.objective() {
            Objective::Pairs(loss) => return self.compare(loss, features, loss_gradient),
            Objective::Scenes(loss) => return self.detect(loss, features, loss_gradient),
            Objective::Positions => {}
        }
        if self.piece_length() == self.targets.size()[1] {
            return self.piece(features, 0, loss_gradient);
        }
        let (scored, gradient) = self.piecewise(features, loss_gradient);
        gradient.inspect(|gradient| backward(features, gradient));
        scored
    }

    /// Of each pair, how far its first sequence's log-probability is ahead.
    pub fn leads(&self, features: &Tensor) -> Tensor {
        self.leads_from(&self.piecewise(features, None).0.losses)
    }

    /// A position's weight in the gradient is not known until its whole pair is scored.
    fn compare(&self, loss: &dyn PairLoss, features: &Tensor, loss_gradient: Option<&Tensor>) -> Scored {
        // A frozen head's gradient for each position can be taken at once, and weighted afterwards.
        let ones = loss_gradient
            .filter(|_| !self.learner.model.trains_output())
            .map(|_| self.targets.ones_like().to_kind(Kind::Float));
        let (Scored { losses: of_positions, .. }, unweighted) = self.piecewise(features, ones.as_ref());
        let of_positions = of_positions.set_requires_grad(loss_gradient.is_some());
        let first_leads = self.upload(&padded(self.clients, |pick, leads| leads.push(pick.first_lead)));
        let [margins, losses] = loss.margins_and_losses(&(self.leads_from(&of_positions) - first_leads));
        if let Some(loss_gradient) = loss_gradient {
            backward(&losses, loss_gradient);
            let weights = of_positions.grad();
            let gradient = match unweighted {
                Some(gradient) => Some((gradient * weights.unsqueeze(2)).to_kind(features.kind())),
                None => self.piecewise(features, Some(&weights)).1,
            };
            gradient.inspect(|gradient| backward(features, gradient));
        }
        Scored { losses: losses.detach(), predictions: None, margins: Some(margins.detach()), found: Vec::new() }
    }

    /// Without a gradient, each image is a batch of its own, so that its loss does not depend on the others.
    fn detect(&self, loss: &dyn SceneLoss, features: &Tensor, loss_gradient: Option<&Tensor>) -> Scored {
        let (scores, size) = (features.to_kind(Kind::Float).flatten(0, 1), features.size());
        let side = self.learner.dataset.images.as_ref().map_or(0, |images| images.shape[1] as u32);
        let mut objects = self.views.iter().map(|view| &view.objects[..]);
        let mut batches =
            Vec::from_iter(self.clients.iter().map(|picks| Vec::from_iter(objects.by_ref().take(picks.len()))));
        let mut found = Vec::new();
        if loss_gradient.is_none() {
            let rows = || (0..size[0] * size[1]).map(|row| ((row / size[1]) as usize, (row % size[1]) as usize, row));
            let picks = rows().filter_map(|(client, own, row)| Some((self.clients[client].get(own)?, row)));
            for (pick, row) in picks.filter(|(pick, _)| pick.key.is_none()) {
                let scene = pick.example.scene().expect("the task has scenes");
                let in_scene = |own: Found| Found { bounds: scene.from_square(own.bounds, side), ..own };
                found.push(loss.find(&scores.get(row), side).into_iter().map(in_scene).collect());
            }
            batches = rows().map(|(client, own, _)| Vec::from_iter(batches[client].get(own).copied())).collect();
        }
        let losses = loss.losses(&scores, &batches, side).view(&size[..2]);
        loss_gradient.inspect(|gradient| backward(&losses, gradient));
        Scored { losses: losses.detach(), predictions: None, margins: None, found }
    }

    fn leads_from(&self, losses: &Tensor) -> Tensor {
        let signs = padded(self.clients, |pick, signs| {
            let first = pick.example.sequences()[0].read.len();
            signs.extend((0..pick.example.targets.len()).map(|position| if position < first { -1.0 } else { 1.0 }));
        });
        let examples = padded(self.clients, |pick, examples: &mut Vec<i64>| {
            let number = examples.last().map_or(0, |last| last + 1);
            examples.extend(pick.example.targets.iter().map(|_| number));
        });
        let most = self.clients.iter().map(Vec::len).max().unwrap_or(0);
        // The two sums are long, and nearly cancel.
        let sums = Tensor::zeros([self.clients.len() as i64, most as i64], (Kind::Double, self.learner.device));
        sums.scatter_add(1, &self.upload(&examples), &(losses * self.upload::<f64>(&signs))).to_kind(Kind::Float)
    }

    /// The graph is cut before the head, so that each piece's scores are freed before the next piece's exist. It also
    /// gives the features' gradient, if there is one.
    fn piecewise(&self, features: &Tensor, loss_gradient: Option<&Tensor>) -> (Scored, Option<Tensor>) {
        let (length, passes_back) = (self.piece_length(), loss_gradient.is_some() && features.requires_grad());
        let pieces = Vec::from_iter(
            features.detach().split(length, 1).iter().map(|piece| piece.detach().set_requires_grad(passes_back)),
        );
        let scored = pieces
            .iter()
            .zip((0..).step_by(length as usize))
            .map(|(piece, start)| self.piece(piece, start, loss_gradient));
        let (losses, predictions): (Vec<_>, Vec<_>) = scored.map(|scored| (scored.losses, scored.predictions)).unzip();
        let predictions = predictions.into_iter().collect::<Option<Vec<_>>>().map(|pieces| Tensor::cat(&pieces, 1));
        let gradient = passes_back.then(|| Tensor::cat(&Vec::from_iter(pieces.iter().map(Tensor::grad)), 1));
        (Scored { losses: Tensor::cat(&losses, 1), predictions, margins: None, found: Vec::new() }, gradient)
    }

    fn piece(&self, features: &Tensor, start: i64, loss_gradient: Option<&Tensor>) -> Scored {
        let (Learner { trainer, model, .. }, (group, length, _)) =
            (self.learner, features.size3().expect("features have three dimensions"));
        let scores = model.head.forward(features, &self.pass.piece(start, length)).flatten(0, 1).to_kind(Kind::Float);
        let losses = trainer.loss(&scores, &self.targets.narrow(1, start, length).flatten(0, 1)).view([group, length]);
        loss_gradient.inspect(|gradient| backward(&losses, &gradient.narrow(1, start, length)));
        let predictions = trainer.predict(&scores.detach()).map(|classes| classes.view([group, length]));
        Scored { losses: losses.detach(), predictions, margins: None, found: Vec::new() }
    }

    fn piece_length(&self) -> i64 {
        let pieces = (self.targets.numel() * self.learner.model.outputs).div_ceil(self.learner.most_scores);
        (self.targets.size()[1] as usize).div_ceil(pieces) as i64
    }

    fn upload<T: tch::kind::Element>(&self, values: &[T]) -> Tensor {
        upload(values, &[self.clients.len() as i64, -1], self.learner.device)
    }
}
