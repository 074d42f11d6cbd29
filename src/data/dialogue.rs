//! Conversations, as data sets store them: lists of messages, ShareGPT's form of those, or HH-RLHF's transcripts.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::field::{Field, Filled};
use super::table::Row;

pub const SYSTEM: &str = "system";
pub const USER: &str = "user";
pub const ASSISTANT: &str = "assistant";

const SPEAKERS: [(&str, &str); 2] = [("\n\nHuman:", USER), ("\n\nAssistant:", ASSISTANT)];

#[derive(Clone)]
pub struct Turn {
    pub role: String,
    pub content: Filled,
    /// The message's other entries, such as `tool_calls`, which a chat template may show.
    pub extras: Map<String, Value>,
}

impl Turn {
    pub fn new(role: &str, content: Filled) -> Self {
        Self { role: role.to_owned(), content, extras: Map::new() }
    }

    /// Whether it is the assistant's, has text, and is not marked as one to leave out of the loss.
    pub fn is_reply(&self) -> bool {
        let is_muted =
            ["weight", "loss_weight"].iter().any(|key| self.extras.get(*key).and_then(Value::as_f64) == Some(0.0));
        self.role == ASSISTANT && !self.content.is_blank() && !is_muted
    }

    pub fn equals(&self, other: &Self) -> bool {
        (&self.role, &self.content.text) == (&other.role, &other.content.text)
    }
}

impl Field<'_> {
    /// The row's messages, if it holds any here.
    pub fn messages(&self, row: &Row) -> Result<Option<Vec<Turn>>> {
        match self.cell(row).map_or((None, None), |cell| (cell.nested(), cell.as_str())) {
            (Some(Value::Array(items)), _) if items.first().is_some_and(Value::is_object) => {
                items.iter().map(turn).collect::<Result<_>>().map(Some)
            }
            (Some(single @ Value::Object(_)), _) => Ok(Some(vec![turn(single)?])),
            (_, Some(text))
                if ["[{'", "[{\""].iter().any(|start| text.starts_with(start))
                    && ["role", "from"].iter().any(|key| text.contains(key))
                    && text.ends_with("}]") =>
            {
                bail!("its messages are a list written as text; save the data as JSON Lines")
            }
            _ => Ok(None),
        }
    }

    /// As [`Self::messages`], or else the turns of a transcript.
    pub fn dialogue(&self, row: &Row) -> Result<Option<Vec<Turn>>> {
        Ok(self.messages(row)?.or_else(|| transcript(self.cell(row)?.as_str()?)))
    }
}

fn turn(message: &Value) -> Result<Turn> {
    let mut extras = message.as_object().cloned().context("a message is not an object")?;
    let mut take = |keys: [&str; 2]| keys.into_iter().find_map(|key| extras.shift_remove(key));
    let (role, content) = (take(["role", "from"]), take(["content", "value"]));
    let role =
        role.as_ref().and_then(Value::as_str).context("a message has no `role` or `from`")?.trim().to_lowercase();
    let text = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.iter().map(text_of_part).collect::<Result<_>>()?,
        Some(Value::Object(_)) => bail!("a message's content is an object; give it text"),
        None if !extras.contains_key("tool_calls") => bail!("a message has no `content` or `value`"),
        None | Some(Value::Null) => String::new(),
        Some(other) => other.to_string(),
    };
    let role = match &*role {
        "human" => USER,
        "gpt" | "chatgpt" | "bot" | "model" => ASSISTANT,
        other => other,
    };
    Ok(Turn { extras, ..Turn::new(role, Filled::of(text)) })
}

fn text_of_part(part: &Value) -> Result<&str> {
    ensure!(
        part["type"].as_str().is_none_or(|kind| kind == "text"),
        "a message has a part of type {}, and only text is read",
        part["type"]
    );
    [part, &part["text"], &part["value"]]
        .into_iter()
        .find_map(Value::as_str)
        .context("a message has a part with no `text`")
}

/// A speaker that goes on twice in a row has one turn.
fn transcript(text: &str) -> Option<Vec<Turn>> {
    let text = text.trim_start();
    let text = (text.starts_with("Human:") && text.contains(SPEAKERS[1].0)).then(|| format!("\n\n{text}"))?;
    let mut starts = Vec::from_iter(
        SPEAKERS.iter().flat_map(|&(mark, role)| text.match_indices(mark).map(move |(at, _)| (at, mark, role))),
    );
    starts.sort_unstable();
    starts.dedup_by_key(|(.., role)| *role);
    let ends = starts.iter().skip(1).map(|(at, ..)| *at).chain([text.len()]);
    Some(
        starts
            .iter()
            .zip(ends)
            .map(|((at, mark, role), end)| Turn::new(role, Filled::of(text[at + mark.len()..end].trim())))
            .collect(),
    )
}
