//! One tag for each word, read at the word's first piece.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::compute::Seed;
use crate::data::{Classes, DataSettings, Format, Label, Labeller, Numbered, Remarks, Splits, Table, Texts};
use crate::model::{Head, Sequence, Start};
use crate::task::metrics::entities::{entities, is_entity_tag, marks_entities};
use crate::task::metrics::ratio;
use crate::task::text::{Converted, Encoder, convert};
use crate::task::{Content, Dataset, Example, Metrics, Tally, Trainer, Verdict};

const USUAL_WORDS: &[&str] = &["tokens", "words", "text", "sentence"];
const USUAL_TAGS: &[&str] = &["tags", "ner_tags", "labels", "label", "upos"];

/// One tag for each word.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tagging {}

/// The counts of entities.
const TRUE: usize = 0;
const PREDICTED: usize = 1;
const BOTH: usize = 2;

impl Trainer for Tagging {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        data.allow_only(&["text", "label", "labels", "max_length"], "tagging")?;
        if model.pretrained.is_none() {
            model.require_transformer("tagging")?;
        }
        let encoder = Encoder::new(data, model)?;
        let mut labeller = Labeller::new(data.labels.as_deref(), model.classes.clone(), model.is_final);
        let examples = Splits::load(data, Some(Format::Conll), seed, |table, data, remarks| {
            let (rows, (contents, tags)): (Vec<_>, (Vec<_>, Vec<_>)) =
                sentences(table, data, &encoder, remarks)?.into_iter().unzip();
            let lengths: Vec<usize> = tags.iter().map(Vec::len).collect();
            ensure!(
                lengths.len() < 2 || lengths.iter().any(|&words| words > 1),
                "each of its sentences has one word; give a row a whole sentence, or save it as CoNLL, with an empty line between sentences"
            );
            let tags = Vec::from_iter(tags.into_iter().flatten());
            let declared = data.label.as_ref().and_then(|column| table.classes_of(column));
            labeller.declare(declared);
            if data.labels.is_none() && declared.is_none() {
                refuse_stray_tag(&tags)?;
            }
            let mut numbers = labeller.number(&tags, remarks)?.into_iter();
            let example = |(content, length)| Example::new(content, numbers.by_ref().take(length).collect());
            Ok(rows.into_iter().zip(contents.into_iter().zip(lengths).map(example)).collect())
        })?;
        Ok(Dataset { examples, classes: labeller.finish(), ..Dataset::default() })
    }

    fn head(&self, dataset: &Dataset) -> Head {
        Head::Token(dataset.classes.predictable().to_vec())
    }

    fn describe(&self, example: &Example, verdict: &Verdict, classes: &Classes) -> Value {
        json!({"prediction": names(verdict.predictions, classes), "tags": names(&example.targets, classes)})
    }

    fn count(&self, example: &Example, verdict: &Verdict, classes: &Classes, tally: &mut Tally) {
        let [expected, found] = [&example.targets, verdict.predictions].map(|tags| entities(names(tags, classes)));
        tally.add(TRUE, expected.len() as f64);
        tally.add(PREDICTED, found.len() as f64);
        tally.add(BOTH, found.iter().filter(|entity| expected.contains(entity)).count() as f64);
    }

    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics {
        let [expected, found, both] = [TRUE, PREDICTED, BOTH].map(|count| tally.get(count));
        let mut metrics = Vec::new();
        if marks_entities(classes.predictable()) {
            metrics = vec![
                ("f1", ratio(2.0 * both, expected + found)),
                ("precision", ratio(both, found)),
                ("recall", ratio(both, expected)),
            ];
        }
        metrics.push(("accuracy", tally.accuracy().unwrap_or_default()));
        metrics
    }
}

fn names<'a>(tags: &[u32], classes: &'a Classes) -> Vec<&'a str> {
    tags.iter().map(|&tag| &*classes.names[tag as usize]).collect()
}

type Sentence = (Content, Vec<Label>);

fn sentences(
    table: &Table,
    data: &mut DataSettings,
    encoder: &Encoder,
    remarks: &mut Remarks,
) -> Result<Vec<Numbered<Sentence>>> {
    let Texts(words) =
        table.infer("text", &mut data.text, || table.first_of(USUAL_WORDS).map(|name| Texts(vec![name])))?;
    ensure!(words.len() == 1, "`data.text`: tagging reads one column of words, not a pair");
    let words = table.column(&words[0].0)?;
    let tags = table.column(&table.infer("label", &mut data.label, || table.first_of(USUAL_TAGS))?.0)?;
    convert(table, remarks, |row| {
        let (words, tags) = (table.list(row, words)?, table.list(row, tags)?);
        ensure!(words.len() == tags.len(), "{} words have {} tags; give each word one", words.len(), tags.len());
        ensure!(tags.iter().all(|tag| !tag.trim().is_empty()), "a word's tag is empty; give each word one");
        if words.is_empty() {
            return Ok(Converted::left_out("rows left out for having no words"));
        }
        let encoding = encoder.tokenizer.encode_words(&words)?;
        let windows = windows(encoding.get_ids(), encoding.get_word_ids(), encoder.max_length)?;
        let remark = (encoding.len() > encoder.max_length)
            .then_some("sentences longer than `data.max_length`, and so read in parts");
        Ok(Converted(
            Some((Content::Text(windows), tags.iter().map(|tag| Label::new(tag, row.line)).collect())),
            remark,
        ))
    })
}

/// One mistyped tag would turn entities into a plain tag set, and cost the run its F1.
fn refuse_stray_tag(tags: &[Label]) -> Result<()> {
    let distinct: BTreeSet<&str> = tags.iter().map(|tag| &*tag.name).collect();
    let mostly_marks_entities = distinct.iter().filter(|tag| is_entity_tag(tag)).count() * 2 > distinct.len();
    match tags.iter().find(|tag| mostly_marks_entities && !is_entity_tag(&tag.name)) {
        Some(Label { name, line }) => bail!(
            "the sentence at {} has the tag `{name}`, among tags that mark entities; mend it, or list all tags in `data.labels`",
            line.expect("a tag is from a row")
        ),
        None => Ok(()),
    }
}

/// Cuts a sentence between words into sequences that fit, each framed like the whole, so that every word is tagged.
fn windows(ids: &[u32], words: &[Option<u32>], max_length: usize) -> Result<Vec<Sequence>> {
    let start = words.iter().take_while(|word| word.is_none()).count();
    let end = words.len() - words.iter().rev().take_while(|word| word.is_none()).count();
    let (opening, closing) = (&ids[..start], &ids[end..]);
    let frame = opening.len() + closing.len();
    ensure!(max_length > frame, "`data.max_length` leaves no room beside the model's {frame} own tokens; raise it");
    let (mut windows, mut rest) = (Vec::<Sequence>::new(), &ids[start..end]);
    for word in words[start..end].chunk_by(PartialEq::eq) {
        let pieces = rest.split_off(..word.len()).expect("each piece has a word");
        let pieces = &pieces[..pieces.len().min(max_length - frame)];
        if windows.last().is_none_or(|window| window.tokens.len() + pieces.len() + closing.len() > max_length) {
            windows.push(Sequence { tokens: opening.to_vec(), ..Sequence::default() });
        }
        let window = windows.last_mut().expect("there is a window");
        window.read.push(window.tokens.len() as u32);
        window.tokens.extend(pieces);
    }
    windows.iter_mut().for_each(|window| window.tokens.extend(closing));
    Ok(windows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_word_of_a_long_sentence_is_read_once() {
        let words = [None, Some(0), Some(0), Some(1), Some(2), Some(2), Some(2), Some(2), Some(3), None];
        let windows = windows(&[100, 1, 2, 3, 4, 5, 6, 7, 8, 101], &words, 5).unwrap();
        let found: Vec<_> = windows.iter().map(|window| (&window.tokens[..], &window.read[..])).collect();
        assert_eq!(
            found,
            [(&[100, 1, 2, 3, 101][..], &[1, 3][..]), (&[100, 4, 5, 6, 101], &[1]), (&[100, 8, 101], &[1])]
        );
    }
}
