//! Split learning: it equals ordinary training, and its followers learn nothing of the data but lengths.

use crate::common::{Run, Scratch, assert_says, fixture, json_lines, text_experiment};
use serde_json::{Value, json};

/// Rounds of one step, so that every step's loss is a metric.
fn stepping(task: &str, model: &str, fields: Value) -> Value {
    let mut experiment = text_experiment(task, model, fields);
    (experiment["algorithm"], experiment["rounds"]) = ("split".into(), 4.into());
    experiment["client"] = json!({
        "optimizer": "sgd", "lr": 0.05, "momentum": 0.5, "weight_decay": 0.01, "decay_vectors": false, "clip_norm": 0.5,
        "batch_size": 7, "steps": 1,
    });
    experiment
}

fn gpt2() -> Value {
    stepping("lm", "gpt2-next", json!({"prompt": "text", "response": "chosen"}))
}

fn pangu() -> Value {
    let mut experiment = stepping("lm", "", json!({"text": "chosen"}));
    experiment["model"] = json!({"name": "pangu_tiny", "tokenizer": fixture("gpt2-next")});
    experiment
}

#[track_caller]
fn assert_same_steps(ours: &Run, theirs: &Run) {
    ours.assert_agrees_with(theirs);
    for (ours, theirs) in ours.metrics().iter().zip(theirs.metrics()) {
        let [ours, theirs] = [ours, &theirs].map(|record| record["train_loss"].as_f64().unwrap());
        assert!((ours - theirs).abs() < 1e-5, "{ours} is not {theirs}");
    }
}

#[test]
fn it_equals_central_training_step_for_step_on_any_number_of_ranks() {
    let llama = stepping("lm", "llama-next", json!({"text": "chosen"}));
    for experiment in [gpt2(), llama, stepping("classification", "bert-example", json!({})), pangu()] {
        let scratch = Scratch::new();
        let central = scratch.run(&experiment, 1, &["algorithm=central"]);
        assert!(central.distance(&scratch.run(&experiment, 1, &["client.lr=0"])) > 1e-3);
        for ranks in 1..=3 {
            assert_same_steps(&scratch.run(&experiment, ranks, &[]), &central);
        }
    }
}

#[test]
fn it_equals_central_training_with_adapters_other_cuts_and_other_tasks() {
    let (tagging, classes) =
        (stepping("tagging", "bert-token", json!({})), stepping("classification", "bert-example", json!({})));
    let cases: [(&Value, &[&str], &str); 7] = [
        (&tagging, &["model.adapter=lora", "client.accumulation=2", "client.validation=20%"], "{kind: split}"),
        (&tagging, &["model.adapter=prefix"], "{kind: split, micro_batches: 1}"),
        (&classes, &["model.adapter=prompt"], "{kind: split, micro_batches: 30}"),
        (&classes, &["model.frozen=[embeddings, layer.0]"], "{kind: split, cuts: [0, 1]}"),
        (&gpt2(), &["model.checkpointing=true"], "{kind: split, cuts: [1, 2]}"),
        (&gpt2(), &["model.adapter=ia3", "model.quantisation=int8"], "{kind: split}"),
        (
            &gpt2(),
            &["client.steps=3", "client.schedule={kind: cosine, warmup: 2}", "client.schedule_steps=true"],
            "split",
        ),
    ];
    for (experiment, sets, algorithm) in cases {
        let scratch = Scratch::new();
        let run =
            |ranks, algorithm| scratch.run(experiment, ranks, &[sets, &[&format!("algorithm={algorithm}")]].concat());
        assert_same_steps(&run(2, algorithm), &run(1, "central"));
    }
}

#[test]
fn adamw_carries_on_across_jobs_with_other_ranks() {
    let (scratch, mut experiment) = (Scratch::new(), gpt2());
    experiment["client"] =
        json!({"lr": 1e-3, "weight_decay": 0.1, "steps": 2, "optimizer": {"kind": "adamw", "epsilon": 1e-3}});
    let legs = [(3, "rounds=1"), (1, "rounds=3"), (2, "rounds=4")]
        .map(|(ranks, set)| scratch.finish("legs", scratch.run_command("legs", &experiment, ranks, &[set])));
    assert_same_steps(&legs[2], &scratch.run(&experiment, 1, &["algorithm=central", "client.decay_vectors=false"]));
}

#[test]
fn followers_receive_the_same_but_for_activations_whatever_the_tokens_and_labels() {
    let scratch = Scratch::new();
    // What follows the prompt is labelled, so the two files also differ in which positions are.
    let received = |name: &str, rows: [[&str; 2]; 2], task: &str, model: &str, fields: Value| {
        let lines = rows.map(|[text, label]| json!({"text": text, "label": label}).to_string() + "\n").concat();
        let mut experiment = stepping(task, model, fields);
        experiment["data"]["train"] = json!(scratch.write(&format!("{name}.jsonl"), lines.repeat(4)));
        (experiment["partition"], experiment["clients_per_round"]) = (json!({"clients": 1}), 1.into());
        let mut command = scratch.run_command("run", &experiment, 3, &[]);
        command.env("RUST_LOG", "fedmpi::federation::split=trace");
        let said = scratch.finish("run", command).said;
        std::fs::remove_dir_all(scratch.path("run")).unwrap();
        // The clipping factor follows from the gradient's norm.
        let of_party = |party| said.lines().filter(move |line| line.contains(party) && !line.contains("Step("));
        let mut lines =
            Vec::from_iter(of_party("party 1 receives").chain(of_party("party 2 receives")).map(String::from));
        assert!(
            lines.iter().any(|line| line.contains("Forward { lengths")) && !lines.concat().contains(name),
            "{said}"
        );
        lines.sort();
        lines
    };
    let classes = |name, rows| received(name, rows, "classification", "bert-example", json!({}));
    assert_eq!(
        classes("apple", [["a b", "apple"], ["b a", "pear"]]),
        classes("plum", [["c d", "plum"], ["d d", "fig"]])
    );
    let replies = |name, rows| received(name, rows, "lm", "gpt2-next", json!({"prompt": "text", "response": "label"}));
    assert_eq!(replies("early", [["1", "234"], ["5", "678"]]), replies("late", [["987", "6"], ["543", "2"]]));
    assert_ne!(replies("early", [["1", "234"], ["5", "678"]]), replies("longer", [["1", "2345"], ["5", "6789"]]));
}

#[test]
fn pangu_learns_from_scratch_and_its_model_can_be_used() {
    let (scratch, mut experiment) = (Scratch::new(), pangu());
    experiment["client"] = json!({"lr": 1e-3, "steps": 25, "batch_size": 8, "clip_norm": 1, "schedule": {"kind": "constant", "warmup": 20}});
    let run = scratch.run(&experiment, 2, &["data.limit="]);
    assert!(run.last("test_loss") < 0.8 * run.metrics()[0]["train_loss"].as_f64().unwrap());
    assert_says(&scratch.output(&["evaluate", "run0"]), &format!("loss {:.3}", run.last("test_loss"))[..9]);
    assert!(!scratch.output(&["generate", "run0", "Your", "-n", "4"]).is_empty());
}

#[test]
fn pangu_sees_nothing_across_the_end_of_a_document() {
    let scratch = Scratch::new();
    scratch.run(&pangu(), 1, &["rounds=1"]);
    let config: Value =
        serde_json::from_slice(&std::fs::read(fixture("gpt2-next").join("tokenizer.json")).unwrap()).unwrap();
    let end =
        config["added_tokens"].as_array().unwrap().iter().find(|token| token["id"] == end_id()).unwrap()["content"]
            .as_str()
            .unwrap();
    let losses = |name: &str, texts: &[String]| {
        scratch.write(name, texts.iter().map(|text| json!({"chosen": text}).to_string() + "\n").collect::<String>());
        scratch.output(&["evaluate", "run0", name, "-o", "predictions.jsonl"]);
        let lines = json_lines(&std::fs::read_to_string(scratch.path("predictions.jsonl")).unwrap());
        Vec::from_iter(lines.iter().map(|line| line["loss"].as_f64().unwrap()))
    };
    let documents = ["It will rain today.", "Your alarm is set."].map(String::from);
    assert_eq!(losses("joined.jsonl", &[documents.join(end)]), losses("apart.jsonl", &documents));
}

fn end_id() -> Value {
    serde_json::from_slice::<Value>(&std::fs::read(fixture("gpt2-next").join("config.json")).unwrap()).unwrap()["eos_token_id"].take()
}

#[test]
fn compression_and_privacy_change_the_bytes_and_the_result_but_not_with_the_ranks() {
    let (scratch, experiment) = (Scratch::new(), stepping("classification", "bert-example", json!({})));
    let plain = scratch.run(&experiment, 1, &[]);
    let first = json_lines(&plain.text("metrics.jsonl")).remove(0);
    for phase in ["receive", "forward", "send", "backward", "update"] {
        assert!(
            first[format!("{phase}_seconds")]
                .as_array()
                .unwrap()
                .iter()
                .map(|time| time.as_f64().unwrap() > 0.0)
                .eq([true; 2])
        );
    }
    assert_eq!(first["bytes_sent"], json!([first["bytes_up"], first["bytes_down"]]));
    for (set, most_bytes) in
        [("bits=8", 0.4), ("bits=3", 0.25), ("embedding_privacy.epsilon=5", 0.6), ("label_privacy.epsilon=1", 1.0)]
    {
        let set = format!("algorithm.{set}");
        let run = scratch.run(&experiment, 1, &[&set]);
        assert!(run.last("bytes_up") <= most_bytes * plain.last("bytes_up"), "{set}");
        assert!((1e-6..0.2).contains(&run.distance(&plain)), "{set}");
        scratch.run(&experiment, 3, &[&set]).assert_agrees_with(&run);
    }
}

#[test]
fn in_fp16_all_parties_skip_a_step_that_overflows() {
    let (scratch, mut experiment) = (Scratch::new(), stepping("classification", "bert-example", json!({})));
    // A large classifier makes the first scaled gradients overflow.
    let large = scratch.run(
        &experiment,
        1,
        &["client={optimizer: adamw, lr: 30, steps: 1}", "rounds=1", "model.frozen=[bert]"],
    );
    experiment["model"] = json!({"name": large.folder.join("model"), "precision": "fp16"});
    assert_eq!(scratch.run(&experiment, 3, &["rounds=1"]).distance(&large), 0.0);
    let later = scratch.run(&experiment, 3, &["rounds=12"]);
    assert!(later.distance(&large) > 1e-3);
    ["rounds=2", "rounds=12"].map(|set| scratch.finish("legs", scratch.run_command("legs", &experiment, 3, &[set])))[1]
        .assert_identical_to(&later);
}

#[test]
fn what_cannot_be_split_is_refused() {
    let scratch = Scratch::new();
    for (ranks, set, expected) in [
        (4, "seed=1", "2 blocks for 3 followers"),
        (3, "algorithm.cuts=[0, 2]", "are for 2 ranks"),
        (1, "algorithm.cuts=[1, 3]", "to the model's 2 blocks"),
        (1, "algorithm.bits=9", "from 1 to 8"),
        (1, "algorithm.label_privacy.epsilon=1", "a language model's labels are its inputs"),
        (1, "compression=top_k", "`compression` has nothing to act on"),
        (1, "model={name: pangu_tiny}", "needs a `model.tokenizer`"),
    ] {
        assert_says(&scratch.refusal(&gpt2(), ranks, &[set]), expected);
    }
    assert_says(&scratch.refusal(&scratch.image_experiment("mlp"), 1, &["algorithm=split"]), "cuts a transformer");
}
