//! Everything that rank 0 reads and checks before training, once for all ranks.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Experiment, Override, Registries};
use crate::data::Split;
use crate::federation::{Algorithm, Population};
use crate::model::{Model, Source};
use crate::task::{Dataset, Tally, Trainer};

#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// With every default filled in.
    #[serde(with = "as_yaml")]
    pub experiment: Experiment,
    pub source: Source,
    pub dataset: Dataset,
    /// Each client's example numbers.
    pub partition: Vec<Vec<u32>>,
}

/// The parts that each rank builds from a plan.
pub struct Parts {
    pub trainer: Box<dyn Trainer>,
    pub algorithm: Box<dyn Algorithm>,
    pub model: Model,
}

impl Plan {
    /// This downloads the model, if the hub's cache lacks it.
    pub fn new(file: &Path, overrides: &[Override], registries: &Registries) -> Result<Self> {
        let mut experiment = Experiment::load(file, overrides)?;
        let trainer = registries.tasks.build(&mut experiment.task).context("`task`")?;
        registries.algorithms.build(&mut experiment.algorithm).context("`algorithm`")?;
        let source = experiment.model.resolve()?;
        let dataset = trainer.prepare(&mut experiment.data, source.pretrained()?.as_ref(), experiment.seed)?;

        let examples = dataset.examples.get(Split::Train).len();
        let partition = experiment.partition.deal(examples, dataset.training_classes().as_deref(), experiment.seed)?;
        let (cohort, clients) = (experiment.clients_per_round.of(partition.len()), partition.len());
        ensure!(cohort <= clients, "`clients_per_round` is {cohort}, but `partition.clients` is only {clients}");
        experiment.client.check_work(partition.iter().map(Vec::len).max().unwrap_or(0))?;
        let validates = experiment.data.validation.is_some() && experiment.evaluate_every > 0;
        let metrics = trainer.metrics(&Tally::default(), &dataset.classes).into_iter().map(|(name, _)| name);
        experiment
            .checkpoint
            .check(experiment.rounds, &Vec::from_iter(metrics.chain(["loss"]).filter(|_| validates)))?;

        let plan = Self { experiment, source, dataset, partition };
        // Here a fault in the model is told once, and not by whichever rank meets it first.
        plan.parts(registries)?;
        Ok(plan)
    }

    pub fn parts(&self, registries: &Registries) -> Result<Parts> {
        let Self { experiment, source, dataset, .. } = self;
        let trainer = registries.tasks.build(&mut experiment.task.clone())?;
        let model = Model::new(&experiment.model, source, trainer.head(&dataset.classes), dataset.images.as_ref())?;
        Ok(Parts { trainer, algorithm: registries.algorithms.build(&mut experiment.algorithm.clone())?, model })
    }

    pub fn population(&self) -> Population<'_> {
        Population {
            examples: self.dataset.examples.get(Split::Train),
            partition: &self.partition,
            settings: &self.experiment.client,
            per_round: self.experiment.clients_per_round.of(self.partition.len()),
            seed: self.experiment.seed,
        }
    }

    /// Tells the user if a job of this many ranks has more workers than clients for them.
    pub fn warn_of_idle_workers(&self, ranks: usize) {
        let (workers, cohort) = (ranks.saturating_sub(1), self.population().per_round);
        if workers > cohort {
            let (idle, enough) = (workers - cohort, cohort + 1);
            log::warn!(
                "{idle} of {workers} workers will sit idle in training; `clients_per_round` fills {enough} ranks at most"
            );
        }
    }
}

/// Settings need a format that describes itself, and messages between ranks are in one that does not.
mod as_yaml {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    use super::Experiment;

    pub fn serialize<S: Serializer>(experiment: &Experiment, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&experiment.to_yaml().map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Experiment, D::Error> {
        Experiment::parse(&String::deserialize(deserializer)?, &[]).map_err(de::Error::custom)
    }
}
