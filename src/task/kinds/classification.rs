//! One class for each text, pair of texts or image.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::compute::Seed;
use crate::data::{
    self, Augmentation, Classes, DataSettings, Field, Label, Labeller, Name, Numbered, Remarks, Rows, Split, Splits,
    Table, Texts,
};
use crate::model::{Head, ImageFormat, Sequence, Start};
use crate::task::metrics::confusion;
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
pub const USUAL_LABELS: &[&str] = &["label", "labels", "category", "class", "intent", "sentiment", "target"];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Classification {}

impl Trainer for Classification {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        match model.geometry() {
            Some(_) => data.allow_only(&["text", "label", "labels", "max_length"], "classification")?,
            None => data.allow_only(&["labels", "augment"], "a built-in model of images")?,
        }
        let mut labeller = Labeller::new(data.labels.as_deref(), model.classes.clone(), model.is_final);
        let encoder = model.geometry().map(|_| Encoder::new(data, model)).transpose()?;
        let mut image_shape = model.images.as_ref().map(|format| format.shape);
        let examples = Splits::load(data, None, seed, |rows, data, remarks| {
            let (numbers, (contents, labels)): (Vec<usize>, (Vec<Content>, Vec<Label>)) = match (rows, &encoder) {
                (Rows::Table(table), Some(encoder)) => {
                    texts(table, data, encoder, &labeller, remarks)?.into_iter().unzip()
                }
                (Rows::Images(images), None) => {
                    let (own, first) = (images.shape, *image_shape.get_or_insert(images.shape));
                    ensure!(
                        own == first,
                        "its images are {own:?}, and the training images {first:?}; set `data.image_size`"
                    );
                    let labels = images.labels.iter().map(|label| Label::new(label, None));
                    images.pixels.drain(..).map(Content::Image).zip(labels).enumerate().unzip()
                }
                (Rows::Table(_), None) => {
                    bail!("it is a table, and this model reads images; name a pretrained model")
                }
                (Rows::Images(_), Some(_)) => bail!("it holds images, and the model reads text; use mlp or cnn"),
            };
            let classes = labeller.number(&labels, remarks)?;
            let examples = contents.into_iter().zip(classes).map(|(content, class)| Example::new(content, vec![class]));
            Ok(numbers.into_iter().zip(examples).collect())
        })?;
        let images =
            model.images.clone().or_else(|| image_shape.map(|shape| image_format(shape, examples.get(Split::Train))));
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

fn texts(
    table: &Table,
    data: &mut DataSettings,
    encoder: &Encoder,
    labeller: &Labeller,
    remarks: &mut Remarks,
) -> Result<Vec<Numbered<(Content, Label)>>> {
    let usual_pair = || {
        USUAL_PAIRS
            .iter()
            .find(|pair| pair.iter().all(|name| table.has(name)))
            .map(|pair| pair.map(Name::from).to_vec())
    };
    let usual_text = || usual_pair().or_else(|| Some(vec![table.first_of(USUAL_TEXTS)?])).map(Texts);
    let Texts(sources) = table.infer("text", &mut data.text, usual_text)?;
    let fields: Vec<Field> = sources.iter().map(|source| Field::new(table, "text", source)).collect::<Result<_>>()?;
    let label = Field::new(table, "label", table.infer("label", &mut data.label, || table.first_of(USUAL_LABELS))?)?;
    convert(table, remarks, |row| {
        let texts = fields.iter().map(|field| field.fill(row)).collect::<Result<Vec<_>>>()?;
        let (label, mut tokens) = (Label::new(&label.fill(row)?.text, row.line), encoder.encode(&texts, true)?);
        if labeller.is_missing(&label) {
            return Ok(Converted::left_out("rows left out for having no label"));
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

fn image_format(shape @ [channels, height, width]: [usize; 3], examples: &[Example]) -> ImageFormat {
    let moments = |channel: usize| {
        let planes = examples.iter().map(|example| &example.pixels()[channel * height * width..][..height * width]);
        let add = |(sum, squares): (u64, u64), &byte: &u8| (sum + u64::from(byte), squares + u64::from(byte).pow(2));
        let (sum, squares) = planes.fold((0, 0), |sums, plane| plane.iter().fold(sums, add));
        let count = (examples.len() * height * width) as f64;
        let (mean, variance) = (sum as f64 / count, squares as f64 / count - (sum as f64 / count).powi(2));
        (mean as f32, if variance > 1e-6 { variance.sqrt() as f32 } else { 1.0 })
    };
    let (mean, deviation) = (0..channels).map(moments).unzip();
    ImageFormat { shape, mean, deviation }
}
