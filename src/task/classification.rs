//! One class for each text, pair of texts or image.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::tally::ratio;
use super::text::{CUT, Converted, Encoder, convert};
use super::{Content, Dataset, Example, Metrics, Tally, Trainer};
use crate::compute::Seed;
use crate::data::{
    self, Classes, DataSettings, Field, Label, Labeller, Name, Numbered, Remarks, Rows, Split, Splits, Table, Texts,
};
use crate::model::{Head, ImageFormat, Pretrained, Sequence};

const USUAL_PAIRS: [[&str; 2]; 5] = [
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["passage", "question"],
];
const USUAL_TEXTS: &[&str] = &["text", "sentence", "content", "review", "utterance"];
const USUAL_LABELS: &[&str] = &["label", "labels", "category", "class", "intent", "sentiment", "target"];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Classification {}

/// Each class has three counts.
const TRUE: usize = 0;
const PREDICTED: usize = 1;
const BOTH: usize = 2;

impl Trainer for Classification {
    fn prepare(&self, data: &mut DataSettings, model: Option<&Pretrained>, seed: Seed) -> Result<Dataset> {
        match model {
            Some(_) => data.allow_only(&["text", "label", "labels", "max_length"], "classification")?,
            None => data.allow_only(&["labels"], "a built-in model of images")?,
        }
        let mut labeller = Labeller::new(data.labels.as_deref(), model.map(Pretrained::classes).unwrap_or_default());
        let encoder = model.map(|model| Encoder::new(data, Some(model))).transpose()?;
        let mut image_shape = None;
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
                    bail!("it is a table, and the built-in models read images; name a pretrained model")
                }
                (Rows::Images(_), Some(_)) => bail!("it holds images, and the model reads text; use mlp or cnn"),
            };
            let classes = labeller.number(&labels, remarks)?;
            let examples =
                contents.into_iter().zip(classes).map(|(content, class)| Example { content, targets: vec![class] });
            Ok(numbers.into_iter().zip(examples).collect())
        })?;
        let images = image_shape.map(|shape| image_format(shape, examples.get(Split::Train)));
        Ok(Dataset { examples, classes: labeller.finish(), images })
    }

    fn head(&self, classes: &Classes) -> Head {
        Head::Example(classes.predictable().to_vec())
    }

    fn count(&self, targets: &[u32], predictions: &[u32], _: &Classes, tally: &mut Tally) {
        let (target, predicted) = (targets[0] as usize, predictions[0] as usize);
        tally.add(3 * target + TRUE, 1.0);
        tally.add(3 * predicted + PREDICTED, 1.0);
        tally.add(3 * target + BOTH, f64::from(target == predicted));
    }

    /// As scikit-learn: F1 is the mean over the classes that occur or are predicted, and the correlation is Gorodkin's.
    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics {
        let counts =
            (0..classes.names.len()).map(|class| [TRUE, PREDICTED, BOTH].map(|count| tally.get(3 * class + count)));
        let counts: Vec<[f64; 3]> = counts.filter(|counts| counts[TRUE] + counts[PREDICTED] > 0.0).collect();
        let sum = |term: fn(&[f64; 3]) -> f64| counts.iter().map(term).sum::<f64>();
        let (all, correct) = (sum(|class| class[TRUE]), sum(|class| class[BOTH]));
        let covariance = correct * all - sum(|class| class[TRUE] * class[PREDICTED]);
        let variances =
            (all * all - sum(|class| class[TRUE].powi(2))) * (all * all - sum(|class| class[PREDICTED].powi(2)));
        vec![
            ("accuracy", correct / all),
            ("f1", sum(|class| 2.0 * class[BOTH] / (class[TRUE] + class[PREDICTED])) / counts.len() as f64),
            ("matthews", ratio(covariance, variances.sqrt())),
        ]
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
        let remark = tokens.cut_to(encoder.max_length)?.then_some(CUT);
        // An encoder sums a text up in its first token, and only a decoder's last token has seen all of it.
        let read = vec![if encoder.is_causal { tokens.length() as u32 - 1 } else { 0 }];
        let sequence = Sequence { tokens: tokens.ids(), second_segment: tokens.second_segment(), read };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_equal_scikit_learns() {
        let mut classes = Classes::default();
        classes.names = ["a", "b", "c", "absent"].map(String::from).into();
        let mut tally = Tally::default();
        for (target, predicted) in [0, 0, 0, 1, 1, 2, 2].into_iter().zip([0, 0, 1, 1, 0, 1, 0]) {
            Classification {}.count(&[target], &[predicted], &classes, &mut tally);
        }
        // F1 is 4/7, 2/5 and 0. The correlation is (3 * 7 - 18) / sqrt((49 - 17) * (49 - 25)).
        let expected = [("accuracy", 3.0 / 7.0), ("f1", (4.0 / 7.0 + 0.4) / 3.0), ("matthews", 3.0 / 768f64.sqrt())];
        assert_eq!(Classification {}.metrics(&tally, &classes), expected);
    }
}
