//! Predicting the next token: of plain text, of a response to a prompt, or of the assistant's turns.

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tch::Tensor;

use crate::compute::Seed;
use crate::data::dialogue::{ASSISTANT, Turn};
use crate::data::{Classes, DataSettings, Field, Format, Label, Name, Numbered, Remarks, Splits, Table, Texts};
use crate::model::{GenerationSettings, Head, Start};
use crate::task::metrics::{confusion, overlap};
use crate::task::text::{CUT, Converted, Encoder, Prompter, UNKNOWN, convert, predicting, usual_response};
use crate::task::{Content, Dataset, Example, Metrics, Question, Tally, Trainer, Verdict};

const LARGEST_ALPHABET: i64 = 100;
const USUAL_TEXTS: &[&str] = &["text", "content", "sentence", "snippets"];

/// Predicting the next token: of plain text, or of replies.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LanguageModel {
    /// Without a value, the replies.
    loss_on: Option<LossOn>,
    /// Evaluate by generated answers too.
    generation: Option<GenerationSettings>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum LossOn {
    Replies,
    Everything,
}

impl Trainer for LanguageModel {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        data.allow_only(
            &["text", "prompt", "response", "messages", "template", "context", "system", "labels", "max_length"],
            "lm",
        )?;
        self.generation.iter().try_for_each(GenerationSettings::check).context("`task.generation`")?;
        ensure!(
            data.labels.is_none() || self.generation.is_some(),
            "`data.labels` is for scoring answers; set `task.generation`"
        );
        let sources = [data.text.is_some(), data.prompt.is_some() || data.response.is_some(), data.messages.is_some()];
        ensure!(
            sources.iter().filter(|is_set| **is_set).count() < 2,
            "`data`: give `text`, or `prompt` and `response`, or `messages`, and not two of them"
        );
        self.generation.iter().try_for_each(|_| model.require_transformer("`task.generation`"))?;
        let encoder = Encoder::for_decoder(data, model)?;
        let classes = Classes::of(data.labels.iter().flatten().map(|Name(name)| Label::new(name, None).name).collect());
        let examples = Splits::load(data, Some(Format::Text), seed, |table, data, remarks| {
            Prompter::find_messages(table, data);
            let has_responses = || Prompter::has_usual_prompt(table) && usual_response(table, data).is_some();
            let asks = [&data.prompt, &data.response, &data.messages, &data.system].iter().any(|key| key.is_some())
                || data.template.is_some();
            if data.text.is_none() && (asks || has_responses()) {
                return self.responses(table, data, &encoder, &classes, remarks);
            }
            ensure!(
                !asks && self.generation.is_none(),
                "plain text has no prompts for `data.template` or `task.generation`; set `data.prompt` and `data.response`"
            );
            documents(table, data, &encoder, remarks)
        })?;
        Ok(Dataset { examples, classes, ..Dataset::default() })
    }

    fn head(&self, _: &Dataset) -> Head {
        Head::NextToken
    }

    /// Models of characters are compared by their accuracy.
    fn predict(&self, scores: &Tensor) -> Option<Tensor> {
        (scores.size()[1] <= LARGEST_ALPHABET).then(|| scores.argmax(1, false))
    }

    fn generation(&self) -> Option<&GenerationSettings> {
        self.generation.as_ref()
    }

    fn count(&self, example: &Example, verdict: &Verdict, Classes { names, .. }: &Classes, tally: &mut Tally) {
        let Some((question, answer)) = example.question.as_ref().zip(verdict.answer) else { return };
        match names.iter().position(|name| *name == question.answers[0]) {
            Some(target) => confusion::count(target, overlap::named_class(answer, names).unwrap_or(names.len()), tally),
            None => overlap::scores(answer, &question.answers)
                .into_iter()
                .enumerate()
                .for_each(|(metric, score)| tally.add(metric, score)),
        }
    }

    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics {
        let mut metrics = match (&self.generation, classes.names.len()) {
            (None, _) => Vec::from_iter(tally.accuracy().map(|accuracy| ("accuracy", accuracy))),
            (_, 0) => overlap::NAMES
                .into_iter()
                .zip(0..)
                .map(|(name, metric)| (name, tally.get(metric) / tally.examples as f64))
                .collect(),
            (_, classes) => confusion::metrics(tally, classes),
        };
        metrics.push(("perplexity", tally.loss().exp()));
        metrics
    }

    fn describe(&self, example: &Example, verdict: &Verdict, _: &Classes) -> Value {
        match example.question.as_ref().zip(verdict.answer) {
            Some((question, answer)) => json!({"prediction": answer, "answers": question.answers}),
            None => json!({"tokens": example.targets.len()}),
        }
    }
}

impl LanguageModel {
    fn responses(
        &self,
        table: &Table,
        data: &mut DataSettings,
        encoder: &Encoder,
        classes: &Classes,
        remarks: &mut Remarks,
    ) -> Result<Vec<Numbered<Example>>> {
        let usual = usual_response(table, data);
        let prompter = Prompter::new(table, data, encoder, false)?;
        let response = data
            .messages
            .is_none()
            .then(|| Field::new(table, "response", table.infer("response", &mut data.response, || usual)?))
            .transpose()?;
        let (limit, end) = (encoder.max_length, encoder.tokenizer.end()?);
        convert(table, remarks, |row| {
            let (mut turns, mut others) = (prompter.history(row)?, Vec::new());
            if let Some(response) = &response {
                let messages = response.messages(row)?;
                others = if messages.is_some() { Vec::new() } else { response.fill_each(row)? };
                others.retain(|answer| !answer.is_blank());
                turns.extend(messages.unwrap_or_else(|| {
                    Vec::from_iter(others.first().map(|first| Turn::new(ASSISTANT, first.clone())))
                }));
            }
            let Some(last) = turns.iter().rposition(Turn::is_reply) else {
                return Ok(Converted::left_out("rows left out for having no response"));
            };
            let (exchange, goes_on) = prompter.exchange(row, &turns[..=last], limit)?;
            let longest = exchange.reply_length();
            let mut fitted = exchange.fit(limit, longest, end)?;
            fitted.tokens.iter_mut().for_each(|(_, is_learnt)| *is_learnt |= self.loss_on == Some(LossOn::Everything));
            let (sequence, targets) = predicting(&fitted.tokens);
            let mut example = Example::new(Content::Text(vec![sequence]), targets);
            if let Some(generation) = &self.generation {
                let (prompt, _) = prompter.question(
                    row,
                    &turns[..last],
                    limit - generation.max_new_tokens.get().min(limit.div_ceil(2)),
                )?;
                let answers = [&turns[last].content].into_iter().chain(others.iter().skip(1));
                let answers = answers.map(|answer| as_class(answer.text.trim(), classes)).collect::<Result<_>>()?;
                example.question = Some(Box::new(Question { prompt, answers }));
            }
            Ok(Converted(Some(example), (fitted.is_cut || goes_on).then_some(CUT)))
        })
    }
}

/// As its class is spelt, if there are classes.
fn as_class(answer: &str, Classes { names, .. }: &Classes) -> Result<String> {
    let class = overlap::named_class(answer, names).map(|class| names[class].clone());
    class
        .or(names.is_empty().then(|| answer.to_owned()))
        .with_context(|| format!("the response `{answer}` is not in `data.labels`; add it there"))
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
        let tokens = Vec::from_iter(encoder.encode_document(&text.text)?.into_iter().chain([end]).map(|id| (id, true)));
        let mut windows = Vec::new();
        for tokens in tokens.split_inclusive(|(id, _)| encoder.restarts && *id == end) {
            for start in (0..tokens.len() - 1).step_by(encoder.max_length) {
                let (sequence, targets) = predicting(&tokens[start..tokens.len().min(start + encoder.max_length + 1)]);
                windows.push(Example::new(Content::Text(vec![sequence]), targets));
            }
        }
        Ok(Converted(Some(windows), encoder.tokenizer.lacks_characters_of(&text.text).then_some(UNKNOWN)))
    })?;
    Ok(documents.into_iter().flat_map(|(row, windows)| windows.into_iter().map(move |window| (row, window))).collect())
}
