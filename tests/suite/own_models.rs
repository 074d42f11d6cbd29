//! TorchScript modules, and pretrained models in older forms. `fixtures/make_formats.py` wrote the modules.

use std::fs;

use crate::common::reference::{distance, tensors_in};
use crate::common::{Scratch, assert_says, fixture, in_repository, text_experiment};
use fedmpi::compute::Script;
use serde_json::{Value, json};

fn script(name: &str) -> String {
    in_repository("tests/fixtures/scripts").join(name).display().to_string()
}

fn of_text(task: &str, module: &str, fields: Value) -> Value {
    let mut experiment = text_experiment(task, "", fields);
    experiment["model"] = json!({"name": script(module), "tokenizer": fixture("gpt2-next")});
    experiment
}

#[test]
fn a_module_with_batch_norm_trains_as_in_pytorch_and_is_written_back() {
    let (scratch, expected) = (Scratch::new(), tensors_in(script("numbers.safetensors").as_ref()));
    let experiment = json!({
        "task": "classification", "rounds": 2, "data": {"train": script("numbers.csv"), "test": script("numbers.csv")},
        "model": {"name": script("numbers.pt")}, "partition": {"kind": "natural", "column": "site"},
        "client": {"lr": 0.1, "weight_decay": 0.1, "steps": 2}, "server": {"lr": 2},
    });
    for ranks in [1, 3] {
        let run = scratch.run(&experiment, ranks, &[]);
        let (module, saved) = (
            Script::load(&run.folder.join("model/model.pt")).unwrap(),
            tensors_in(&run.folder.join("model/model.safetensors")),
        );
        assert_eq!(module.buffers()[2].1.kind(), tch::Kind::Int64);
        for (name, value) in module.parameters().into_iter().chain(module.buffers()) {
            assert!(distance(&value, &expected[&name]) < 1e-5 && distance(&saved[&name], &value) == 0.0, "{name}");
        }
        assert!((run.last("test_loss") - expected["loss"].double_value(&[])).abs() < 1e-5);
        assert_says(
            &scratch.output(&["evaluate", run.folder.to_str().unwrap()]),
            &format!("loss {:.6}", run.last("test_loss")),
        );
    }
    // Each client's last batch has one row.
    assert!(scratch.run(&experiment, 1, &["client={batch_size: 2}"]).last("test_loss").is_finite());
    assert_says(&scratch.refusal(&experiment, 1, &["privacy.noise_multiplier=1"]), "batch norm's statistics");
}

#[test]
fn a_module_trains_under_every_algorithm_on_any_ranks_and_across_jobs() {
    let scratch = Scratch::new();
    let mut experiment = scratch.image_experiment(&script("images.pt"));
    (experiment["rounds"], experiment["client"]["lr"]) = (3.into(), 0.01.into());
    let before = scratch.run(&experiment, 1, &["algorithm=decomfl", "client.lr=0"]).last("test_loss");
    for set in [
        "algorithm=fedprox",
        "algorithm=scaffold",
        "algorithm=fednova",
        "algorithm=central",
        "algorithm=decomfl",
        "aggregator=median",
    ] {
        let alone = scratch.run(&experiment, 1, &[set]);
        assert!(alone.last("test_loss") < before, "{set}");
        let legs = [(3, "rounds=2"), (2, "rounds=3")]
            .map(|(ranks, rounds)| scratch.finish(set, scratch.run_command(set, &experiment, ranks, &[set, rounds])));
        assert!((legs[1].last("test_loss") - alone.last("test_loss")).abs() < 1e-4, "{set}");
    }
}

#[test]
fn a_module_of_text_trains_its_lstm_and_its_tied_weights() {
    for experiment in
        [of_text("classification", "classifier.pt", json!({})), of_text("lm", "tied.pt", json!({"text": "chosen"}))]
    {
        let scratch = Scratch::new();
        let [still, run] = ["client.lr=0", "client.lr=0.2"].map(|set| scratch.run(&experiment, 1, &[set]));
        let weights = |run: &crate::common::Run| tensors_in(&run.folder.join("model/model.safetensors"));
        assert!(weights(&run).iter().all(|(name, value)| distance(value, &weights(&still)[name]) > 0.0));
        assert!(run.last("test_loss") < still.last("test_loss"));
        scratch.run(&experiment, 3, &["client.lr=0.2"]).assert_agrees_with(&run);
        let again = scratch.run(&experiment, 1, &["model={name: run1/model}", "client.lr=0"]);
        assert_eq!(again.last("test_loss"), run.last("test_loss"));
    }
}

#[test]
fn a_module_that_does_not_fit_is_refused_with_the_reason() {
    let scratch = Scratch::new();
    scratch.write("state.pt", "not a module");
    for (name, set, expected) in [
        ("state.pt", "seed=0", "`torch.jit.script(model).save(FILE)`"),
        ("absent.pt", "seed=0", "cannot read"),
        (&script("numbers.pt"), "seed=0", "fails on an input of [2, 1, 8, 8]"),
        (
            &script("images.pt"),
            "data.labels=[0, 1, 2, 3, 4]",
            "gives [2, 4] for an input of [2, 1, 8, 8], and the task needs [2, 5]",
        ),
        (&script("images.pt"), "model.adapter=lora", "cannot reach into a TorchScript module"),
    ] {
        assert_says(&scratch.refusal(&scratch.image_experiment(name), 1, &[set]), expected);
    }
    let mismatched = scratch.run_command("late", &of_text("tagging", "classifier.pt", json!({})), 3, &[]);
    assert_says(&crate::common::only_error(mismatched), "and the task needs");
}

#[test]
fn a_list_of_word_pieces_is_a_tokenizer_and_pickled_weights_get_advice() {
    let scratch = Scratch::new();
    scratch.write("old/config.json", fs::read(fixture("bert-example").join("config.json")).unwrap());
    scratch.write("old/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\nplay\n##ing\ncafe\n,\n");
    scratch.write("old/pytorch_model.bin", "");
    let experiment = text_experiment("classification", "", json!({}));
    assert_says(
        &scratch.refusal(&experiment, 1, &["model.name=old"]),
        "pickled weights such as pytorch_model.bin are not read",
    );
    scratch.write("old/model.safetensors", fs::read(fixture("bert-example").join("model.safetensors")).unwrap());
    let written = tokenizers::Tokenizer::from_file(
        scratch.run(&experiment, 1, &["model.name=old"]).folder.join("model/tokenizer.json"),
    )
    .unwrap();
    let pair = written.encode(("Playing, CAFÉ", "jazz"), true).unwrap();
    assert_eq!((pair.get_ids(), pair.get_type_ids()), (&[2, 4, 5, 7, 6, 3, 1, 3][..], &[0, 0, 0, 0, 0, 0, 1, 1][..]));
}
