//! A run that is stopped in any way, and started again, ends as an unbroken one does.
//!
//! `FEDMPI_KILLS=50` makes the long form of the test of kills.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use crate::common::job::Job;
use crate::common::{Scratch, assert_says, in_repository, only_error, text_experiment};
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

fn tagging(rounds: usize) -> Value {
    let mut experiment = text_experiment("tagging", "bert-token", json!({"validation": "10%"}));
    experiment["rounds"] = rounds.into();
    experiment["client"] = json!({"lr": 0.01, "batch_size": 8});
    experiment
}

/// Every algorithm and stage that keeps state belongs here.
fn stateful_experiments(rounds: usize) -> Vec<Value> {
    let mut keeping = tagging(rounds);
    keeping["checkpoint"] = json!({"every": 1, "keep": [3], "keep_best": "loss"});
    keeping["algorithm"] = "scaffold".into();
    keeping["server"] = json!({"optimizer": "yogi"});
    keeping["compression"] = json!({"kind": "top_k", "k": "20%"});
    keeping["client"]["schedule"] = json!({"kind": "cosine", "warmup": 2, "length": 500, "floor": 1e-3});
    let (mut central, mut private) = (tagging(rounds), tagging(rounds));
    central["algorithm"] = "central".into();
    private["privacy"] = json!({"noise_multiplier": 0.1});
    private["clients_per_round"] = 1.into();
    private["server"] = json!({"momentum": 0.5});
    private["compression"] = json!({"kind": "quantise", "error_feedback": true});
    let mut pairs = text_experiment("dpo", "llama-next", json!({"prompt": "text"}));
    (pairs["rounds"], pairs["client"]["steps"]) = (rounds.into(), 1.into());
    // Some of its rounds have no client.
    let mut replayed = tagging(rounds);
    (replayed["algorithm"], replayed["clients_per_round"]) =
        (json!({"kind": "decomfl", "perturbations": 2, "hiso": {}}), 1.into());
    replayed["client"] = json!({"momentum": 0.5, "drop_probability": 0.3});
    let mut split = tagging(rounds);
    (split["algorithm"], split["client"]["steps"]) =
        (json!({"kind": "split", "embedding_privacy": {"epsilon": 9}}), 2.into());
    vec![keeping, central, private, pairs, split, replayed]
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one() {
    let kills = std::env::var("FEDMPI_KILLS").map_or(6, |kills| kills.parse().unwrap());
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    // The first has a checkpoint in every round, and the most in it.
    for experiment in stateful_experiments(20 * kills).into_iter().take(1) {
        let (scratch, mut in_saves) = (Scratch::new(), 0);
        for kill in 0..kills {
            let mut job = Job::start(&scratch, "killed", scratch.run_command("killed", &experiment, 3, &[]));
            // Two kills in three come after a round of this job, half of those in a save. The rest fall in start-up.
            if kill % 3 > 0 {
                job.await_round(job.rounds() + 1);
            }
            match kill % 3 {
                2 => job.await_save(),
                _ => sleep(Duration::from_millis(random.random_range(0..if kill % 3 == 0 { 900 } else { 60 }))),
            }
            job.kill_all();
            in_saves += usize::from(job.is_saving());
            assert!(job.rounds() < 20 * kills, "the run ended before its kills");
        }
        println!("{kills} kills, {in_saves} of them in a save");
        let (killed, unbroken) = (
            scratch.finish("killed", scratch.run_command("killed", &experiment, 3, &[])),
            scratch.run(&experiment, 3, &[]),
        );
        killed.assert_identical_to(&unbroken);
        assert_eq!(killed.files(), unbroken.files());
    }
}

#[test]
fn all_state_outlives_the_end_of_a_job() {
    for experiment in stateful_experiments(8) {
        let scratch = Scratch::new();
        let legs = ["rounds=3", "rounds=5", "rounds=8"]
            .map(|set| scratch.finish("legs", scratch.run_command("legs", &experiment, 1, &[set])));
        let unbroken = scratch.run(&experiment, 1, &[]);
        legs[2].assert_identical_to(&unbroken);
        assert_eq!(legs[2].files(), unbroken.files());
    }
}

#[test]
fn rounds_cannot_be_raised_if_the_earlier_ones_depended_on_them() {
    for (set, expected) in [
        ("client.schedule=cosine", "`client.schedule` spans the rounds"),
        ("privacy.epsilon=50", "`privacy.epsilon` is spread"),
    ] {
        let scratch = Scratch::new();
        scratch.finish("run", scratch.run_command("run", &tagging(2), 1, &[set]));
        assert_says(&only_error(scratch.run_command("run", &tagging(3), 1, &[set])), expected);
    }
}

#[test]
fn a_client_has_one_file_for_each_thing_it_keeps_and_a_damaged_one_is_reported() {
    let scratch = Scratch::new();
    let command = |rounds| {
        scratch.run_command(
            "run",
            &tagging(rounds),
            1,
            &["algorithm=scaffold", "clients_per_round=all", "checkpoint.every=2"],
        )
    };
    let files = crate::common::files_in(&scratch.finish("run", command(5)).folder.join("checkpoint/clients"));
    assert!(files.keys().cloned().eq((0..6).map(|client| format!("{client}-control-5.safetensors"))));
    let (name, sound) = files.first_key_value().unwrap();
    let path = scratch.write(&format!("run/checkpoint/clients/{name}"), [&sound[..sound.len() - 4], &[1; 4]].concat());
    assert_says(&only_error(command(6)), "0-control-5.safetensors is damaged");
    fs::remove_file(path).unwrap();
    assert_says(&only_error(command(6)), "0-control-5.safetensors is missing");
}

#[test]
fn a_signal_saves_the_last_complete_round_and_the_run_goes_on_from_there() {
    let (scratch, experiment) = (Scratch::new(), tagging(250));
    for ranks in [1, 3] {
        let name = format!("stopped{ranks}");
        let mut job = Job::start(&scratch, &name, scratch.run_command(&name, &experiment, ranks, &[]));
        job.await_round(2);
        job.signal_launcher("USR1");
        let (status, said) = job.end();
        assert_eq!(status, Some(75), "{said}");
        assert_says(&said, &format!("stopped by SIGUSR1; round {} is saved", job.rounds()));

        let resumed = scratch.finish(&name, scratch.run_command(&name, &experiment, ranks, &[]));
        assert_says(&resumed.said, "of 250 are done already");
        resumed.assert_identical_to(&scratch.run(&experiment, ranks, &[]));
    }
}

#[test]
fn a_signal_saves_only_the_log_of_a_run_that_replays_and_that_is_enough() {
    let (scratch, experiment) = (Scratch::new(), stateful_experiments(300).pop().unwrap());
    let command = |every: &str| scratch.run_command("run", &experiment, 3, &["evaluate_every=100", every]);
    // The first job saves no values, the second some, and the third none again.
    for every in ["checkpoint.every=1000", "checkpoint.every=7", "checkpoint.every=1000"] {
        let mut job = Job::start(&scratch, "run", command(every));
        job.await_round(job.rounds() + 9);
        job.signal_launcher("USR1");
        assert_eq!(job.end().0, Some(75));
    }
    let resumed = scratch.finish("run", command("checkpoint.every=1000"));
    assert_says(&resumed.said, "from the checkpoint's log");
    resumed.assert_identical_to(&scratch.run(&experiment, 3, &["evaluate_every=100"]));
}

#[test]
fn a_signal_to_one_worker_stops_the_job_and_only_sigusr1_requeues() {
    let scratch = Scratch::new();
    let mut job = Job::start(&scratch, "run", scratch.run_command("run", &tagging(100_000), 3, &[]));
    job.await_round(1);
    job.signal_rank(2, "TERM");
    let (status, said) = job.end();
    assert_eq!(status, Some(143), "{said}");
    assert_says(&said, "stopped by SIGTERM");
}

#[test]
fn a_job_that_completes_no_round_fails_without_waiting_for_it() {
    let scratch = Scratch::new();
    for ranks in [1, 2] {
        let mut command = scratch.run_command("run", &tagging(2), ranks, &["client.epochs=20000"]);
        command.args(["--time-limit", "0:02"]);
        assert_says(&only_error(command), "the time limit came before this job had completed a round");
    }
}

#[test]
fn a_job_stops_before_the_end_time_that_slurm_gives() {
    let scratch = Scratch::new();
    let mut command = scratch.run_command("run", &tagging(1_000_000), 1, &[]);
    command.env("SLURM_JOB_END_TIME", (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 8).to_string());
    let (status, said) = Job::start(&scratch, "run", command).end();
    assert_eq!(status, Some(75), "{said}");
    assert_says(&said, "stopped by the time limit");
}

#[test]
fn a_finished_run_is_left_alone_or_extended_on_any_number_of_ranks() {
    let scratch = Scratch::new();
    let again = |ranks, sets: &[&str]| scratch.finish("run", scratch.run_command("run", &tagging(2), ranks, sets));
    let (first, files) =
        (again(1, &["client.optimizer=sgd"]).text("metrics.jsonl"), again(3, &["client.optimizer=sgd"]));
    assert_says(&files.said, "finished already");
    assert_says(&files.said, "test f1");
    assert_eq!(files.text("metrics.jsonl"), first);

    let extended =
        again(4, &["client.optimizer=sgd", "rounds=4", "evaluate_every=2", "checkpoint.every=1", "group_size=1"]);
    assert!(extended.text("metrics.jsonl").starts_with(&first) && extended.text("config.yaml").contains("rounds: 4"));
    extended.assert_agrees_with(&scratch.run(&tagging(4), 1, &["client.optimizer=sgd"]));
}

#[test]
fn files_may_move_but_any_other_change_is_refused_by_its_key() {
    let scratch = Scratch::new();
    let run = scratch.finish("run", scratch.run_command("run", &tagging(2), 1, &[]));
    let (before, sample) =
        (run.files(), fs::read_to_string(in_repository("experiments/sample/requests.jsonl")).unwrap());
    scratch.write("changed.jsonl", sample.replacen("B-TIME", "B-DATE", 1));
    let other_model = format!("model.name={}", crate::common::fixture("bert-example").display());
    for (set, expected) in [
        ("client.lr=0.5", "`client.lr` was 0.01 and is now 0.5"),
        ("rounds=1", "`rounds` was 2 and is now 1"),
        ("client.clip_norm=1", "`client.clip_norm` was not set and is now 1.0"),
        ("data.train=changed.jsonl", "`data.train` has other content"),
        (&other_model, "`model.name` has other content"),
    ] {
        assert_says(&only_error(scratch.run_command("run", &tagging(2), 1, &[set])), expected);
    }
    assert_eq!(run.files(), before);

    scratch.write("moved/data.jsonl", sample);
    let moved = scratch.finish("run", scratch.run_command("run", &tagging(3), 1, &["data.train=moved/data.jsonl"]));
    moved.assert_identical_to(&scratch.run(&tagging(3), 1, &[]));
    assert_says(
        &only_error(scratch.run_command("moved", &tagging(3), 1, &[])),
        "it is not empty, and holds no checkpoint",
    );
}

#[test]
fn chosen_rounds_and_the_best_on_validation_data_keep_their_models() {
    let scratch = Scratch::new();
    let run = scratch.run(&tagging(6), 1, &["checkpoint={keep: [2], keep_best: loss}", "client.lr=0.3"]);
    let loss = |line: &&Value| line["validation_loss"].as_f64().unwrap();
    let best =
        run.metrics().iter().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap()["round"].as_u64().unwrap() as usize;
    assert!(best < 6, "the best round must not be the last, or this shows nothing");
    for (folder, rounds) in [("best", best), ("round-2", 2)] {
        let kept = fs::read(run.folder.join("models").join(folder).join("model.safetensors")).unwrap();
        assert!(kept == scratch.run(&tagging(rounds), 1, &["client.lr=0.3"]).model_bytes(), "{folder}");
    }
    assert_says(
        &scratch.refusal(&tagging(2), 1, &["checkpoint.keep_best=f1", "data.validation="]),
        "nothing is chosen on test data",
    );
    assert_says(&scratch.refusal(&tagging(2), 1, &["checkpoint.keep_best=acuracy"]), "did you mean `accuracy`?");
}

#[test]
fn a_damaged_checkpoint_is_reported_and_the_one_before_it_still_works() {
    let (scratch, mut experiment) = (Scratch::new(), tagging(250));
    experiment["algorithm"] = "scaffold".into();
    let command = || scratch.run_command("run", &experiment, 1, &["checkpoint.minutes=1e-9"]);
    let mut job = Job::start(&scratch, "run", command());
    job.await_round(3);
    job.signal_launcher("USR1");
    job.end();
    let (round, checkpoint) = (job.rounds(), scratch.path("run/checkpoint"));
    for (file, expected) in [
        ("metrics.jsonl".to_owned(), "metrics.jsonl is damaged at line"),
        ("checkpoint/manifest.json".to_owned(), "checkpoint/manifest.json is damaged"),
        (
            format!("checkpoint/values-{round}.safetensors"),
            &format!("to go back to round {}, rename checkpoint/previous.json", round - 1),
        ),
    ] {
        let path = scratch.path("run").join(file);
        let sound = fs::read(&path).unwrap();
        fs::write(&path, [&sound[..sound.len() - 9], &[0; 9]].concat()).unwrap();
        assert_says(&only_error(command()), expected);
        fs::write(&path, sound).unwrap();
    }
    let manifest = fs::read_to_string(checkpoint.join("manifest.json")).unwrap();
    fs::write(checkpoint.join("manifest.json"), manifest.replace("\"format\": 2", "\"format\": 99")).unwrap();
    assert_says(&only_error(command()), "has format 99");

    fs::rename(checkpoint.join("previous.json"), checkpoint.join("manifest.json")).unwrap();
    scratch.finish("run", command()).assert_identical_to(&scratch.run(&experiment, 1, &[]));
}

#[test]
fn a_save_that_finds_no_room_harms_no_earlier_one() {
    let scratch = Scratch::new();
    scratch.finish("run", scratch.run_command("run", &tagging(2), 1, &[]));
    // A limit on the size of files fails a write as a full disk does, and needs no root.
    let plain = scratch.run_command("run", &tagging(4), 1, &[]);
    assert_says(
        &only_error(crate::common::limited("-f 16", &plain)),
        "round 4 could not be saved, and the same command starts again at round 3",
    );
    scratch.finish("run", plain).assert_identical_to(&scratch.run(&tagging(4), 1, &[]));
}

#[test]
fn two_live_jobs_cannot_share_a_folder() {
    let (scratch, experiment) = (Scratch::new(), tagging(1_000_000));
    let mut first = Job::start(&scratch, "run", scratch.run_command("run", &experiment, 1, &[]));
    first.await_round(1);
    assert_says(&only_error(scratch.run_command("run", &experiment, 1, &[])), "another job (process");
    first.await_round(first.rounds() + 2);
}

#[test]
fn a_run_folder_of_each_format_carries_on() {
    let stateful = [
        "model.frozen=[embeddings, encoder]",
        "algorithm=scaffold",
        "server.optimizer=adam",
        "compression.kind=top_k",
        "compression.k=all",
    ];
    for (format, sets) in [(1, &[][..]), (2, &stateful)] {
        let (scratch, sets) = (Scratch::new(), [&["client.optimizer=sgd"], sets].concat());
        for (name, bytes) in crate::common::files_in(&in_repository(&format!("tests/fixtures/format_{format}"))) {
            scratch.write(&format!("run/{name}"), bytes);
        }
        let extended = scratch.finish("run", scratch.run_command("run", &tagging(3), 1, &sets));
        assert_says(&extended.said, "2 of 3 are done already");
        extended.assert_agrees_with(&scratch.run(&tagging(3), 1, &sets));
    }
}
