//! Runs the binary in a scratch folder, alone or under `mpirun`.

pub mod job;
pub mod reference;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_fedmpi");

const ENVIRONMENT: [(&str, &str); 8] = [
    // Tests run side by side, and threads that spin would starve each other.
    ("OMP_WAIT_POLICY", "passive"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("OMPI_MCA_btl", "self,vader"),
    ("HF_HUB_OFFLINE", "1"),
    ("CUDA_VISIBLE_DEVICES", ""),
];

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fixture(model: &str) -> PathBuf {
    in_repository("tests/fixtures/models").join(model)
}

/// Two short rounds of a tiny model with dropout, on the sample's requests.
pub fn text_experiment(task: &str, model: &str, fields: Value) -> Value {
    let mut data = json!({"train": in_repository("experiments/sample/requests.jsonl"), "test": "15%", "limit": 75});
    data.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    json!({
        "task": task, "rounds": 2, "data": data, "partition": {"clients": 6}, "clients_per_round": 5,
        "model": {"name": fixture(model), "dropout": 0.1},
        "client": {"optimizer": "sgd", "lr": 0.05, "batch_size": 4},
    })
}

pub struct Scratch(TempDir, PathBuf);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap(), BINARY.into())
    }

    /// With a program of `examples/` in place of the binary. A plain `cargo test` builds those.
    pub fn with_example(name: &str) -> Self {
        Self(TempDir::new().unwrap(), Path::new(BINARY).with_file_name("examples").join(name))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Images of 8 by 8, in MNIST's format.
    pub fn write_images(&self, labels: Vec<u8>, pixels: Vec<u8>) -> PathBuf {
        let (header, count) =
            (|sizes: &[u32]| Vec::from_iter(sizes.iter().flat_map(|size| size.to_be_bytes())), labels.len() as u32);
        self.write("labels-idx1-ubyte", [header(&[0x801, count]), labels].concat());
        self.write("images-idx3-ubyte", [header(&[0x803, count, 8, 8]), pixels].concat())
    }

    /// Two short rounds on uneven clients, over noisy IDX images whose class is the quarter that is bright.
    pub fn image_experiment(&self, model: &str) -> Value {
        let pixel = |index: u32| {
            (index.wrapping_mul(2_654_435_761) >> 25) as u8 + 100 * u8::from(index % 64 / 16 == index / 64 % 4)
        };
        let train = self.write_images((0..120).map(|image| image % 4).collect(), (0..120 * 64).map(pixel).collect());
        json!({
            "task": "classification", "rounds": 2, "data": {"train": train, "test": "25%"}, "model": {"name": model},
            "partition": {"kind": "dirichlet", "clients": 6}, "clients_per_round": 5, "client": {"batch_size": 4},
        })
    }

    /// The binary with these arguments. With one rank there is no launcher.
    pub fn command(&self, ranks: usize, arguments: &[&str]) -> Command {
        let mut command = Command::new(if ranks > 1 { Path::new("mpirun") } else { &self.1 });
        if ranks > 1 {
            command.args(["-n", &ranks.to_string()]).arg(&self.1);
        }
        command.args(arguments).envs(ENVIRONMENT).current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// `fedmpi run` into the folder `output`, with an override for each of `sets`.
    pub fn run_command(&self, output: &str, experiment: &Value, ranks: usize, sets: &[&str]) -> Command {
        self.write("experiment.yaml", experiment.to_string());
        let mut command = self.command(ranks, &["run", "experiment.yaml", "--output", output]);
        command.args(sets.iter().flat_map(|set| ["--set", set]));
        command
    }

    /// A run in a new folder, which must succeed.
    pub fn run(&self, experiment: &Value, ranks: usize, sets: &[&str]) -> Run {
        let name = (0..).map(|number| format!("run{number}")).find(|name| !self.path(name).exists()).unwrap();
        self.finish(&name, self.run_command(&name, experiment, ranks, sets))
    }

    pub fn finish(&self, output: &str, mut command: Command) -> Run {
        let result = command.output().unwrap();
        assert!(result.status.success(), "{}", said(&result));
        Run { folder: self.path(output), said: said(&result) }
    }

    /// What a command that must succeed prints.
    pub fn output(&self, arguments: &[&str]) -> String {
        let output = self.command(1, arguments).output().unwrap();
        assert!(output.status.success(), "{}", said(&output));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The number that a command prints after this name.
    pub fn score(&self, arguments: &[&str], name: &str) -> f64 {
        let output = self.output(arguments);
        output.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).expect(&output)
    }

    /// The message of a run that must fail before it writes anything.
    pub fn refusal(&self, experiment: &Value, ranks: usize, sets: &[&str]) -> String {
        let message = only_error(self.run_command("refused", experiment, ranks, sets));
        assert!(!self.path("refused").exists(), "{message}");
        message
    }
}

/// The command under a limit of the shell's `ulimit`, such as `-f 16`.
pub fn limited(limit: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!("trap '' XFSZ; ulimit {limit}; exec \"$@\""), "sh"])
        .arg(command.get_program())
        .args(command.get_args());
    shell
        .envs(command.get_envs().map(|(name, value)| (name, value.unwrap())))
        .current_dir(command.get_current_dir().unwrap());
    shell
}

pub fn said(output: &Output) -> String {
    [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat()
}

/// The message of a command that must fail with just one.
pub fn only_error(mut command: Command) -> String {
    let output = command.output().unwrap();
    let text = said(&output);
    let errors: Vec<&str> = text.lines().filter(|line| line.starts_with("error: ")).collect();
    assert!(
        output.status.code() == Some(1) && errors.len() == 1 && !text.contains("fault in fedmpi"),
        "{}: {text}",
        output.status
    );
    errors[0].to_owned()
}

#[track_caller]
pub fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in: {text}");
}

/// Every file under a folder, by its path there.
pub fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let of_entry = |entry: fs::DirEntry| {
        let (name, path) = (entry.file_name().into_string().unwrap(), entry.path());
        match path.is_dir() {
            true => files_in(&path).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)).collect(),
            false => vec![(name, fs::read(path).unwrap())],
        }
    };
    folder.read_dir().unwrap().map(Result::unwrap).flat_map(of_entry).collect()
}

pub struct Run {
    pub folder: PathBuf,
    pub said: String,
}

impl Run {
    pub fn text(&self, file: &str) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap()
    }

    /// A digest of each file, but for those that hold times or process numbers.
    pub fn files(&self) -> BTreeMap<String, u64> {
        let files = files_in(&self.folder).into_iter().filter(|(name, _)| {
            !["metrics.jsonl", "summary.json", "report.html", "tensorboard/", "lock."]
                .iter()
                .any(|part| name.contains(part))
        });
        files.map(|(name, bytes)| (name, xxhash_rust::xxh3::xxh3_64(&bytes))).collect()
    }

    /// Without the times.
    pub fn metrics(&self) -> Vec<Value> {
        let untimed = |line: &str| {
            let mut record: Value = serde_json::from_str(line).unwrap();
            record.as_object_mut().unwrap().retain(|name, _| !name.ends_with("seconds"));
            record
        };
        self.text("metrics.jsonl").lines().map(untimed).collect()
    }

    pub fn last(&self, metric: &str) -> f64 {
        self.metrics().last().unwrap()[metric].as_f64().unwrap_or_else(|| panic!("no {metric}"))
    }

    pub fn model_bytes(&self) -> Vec<u8> {
        let read = |name: &str| fs::read(self.folder.join("model").join(name));
        read("model.safetensors").or_else(|_| read("adapter_model.safetensors")).unwrap()
    }

    pub fn weights(&self) -> BTreeMap<String, Vec<f32>> {
        let bytes = self.model_bytes();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors
            .into_iter()
            .map(|(name, view)| (name, view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()))
            .collect()
    }

    /// The largest difference between two runs' weights.
    pub fn distance(&self, other: &Self) -> f32 {
        let (ours, theirs) = (self.weights(), other.weights());
        assert!(ours.keys().eq(theirs.keys()));
        ours.values()
            .flatten()
            .zip(theirs.values().flatten())
            .map(|(a, b)| (a - b).abs())
            .max_by(f32::total_cmp)
            .unwrap()
    }

    #[track_caller]
    pub fn assert_agrees_with(&self, other: &Self) {
        assert!(self.distance(other) < 1e-5, "the weights differ by {}", self.distance(other));
        assert!((self.last("test_loss") - other.last("test_loss")).abs() < 1e-5);
    }

    #[track_caller]
    pub fn assert_identical_to(&self, other: &Self) {
        assert_eq!(self.metrics(), other.metrics());
        assert!(self.model_bytes() == other.model_bytes(), "the weights differ by {}", self.distance(other));
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
