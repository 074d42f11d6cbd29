//! A row's prompt, whether it is the user's own text or turns in a layout.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::layout::{CHAT, Layout, NONE, VICUNA};
use super::{Converted, Encoder, Exchange, Tokens, convert};
use crate::data::dialogue::{ASSISTANT, SYSTEM, Turn, USER};
use crate::data::{self, DataSettings, Field, Format, Name, Remarks, Row, Table};
use crate::model::Start;

const USUAL_DIALOGUES: &[&str] = &["messages", "conversations", "conversation"];
const USUAL_REQUESTS: &[&str] = &["instruction", "question", "problem"];
const USUAL_CONTEXTS: &[&str] = &["input", "context"];
const USUAL_RESPONSES: &[&str] = &["response", "output", "completion", "answer", "solution"];
/// Lists, of which any item is right.
const USUAL_ANSWERS: &[&str] = &["answers.text", "answers_spans.spans", "answers"];

pub struct Prompter<'a> {
    encoder: &'a Encoder,
    layout: Option<Layout<'a>>,
    /// Absent where the replies' columns hold whole dialogues.
    prompt: Option<Field<'a>>,
    context: Option<Field<'a>>,
    system: Option<Field<'a>>,
}

impl<'a> Prompter<'a> {
    /// Fills in the settings that were left out. `has_turns` says whether the replies are messages, and not plain text.
    pub fn new(table: &'a Table, data: &mut DataSettings, encoder: &'a Encoder, has_turns: bool) -> Result<Self> {
        let is_given = data.prompt.is_some() || data.messages.is_some();
        if !data.prompt.as_ref().is_some_and(|Name(prompt)| prompt.contains('{')) {
            data.template = data.template.take().or(encoder.template.clone().filter(|name| name != NONE));
        }
        let is_templated = has_turns || data.template.as_ref().is_some_and(|name| name != NONE);
        if !is_given {
            (data.prompt, data.context) = usual_prompt(table, is_templated)
                .map_or((None, None), |(prompt, context)| (Some(prompt), data.context.take().or(context)));
            data.prompt = table.first_of(USUAL_DIALOGUES).filter(|_| has_turns).or(data.prompt.take());
        }
        if !has_turns {
            table.infer("prompt", &mut data.messages.clone().or(data.prompt.clone()), || None)?;
        }
        let field =
            |key: &str, source: &Option<Name>| source.as_ref().map(|source| Field::new(table, key, source)).transpose();
        let prompt = field("messages", &data.messages)?
            .map_or_else(|| field("prompt", &data.prompt), |field| Ok(Some(field)))?;
        let first_has_turns =
            prompt.iter().zip(table.rows.first()).any(|(field, row)| !matches!(field.messages(row), Ok(None)));
        if has_turns || first_has_turns || data.messages.is_some() {
            data.template
                .get_or_insert_with(|| if encoder.tokenizer.has_chat_template() { CHAT } else { VICUNA }.to_owned());
        }
        let layout = Layout::named(data.template.as_deref().unwrap_or(NONE), encoder).context("`data.template`")?;
        ensure!(
            layout.is_some() || data.context.is_none() && data.system.is_none(),
            "`data.context` and `data.system` need a `data.template`; without one, put them in `data.prompt`"
        );
        data.system =
            data.system.take().or(table.first_of(&[SYSTEM]).filter(|_| layout.is_some()).map(|_| "{system}".into()));
        let system = match &data.system {
            Some(Name(text)) if !text.contains('{') && !table.has(text) => Some(Field::literal(table, text)),
            placeholders => field("system", placeholders)?,
        };
        Ok(Self { encoder, layout, prompt, context: field("context", &data.context)?, system })
    }

    /// Sets `data.messages`, if the table has such a column and the settings name no other.
    pub fn find_messages(table: &Table, data: &mut DataSettings) {
        if data.prompt.is_none() && data.response.is_none() && data.text.is_none() {
            let holds_lists = |Name(name): &Name| {
                table.column(name).is_ok_and(|column| table.rows.iter().any(|row| table.holds_list(row, column)))
            };
            data.messages = data.messages.take().or(table.first_of(USUAL_DIALOGUES).filter(holds_lists));
        }
    }

    pub fn has_usual_prompt(table: &Table) -> bool {
        usual_prompt(table, false).is_some()
    }

    /// The row's turns before its reply.
    pub fn history(&self, row: &Row) -> Result<Vec<Turn>> {
        let Some(prompt) = &self.prompt else { return Ok(Vec::new()) };
        let mut turns = match prompt.messages(row)? {
            Some(turns) => turns,
            None if prompt
                .cell(row)
                .is_some_and(|cell| cell.nested().and_then(|value| value.as_array()).is_some_and(Vec::is_empty)) =>
            {
                Vec::new()
            }
            None => vec![Turn::new(USER, prompt.fill(row)?)],
        };
        let context = self
            .context
            .as_ref()
            .map(|field| field.fill_if_there(row))
            .transpose()?
            .filter(|context| !context.is_blank());
        if let (Some(layout), Some(context), Some(turn)) =
            (&self.layout, context, turns.iter_mut().find(|turn| turn.role == USER))
        {
            layout.add_context(turn, &context);
        }
        Ok(turns)
    }

    /// Up to where the reply would begin.
    pub fn opening(&self, row: &Row, turns: &[Turn]) -> Result<Tokens> {
        match (&self.layout, turns) {
            (Some(layout), _) => layout.opening(&self.with_system(row, turns)?),
            (None, [prompt]) => Ok(self.encoder.encode(std::slice::from_ref(&prompt.content), true)?.open_ended()),
            (None, _) => bail!("it has several turns, which need a `data.template`: chat, alpaca or vicuna"),
        }
    }

    /// Up to the end of the last reply that has a place within `limit`. It also says whether there are later ones.
    pub fn exchange(&self, row: &Row, turns: &[Turn], limit: usize) -> Result<(Exchange, bool)> {
        let Some(layout) = &self.layout else {
            let (reply, history) = turns.split_last().expect("there is a reply");
            let (prompt, reply) =
                (self.opening(row, history)?, self.encoder.encode(std::slice::from_ref(&reply.content), false)?);
            return Ok((Exchange { prompt, reply, ending: vec![self.encoder.tokenizer.end()?] }, false));
        };
        layout.exchange(&self.with_system(row, turns)?, limit)
    }

    /// The tokens to generate from, cut to `limit`. It also says whether they were cut.
    pub fn question(&self, row: &Row, turns: &[Turn], limit: usize) -> Result<(Vec<u32>, bool)> {
        let recent = self.recent(row, turns, limit)?;
        let mut prompt = self.opening(row, &recent)?;
        let is_cut = prompt.cut_to(limit)? || recent.len() < turns.len();
        Ok((if prompt.length() == 0 { vec![self.encoder.tokenizer.end()?] } else { prompt.ids() }, is_cut))
    }

    /// Without the oldest exchanges, as far as that brings the turns within `limit` tokens.
    pub fn recent(&self, row: &Row, turns: &[Turn], limit: usize) -> Result<Vec<Turn>> {
        let (mut turns, first) = (turns.to_vec(), turns.iter().take_while(|turn| turn.role == SYSTEM).count());
        while let Some(next) = turns.iter().skip(first + 1).position(|turn| turn.role == USER)
            && self.opening(row, &turns)?.length() > limit
        {
            turns.drain(first..=first + next);
        }
        Ok(turns)
    }

    /// A dialogue's own system turn wins.
    fn with_system(&self, row: &Row, turns: &[Turn]) -> Result<Vec<Turn>> {
        let system = self.system.as_ref().filter(|_| turns.first().is_none_or(|turn| turn.role != SYSTEM));
        let system = system.map(|system| system.fill_if_there(row)).transpose()?;
        let system = system.filter(|content| !content.text.trim().is_empty()).map(|content| Turn::new(SYSTEM, content));
        Ok(system.into_iter().chain(turns.iter().cloned()).collect())
    }
}

/// The prompt and, for a layout of turns, its context.
fn usual_prompt(table: &Table, is_templated: bool) -> Option<(Name, Option<Name>)> {
    let own_text = |text: String| Some((Name(text), None));
    if let Some(prompt) = table.first_of(&["prompt"]) {
        return Some((prompt, None));
    } else if table.has("document") && table.has("summary") {
        return own_text("Document: {document}\nSummary in one sentence:".to_owned());
    }
    let request = table.first_of(USUAL_REQUESTS)?;
    match (
        table
            .first_of(&["context", "passage"])
            .filter(|_| table.first_of(USUAL_RESPONSES).is_none() && table.first_of(USUAL_ANSWERS).is_some()),
        table.first_of(USUAL_CONTEXTS),
    ) {
        (Some(Name(passage)), _) => {
            own_text(format!("Passage: {{{passage}}}\nQuestion: {{{}}}\nShort answer:", request.0))
        }
        (None, context) if is_templated => Some((request, context)),
        (None, context) => {
            let context = context.map(|Name(context)| format!("\n{{{context}}}")).unwrap_or_default();
            own_text(format!("### Instruction:\n{{{}}}{context}\n\n### Response:\n", request.0))
        }
    }
}

/// It follows a built-in prompt's colon after a space.
pub fn usual_response(table: &Table, data: &DataSettings) -> Option<Name> {
    let follows_colon = data.template.as_deref().is_none_or(|name| name == NONE)
        && data.prompt.as_ref().is_none_or(|Name(prompt)| prompt.ends_with(':'));
    let short = || {
        table
            .first_of(USUAL_ANSWERS)
            .or(table.first_of(&["summary"]).filter(|_| table.has("document") || data.prompt.is_some()))
    };
    table
        .first_of(USUAL_RESPONSES)
        .or_else(|| short().map(|name| if follows_colon { Name(format!(" {{{}}}", name.0)) } else { name }))
}

/// A table for [`prompts_of`]: a file's or, from plain text, a row for each line or for each of the `typed` prompts.
/// Such a row has its text in the first column that the settings name, and nothing in the others.
pub fn table_of_prompts(data: &mut DataSettings, file: Option<&Path>, typed: &[String]) -> Result<Table> {
    let mut texts: Vec<(usize, String)> = (1..).zip(typed.to_vec()).collect();
    if let Some(file) = file {
        let table = data::read_table(file, data, Some(Format::Text), &mut Remarks::default())?;
        let [Row { cells, .. }] = &table.rows[..] else { return Ok(table) };
        let Some(text) = cells.first().and_then(|cell| cell.as_str()).filter(|_| table.columns == ["text"]) else {
            return Ok(table);
        };
        texts = (1..).zip(text.lines().map(String::from)).filter(|(_, line)| !line.trim().is_empty()).collect();
    }
    data.messages = None;
    let mut columns = Field::columns(data.prompt.get_or_insert_with(|| "prompt".into()))?;
    let system = data.system.iter().filter(|Name(text)| text.contains('{'));
    data.context.iter().chain(system).try_for_each(|field| Field::columns(field).map(|more| columns.extend(more)))?;
    let columns = Vec::from_iter(
        columns
            .iter()
            .enumerate()
            .filter(|(place, name)| !columns[..*place].contains(name))
            .map(|(_, name)| name.clone()),
    );
    let row = |(line, text): (usize, String)| Row {
        line: line.into(),
        cells: [text].into_iter().chain(vec![String::new(); columns.len() - 1]).map(Into::into).collect(),
    };
    Ok(Table::new(&columns, texts.into_iter().map(row).collect()))
}

/// Each row's tokens to generate from, as a run with these settings would make them. A last reply is left out.
pub fn prompts_of(
    table: &Table,
    data: &mut DataSettings,
    model: &Start,
    limit: usize,
    remarks: &mut Remarks,
) -> Result<Vec<Vec<u32>>> {
    let encoder = Encoder::for_decoder(data, model)?;
    Prompter::find_messages(table, data);
    let prompter = Prompter::new(table, data, &encoder, false)?;
    let prompts = convert(table, remarks, |row| {
        let mut turns = prompter.history(row)?;
        turns.pop_if(|turn| turn.role == ASSISTANT);
        let (tokens, is_cut) = prompter.question(row, &turns, limit)?;
        Ok(Converted(Some(tokens), is_cut.then_some("prompts cut to what the model can read")))
    })?;
    Ok(prompts.into_iter().map(|(_, tokens)| tokens).collect())
}
