//! Chats' tokens, generated tokens and DPO against transformers and TRL, which `fixtures/make_language.py` recorded.
//!
//! `FEDMPI_REFERENCES` names another folder of cases, such as those of real checkpoints.

use std::fs;
use std::path::PathBuf;

use crate::common::reference::{beside, gradient_gap, settings_of, tensors_in};
use crate::common::{Scratch, in_repository, json_lines};
use fedmpi::compute::{Replicas, Seed};
use fedmpi::data::{DataSettings, Split};
use fedmpi::model::{Head, Model, ModelSettings};
use fedmpi::settings::Fraction;
use fedmpi::task::{self, Dataset, Evaluator, Learner, Pick, Reference, Tally, Trainer};
use serde_json::{Value, json};
use tch::Device;

fn folder() -> PathBuf {
    std::env::var_os("FEDMPI_REFERENCES").map_or_else(|| in_repository("tests/fixtures/language"), PathBuf::from)
}

fn cases(kind: &str) -> Vec<Value> {
    let all: Value = serde_json::from_slice(&fs::read(folder().join("cases.json")).unwrap()).unwrap();
    all[kind].as_array().unwrap().clone()
}

fn prepare(task: Value, settings: &mut ModelSettings, rows: &Value, mut data: Value) -> (Box<dyn Trainer>, Dataset) {
    let scratch = Scratch::new();
    data["train"] = json!(scratch.write("rows.json", rows.to_string()));
    let mut data: DataSettings = serde_json::from_value(data).unwrap();
    let trainer = task::registry().build(&mut task.try_into().unwrap()).unwrap();
    let dataset = trainer.prepare(&mut data, &settings.resolve().unwrap().start(settings).unwrap(), Seed(0)).unwrap();
    (trainer, dataset)
}

#[test]
fn a_chat_has_the_tokens_of_transformers_and_a_loss_on_the_assistants() {
    for case in cases("chats") {
        let (scratch, mut settings) = (Scratch::new(), settings_of(case["model"].as_str().unwrap()));
        if let Some(template) = case["template"].as_str() {
            crate::common::files_in(settings.name.as_ref())
                .into_iter()
                .for_each(|(name, bytes)| drop(scratch.write(&name, bytes)));
            scratch.write("tokenizer_config.json", json!({"chat_template": template, "bos_token": "<s>"}).to_string());
            let config = fs::read_to_string(scratch.path("config.json")).unwrap();
            scratch.write(
                "config.json",
                config.replace("\"max_position_embeddings\": 160", "\"max_position_embeddings\": 8192"),
            );
            settings.name = scratch.path("").display().to_string();
        }
        let (_, dataset) = prepare("lm".into(), &mut settings, &case["rows"], json!({"max_length": 8192}));
        let (examples, rows) = (dataset.examples.get(Split::Train), case["rows"].as_array().unwrap());
        assert_eq!(examples.len(), rows.len());
        for (example, row) in examples.iter().zip(rows) {
            let (sequence, expected): (_, Vec<u32>) =
                (&example.sequences()[0], serde_json::from_value(row["tokens"].clone()).unwrap());
            let tokens = [&sequence.tokens[..], &example.targets[example.targets.len() - 1..]].concat();
            // A line break after the last end token teaches nothing.
            assert!(expected.starts_with(&tokens) && expected.len() <= tokens.len() + 1, "{row}: {tokens:?}");
            if let Some(marks) = row["marks"].as_array() {
                assert_eq!(
                    sequence.read,
                    Vec::from_iter((0..).zip(&marks[1..]).filter(|(_, mark)| **mark == 1).map(|(before, _)| before))
                );
            }
        }
    }
}

#[test]
fn greedy_choice_and_beams_give_the_tokens_of_transformers_in_any_batch() {
    for case in cases("generations") {
        let (scratch, ModelSettings { name, base, .. }) =
            (Scratch::new(), settings_of(case["model"].as_str().unwrap()));
        let prompts = case["prompts"].as_array().unwrap().iter().map(|prompt| json!({"prompt": prompt}));
        scratch.write("prompts.json", Value::from_iter(prompts).to_string());
        let base = format!("--set=model.base={}", base.unwrap_or_default());
        for batch in ["--batch-size=100", "--batch-size=4"] {
            let mut arguments = vec!["generate", &name, "--file", "prompts.json", &base, batch];
            arguments.extend(case["arguments"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap()));
            let tokens: Value =
                json_lines(&scratch.output(&arguments)).iter().map(|line| line["tokens"].clone()).collect();
            assert_eq!(tokens, case["tokens"], "{arguments:?}");
        }
    }
}

#[test]
fn dpo_has_the_loss_and_the_gradient_of_trl() {
    for case in cases("pairs") {
        let name = case["model"].as_str().unwrap();
        let mut settings = ModelSettings { dropout: Some(Fraction(0.0)), ..settings_of(name) };
        let (trainer, dataset) = prepare(json!({"kind": "dpo", "beta": 0.3}), &mut settings, &case["rows"], json!({}));
        let source = settings.resolve().unwrap();
        let model = Model::new(&settings, &source, Head::NextToken, None, Seed(0)).unwrap();
        let mut learner = Learner::new(&*trainer, &model, &dataset, &[Device::Cpu]);
        learner.most_scores = 5000;
        let (frozen, values) = (model.frozen_weights(&learner.spread, None).unwrap(), model.starting_values().unwrap());
        let recorded = tensors_in(&folder().join(format!("dpo.{name}.safetensors")));
        beside(&model.layout, &values, &recorded, "value")
            .into_iter()
            .for_each(|(_, mut view, moved)| view.copy_(&moved.unwrap()));

        // The case's batch is the second client's.
        let examples = dataset.examples.get(Split::Train);
        let mut group = [&examples[1..3], examples]
            .map(|own| Vec::from_iter(own.iter().map(|example| Pick::new(example, None, own.len() / 4))));
        let reference = Reference::new(&learner, &frozen).unwrap().unwrap();
        assert_eq!(
            reference
                .fill(&learner, &Evaluator::new(&learner, None).unwrap(), group.iter_mut().flatten().collect())
                .len(),
            4
        );
        let (replicas, mut tallies) =
            (Replicas::new(&model.layout, &frozen, &values, 2, None), vec![Tally::default(); 2]);
        let active = replicas.first(2);
        learner.tally(&[learner.learn(group.to_vec(), &active, &[0.5, 0.25])], &mut tallies);
        for (metric, found) in
            trainer.metrics(&tallies[1], &dataset.classes).into_iter().chain([("loss", tallies[1].loss())])
        {
            assert!((found - case["scores"][metric].as_f64().unwrap()).abs() < 1e-4, "{name}: {metric} is {found}");
        }
        let gap = gradient_gap(&model.layout, &active.gradients().get(1), &recorded);
        println!("{name}: gradients differ by {gap:.1e}");
        assert!(gap < 1e-4);
    }
}

#[test]
fn a_batch_computes_what_its_texts_start_with_once_for_the_gradient_of_each_alone() {
    let rows =
        ["play some jazz", "play some rock", "stop", "play"].map(|text| json!({"asked": text, "response": "done"}));
    for (name, adapter) in [("mistral-next", None), ("llama-next", Some("prefix")), ("gpt2-next", Some("prompt"))] {
        let adapter = adapter.map(|kind| serde_json::from_value(json!({kind: {}})).unwrap());
        let mut settings = ModelSettings { dropout: Some(Fraction(0.0)), adapter, ..settings_of(name) };
        let (trainer, dataset) =
            prepare("lm".into(), &mut settings, &json!(rows), json!({"prompt": "do as i say: {asked}"}));
        let source = settings.resolve().unwrap();
        let model = Model::new(&settings, &source, Head::NextToken, None, Seed(0)).unwrap();
        let learner = Learner::new(&*trainer, &model, &dataset, &[Device::Cpu]);
        let (frozen, values) = (model.frozen_weights(&learner.spread, None).unwrap(), model.starting_values().unwrap());
        let picks =
            Vec::from_iter(dataset.examples.get(Split::Train).iter().map(|example| Pick::new(example, None, 0)));
        let [shared, apart] = [false, true]
            .map(|drops| learner.collator.batch(std::slice::from_ref(&picks), drops, Device::Cpu).input.numel());
        assert!(shared + 3 * 4 <= apart, "{name}: {shared} rows of {apart}");
        let [together, alone] = [picks.len(), 1].map(|size| {
            let active = Replicas::new(&model.layout, &frozen, &values, 1, None).first(1);
            picks.chunks(size).for_each(|batch| drop(learner.learn(vec![batch.to_vec()], &active, &[1.0])));
            active.gradients().copy()
        });
        let (gap, largest) = ((&together - &alone).abs().max(), alone.abs().max().double_value(&[]));
        assert!(gap.double_value(&[]) < 1e-5 * largest, "{name}: {gap} of {largest}");
    }
}
