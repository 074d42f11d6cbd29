//! The commands that use a trained model.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::arguments::DeviceArguments;
use super::say;
use crate::cluster::{Needs, Placement, Request, Seat, World};
use crate::compute::{Precision, Seed};
use crate::data::Name;
use crate::run::{Assessment, Override, Registries, Trained};
use crate::settings::{NonNegative, Positive};

#[derive(Args)]
struct ModelArguments {
    /// A run's folder or one of its models; for generate and export, also any model's folder or Hugging Face id
    run: String,
    /// Override a key of the run's experiment with a YAML value; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<Override>,
}

#[derive(Args)]
pub struct EvaluateArguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Data in the form of the run's own [default: the run's test data]
    file: Option<PathBuf>,
    /// Where to write a JSON line for each example [default: predictions/ in the run's folder]
    #[arg(long, short = 'o', value_name = "FILE")]
    predictions: Option<PathBuf>,
    #[command(flatten)]
    devices: DeviceArguments,
}

#[derive(Args)]
pub struct GenerateArguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Text to continue, which takes the place of the first column in the run's prompt
    #[arg(required_unless_present = "file")]
    prompt: Option<String>,
    /// A prompt on each line, or a table with the run's columns; each gets a JSON line of output
    #[arg(long, short, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// The most tokens to add [default: the run's, or 64]
    #[arg(long, short = 'n', value_name = "COUNT")]
    max_new_tokens: Option<NonZeroUsize>,
    /// Sample at this temperature [default: take the likeliest token]
    #[arg(long, value_parser = bounded::<NonNegative>)]
    temperature: Option<NonNegative>,
    /// Sample among this many tokens, or with 0 among all [default: 50]
    #[arg(long, value_name = "COUNT")]
    top_k: Option<usize>,
    /// Sample among the fewest tokens that have this share of the probability
    #[arg(long, value_name = "SHARE", value_parser = bounded::<Positive>)]
    top_p: Option<Positive>,
    /// Search with this many beams
    #[arg(long, value_name = "COUNT")]
    beams: Option<NonZeroUsize>,
    /// Divide a beam's score by its length to this power [default: 1]
    #[arg(long, value_name = "POWER", allow_negative_numbers = true)]
    length_penalty: Option<f64>,
    /// End before this text, in which \n is a line break; may be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// The most prompts at a time [default: by the device's memory]
    #[arg(long, value_name = "COUNT")]
    batch_size: Option<NonZeroUsize>,
    /// Decides the samples
    #[arg(long, default_value_t)]
    seed: u64,
    #[command(flatten)]
    devices: DeviceArguments,
}

#[derive(Args)]
pub struct ExportArguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The folder to make [default: merged/ in the run's folder]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// The type of the weights that are written
    #[arg(long, value_enum, default_value_t)]
    precision: Precision,
}

impl EvaluateArguments {
    pub fn carry_out(&self, registries: &Registries) -> Result<()> {
        let (seat, model) = (self.devices.seat()?, self.model.open()?);
        let Assessment { examples, metrics, predictions, pictures } =
            model.evaluate(self.file.as_deref(), self.predictions.as_deref(), &seat, registries)?;
        say(format_args!("examples {examples}"));
        metrics.iter().for_each(|(name, value)| say(format_args!("{name} {value:.6}")));
        log::info!("the predictions are in {}", predictions.display());
        pictures.inspect(|folder| log::info!("the pictures are in {}", folder.display()));
        Ok(())
    }
}

impl GenerateArguments {
    pub fn carry_out(&self) -> Result<()> {
        let (seat, model) = (self.devices.seat()?, self.model.open()?);
        let mut settings = model.generation_settings()?;
        settings.max_new_tokens = self.max_new_tokens.unwrap_or(settings.max_new_tokens);
        settings.temperature = self.temperature.or(settings.temperature);
        (settings.top_k, settings.top_p) = (self.top_k.or(settings.top_k), self.top_p.or(settings.top_p));
        settings.beams = self.beams.unwrap_or(settings.beams);
        settings.length_penalty = self.length_penalty.unwrap_or(settings.length_penalty);
        settings.batch_size = self.batch_size.or(settings.batch_size);
        if !self.stop.is_empty() {
            settings.stop = self.stop.iter().map(|stop| Name(stop.replace("\\n", "\n"))).collect();
        }
        let continuations =
            model.generate(self.file.as_deref(), self.prompt.as_slice(), &settings, Seed(self.seed), &seat)?;
        for (row, own) in continuations.iter().enumerate() {
            match self.file {
                Some(_) => say(json!({"row": row, "text": own.text, "tokens": own.tokens})),
                None => say(&own.text),
            }
        }
        Ok(())
    }
}

impl ExportArguments {
    pub fn carry_out(&self) -> Result<()> {
        say(format_args!(
            "the model is in {}",
            self.model.open()?.export(self.output.as_deref(), self.precision)?.display()
        ));
        Ok(())
    }
}

impl ModelArguments {
    fn open(&self) -> Result<Trained> {
        Trained::open(&self.run, &self.overrides)
    }
}

impl DeviceArguments {
    /// Of a process on its own.
    fn seat(&self) -> Result<Seat> {
        let (world, needs) =
            (World::alone()?, Needs { gpus_each: self.gpus_per_worker.get().into(), ..Needs::default() });
        Ok(Placement::agree(&world, self.device, || Ok((Request::Dealt, needs)))?.seat(0).clone())
    }
}

fn bounded<T: TryFrom<f64, Error = String>>(text: &str) -> Result<T, String> {
    text.parse::<f64>().map_err(|error| error.to_string())?.try_into()
}
