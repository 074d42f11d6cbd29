//! Scoring a run's model on a file.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tch::Tensor;

use super::gallery::Gallery;
use super::{Trained, spare_gpu_memory};
use crate::activity;
use crate::cluster::Seat;
use crate::compute::{Frozen, Plain};
use crate::data::Format;
use crate::data::{DataSettings, NO_SPLIT, Split};
use crate::model::{Model, ModelSettings};
use crate::run::identity::{data_contents, model_contents};
use crate::run::{Registries, durable};
use crate::task::{Evaluator, Learner, Metrics, Pick, Reference, Tally, Verdict};

const REFERENCE: &str = "the model that the run started from, which is its reference";

pub struct Assessment {
    pub examples: usize,
    /// The loss, and then the task's own.
    pub metrics: Metrics,
    pub predictions: PathBuf,
    /// The folder of pictures, if the task drew any.
    pub pictures: Option<PathBuf>,
}

impl Trained {
    /// On a file or, without one, on the run's data. Of a whole data set, that is its test split, or else its validation split.
    pub fn evaluate(
        &self,
        file: Option<&Path>,
        predictions: Option<&Path>,
        seat: &Seat,
        registries: &Registries,
    ) -> Result<Assessment> {
        let run = self
            .run
            .as_ref()
            .with_context(|| format!("{} is not a run's folder, and so names no task", self.settings.name))?;
        let (own, seed) = (self.data_for(file), self.experiment.seed);
        let mut data = match file {
            Some(file) => {
                let split = (!file.is_dir() && own.format != Some(Format::Yolo)).then(|| NO_SPLIT.into());
                DataSettings { train: file.to_owned(), test: None, validation: None, split, limit: None, ..own }
            }
            None => own,
        };
        let name = file.map_or(Ok("test".into()), name_of)?;
        let predictions = std::path::absolute(
            predictions.map_or_else(|| run.join(format!("predictions/{name}.jsonl")), Path::to_owned),
        )?;
        ensure!(
            is_free(&predictions),
            "{} is there already, and holds no predictions; name another file for them",
            predictions.display()
        );
        if file.is_none() {
            self.confirm(&data_contents(&data)?)?;
        }

        let trainer = registries.tasks.build(&mut self.experiment.task.clone()).context("`task`")?;
        let dataset = trainer.prepare(&mut data, &self.source.start(&self.settings)?, seed)?;
        let held_out =
            [Split::Test, Split::Validation].into_iter().find(|&split| !dataset.examples.get(split).is_empty());
        let split =
            held_out.or(file.map(|_| Split::Train)).context("the run has no test data; name a file to score")?;
        if split == Split::Validation || split == Split::Test && file.is_some() {
            log::warn!("the {} split is scored", split.name());
        }
        let (examples, origins, devices) =
            (dataset.examples.get(split), dataset.examples.origins(split), seat.devices());
        let mut picks =
            Vec::from_iter(examples.iter().zip(0..).map(|(example, number)| Pick::new(example, None, number)));
        let with_model = |settings: &ModelSettings,
                          act: &mut dyn FnMut(&Learner, &Evaluator, &Frozen) -> Result<()>| {
            let mut settings = ModelSettings { is_final: true, ..settings.clone() };
            let source = settings.resolve()?;
            let model = Model::new(&settings, &source, trainer.head(&dataset), dataset.images.as_ref(), seed)?;
            let learner = Learner::new(&*trainer, &model, &dataset, &devices);
            act(
                &learner,
                &Evaluator::new(&learner, spare_gpu_memory(&model, seat))?,
                &model.frozen_weights(&learner.spread, None)?,
            )
        };
        if trainer.objective().has_pairs() {
            let source = self.experiment.model.clone().resolve();
            source.and_then(|source| self.confirm(&model_contents(&source)?)).context(REFERENCE)?;
            with_model(&self.experiment.model, &mut |learner, evaluator, frozen| {
                Reference::new(learner, frozen)?
                    .inspect(|reference| drop(reference.fill(learner, evaluator, picks.iter_mut().collect())));
                Ok(())
            })
            .context(REFERENCE)?;
        }
        let (mut tally, mut lines) = (Tally::default(), vec![String::new(); picks.len()]);
        let mut gallery = Gallery::beside(&predictions);
        with_model(&self.settings, &mut |learner, evaluator, frozen| {
            let weights = Plain::new(&learner.model.layout, frozen, &Tensor::from_slice::<f32>(&[]));
            let record = |pick: &Pick, verdict: Verdict| {
                let (mut own, origin) = (Tally::default(), origins[pick.owner]);
                [&mut tally, &mut own].into_iter().for_each(|tally| learner.count(pick.example, &verdict, tally));
                let mut line = json!({"row": origin.row});
                origin.part.inspect(|&part| line["part"] = part.into());
                if let Value::Object(described) = trainer.describe(pick.example, &verdict, &dataset.classes) {
                    described.into_iter().for_each(|(key, value)| line[key] = value);
                }
                line["loss"] = (own.loss() as f32).to_string().parse().unwrap_or_default();
                gallery.add(
                    pick.example,
                    origin.row,
                    trainer.illustrate(pick.owner, pick.example, &verdict, &dataset.classes),
                );
                lines[pick.owner] = format!("{line}\n");
            };
            let _doing = activity::begin("scoring", picks.len());
            evaluator.assess(learner, &picks, &weights, record)
        })?;
        std::fs::create_dir_all(predictions.parent().unwrap_or(run))
            .with_context(|| format!("cannot write {}", predictions.display()))?;
        durable::replace_text(&predictions, &lines.concat())?;
        let mut metrics = trainer.metrics(&tally, &dataset.classes);
        metrics.retain(|(_, value)| !value.is_nan());
        metrics.insert(0, ("loss", tally.loss()));
        Ok(Assessment { examples: picks.len(), metrics, predictions, pictures: gallery.finish()? })
    }
}

/// Each split of a data set may have its own folder `images`.
fn name_of(file: &Path) -> Result<String> {
    let path = std::path::absolute(file)?;
    let named = path.parent().filter(|_| path.ends_with("images")).unwrap_or(&path);
    Ok(named.file_stem().unwrap_or_default().to_string_lossy().into_owned())
}

/// Whether there is nothing to lose at the path.
fn is_free(path: &Path) -> bool {
    let Ok(file) = std::fs::File::open(path) else { return !path.exists() };
    let is_prediction = |line: String| {
        serde_json::from_str::<Value>(&line).is_ok_and(|line| line["row"].is_u64() && line.get("loss").is_some())
    };
    BufReader::new(file).lines().next().is_none_or(|line| line.is_ok_and(is_prediction))
}
