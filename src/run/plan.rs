//! Everything that rank 0 reads and checks before training, once for all ranks.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Experiment, Override, Registries};
use crate::activity;
use crate::data::{Partition, Split};
use crate::federation::{Clients, Method, Population};
use crate::model::{ImageFormat, Model, Source};
use crate::task::{Dataset, Tally, Trainer};

#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// With every default filled in.
    #[serde(with = "as_yaml")]
    pub experiment: Experiment,
    pub source: Source,
    pub dataset: Dataset,
    pub clients: Clients,
    /// The partition as a file that `partition: saved` reads. Only rank 0 has it.
    #[serde(skip)]
    pub partition_file: String,
}

/// The parts that each rank builds from a plan.
pub struct Parts {
    pub trainer: Box<dyn Trainer>,
    pub method: Method,
    pub model: Model,
}

impl Plan {
    /// This downloads the model, if the hub's cache lacks it.
    pub fn new(file: &Path, overrides: &[Override], registries: &Registries) -> Result<Self> {
        let _doing = activity::begin("reading the data", 0);
        let mut experiment = Experiment::load_filled(file, overrides, &registries.tasks)?;
        let trainer = registries.tasks.build(&mut experiment.task).context("`task`")?;
        let source = experiment.model.resolve()?;
        // An algorithm that cannot be built is reported with the rest of the method.
        if let Ok(algorithm) = registries.methods.algorithms.build(&mut experiment.algorithm.clone()) {
            algorithm.fill_in(&mut experiment.client, !source.is_built_in() && experiment.model.adapter.is_none());
        }
        experiment.client.resolve(source.is_built_in(), experiment.model.adapter.is_some())?;
        let roster = experiment.method(&registries.methods, !source.is_pretrained())?.algorithm.roster();
        let start = source.start(&experiment.model)?;
        let mut dataset = trainer.prepare(&mut experiment.data, &start, experiment.seed)?;
        if experiment.privacy.is_some() && start.images.is_none() {
            dataset.images.iter_mut().for_each(ImageFormat::forget_the_data);
        }

        let provenance = std::mem::take(&mut dataset.examples.provenance);
        let partition = experiment.partition.get_or_insert_with(|| Partition::usual_for(&provenance));
        let holdings = partition.deal(&provenance, dataset.training_classes().as_deref(), experiment.seed)?;
        let partition_file = holdings.to_json(&provenance.origins)?;
        let clients =
            Clients::new(holdings.examples, &experiment.client, experiment.clients_per_round, roster, experiment.seed)?;
        if let Some(privacy) = experiment.privacy.filter(|privacy| privacy.delta.0 * clients.train.len() as f64 >= 1.0)
        {
            log::warn!(
                "`privacy.delta` is {}, which would allow one of {} clients' data to be published",
                privacy.delta.0,
                clients.train.len()
            );
        }
        let validates = !dataset.examples.get(Split::Validation).is_empty() && experiment.evaluate_every > 0;
        let metrics = trainer.metrics(&Tally::default(), &dataset.classes).into_iter().map(|(name, _)| name);
        experiment
            .checkpoint
            .check(experiment.rounds, &Vec::from_iter(metrics.chain(["loss"]).filter(|_| validates)))?;

        let plan = Self { experiment, source, dataset, clients, partition_file };
        // Here a fault in the model is told once, and not by whichever rank meets it first.
        let (model, settings) = (plan.parts(registries)?.model, &plan.experiment.model);
        if settings.dropout.is_some_and(|rate| rate.0 > 0.0) && !model.has_dropout() {
            log::warn!("`model.dropout` changes nothing, since {} has no dropout of its own", settings.name);
        }
        Ok(plan)
    }

    pub fn parts(&self, registries: &Registries) -> Result<Parts> {
        let Self { experiment, source, dataset, .. } = self;
        let trainer = registries.tasks.build(&mut experiment.task.clone())?;
        let mut model =
            Model::new(&experiment.model, source, trainer.head(dataset), dataset.images.as_ref(), experiment.seed)?;
        // A prompted classifier's template is no layout.
        model.template = experiment.data.template.clone().filter(|_| experiment.data.label_words.is_none());
        Ok(Parts {
            trainer,
            method: experiment
                .clone()
                .method(&registries.methods, !source.is_pretrained())?
                .fit(&self.population(), &model.layout)?,
            model,
        })
    }

    pub fn population(&self) -> Population<'_> {
        Population {
            examples: self.dataset.examples.get(Split::Train),
            held_out: [Split::Validation, Split::Test].map(|split| self.dataset.examples.get(split).len()),
            clients: &self.clients,
            settings: &self.experiment.client,
            rounds: self.experiment.rounds.get(),
            seed: self.experiment.seed,
        }
    }

    /// Tells the user if a job of this many ranks has more workers than clients for them.
    pub fn warn_of_idle_workers(&self, ranks: usize) {
        let (workers, cohort) = (ranks.saturating_sub(1), self.clients.per_round);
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
