//! Having a model continue prompts.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tch::Tensor;

use super::{Trained, spare_gpu_memory};
use crate::activity;
use crate::cluster::Seat;
use crate::compute::{Plain, Seed};
use crate::data::{DataSettings, Remarks, Texts};
use crate::model::{Continuation, GenerationSettings, Generator, Head, Model, Prompt, Spread};
use crate::settings::parse;
use crate::task::{Evaluator, prompts_of, table_of_prompts};

impl Trained {
    /// Those that its run was evaluated with, if any.
    pub fn generation_settings(&self) -> Result<GenerationSettings> {
        self.experiment
            .task
            .settings
            .get("generation")
            .map_or(Ok(GenerationSettings::default()), |settings| parse(settings.clone()))
    }

    /// One continuation for each row of `file`, or else for each of the `typed` prompts. They are laid out as in the
    /// model's run or, without one, by its chat template.
    pub fn generate(
        &self,
        file: Option<&Path>,
        typed: &[String],
        settings: &GenerationSettings,
        seed: Seed,
        seat: &Seat,
    ) -> Result<Vec<Continuation>> {
        settings.check()?;
        let (task, start) = (&self.experiment.task.kind, self.source.start(&self.settings)?);
        ensure!(
            !["classification", "tagging", "detection"].contains(&&**task),
            "the run's task is {task}, so its model writes no text; use `fedmpi evaluate`"
        );
        start.require_transformer("generation")?;
        let model = Model::new(&self.settings, &self.source, Head::NextToken, None, seed)?;
        let (tokenizer, positions) =
            (model.tokenizer()?, model.geometry.as_ref().map_or(0, |geometry| geometry.positions));

        let mut data = DataSettings { max_length: NonZeroUsize::new(positions), ..self.data_for(file) };
        data.prompt = data.prompt.or(data.text.take().map(|Texts(mut fields)| fields.remove(0)));
        // A prompted classifier's template is its `prompt` by now.
        data.template.take_if(|_| data.label_words.is_some());
        if self.run.is_none() && data.prompt.is_none() && start.template.is_none() && tokenizer.has_chat_template() {
            data.template.get_or_insert_with(|| "chat".to_owned());
        }
        let (limit, mut remarks) =
            (positions - settings.max_new_tokens.get().min(positions.div_ceil(2)), Remarks::default());
        let place = || file.map_or("the prompt".into(), |file| file.display().to_string());
        let table = table_of_prompts(&mut data, file, typed).with_context(place)?;
        let prompts = prompts_of(&table, &mut data, &start, limit, &mut remarks).with_context(place)?;
        ensure!(!prompts.is_empty(), "{} has no prompts", place());
        remarks.lines().for_each(|line| log::warn!("{line}"));

        let spread = &Spread::new(&model, &seat.devices());
        let weights = &Plain::new(&model.layout, &model.frozen_weights(spread, None)?, &Tensor::from_slice::<f32>(&[]));
        let (most_bytes, _doing) =
            (Evaluator::cache_bytes(spare_gpu_memory(&model, seat)), activity::begin("generating", prompts.len()));
        let generator = Generator { model: &model, spread, weights, tokenizer: &tokenizer, settings, seed, most_bytes };
        generator.generate(
            &Vec::from_iter(prompts.iter().zip(0..).map(|(tokens, key)| Prompt { tokens, key })),
            activity::advance,
        )
    }
}
