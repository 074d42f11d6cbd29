//! Whole runs against the papers' rules, written out here once more with libtorch's own layers and optimizers.
//!
//! Each client holds copies of one image, so that its batches are all alike, and the clients differ in size.

use crate::common::{Run, Scratch};
use serde_json::{Value, json};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};

const SIZES: [usize; 5] = [2, 4, 6, 7, 10];
const BATCH: usize = 2;
const LR: f64 = 0.01;
const ROUNDS: usize = 4;

fn image(client: usize) -> Vec<u8> {
    (0..64).map(|pixel| ((client * 64 + pixel + 1).pow(2) % 251) as u8).collect()
}

fn flat(run: &Run) -> Tensor {
    Tensor::from_slice(&run.weights().into_values().flatten().collect::<Vec<f32>>())
}

struct Bench {
    scratch: Scratch,
    experiment: Value,
    start: Tensor,
}

/// How a client trains.
#[derive(Clone, Copy, Default)]
struct Solver {
    momentum: f64,
    is_adamw: bool,
    mu: f64,
    /// Of the step and the client's number of steps, as a share of [`LR`].
    schedule: Option<fn(usize, usize) -> f64>,
    flips_labels: bool,
}

impl Bench {
    fn new() -> Self {
        let (scratch, owners) = (Scratch::new(), Vec::from_iter((0..5).flat_map(|client| vec![client; SIZES[client]])));
        let train = scratch.write_images(
            owners.iter().map(|&client| client as u8).collect(),
            owners.iter().copied().flat_map(image).collect(),
        );
        let rows = |client| Vec::from_iter((0..owners.len()).filter(|&row| owners[row] == client));
        let file = scratch.write("clients.json", json!(Vec::from_iter((0..5).map(rows))).to_string());
        let experiment = json!({
            "task": "classification", "rounds": ROUNDS, "data": {"train": train}, "model": {"name": "mlp"},
            "partition": {"kind": "saved", "file": file}, "clients_per_round": 4, "client": {"batch_size": BATCH, "lr": LR},
        });
        Self { start: flat(&scratch.run(&experiment, 1, &["client.lr=0"])), scratch, experiment }
    }

    /// `round` gives the next model from this one, the cohort and the line of metrics.
    #[track_caller]
    fn check(&self, sets: &[&str], mut round: impl FnMut(&Oracle, &Tensor, &[usize], &Value) -> Tensor) -> Run {
        let run = self.scratch.run(&self.experiment, 1, sets);
        let format = &serde_json::from_str::<Value>(&run.text("model/config.json")).unwrap()["images"];
        let oracle =
            Oracle { mean: format["mean"][0].as_f64().unwrap(), deviation: format["deviation"][0].as_f64().unwrap() };
        let expected =
            run.metrics().iter().fold(self.start.copy(), |x, line| round(&oracle, &x, &ids(&line["clients"]), line));
        let (gap, moved) = (flat(&run).dist(&expected).double_value(&[]), expected.dist(&self.start).double_value(&[]));
        assert!(gap < 1e-4 * moved, "{sets:?}: {gap} apart, after moving {moved}");
        run
    }
}

fn ids(list: &Value) -> Vec<usize> {
    serde_json::from_value(list.clone()).unwrap()
}

struct Oracle {
    mean: f64,
    deviation: f64,
}

impl Oracle {
    fn loss(&self, values: &Tensor, client: usize, label: usize) -> Tensor {
        let parts = values.split_with_sizes([200, 200 * 64, 200, 200 * 200, 5, 5 * 200], 0);
        let layer =
            |x: Tensor, layer: usize| x.linear(&parts[2 * layer + 1].view([-1, x.size()[1]]), Some(&parts[2 * layer]));
        let x = (Tensor::from_slice(&image(client)).to_kind(Kind::Float).unsqueeze(0) - self.mean) / self.deviation;
        layer(layer(layer(x, 0).relu(), 1).relu(), 2).cross_entropy_for_logits(&Tensor::from_slice(&[label as i64]))
    }

    /// The change after these steps, each followed by one along `-correction`, and the sum of their rates.
    fn train(
        &self,
        x: &Tensor,
        client: usize,
        steps: usize,
        solver: Solver,
        correction: Option<&Tensor>,
    ) -> (Tensor, f64) {
        let store = nn::VarStore::new(Device::Cpu);
        let mut y = store.root().var_copy("y", x);
        let mut optimizer = match solver.is_adamw {
            true => nn::AdamW { wd: 0.0, eps: 1e-3, ..Default::default() }.build(&store, LR).unwrap(),
            false => nn::Sgd { momentum: solver.momentum, ..Default::default() }.build(&store, LR).unwrap(),
        };
        let rates = Vec::from_iter((0..steps).map(|step| LR * solver.schedule.map_or(1.0, |share| share(step, steps))));
        for &rate in &rates {
            optimizer.set_lr(rate);
            let label = if solver.flips_labels { 4 - client } else { client };
            optimizer.backward_step(&(self.loss(&y, client, label) + (&y - x).square().sum(None) * (solver.mu / 2.0)));
            correction.inspect(|correction| tch::no_grad(|| y -= *correction * rate));
        }
        (y.detach() - x, rates.iter().sum())
    }

    fn change(&self, x: &Tensor, client: usize, solver: Solver) -> Tensor {
        self.train(x, client, steps(client), solver, None).0
    }

    fn fedavg(&self, x: &Tensor, cohort: &[usize], solver: Solver) -> Tensor {
        weighted(cohort, |client| self.change(x, client, solver))
    }
}

fn steps(client: usize) -> usize {
    SIZES[client].div_ceil(BATCH)
}

fn weighted(cohort: &[usize], mut of_client: impl FnMut(usize) -> Tensor) -> Tensor {
    let total: usize = cohort.iter().map(|&client| SIZES[client]).sum();
    cohort.iter().map(|&client| of_client(client) * (SIZES[client] as f64 / total as f64)).sum()
}

fn stacked(cohort: &[usize], of_client: impl FnMut(usize) -> Tensor) -> Tensor {
    Tensor::stack(&Vec::from_iter(cohort.iter().copied().map(of_client)), 0)
}

const ADAMW: &str = "client.optimizer={kind: adamw, epsilon: 1e-3}";
const SGD: Solver = Solver { momentum: 0.0, is_adamw: false, mu: 0.0, schedule: None, flips_labels: false };
const FALLING: Option<fn(usize, usize) -> f64> = Some(|step, steps| 1.0 - step as f64 / steps as f64);

#[test]
fn fedavg_and_fedprox() {
    let bench = Bench::new();
    for (sets, solver) in [
        (&[][..], SGD),
        (&["algorithm={kind: fedprox, mu: 10}"], Solver { mu: 10.0, ..SGD }),
        (
            &["algorithm={kind: fedprox, mu: 2}", ADAMW, "client.step_schedule=linear"],
            Solver { mu: 2.0, is_adamw: true, schedule: FALLING, ..SGD },
        ),
    ] {
        bench.check(sets, |oracle, x, cohort, _| x + oracle.fedavg(x, cohort, solver));
    }
    let equally = |oracle: &Oracle, x: &Tensor, cohort: &[usize]| {
        stacked(cohort, |client| oracle.change(x, client, SGD)).mean_dim(0, false, None)
    };
    bench.check(&["server.weighting=equal"], |oracle, x, cohort, _| x + equally(oracle, x, cohort));
}

#[test]
fn a_schedule_over_rounds_sets_each_rounds_rate() {
    let shares: [fn(usize, usize) -> f64; ROUNDS] = [|_, _| 1.0, |_, _| 1.0, |_, _| 0.8, |_, _| 0.4];
    Bench::new().check(&["client.schedule={kind: cosine, warmup: 1, floor: 0.002}"], |oracle, x, cohort, line| {
        let share = shares[line["round"].as_u64().unwrap() as usize - 1];
        assert!((line["lr"].as_f64().unwrap() - LR * share(0, 0)).abs() < 1e-12);
        x + oracle.fedavg(x, cohort, Solver { schedule: Some(share), ..SGD })
    });
}

#[test]
fn scaffold_keeps_c_the_mean_of_all_clients() {
    let bench = Bench::new();
    for (set, solver) in [
        ("seed=0", SGD),
        ("client.step_schedule=linear", Solver { schedule: FALLING, ..SGD }),
        (ADAMW, Solver { is_adamw: true, ..SGD }),
    ] {
        let controls = bench.start.zeros_like().repeat([5, 1]);
        let run = bench.check(&["algorithm=scaffold", set], |oracle, x, cohort, _| {
            let c = controls.mean_dim(0, false, None);
            let train = |client: usize| {
                let mut own = controls.get(client as i64);
                let (change, rates) = oracle.train(x, client, steps(client), solver, Some(&(&c - &own)));
                own -= &c + &change / rates;
                change
            };
            x + if solver.is_adamw { weighted(cohort, train) } else { stacked(cohort, train).mean_dim(0, false, None) }
        });
        assert_eq!([run.last("bytes_up"), run.last("bytes_down")], [(4 * 2 * 4 * bench.start.numel()) as f64; 2]);
    }
}

#[test]
fn fednova_normalises_changes_and_not_weights() {
    let bench = Bench::new();
    type Case<'a> = (&'a str, Solver, fn(f64) -> f64);
    let cases: [Case; 3] = [
        ("seed=0", SGD, |k| k),
        ("client.momentum=0.5", Solver { momentum: 0.5, ..SGD }, |k| (k - (1.0 - 0.5_f64.powf(k))) / 0.5),
        ("algorithm.mu=10", Solver { mu: 10.0, ..SGD }, |k| (1.0 - 0.9_f64.powf(k)) / 0.1),
    ];
    for (set, solver, a) in cases {
        bench.check(&["algorithm=fednova", set], |oracle, x, cohort, _| {
            let effective = weighted(cohort, |client| Tensor::from(a(steps(client) as f64) as f32));
            x + effective * weighted(cohort, |client| oracle.change(x, client, solver) / a(steps(client) as f64))
        });
    }
}

#[test]
fn fedadam_follows_the_weighted_change() {
    let bench = Bench::new();
    let (mut u, mut v) = (bench.start.zeros_like(), bench.start.full_like(1e-6));
    bench.check(&["server.optimizer=adam"], |oracle, x, cohort, _| {
        let change = oracle.fedavg(x, cohort, SGD);
        (u, v) = (&u * 0.9 + &change * 0.1, &v * 0.99 + change.square() * 0.01);
        x + &u * 0.01 / (v.sqrt() + 1e-3)
    });
}

#[test]
fn the_baselines_send_nothing_and_central_keeps_its_optimizer() {
    let bench = Bench::new();
    let local = bench.check(&["algorithm={kind: local, client: 3}"], |oracle, x, _, _| x + oracle.change(x, 3, SGD));
    assert_eq!(local.last("bytes_up") + local.last("bytes_down"), 0.0);

    let store = nn::VarStore::new(Device::Cpu);
    let y = store.root().var_copy("y", &bench.start);
    let mut optimizer = nn::AdamW { wd: 0.0, eps: 1e-3, ..Default::default() }.build(&store, LR).unwrap();
    bench.check(&["algorithm=central", ADAMW, "client.batch_size=99", "client.epochs=2"], |oracle, _, _, _| {
        (0..2).for_each(|_| {
            optimizer.backward_step(&weighted(&[0, 1, 2, 3, 4], |client| oracle.loss(&y, client, client)))
        });
        y.detach().copy()
    });
}

#[test]
fn the_attackers_that_the_metrics_name_are_those_that_attack() {
    let bench = Bench::new();
    let attacks = |line: &Value, client| ids(&line["attackers"]).contains(&client);
    let run = bench.check(&["attack=label_flip"], |oracle, x, cohort, line| {
        x + weighted(cohort, |client| oracle.change(x, client, Solver { flips_labels: attacks(line, client), ..SGD }))
    });
    assert!(run.metrics().iter().all(|line| ids(&line["attackers"]).len() == 1));
    bench.check(&["attack=sign", "aggregator=trimmed_mean"], |oracle, x, cohort, line| {
        let sent = stacked(cohort, |client| oracle.change(x, client, SGD) * if attacks(line, client) { -1 } else { 1 });
        x + sent.sort(0, false).0.narrow(0, 1, 2).mean_dim(0, false, None)
    });
    let run = bench.check(
        &["attack={kind: inner_product, epsilon: 2, fixed: true, clients: 40%}"],
        |oracle, x, cohort, line| {
            let honest = Vec::from_iter(cohort.iter().copied().filter(|&client| !attacks(line, client)));
            let forged = stacked(&honest, |client| oracle.change(x, client, SGD)).mean_dim(0, false, None) * -2;
            x + weighted(
                cohort,
                |client| if attacks(line, client) { forged.copy() } else { oracle.change(x, client, SGD) },
            )
        },
    );
    assert_eq!(
        std::collections::BTreeSet::from_iter(run.metrics().iter().flat_map(|line| ids(&line["attackers"]))).len(),
        2
    );
}

#[test]
fn top_k_sends_later_what_it_left_out() {
    let bench = Bench::new();
    let residuals = bench.start.zeros_like().repeat([5, 1]);
    let run = bench.check(&["compression={kind: top_k, k: 50}"], |oracle, x, cohort, _| {
        x + weighted(cohort, |client| {
            let mut owed = residuals.get(client as i64);
            owed += oracle.change(x, client, SGD);
            let sent = &owed * owed.abs().ge_tensor(&owed.abs().sort(0, true).0.get(49));
            owed -= &sent;
            sent
        })
    });
    assert_eq!(run.last("bytes_up"), 4.0 * 50.0 * 8.0);
}

#[test]
fn a_private_round_clips_and_divides_by_the_expected_cohort() {
    let bench = Bench::new();
    let run = bench.check(
        &["privacy={clip_norm: 0.15, noise_multiplier: 0}", "clients_per_round=2", "rounds=25"],
        |oracle, x, cohort, _| {
            let clipped = |change: Tensor| &change * (0.15 / change.norm().double_value(&[])).min(1.0);
            cohort.iter().fold(x.copy(), |sum, &client| sum + clipped(oracle.change(x, client, SGD)) / 2)
        },
    );
    assert!(run.metrics().iter().any(|line| line["train_loss"].is_null() && line["clients"] == json!([])));
}

#[test]
fn every_private_round_adds_its_noise_and_spends_its_epsilon_even_if_empty() {
    let bench = Bench::new();
    let sets = ["client.lr=0", "privacy={clip_norm: 0.3, noise_multiplier: 1.1}", "clients_per_round=1", "rounds=25"];
    let run = bench.scratch.run(&bench.experiment, 1, &sets);
    assert!(run.metrics().iter().filter(|line| line["clients"] == json!([])).count() > 3);
    assert!(((flat(&run) - &bench.start).std(true).double_value(&[]) / (0.3 * 1.1 * 5.0) - 1.0).abs() < 0.01);
    assert!(run.metrics().is_sorted_by(|a, b| a["epsilon"].as_f64().unwrap() < b["epsilon"].as_f64().unwrap()));

    let spent = format!("privacy.epsilon={}", run.last("epsilon"));
    let budgeted = bench.scratch.run(&bench.experiment, 1, &[&sets[..], &[&spent]].concat());
    crate::common::assert_says(&budgeted.said, "noise multiplier 1.1000");
    assert!((0.999..=1.0).contains(&(budgeted.last("epsilon") / run.last("epsilon"))));
}
