//! The programs in `examples/`, under `mpirun`.

use crate::common::{Scratch, assert_says};

#[test]
fn a_new_task_gets_its_settings_its_loss_and_its_metrics() {
    let scratch = Scratch::with_example("ordinal");
    let experiment = scratch.image_experiment("mlp");
    let plain = scratch.run(&experiment, 3, &[]);
    scratch.run(&experiment, 3, &["task={kind: ordinal, weight: 0}"]).assert_agrees_with(&plain);
    let run = scratch.run(&experiment, 3, &["task=ordinal", "rounds=1", "client.lr=0.002"]);
    assert_says(&run.text("config.yaml"), "weight: 0.5");
    let mistakes = 1.0 - run.last("test_accuracy");
    assert!(mistakes > 0.0 && (mistakes..=3.0 * mistakes).contains(&run.last("test_absolute_error")));
    assert_says(&scratch.output(&["evaluate", "run2"]), "absolute_error");
    assert_says(&scratch.refusal(&experiment, 3, &["task={kind: ordinal, wieght: 1}"]), "did you mean `weight`?");
}

#[test]
fn a_new_aggregator_withstands_an_attack_that_the_mean_does_not() {
    let scratch = Scratch::with_example("clipped_mean");
    let attacked = |set| {
        scratch.run(
            &scratch.image_experiment("mlp"),
            3,
            &["partition=iid", "rounds=6", "attack={kind: sign, scale: 10}", set],
        )
    };
    let [clipped, plain] = ["aggregator=clipped_mean", "aggregator=mean"].map(|set| attacked(set).last("test_loss"));
    assert!(clipped < 1.0 && plain > 4_f64.ln(), "{clipped}, {plain}");
}

#[test]
fn ditto_scores_personal_models_and_carries_them_to_other_ranks() {
    let scratch = Scratch::with_example("ditto");
    let mut experiment = scratch.image_experiment("mlp");
    experiment["partition"] = serde_json::json!({"kind": "classes", "classes": 1, "clients": 8});
    (experiment["client"]["validation"], experiment["rounds"]) = ("25%".into(), 4.into());
    let unbroken = scratch.run(&experiment, 1, &["algorithm=ditto"]);
    unbroken.assert_agrees_with(&scratch.run(&experiment, 1, &[]));
    assert!(unbroken.last("personal_loss_mean") < unbroken.last("client_loss_mean"));
    let legs = [(3, "rounds=2"), (4, "rounds=4")].map(|(ranks, set)| {
        scratch.finish("legs", scratch.run_command("legs", &experiment, ranks, &["algorithm=ditto", set]))
    });
    assert!((legs[1].last("personal_loss_mean") - unbroken.last("personal_loss_mean")).abs() < 1e-5);
}
