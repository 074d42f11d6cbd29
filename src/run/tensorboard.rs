//! The metrics as TensorBoard's events: protocol buffers, each in a record with its length and checksums.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use prost::Message;

use super::{Record, durable};

const FOLDER: &str = "tensorboard";
const NAME: &str = "events.out.tfevents.";

#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(int64, tag = 2)]
    step: i64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Scalars>,
}

#[derive(Message)]
struct Scalars {
    #[prost(message, repeated, tag = 1)]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, optional, tag = 2)]
    value: Option<f32>,
}

pub struct Events(File);

impl Events {
    /// Starts a new file with the rounds so far, since an earlier job's may have rounds past its checkpoint.
    pub fn open(run: &Path, earlier: &[Record]) -> Result<Self> {
        let open = || {
            let folder = run.join(FOLDER);
            fs::create_dir_all(&folder)?;
            for entry in
                folder.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(NAME))
            {
                durable::remove(&entry.path())?;
            }
            let mut wall_time = now() - earlier.iter().map(|record| record.seconds).sum::<f64>();
            let mut bytes =
                framed(&Event { wall_time, step: 0, file_version: Some("brain.Event:2".into()), summary: None });
            for record in earlier {
                wall_time += record.seconds;
                bytes.extend(framed(&event_of(record, wall_time)?));
            }
            let mut file = File::create(folder.join(format!("{NAME}{}.fedmpi", now() as u64)))?;
            file.write_all(&bytes)?;
            anyhow::Ok(Self(file))
        };
        open().with_context(|| format!("cannot write {}", run.join(FOLDER).display()))
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        self.0.write_all(&framed(&event_of(record, now())?)).context("cannot write TensorBoard's events")
    }
}

fn event_of(record: &Record, wall_time: f64) -> Result<Event> {
    let numbers = serde_json::to_value(record)?;
    let scalar = |(name, value): (&String, &serde_json::Value)| {
        let is_grouped =
            ["train_", "validation_", "test_", "client_", "personal_"].iter().any(|group| name.starts_with(group));
        let tag = if is_grouped { name.replacen('_', "/", 1) } else { format!("round/{name}") };
        value.as_f64().filter(|_| name != "round").map(|value| Scalar { tag, value: Some(value as f32) })
    };
    let values = numbers.as_object().into_iter().flatten().filter_map(scalar).collect();
    Ok(Event { wall_time, step: record.round as i64, file_version: None, summary: Some(Scalars { values }) })
}

fn framed(event: &Event) -> Vec<u8> {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let bytes = event.encode_to_vec();
    let length = (bytes.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &bytes, &checksum(&bytes)].concat()
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
