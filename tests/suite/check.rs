//! `fedmpi check`, and the hub as a server on loopback plays it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::common::{Scratch, assert_says, fixture, only_error, text_experiment};
use serde_json::json;

/// Serves one gated model, and records each request's first line.
fn start_hub() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let (endpoint, log) = (format!("http://{}", listener.local_addr().unwrap()), Arc::clone(&requests));
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let name = head[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            let (status, body) = match std::fs::read(fixture("bert-example").join(name)) {
                _ if !head.iter().any(|line| line.ends_with("Bearer secret")) => ("401 Unauthorized", Vec::new()),
                Ok(bytes) => ("200 OK", bytes),
                Err(_) => ("404 Not Found", Vec::new()),
            };
            log.lock().unwrap().push(head[0].clone());
            let (commit, length) = ("c".repeat(40), body.len());
            let headers = format!(
                "HTTP/1.1 {status}\r\nETag: \"{name}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
            );
            drop(
                stream.write_all(&[headers.as_bytes(), if head[0].starts_with("GET") { &body } else { &[] }].concat()),
            );
        }
    });
    (endpoint, requests)
}

#[test]
fn a_gated_model_is_fetched_once_with_the_users_token_and_then_needs_no_network() {
    let (scratch, (endpoint, requests)) = (Scratch::new(), start_hub());
    let mut experiment = text_experiment("classification", "", json!({}));
    experiment["model"]["name"] = "lab/gated".into();
    scratch.write("experiment.yaml", experiment.to_string());
    let command = |home: &str, ranks, verb| {
        let mut command = scratch.command(ranks, &[verb, "experiment.yaml", "--output", &format!("{home}-run")]);
        for name in ["HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"] {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &endpoint).env("HF_HOME", scratch.path(home)).env("NO_PROXY", "127.0.0.1");
        command
    };
    let downloads = || {
        requests
            .lock()
            .unwrap()
            .iter()
            .filter(|line| line.starts_with("GET") && line.contains("model.safetensors"))
            .count()
    };
    assert_says(&only_error(command("anonymous", 1, "check")), "if it is gated or private, accept its terms");

    scratch.write("logged-in/token", "secret\n");
    scratch.finish("", command("logged-in", 1, "check"));
    let (asked, mut offline) = (requests.lock().unwrap().len(), command("logged-in", 3, "run"));
    offline.env("HF_HUB_OFFLINE", "1");
    scratch.finish("", offline);
    scratch.finish("", command("logged-in", 1, "check"));
    assert_eq!(requests.lock().unwrap().len(), asked);
    assert_eq!(downloads(), 1);

    let mut with_token = command("empty", 3, "run");
    with_token.env("HF_TOKEN", "secret");
    scratch.finish("", with_token);
    assert_eq!(downloads(), 2);
}

#[test]
fn check_gives_a_runs_figures_and_writes_nothing() {
    let scratch = Scratch::new();
    scratch.write("experiment.yaml", scratch.image_experiment("mlp").to_string());
    scratch.write("gpu_mapping.yaml", "big:\n  node: [5, 4]\n");
    let check =
        |more: &[&str]| scratch.command(1, &[&["check", "experiment.yaml", "--set", "partition=iid"], more].concat());
    let said = scratch.finish("", check(&["--gpu-mapping-key", "big"])).said;
    for expected in [
        r#"90 train, 30 test"#,
        r#"classes:  4: ["0", "1", "2", "3"]"#,
        "5 of 6 a round, with 15 to 15 examples each",
        "54,004 trainable, 0 frozen",
        "1.08 MB up and 1.08 MB down a round",
        "on rank 0, and up to",
        "3 of 8 workers will sit idle",
    ] {
        assert_says(&said, expected);
    }
    assert!(!scratch.path("runs").exists());
    assert_says(&only_error(check(&["--gpu-mapping-key", "big", "-n", "4"])), "places 9 ranks, but the job has 4");

    scratch.finish("", scratch.command(1, &["run", "experiment.yaml"]));
    assert_says(&only_error(check(&[])), "`partition` was \"dirichlet\" and is now \"iid\"");
}

#[test]
fn check_names_the_settings_that_a_built_in_model_has_no_use_for() {
    let scratch = Scratch::new();
    let check = |model: &str, set: &str| {
        scratch.write("experiment.yaml", scratch.image_experiment(model).to_string());
        scratch.command(1, &["check", "experiment.yaml", "--set", set])
    };
    let warns = |model| scratch.finish("", check(model, "model.dropout=0.1")).said.contains("changes nothing");
    assert!(warns("mlp") && !warns("cnn"));
    assert_says(&only_error(check("mlp", "model.quantisation=int8")), "mlp has none; leave it out");
}
