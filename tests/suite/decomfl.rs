//! Training by forward passes, with only seeds and scalars between the ranks.

use std::collections::BTreeMap;
use std::path::Path;

use crate::common::reference::tensors_in;
use crate::common::{BINARY, Run, Scratch, assert_says, fixture, only_error, text_experiment};
use fedmpi::cluster::{DeviceChoice, Needs, Placement, Request, World};
use fedmpi::compute::{Direction, Purpose, Seed, download};
use fedmpi::data::{Classes, DataSettings};
use fedmpi::model::{Head, Start};
use fedmpi::run::{Guard, Job, Observer, Overview, Record, Registries};
use fedmpi::settings::Choice;
use fedmpi::task::{self, Dataset, Metrics, Tally, Trainer};
use rand::RngExt;
use serde_json::{Map, Value, json};
use tch::Tensor;

fn images(scratch: &Scratch) -> Value {
    let mut experiment = scratch.image_experiment("cnn_mnist");
    experiment["algorithm"] = json!({"kind": "decomfl", "perturbations": 3});
    experiment["client"]["lr"] = 1e-3.into();
    experiment
}

/// Classification by squared error, which is quadratic in the last bias.
struct Squares(Box<dyn Trainer>);

impl Trainer for Squares {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> anyhow::Result<Dataset> {
        self.0.prepare(data, model, seed)
    }

    fn head(&self, dataset: &Dataset) -> Head {
        self.0.head(dataset)
    }

    fn loss(&self, scores: &Tensor, targets: &Tensor) -> Tensor {
        (scores - targets.one_hot(4)).square().sum_dim_intlist(1, false, None)
    }

    fn metrics(&self, _: &Tally, _: &Classes) -> Metrics {
        Vec::new()
    }
}

struct Silent;

impl Observer for Silent {
    fn began(&mut self, _: &Overview) {}
    fn finished_round(&mut self, _: &Record) {}
    fn finished(&mut self, _: &Record, _: &Path) {}
}

#[test]
fn both_estimators_follow_the_gradient_of_a_quadratic() {
    let (scratch, mut registries, world) = (Scratch::new(), Registries::default(), World::alone().unwrap());
    let squares = |_: Map<String, Value>| {
        Box::new(Squares(task::registry().build(&mut Choice::bare("classification")).unwrap())) as Box<dyn Trainer>
    };
    registries.tasks = registries.tasks.with("squares", squares);
    let placement = Placement::agree(&world, DeviceChoice::Cpu, || Ok((Request::Dealt, Needs::default()))).unwrap();
    tch::set_num_threads(1);
    let mut experiment = scratch.image_experiment("mlp");
    (experiment["task"], experiment["rounds"], experiment["clients_per_round"]) =
        ("squares".into(), 1.into(), 1.into());
    experiment["model"]["frozen"] = json!([1, 3, "5.weight"]);
    experiment["client"] = json!({"lr": 0.2, "momentum": 0.5, "steps": 3, "batch_size": 2});
    let (file, mut runs) = (scratch.write("squares.yaml", experiment.to_string()), 0..);
    let mut run = |set: &str| {
        let output = scratch.path(&runs.next().unwrap().to_string());
        let job =
            Job { file: &file, overrides: &[set.parse().unwrap()], output: output.clone(), registries: &registries };
        job.run(&world, placement.seat(0), &Guard::default(), &mut Silent).unwrap().inspect(|error| panic!("{error}"));
        Run { folder: output, said: String::new() }
    };
    let (still, exact) = (run("client.lr=0"), run("algorithm=fedavg"));
    let mut estimate = |estimator: &str, mu: f64| {
        run(&format!("algorithm={{kind: decomfl, estimator: {estimator}, mu: {mu}, perturbations: 3000}}"))
    };
    let [central, wide, forward] =
        [("central", 1e-2), ("central", 10.0), ("forward", 1e-3)].map(|(estimator, mu)| estimate(estimator, mu));
    assert!(
        central.distance(&exact) < 0.1 * exact.distance(&still),
        "{} of {}",
        central.distance(&exact),
        exact.distance(&still)
    );
    // Along the same directions, the central estimate is exact at any distance, and the forward one at a small one.
    assert!(
        wide.distance(&central) < 1e-4
            && forward.distance(&central) < 1e-3
            && estimate("forward", 10.0).distance(&central) > 0.05
    );
}

#[test]
fn a_client_that_replays_twenty_rounds_of_the_log_holds_the_global_model() {
    let scratch = Scratch::new();
    let mut experiment = images(&scratch);
    experiment["algorithm"]["schedule"] = json!([{"after": 10, "lr_factor": 0.5, "perturbations": 6}]);
    experiment["algorithm"]["hiso"] = json!({"smoothing": 0.8, "epsilon": 0.5});
    experiment["client"] = json!({"lr": 1e-3, "momentum": 0.5, "weight_decay": 0.1, "steps": 2, "batch_size": 4});
    let stored = |run: &Run, name: &str, round: usize| -> BTreeMap<String, Vec<f32>> {
        let tensors = tensors_in(&run.folder.join(format!("checkpoint/{name}-{round}.safetensors")));
        tensors.into_iter().map(|(name, tensor)| (name, download(&tensor))).collect()
    };
    let (early, late) = (scratch.run(&experiment, 1, &["rounds=3"]), scratch.run(&experiment, 1, &["rounds=23"]));
    let [values, mut velocities, mut curvatures] =
        ["values", "velocity", "curvature"].map(|name| stored(&early, name, 3));
    let log = &stored(&late, "scalars", 23)["scalars"];
    assert!(early.distance(&late) > 1e-2);
    for (name, mut x) in values {
        let (b, h, mut log) =
            (velocities.get_mut(&name).unwrap(), curvatures.get_mut(&name).unwrap(), &log[3 * 2 * 3..]);
        for round in 4..=23 {
            let (mut seeds, (count, rate)) =
                (Seed(0).stream(Purpose::Directions, [round, 0]), if round > 10 { (6, 5e-4) } else { (3, 1e-3) });
            for step in 0..2 {
                let (seed, mut g) = (seeds.random(), vec![0.0; x.len()]);
                for (slope, number) in log.split_off(..count).unwrap().iter().zip(0..) {
                    Direction { seed, number }.add_to(
                        &mut g,
                        xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32,
                        0,
                        *slope,
                    );
                }
                for at in 0..x.len() {
                    let g = g[at] / count as f32 / h[at].sqrt();
                    b[at] = 0.5 * b[at] + g + 0.1 * x[at];
                    x[at] -= rate * b[at];
                    h[at] = if step == 1 { 0.8 * h[at] + 0.2 * (g * g + 0.5) } else { h[at] };
                }
            }
        }
        assert!(
            log.is_empty() && x.iter().zip(&late.weights()[&name]).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6),
            "{name}"
        );
    }
}

#[test]
fn traffic_is_scalars_and_the_seeds_and_scalars_that_a_client_missed() {
    let scratch = Scratch::new();
    let sets = [
        "selection=in_turn",
        "clients_per_round=2",
        "rounds=5",
        "client.steps=2",
        "algorithm.schedule=[{after: 2, perturbations: 4}]",
    ];
    let metrics = scratch.run(&images(&scratch), 3, &sets).metrics();
    // Two clients a round, and two steps, each of a seed of 8 bytes and 3 or 4 scalars of 4.
    let column = |name: &str| Vec::from_iter(metrics.iter().map(|line| line[name].as_u64().unwrap() / 4));
    assert_eq!(column("bytes_up"), [12, 12, 16, 16, 16]);
    assert_eq!(column("bytes_down"), [8, 8 + 20, 8 + 20 + 20, 8 + 20 + 20 + 24, 8 + 20 + 24 + 24]);
}

#[test]
fn ranks_and_groups_agree_on_images_and_on_text() {
    let scratch = Scratch::new();
    let mut words = text_experiment("lm", "gpt2-next", json!({"prompt": "text", "response": "chosen"}));
    (words["algorithm"], words["client"]["lr"]) =
        (json!({"kind": "decomfl", "estimator": "forward", "mu": 0.01}), 1e-3.into());
    let mut adapted = words.clone();
    (adapted["model"]["adapter"], adapted["client"]["steps"], adapted["client"]["accumulation"]) =
        ("lora".into(), 2.into(), 2.into());
    for experiment in [images(&scratch), words, adapted] {
        let alone = scratch.run(&experiment, 1, &["group_size=1"]);
        scratch.run(&experiment, 4, &[]).assert_agrees_with(&alone);
        let still = scratch.run(&experiment, 1, &["client.lr=0", "model.precision=bf16"]);
        assert!(still.distance(&alone) > 1e-4);
        // No perturbation stays behind.
        assert_eq!(still.distance(&scratch.run(&experiment, 1, &["client.lr=0", "algorithm=fedavg", "rounds=1"])), 0.0);
    }
}

#[test]
fn no_weights_travel_so_a_rank_with_other_weights_is_found_out() {
    let scratch = Scratch::new();
    for (name, mut bytes) in crate::common::files_in(&fixture("gpt2-next")) {
        scratch.write(&format!("{}/{name}", if name == "model.safetensors" { "first" } else { "model" }), &bytes);
        let last = bytes.len() - 4;
        bytes[last] ^= 1;
        scratch.write(&format!("second/{name}"), bytes);
    }
    std::os::unix::fs::symlink("/proc/self/cwd/model.safetensors", scratch.path("model/model.safetensors")).unwrap();
    let mut experiment = text_experiment("lm", "gpt2-next", json!({}));
    (experiment["algorithm"], experiment["model"]["name"]) = ("decomfl".into(), json!(scratch.path("model")));
    let (file, second) = (scratch.write("drift.yaml", experiment.to_string()), scratch.path("second"));
    let file = file.to_str().unwrap();
    let mut command =
        scratch.command(2, &["run", file, ":", "-n", "1", "--wdir", second.to_str().unwrap(), BINARY, "run", file]);
    command.current_dir(scratch.path("first"));
    assert_says(&only_error(command), "round 1: rank 2 has drifted");
}

#[test]
fn robust_rules_keep_learning_where_the_mean_is_lost() {
    let scratch = Scratch::new();
    let mut experiment = images(&scratch);
    (experiment["partition"], experiment["clients_per_round"], experiment["rounds"]) =
        (json!({"clients": 8}), 8.into(), 60.into());
    (experiment["attack"], experiment["evaluate_every"]) = (json!({"kind": "gaussian", "clients": 2}), 100.into());
    experiment["client"] = json!({"lr": 0.01, "batch_size": 8});
    for rule in ["median", "trimmed_mean", "krum"] {
        assert!(scratch.run(&experiment, 1, &[&format!("aggregator={rule}")]).last("test_loss") < 1.0, "{rule}");
    }
    assert!(scratch.run(&experiment, 1, &["rounds=3"]).last("test_loss") > 10.0);
}

#[test]
fn settings_that_need_gradients_or_changes_are_refused() {
    let scratch = Scratch::new();
    for (set, expected) in [
        ("client.optimizer=adamw", "set `client.optimizer` to sgd"),
        ("client.epochs=1", "set `client.steps`"),
        ("client.clip_norm=1", "no client has a gradient"),
        ("server.momentum=0.5", "`server` has nothing to act on"),
        ("compression=top_k", "`compression` has nothing to act on"),
        ("algorithm.schedule=[{after: 5}, {after: 5}]", "must rise"),
    ] {
        assert_says(&scratch.refusal(&images(&scratch), 1, &[set]), expected);
    }
}
