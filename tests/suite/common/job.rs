//! A job in the background, to be watched and signalled.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use super::Scratch;

/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(120);

pub struct Job {
    launcher: Child,
    folder: PathBuf,
    log: PathBuf,
}

impl Job {
    pub fn start(scratch: &Scratch, output: &str, mut command: Command) -> Self {
        let log = scratch.path(&format!("{output}.log"));
        let file = File::create(&log).unwrap();
        // A killed `mpirun` leaves its files behind.
        command.env("TMPDIR", scratch.path("")).env("OMPI_MCA_btl_vader_backing_directory", scratch.path(""));
        let launcher = command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Self { launcher, folder: scratch.path(output), log }
    }

    pub fn rounds(&self) -> usize {
        fs::read(self.folder.join("metrics.jsonl")).unwrap_or_default().iter().filter(|&&byte| byte == b'\n').count()
    }

    /// Whether a draft of a checkpoint's file or of a model exists.
    pub fn is_saving(&self) -> bool {
        let entries = ["checkpoint", "models"]
            .into_iter()
            .flat_map(|folder| self.folder.join(folder).read_dir())
            .flatten()
            .flatten();
        entries.into_iter().any(|entry| entry.path().extension().is_some_and(|extension| extension == "draft"))
    }

    pub fn await_round(&mut self, round: usize) {
        self.await_that(|job| job.rounds() >= round);
    }

    pub fn await_save(&mut self) {
        self.await_that(Self::is_saving);
    }

    fn await_that(&mut self, holds: impl Fn(&Self) -> bool) {
        let began = Instant::now();
        while !holds(self) {
            assert!(self.launcher.try_wait().unwrap().is_none() && began.elapsed() < HANG, "{}", self.said());
            std::thread::sleep(Duration::from_micros(300));
        }
    }

    /// The exit status, and all that the job printed.
    pub fn end(&mut self) -> (Option<i32>, String) {
        let began = Instant::now();
        while self.launcher.try_wait().unwrap().is_none() {
            assert!(began.elapsed() < HANG, "{}", self.said());
            std::thread::sleep(Duration::from_millis(10));
        }
        (self.launcher.wait().unwrap().code(), self.said())
    }

    pub fn signal_launcher(&self, signal: &str) {
        send(signal, &[self.launcher.id()]);
    }

    pub fn signal_rank(&self, rank: usize, signal: &str) {
        send(signal, &[self.process_of(rank)]);
    }

    pub fn process_of(&self, rank: usize) -> u32 {
        let marks = [format!("OMPI_COMM_WORLD_RANK={rank}\0"), format!("PMI_RANK={rank}\0")];
        let is_rank = |process: &u32| {
            let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
            marks.iter().any(|mark| String::from_utf8_lossy(&environment).contains(mark))
        };
        descendants(self.launcher.id()).into_iter().find(is_rank).unwrap()
    }

    /// Kills the launcher and every rank at once, as the loss of their node would.
    pub fn kill_all(&mut self) {
        if self.launcher.try_wait().unwrap().is_none() {
            // A stopped launcher starts no further rank.
            self.signal_launcher("STOP");
            send("KILL", &[descendants(self.launcher.id()), vec![self.launcher.id()]].concat());
            self.launcher.wait().unwrap();
        }
    }

    fn said(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill_all();
    }
}

fn send(signal: &str, processes: &[u32]) {
    Command::new("sh")
        .args(["-c", "kill -s \"$@\"", "sh", signal])
        .args(processes.iter().map(u32::to_string))
        .status()
        .unwrap();
}

fn descendants(parent: u32) -> Vec<u32> {
    let is_child = |process: &u32| {
        fs::read_to_string(format!("/proc/{process}/status"))
            .is_ok_and(|status| status.contains(&format!("PPid:\t{parent}\n")))
    };
    let processes =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    processes.filter(is_child).flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}
