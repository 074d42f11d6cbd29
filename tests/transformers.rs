//! Scores and gradients against those of transformers and peft, which `fixtures/make.py` recorded.
//!
//! `FEDMPI_REFERENCES` names another folder of cases, such as those of real checkpoints.

use std::fs;
use std::path::{Path, PathBuf};

use fedmpi::compute::{Plain, Replicas, Seed};
use fedmpi::model::{Head, Model, ModelSettings, Sequence, Stage};
use fedmpi::settings::{Choice, Fraction};
use fedmpi::task::{self, Collator, Content, Dataset, Example, Learner, Pick};
use safetensors::SafeTensors;
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

#[derive(Deserialize)]
struct Case {
    model: ModelSettings,
    head: String,
    sequences: Vec<(Sequence, Vec<u32>)>,
}

/// The largest difference, relative to the largest expected value where that is above one.
fn distance(found: &Tensor, expected: &Tensor) -> f64 {
    (found - expected).abs().max().double_value(&[]) / expected.abs().max().double_value(&[]).max(1.0)
}

fn check(folder: &Path) {
    let Case { model: mut settings, head, sequences } =
        serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
    let bytes = fs::read(folder.join("expected.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let expected = |name: &str| {
        let view = file.tensor(name).ok()?;
        Some(Tensor::from_data_size(
            view.data(),
            &Vec::from_iter(view.shape().iter().map(|&size| size as i64)),
            Kind::Float,
        ))
    };
    let has_gradients = settings.name == ".";
    if has_gradients {
        settings.name = folder.display().to_string();
    }
    let classes = ["x", "y", "z"].map(String::from).to_vec();
    let head = match &*head {
        "example" => Head::Example(classes),
        "token" => Head::Token(classes),
        _ => Head::NextToken,
    };
    settings.dropout = Some(Fraction(0.0));
    let source = settings.resolve().unwrap();
    let model = Model::new(&settings, &source, head, None, Seed(0)).unwrap();
    let (values, frozen) = (model.starting_values().unwrap(), model.frozen_weights(Device::Cpu).unwrap());
    for (name, mut view) in model.layout.named(&values) {
        expected(&format!("value.{name}")).inspect(|value| view.copy_(value));
    }

    let examples = Vec::from_iter(
        sequences.into_iter().map(|(sequence, targets)| Example { content: Content::Text(vec![sequence]), targets }),
    );
    let picks = |numbers: &[usize]| {
        Vec::from_iter(numbers.iter().map(|&number| Pick { example: &examples[number], key: 0, owner: 0 }))
    };
    let batch = Collator::Text(model.geometry.clone().unwrap()).batch(&[picks(&[0, 1, 2])], false, Device::Cpu);
    let weights = Plain::new(&model.layout, &frozen, &values);
    let pass = batch.pass(&weights);
    let scores = model.head.forward(&model.body.forward(&batch.input, &pass), &pass).get(0);
    let gap = distance(&scores, &expected("scores").unwrap());
    println!("{}: scores differ by {gap:.1e}", folder.display());
    assert!(gap < 1e-4);
    if !has_gradients {
        return;
    }

    // The case's batch is the middle client's, between one with fewer tokens and one with more.
    let dataset = Dataset::default();
    let trainer = task::registry().build(&mut Choice::bare("lm")).unwrap();
    let replicas = Replicas::new(&model.layout, &frozen, &values, 3, None);
    let (active, scale) = (replicas.first(3), 1.0 / scores.size()[0] as f32);
    let group = vec![picks(&[2]), picks(&[0, 1, 2]), picks(&[1, 1, 0, 1])];
    let mut learner = Learner::new(&*trainer, &model, &dataset, Device::Cpu);
    // The loss is then taken in pieces for tokens, and whole for classes of texts.
    learner.most_scores = 100;
    learner.learn(group, &active, &[scale; 3]);
    let gradients = model.layout.named(&active.finish_step().1.get(1));
    assert_eq!(gradients.len(), file.names().iter().filter(|name| name.starts_with("gradient.")).count());
    let gap_of = |(name, found): &(String, Tensor)| {
        let gap = distance(found, &expected(&format!("gradient.{name}")).expect(name));
        assert!(gap < 1e-4, "{name} differs by {gap}");
        gap
    };
    println!("{}: gradients differ by {:.1e}", folder.display(), gradients.iter().map(gap_of).fold(0.0, f64::max));
}

#[test]
fn scores_and_gradients_match_transformers() {
    let shipped = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models");
    let cases = std::env::var_os("FEDMPI_REFERENCES").map_or_else(shipped, PathBuf::from);
    let checked = cases.read_dir().unwrap().map(|entry| check(&entry.unwrap().path())).count();
    assert!(checked > 0);
}
