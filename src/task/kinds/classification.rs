//! One class for each text, pair of texts or image.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::compute::Seed;
use crate::data::Framing;
use crate::data::{
    self, Augmentation, Classes, DataSettings, Field, Inputs, Label, Labeller, Name, Numbered, Remarks, Split, Splits,
    Table, Texts, Values,
};
use crate::model::{Head, ImageFormat, Sequence, Start};
use crate::task::metrics::confusion;
use crate::task::moments::with_moments;
use crate::task::text::{CUT, Converted, Encoder, UNKNOWN, convert};
use crate::task::{Content, Dataset, Example, Metrics, Tally, Trainer, Verdict};

const USUAL_PAIRS: [[&str; 2]; 5] = [
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["passage", "question"],
];
const USUAL_TEXTS: &[&str] = &["text", "sentence", "content", "review", "utterance"];
const NO_LABEL: &str = "rows left out for having no label";
pub const USUAL_LABELS: &[&str] =
    &["label", "labels", "category", "class", "intent", "sentiment", "target", "fine_label", "character"];

/// One class for each text, pair of texts, image or row of numbers.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Classification {}

impl Trainer for Classification {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        match model.geometry() {
            Some(_) => data.allow_only(&["text", "label", "labels", "max_length"], "classification")?,
            None => data.allow_only(
                &["label", "labels", "augment", "image_size", "lazy", "shape", "ignore"],
                "a model of images or numbers",
            )?,
        }
        ensure!(
            data.augment.iter().flatten().all(|own| matches!(own, Augmentation::Crop | Augmentation::Flip)),
            "`data.augment`: classification has crop and flip"
        );
        let mut labeller = Labeller::new(data.labels.as_deref(), model.classes.clone(), model.is_final);
        let encoder = model.geometry().map(|_| Encoder::new(data, model)).transpose()?;
        let saved = model.images_of_side(data.image_side()?)?;
        let mut inputs = match saved.clone() {
            Some(ImageFormat { shape, columns, framing, .. }) => Inputs { shape: Some(shape), columns, framing },
            None => Inputs { shape: None, columns: None, framing: data.image_size.map(|_| Framing::COVER) },
        };
        let examples = Splits::load(data, None, seed, |table, data, remarks| {
            // Where the labels' column is in doubt, the texts' is too, and is asked for first.
            let fields = encoder.as_ref().map(|_| usual_texts(table, data)).transpose()?;
            // Data that comes as images says where its labels are, so the run need not.
            let mut unstated = data.label.clone();
            let setting = if table.array_column().is_some() { &mut unstated } else { &mut data.label };
            let label = table.infer("label", setting, || table.first_of(USUAL_LABELS))?.clone();
            labeller.declare(table.classes_of(&label));
            let rows = match encoder.as_ref().zip(fields) {
                Some((encoder, fields)) => texts(table, &fields, &label, encoder, &labeller, remarks)?,
                None => arrays(inputs.read(table, data, &label)?, table, &label, &labeller, remarks)?,
            };
            let (numbers, (contents, labels)): (Vec<usize>, (Vec<Content>, Vec<Label>)) = rows.into_iter().unzip();
            let classes = labeller.number(&labels, remarks)?;
            let examples = contents.into_iter().zip(classes).map(|(content, class)| Example::new(content, vec![class]));
            Ok(numbers.into_iter().zip(examples).collect())
        })?;
        let image_shape = inputs.shape;
        let images = match (saved, image_shape) {
            (None, Some(shape)) => {
                let format =
                    ImageFormat { shape, columns: inputs.columns, framing: inputs.framing, ..ImageFormat::default() };
                Some(with_moments(format, examples.get(Split::Train))?)
            }
            (saved, _) => saved,
        };
        // This is DeComFL's model for CIFAR, and its recipe.
        if model.built_in.as_deref() == Some("lenet") && image_shape == Some([3, 32, 32]) {
            data.augment.get_or_insert_with(|| vec![Augmentation::Crop, Augmentation::Flip]);
        }
        Ok(Dataset {
            examples,
            classes: labeller.finish(),
            images,
            augmentations: data.augment.clone().unwrap_or_default(),
            words: Vec::new(),
        })
    }

    fn head(&self, dataset: &Dataset) -> Head {
        Head::Example(dataset.classes.predictable().to_vec())
    }

    fn count(&self, example: &Example, verdict: &Verdict, _: &Classes, tally: &mut Tally) {
        confusion::count(example.targets[0] as usize, verdict.predictions[0] as usize, tally);
    }

    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics {
        confusion::metrics(tally, classes.names.len())
    }

    fn describe(&self, example: &Example, verdict: &Verdict, Classes { names, .. }: &Classes) -> Value {
        json!({"prediction": names[verdict.predictions[0] as usize], "label": names[example.targets[0] as usize]})
    }
}

fn usual_texts(table: &Table, data: &mut DataSettings) -> Result<Texts> {
    let usual_pair = || {
        USUAL_PAIRS
            .iter()
            .find(|pair| pair.iter().all(|name| table.has(name)))
            .map(|pair| pair.map(Name::from).to_vec())
    };
    let usual_text = || usual_pair().or_else(|| Some(vec![table.first_of(USUAL_TEXTS)?])).map(Texts);
    table.infer("text", &mut data.text, usual_text).cloned()
}

fn arrays(
    values: Vec<Values>,
    table: &Table,
    label: &Name,
    labeller: &Labeller,
    remarks: &mut Remarks,
) -> Result<Vec<Numbered<(Content, Label)>>> {
    let (field, mut values) = (Field::new(table, "label", label)?, Vec::from_iter(values.into_iter().map(Some)));
    let labels = convert(table, remarks, |row| {
        let label = Label::new(&field.fill(row)?.text, row.line);
        Ok(if labeller.is_missing(&label) { Converted::left_out(NO_LABEL) } else { Converted(Some(label), None) })
    })?;
    Ok(labels.into_iter().filter_map(|(row, label)| Some((row, (values[row].take()?.into(), label)))).collect())
}

fn texts(
    table: &Table,
    Texts(sources): &Texts,
    label: &Name,
    encoder: &Encoder,
    labeller: &Labeller,
    remarks: &mut Remarks,
) -> Result<Vec<Numbered<(Content, Label)>>> {
    let fields: Vec<Field> = sources.iter().map(|source| Field::new(table, "text", source)).collect::<Result<_>>()?;
    let label = Field::new(table, "label", label)?;
    convert(table, remarks, |row| {
        let texts = fields.iter().map(|field| field.fill(row)).collect::<Result<Vec<_>>>()?;
        let (label, mut tokens) = (Label::new(&label.fill(row)?.text, row.line), encoder.encode_plain(&texts)?);
        if labeller.is_missing(&label) {
            return Ok(Converted::left_out(NO_LABEL));
        }
        if texts.iter().all(data::Filled::is_blank) || tokens.length() == 0 {
            return Ok(Converted::left_out("rows left out for having no text"));
        }
        let remark = tokens
            .cut_to(encoder.max_length)?
            .then_some(CUT)
            .or(texts.iter().any(|own| encoder.tokenizer.lacks_characters_of(&own.text)).then_some(UNKNOWN));
        // An encoder sums a text up in its first token, and only a decoder's last token has seen all of it.
        let read = vec![if encoder.is_causal { tokens.length() as u32 - 1 } else { 0 }];
        let sequence = Sequence { tokens: tokens.ids(), second_segment: tokens.second_segment(), read, borrowed: 0 };
        Ok(Converted(Some((Content::Text(vec![sequence]), label)), remark))
    })
}
