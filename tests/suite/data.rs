//! Files as people save them, bad input, and text that is too long.

use std::fs;

use crate::common::{Scratch, assert_says, fixture, text_experiment};
use fedmpi::compute::Seed;
use fedmpi::data::Split;
use fedmpi::settings::Choice;
use fedmpi::{ChaCha8Rng, Classification, Trainer};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

const ROWS: [(&str, &str); 4] =
    [("play jazz, please", "music"), ("a café nearby", "map"), ("louder", "music"), ("go home", "map")];

fn on_file(task: &str, model: &str, file: &str) -> Value {
    let mut experiment = text_experiment(task, model, json!({"train": file, "test": file}));
    experiment["partition"]["clients"] = 1.into();
    experiment["clients_per_round"] = 1.into();
    experiment
}

#[test]
fn every_way_of_saving_a_table_gives_the_same_run() {
    let scratch = Scratch::new();
    let lines = |line: fn(&str, &str) -> String| ROWS.map(|(text, label)| line(text, label)).concat();
    let csv = format!("text,label\n{}", lines(|text, label| format!("\"{text}\",{label}\n")));
    let utf16: Vec<u8> = format!("\u{feff}{csv}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files = [
        ("clean.csv", csv.clone().into_bytes()),
        ("windows.CSV", format!("\u{feff}{}\r\n", csv.replace('\n', "\r\n")).into_bytes()),
        ("wide.csv", utf16),
        (
            "sheet.csv",
            format!("Requests;\n Label ;TEXT\n{}", lines(|text, label| format!("{label} ;{text}\n;\n"))).into_bytes(),
        ),
        ("tabs.tsv", format!("sentence\tlabel\n{}", lines(|text, label| format!("{text}\t{label}\n"))).into_bytes()),
        ("lines.jsonl", lines(|text, label| format!("{}\n", json!({"label": label, "text": text}))).into_bytes()),
        (
            "list.json",
            json!(ROWS.map(|(text, label)| json!({"text": text, "category": label}))).to_string().into_bytes(),
        ),
    ];
    let runs = files.map(|(name, bytes)| {
        scratch.write(name, bytes);
        scratch.run(&on_file("classification", "bert-example", name), 1, &[])
    });
    runs.iter().for_each(|run| run.assert_identical_to(&runs[0]));

    scratch.write("old.csv", encoding_rs::WINDOWS_1252.encode(csv.split_once('\n').unwrap().1).0);
    let old = on_file("classification", "bert-example", "old.csv");
    assert_says(&scratch.refusal(&old, 1, &[]), "old.csv: line 2 is not UTF-8 text; set `data.encoding`");
    assert_says(&scratch.refusal(&old, 1, &["data.encoding=windows-1252"]), "name them in `data.columns`");
    scratch.run(&old, 1, &["data.encoding=windows-1252", "data.columns=[text, label]"]).assert_identical_to(&runs[0]);
}

#[test]
fn tagged_words_are_the_same_as_conll_and_in_either_kind_of_tsv() {
    let scratch = Scratch::new();
    let files = [
        ("words.txt", "go O\nhome B-place\n\nat O\nsix B-time\n"),
        ("words.tsv", "word\ttag\ngo\tO\nhome\tB-place\n\nat\tO\nsix\tB-time\n"),
        ("sentences.tsv", "tokens\ttags\ngo home\tO B-place\nat six\tO B-time\n"),
    ];
    let runs = files.map(|(name, text)| {
        scratch.write(name, text);
        scratch.run(&on_file("tagging", "bert-token", name), 1, &[])
    });
    runs.iter().for_each(|run| run.assert_identical_to(&runs[0]));
}

#[test]
fn bad_input_gets_one_error_with_its_file_and_line_on_any_number_of_ranks() {
    let scratch = Scratch::new();
    for (task, file, content, ranks, expected) in [
        ("classification", "a.csv", "text,label\nx,1\ny,2,3\nz,1\n", 3, "a.csv: line 3: expected 2 fields, found 3"),
        (
            "classification",
            "b.jsonl",
            "{\"text\": \"x\", \"label\": 1}\n{\"text\": \"y\"}",
            1,
            "b.jsonl: line 2: the row has no `label`",
        ),
        ("classification", "c.json", "[{\"text\": \"x\",\n\"label\": 1]", 1, "c.json: it is not valid JSON"),
        ("classification", "d.csv", "", 1, "d.csv: it is empty"),
        ("classification", "e.csv", "text,label\n", 1, "e.csv: it has no usable examples"),
        ("classification", "f.csv", "text,label\nx,1\ny,1\n", 1, "f.csv: every label is `1`"),
        ("classification", "g.dat", "text,label\n", 1, "set `data.format`"),
        ("classification", "h.csv.gz", "text", 1, "not a whole gzip file"),
        ("classification", "images-ubyte", "\0\0\x08\x01\0\0\0\x09ab", 1, "promises 9 values, but it has 2"),
        ("tagging", "i.txt", "a O\nb\n", 1, "i.txt: line 2: expected 2 fields"),
        (
            "tagging",
            "j.jsonl",
            "{\"tokens\": [\"a\", \"b\"], \"tags\": [\"O\"]}",
            1,
            "j.jsonl: line 1: 2 words have 1 tags",
        ),
        ("tagging", "stray.txt", "a B-x\nb I-x\n\nc O\nd 0\n", 1, "at line 4 has the tag `0`"),
        ("tagging", "words.csv", "tokens,tags\na,O\nb,B-x\n", 1, "each of its sentences has one word"),
        ("tagging", "trees.conllu", "1\ta\n", 1, "expected 10 fields"),
        ("tagging", "sheet.xlsx", "", 1, "xlsx files are not read"),
        ("lm", "k.txt", "text", 1, "an encoder cannot predict the next token"),
    ] {
        scratch.write(file, content);
        assert_says(&scratch.refusal(&on_file(task, "bert-example", file), ranks, &[]), expected);
    }
}

#[test]
fn settings_that_do_not_fit_the_data_or_the_model_are_refused() {
    let (scratch, experiment) = (Scratch::new(), text_experiment("classification", "bert-example", json!({})));
    for (set, expected) in [
        ("task=clasification", "did you mean `classification`?"),
        ("data.train=absent.csv", "absent.csv: cannot read it"),
        ("data.label=intnet", "`data.label`: unknown column `intnet`; did you mean `intent`?"),
        ("data.text={text}", "needs quotes"),
        ("data.prompt=text", "`data.prompt` is not read by classification"),
        ("data.image_size=8", "`data.image_size` is not read by classification"),
        ("data.max_length=161", "reads at most 160 tokens"),
        ("data.max_length=2", "leaves no room"),
        ("client.steps=99999999999", "over the limit of 100000000"),
        ("partition.clients=76", "there are only 75 training examples"),
        ("clients_per_round=7", "`partition.clients` is only 6"),
        ("model.adapter={kind: lora, targets: [querry]}", "did you mean `query`?"),
        ("model.name=mlp", "this model reads images"),
        ("model.name=./absent", "cannot read the folder"),
        ("model.name=nobody/nothing", "HF_HUB_OFFLINE is set"),
    ] {
        assert_says(&scratch.refusal(&experiment, 1, &[set]), expected);
    }
}

#[test]
fn a_model_setting_that_is_not_implemented_is_refused() {
    let scratch = Scratch::new();
    for (model, key, value, expected) in [
        ("bert-example", "position_embedding_type", json!("relative_key"), "only \"absolute\" is implemented"),
        ("bert-example", "model_type", json!("t5"), "the model type `t5` is not implemented"),
        ("gpt2-next", "scale_attn_by_inverse_layer_idx", json!(true), "only false is implemented"),
        ("gpt2-next", "activation_function", json!("mish"), "unknown kind `mish`"),
        ("llama-next", "quantization_config", json!({"bits": 4}), "unknown key `quantization_config`"),
        ("llama-next", "rope_parameters", json!({"rope_type": "longrope"}), "longrope rope scaling is not implemented"),
        ("llama-next", "num_attention_heads", json!(0), "expected a size above 0"),
        ("qwen2-example", "use_sliding_window", json!(true), "only false is implemented"),
    ] {
        let mut config: Value = serde_json::from_slice(&fs::read(fixture(model).join("config.json")).unwrap()).unwrap();
        config[key] = value;
        scratch.write("model/config.json", config.to_string());
        assert_says(
            &scratch.refusal(&text_experiment("classification", model, json!({})), 1, &["model.name=model"]),
            expected,
        );
    }
}

#[test]
fn rows_that_are_cut_or_unusable_are_counted() {
    let scratch = Scratch::new();
    scratch.write("train.csv", "text,label\na,x\n,x\nb,\n ,y\nthis one is far too long to fit,y\nc,NaN\n");
    scratch.write("test.csv", "text,label\na,x\nb,new\n");
    let run = scratch.run(
        &on_file("classification", "bert-example", "train.csv"),
        1,
        &["data.max_length=6", "data.test=test.csv"],
    );
    assert_says(&run.said, "train.csv: rows cut to `data.max_length`: 1 (first at line 6)");
    assert_says(&run.said, "train.csv: rows left out for having no text: 2 (first at line 3)");
    assert_says(&run.said, "train.csv: rows left out for having no label: 2 (first at line 4)");
    assert_says(&run.said, "test.csv: labels that training never saw, which count as mistakes: 1 (first at line 3)");
    assert!(run.last("examples") == 2.0 && run.last("test_accuracy") <= 0.5);
}

#[test]
fn folders_of_images_are_read_with_their_class_names() {
    let scratch = Scratch::new();
    for (class, colour) in [("red", [200, 0, 0]), ("blue", [0, 0, 200])] {
        scratch.write(&format!("photos/{class}/.DS_Store"), "");
        for (name, side) in [("a.png", 8), ("b.JPG", 8), ("c.png", 11)] {
            image::RgbImage::from_pixel(side, 8, image::Rgb(colour))
                .save(scratch.path(&format!("photos/{class}/{name}")))
                .unwrap();
        }
    }
    let mut experiment = on_file("classification", "", "photos");
    experiment["model"] = json!({"name": "cnn"});
    assert_says(
        &scratch.refusal(&experiment, 1, &[]),
        "blue/c.png is 11x8, but blue/a.png is 8x8; set `data.image_size`",
    );
    let run = scratch.run(&experiment, 1, &["data.image_size=8", "rounds=10"]);
    assert_eq!(run.last("test_accuracy"), 1.0);
    assert_says(&run.text("model/config.json"), "\"0\": \"blue\"");
}

/// Each example that `lm` makes of a file, as its whole text with a bar before the part that is predicted.
fn lm_examples(name: &str, content: &str, mut data: Value) -> Vec<String> {
    let scratch = Scratch::new();
    data["train"] = json!(scratch.write(name, content));
    let (mut settings, trainer) =
        (crate::common::reference::settings_of("gpt2-next"), fedmpi::task::registry().build(&mut Choice::bare("lm")));
    let model = settings.resolve().unwrap().start(&settings).unwrap();
    let dataset = trainer.unwrap().prepare(&mut serde_json::from_value(data).unwrap(), &model, Seed(0)).unwrap();
    let tokenizer = tokenizers::Tokenizer::from_file(fixture("gpt2-next").join("tokenizer.json")).unwrap();
    let show = |example: &fedmpi::task::Example| {
        let sequence = &example.sequences()[0];
        let (given, rest) = sequence.tokens.split_at(sequence.read[0] as usize + 1);
        assert_eq!(rest, &example.targets[..example.targets.len() - 1]);
        [given, &example.targets].map(|ids| tokenizer.decode(ids, false).unwrap()).join("|")
    };
    dataset.examples.get(Split::Train).iter().map(show).collect()
}

#[test]
fn long_text_loses_its_fields_and_never_the_templates_words() {
    // Each of z, x and q is a token of its own.
    let rows = "a,b,reply\nzz,x,qq\nzzzzzzzzzz,xx,qq\nzzzzzzzzzz,xxxxxxx,qqqqqqqqqq\nz,,qqqqqqqqqqqqqq\n";
    let data = json!({"prompt": "?{a}.{b}.", "response": "reply", "max_length": 14});
    assert_eq!(
        lm_examples("rows.csv", rows, data),
        ["?zz.x.|qq</s>", "?zzzzzz.xx.|qq</s>", "?zz.xx.|qqqqqqq", "?z..|qqqqqqqqqq"]
    );
}

#[test]
fn plain_text_predicts_each_token_once_and_then_the_end() {
    assert_eq!(lm_examples("book.txt", "zxqzxqzx", json!({"max_length": 3})), ["z|xqz", "z|xqz", "z|x</s>"]);
}

#[test]
fn texts_taken_word_by_word_get_the_tokenizers_own_tokens() {
    let scratch = Scratch::new();
    scratch.write("pieces/config.json", fs::read(fixture("bert-example").join("config.json")).unwrap());
    scratch.write("pieces/model.safetensors", fs::read(fixture("bert-example").join("model.safetensors")).unwrap());
    scratch.write("pieces/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\na\n##a\nth\n##e\ne\n'\ns\n1\n");
    let saved =
        scratch.run(&text_experiment("classification", "", json!({})), 1, &["model.name=pieces"]).folder.join("model");
    let (parts, mut random) =
        (["a", "the", "é", "'s", "1", " ", " ", " ", "\n", "</s>", "[SEP]"], ChaCha8Rng::seed_from_u64(0));
    let mut text = || (0..12).map(|_| *parts.choose(&mut random).unwrap()).collect::<String>() + "a";
    let pairs = Vec::from_iter((0..300).map(|_| (text(), text())));
    let rows = Value::from_iter(
        pairs.iter().zip(0..).map(|((a, b), row)| json!({"premise": a, "hypothesis": b, "label": row % 2})),
    );
    for folder in [saved, fixture("bert-example"), fixture("gpt2-next")] {
        let mut settings = crate::common::reference::settings_of(folder.to_str().unwrap());
        let (model, data) = (
            settings.resolve().unwrap().start(&settings).unwrap(),
            json!({"train": scratch.write("a.json", rows.to_string())}),
        );
        let dataset = Classification {}.prepare(&mut serde_json::from_value(data).unwrap(), &model, Seed(0)).unwrap();
        let tokenizer = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
        for (pair, example) in pairs.iter().zip(dataset.examples.get(Split::Train)) {
            let (expected, found) = (tokenizer.encode(pair.clone(), true).unwrap(), &example.sequences()[0]);
            assert_eq!(found.tokens, expected.get_ids(), "{pair:?}");
            assert_eq!(found.second_segment, expected.get_type_ids().iter().position(|&id| id > 0).map(|at| at as u32));
        }
    }
}
