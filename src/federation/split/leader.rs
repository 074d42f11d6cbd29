//! The party that has the data, and that decides each step for all.

use std::collections::VecDeque;

use anyhow::Result;
use rand_chacha::ChaCha8Rng;
use tch::Tensor;

use super::message::{Errand, Message, Phase, Stopwatch, Update};
use super::packed::{Form, Packed};
use super::party::Leg;
use super::{Brief, Party, SplitLearning, Wire};
use crate::activity::{self, during};
use crate::compute::{LossScale, Purpose, download};
use crate::data::Split;
use crate::federation::{Index, Method, Population, Round, Rounds, State, Traffic, batches};
use crate::task::{Batch, Example, Learner, Outcome, Pick, Tally};

/// The steps taken, the loss scale, and the clean steps since that changed.
const PROGRESS: &str = "progress";

pub struct Leader<'a> {
    settings: &'a SplitLearning,
    brief: &'a Brief,
    method: &'a Method,
    population: Population<'a>,
    learner: Learner<'a>,
    party: Party<'a>,
    wire: Wire<'a>,
    /// Messages that came before their turn. The order of work must not depend on timing, or sums would not repeat.
    early: Vec<Message>,
    /// Its values are empty: the parties keep theirs in files.
    state: State,
    steps_taken: usize,
    loss_scale: Option<LossScale>,
    noise: ChaCha8Rng,
    watch: Stopwatch,
}

impl<'a> Leader<'a> {
    /// The learner's model is the leader's share.
    pub fn new(
        learner: Learner<'a>,
        population: Population<'a>,
        method: &'a Method,
        brief: &'a Brief,
        wire: Wire<'a>,
        state: &State,
        index: &Index,
    ) -> Result<Self> {
        let party = Party::new(learner.model, learner.device, brief.descent, brief.store.clone())?;
        party.restore(index)?;
        let progress = state.notes.get(PROGRESS).map(download::<f64>);
        let as_saved = |first| {
            progress.as_ref().map_or(first, |saved| LossScale { factor: saved[1] as f32, clean_steps: saved[2] as u32 })
        };
        let mut leader = Self {
            settings: method.algorithm.split().expect("the algorithm is split"),
            steps_taken: progress.as_ref().map_or(0, |saved| saved[0] as usize),
            loss_scale: LossScale::for_precision(learner.model.precision).map(as_saved),
            noise: population.seed.stream(Purpose::EmbeddingPrivacy, [0, 0]),
            watch: Stopwatch::start(learner.device),
            state: state.to(tch::Device::Cpu),
            early: Vec::new(),
            brief,
            method,
            population,
            learner,
            party,
            wire,
        };
        leader.tell_all(&Message::Restore(index.clone())).map(|()| leader)
    }

    fn step<'e>(&mut self, picks: &[Pick<'e>], rate: f64) -> Result<Vec<Outcome<'e>>> {
        let (terms, scale) = (
            picks.iter().map(|pick| pick.example.targets.len()).sum::<usize>(),
            self.loss_scale.map_or(1.0, |scale| scale.factor),
        );
        let outcomes = self.pipeline(picks, Some(scale / terms as f32))?;
        let (gradients, own) = self.party.squared_norm();
        self.watch.lap(Phase::Backward);
        let mut squares = own;
        for follower in 1..self.brief.cuts.len() {
            let is_wanted =
                |message: &Message| matches!(message, Message::SquaredNorm { party, .. } if *party == follower);
            let Message::SquaredNorm { value, .. } = self.receive(is_wanted)? else { unreachable!() };
            squares += value;
        }
        let norm = squares.sqrt() / f64::from(scale);
        let update = if norm.is_finite() {
            self.loss_scale.iter_mut().for_each(LossScale::count_step);
            let clipping = self.brief.descent.clip_norm.map_or(1.0, |limit| (limit / (norm + 1e-6)).min(1.0));
            Some(Update { factor: clipping / f64::from(scale), rate, number: self.steps_taken })
        } else {
            if !self.loss_scale.as_mut().is_some_and(LossScale::lower) {
                return Err(self.method.diverged("the gradient is no longer finite"));
            }
            None
        };
        self.tell_all(&Message::Step(update))?;
        if let Some(update) = update {
            self.party.step(gradients, update);
            self.steps_taken += 1;
        }
        self.watch.lap(Phase::Update);
        Ok(outcomes)
    }

    /// Sends the picks round in micro-batches, several at a time. With the `scale` of their loss, they go backward too.
    fn pipeline<'e>(&mut self, picks: &[Pick<'e>], scale: Option<f32>) -> Result<Vec<Outcome<'e>>> {
        let window = self.micro_batches(picks);
        let parts = Vec::from_iter(
            picks.chunks(self.population.settings.batch_size.get().min(picks.len()).div_ceil(window).max(1)),
        );
        let (mut sent, mut returning, mut outcomes) = (VecDeque::new(), VecDeque::new(), Vec::new());
        for (number, part) in parts.iter().enumerate() {
            for next in number + sent.len()..parts.len().min(number + window) {
                let errand = scale.map_or(Errand::Evaluate, |_| {
                    if next + 1 == parts.len() { Errand::TrainLast } else { Errand::Train }
                });
                sent.push_back(self.embed(parts[next], errand)?);
            }
            let (batch, leg) = sent.pop_front().expect("the part was sent");
            outcomes.push(self.score(part, &batch, scale)?);
            activity::advance(part.len());
            returning.extend(scale.map(|_| (batch, leg)));
            while returning.len() > if number + 1 == parts.len() { 0 } else { window } {
                let (batch, leg) = returning.pop_front().expect("one is left");
                let Message::Backward(gradient) = self.receive(|message| matches!(message, Message::Backward(_)))?
                else {
                    unreachable!()
                };
                let gradient = gradient.unpack(self.party.model.precision.kind(), self.party.device);
                drop(self.party.backward(leg, &gradient, &batch.pass(&self.party.weights)));
                self.watch.lap(Phase::Backward);
            }
        }
        Ok(outcomes)
    }

    /// More of them leave the parties less time idle, and shorter ones use a device less well.
    fn micro_batches(&self, picks: &[Pick]) -> usize {
        let (batch, least_tokens) =
            (self.population.settings.batch_size.get(), if self.party.device.is_cuda() { 1024 } else { 128 });
        let tokens: usize = picks.iter().take(batch).map(|pick| pick.example.rows()).sum();
        self.settings.micro_batches.map_or((tokens / least_tokens).clamp(2, 8), usize::from)
    }

    fn embed(&mut self, picks: &[Pick], errand: Errand) -> Result<(Batch, Leg)> {
        let Party { model, device, weights, .. } = &self.party;
        let batch =
            self.learner.collator.batch(&[picks.to_vec()], errand != Errand::Evaluate && model.has_dropout(), *device);
        let leg = self.party.forward(
            0..model.blocks.start + self.brief.cuts[0],
            batch.input.shallow_clone(),
            &batch.pass(weights),
        );
        self.watch.lap(Phase::Forward);
        let activations = match self.settings.embedding_privacy {
            Some(privacy) => Packed::new(&privacy.protect(leg.output(), &mut self.noise), Form::Bits),
            None => Packed::new(leg.output(), self.brief.form([0, 1])),
        };
        let lengths =
            |pick: &Pick| pick.example.sequences().iter().map(|sequence| sequence.tokens.len() as u32).collect();
        self.send(1, &Message::Forward { lengths: picks.iter().map(lengths).collect(), errand, activations })?;
        Ok((batch, leg))
    }

    /// Takes the next micro-batch that comes back through the rest of the model.
    fn score<'e>(&mut self, picks: &[Pick<'e>], batch: &Batch, scale: Option<f32>) -> Result<Outcome<'e>> {
        let Message::Forward { activations, .. } =
            self.receive(|message| matches!(message, Message::Forward { .. }))?
        else {
            unreachable!()
        };
        let (Party { model, device, weights, .. }, last) = (&self.party, self.brief.cuts.len() - 1);
        let input = activations.unpack(model.precision.kind(), *device).set_requires_grad(scale.is_some());
        let (pass, first) = (batch.pass(weights), model.blocks.start + self.brief.cuts[last]);
        // A follower gives every row. If it had the last block, those that the loss reads are taken here.
        let (features, own_pass) = match pass.packing.filter(|_| first == model.blocks.end) {
            Some(packing) => (packing.read_rows(&input), pass.at_read_rows()),
            None => (input.shallow_clone(), batch.pass(weights)),
        };
        let leg = self.party.forward(first..model.body.len(), features, &own_pass);
        self.watch.lap(Phase::Forward);
        let outcome =
            self.learner.conclude(vec![picks.to_vec()], leg.output(), &pass, scale.as_ref().map(std::slice::from_ref));
        if scale.is_some() {
            self.party.finish(leg, &own_pass);
            self.watch.lap(Phase::Backward);
            self.send(last, &Message::Backward(Packed::new(&input.grad(), self.brief.form([0, last]))))?;
        }
        Ok(outcome)
    }

    fn tally(&mut self, sets: &[Vec<&Example>]) -> Result<Vec<Tally>> {
        let picks = sets
            .iter()
            .enumerate()
            .flat_map(|(owner, set)| set.iter().map(move |example| Pick::new(example, None, owner)));
        let _doing = activity::begin("scoring", sets.iter().map(Vec::len).sum());
        let (outcomes, mut tallies) = (
            during(activity::Phase::Evaluation, || self.pipeline(&Vec::from_iter(picks), None))?,
            vec![Tally::default(); sets.len()],
        );
        self.learner.tally(&outcomes, &mut tallies);
        Ok(tallies)
    }

    fn send(&mut self, party: usize, message: &Message) -> Result<()> {
        let bytes = postcard::to_stdvec(message)?;
        self.watch.effort.bytes_sent += bytes.len();
        self.wire.send(party, bytes).map(|()| self.watch.lap(Phase::Send))
    }

    /// Each follower passes it on.
    fn tell_all(&mut self, message: &Message) -> Result<()> {
        self.send(1, message)
    }

    fn receive(&mut self, is_wanted: impl Fn(&Message) -> bool) -> Result<Message> {
        loop {
            if let Some(place) = self.early.iter().position(&is_wanted) {
                self.watch.lap(Phase::Receive);
                return Ok(self.early.remove(place));
            }
            let bytes = self.wire.receive()?;
            self.watch.effort.bytes_received += bytes.len();
            self.early.push(postcard::from_bytes(&bytes)?);
        }
    }
}

impl Rounds for Leader<'_> {
    fn train(&mut self, round: usize) -> Result<Round> {
        let (population, classes) = (self.population, self.learner.model.outputs as u32);
        (self.watch, self.noise) =
            (Stopwatch::start(self.party.device), population.seed.stream(Purpose::EmbeddingPrivacy, [round, 0]));
        self.tell_all(&Message::Begin { round })?;
        let protected = self
            .settings
            .label_privacy
            .map(|privacy| privacy.protect(population.examples_of(0), classes, population.seed));
        let examples = protected.as_ref().map_or_else(|| population.examples_of(0).collect(), Vec::from_iter);
        let _doing =
            activity::begin(format!("round {round}, training"), population.settings.examples_a_round(examples.len()));
        let mut tallies = vec![Tally::default()];
        for (picks, rate) in batches::steps(population.settings, &examples, population.seed, [round, 0], 0)
            .iter()
            .zip(population.rates(round, 0))
        {
            let outcomes = during(activity::Phase::Training, || self.step(picks, rate))
                .map_err(|error| error.context(format!("round {round}")))?;
            self.learner.tally(&outcomes, &mut tallies);
        }
        self.tell_all(&Message::End)?;
        let traffic = Traffic { up: self.watch.effort.bytes_sent, down: self.watch.effort.bytes_received };
        let mut held = self.party.save(round)?;
        self.watch.lap(Phase::Update);
        let mut efforts = vec![self.watch.effort];
        for follower in 1..self.brief.cuts.len() {
            let is_wanted = |message: &Message| matches!(message, Message::Report { party, .. } if *party == follower);
            let Message::Report { effort, files, .. } = self.receive(is_wanted)? else { unreachable!() };
            efforts.push(effort);
            held.extend(files);
        }
        let LossScale { factor, clean_steps } = self.loss_scale.unwrap_or(LossScale { factor: 1.0, clean_steps: 0 });
        self.state.notes.insert(
            PROGRESS.to_owned(),
            Tensor::from_slice(&[self.steps_taken as f64, factor.into(), clean_steps.into()]),
        );
        Ok(Round {
            cohort: self.method.enlist(&population, round),
            tallies,
            discarded: Vec::new(),
            traffic,
            held,
            efforts,
        })
    }

    fn evaluate(&mut self, split: Split) -> Result<Tally> {
        Ok(self.tally(&[self.learner.dataset.examples.get(split).iter().collect()])?.remove(0))
    }

    fn evaluate_clients(&mut self) -> Result<Vec<Tally>> {
        let Population { examples, clients, .. } = self.population;
        let sets = clients.validation.iter().filter(|own| !own.is_empty());
        self.tally(&Vec::from_iter(sets.map(|own| own.iter().map(|&example| &examples[example as usize]).collect())))
    }

    fn state(&self) -> &State {
        &self.state
    }

    fn finish(mut self) -> Result<()> {
        self.tell_all(&Message::Finish).map(|()| self.wire.close())
    }
}
