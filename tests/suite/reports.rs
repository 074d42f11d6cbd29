//! Progress, a run's page and events, and comparisons of runs.

use std::fs;

use crate::common::{Scratch, assert_says, only_error};
use serde_json::{Value, json};

/// A run of three rounds, with these test and validation accuracies for those that it has.
fn write_run(scratch: &Scratch, folder: &str, settings: Value, scores: &[[f64; 2]]) {
    let mut experiment = json!({"task": "classification", "rounds": 3, "algorithm": "fedavg"});
    experiment.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    scratch.write(&format!("{folder}/config.yaml"), experiment.to_string());
    let line = |([test, validation], round): (&[f64; 2], usize)| {
        let line = json!({
            "round": round, "seconds": 2, "clients": [0], "bytes_up": 600, "bytes_down": 400, "epsilon": round,
            "validation_loss": 1, "validation_accuracy": validation, "test_loss": 1.0 - test, "test_accuracy": test,
        });
        format!("{line}\n")
    };
    scratch.write(
        &format!("{folder}/metrics.jsonl"),
        scores.iter().zip(1..).map(line).collect::<String>() + "{\"round\": ",
    );
}

fn read(scratch: &Scratch, name: &str) -> String {
    fs::read_to_string(scratch.path(name)).unwrap()
}

#[test]
fn the_table_has_means_over_seeds_and_tells_of_the_runs_that_are_missing() {
    let scratch = Scratch::new();
    write_run(&scratch, "all/a0", json!({"seed": 0}), &[[0.25, 0.5], [0.875, 0.25], [0.5, 0.5]]);
    write_run(&scratch, "all/a1", json!({"seed": 1, "group_size": 2}), &[[0.75, 0.25], [0.5, 0.5], [0.75, 0.25]]);
    write_run(&scratch, "all/a2", json!({"seed": 2}), &[[0.125, 0.5]]);
    let prox = |seed| json!({"seed": seed, "algorithm": {"kind": "fedprox", "mu": 1}});
    write_run(&scratch, "all/b0", prox(0), &[[0.125, 0.25], [0.25, 0.5], [0.375, 0.75]]);
    write_run(&scratch, "all/b1", prox(1), &[[1.0, 1.0]]);
    scratch.write("all/b1/summary.json", r#"{"diverged": "round 2: the model is no longer finite"}"#);
    let printed = scratch.output(&["report", "all", "all/a0", "--target", "0.75", "-o", "out"]);
    assert_eq!(
        Vec::from_iter(read(&scratch, "out/table.csv").lines().skip(1)),
        [
            format!("fedavg,test_accuracy,3,0.625,{0},2,3,2,0,0.375,{0},0.75,2,1.5,1500", 0.03125_f64.sqrt()),
            "fedprox,test_accuracy,3,0.375,,1,2,1,1,0.375,,0.75,0,,".to_owned(),
        ]
    );
    assert_says(&printed, "0.6250 ± 0.1768 (2 of 3)");
    assert_says(
        &read(&scratch, "out/table.md"),
        "| fedprox | 0.3750 (1 of 2) | 0.3750 (1 of 2) | not reached | – | 1 of 2 | 1 |",
    );
    for axis in ["rounds", "time", "bytes", "epsilon"] {
        let plot = read(&scratch, &format!("out/{axis}.svg"));
        assert!(plot.contains("fedavg (1 unfinished)") && plot.contains("fedprox (1 diverged)"), "{axis}");
    }
    assert_says(&read(&scratch, "out/report.html"), "unfinished, with 1 of 3 rounds");

    // Lower is better for a loss.
    assert_says(
        &scratch.output(&["report", "all/a0", "all/a1", "--metric", "loss", "--round", "2", "--target", "0.2"]),
        "2.0 (1 of 2)",
    );
    for (arguments, expected) in [
        (["--metric", "acuracy"], "unknown metric"),
        (["--round", "9"], "at round 9"),
        (["-o", "all/a0"], "holds other files"),
    ] {
        assert_says(&only_error(scratch.command(1, &[&["report", "all"][..], &arguments].concat())), expected);
    }
    assert_says(&only_error(scratch.command(1, &["report", "out"])), "is no run's folder");
}

#[test]
fn users_text_stays_text_in_every_format() {
    let scratch = Scratch::new();
    for (folder, prompt) in [("all/a", "=1+1|<script>*a*</script>\u{1b}[2J\n\\input{x}_%&"), ("all/b", "plain")] {
        write_run(&scratch, folder, json!({"seed": 0, "data": {"prompt": prompt}}), &[[0.5, 0.5]; 3]);
    }
    assert!(!scratch.output(&["report", "all"]).contains('\u{1b}'));
    scratch.output(&["report", "all/a"]);
    let file = |name: &str| read(&scratch, &format!("all/report/{name}"));
    assert_says(&file("table.csv"), "\n'=1+1|");
    assert_says(&file("table.md"), r"=1+1\|\<script\>\*a\*");
    assert_says(&file("table.tex"), r"\textbackslash{}input\{x\}\_\%\&");
    for page in [file("report.html"), file("rounds.svg"), read(&scratch, "all/a/report.html")] {
        assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains('\u{1b}'));
    }
}

#[test]
fn a_run_has_a_page_and_events_for_all_its_jobs() {
    let scratch = Scratch::new();
    let experiment = scratch.image_experiment("mlp");
    let [_, run] = [(3, "rounds=2"), (2, "rounds=3")]
        .map(|(ranks, set)| scratch.finish("run", scratch.run_command("run", &experiment, ranks, &[set])));
    let page = run.text("report.html");
    for expected in [
        "finished, with 3 rounds",
        "test accuracy",
        "clients, from the largest",
        "traffic (",
        "rank 2",
        "alpha: 0.5",
        "libtorch: 2.",
    ] {
        assert_says(&page, expected);
    }
    let summary: Value = serde_json::from_str(&run.text("summary.json")).unwrap();
    // Training, evaluation and aggregation.
    let works = |rank: usize| [0, 1, 2].map(|phase| summary["jobs"][0][rank]["seconds"][phase].as_f64().unwrap() > 0.0);
    assert_eq!([works(0), works(2)], [[false, false, true], [true, true, false]]);
    let labels = summary["labels"].as_array().unwrap().iter().flat_map(|own| own.as_array().unwrap());
    assert_eq!(labels.map(|count| count[1].as_u64().unwrap()).sum::<u64>(), 90);

    let files = Vec::from_iter(crate::common::files_in(&run.folder.join("tensorboard")).into_values());
    assert_eq!(files.len(), 1);
    // The checksum is the one that TensorBoard's own writer gives a length of 24.
    assert_eq!(files[0][..12], [24, 0, 0, 0, 0, 0, 0, 0, 0xa3, 0x7f, 0x4b, 0x22]);
    let tagged = files[0].windows(14).filter(|bytes| bytes.starts_with(b"test/loss\x15"));
    let losses = tagged.map(|bytes| f32::from_le_bytes(bytes[10..].try_into().unwrap()));
    assert!(losses.eq(run.metrics().iter().map(|line| line["test_loss"].as_f64().unwrap() as f32)));
}

#[test]
fn a_log_hears_of_a_round_under_way_and_of_workers_only_on_request() {
    let scratch = Scratch::new();
    let said = |name: &str, flags: &[&str]| {
        let mut command = scratch.run_command(name, &scratch.image_experiment("cnn"), 2, &["client.epochs=20"]);
        command.args(flags);
        scratch.finish(name, command).said
    };
    let (quiet, asked) = (said("quiet", &["--progress-every", "0.001"]), said("asked", &["--verbose"]));
    assert!(
        quiet.contains("round 1, training: ") && quiet.contains(" left\n") && !quiet.contains("rank 1:"),
        "{quiet}"
    );
    assert_says(&asked, "rank 1: round 2, clients [");
}
