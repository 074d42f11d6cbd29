//! Results do not depend on how the work is divided.

use crate::common::{Scratch, text_experiment};
use serde_json::{Value, json};

fn pairs() -> Value {
    text_experiment("classification", "bert-example", json!({"text": ["text", "rejected"], "label": "intent"}))
}

fn tags() -> Value {
    text_experiment("tagging", "distilbert-token", json!({"max_length": 20}))
}

fn replies() -> Value {
    text_experiment("lm", "llama-next", json!({"prompt": "text", "response": "chosen"}))
}

fn check_division(scratch: &Scratch, experiment: &Value) {
    let alone = scratch.run(experiment, 1, &["group_size=1"]);
    let several = scratch.run(experiment, 5, &[]);
    for other in [&several, &scratch.run(experiment, 2, &[]), &scratch.run(experiment, 1, &["group_size=5"])] {
        other.assert_agrees_with(&alone);
        assert_eq!(other.metrics()[1]["clients"], alone.metrics()[1]["clients"]);
    }
    scratch.run(experiment, 5, &[]).assert_identical_to(&several);
    // The agreement is of runs that moved, and that dropout moved differently.
    assert!(scratch.run(experiment, 1, &["model.dropout=0"]).distance(&alone) > 1e-4);
}

#[test]
fn ranks_and_groups_agree_on_images() {
    let scratch = Scratch::new();
    check_division(&scratch, &scratch.image_experiment("cnn"));
}

#[test]
fn ranks_and_groups_agree_on_pairs_of_texts_with_momentum_and_clipping() {
    let mut experiment = pairs();
    experiment["partition"]["kind"] = "dirichlet".into();
    experiment["client"]["momentum"] = 0.5.into();
    experiment["client"]["clip_norm"] = 1.into();
    check_division(&Scratch::new(), &experiment);
}

#[test]
fn ranks_and_groups_agree_on_tagging_with_accumulation() {
    let mut experiment = tags();
    experiment["client"]["accumulation"] = 3.into();
    check_division(&Scratch::new(), &experiment);
}

#[test]
fn ranks_and_groups_agree_on_a_language_model_with_lora_and_adamw() {
    let mut experiment = replies();
    experiment["model"]["adapter"] = "lora".into();
    experiment["client"] = json!({"optimizer": {"kind": "adamw", "epsilon": 1e-4}, "lr": 0.01, "batch_size": 4});
    check_division(&Scratch::new(), &experiment);
}

#[test]
fn ranks_and_groups_agree_on_every_algorithm_and_stage() {
    let (scratch, uneven) = (Scratch::new(), ["partition={kind: quantity, alpha: 2, clients: 6}", "rounds=3"]);
    let adapted = ["model.adapter=lora", "client.optimizer={kind: adamw, epsilon: 1e-4}", "client.lr=0.01"];
    for (experiment, sets) in [
        (
            pairs(),
            &[
                "algorithm={kind: fednova, mu: 1}",
                "client.momentum=0.5",
                "client.step_schedule=linear",
                "client.validation=20%",
            ][..],
        ),
        (tags(), &["algorithm=scaffold", "attack=label_flip", "server.optimizer=adam", "client.drop_probability=0.3"]),
        (
            replies(),
            &[&adapted[..], &["algorithm=scaffold", "compression={kind: quantise, bits: 16, error_feedback: true}"]]
                .concat(),
        ),
        (tags(), &["algorithm=fedprox", "attack=alie", "aggregator={kind: trimmed_mean, mixing: true}"]),
        (
            pairs(),
            &["privacy={noise_multiplier: 0.02, clip_norm: 0.1}", "attack={kind: gaussian, fixed: true, clients: 2}"],
        ),
    ] {
        let run = |ranks, group| scratch.run(&experiment, ranks, &[&uneven, sets, &[group]].concat());
        let (alone, several) = (run(1, "group_size=1"), run(3, "group_size=3"));
        several.assert_agrees_with(&alone);
        for (ours, theirs) in several.metrics().iter().zip(alone.metrics()) {
            assert!(
                ["clients", "attackers", "dropped", "bytes_up", "client_accuracy_worst_tenth"]
                    .iter()
                    .all(|key| ours[key] == theirs[key])
            );
        }
    }
}

#[test]
fn messages_in_tiny_pieces_give_the_same_result() {
    let scratch = Scratch::new();
    let mut command = scratch.run_command("pieces", &pairs(), 3, &[]);
    command.env("FEDMPI_PIECE_BYTES", "100");
    scratch.finish("pieces", command).assert_agrees_with(&scratch.run(&pairs(), 3, &[]));
}

#[test]
fn accumulated_batches_equal_one_large_batch() {
    let scratch = Scratch::new();
    let singly = scratch.run(&replies(), 1, &["client.batch_size=1", "client.accumulation=4"]);
    singly.assert_agrees_with(&scratch.run(&replies(), 1, &[]));
}

#[test]
fn holding_only_the_rows_touched_equals_holding_all() {
    let scratch = Scratch::new();
    let adamw = ["client.optimizer={kind: adamw, epsilon: 1e-4}", "client.lr=0.001"];
    let all_rows = scratch.run(&tags(), 1, &[adamw[0], adamw[1], "client.weight_decay=1e-30"]);
    scratch.run(&tags(), 1, &adamw).assert_agrees_with(&all_rows);
}

#[test]
fn weight_decay_reaches_rows_that_no_token_touches() {
    let scratch = Scratch::new();
    let unused_row = |decay| {
        let run = scratch.run(&tags(), 1, &["rounds=1", "client.steps=1", decay]);
        run.weights()["distilbert.embeddings.word_embeddings.weight"][16]
    };
    assert!((unused_row("client.weight_decay=2") / unused_row("client.weight_decay=0") - 0.9).abs() < 1e-6);
}

#[test]
fn max_length_changes_nothing_when_nothing_is_cut() {
    let scratch = Scratch::new();
    let [shorter, longer] = ["data.max_length=120", "data.max_length=160"].map(|set| scratch.run(&pairs(), 1, &[set]));
    shorter.assert_identical_to(&longer);
}

#[test]
fn one_full_batch_step_on_uneven_clients_equals_one_pooled_step() {
    let scratch = Scratch::new();
    let (experiment, whole) = (scratch.image_experiment("mlp"), ["client.batch_size=999", "clients_per_round=all"]);
    let pooled = scratch.run(&experiment, 1, &[whole[0], whole[1], "algorithm=central"]);
    scratch.run(&experiment, 3, &whole).assert_agrees_with(&pooled);
}

#[test]
fn another_seed_gives_another_run() {
    let scratch = Scratch::new();
    assert!(scratch.run(&pairs(), 1, &["seed=1"]).distance(&scratch.run(&pairs(), 1, &[])) > 1e-3);
}

#[test]
fn ranks_and_groups_agree_on_characters_and_on_changed_images() {
    let scratch = Scratch::new();
    let mut characters = text_experiment("lm", "", json!({"max_length": 30, "limit": 24}));
    characters["model"] = json!({"name": "char_lstm"});
    let mut images = scratch.image_experiment("cnn_mnist");
    images["data"]["augment"] = json!(["crop", "flip"]);
    for (experiment, other) in [(characters, "client.lr=0"), (images, "data.augment=[]")] {
        let alone = scratch.run(&experiment, 1, &["group_size=1"]);
        scratch.run(&experiment, 3, &["group_size=5"]).assert_agrees_with(&alone);
        assert!(alone.last("test_accuracy") > 0.0 && scratch.run(&experiment, 1, &[other]).distance(&alone) > 1e-4);
    }
}

#[test]
fn groups_agree_where_only_the_weights_or_only_the_biases_train() {
    let scratch = Scratch::new();
    for (experiment, frozen) in [
        (tags(), "model.frozen=[weight]"),
        (tags(), "model.frozen=[bias]"),
        (scratch.image_experiment("cnn"), "model.frozen=[weight]"),
    ] {
        scratch.run(&experiment, 1, &[frozen, "group_size=5"]).assert_agrees_with(&scratch.run(
            &experiment,
            1,
            &[frozen, "group_size=1"],
        ));
    }
}
