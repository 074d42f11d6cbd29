//! The experiment file.

use std::num::NonZeroUsize;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::overrides::{self, Override};
use super::saving::CheckpointSettings;
use crate::compute::Seed;
use crate::data::{DataSettings, HeldOut, Partition, hub};
use crate::federation::stages::{Compression, PrivacySettings, aggregators};
use crate::federation::{ClientSettings, Kinds, Method, MethodSettings, Selection, ServerSettings};
use crate::model::ModelSettings;
use crate::settings::Registry;
use crate::settings::parse_yaml;
use crate::settings::{self, Amount, Choice, choice};
use crate::task::Trainer;

/// An experiment of fedmpi.
// Each part's settings are defined beside that part.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Experiment {
    /// What the model learns.
    pub task: Choice,
    /// Decides all that is random.
    #[serde(default)]
    pub seed: Seed,
    /// How many there are.
    #[serde(default = "usual_rounds")]
    pub rounds: NonZeroUsize,
    /// The size of a cohort.
    #[serde(default)]
    pub clients_per_round: Amount,
    /// How a cohort is drawn. Without a value: uniform, or poisson under `privacy`.
    #[serde(default, with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Selection>>")]
    pub selection: Option<Selection>,
    /// Rounds between evaluations. The last round is always evaluated, unless this is zero.
    #[serde(default = "every_round")]
    pub evaluate_every: usize,
    /// The most clients that a worker trains in one pass. If not given, it follows from the device.
    pub group_size: Option<NonZeroUsize>,
    /// The files, and the fields to take from them.
    pub data: DataSettings,
    /// How the training examples are dealt to clients. Without a value: the data's own clients, or else iid.
    #[serde(default, with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Partition>>")]
    pub partition: Option<Partition>,
    /// What is trained.
    pub model: ModelSettings,
    /// How each client trains.
    #[serde(default)]
    pub client: ClientSettings,
    /// What clients and the server do in a round.
    #[serde(default = "usual_algorithm")]
    pub algorithm: Choice,
    /// How the clients' combined change moves the model.
    #[serde(default)]
    pub server: ServerSettings,
    /// How updates are combined.
    #[serde(default = "usual_aggregator")]
    pub aggregator: Choice,
    /// What Byzantine clients do.
    pub attack: Option<Choice>,
    /// Differential privacy for whole clients.
    pub privacy: Option<PrivacySettings>,
    /// Sending less than the whole update.
    #[serde(default, with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Compression>>")]
    pub compression: Option<Compression>,
    /// When to save, and which models to keep.
    #[serde(default)]
    pub checkpoint: CheckpointSettings,
}

fn usual_rounds() -> NonZeroUsize {
    NonZeroUsize::new(10).expect("ten is not zero")
}

fn every_round() -> usize {
    1
}

fn usual_algorithm() -> Choice {
    Choice::bare("fedavg")
}

fn usual_aggregator() -> Choice {
    Choice::bare(aggregators::MEAN)
}

impl Experiment {
    /// Paths in the file are relative to the file, and paths in overrides to the working folder.
    pub fn load(file: &Path, overrides: &[Override]) -> Result<Self> {
        Self::load_filled(file, overrides, &Registry::empty())
    }

    /// As [`Self::load`], with the defaults of its task, if that is among these.
    pub fn load_filled(file: &Path, overrides: &[Override], tasks: &Registry<dyn Trainer>) -> Result<Self> {
        let text = settings::read_text(file)?;
        let place = || format!("{}{}", file.display(), if overrides.is_empty() { "" } else { " with --set" });
        let mut experiment = Self::parse_filled(&text, overrides, tasks).with_context(place)?;
        let folder = path::absolute(file)?.parent().map(Path::to_owned).unwrap_or_default();
        let anchored = |key: &str, path: &Path| -> PathBuf {
            if path.starts_with(hub::SCHEME) {
                return path.to_owned();
            }
            let base = overrides.iter().rfind(|set| set.gives(key)).map_or(&folder, |set| &set.folder);
            let path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => base.join(path),
            };
            // Only the folder is made canonical: a link's own name may be what gives its format.
            let tidy = path.parent().and_then(|folder| folder.canonicalize().ok()).zip(path.file_name());
            tidy.map_or_else(|| path::absolute(&path).unwrap_or(path.clone()), |(folder, name)| folder.join(name))
        };

        let Self { data, model, partition, .. } = &mut experiment;
        if let Some(partition) = partition {
            partition.file().into_iter().for_each(|file| *file = anchored("partition.file", file));
            partition.inform(data);
        }
        data.train = anchored("data.train", &data.train);
        for (key, held_out) in [("data.test", &mut data.test), ("data.validation", &mut data.validation)] {
            if let Some(HeldOut::File(path)) = held_out {
                *path = anchored(key, path);
            }
        }
        let is_script = model.names_script();
        let own = (!model.names_built_in()).then_some(("model.name", &mut model.name));
        let others = [("model.base", &mut model.base), ("model.tokenizer", &mut model.tokenizer)];
        for (key, name) in
            own.into_iter().chain(others.into_iter().filter_map(|(key, name)| Some((key, name.as_mut()?))))
        {
            let as_folder = anchored(key, Path::new(name));
            if as_folder.exists()
                || key == "model.name" && is_script
                || name.starts_with(['.', '~'])
                || name.matches('/').count() > 1
            {
                *name = as_folder.to_string_lossy().into_owned();
            }
        }
        Ok(experiment)
    }

    pub fn parse(text: &str, overrides: &[Override]) -> Result<Self> {
        Self::parse_filled(text, overrides, &Registry::empty())
    }

    fn parse_filled(text: &str, overrides: &[Override], tasks: &Registry<dyn Trainer>) -> Result<Self> {
        let mut tree = parse_yaml(text)?;
        ensure!(
            tree.is_object(),
            "an experiment needs at least `task`, `data.train` and `model.name`, as `key: value` lines"
        );
        overrides::apply(&mut tree, overrides)?;
        drop_nulls(&mut tree);
        if let Some(partition) = tree.get_mut("partition").and_then(Value::as_object_mut) {
            partition.entry("kind").or_insert("iid".into());
        }
        if let Some(task) =
            Choice::try_from(tree["task"].clone()).ok().and_then(|mut choice| tasks.build(&mut choice).ok())
        {
            task.fill_in(&mut tree);
        }
        settings::parse(tree)
    }

    /// The settings that have a value, as a tree.
    pub fn tree(&self) -> Result<Value> {
        let mut tree = serde_json::to_value(self)?;
        drop_nulls(&mut tree);
        Ok(tree)
    }

    pub fn to_yaml(&self) -> Result<String> {
        Ok(serde_yaml::to_string(&self.tree()?)?)
    }

    /// This fills in the defaults of the method's keys.
    pub fn method(&mut self, kinds: &Kinds, starts_at_random: bool) -> Result<Method> {
        let Self { algorithm, selection, server, aggregator, attack, privacy, compression, client, .. } = self;
        let (attack, privacy, compression) = (attack.as_mut(), *privacy, *compression);
        Method::new(
            MethodSettings {
                algorithm,
                selection,
                server,
                aggregator,
                attack,
                privacy,
                compression,
                client,
                starts_at_random,
            },
            kinds,
        )
    }

    /// Why the rounds already run would have been others in a longer run, if so.
    pub fn obstacle_to_extension(&self) -> Option<&'static str> {
        let is_scheduled = self.client.schedule.is_some_and(|schedule| schedule.depends_on_count());
        let is_budgeted = self.privacy.is_some_and(|privacy| privacy.epsilon.is_some());
        (is_scheduled.then_some("`client.schedule` spans the rounds, as it has no `length`"))
            .or(is_budgeted.then_some("`privacy.epsilon` is spread over the rounds"))
    }

    pub fn evaluates(&self, round: usize) -> bool {
        self.evaluate_every > 0 && (round.is_multiple_of(self.evaluate_every) || round == self.rounds.get())
    }
}

/// A key with no value is as good as absent.
fn drop_nulls(tree: &mut Value) {
    if let Value::Object(entries) = tree {
        entries.retain(|_, value| !value.is_null());
        entries.values_mut().for_each(drop_nulls);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const LEAST: &str = "task: classification\ndata: {train: a.csv}\nmodel: {name: org/model}\n";

    fn parse(more: &str, sets: &[&str]) -> Result<Value, String> {
        let overrides: Vec<Override> = sets.iter().map(|set| set.parse().unwrap()).collect();
        Experiment::parse(&format!("{LEAST}{more}"), &overrides)
            .and_then(|mut experiment| {
                experiment.client.resolve(false, experiment.model.adapter.is_some()).and(experiment.tree())
            })
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_resolved_experiment_reads_back_as_itself() {
        let tree =
            parse("partition: dirichlet\nclients_per_round: 10%", &["model.adapter=lora", "data.test=5%"]).unwrap();
        assert_eq!(tree["partition"], json!({"kind": "dirichlet", "clients": 10, "alpha": 0.5}));
        assert_eq!(tree["client"]["lr"], 3e-4);
        assert_eq!(Experiment::parse(&serde_yaml::to_string(&tree).unwrap(), &[]).unwrap().tree().unwrap(), tree);
    }

    #[test]
    fn mistakes_name_the_key_and_the_nearest_known_one() {
        for (more, expected) in [
            ("round: 3", "unknown key `round`; did you mean `rounds`?"),
            ("client: {batchsize: 3}", "unknown key `batchsize`; did you mean `batch_size`?"),
            ("partition: {kind: dirichlet, alfa: 1}", "`partition.alfa`: unknown key `alfa`; did you mean `alpha`?"),
            ("partition: dirichelt", "`partition`: unknown kind `dirichelt`; did you mean `dirichlet`?"),
            ("partition: {kind: dirichlet, alpha: 0}", "`partition.alpha`: found 0, expected a number above 0"),
            ("client: {batch_size: 0}", "`client.batch_size`: found integer `0`, expected a whole number above 0"),
            ("client: {lr: .nan}", "numbers must be finite"),
            ("client: {epochs: 1, steps: 2}", "give `epochs` or `steps`, not both"),
            ("clients_per_round: 0.1", "a percentage such as 10%"),
            ("rounds: 1\nrounds: 2", "duplicate entry"),
        ] {
            let error = parse(more, &[]).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_new_kind_drops_the_old_kinds_settings_in_any_order() {
        let file =
            "partition: {kind: dirichlet, alpha: 0.1, clients: 7}\nclient: {optimizer: {kind: adamw, epsilon: 1}}";
        for set in ["partition=iid", "partition.kind=iid"] {
            assert_eq!(parse(file, &[set]).unwrap()["partition"], json!({"kind": "iid", "clients": 7}));
        }
        assert_eq!(parse(file, &["partition.kind=dirichlet"]).unwrap()["partition"]["alpha"], 0.1);
        assert_eq!(parse(file, &["client.optimizer=sgd"]).unwrap()["client"]["optimizer"], "sgd");
        let tree = parse("partition: iid", &["partition.alpha=2", "partition.kind=dirichlet"]).unwrap();
        assert_eq!(tree["partition"], json!({"kind": "dirichlet", "clients": 10, "alpha": 2.0}));
    }

    #[test]
    fn overrides_reach_keys_that_the_file_leaves_out() {
        assert_eq!(parse("", &["partition.clients=3"]).unwrap()["partition"], json!({"kind": "iid", "clients": 3}));
        let client = &parse("client: {epochs: 2}", &["client.steps=5"]).unwrap()["client"];
        assert_eq!((&client["epochs"], &client["steps"]), (&Value::Null, &json!(5)));
    }
}
