//! Scores, gradients and saved adapters against those of transformers and peft, which `fixtures/make.py` recorded.
//!
//! `FEDMPI_REFERENCES` names another folder of cases, such as those of real checkpoints.

use std::fs;
use std::path::{Path, PathBuf};

use crate::common::reference::{Tensors, beside, distance, gradient_gap, settings_of, tensors_in};
use crate::common::{Scratch, in_repository};
use fedmpi::compute::{Frozen, Plain, Precision, Quantisation, Replicas, Seed, Weights};
use fedmpi::model::{Head, Model, ModelSettings, Sequence, Spread, Stage};
use fedmpi::settings::{Choice, Fraction};
use fedmpi::task::{self, Collator, Content, Dataset, Example, Learner, Pick};
use serde::Deserialize;
use serde_json::Value;
use tch::{Device, Kind, Tensor};

struct Case {
    settings: ModelSettings,
    head: Head,
    examples: Vec<Example>,
    expected: Tensors,
}

impl Case {
    fn read(folder: &Path) -> Self {
        #[derive(Deserialize)]
        struct Description {
            model: ModelSettings,
            head: String,
            sequences: Vec<(Sequence, Vec<u32>)>,
        }
        let Description { mut model, head, sequences } =
            serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
        if model.name == "." {
            model =
                ModelSettings { adapter: model.adapter, ..settings_of(folder.file_name().unwrap().to_str().unwrap()) };
        }
        let classes = ["x", "y", "z"].map(String::from).to_vec();
        Self {
            settings: ModelSettings { dropout: Some(Fraction(0.0)), ..model },
            head: match &*head {
                "example" => Head::Example(classes),
                "token" => Head::Token(classes),
                _ => Head::NextToken,
            },
            examples: sequences
                .into_iter()
                .map(|(sequence, targets)| Example::new(Content::Text(vec![sequence]), targets))
                .collect(),
            expected: tensors_in(&folder.join("expected.safetensors")),
        }
    }

    fn load(&self) -> (Model, Frozen, Tensor) {
        let mut settings = self.settings.clone();
        let source = settings.resolve().unwrap();
        let model = Model::new(&settings, &source, self.head.clone(), None, Seed(0)).unwrap();
        let (values, frozen) = (
            model.starting_values().unwrap(),
            model.frozen_weights(&Spread::new(&model, &[Device::Cpu]), None).unwrap(),
        );
        for (_, mut view, recorded) in beside(&model.layout, &values, &self.expected, "value") {
            recorded.inspect(|value| view.copy_(value));
        }
        (model, frozen, values)
    }

    fn picks(&self, numbers: &[usize]) -> Vec<Pick<'_>> {
        numbers.iter().map(|&number| Pick::new(&self.examples[number], None, 0)).collect()
    }

    fn score_gap(&self) -> f64 {
        let (model, frozen, values) = self.load();
        let batch =
            Collator::Text(model.geometry.clone().unwrap()).batch(&[self.picks(&[0, 1, 2])], false, Device::Cpu);
        let weights = Plain::new(&model.layout, &frozen, &values);
        let pass = batch.pass(&weights);
        let scores = model.head.forward(&model.body.forward(&batch.input, &pass), &pass).get(0);
        assert_eq!(scores.kind(), self.settings.precision.kind());
        distance(&scores.to_kind(Kind::Float), &self.expected["scores"])
    }

    /// The case's batch is the middle client's, between one with fewer tokens and one with more.
    fn gradient_gap(&self, devices: usize) -> f64 {
        let ((model, frozen, values), dataset) = (self.load(), Dataset::default());
        let trainer = task::registry().build(&mut Choice::bare("lm")).unwrap();
        let replicas = Replicas::new(&model.layout, &frozen, &values, 3, None);
        let (active, scale) = (replicas.first(3), 1.0 / self.expected["scores"].size()[0] as f32);
        let mut learner = Learner::new(&*trainer, &model, &dataset, &vec![Device::Cpu; devices]);
        // The loss is then taken in pieces for tokens, and whole for classes of texts.
        learner.most_scores = 100;
        learner.learn(vec![self.picks(&[2]), self.picks(&[0, 1, 2]), self.picks(&[1, 1, 0, 1])], &active, &[scale; 3]);
        gradient_gap(&model.layout, &active.gradients().get(1), &self.expected)
    }
}

fn folders_in(folder: &Path) -> Vec<PathBuf> {
    let folders =
        Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()));
    assert!(!folders.is_empty());
    folders
}

fn shipped(kinds: &[&str]) -> Vec<PathBuf> {
    kinds.iter().flat_map(|kind| folders_in(&in_repository("tests/fixtures").join(kind))).collect()
}

#[test]
fn scores_match_transformers_and_peft() {
    let given = std::env::var_os("FEDMPI_REFERENCES").map(|folder| folders_in(Path::new(&folder)));
    for folder in given.unwrap_or_else(|| shipped(&["models", "adapters"])) {
        let gap = Case::read(&folder).score_gap();
        println!("{}: scores differ by {gap:.1e}", folder.display());
        assert!(gap < 1e-4, "{}", folder.display());
    }
}

#[test]
fn gradients_match_also_with_checkpointing_on_two_devices() {
    for folder in shipped(&["models", "adapters"]) {
        let mut case = Case::read(&folder);
        for devices in [1, 2] {
            case.settings.checkpointing = devices == 2;
            let gap = case.gradient_gap(devices);
            println!("{}: gradients differ by {gap:.1e}", folder.display());
            assert!(gap < 1e-4, "{}", folder.display());
        }
    }
}

#[test]
fn fewer_bits_change_the_results_by_about_their_rounding() {
    for name in ["adapters/gpt2-next.ia3", "adapters/llama-next.prompt", "adapters/bert-token.prefix"] {
        for (precision, quantisation, most) in [
            (Precision::Fp16, None, 0.01),
            (Precision::Bf16, None, 0.08),
            (Precision::Fp32, Some(Quantisation::Int8), 0.08),
        ] {
            let mut case = Case::read(&in_repository("tests/fixtures").join(name));
            (case.settings.precision, case.settings.quantisation) = (precision, quantisation);
            for gap in [case.score_gap(), case.gradient_gap(1)] {
                assert!((most / 1000.0..most).contains(&gap), "{name}, {precision:?}, {quantisation:?}: {gap}");
            }
        }
    }
}

#[test]
fn nf4_gives_the_blocks_matrices_the_values_that_bitsandbytes_gives() {
    let mut case = Case::read(&in_repository("tests/fixtures/adapters/llama-next.rslora"));
    let (_, exact, values) = case.load();
    case.settings.quantisation = Some(Quantisation::Nf4);
    let ((model, frozen, _), recorded) = (case.load(), tensors_in(&in_repository("tests/fixtures/nf4.safetensors")));
    let [exact, found] = [exact, frozen].map(|frozen| Plain::new(&model.layout, &frozen, &values));
    for (param, spec) in model.layout.iter() {
        let expected = recorded.get(&spec.name).map_or_else(|| exact.value(param), Tensor::shallow_clone);
        assert!(distance(&found.value(param), &expected) < 1e-6, "{}", spec.name);
    }
}

#[test]
fn an_adapter_is_saved_as_peft_saved_it() {
    for folder in shipped(&["adapters"]) {
        let (scratch, mut case) = (Scratch::new(), Case::read(&folder));
        let (model, _, values) = case.load();
        model.export(&values, None, &scratch.path("saved")).unwrap();
        let [ours, mut theirs] =
            [&scratch.path("saved"), &folder].map(|folder| tensors_in(&folder.join("adapter_model.safetensors")));
        // Those are the base model's own.
        theirs.retain(|name, _| !name.contains(".base_layer."));
        assert_eq!(ours, theirs, "{}", folder.display());
        let config = |folder: &Path| {
            serde_json::from_slice::<Value>(&fs::read(folder.join("adapter_config.json")).unwrap()).unwrap()
        };
        let (ours, theirs) = (config(&scratch.path("saved")), config(&folder));
        for key in [
            "peft_type",
            "task_type",
            "r",
            "use_rslora",
            "num_virtual_tokens",
            "token_dim",
            "num_layers",
            "fan_in_fan_out",
        ] {
            assert_eq!(ours[key], theirs[key], "{}: {key}", folder.display());
        }
        case.settings = ModelSettings { name: scratch.path("saved").display().to_string(), ..ModelSettings::default() };
        assert!(case.score_gap() < 1e-4);
    }
}

#[test]
fn a_merged_adapter_gives_the_same_scores_from_its_shards() {
    for folder in shipped(&["adapters"]) {
        let (scratch, mut case) = (Scratch::new(), Case::read(&folder));
        let merged = case.load().0.export_merged(&scratch.path("merged"), Precision::Fp32, 6000);
        if ["prefix", "prompt"].contains(&folder.extension().unwrap().to_str().unwrap()) {
            assert!(merged.unwrap_err().to_string().contains("nothing to merge"));
            continue;
        }
        assert!(merged.is_ok() && scratch.path("merged/model-00002.safetensors").exists());
        case.settings =
            ModelSettings { name: scratch.path("merged").display().to_string(), ..ModelSettings::default() };
        assert!(case.score_gap() < 1e-4, "{}", folder.display());
    }
}
