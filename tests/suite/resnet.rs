//! ResNets, their norms, and folders of images. `fixtures/make_vision.py` wrote the cases.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fedmpi::compute::{Plain, Seed};
use fedmpi::model::{Head, Model, Pass, Spread, Stage};
use serde_json::{Value, json};
use tch::Device;

use crate::common::reference::{distance, settings_of, tensors_in};
use crate::common::{Run, Scratch, assert_says, files_in, in_repository, json_lines, only_error};

fn case(name: &str) -> String {
    in_repository("tests/fixtures/vision").join(name).display().to_string()
}

/// The clients have 5 and 3 images.
fn experiment(scratch: &Scratch, model: &str) -> Value {
    json!({
        "task": "classification", "rounds": 2, "data": {"train": case("squares"), "test": case("squares")}, "model": {"name": case(model)},
        "partition": {"kind": "saved", "file": scratch.write("clients.json", "[[0, 1, 2, 4, 5], [3, 6, 7]]")},
        "client": {"lr": 0.01, "momentum": 0.5, "nesterov": true, "steps": 2}, "server": {"lr": 2},
    })
}

fn statistics(run: &Run) -> BTreeMap<String, Vec<f32>> {
    run.weights().into_iter().filter(|(name, _)| name.contains("running")).collect()
}

#[test]
fn logits_are_those_of_transformers_and_timm() {
    let real =
        std::env::var_os("FEDMPI_REFERENCES").and_then(|folder| Path::new(&folder).join("resnets").read_dir().ok());
    let real = real.into_iter().flatten().map(|entry| entry.unwrap().path().display().to_string());
    for name in [case("basic"), case("bottleneck")].into_iter().chain(real) {
        let (mut settings, recorded) = (settings_of(&name), tensors_in(&Path::new(&name).join("logits.safetensors")));
        let source = settings.resolve().unwrap();
        let start = source.start(&settings).unwrap();
        let model =
            Model::new(&settings, &source, Head::Example(start.classes), start.images.as_ref(), Seed(0)).unwrap();
        let frozen = model.frozen_weights(&Spread::new(&model, &[Device::Cpu]), None).unwrap();
        let weights = Plain::new(&model.layout, &frozen, &model.starting_values().unwrap());
        let pass = Pass::plain(&weights, Device::Cpu);
        let gap = distance(
            &model.head.forward(&model.body.forward(&recorded["pixels"].unsqueeze(0), &pass), &pass),
            &recorded["logits"],
        );
        println!("{name}: {gap:.1e}");
        assert!(gap < 2e-5);
    }
}

#[test]
fn a_checkpoint_learns_as_in_transformers_alone_and_in_uneven_groups() {
    let scratch = Scratch::new();
    let (experiment, expected) = (experiment(&scratch, "basic"), tensors_in(case("basic.safetensors").as_ref()));
    for (ranks, set) in [(1, "group_size=2"), (3, "model.checkpointing=true")] {
        let run = scratch.run(&experiment, ranks, &[set]);
        let saved = tensors_in(&run.folder.join("model/model.safetensors"));
        assert_eq!(saved.len(), expected.len() - 2);
        saved.iter().for_each(|(name, value)| {
            assert!(distance(value, &expected[name]) < 2e-5, "{set} {name} {}", distance(value, &expected[name]))
        });
        assert!((run.last("test_loss") - expected["loss"].double_value(&[])).abs() < 2e-5);
        assert!(
            (scratch.score(&["evaluate", run.folder.to_str().unwrap()], "loss") - run.last("test_loss")).abs() < 2e-6
        );
    }
}

#[test]
fn a_checkpoint_sees_images_of_any_size_as_its_preprocessor_shows_them() {
    let scratch = Scratch::new();
    let run = scratch.run(&experiment(&scratch, "bottleneck"), 1, &["algorithm=decomfl", "client={lr: 0}", "server="]);
    scratch.output(&["evaluate", "run0", &case("images"), "--predictions", "run0/predictions/images.jsonl"]);
    let expected = &tensors_in(case("bottleneck.safetensors").as_ref())["first_losses"];
    for (line, row) in json_lines(&run.text("predictions/images.jsonl")).iter().zip(0..8) {
        // Scaling rounds some pixels the other way. A crop that is off by one changes most losses by a fifth or more.
        assert!(
            (line["loss"].as_f64().unwrap() / expected.double_value(&[row]) - 1.0).abs() < 0.04,
            "{line} {expected}"
        );
    }
}

#[test]
fn a_last_batch_of_one_is_the_same_in_any_group_even_with_one_value_a_channel() {
    let scratch = Scratch::new();
    let mut experiment = experiment(&scratch, "basic");
    experiment["client"] = json!({"lr": 1e-3, "batch_size": 4});
    for set in ["data.image_size=8", "model.norm=group"] {
        let [alone, grouped] = ["group_size=1", "group_size=2"].map(|size| scratch.run(&experiment, 1, &[set, size]));
        grouped.assert_agrees_with(&alone);
        assert_eq!(statistics(&alone).is_empty(), set == "model.norm=group");
        let name = format!("model={{name: {}}}", alone.folder.join("model").display());
        let again = scratch.run(&experiment, 1, &[&name, "client.lr=0", "algorithm=decomfl", "server=", "rounds=1"]);
        assert_eq!(again.last("test_loss"), alone.last("test_loss"));
    }
}

#[test]
fn statistics_pass_no_optimizer_and_no_stage_and_frozen_ones_stay() {
    let scratch = Scratch::new();
    let run = |sets: &[&str]| scratch.run(&experiment(&scratch, "basic"), 1, &[&["rounds=1"], sets].concat());
    let (plain, staged) = (run(&[]), run(&["server={optimizer: adam}", "compression=top_k"]));
    assert!(statistics(&plain) == statistics(&staged) && plain.distance(&staged) > 1e-3);
    let frozen = run(&["model.frozen=[normalization]", "privacy.noise_multiplier=0.1"]);
    let first = tensors_in(case("basic/model.safetensors").as_ref());
    assert!(statistics(&frozen).iter().all(|(name, values)| tch::Tensor::from_slice(values).equal(&first[name])));
    assert_eq!(statistics(&frozen).len(), statistics(&plain).len());
}

#[test]
fn under_fedbn_a_client_keeps_its_norms_whoever_else_trains() {
    let scratch = Scratch::new();
    let mut experiment = experiment(&scratch, "basic");
    (experiment["algorithm"], experiment["client"]["validation"], experiment["rounds"]) =
        ("fedbn".into(), 1.into(), 3.into());
    let whole = scratch.run(&experiment, 1, &[]);
    let legs = [(3, "rounds=2"), (1, "rounds=3")]
        .map(|(ranks, rounds)| scratch.finish("legs", scratch.run_command("legs", &experiment, ranks, &[rounds])));
    legs[1].assert_agrees_with(&whole);
    assert!((legs[1].last("personal_loss_mean") - whole.last("personal_loss_mean")).abs() < 1e-5);
    let shared: usize =
        whole.weights().iter().filter(|(name, _)| !name.contains("normalization")).map(|(_, own)| own.len()).sum();
    assert_eq!([whole.last("bytes_up"), whole.last("bytes_down")], [(2 * 4 * shared) as f64; 2]);

    // With nothing else to train, a client learns what it would alone.
    let only_norms = "model.frozen=[convolution, classifier]";
    let together = scratch.run(&experiment, 1, &[only_norms]);
    let alone = scratch.run(&experiment, 1, &[only_norms, "algorithm={kind: local, client: 1}", "server="]);
    let kept = tensors_in(&together.folder.join("checkpoint/clients/1-private-3.safetensors"));
    let expected = tensors_in(&alone.folder.join("model/model.safetensors"));
    assert!(
        kept.len() == 32 && kept.iter().all(|(name, value)| distance(value, &expected[name]) < 1e-5),
        "{}",
        kept.len()
    );
    assert_says(&scratch.refusal(&experiment, 1, &["model.norm=group"]), "no batch norm for clients to keep");
}

#[test]
fn the_servers_average_is_scored_and_written_and_never_trained_from() {
    let scratch = Scratch::new();
    let experiment = experiment(&scratch, "bottleneck");
    let (plain, averaged) =
        (scratch.run(&experiment, 1, &["checkpoint.keep=[1]"]), scratch.run(&experiment, 3, &["server.average=0.1"]));
    assert!((plain.last("train_loss") - averaged.last("train_loss")).abs() < 1e-5);
    let [first, second, found] = [(&plain, "models/round-1"), (&plain, "model"), (&averaged, "model")]
        .map(|(run, model)| tensors_in(&run.folder.join(model).join("model.safetensors")));
    assert!(found.iter().all(|(name, value)| distance(value, &second[name].lerp(&first[name], 0.1)) < 1e-5));
    assert!((scratch.score(&["evaluate", "run1"], "loss") - averaged.last("test_loss")).abs() < 2e-6);
}

#[test]
fn images_that_are_decoded_as_needed_give_the_same_run_and_a_damaged_one_is_named() {
    let scratch = Scratch::new();
    files_in(case("images").as_ref())
        .iter()
        .for_each(|(name, bytes)| drop(scratch.write(&format!("images/{name}"), bytes)));
    let experiment = json!({
        "task": "classification", "rounds": 2, "model": {"name": "resnet20"}, "partition": {"clients": 2}, "client": {"batch_size": 3},
        "data": {"train": "images", "test": case("images"), "image_size": 12, "augment": ["crop", "flip"]},
    });
    scratch.run(&experiment, 3, &["data.lazy=true"]).assert_identical_to(&scratch.run(&experiment, 3, &[]));
    assert_says(
        &scratch.refusal(&experiment, 1, &["model.norm={kind: group, groups: 3}"]),
        "does not divide a layer's 16 channels",
    );
    assert_says(&scratch.refusal(&experiment, 1, &["model.width=1"]), "are for yolov5");

    let bytes = fs::read(scratch.path("images/warm/2.png")).unwrap();
    scratch.write("images/warm/2.png", &bytes[..bytes.len() / 2]);
    let sets = ["data.lazy=true", &format!("model.name={}", case("basic"))];
    assert_says(&only_error(scratch.run_command("damaged", &experiment, 3, &sets)), "warm/2.png cannot be read");
}
