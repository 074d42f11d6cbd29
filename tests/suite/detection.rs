//! Detection, on drawn rectangles whose class is their colour.

use std::fs;

use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::common::{Run, Scratch, assert_says, files_in, json_lines};

/// Of image number `number`, which is 96 by 64: left, top, width and height.
fn rectangle(number: u32) -> [u32; 4] {
    [number * 13 % 50, number * 7 % 25, 24 + number * 5 % 20, 20 + number * 11 % 18]
}

/// Twelve training images, of which the last has no label file, and four for validation.
pub fn experiment(scratch: &Scratch) -> Value {
    for number in 0..16 {
        let ([left, top, width, height], split) = (rectangle(number), if number < 12 { "train" } else { "val" });
        let is_inside = |x, y| number != 11 && (left..left + width).contains(&x) && (top..top + height).contains(&y);
        let colour = if number % 2 == 0 { [230, 40, 40] } else { [40, 40, 230] };
        let image =
            RgbImage::from_fn(96, 64, |x, y| Rgb(if is_inside(x, y) { colour } else { [20 + (x * y % 16) as u8; 3] }));
        image.save(scratch.write(&format!("shapes/images/{split}/{number:02}.png"), "")).unwrap();
        let [left, top, width, height] = [left, top, width, height].map(f64::from);
        let line = format!(
            "{} {} {} {} {}\n",
            number % 2,
            (left + width / 2.0) / 96.0,
            (top + height / 2.0) / 64.0,
            width / 96.0,
            height / 64.0
        );
        if number != 11 {
            scratch.write(&format!("shapes/labels/{split}/{number:02}.txt"), line);
        }
    }
    let train = scratch.write("shapes/data.yaml", "train: images/train\nval: images/val\nnames: [red, blue]\n");
    json!({
        "task": "detection", "rounds": 2, "data": {"train": train, "image_size": 64}, "model": {"name": "yolov5", "width": 0.06},
        "partition": {"clients": 2},
    })
}

#[test]
fn two_clients_learn_to_find_the_rectangles_and_evaluate_draws_them() {
    let scratch = Scratch::new();
    let sets = ["rounds=60", "evaluate_every=60", "data.augment=[]", "client={optimizer: adamw, lr: 0.01, epochs: 2}"];
    let run = scratch.run(&experiment(&scratch), 1, &sets);
    assert_says(&run.said, "images with no label file, and so no objects (such as images/train/11.png): 1");
    assert_says(
        &scratch.output(&["evaluate", "run0", "shapes/images/val"]),
        &format!("map50 {:.6}", run.last("validation_map50")),
    );

    assert!(scratch.score(&["evaluate", "run0", "shapes/images/train", "--set", "task.pictures=5"], "map50") > 0.8);
    let (line, [left, top, width, height]) = (&json_lines(&run.text("predictions/train.jsonl"))[3], rectangle(3));
    assert!(line["image"].as_str().unwrap().ends_with("train/03.png") && line["boxes"][0]["class"] == "blue", "{line}");
    let edges = [left, top, left + width, top + height].into_iter().zip(line["boxes"][0]["box"].as_array().unwrap());
    assert!(
        edges.into_iter().all(|(expected, found)| (found.as_f64().unwrap() - f64::from(expected)).abs() < 8.0),
        "{line}"
    );
    let pictures = files_in(&run.folder.join("predictions/train-pictures"));
    assert_eq!((pictures.len(), image::load_from_memory(&pictures["3-03.drawn.jpg"]).unwrap().width()), (5, 96));
}

#[test]
fn ranks_groups_and_restarts_agree_under_every_change_to_the_images() {
    let scratch = Scratch::new();
    let mut experiment = experiment(&scratch);
    experiment["partition"] = json!({"kind": "dirichlet", "clients": 3});
    experiment["client"] = json!({"batch_size": 3, "accumulation": 2, "schedule": "constant"});
    let legs = ["rounds=1", "rounds=2"]
        .map(|rounds| scratch.finish("legs", scratch.run_command("legs", &experiment, 1, &[rounds])));
    legs[1].assert_identical_to(&scratch.run(&experiment, 1, &[]));
    // A step of this network makes much of a rounding, so these take none. Its statistics and losses tell what it was shown.
    let still = |ranks, set| scratch.run(&experiment, ranks, &["client.lr=0", set]);
    let (alone, plain) = (still(3, "group_size=1"), still(1, "data.augment=[]"));
    let gaps = |run: &Run| [f64::from(run.distance(&alone)), (run.last("train_loss") - alone.last("train_loss")).abs()];
    let grouped = gaps(&still(1, "group_size=3"));
    assert!(grouped.iter().all(|gap| *gap < 1e-4) && gaps(&plain).iter().all(|gap| *gap > 1e-3), "{grouped:?}");
}

#[test]
fn the_usual_settings_are_yolos_and_give_way_to_the_users() {
    let scratch = Scratch::new();
    let run = scratch.run(&experiment(&scratch), 1, &["client={batch_size: 24, lr: 0.02}", "rounds=1"]);
    let config: Value = serde_yaml::from_str(&run.text("config.yaml")).unwrap();
    let expected = json!({"momentum": 0.937, "nesterov": true, "accumulation": 3, "weight_decay": 5e-4 * 72.0 / 64.0, "decay_vectors": false});
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&config["client"][key], value, "{key}"));
    assert_eq!((&config["client"]["schedule"]["floor"], &config["server"]["average"]), (&json!(0.004), &json!(0.99)));
}

#[test]
fn a_data_set_is_the_same_however_it_is_described() {
    let scratch = Scratch::new();
    let experiment = experiment(&scratch);
    let clean = scratch.run(&experiment, 1, &["rounds=1"]);
    scratch.write(
        "shapes/train.txt",
        String::from_iter((0..12).map(|number| format!("./images/train/{number:02}.png\r\n"))),
    );
    scratch.write("shapes/data.yaml", "\u{feff}path: /gone\ntrain: train.txt\nval: [../images/val]\ntest:\nnc: 2\nnames:\n  1: blue\n  0: red\ndownload: x\n");
    let line = fs::read_to_string(scratch.path("shapes/labels/train/00.txt")).unwrap();
    scratch.write(
        "shapes/labels/train/00.txt",
        format!("\u{feff}{0}\r\n\r\n{0}\r\n1 0.5 0.5 0 0", line.trim().replace(' ', "\t")),
    );
    let messy = scratch.run(&experiment, 1, &["rounds=1", "data.train=shapes"]);
    messy.assert_identical_to(&clean);
    assert_says(&messy.said, "boxes left out for being listed twice: 1 (first at line 3 of labels/train/00.txt)");
    assert_says(&messy.said, "boxes left out for having no area: 1");
}

#[test]
fn a_data_set_keeps_its_splits_and_its_names_without_its_yaml_file() {
    let scratch = Scratch::new();
    let experiment = experiment(&scratch);
    let clean = scratch.run(&experiment, 1, &["rounds=1"]);
    assert_eq!(scratch.score(&["evaluate", "run0", "shapes"], "examples"), 4.0);
    scratch.write("shapes/data.yaml", "train: images/train\nnames:\n\t0: red\n");
    assert_says(&scratch.refusal(&experiment, 1, &["data.train=shapes"]), "shapes: data.yaml: ");

    // Another data set's file, further up, names nothing here.
    fs::remove_file(scratch.path("shapes/data.yaml")).unwrap();
    scratch.write("other.yaml", "train: elsewhere\nnames: [cat, dog]\n");
    let loss = scratch.score(&["evaluate", "run0", "shapes/images/val"], "loss");
    assert!((loss - clean.last("validation_loss")).abs() < 1e-6);
    assert!(!scratch.output(&["evaluate", "run0", "shapes/images/train/11.png"]).contains("map"));
    scratch.write("shapes/classes.txt", "red\nblue\n");
    let listed = scratch.run(&experiment, 1, &["rounds=1", "data.train=shapes/images"]);
    listed.assert_identical_to(&clean);
    assert_says(&listed.said, r#"["red", "blue"]"#);
}

#[test]
fn what_does_not_fit_is_refused_with_the_reason() {
    let scratch = Scratch::new();
    let experiment = experiment(&scratch);
    for (set, expected) in [
        ("data.image_size=100", "a multiple of 32, such as 128"),
        ("model={name: resnet20}", "detection needs yolov5"),
        ("data.augment=[crop]", "detection has mosaic"),
        ("algorithm=split", "`algorithm"),
    ] {
        assert_says(&scratch.refusal(&experiment, 1, &[set]), expected);
    }
    assert_says(&scratch.refusal(&scratch.image_experiment("yolov5"), 1, &[]), "is for `task: detection`");
    scratch.write("shapes/labels/val/13.txt", "0 0.5 0.5 0.1 0.1\n2 0.5 0.5 0.1 0.1\n");
    assert_says(&scratch.refusal(&experiment, 3, &[]), "val/13.txt: its class is 2, and `names` has 0 to 1");
    fs::remove_dir_all(scratch.path("shapes/labels")).unwrap();
    assert_says(&scratch.refusal(&experiment, 1, &[]), "no training image has an object");
}
