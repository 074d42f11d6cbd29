//! Classification by a language model: the class is that of the label word that best follows a prompt.

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::classification::{Classification, USUAL_LABELS};
use crate::compute::Seed;
use crate::data::{Classes, DataSettings, Field, Filled, Label, Labeller, Name, Splits};
use crate::model::{Head, Sequence, Start};
use crate::settings::unknown;
use crate::task::text::{CUT, Converted, Encoder, convert};
use crate::task::{Content, Dataset, Example, Metrics, Tally, Trainer, Verdict};

/// Each class and its word, in the order in which files that number the classes do so.
type Words = &'static [(&'static str, &'static str)];

const NO_YES: Words = &[("false", " No"), ("true", " Yes")];
const BUILT_IN: [(&str, &str, Words); 7] = [
    ("sst2", "{sentence} It was", &[("negative", " bad"), ("positive", " good")]),
    (
        "rte",
        "{premise}\nQuestion: Does it follow that \"{hypothesis}\"? Yes or No?\nAnswer:",
        &[("entailment", " Yes"), ("not_entailment", " No")],
    ),
    (
        "cb",
        "{premise}\nQuestion: Does it follow that \"{hypothesis}\"? Yes, No or Maybe?\nAnswer:",
        &[("entailment", " Yes"), ("contradiction", " No"), ("neutral", " Maybe")],
    ),
    ("boolq", "{passage}\nQuestion: {question}? Yes or No?\nAnswer:", NO_YES),
    (
        "wic",
        "{sentence1}\n{sentence2}\nQuestion: Does \"{word}\" mean the same in both sentences? Yes or No?\nAnswer:",
        NO_YES,
    ),
    ("wsc", "{text}\nQuestion: Does \"{span2_text}\" stand for \"{span1_text}\" here? Yes or No?\nAnswer:", NO_YES),
    ("multirc", "{paragraph}\nQuestion: {question}\nIs \"{answer}\" a right answer? Yes or No?\nAnswer:", NO_YES),
];

/// Classification by the label word that best follows a prompt.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PromptedClassification {}

impl Trainer for PromptedClassification {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        data.allow_only(&["template", "prompt", "label", "label_words", "max_length"], "prompted_classification")?;
        model.require_transformer("prompted_classification")?;
        if let Some(name) = &data.template {
            let built_in = BUILT_IN.iter().find(|(known, ..)| known.eq_ignore_ascii_case(&name.replace('-', "")));
            let (_, prompt, words) = built_in.with_context(|| {
                format!("`data.template`: {}", unknown("template", name, &BUILT_IN.map(|(name, ..)| name)))
            })?;
            data.prompt.get_or_insert_with(|| (*prompt).into());
            data.label_words
                .get_or_insert_with(|| words.iter().map(|&(class, word)| (class.to_owned(), word.into())).collect());
        }
        let Some((prompt, label_words)) = data.prompt.clone().zip(data.label_words.clone()) else {
            bail!(
                "`data`: give `prompt` and `label_words`, or a `template`: {}",
                BUILT_IN.map(|(name, ..)| name).join(", ")
            );
        };
        let (encoder, names) =
            (Encoder::for_decoder(data, model)?, Vec::from_iter(label_words.keys().map(|name| Name(name.clone()))));
        let (mut labeller, mut words) = (Labeller::new(Some(&names), Vec::new(), false), Vec::new());
        let examples = Splits::load(data, None, seed, |table, data, remarks| {
            let (prompt, label) = (
                Field::new(table, "prompt", &prompt)?,
                table.infer("label", &mut data.label, || table.first_of(USUAL_LABELS))?,
            );
            let label = Field::new(table, "label", label)?;
            let converted = convert(table, remarks, |row| {
                let (label, mut tokens) = (
                    Label::new(&label.fill(row)?.text, row.line),
                    encoder.encode(&[prompt.fill(row)?.trimmed()], true)?.open_ended(),
                );
                if labeller.is_missing(&label) || tokens.fixed() == tokens.length() {
                    return Ok(Converted::left_out("rows left out for having no label or no text"));
                }
                let remark = tokens.cut_to(encoder.max_length)?.then_some(CUT);
                let sequence =
                    Sequence { tokens: tokens.ids(), read: vec![tokens.length() as u32 - 1], ..Sequence::default() };
                Ok(Converted(Some((Content::Text(vec![sequence]), label)), remark))
            })?;
            if let Some((first, _)) = converted.first().filter(|_| words.is_empty()) {
                words = tokens_of(label_words.values(), &prompt.fill(&table.rows[*first])?.trimmed().text, &encoder)
                    .context("`data.label_words`")?;
            }
            let (numbers, (contents, labels)): (Vec<usize>, (Vec<Content>, Vec<Label>)) = converted.into_iter().unzip();
            let classes = labeller
                .number(&labels, remarks)
                .map_err(|error| anyhow::anyhow!(error.to_string().replace("data.labels", "data.label_words")))?;
            Ok(numbers
                .into_iter()
                .zip(contents.into_iter().zip(classes).map(|(content, class)| Example::new(content, vec![class])))
                .collect())
        })?;
        Ok(Dataset { examples, classes: labeller.finish(), words, ..Dataset::default() })
    }

    fn head(&self, dataset: &Dataset) -> Head {
        Head::Words { classes: dataset.classes.predictable().to_vec(), tokens: dataset.words.clone() }
    }

    fn count(&self, example: &Example, verdict: &Verdict, classes: &Classes, tally: &mut Tally) {
        Classification {}.count(example, verdict, classes, tally);
    }

    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics {
        Classification {}.metrics(tally, classes)
    }

    fn describe(&self, example: &Example, verdict: &Verdict, classes: &Classes) -> Value {
        Classification {}.describe(example, verdict, classes)
    }
}

/// Each word's first token where it follows the prompt, which may not be its first on its own.
fn tokens_of<'a>(words: impl Iterator<Item = &'a Value>, prompt: &str, encoder: &Encoder) -> Result<Vec<u32>> {
    let ids = |text: String| anyhow::Ok(encoder.encode(&[Filled::of(text)], false)?.ids());
    let (before, mut found) = (ids(prompt.to_owned())?, Vec::<(String, u32)>::new());
    for word in words {
        let Name(word) = Name::try_from(word.clone()).map_err(anyhow::Error::msg)?;
        let whole = ids(format!("{prompt}{word}"))?;
        let Some(&[token, ref rest @ ..]) = whole.strip_prefix(&before[..]) else {
            bail!(
                "{word:?} runs into the prompt's last token; start each word with a space, and end the prompt without one"
            );
        };
        let twin = found.iter().find(|(_, other)| *other == token);
        ensure!(
            twin.is_none(),
            "{:?} and {word:?} start with the same token, so the model could not tell them apart; choose another",
            twin.map_or("", |(twin, _)| twin)
        );
        if !rest.is_empty() {
            log::warn!("the label word {word:?} is {} tokens, of which only the first is read", rest.len() + 1);
        }
        found.push((word, token));
    }
    Ok(found.into_iter().map(|(_, token)| token).collect())
}
