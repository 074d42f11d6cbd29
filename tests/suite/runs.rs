//! What a run leaves behind, and that the shipped experiments run.

use std::fs;

use crate::common::{Scratch, assert_says, fixture, in_repository, text_experiment};
use serde_json::{Value, json};

#[test]
fn metrics_have_a_line_a_round_and_scores_on_evaluated_rounds() {
    let scratch = Scratch::new();
    let sets = [
        "rounds=5",
        "evaluate_every=3",
        "data.validation=25%",
        "partition=iid",
        "clients_per_round=50%",
        "client.epochs=4",
    ];
    let run = scratch.run(&scratch.image_experiment("mlp"), 3, &sets);
    let metrics = run.metrics();
    assert_eq!(
        Vec::from_iter(metrics.iter().map(|line| line.get("test_loss").is_some())),
        [false, false, true, false, true]
    );
    // Three of six clients, which share 60 images. The model has 64 x 200, 200 x 200 and 200 x 4 weights, and biases.
    assert_eq!((&metrics[4]["round"], &metrics[4]["examples"]), (&json!(5), &json!(3 * 10 * 4)));
    assert_eq!([run.last("bytes_up"), run.last("bytes_down")], [3.0 * 4.0 * 54_004.0; 2]);
    assert_eq!(metrics[4]["client_losses"].as_array().unwrap().len(), 3);
    for metric in ["train_accuracy", "test_accuracy", "test_f1", "test_matthews", "validation_accuracy"] {
        assert!(run.last(metric) > 0.9, "{metric}");
    }
    assert_says(&run.said, "cpu            1  aggregates\n");
    assert_says(&run.said, "the model is in run0/model");
}

#[test]
fn a_lone_worker_gets_the_cores_that_one_process_would_unless_the_user_binds_it() {
    let scratch = Scratch::new();
    let threads = |name: &str, ranks, binding: Option<&str>| {
        let mut command = scratch.run_command(name, &scratch.image_experiment("mlp"), ranks, &[]);
        command.env_remove("OMP_NUM_THREADS");
        for variable in ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy", "HYDRA_BINDING"]
        {
            command.envs(binding.map(|policy| (variable, policy)));
        }
        let said = scratch.finish(name, command).said;
        said.lines().find(|line| line.ends_with("trains")).unwrap().split_whitespace().nth(3).unwrap().to_owned()
    };
    let alone = threads("alone", 1, None);
    assert_eq!(threads("plain", 2, None), alone);
    // Two ranks cannot each be bound to a core on a machine that has one.
    if alone != "1" {
        assert_eq!(threads("bound", 2, Some("core")), "1");
    }
}

#[test]
fn evaluation_can_be_turned_off() {
    let scratch = Scratch::new();
    assert!(
        !scratch
            .run(&scratch.image_experiment("mlp"), 1, &["evaluate_every=0"])
            .text("metrics.jsonl")
            .contains("test_")
    );
}

#[test]
fn the_resolved_experiment_repeats_the_run() {
    let scratch = Scratch::new();
    let first = scratch.run(&text_experiment("tagging", "bert-token", json!({})), 1, &["model.adapter=lora"]);
    assert_says(&first.text("config.yaml"), "label: tags");
    let again = scratch.finish("again", scratch.command(1, &["run", "run0/config.yaml", "--output", "again"]));
    again.assert_identical_to(&first);
}

#[test]
fn a_run_that_starts_from_a_saved_model_keeps_its_head_and_class_order() {
    let scratch = Scratch::new();
    let experiment = text_experiment("classification", "distilbert-example", json!({}));
    let order = "data.labels=[weather, set_alarm, recipe, smart_home, calendar, navigation, play_music, shopping_list]";
    let first = scratch.run(&experiment, 1, &[order]);
    let second = scratch.run(&experiment, 1, &["model.name=run0/model", "client.lr=0"]);
    assert_eq!(first.last("test_loss"), second.last("test_loss"));
    let config: Value = serde_json::from_str(&second.text("model/config.json")).unwrap();
    assert_eq!(
        (&config["id2label"]["0"], &config["architectures"][0]),
        (&json!("weather"), &json!("DistilBertForSequenceClassification"))
    );
}

#[test]
fn a_saved_adapter_is_trained_and_has_pefts_names() {
    let scratch = Scratch::new();
    let run = scratch.run(&text_experiment("classification", "roberta-example", json!({})), 1, &["model.adapter=lora"]);
    let weights = run.weights();
    assert_eq!(weights.len(), 2 * 2 * 2 + 4);
    assert!(
        weights["base_model.model.roberta.encoder.layer.1.attention.self.value.lora_B.weight"]
            .iter()
            .any(|value| *value != 0.0)
    );
    assert!(weights.contains_key("base_model.model.classifier.out_proj.bias"));
    let config: Value = serde_json::from_str(&run.text("model/adapter_config.json")).unwrap();
    assert_eq!((&config["task_type"], &config["modules_to_save"]), (&json!("SEQ_CLS"), &json!(["classifier"])));
}

#[test]
fn sharded_weights_load_like_one_file() {
    let scratch = Scratch::new();
    for name in ["config.json", "tokenizer.json"] {
        scratch.write(&format!("sharded/{name}"), fs::read(fixture("gpt2-next").join(name)).unwrap());
    }
    let bytes = fs::read(fixture("gpt2-next").join("model.safetensors")).unwrap();
    let (tensors, mut weight_map) = (safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors(), json!({}));
    for (shard, file) in tensors.chunks(tensors.len().div_ceil(2)).zip(["a.safetensors", "b.safetensors"]) {
        shard.iter().for_each(|(name, _)| weight_map[name] = file.into());
        scratch.write(&format!("sharded/{file}"), safetensors::serialize(shard.iter().cloned(), None).unwrap());
    }
    scratch.write("sharded/model.safetensors.index.json", json!({"weight_map": weight_map}).to_string());
    let experiment = text_experiment("lm", "gpt2-next", json!({"text": "chosen"}));
    scratch.run(&experiment, 1, &["model.name=sharded"]).assert_identical_to(&scratch.run(&experiment, 1, &[]));
}

#[test]
fn the_shipped_experiments_learn_with_tiny_models_in_place_of_their_own() {
    let scratch = Scratch::new();
    let images = format!("data={}", scratch.image_experiment("mlp")["data"]);
    for entry in
        in_repository("experiments").read_dir().unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file())
    {
        let (file, name) = (entry.path(), entry.file_name().into_string().unwrap());
        let model = |name| format!("model.name={}", fixture(name).display());
        let stand_in = match &*name {
            "demo.yaml" | "tagging.yaml" => vec![model("bert-example")],
            "instructions.yaml" | "preferences.yaml" => vec![model("llama-next")],
            "plain_text.yaml" | "split.yaml" => vec![model("gpt2-next")],
            "fashion_mnist.yaml" | "decomfl.yaml" => vec![images.clone(), "partition.clients=10".into()],
            "resnet.yaml" => vec![images.clone(), "partition.clients=2".into()],
            "detection.yaml" => {
                vec![
                    format!("data={}", crate::detection::experiment(&scratch)["data"]),
                    "model.width=0.06".into(),
                    "client.epochs=10".into(),
                    "partition.clients=1".into(),
                    "server=".into(),
                ]
            }
            _ => panic!("{name} has no stand-in"),
        };
        let mut command = scratch.command(1, &["run", file.to_str().unwrap(), "--output", &name]);
        command.args(
            stand_in
                .iter()
                .map(String::as_str)
                .chain(["rounds=4", "evaluate_every=1", "clients_per_round=all", "model.dropout=0"])
                .flat_map(|set| ["--set", set]),
        );
        let run = scratch.finish(&name, command);
        assert!(run.last("train_loss") < run.metrics()[0]["train_loss"].as_f64().unwrap(), "{name}");
    }
}

#[test]
fn other_systems_recipes_run_with_tiny_models_and_data() {
    let (scratch, files) = (Scratch::new(), in_repository("tests/fixtures/formats"));
    scratch.write("sst2.csv", "sentence,label\na,0\nb,1\nc,1\n");
    let [sample, llama] = [in_repository("experiments/sample/requests.jsonl"), fixture("llama-next")]
        .map(|path| path.display().to_string());
    for entry in in_repository("experiments/recipes").read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let sets = match &*name {
            "fednlp.yaml" => format!(
                "model.name={1} data.train={0}/fednlp_data.h5 partition.file={0}/fednlp_partition.h5 partition.method=niid_label_clients=3_alpha=1.0",
                files.display(),
                fixture("bert-example").display()
            ),
            "shepherd.yaml" | "openfedllm_sft.yaml" => {
                format!(
                    "model.name={llama} data.train={sample} data.prompt=text data.response=chosen data.template=none data.limit=20"
                )
            }
            "openfedllm_dpo.yaml" => {
                format!("model.name={llama} model.adapter=lora data.train={sample} data.prompt=text data.limit=20")
            }
            "decomfl.yaml" => format!(
                "model.name={llama} data.train=sst2.csv data.test= data.label_words.negative=z data.label_words.positive=q"
            ),
            "mindspore.yaml" => {
                format!("model.name=pangu_tiny model.tokenizer={llama} data.train={sample} data.text=chosen")
            }
            _ => panic!("{name} has no stand-in"),
        };
        let mut command = scratch.command(1, &["run", entry.path().to_str().unwrap(), "--output", &name]);
        let shorter = ["rounds=1", "clients_per_round=1", "client.steps=1", "data.max_length=150"];
        command.args(sets.split(' ').chain(shorter).flat_map(|set| ["--set", set]));
        assert!(scratch.finish(&name, command).last("train_loss") > 0.0, "{name}");
    }
}
