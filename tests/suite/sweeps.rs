//! Sweeps: in one job, side by side, in shares, and after an interruption.

use std::fs;

use crate::common::job::Job;
use crate::common::{Run, Scratch, assert_says, only_error};
use serde_json::{Value, json};

fn prepared(mut sweep: Value) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("plans/base.yaml", scratch.image_experiment("mlp").to_string());
    sweep["experiment"] = "base.yaml".into();
    scratch.write("plans/study.yaml", sweep.to_string());
    scratch
}

fn sweep(scratch: &Scratch, ranks: usize, flags: &[&str]) -> Run {
    scratch.finish("runs/study", scratch.command(ranks, &[&["sweep", "plans/study.yaml"], flags].concat()))
}

fn run_of(scratch: &Scratch, name: &str) -> Run {
    Run { folder: scratch.path("runs/study").join(name), said: String::new() }
}

#[test]
fn each_point_is_the_run_that_its_overrides_give_on_any_teams_of_ranks() {
    let study = json!({
        "set": {"rounds": 3, "data.train": "../images-idx3-ubyte"}, "seeds": [4, 7],
        "list": [{"algorithm": "scaffold"}, {"algorithm": "fedavg"}], "grid": {"partition.alpha": [0.1, 1]},
        "exclude": [{"algorithm": "fedavg", "partition.alpha": 1.0}],
    });
    for (ranks, flags, teams) in [
        (1, &[][..], "1 at a time on 1"),
        (3, &[], "3 at a time on 1"),
        (5, &["--ranks-per-run", "2"], "2 at a time on 2"),
    ] {
        let scratch = prepared(study.clone());
        let done = sweep(&scratch, ranks, flags);
        assert_says(&done.said, &format!("6 to do, {teams}"));
        assert_eq!(done.text("report/table.md").matches("| 2 of 2 |").count(), 3);
        let alone = scratch.run(
            &scratch.image_experiment("mlp"),
            1,
            &["rounds=3", "algorithm=scaffold", "partition.alpha=1", "seed=7"],
        );
        run_of(&scratch, "algorithm=scaffold,partition.alpha=1/seed-7").assert_agrees_with(&alone);
    }
}

#[test]
fn a_run_that_diverges_is_recorded_and_not_tried_again() {
    for flags in [&[][..], &["--ranks-per-run", "3"]] {
        let scratch = prepared(json!({"grid": {"client.lr": [1e30, 0.05]}, "seeds": 2}));
        let done = sweep(&scratch, 3, flags);
        assert_says(&done.said, "client.lr=1e+30/seed-1: diverged in round 1");
        assert_says(&done.text("report/table.md"), "| 1e+30 | – | 0 of 2 | 2 |");
        assert_says(&done.text("report/table.md"), "| 2 of 2 | – |");
        assert_says(&sweep(&scratch, 1, &[]).said, "0 to do");
    }
}

#[test]
fn an_interrupted_sweep_saves_every_run_under_way_and_carries_on() {
    let scratch = prepared(json!({"set": {"rounds": 300, "evaluate_every": 100}, "seeds": 3}));
    let command = scratch.command(2, &["sweep", "plans/study.yaml"]);
    fs::create_dir_all(scratch.path("runs/study/base")).unwrap();
    let mut job = Job::start(&scratch, "runs/study/base/seed-1", command);
    job.await_round(20);
    job.signal_launcher("USR1");
    assert_eq!(job.end().0, Some(75));
    let manifest: Value =
        serde_json::from_str(&run_of(&scratch, "base/seed-1").text("checkpoint/manifest.json")).unwrap();
    assert!(manifest["round"] == job.rounds() && job.rounds() < 300);
    assert_says(&scratch.output(&["report", "runs/study"]), "0 of 3");
    assert_says(&sweep(&scratch, 2, &[]).said, "3 of 3");
    let unbroken = scratch.run(&scratch.image_experiment("mlp"), 1, &["rounds=300", "evaluate_every=100", "seed=1"]);
    assert!((run_of(&scratch, "base/seed-1").last("test_loss") - unbroken.last("test_loss")).abs() < 1e-4);
}

#[test]
fn shares_divide_the_runs_and_a_sweep_can_grow() {
    let scratch = prepared(json!({"seeds": 3}));
    assert_says(&sweep(&scratch, 1, &["--share", "2/2"]).said, "1 of 3");
    assert_says(&sweep(&scratch, 1, &["--share", "1/2"]).said, "3 of 3");
    scratch.write("plans/study.yaml", "{experiment: base.yaml, seeds: 4}");
    assert_says(&sweep(&scratch, 3, &[]).said, "1 to do, 1 at a time on 3");
}

#[test]
fn a_fault_in_any_point_is_found_before_the_first_run() {
    for (study, expected) in [
        (json!({"grid": {"algorithm": ["fedavg", "fedprx"]}}), "the point algorithm=fedprx: `algorithm`: unknown kind"),
        (json!({"grid": {"client": {"lr": [1, 2]}}}), "write an inner key with dots"),
        (json!({"grid": {"rounds": [1, 1]}}), "is there twice"),
        (json!({"grid": {"seed": [1, 2]}}), "under `seeds`"),
        (json!({"grid": {"rounds": [1, 2]}, "exclude": [{"round": 1}]}), "matches no point"),
        (json!({"seeds": 1_000_000_000}), "limit of 100000 runs"),
        (json!({"seed": 3}), "did you mean `seeds`?"),
        (json!({"report": {"metric": "acuracy"}}), "did you mean `accuracy`?"),
    ] {
        let scratch = prepared(study);
        assert_says(&only_error(scratch.command(2, &["sweep", "plans/study.yaml"])), expected);
        assert!(!scratch.path("runs").exists());
    }
}
