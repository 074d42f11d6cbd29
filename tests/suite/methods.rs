//! Algorithms, stages and training controls together: limiting cases, what learns, and what is refused.

use crate::common::{Scratch, assert_says, only_error, text_experiment};
use serde_json::{Value, json};

fn tags() -> Value {
    text_experiment("tagging", "distilbert-token", json!({"max_length": 20}))
}

#[test]
fn each_limiting_case_equals_fedavg() {
    let scratch = Scratch::new();
    for (base, cases) in [
        (
            &["client.steps=3", "client.momentum=0.5"][..],
            &[
                &["algorithm={kind: fedprox, mu: 0}"][..],
                &["algorithm=fednova"],
                &["server={lr: 1, momentum: 0}"],
                &["compression={kind: top_k, k: all}"],
                &["compression={kind: quantise, bits: 16}"],
                &["client.schedule={kind: cosine, floor: 0.05}", "client.step_schedule=constant"],
            ][..],
        ),
        (&["rounds=1", "server.weighting=equal"], &[&["algorithm=scaffold"]]),
        (&["client.steps=1"], &[&["algorithm={kind: fedprox, mu: 5}"]]),
        (
            &["partition.clients=1", "clients_per_round=1"],
            &[&["algorithm=scaffold"], &["algorithm=local"], &["algorithm=central"]],
        ),
        (
            &["server.weighting=equal", "clients_per_round=all"],
            &[
                &["aggregator={kind: trimmed_mean, attackers: 0}"],
                &["aggregator={kind: multi_krum, attackers: 0}"],
                &["aggregator={kind: median, attackers: 0, mixing: true}"],
                &["privacy={clip_norm: 1e9, noise_multiplier: 0}"],
                &["selection=by_size"],
                &["selection=in_turn"],
            ],
        ),
    ] {
        let fedavg = scratch.run(&tags(), 1, base);
        for case in cases {
            let distance = scratch.run(&tags(), 1, &[base, case].concat()).distance(&fedavg);
            assert!(distance < 1e-5, "{case:?}: {distance}");
        }
    }
}

#[test]
fn every_pair_of_options_learns_or_is_refused_with_its_reason() {
    let scratch = Scratch::new();
    let mut experiment = scratch.image_experiment("mlp");
    experiment["rounds"] = 12.into();
    experiment["evaluate_every"] = 12.into();
    experiment["partition"] = json!({"kind": "quantity", "alpha": 5, "clients": 6});
    let options = [
        "algorithm=fedprox",
        "algorithm=scaffold",
        "algorithm=fednova",
        "server.optimizer=yogi",
        "aggregator=geometric_median",
        "attack={kind: sign, fixed: true, scale: 0.5}",
        "privacy={noise_multiplier: 0.01}",
        "compression={kind: top_k, k: 5%}",
    ];
    let refused = [
        (1, 4, "cannot protect scaffold: its clients send more than the model's change"),
        (1, 6, "would be false with scaffold"),
        (2, 6, "would be false with fednova"),
        (4, 6, "would be false with a robust `aggregator`"),
    ];
    for (first, second) in
        (0..options.len()).flat_map(|first| (3.max(first + 1)..options.len()).map(move |second| (first, second)))
    {
        let sets = [options[first], options[second]];
        match refused.iter().find(|pair| (pair.0, pair.1) == (first, second)) {
            Some((.., reason)) => assert_says(&scratch.refusal(&experiment, 1, &sets), reason),
            None => assert!(scratch.run(&experiment, 1, &sets).last("test_accuracy") > 0.9, "{sets:?}"),
        }
    }
}

#[test]
fn settings_that_make_no_sense_are_refused_with_the_reason() {
    let (scratch, private) = (Scratch::new(), "privacy.epsilon=5");
    for (sets, expected) in [
        (&["algorithm=fedadam"][..], "fedadam is fedavg with `server: {optimizer: adam}`"),
        (&["algorithm=central", "compression=top_k"], "has no server and no updates to combine, so `compression`"),
        (&["algorithm={kind: local, client: 6}"], "the clients are 0 to 5"),
        (&["algorithm=scaffold", "client.schedule={kind: linear, length: 1}"], "divides by the learning rate"),
        (&["aggregator=krum", "attack={kind: trim, clients: 2}"], "needs 7 clients a round to withstand 2 attackers"),
        (&["aggregator=median", "server.weighting=examples"], "a robust `aggregator` is unweighted"),
        (&["attack={kind: sign, clients: 5}"], "leaves none honest"),
        (&["attack={kind: sign, client: 2}"], "every kind also takes: clients, fixed"),
        (&[private, "selection=uniform"], "the accountant assumes poisson"),
        (&[private, "server.weighting=examples"], "would be false with weights by examples"),
        (&[private, "attack=sign"], "attackers that depend on the other clients"),
        (&["privacy.clip_norm=1"], "give one of `noise_multiplier` and `epsilon`"),
        (&["compression={kind: quantise, bits: 0}"], "expected 1 to 16"),
        (&["client.schedule={kind: cosine, floor: 0.1}"], "is above `client.lr`"),
        (&["model.frozen=[embedings]"], "did you mean `embeddings`?"),
        (&["model.frozen=[weight, bias]"], "leaves nothing to train"),
    ] {
        assert_says(&scratch.refusal(&tags(), 1, sets), expected);
    }
}

#[test]
fn a_robust_rule_outlives_an_attack_that_ends_the_mean() {
    let scratch = Scratch::new();
    let (experiment, attack) =
        (scratch.image_experiment("mlp"), ["attack={kind: gaussian, deviation: 1e39}", "partition=iid", "rounds=8"]);
    assert_says(&only_error(scratch.run_command("mean", &experiment, 1, &attack)), "the attack may have succeeded");
    let run = scratch.run(&experiment, 3, &[&attack[..], &["aggregator=median"]].concat());
    assert!(run.last("test_accuracy") > 0.9 && run.metrics().iter().all(|line| line["discarded"] == line["attackers"]));
}

#[test]
fn clients_drop_out_and_a_round_too_small_for_its_rule_is_given_up() {
    let scratch = Scratch::new();
    let run = scratch.run(
        &scratch.image_experiment("mlp"),
        1,
        &["client.drop_probability=0.3", "rounds=200", "client.steps=1"],
    );
    let count = |line: &Value, key: &str| line[key].as_array().map_or(0, Vec::len);
    assert!((250..350).contains(&run.metrics().iter().map(|line| count(line, "dropped")).sum::<usize>()));
    let sent = |line: &Value, key: &str| line[key].as_u64().unwrap() as usize;
    assert!(
        run.metrics()
            .iter()
            .all(|line| sent(line, "bytes_up") * 5 == sent(line, "bytes_down") * count(line, "clients"))
    );

    let run = scratch.run(
        &scratch.image_experiment("mlp"),
        2,
        &["client.drop_probability=0.3", "rounds=20", "aggregator=krum"],
    );
    assert_says(&run.said, "is given up");
    for pair in run.metrics().windows(2) {
        assert_eq!(count(&pair[1], "clients"), if pair[0]["test_loss"] == pair[1]["test_loss"] { 0 } else { 5 });
    }
}

#[test]
fn frozen_layers_stay_as_they_were_and_are_exported() {
    let scratch = Scratch::new();
    for (experiment, frozen, still) in [
        (tags(), "[embeddings, layer.0]", &["embeddings", "layer.0."][..]),
        (scratch.image_experiment("cnn"), "[0, 2]", &["0.", "2."]),
    ] {
        let (start, run) = (
            scratch.run(&experiment, 1, &["client.lr=0"]).weights(),
            scratch.run(&experiment, 2, &[&format!("model.frozen={frozen}"), "client.weight_decay=0.1"]),
        );
        assert!(run.weights().keys().eq(start.keys()));
        for (name, values) in run.weights() {
            let is_frozen = still.iter().any(|part| name.starts_with(part) || name.contains(&format!(".{part}")));
            assert_eq!(values == start[&name], is_frozen, "{name}");
        }
    }
}

#[test]
fn each_client_is_scored_on_data_that_it_did_not_train_on() {
    let scratch = Scratch::new();
    // Each client has one class, and only the first one trains, so the model knows that class alone.
    let sets = [
        "partition={kind: classes, classes: 1, clients: 12}",
        "data.test=",
        "client.validation=30%",
        "algorithm=local",
    ];
    let run = scratch.run(&scratch.image_experiment("mlp"), 3, &sets);
    assert_eq!(
        ["examples", "client_accuracy_mean", "client_accuracy_worst_tenth"].map(|key| run.last(key)),
        [7.0, 0.25, 0.0]
    );
    assert!(run.last("client_loss_worst_tenth") > run.last("client_loss_mean"));
}
