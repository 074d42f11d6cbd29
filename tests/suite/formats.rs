//! Each format gives the run that the same rows give as JSON Lines. `fixtures/make_formats.py` wrote the binary files.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::common::{Run, Scratch, assert_says, fixture, in_repository, limited, only_error};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

const TEXTS: [&str; 6] = ["play jazz, please", "a café nearby", "louder", "go home", "next song", "turn left"];
const CLASSES: [&str; 2] = ["music", "map"];

fn on(task: &str, model: &str, data: Value) -> Value {
    let model = if model.contains('-') { json!(fixture(model)) } else { model.into() };
    json!({"task": task, "rounds": 1, "data": data, "model": {"name": model}, "partition": {"clients": 1}})
}

fn classifying(data: Value) -> Value {
    on("classification", "bert-example", data)
}

fn binary(name: &str) -> String {
    in_repository("tests/fixtures/formats").join(name).display().to_string()
}

fn write_texts(scratch: &Scratch, name: &str, rows: &[usize]) {
    let line = |&row: &usize| {
        format!(
            "{}\n",
            json!({"text": TEXTS[row], "label": CLASSES[row % 2], "client": if row < 2 { "a" } else { "b" }})
        )
    };
    scratch.write(name, rows.iter().map(line).collect::<String>());
}

/// A run on these texts for training, and these for testing.
fn plain_split(scratch: &Scratch, rows: [&[usize]; 2], sets: &[&str]) -> Run {
    write_texts(scratch, "a.jsonl", rows[0]);
    write_texts(scratch, "b.jsonl", rows[1]);
    scratch.run(&classifying(json!({"train": "a.jsonl", "test": "b.jsonl"})), 1, sets)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn pack(scratch: &Scratch, folder: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir_all("./top", scratch.path(folder)).unwrap();
    gzip(&archive.into_inner().unwrap())
}

#[test]
fn parquet_and_fednlp_give_their_own_class_names_and_order() {
    let scratch = Scratch::new();
    write_texts(&scratch, "all.jsonl", &[0, 1, 2, 3, 4, 5]);
    let parquet = scratch.run(&classifying(json!({"train": binary("texts.parquet")})), 1, &[]);
    parquet.assert_identical_to(&scratch.run(&classifying(json!({"train": "all.jsonl", "labels": CLASSES})), 1, &[]));
    assert_says(&parquet.said, "rows left out for having no label: 1 (first at row 7)");

    scratch.write("tags.conllu", "# text = go home\n1\tgo\t_\tO\t_\t_\t0\t_\t_\t_\n2\thome\t_\tB-place\t_\t_\t1\t_\t_\t_\n\n\
        1-2\tatsix\t_\t_\t_\t_\t_\t_\t_\t_\n1\tat\t_\tO\t_\t_\t0\t_\t_\t_\n1.1\tx\t_\tO\t_\t_\t_\t_\t_\t_\n2\tsix\t_\tB-time\t_\t_\t1\t_\t_\t_\n");
    scratch.write(
        "tags.jsonl",
        r#"{"tokens": ["go", "home"], "ner_tags": [0, 2]} {"tokens": ["at", "six"], "ner_tags": [0, 1]}"#,
    );
    let tag = |data| scratch.run(&on("tagging", "bert-token", data), 1, &[]);
    let plain = tag(json!({"train": "tags.jsonl", "labels": ["O", "B-time", "B-place"]}));
    tag(json!({"train": "tags.conllu", "labels": ["O", "B-time", "B-place"]})).assert_identical_to(&plain);
    ["tags.parquet", "fednlp_tags.h5"]
        .iter()
        .for_each(|name| tag(json!({"train": binary(name)})).assert_identical_to(&plain));
}

#[test]
fn fednlps_files_decide_the_clients_and_the_test_examples() {
    let (scratch, fednlp, order) =
        (Scratch::new(), classifying(json!({"train": binary("fednlp_data.h5")})), "data.labels=[music, map]");
    scratch.run(&fednlp, 1, &[]).assert_identical_to(&plain_split(&scratch, [&[0, 1, 2, 3], &[4, 5]], &[order]));
    let partition =
        |method| format!("partition={{kind: fednlp, file: {}, method: '{method}'}}", binary("fednlp_partition.h5"));
    let run = scratch.run(&fednlp, 1, &[&partition("niid_label_clients=3_alpha=1.0")]);
    run.assert_identical_to(&plain_split(
        &scratch,
        [&[0, 1, 4, 5], &[2, 3]],
        &[order, "partition={kind: natural, column: client}"],
    ));
    assert_says(&run.said, "client 1 has no training examples");
    assert_says(&scratch.output(&["evaluate", run.folder.to_str().unwrap()]), "examples 2");
    assert_says(
        &scratch.refusal(&fednlp, 1, &[&partition("niid_label_clients=3_alpha=1")]),
        "did you mean `niid_label_clients=3_alpha=1.0`",
    );
}

#[test]
fn leaf_and_tff_bring_their_own_clients() {
    let scratch = Scratch::new();
    write_texts(&scratch, "all.jsonl", &[0, 1, 2, 3, 4, 5]);
    let (own, by_column) = (["partition="], ["partition={kind: natural, column: client}"]);
    let user = |rows: std::ops::Range<usize>| json!({"x": TEXTS[rows.clone()], "y": Vec::from_iter(rows.map(|row| CLASSES[row % 2]))});
    scratch
        .write("leaf.json", json!({"users": ["b", "a"], "user_data": {"b": user(2..6), "a": user(0..2)}}).to_string());
    let run = |task, model, file: &str, sets: &[&str]| scratch.run(&on(task, model, json!({"train": file})), 1, sets);
    run("classification", "bert-example", "leaf.json", &own).assert_identical_to(&run(
        "classification",
        "bert-example",
        "all.jsonl",
        &by_column,
    ));
    run("lm", "gpt2-next", &binary("tff_texts.h5"), &own).assert_identical_to(&run(
        "lm",
        "gpt2-next",
        "all.jsonl",
        &by_column,
    ));
    let images =
        run("classification", "cnn", &binary("images.parquet"), &["partition={kind: natural, column: writer}"]);
    images.assert_identical_to(&run("classification", "cnn", &binary("tff_images.h5"), &own));
    assert_says(&images.text("model/config.json"), "\"0\": \"music\"");
}

#[test]
fn data_keeps_its_own_split_in_folders_archives_patterns_and_columns() {
    let scratch = Scratch::new();
    let plain = plain_split(&scratch, [&[1, 3, 0, 2], &[5, 4]], &[]);
    for row in 0..6 {
        scratch.write(
            &format!("news/news-{}/{}/{row}", if row < 4 { "train" } else { "test" }, CLASSES[row % 2]),
            TEXTS[row],
        );
    }
    scratch.write("news/README", "Six requests.");
    scratch.write("news.tar.gz", pack(&scratch, "news"));
    write_texts(&scratch, "shards/data/train-00000-of-00002.jsonl", &[1, 3]);
    write_texts(&scratch, "shards/data/train-00001-of-00002.jsonl", &[0, 2]);
    write_texts(&scratch, "shards/data/test-00000-of-00001.jsonl", &[5, 4]);
    let line =
        |row: usize| format!("\"{}\",{},{}\n", TEXTS[row], CLASSES[row % 2], if row < 4 { "Train" } else { "test" });
    scratch
        .write("one.csv.gz", gzip(format!("text,label,split\n{}", [5, 1, 3, 4, 0, 2].map(line).concat()).as_bytes()));
    for data in [
        json!({"train": "news"}),
        json!({"train": "news.tar.gz"}),
        json!({"train": "news.tar.gz", "test": "news.tar.gz"}),
        json!({"train": "news/*-train", "test": "news/news-test"}),
        json!({"train": "shards"}),
        json!({"train": "shards/**/train-*.jsonl", "test": "shards/data/test-*"}),
        json!({"train": "one.csv.gz"}),
    ] {
        scratch.run(&classifying(data), 1, &[]).assert_identical_to(&plain);
    }
    let one = classifying(json!({"train": "one.csv.gz"}));
    assert_says(&scratch.refusal(&one, 1, &["data.test=50%"]), "has its own test split");
    assert_eq!(scratch.run(&one, 1, &["data.split=none"]).last("examples"), 6.0);
    assert_says(&scratch.refusal(&one, 1, &["data.train=shards/*.csv"]), "no file matches it");
    scratch.write("news/news-train/map/9", b"caf\xe9");
    assert_says(
        &scratch.run(&one, 1, &["data.train=news"]).said,
        "windows-1252 or utf-16): 1 (first at line 1 of news-train/map/9)",
    );
    assert_says(
        &scratch.run(&one, 1, &["data.test=a.jsonl"]).said,
        "overlap:  4 of the test examples are in the training data too",
    );
}

#[test]
fn cifars_binary_files_equal_a_folder_of_the_same_images() {
    let scratch = Scratch::new();
    let mut batches = [Vec::new(), Vec::new()];
    for (number, (split, class)) in [(0, 0), (0, 0), (0, 1), (1, 0), (1, 1)].into_iter().enumerate() {
        let image = image::RgbImage::from_fn(32, 32, |x, y| image::Rgb([x as u8 * 7, y as u8 * 3, number as u8 * 40]));
        image
            .save(
                scratch.write(
                    &format!("images/{}/{}/{number}.png", ["train", "test"][split], ["ship", "train"][class]),
                    "",
                ),
            )
            .unwrap();
        batches[split].push(class as u8);
        batches[split].extend((0..3).flat_map(|channel| image.pixels().map(move |pixel| pixel[channel])));
    }
    scratch.write("cifar/data_batch_1.bin", &batches[0]);
    scratch.write("cifar/test_batch.bin", &batches[1]);
    scratch.write("cifar/batches.meta.txt", "ship\ntrain\n\n");
    scratch.write("cifar.tgz", pack(&scratch, "cifar"));
    let [folder, binary] =
        ["images", "cifar.tgz"].map(|name| scratch.run(&on("classification", "cnn", json!({"train": name})), 1, &[]));
    binary.assert_identical_to(&folder);
    assert_eq!(binary.text("model/config.json"), folder.text("model/config.json"));
}

#[test]
fn numeric_tables_are_the_same_however_they_are_saved() {
    let scratch = Scratch::new();
    let files = [
        ("a.csv", "a,b,label\n1.5,2,x\n-3,0.25,y\n7,1,x\n", json!({})),
        ("b.csv", ";a;b;label\n0;1,5;2;x\n1;-3;0,25;y\n2;7;1;x\n", json!({})),
        ("c.csv", "1.5,2,x\n-3,0.25,y\n7,1,x\n", json!({"label": 3})),
        ("d.csv", "name,a,b,label\np,1.5,2,x\nq,-3,0.25,y\nr,7,1,x\n", json!({"ignore": ["name"]})),
        (
            "e.jsonl",
            r#"{"v": [1.5, 2], "label": "x"} {"v": [-3, 0.25], "label": "y"} {"v": [7, 1], "label": "x"}"#,
            json!({}),
        ),
        (
            "f.json",
            r#"{"users": ["u"], "user_data": {"u": {"x": [[1.5, 2], [-3, 0.25], [7, 1]], "y": ["x", "y", "x"]}}}"#,
            json!({}),
        ),
    ];
    let runs = files.map(|(name, text, mut data)| {
        data["train"] = json!(scratch.write(name, text));
        scratch.run(&on("classification", "mlp", data), 1, &[])
    });
    runs.iter().for_each(|run| run.assert_identical_to(&runs[0]));
    scratch.write("turned.csv", "label,b,a\nx,2,1.5\ny,0.25,-3\nx,1,7\n");
    assert_eq!(scratch.output(&["evaluate", "run0", "turned.csv"]), scratch.output(&["evaluate", "run0", "a.csv"]));
    for (text, set, expected) in [
        ("a,label\n1,x\n,y\n", "seed=0", "line 3: `a` has no value"),
        ("a;label\n1,234;x\n2;y\n", "seed=0", "no separator of thousands"),
        ("a,label\nred,x\n", "seed=0", "list the column in `data.ignore`"),
        ("9,8,1\n3,2,0\n", "seed=0", "set `data.label`"),
        ("a,b,label\n1,2,x\n", "data.shape=[1, 2, 2]", "2 numbers, which do not fill the shape"),
    ] {
        let experiment = on("classification", "mlp", json!({"train": scratch.write("bad.csv", text)}));
        assert_says(&scratch.refusal(&experiment, 1, &[set]), expected);
    }
}

#[test]
fn input_past_a_limit_is_refused_under_a_memory_cap() {
    let scratch = Scratch::new();
    let mut wide = std::io::Cursor::new(Vec::new());
    image::GrayImage::new(20_000, 1).write_to(&mut wide, image::ImageFormat::Png).unwrap();
    scratch.write("photos/cat/wide.png", wide.into_inner());
    scratch.write("zeros.csv.gz", gzip(&vec![0; 1 << 24]).repeat(40));
    let mut header = tar::Header::new_gnu();
    header.set_path("a.csv").unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    scratch.write("vast.tar", header.as_bytes());
    scratch.write("long.csv", format!("text,label\n{},a\nb,c\n", "word ".repeat(1 << 20)));
    scratch.write("deep.jsonl", format!("{{\"text\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000)));
    scratch.write("keys.jsonl", String::from_iter((0..20_000).map(|key| format!("{{\"{key}\": 1}}\n"))));
    let refusal = |text: String| {
        scratch.write("experiment.yaml", text);
        only_error(limited("-d 2000000", &scratch.command(1, &["check", "experiment.yaml"])))
    };
    for (file, expected) in [
        ("zeros.csv.gz", "expands past the limit"),
        ("vast.tar", "expands past the limit"),
        (&binary("hollow.h5"), "expands past the limit"),
        ("long.csv", "line 2: a text of 5242880 bytes is over the limit"),
        ("deep.jsonl", "recursion limit"),
        ("keys.jsonl", "too many different keys"),
        ("/dev/zero", "a pipe or a device"),
    ] {
        assert_says(&refusal(classifying(json!({"train": file})).to_string()), expected);
    }
    assert_says(&refusal("{task: classification, data: {train: photos}, model: {name: mlp}}".into()), "exceeds limit");
    let laughs = String::from_iter(
        (1..10).map(|level| format!("k{level}: &k{level} [{}]\n", format!("*k{}, ", level - 1).repeat(9))),
    );
    assert_says(&refusal(format!("k0: &k0 [ha]\n{laughs}")), "repetition limit");
    assert_says(&refusal(format!("a: &a [1]\nb: [{}]", "*a, ".repeat(101))), "limit of 100 aliases");
    assert_says(&refusal("[".repeat(500_000)), "nested past the limit");
}

/// Serves the files of one data set as the hub does, and gives its address.
fn hub(files: Vec<(String, Vec<u8>)>) -> String {
    const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = Vec::from_iter(
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let words = Vec::from_iter(request[0].split([' ', '?']));
            let listed = files
                .iter()
                .map(|(name, bytes)| json!({"type": "file", "path": name, "oid": "0", "size": bytes.len()}));
            let body = match words[1] {
                path if !path.contains("datasets/lab/requests") => None,
                path if path.contains("/tree/") => Some(Value::from_iter(listed).to_string().into_bytes()),
                path if path.starts_with("/api/") => {
                    Some(json!({"id": "lab/requests", "sha": COMMIT}).to_string().into_bytes())
                }
                path => files.iter().find(|(name, _)| path.ends_with(name)).map(|(_, bytes)| bytes.clone()),
            };
            let (status, body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
            let (length, tag) = (body.len(), xxhash_rust::xxh3::xxh3_64(&body));
            let head = format!(
                "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nETag: \"{tag:x}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close\r\n\r\n"
            );
            drop(stream.write_all(&[head.as_bytes(), if words[0] == "HEAD" { &[] } else { &body }].concat()));
        }
    });
    address
}

#[test]
fn the_hubs_data_is_fetched_once_and_then_needs_no_network() {
    let scratch = Scratch::new();
    let plain = plain_split(&scratch, [&[0, 1, 2, 3], &[4, 5]], &[]);
    let served = [("data/train-0.jsonl", "a.jsonl"), ("data/test-0.jsonl", "b.jsonl"), ("other/big.jsonl", "b.jsonl")];
    let address = hub(served.map(|(name, own)| (name.to_owned(), std::fs::read(scratch.path(own)).unwrap())).into());
    let command = |name: &str, data: Value, is_offline: bool| {
        let mut command = scratch.run_command(name, &classifying(data), 1, &[]);
        command.env("HF_ENDPOINT", &address).env("HF_HUB_CACHE", scratch.path("cache")).env("NO_PROXY", "127.0.0.1");
        command
            .env("HF_HOME", scratch.path("home"))
            .env_remove("HF_TOKEN")
            .env("HF_HUB_OFFLINE", if is_offline { "1" } else { "0" });
        command
    };
    let folder = json!({"train": "hf://datasets/lab/requests/data"});
    assert_says(&only_error(command("early", folder.clone(), true)), "HF_HUB_OFFLINE is set");
    let files = json!({"train": "hf://datasets/lab/requests/data/train-*", "test": "hf://datasets/lab/requests@main/data/test-0.jsonl"});
    for (name, data, is_offline) in
        [("files", files, false), ("folder", folder.clone(), false), ("offline", folder, true)]
    {
        scratch.finish(name, command(name, data, is_offline)).assert_identical_to(&plain);
    }
    assert!(!crate::common::files_in(&scratch.path("cache")).keys().any(|name| name.contains("big")));
    assert_says(
        &only_error(command("none", json!({"train": "hf://datasets/lab/requests/absent.csv"}), false)),
        "no such file",
    );
    assert_says(&only_error(command("none", json!({"train": "hf://datasets/lab/absent"}), false)), "no such data set");
}
