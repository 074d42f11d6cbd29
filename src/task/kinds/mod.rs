//! One file for each task.

mod classification;
mod detection;
mod dpo;
mod language_model;
mod prompted;
mod tagging;

pub use self::classification::Classification;
pub use self::language_model::LanguageModel;
pub use self::tagging::Tagging;
use super::Trainer;
use crate::settings::Registry;

/// The tasks that an experiment may name.
pub fn registry() -> Registry<dyn Trainer> {
    Registry::<dyn Trainer>::empty()
        .with("classification", |task: Classification| Box::new(task))
        .with("detection", |task: detection::Detection| Box::new(task))
        .with("dpo", |task: dpo::Dpo| Box::new(task))
        .with("lm", |task: LanguageModel| Box::new(task))
        .with("prompted_classification", |task: prompted::PromptedClassification| Box::new(task))
        .with("tagging", |task: Tagging| Box::new(task))
}
