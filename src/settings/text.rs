//! Bytes to text, with one kind of line end.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

/// Enough for a saved partition of twenty million rows.
const MOST_BYTES: u64 = 256 << 20;

/// Reads a settings file.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        length as u64 <= MOST_BYTES,
        "{} is over the limit of {} MiB for a file of settings",
        path.display(),
        MOST_BYTES >> 20
    );
    decode(&bytes, UTF_8, "save it as UTF-8").with_context(|| path.display().to_string())
}

/// A byte-order mark overrides `encoding`. `remedy` ends the message about bytes that are not text.
pub fn decode(bytes: &[u8], encoding: &'static Encoding, remedy: &str) -> Result<String> {
    match decode_leniently(bytes, encoding) {
        (_, Some(line)) => bail!(
            "line {line} is not {} text; {remedy}",
            Encoding::for_bom(bytes).map_or(encoding, |(marked, _)| marked).name()
        ),
        (text, None) => Ok(text),
    }
}

/// It also gives the first line that is not text, if there is one.
pub fn decode_leniently(bytes: &[u8], encoding: &'static Encoding) -> (String, Option<usize>) {
    let (text, _, malformed) = encoding.decode(bytes);
    let fault = [text.find('\0'), malformed.then(|| text.find(char::REPLACEMENT_CHARACTER)).flatten()]
        .into_iter()
        .flatten()
        .min();
    let line = fault.map(|at| text[..at].matches('\n').count() + 1);
    (if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() }, line)
}

pub fn parse_yaml(text: &str) -> Result<Value> {
    check_yaml(text)?;
    let mut yaml: serde_yaml::Value = serde_yaml::from_str(text)?;
    yaml.apply_merge()?;
    ensure!(is_finite(&yaml), "numbers must be finite");
    serde_json::to_value(yaml).context("text that starts with a {placeholder} needs quotes around it")
}

/// JSON has no infinity, and would turn one into "not given".
fn is_finite(yaml: &serde_yaml::Value) -> bool {
    let children = yaml
        .as_mapping()
        .into_iter()
        .flat_map(|mapping| mapping.values())
        .chain(yaml.as_sequence().into_iter().flatten());
    yaml.as_f64().is_none_or(f64::is_finite) && children.into_iter().all(is_finite)
}

/// YAML's parser takes time that grows with the square of the nesting, and each alias is a copy.
pub fn check_yaml(text: &str) -> Result<()> {
    const MOST_TEXT: usize = 1 << 20;
    const MOST_OPEN: i32 = 1000;
    const MOST_ALIASES: usize = 100;
    ensure!(text.len() <= MOST_TEXT, "it is over the limit of 1 MiB for YAML; it may be a data file");
    let depths = text.bytes().scan(0, |open, byte| {
        *open += i32::from(b"[{".contains(&byte)) - i32::from(b"]}".contains(&byte));
        Some(*open)
    });
    ensure!(depths.max().unwrap_or(0) <= MOST_OPEN, "its brackets are nested past the limit of {MOST_OPEN}");
    let is_alias = |word: &&str| word.strip_prefix('*').is_some_and(|name| name.starts_with(char::is_alphanumeric));
    let aliases = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
        .flat_map(|line| line.split([' ', '\t', ',', '[', '{']))
        .filter(is_alias);
    ensure!(aliases.count() <= MOST_ALIASES, "it has more than the limit of {MOST_ALIASES} aliases");
    Ok(())
}
