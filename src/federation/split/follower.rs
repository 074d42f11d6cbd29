//! A party that has some of the blocks, and never sees the data.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::message::{Errand, Message, Phase, Stopwatch};
use super::packed::{Form, Packed};
use super::party::{Leg, Party};
use crate::activity::{self, during};
use crate::cluster::Post;
use crate::compute::{Descent, Seed};
use crate::federation::{Store, batches};
use crate::model::{Head, Model, ModelSettings, Sequence, Source};
use crate::task::{Batch, Collator, Content, Example, Pick};

/// All that a follower is told before the run begins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Brief {
    pub settings: ModelSettings,
    pub source: Source,
    /// A blank one.
    pub head: Head,
    pub descent: Descent,
    pub seed: Seed,
    pub cuts: Vec<usize>,
    pub bits: Option<u8>,
    pub store: Store,
}

impl Brief {
    /// A party's share of the model, which for the leader has its own `head`.
    pub fn model(&self, party: usize, head: Head) -> Result<Model> {
        let follower_of = |block: usize| {
            Some(self.cuts.partition_point(|&cut| cut <= block)).filter(|&follower| follower < self.cuts.len())
        };
        Ok(Model::new(&self.settings, &self.source, head, None, self.seed)?
            .part(|block| block.and_then(follower_of).unwrap_or(0) == party))
    }

    /// How values cross between two parties. Followers do not compress among themselves, so their number changes no result.
    pub(super) fn form(&self, parties: [usize; 2]) -> Form {
        self.bits.filter(|_| parties.contains(&0)).map_or(Form::Exact, Form::Levels)
    }
}

pub struct Follower<'a> {
    number: usize,
    brief: &'a Brief,
    party: Party<'a>,
    collator: Collator,
    round: usize,
    /// The leader's examples have the same, so no key need cross.
    keys: batches::Keys,
    under_way: VecDeque<(Batch, Leg, Errand)>,
    gradients: Option<Tensor>,
    watch: Stopwatch,
}

impl<'a> Follower<'a> {
    pub fn new(number: usize, brief: &'a Brief, model: &'a Model, device: Device) -> Result<Self> {
        log::trace!("party {number} receives {brief:?}");
        Ok(Self {
            number,
            brief,
            party: Party::new(model, device, brief.descent, brief.store.clone())?,
            collator: Collator::Text(model.geometry.clone().context("a model with blocks reads text")?),
            round: 0,
            keys: batches::keys(brief.seed, [0, 0]),
            under_way: VecDeque::new(),
            gradients: None,
            watch: Stopwatch::start(device),
        })
    }

    /// As a rank of its own, until the run is over.
    pub fn serve(mut self, post: Post) -> Result<()> {
        while self.handle(&post.receive(), &mut |party, bytes| post.send(party, bytes))? {}
        post.close();
        Ok(())
    }

    /// It says whether the run goes on.
    pub(super) fn handle(&mut self, bytes: &[u8], send: &mut dyn FnMut(usize, Vec<u8>)) -> Result<bool> {
        let (message, party) = (postcard::from_bytes(bytes)?, self.number);
        log::trace!("party {party} receives {message:?}");
        self.watch.effort.bytes_received += bytes.len();
        self.watch.lap(Phase::Receive);
        // An order that came straight from the leader could be overtaken by the activations that follow it.
        if !matches!(message, Message::Forward { .. } | Message::Backward(_)) && party + 1 < self.brief.cuts.len() {
            send(party + 1, bytes.to_vec());
        }
        let answers = match message {
            Message::Restore(index) => self.party.restore(&index).map(|()| Vec::new())?,
            Message::Begin { round } => {
                (self.round, self.keys, self.watch) =
                    (round, batches::keys(self.brief.seed, [round, 0]), Stopwatch::start(self.party.device));
                Vec::new()
            }
            Message::Forward { lengths, errand, activations } => {
                let phase =
                    if errand == Errand::Evaluate { activity::Phase::Evaluation } else { activity::Phase::Training };
                vec![during(phase, || self.forward(lengths, errand, &activations))]
            }
            Message::Backward(gradient) => during(activity::Phase::Training, || self.backward(&gradient))?,
            Message::Step(update) => {
                self.gradients.take().zip(update).into_iter().for_each(|(gradients, update)| {
                    during(activity::Phase::Training, || self.party.step(gradients, update))
                });
                self.watch.lap(Phase::Update);
                Vec::new()
            }
            Message::End => {
                let files = self.party.save(self.round)?;
                self.watch.lap(Phase::Update);
                vec![(0, Message::Report { party, effort: self.watch.effort, files })]
            }
            Message::Finish => return Ok(false),
            Message::SquaredNorm { .. } | Message::Report { .. } => unreachable!("only the leader gets these"),
        };
        for (to, answer) in answers {
            let bytes = postcard::to_stdvec(&answer)?;
            self.watch.effort.bytes_sent += bytes.len();
            send(to, bytes);
        }
        self.watch.lap(Phase::Send);
        Ok(true)
    }

    fn forward(&mut self, lengths: Vec<Vec<u32>>, errand: Errand, activations: &Packed) -> (usize, Message) {
        let (Party { model, device, .. }, trains) = (&self.party, errand != Errand::Evaluate);
        let blank = |&length: &u32| {
            let sequence = Sequence { tokens: vec![0; length as usize], ..Sequence::default() };
            let rows = model.geometry.as_ref().map_or(0, |geometry| geometry.rows(&sequence));
            Sequence { read: (0..rows as u32).collect(), ..sequence }
        };
        let examples = Vec::from_iter(
            lengths.iter().map(|own| Example::new(Content::Text(own.iter().map(blank).collect()), Vec::new())),
        );
        let picks = examples.iter().map(|example| Pick::new(example, if trains { self.keys.next() } else { None }, 0));
        let batch = self.collator.batch(&[picks.collect()], trains && model.has_dropout(), *device);
        let input = activations.unpack(model.precision.kind(), *device).set_requires_grad(trains);
        self.watch.lap(Phase::Receive);

        let [first, end] = [self.number - 1, self.number].map(|cut| model.blocks.start + self.brief.cuts[cut]);
        let leg = self.party.forward(first..end, input, &batch.pass(&self.party.weights));
        self.watch.lap(Phase::Forward);
        let next = (self.number + 1) % self.brief.cuts.len();
        let activations = Packed::new(leg.output(), self.brief.form([self.number, next]));
        self.under_way.extend(trains.then_some((batch, leg, errand)));
        (next, Message::Forward { lengths, errand, activations })
    }

    fn backward(&mut self, gradient: &Packed) -> Result<Vec<(usize, Message)>> {
        let (batch, leg, errand) = self.under_way.pop_front().context("a gradient came for no micro-batch")?;
        let gradient = gradient.unpack(self.party.model.precision.kind(), self.party.device);
        self.watch.lap(Phase::Receive);
        let (passed, party) = (self.party.backward(leg, &gradient, &batch.pass(&self.party.weights)), self.number);
        let measured = (errand == Errand::TrainLast).then(|| self.party.squared_norm());
        self.watch.lap(Phase::Backward);
        let mut answers =
            vec![(party - 1, Message::Backward(Packed::new(&passed, self.brief.form([party, party - 1]))))];
        if let Some((gradients, value)) = measured {
            self.gradients = Some(gradients);
            answers.push((0, Message::SquaredNorm { party, value }));
        }
        Ok(answers)
    }
}
