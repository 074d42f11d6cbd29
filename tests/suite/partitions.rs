//! Partitions that come from the data, or from a file.

use std::collections::{BTreeMap, BTreeSet};

use crate::common::{Run, Scratch, assert_says, in_repository, text_experiment};
use serde_json::{Value, json};

fn sample() -> Vec<Value> {
    let text = std::fs::read_to_string(in_repository("experiments/sample/requests.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn replies() -> Value {
    text_experiment("lm", "gpt2-next", json!({"prompt": "text", "response": "chosen"}))
}

/// The values of a column that each client holds.
fn held(run: &Run, column: &str) -> BTreeMap<String, BTreeSet<String>> {
    let (rows, clients): (_, BTreeMap<String, Vec<usize>>) =
        (sample(), serde_json::from_str(&run.text("partition.json")).unwrap());
    clients
        .into_iter()
        .map(|(name, own)| (name, own.iter().map(|&row| rows[row][column].as_str().unwrap().to_owned()).collect()))
        .collect()
}

#[test]
fn a_column_names_the_clients_or_skews_them() {
    let scratch = Scratch::new();
    let natural = scratch.run(&replies(), 1, &["partition=natural", "partition.column=user"]);
    assert!(held(&natural, "user").iter().all(|(name, users)| users.iter().eq([name])));
    let skewed = scratch.run(&replies(), 1, &["partition={kind: classes, column: intent, clients: 5}"]);
    assert!(held(&skewed, "intent").values().all(|intents| intents.len() == 2));
    // Of a list, the rarest item counts.
    let tagged = scratch.run(
        &text_experiment("tagging", "bert-token", json!({})),
        1,
        &["partition={kind: natural, column: tags}", "clients_per_round=2"],
    );
    assert!(held(&tagged, "text").keys().any(|tag| tag.ends_with("-TIME")));
    for (set, expected) in [
        ("partition=dirichlet", "set `column` to the column to skew by"),
        ("partition=natural", "natural needs a `column`, or a folder"),
        ("partition={kind: shards, column: intnet}", "did you mean `intent`?"),
        ("partition={kind: natural, column: intent, clients: 3}", "`clients` is 3, but the data has 8"),
    ] {
        assert_says(&scratch.refusal(&replies(), 1, &[set]), expected);
    }
}

#[test]
fn a_runs_own_partition_gives_the_same_run_again() {
    let scratch = Scratch::new();
    // Each document is cut into several examples.
    for experiment in [
        text_experiment("lm", "gpt2-next", json!({"text": "chosen", "max_length": 6})),
        scratch.image_experiment("mlp"),
    ] {
        let first = scratch.run(&experiment, 1, &["client.validation=1"]);
        let saved = format!("partition={{kind: saved, file: {}/partition.json}}", first.folder.display());
        scratch.run(&experiment, 1, &["client.validation=1", &saved]).assert_identical_to(&first);
    }
}

#[test]
fn a_folder_has_a_file_for_each_client() {
    let (scratch, rows) = (Scratch::new(), sample());
    let lines = |rows: &[Value]| rows.iter().map(|row| format!("{row}\n")).collect::<String>();
    scratch.write("clients/local_training_10.json", json!(rows[..4]).to_string());
    scratch.write("clients/local_training_2.jsonl", lines(&rows[4..7]));
    scratch.write("clients/local_training_3.csv", "Chosen,text\nyes,hello\n");
    scratch.write("clients/global_test.json", lines(&rows[7..9]));
    scratch.write("clients/global_training.json", lines(&rows[..7]));
    scratch.write("clients/README.md", "Three clients.");
    let sets =
        ["data.train=clients", "data.test=clients/global_test.json", "partition=natural", "clients_per_round=all"];
    let run = scratch.run(&replies(), 1, &sets);
    assert_eq!(
        run.text("partition.json").replace('\n', ""),
        r#"{"local_training_2.jsonl": [0,1,2],"local_training_3.csv": [3],"local_training_10.json": [4,5,6,7]}"#
    );
    assert_says(&run.said, "files left out for being no client's (such as global_training.json)");
    scratch
        .run(&replies(), 1, &["data.train=clients", "data.test=", "partition=", "clients_per_round=all"])
        .assert_identical_to(&run);
    assert_says(
        &scratch.refusal(&replies(), 1, &["data.train=clients", "data.test=clients/local_training_10.json"]),
        "trained on and scored",
    );
    scratch.write("clients/local_training_4.jsonl", "\n{\"text\": \"no reply\"}");
    assert_says(&scratch.refusal(&replies(), 1, &sets), "line 2 of local_training_4.jsonl: the row has no `chosen`");
}
