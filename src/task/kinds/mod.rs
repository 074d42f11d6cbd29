//! One file for each task.

mod classification;
mod dpo;
mod language_model;
mod prompted;
mod tagging;

use super::Trainer;
use crate::settings::Registry;

/// The tasks that an experiment may name.
pub fn registry() -> Registry<dyn Trainer> {
    Registry::<dyn Trainer>::empty()
        .with("classification", |task: classification::Classification| Box::new(task))
        .with("dpo", |task: dpo::Dpo| Box::new(task))
        .with("lm", |task: language_model::LanguageModel| Box::new(task))
        .with("prompted_classification", |task: prompted::PromptedClassification| Box::new(task))
        .with("tagging", |task: tagging::Tagging| Box::new(task))
}
