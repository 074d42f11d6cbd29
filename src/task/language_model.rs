//! Predicting the next token: of plain text, or of a response to a prompt.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::text::{CUT, Converted, Encoder, convert};
use super::{Content, Dataset, Example, Metrics, Tally, Trainer};
use crate::compute::Seed;
use crate::data::{Classes, DataSettings, Field, Format, Name, Numbered, Remarks, Splits, Table, Texts};
use crate::model::{Head, Pretrained, Sequence};

const USUAL_TEXTS: &[&str] = &["text", "content", "sentence"];
const USUAL_RESPONSES: &[&str] = &["response", "output", "completion", "answer"];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LanguageModel {}

impl Trainer for LanguageModel {
    fn prepare(&self, data: &mut DataSettings, model: Option<&Pretrained>, seed: Seed) -> Result<Dataset> {
        data.allow_only(&["text", "prompt", "response", "max_length"], "lm")?;
        let encoder = Encoder::new(data, model)?;
        ensure!(
            encoder.is_causal,
            "`model.name`: an encoder cannot predict the next token; use a decoder such as GPT-2 or Llama"
        );
        let asks_for_responses = data.prompt.is_some() || data.response.is_some();
        ensure!(
            !(asks_for_responses && data.text.is_some()),
            "`data`: give `text`, or `prompt` and `response`, not both"
        );
        let examples = Splits::load(data, Some(Format::Text), seed, |rows, data, remarks| {
            let table = rows.table()?;
            let has_responses = || usual_prompt(table).is_some() && table.first_of(USUAL_RESPONSES).is_some();
            match data.prompt.is_some() || data.response.is_some() || data.text.is_none() && has_responses() {
                true => responses(table, data, &encoder, remarks),
                false => documents(table, data, &encoder, remarks),
            }
        })?;
        Ok(Dataset { examples, classes: Classes::default(), images: None })
    }

    fn head(&self, _: &Classes) -> Head {
        Head::NextToken
    }

    fn predict(&self, _: &Tensor) -> Option<Tensor> {
        None
    }

    fn metrics(&self, tally: &Tally, _: &Classes) -> Metrics {
        vec![("perplexity", tally.loss().exp())]
    }
}

/// Each document, with the end token after it, is cut into examples that between them predict each token once.
fn documents(
    table: &Table,
    data: &mut DataSettings,
    encoder: &Encoder,
    remarks: &mut Remarks,
) -> Result<Vec<Numbered<Example>>> {
    let Texts(sources) =
        table.infer("text", &mut data.text, || table.first_of(USUAL_TEXTS).map(|name| Texts(vec![name])))?;
    ensure!(sources.len() == 1, "`data.text`: a language model reads one text; for two, set `prompt` and `response`");
    let (field, end) = (Field::new(table, "text", &sources[0])?, encoder.tokenizer.end()?);
    let documents = convert(table, remarks, |row| {
        let text = field.fill(row)?;
        if text.is_blank() {
            return Ok(Converted::left_out("rows left out for having no text"));
        }
        let ids = [encoder.encode_document(&text.text)?, vec![end]].concat();
        let window = |start: usize| predicting(&ids[start..ids.len().min(start + encoder.max_length + 1)], 1);
        Ok(Converted(Some((0..ids.len() - 1).step_by(encoder.max_length).map(window).collect::<Vec<_>>()), None))
    })?;
    Ok(documents.into_iter().flat_map(|(row, windows)| windows.into_iter().map(move |window| (row, window))).collect())
}

fn responses(
    table: &Table,
    data: &mut DataSettings,
    encoder: &Encoder,
    remarks: &mut Remarks,
) -> Result<Vec<Numbered<Example>>> {
    let prompt = Field::new(table, "prompt", table.infer("prompt", &mut data.prompt, || usual_prompt(table))?)?;
    let response = Field::new(
        table,
        "response",
        table.infer("response", &mut data.response, || table.first_of(USUAL_RESPONSES))?,
    )?;
    let (limit, end) = (encoder.max_length, encoder.tokenizer.end()?);
    convert(table, remarks, |row| {
        let (prompt, response) = (prompt.fill(row)?, response.fill(row)?);
        if response.is_blank() {
            return Ok(Converted::left_out("rows left out for having no response"));
        }
        let (mut prompt, mut response) =
            (encoder.encode(&[prompt], true)?.open_ended(), encoder.encode(&[response], false)?);
        // The response gets what the prompt leaves, and up to half of the length in any case.
        let shortest_prompt = prompt.length().min(prompt.fixed() + 1).max(1);
        let room =
            limit.saturating_sub(prompt.length().max(1)).max(limit / 2).min(limit.saturating_sub(shortest_prompt));
        let is_complete = response.length() < room;
        let kept = if is_complete { response.length() + 1 } else { room };
        let is_prompt_cut = prompt.cut_to(limit - kept)?;
        response.cut_to(kept)?;

        // With no prompt at all, the end of a previous document is what the response follows.
        let mut ids = if prompt.length() == 0 { vec![end] } else { prompt.ids() };
        let first = ids.len();
        ids.extend(response.ids().into_iter().chain(is_complete.then_some(end)));
        ensure!(ids.len() > first, "`data.max_length` leaves no room for a response; raise it");
        Ok(Converted(Some(predicting(&ids, first)), (is_prompt_cut || !is_complete).then_some(CUT)))
    })
}

/// The example that predicts `ids` from number `first` on. The last token predicts nothing, and so is not read.
fn predicting(ids: &[u32], first: usize) -> Example {
    let tokens = ids[..ids.len() - 1].to_vec();
    let read = (first as u32 - 1..tokens.len() as u32).collect();
    Example {
        content: Content::Text(vec![Sequence { tokens, second_segment: None, read }]),
        targets: ids[first..].to_vec(),
    }
}

fn usual_prompt(table: &Table) -> Option<Name> {
    if let Some(prompt) = table.first_of(&["prompt"]) {
        return Some(prompt);
    }
    let Name(request) = table.first_of(&["instruction", "question"])?;
    let context =
        table.first_of(&["input", "context"]).map(|Name(context)| format!("\n{{{context}}}")).unwrap_or_default();
    Some(Name(format!("### Instruction:\n{{{request}}}{context}\n\n### Response:\n")))
}
