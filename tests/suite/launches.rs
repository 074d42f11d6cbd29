//! What decides a small model's speed on a GPU, counted on a CPU.

use serde_json::{Value, json};

use crate::common::{Scratch, text_experiment};

/// The operator calls and the reads that one more step adds for a group of this size.
fn of_a_step(scratch: &Scratch, experiment: &Value, clients: usize) -> [i64; 2] {
    let [short, long] = [1, 2].map(|steps| {
        let (name, sets) =
            (format!("{clients}-{steps}"), [format!("clients_per_round={clients}"), format!("client.steps={steps}")]);
        let mut command = scratch.run_command(
            &name,
            experiment,
            1,
            &[&sets[0], &sets[1], "partition={clients: 50}", "group_size=50", "rounds=1"],
        );
        // In 16 bits, a CPU has no kernels of ours, and calls what a GPU would.
        command.args([
            "--verbose",
            "--set",
            "model.precision=bf16",
            "--set",
            "evaluate_every=0",
            "--set",
            "client.batch_size=1",
        ]);
        let said = scratch.finish(&name, command).said;
        let words = Vec::from_iter(said.lines().find(|line| line.contains("operator calls")).unwrap().split(' '));
        let before = |word| words[words.iter().position(|own| *own == word).unwrap() - 1].parse::<i64>().unwrap();
        [before("operator"), before("reads")]
    });
    [long[0] - short[0], long[1] - short[1]]
}

#[test]
fn a_step_of_fifty_clients_calls_as_many_operators_as_one_of_two_and_reads_nothing() {
    // Texts of one length, since a CPU sorts others into more buckets than a GPU does.
    let mut text = text_experiment("classification", "bert-example", json!({"max_length": 5}));
    text["model"]["adapter"] = "lora".into();
    for model in ["cnn", "resnet20", "text"] {
        let scratch = Scratch::new();
        let experiment = if model == "text" { text.clone() } else { scratch.image_experiment(model) };
        let [few, many] = [2, 50].map(|clients| of_a_step(&scratch, &experiment, clients));
        println!("{model}: {few:?} {many:?}");
        // A single call for each client would add 48.
        assert!(
            (many[0] - few[0]).abs() <= 2 && few[0] > 0 && [few[1], many[1]] == [0, 0],
            "{model}: {few:?} {many:?}"
        );
    }
}
