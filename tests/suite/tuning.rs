//! Tuning language models: adapters, preferences, prompts, fewer bits, and evaluation by generation.

use std::f64::consts::LN_2;

use crate::common::{Scratch, assert_says, fixture, in_repository, json_lines, only_error, text_experiment};
use serde_json::{Value, json};

fn replies() -> Value {
    let mut experiment = text_experiment("lm", "llama-next", json!({"prompt": "text", "response": "chosen"}));
    experiment["model"]["adapter"] = "lora".into();
    experiment
}

fn pairs() -> Value {
    let mut experiment = text_experiment("dpo", "llama-next", json!({"prompt": "text"}));
    experiment["model"] = json!({"name": fixture("llama-next")});
    experiment
}

fn sample() -> Vec<Value> {
    json_lines(&std::fs::read_to_string(in_repository("experiments/sample/requests.jsonl")).unwrap())
}

#[test]
fn every_adapter_learns_in_groups_and_a_second_run_starts_where_it_ended() {
    let tags = text_experiment("tagging", "bert-token", json!({"max_length": 100}));
    for (mut experiment, adapter) in [
        (replies(), json!({"kind": "lora", "dropout": 0.2, "rslora": true, "targets": "all-linear"})),
        (replies(), json!("ia3")),
        (replies(), json!({"kind": "prefix", "tokens": 4})),
        (tags, json!({"kind": "prompt_tuning", "tokens": 4})),
    ] {
        experiment["model"]["adapter"] = adapter;
        let scratch = Scratch::new();
        let run = scratch.run(&experiment, 1, &["group_size=5"]);
        assert!(run.last("test_loss") < run.metrics()[0]["test_loss"].as_f64().unwrap(), "{experiment}");
        scratch.run(&experiment, 1, &["group_size=1", "model.checkpointing=true"]).assert_agrees_with(&run);
        let still = scratch.run(&experiment, 1, &["model={name: run0/model}", "client.lr=0", "rounds=1"]);
        assert_eq!((still.distance(&run), still.last("test_loss")), (0.0, run.last("test_loss")));
        let refusal = scratch.refusal(&experiment, 1, &["model={name: run0/model, adapter: lora}"]);
        assert_says(&refusal, "leave it out to train that one on");
    }
}

#[test]
fn what_cannot_be_tuned_as_asked_is_refused() {
    let scratch = Scratch::new();
    crate::common::files_in(&in_repository("tests/fixtures/adapters/llama-next.rslora")).into_iter().for_each(
        |(name, bytes)| {
            let config =
                || String::from_utf8_lossy(&bytes).replace("\"use_dora\": false", "\"use_dora\": true").into_bytes();
            scratch.write(&format!("dora/{name}"), if name.ends_with(".json") { config() } else { bytes.clone() });
            scratch.write(&format!("plain/{name}"), bytes);
        },
    );
    let (on_gpt2, prefixed) = (
        format!("model={{name: plain, base: {}}}", fixture("gpt2-next").display()),
        format!("model={{name: {}, adapter: prefix}}", fixture("distilbert-token").display()),
    );
    for (set, expected) in [
        ("model={name: dora}", "`use_dora` is true, which is not implemented"),
        ("model={name: plain}", "the adapter's base model, which `model.base` can replace"),
        (&on_gpt2, "unknown layer `model.layers.0"),
        (&prefixed, "peft has no prefix tuning for DistilBert"),
        ("model.adapter={kind: prompt, tokens: 160}", "the model reads at most 160"),
        ("model.adapter={kind: ia3, feed_forward: [up_proj]}", "`up_proj` is not among the targets"),
        ("data.template=chat", "the model has no chat template"),
        ("data.system=Hello", "need a `data.template`"),
        ("task.generation.top_p=2", "`top_p` is a share"),
    ] {
        assert_says(&scratch.refusal(&replies(), 1, &[set]), expected);
    }
    assert_says(
        &scratch.refusal(&replies(), 1, &["model.adapter=", "model.quantisation=nf4"]),
        "add a `model.adapter`",
    );
}

#[test]
fn dpo_starts_at_ln_2_from_an_adapter_and_learns_on_any_ranks() {
    let scratch = Scratch::new();
    scratch.run(&replies(), 1, &["model.adapter.dropout=0.3", "client.lr=0.5"]);
    let sets =
        ["model.name=run0/model", "client={optimizer: {kind: adamw, epsilon: 0.1}, lr: 0.05, steps: 1}", "rounds=8"];
    let run = scratch.run(&pairs(), 1, &sets);
    let first = &run.metrics()[0];
    assert!(
        (first["train_loss"].as_f64().unwrap() - LN_2).abs() < 1e-5
            && first["train_reward_margin"].as_f64().unwrap().abs() < 1e-5
    );
    assert!(
        run.last("test_accuracy") > 0.65 && run.last("test_reward_margin") > 0.05 && run.last("test_loss") < LN_2,
        "{}",
        run.said
    );
    scratch.run(&pairs(), 3, &sets).assert_agrees_with(&run);
    let flipped = scratch.run(&pairs(), 1, &[&sets[..], &["attack={kind: label_flip, clients: 4}"]].concat());
    assert!(flipped.last("test_reward_margin") < 0.0);
}

#[test]
fn every_form_of_a_preference_gives_the_same_run() {
    let scratch = Scratch::new();
    let message = |role: &str, text: &Value| json!({"role": role, "content": text});
    let shared = |from: &str, text: &Value| json!({"from": from, "value": text});
    type Form<'a> = &'a dyn Fn(&Value, &Value) -> (Value, Value);
    let forms: [Form; 5] = [
        &|prompt, reply| (json!({"prompt": prompt}), reply.clone()),
        &|prompt, reply| (json!({"prompt": [message("user", prompt)]}), json!([message("assistant", reply)])),
        &|prompt, reply| {
            (
                json!({"prompt": "unused"}),
                json!([message("user", prompt), message("assistant", &json!([{"type": "text", "text": reply}]))]),
            )
        },
        &|prompt, reply| (json!({"conversations": [shared("human", prompt)]}), shared("gpt", reply)),
        &|prompt, reply| {
            (
                json!({}),
                format!("\n\nHuman: {}\n\nAssistant: {}", prompt.as_str().unwrap(), reply.as_str().unwrap()).into(),
            )
        },
    ];
    let runs = forms.map(|form| {
        // The last row's replies are alike.
        let rows =
            sample().into_iter().take(30).chain([json!({"text": "Hello", "chosen": "Yes", "rejected": "Yes"})]).map(
                |row| {
                    let (mut own, chosen) = form(&row["text"], &row["chosen"]);
                    (own["chosen"], own["rejected"]) = (chosen, form(&row["text"], &row["rejected"]).1);
                    own
                },
            );
        scratch.write("pairs.json", Value::from_iter(rows).to_string());
        scratch.run(&pairs(), 1, &["data={train: pairs.json, test: 20%, template: vicuna, system: Hi}"])
    });
    assert_says(&runs[0].said, "two replies that are alike, as far as `data.max_length` reaches: 1");
    runs.iter().for_each(|run| run.assert_identical_to(&runs[0]));
}

#[test]
fn alpaca_and_vicuna_are_their_published_layouts() {
    let scratch = Scratch::new();
    let rows = sample()
        .into_iter()
        .take(12)
        .map(|row| json!({"instruction": row["text"], "input": row["intent"], "output": row["chosen"]}));
    scratch.write("rows.json", Value::from_iter(rows).to_string());
    let loss = |data: Value, task: &str| {
        let mut experiment = replies();
        (experiment["data"], experiment["task"]) = (data, json!({"kind": "lm", "loss_on": task}));
        scratch.run(&experiment, 1, &["data.train=rows.json", "rounds=1"]).last("train_loss")
    };
    let alpaca = "Be brief.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n";
    let templated = loss(json!({"template": "alpaca", "system": "Be brief."}), "replies");
    assert_eq!(templated, loss(json!({"prompt": alpaca}), "replies"));
    assert_ne!(templated, loss(json!({"prompt": alpaca}), "everything"));
    let vicuna = json!({"prompt": "Be brief. USER: {instruction}\n\n{input} ASSISTANT:", "response": " {output}"});
    assert_eq!(loss(json!({"template": "vicuna", "system": "Be brief."}), "everything"), loss(vicuna, "everything"));
}

#[test]
fn fewer_bits_train_alike_on_ranks_that_share_their_weights() {
    let scratch = Scratch::new();
    let exact = scratch.run(&replies(), 1, &[]);
    for sets in [["model.precision=bf16", "model.quantisation=int8"], ["model.precision=fp16", "seed=0"]] {
        let (alone, shared) = (scratch.run(&replies(), 1, &sets), scratch.run(&replies(), 3, &sets));
        assert!(
            alone.distance(&shared) < 2e-3 && (1e-7..5e-3).contains(&alone.distance(&exact)),
            "{sets:?}: {}",
            alone.distance(&exact)
        );
    }
}

#[test]
fn a_step_that_overflows_in_fp16_is_repeated_and_not_lost() {
    let scratch = Scratch::new();
    // Such a beta gives scores a gradient of 20, which the first scale takes past fp16's range.
    let sets =
        |precision| ["task.beta=40", "client.batch_size=1", "client.lr=1e-5", "client.steps=1", "rounds=1", precision];
    let [still, exact, narrow] =
        ["client.lr=0", "model.precision=fp32", "model.precision=fp16"].map(|set| scratch.run(&pairs(), 1, &sets(set)));
    assert!(
        narrow.distance(&exact) < 0.5 * exact.distance(&still),
        "{} {}",
        narrow.distance(&exact),
        exact.distance(&still)
    );
}

#[test]
fn prompted_classification_reads_its_words_by_class_name() {
    let scratch = Scratch::new();
    let mut rows = sample();
    rows.retain(|row| ["weather", "recipe"].contains(&row["intent"].as_str().unwrap()));
    scratch.write("two.json", json!(rows).to_string());
    let fields = json!({"train": "two.json", "prompt": "{text} It is", "label": "intent", "label_words": {"weather": " w", "recipe": " r"}});
    let experiment = text_experiment("prompted_classification", "gpt2-next", fields);
    let run = scratch.run(&experiment, 1, &["group_size=5"]);
    assert!(
        scratch
            .run(&experiment, 1, &["client={lr: 0.01, epochs: 5}", "rounds=5", "data.prompt='{intent}:'"])
            .last("train_accuracy")
            > 0.9
    );
    // Weight decay makes each client hold the whole table.
    scratch
        .run(&experiment, 3, &["data.label_words={recipe: ' r', weather: ' w'}", "client.weight_decay=1e-12"])
        .assert_agrees_with(&run);
    assert_says(
        &scratch.refusal(&experiment, 1, &["data.label_words.recipe=' wz'"]),
        "\" w\" and \" wz\" start with the same token",
    );
    assert_says(
        &scratch.refusal(&experiment, 1, &["data.label_words={weather: ' w', other: ' r'}"]),
        "`recipe` is not in `data.label_words`",
    );
}

#[test]
fn published_layouts_need_no_column_names() {
    let scratch = Scratch::new();
    let (answer, question) = (
        |label| json!({"text": "it is", "label": label}),
        |text: &str| json!({"question": "Who?", "answers": [{"text": text}, {"text": "both"}]}),
    );
    let date = json!({"number": "", "spans": [], "date": {"day": "", "month": "May", "year": "1900"}});
    let drop = json!({"one": {"passage": "So.", "qa_pairs": [{"question": "When?", "answer": date}, {"question": "Who?", "answer": {"spans": ["he", "she"]}}]}});
    for (file, template, expected) in [
        (
            json!({"data": [{"title": "T", "paragraphs": [{"context": "So.", "qas": [question("he"), question("she")]}]}]}),
            "",
            json!([["he", "both"], ["she", "both"]]),
        ),
        (drop, "", json!([["May 1900"], ["he, she"]])),
        (json!([{"document": "So.", "summary": "a"}, {"document": "No.", "summary": "b"}]), "", json!([["a"], ["b"]])),
        (
            json!({"passage": {"text": "So.", "questions": [{"question": "Is it?", "answers": [answer(1), answer(0)]}]}}),
            "multirc",
            json!(["true", "false"]),
        ),
        (
            json!(
                ([false, true]).map(
                    |label| json!({"text": "So.", "target": {"span1_text": "a", "span2_text": "b"}, "label": label})
                )
            ),
            "wsc",
            json!(["false", "true"]),
        ),
    ] {
        scratch.write("rows.json", file.to_string());
        let mut experiment = json!({"task": {"kind": "lm", "generation": {"max_new_tokens": 3}}, "rounds": 1, "partition": {"clients": 1}, "data": {"train": "rows.json"}, "model": {"name": fixture("gpt2-next")}});
        if !template.is_empty() {
            experiment["task"] = "prompted_classification".into();
            experiment["data"] =
                json!({"train": "rows.json", "template": template, "label_words": {"false": " n", "true": " y"}});
        }
        let run = scratch.run(&experiment, 1, &[]);
        scratch.output(&["evaluate", run.folder.to_str().unwrap(), "rows.json"]);
        let wanted = json_lines(&run.text("predictions/rows.jsonl"))
            .into_iter()
            .map(|line| line[if template.is_empty() { "answers" } else { "label" }].clone());
        assert_eq!(Value::from_iter(wanted), expected);
    }
}

#[test]
fn a_model_that_learns_to_write_its_labels_is_scored_by_what_it_writes() {
    let scratch = Scratch::new();
    let rows =
        (0..40).map(|row| json!({"prompt": (["sun", "rain"][row % 2]), "response": (["up now", "down"][row % 2])}));
    scratch.write("rows.json", Value::from_iter(rows).to_string());
    let experiment = json!({
        "task": {"kind": "lm", "generation": {"max_new_tokens": 8}}, "rounds": 8, "partition": {"clients": 2},
        "data": {"train": "rows.json", "test": "20%"}, "model": {"name": fixture("llama-next")}, "client": {"lr": 0.01, "batch_size": 2},
    });
    let run = scratch.run(&experiment, 3, &[]);
    assert_eq!(["test_exact_match", "test_f1", "test_rouge_l"].map(|metric| run.last(metric)), [1.0; 3]);
    let labelled =
        scratch.run(&experiment, 1, &["data.labels=[Up, down]", "partition=dirichlet", "partition.alpha=100"]);
    assert_eq!(["test_accuracy", "test_matthews"].map(|metric| labelled.last(metric)), [1.0; 2]);
    assert_eq!(scratch.run(&experiment, 1, &["client.lr=0", "rounds=1"]).last("test_exact_match"), 0.0);

    assert_eq!(scratch.output(&["generate", "run0", "sun"]), "up now\n");
    assert_eq!(scratch.output(&["generate", "run0/model", "sun", "--stop", " n", "--beams", "2"]), "up\n");
    assert_eq!(scratch.output(&["generate", "run0", "sun", "--set", "model.precision=bf16"]), "up now\n");
    scratch.write("prompts.txt", "\u{feff}rain\r\n\r\nsun\r\n");
    let texts = |more: &[&str]| {
        Vec::from_iter(
            json_lines(&scratch.output(&[&["generate", "run0", "-f", "prompts.txt"], more].concat()))
                .iter()
                .map(|line| line["text"].clone()),
        )
    };
    assert_eq!(texts(&[]), ["down", "up now"]);
    assert_eq!(texts(&["--temperature=9"]), texts(&["--temperature=9", "--batch-size=1"]));
    assert_ne!(texts(&["--temperature=9"]), texts(&["--temperature=9", "--seed=1"]));
}

#[test]
fn evaluate_repeats_a_runs_scores_and_export_keeps_them() {
    let scratch = Scratch::new();
    let mut classes = text_experiment("classification", "bert-example", json!({"label": "intent"}));
    classes["model"]["adapter"] = "ia3".into();
    for experiment in [
        classes,
        scratch.image_experiment("cnn"),
        text_experiment("tagging", "gpt2-token", json!({})),
        pairs(),
        replies(),
    ] {
        let run = scratch.run(&experiment, 1, &[]);
        let folder = run.folder.to_str().unwrap();
        let printed = scratch.output(&["evaluate", folder]);
        for (name, value) in printed.lines().skip(1).map(|line| line.split_once(' ').unwrap()) {
            assert!(
                (value.parse::<f64>().unwrap() - run.last(&format!("test_{name}"))).abs()
                    < 1e-5 * value.parse::<f64>().unwrap().max(1.0),
                "{printed}"
            );
        }
        assert_says(&printed, &format!("examples {}\nloss", run.text("predictions/test.jsonl").lines().count()));
        if experiment["model"]["adapter"].is_string() {
            scratch.output(&["export", folder]);
            let merged =
                scratch.run(&experiment, 1, &[&format!("model={{name: {folder}/merged}}"), "client.lr=0", "rounds=1"]);
            assert!((merged.last("test_loss") - run.last("test_loss")).abs() < 1e-5);
            assert_says(&only_error(scratch.command(1, &["export", folder])), "exists already");
        }
    }
    // The classes are the run's, whichever of them a file has.
    scratch.write("one.csv", "text,intent\nIs it cold?,weather\n,weather\nWhat?,riddle\n");
    scratch.output(&["evaluate", "run0", "one.csv", "--predictions", "said.jsonl"]);
    let lines = json_lines(&std::fs::read_to_string(scratch.path("said.jsonl")).unwrap());
    assert_eq!(
        json!(Vec::from_iter(lines.iter().map(|line| [&line["row"], &line["label"]]))),
        json!([[0, "weather"], [2, "riddle"]])
    );
    assert_says(
        &only_error(scratch.command(1, &["evaluate", "run0", "one.csv", "-o", "one.csv"])),
        "holds no predictions",
    );
    assert_says(&only_error(scratch.command(1, &["generate", "run0", "Hello"])), "writes no text");
}

#[test]
fn a_model_keeps_its_layout_and_its_files_are_known_by_content() {
    let scratch = Scratch::new();
    scratch.run(&replies(), 1, &["data.template=alpaca", "data.system=Hi", "model.adapter="]);
    let preferring = scratch.run(&pairs(), 1, &["model={name: run0/model, adapter: lora}", "data.system=Hi"]);
    assert_says(&preferring.text("config.yaml"), "template: alpaca");
    scratch.output(&["export", "run1", "-o", "elsewhere"]);
    let written = |model| scratch.output(&["generate", model, "Hello", "-n", "9", "--set", "data.system=Hi"]);
    assert_eq!(written("elsewhere"), written("run1"));

    let extended = ["data.template=alpaca", "data.system=Hi", "model.adapter=", "rounds=3"];
    scratch.finish("run0", scratch.run_command("run0", &replies(), 1, &extended));
    for command in ["evaluate", "export"] {
        assert_says(&only_error(scratch.command(1, &[command, "run1"])), "has changed since the adapter was trained");
    }
    scratch.write("rows.json", json!(sample()[..40]).to_string());
    scratch.run(&replies(), 1, &["data.train=rows.json"]);
    scratch.write("rows.json", json!(sample()[1..40]).to_string());
    assert_says(&only_error(scratch.command(1, &["evaluate", "run2"])), "`data.train` has other content");
}

#[test]
fn a_long_dialogue_loses_its_oldest_turns_and_a_system_column_is_read() {
    let scratch = Scratch::new();
    let loss = |old_turns: usize, system: Value, sets: &[&str]| {
        let history = "\n\nHuman: Is it going to rain today, or will the sun come out?\n\nAssistant: I think that it may well stay dry until the evening.".repeat(old_turns);
        let row = |reply| format!("{history}\n\nHuman: And now?\n\nAssistant: {reply}");
        scratch
            .write("long.json", json!([{"chosen": row("Dry."), "rejected": row("No."), "system": system}]).to_string());
        let sets =
            [&["data={train: long.json, max_length: 60}", "partition.clients=1", "clients_per_round=1"], sets].concat();
        scratch.run(&pairs(), 1, &sets).last("train_loss")
    };
    let short = loss(0, json!(null), &["data.system=Hi"]);
    assert_eq!([loss(30, json!("Hi"), &[]), loss(0, json!("Hi"), &["data.system=system"])], [short; 2]);
}

#[test]
fn generation_ends_where_the_chat_template_ends_a_turn() {
    let scratch = Scratch::new();
    crate::common::files_in(&fixture("llama-next"))
        .into_iter()
        .for_each(|(name, bytes)| drop(scratch.write(&format!("chat/{name}"), bytes)));
    scratch.write(
        "chat/chat_template.jinja",
        "{% for m in messages %}<s>{{ m.content }}<unused>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}",
    );
    scratch.write("rows.json", json!(vec![json!({"prompt": "sun", "response": "up"}); 40]).to_string());
    let sets = ["model={name: chat}", "data={train: rows.json, template: chat}", "client={lr: 0.02, epochs: 10}"];
    scratch.run(&replies(), 1, &sets);
    assert_eq!(scratch.output(&["generate", "run0", "sun"]), "up\n");
}
