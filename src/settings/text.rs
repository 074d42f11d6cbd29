//! Bytes to text, with one kind of line end.

use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs::{Encoding, UTF_8};

/// Reads a settings file.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    decode(&bytes, UTF_8, "save it as UTF-8").with_context(|| path.display().to_string())
}

/// A byte-order mark overrides `encoding`. `remedy` ends the message about bytes that are not text.
pub fn decode(bytes: &[u8], encoding: &'static Encoding, remedy: &str) -> Result<String> {
    let (text, encoding, malformed) = encoding.decode(bytes);
    if let Some(at) = text.find(|character| character == '\0' || malformed && character == char::REPLACEMENT_CHARACTER)
    {
        bail!("line {} is not {} text; {remedy}", text[..at].matches('\n').count() + 1, encoding.name());
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
}
