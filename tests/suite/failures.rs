//! A failure on any rank ends the whole job with one message, and a long job stays healthy.

use std::fs;

use crate::common::job::Job;
use crate::common::{Scratch, assert_says, only_error, text_experiment};
use serde_json::json;

fn endless_job(scratch: &Scratch, flags: &[&str]) -> Job {
    let mut command = scratch.run_command("run", &scratch.image_experiment("mlp"), 3, &["rounds=10000000"]);
    command.args(flags);
    let mut job = Job::start(scratch, "run", command);
    job.await_round(1);
    job
}

#[test]
fn a_killed_rank_ends_the_job() {
    for rank in [0, 2] {
        let scratch = Scratch::new();
        let mut job = endless_job(&scratch, &[]);
        job.signal_rank(rank, "KILL");
        assert!(!matches!(job.end().0, Some(0 | 75)));
    }
}

#[test]
fn a_silent_rank_is_named() {
    for rank in [0, 2] {
        let scratch = Scratch::new();
        let mut job = endless_job(&scratch, &["--silence-limit", "3"]);
        job.signal_rank(rank, "STOP");
        let (status, said) = job.end();
        assert!(status == Some(1) && said.matches("error: ").count() == 1, "{said}");
        assert_says(&said, &format!("error: rank {rank} on {} has been silent for 3 s", fedmpi::cluster::host_name()));
        // Rank 0 saves what it has, unless it is the silent one.
        assert!(rank == 0 || scratch.path(&format!("run/checkpoint/values-{}.safetensors", job.rounds())).exists());
    }
}

#[test]
fn a_busy_rank_is_not_silent() {
    let scratch = Scratch::new();
    let mut command = scratch.run_command("run", &scratch.image_experiment("mlp"), 3, &["client.epochs=100000"]);
    command.args(["--silence-limit", "2", "--time-limit", "0:06"]);
    assert_says(&only_error(command), "the time limit came");
}

#[test]
fn running_out_of_memory_on_every_worker_is_told_once() {
    let scratch = Scratch::new();
    let experiment = text_experiment("lm", "llama-next", json!({"text": "chosen", "limit": 300}));
    // Rank 0 needs 100 MB for these values. A worker's group of 50 needs 20 GB, and may have 4.
    let sets = [
        "model.adapter={kind: lora, rank: 60000, targets: all-linear}",
        "partition.clients=100",
        "clients_per_round=all",
        "group_size=50",
        "client.optimizer=adamw",
    ];
    let error = only_error(crate::common::limited("-d 4000000", &scratch.run_command("run", &experiment, 3, &sets)));
    assert_says(&error, &format!(" on {}: out of memory", fedmpi::cluster::host_name()));
    assert_says(&error, "lower `group_size`");
}

#[test]
fn divergence_names_the_round_and_the_client_and_saves_the_round_before() {
    let scratch = Scratch::new();
    let sets = ["client.lr=30", "rounds=99", "evaluate_every=0", "client.steps=1"];
    let error = only_error(scratch.run_command("run", &scratch.image_experiment("mlp"), 3, &sets));
    let saved: serde_json::Value =
        serde_json::from_slice(&fs::read(scratch.path("run/checkpoint/manifest.json")).unwrap()).unwrap();
    let good = saved["round"].as_u64().unwrap();
    assert!(
        good > 0 && error.starts_with(&format!("error: round {}: ", good + 1)) && error.contains("client "),
        "{error}"
    );
    assert_says(&error, "lower `client.lr`");
}

#[test]
fn a_run_that_fails_in_its_first_round_can_be_mended_in_place() {
    let scratch = Scratch::new();
    let command = |rate| scratch.run_command("run", &scratch.image_experiment("mlp"), 1, &[rate]);
    assert_says(&only_error(command("client.lr=1e30")), "round 1: ");
    assert_eq!(scratch.finish("run", command("client.lr=0.1")).metrics().len(), 2);
}

#[test]
fn another_mpis_launcher_is_refused() {
    let scratch = Scratch::new();
    let mut command = scratch.run_command("run", &scratch.image_experiment("mlp"), 1, &[]);
    let foreign =
        if mpi::environment::library_version().unwrap().contains("Open MPI") { "PMI" } else { "OMPI_COMM_WORLD" };
    command.env(format!("{foreign}_RANK"), "0").env(format!("{foreign}_SIZE"), "4");
    assert_says(&only_error(command), "the launcher started 4 processes, but MPI sees each one alone");
}

#[test]
fn memory_does_not_climb_with_the_rounds() {
    let scratch = Scratch::new();
    let experiment = text_experiment("tagging", "bert-token", json!({}));
    let mut job = Job::start(
        &scratch,
        "run",
        scratch.run_command("run", &experiment, 3, &["rounds=1000000", "checkpoint.every=10"]),
    );
    let mut resident_at = |round| {
        job.await_round(round);
        let pages = |rank| fs::read_to_string(format!("/proc/{}/statm", job.process_of(rank))).unwrap();
        [0, 1, 2].map(|rank| pages(rank).split(' ').nth(1).unwrap().parse::<f64>().unwrap())
    };
    let (early, late) = (resident_at(50), resident_at(500));
    assert!(early.iter().zip(late).all(|(early, late)| late < 1.05 * early), "{early:?} pages grew to {late:?}");
}
