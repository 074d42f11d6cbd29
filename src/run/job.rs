//! `fedmpi run`, from the experiment file to the trained model.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::folder::RunFolder;
use super::{Experiment, Override, Record, Registries};
use crate::cluster::{Seat, World};
use crate::data::Split;
use crate::federation::{Federation, Population, Worker};
use crate::model::{Model, Source};
use crate::task::{Dataset, Learner};

/// Hears, on rank 0, how the job goes.
pub trait Observer {
    fn began(&mut self, overview: &Overview);
    fn finished_round(&mut self, record: &Record);
    fn finished(&mut self, model: &Path);
}

pub struct Overview {
    pub rounds: usize,
    pub clients: usize,
    pub clients_per_round: usize,
    pub examples: [(Split, usize); 3],
    pub classes: usize,
    pub trainable_values: usize,
}

pub struct Job<'a> {
    pub file: &'a Path,
    pub overrides: &'a [Override],
    pub output: PathBuf,
    pub registries: &'a Registries,
}

/// What rank 0 reads and works out once, for all ranks.
#[derive(Serialize, Deserialize)]
struct Prepared {
    /// Resolved, as YAML.
    experiment: String,
    source: Source,
    dataset: Dataset,
    partition: Vec<Vec<u32>>,
}

impl Job<'_> {
    /// Every rank calls this. After an error, the caller must end the whole job.
    pub fn run(&self, world: &World, seat: &Seat, observer: &mut dyn Observer) -> Result<()> {
        let Prepared { experiment, source, dataset, partition } = world.share(|| self.prepare())?;
        let mut experiment = Experiment::parse(&experiment, &[])?;
        let trainer = self.registries.tasks.build(&mut experiment.task)?;
        let algorithm = self.registries.algorithms.build(&mut experiment.algorithm)?;
        let model = Model::new(&experiment.model, &source, trainer.head(&dataset.classes), dataset.images.as_ref())?;
        let population = Population {
            examples: dataset.examples.get(Split::Train),
            partition: &partition,
            settings: &experiment.client,
            per_round: experiment.clients_per_round.of(partition.len()),
            seed: experiment.seed,
        };
        let worker = || {
            let learner = Learner::new(&*trainer, &model, &dataset, seat.device());
            Worker::new(learner, population, experiment.group_size, seat.gpu_memory)
        };
        if !world.is_root() {
            let values = Tensor::empty([model.layout.trainable_values()], (Kind::Float, Device::Cpu));
            return Federation::new(world, population, algorithm, Some(worker()?), &values).serve();
        }

        let worker = (world.size() == 1).then(worker).transpose()?;
        let mut federation =
            Federation::new(world, population, algorithm, worker, &model.starting_values(experiment.seed)?);
        let mut folder = RunFolder::create(&self.output, &experiment)?;
        let examples =
            [Split::Train, Split::Validation, Split::Test].map(|split| (split, dataset.examples.get(split).len()));
        observer.began(&Overview {
            rounds: experiment.rounds.get(),
            clients: partition.len(),
            clients_per_round: population.per_round,
            examples,
            classes: dataset.classes.predictable().len(),
            trainable_values: federation.values().numel(),
        });
        for round in 1..=experiment.rounds.get() {
            let began = Instant::now();
            let mut record = Record::new(round, &federation.train(round)?);
            for (split, _) in examples[1..].iter().filter(|(_, count)| *count > 0 && experiment.evaluates(round)) {
                let tally = federation.evaluate(*split)?;
                record.add_scores(*split, tally.loss(), trainer.metrics(&tally, &dataset.classes));
            }
            record.seconds = began.elapsed().as_secs_f64();
            folder.append(&record)?;
            observer.finished_round(&record);
        }
        observer.finished(&folder.write_model(|folder| model.export(federation.values(), folder))?);
        federation.finish()
    }

    fn prepare(&self) -> Result<Prepared> {
        let mut experiment = Experiment::load(self.file, self.overrides)?;
        let trainer = self.registries.tasks.build(&mut experiment.task).context("`task`")?;
        self.registries.algorithms.build(&mut experiment.algorithm).context("`algorithm`")?;
        let source = experiment.model.resolve()?;
        let dataset = trainer.prepare(&mut experiment.data, source.pretrained()?.as_ref(), experiment.seed)?;
        Model::new(&experiment.model, &source, trainer.head(&dataset.classes), dataset.images.as_ref())?;

        let examples = dataset.examples.get(Split::Train).len();
        let partition = experiment.partition.deal(examples, dataset.training_classes().as_deref(), experiment.seed)?;
        let (cohort, clients) = (experiment.clients_per_round.of(partition.len()), partition.len());
        ensure!(cohort <= clients, "`clients_per_round` is {cohort}, but `partition.clients` is only {clients}");
        Ok(Prepared { experiment: experiment.to_yaml()?, source, dataset, partition })
    }
}
