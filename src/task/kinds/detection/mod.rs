//! A box and a class for each object of an image, with YOLOv5's loss and training settings.

mod drawing;
mod loss;
mod search;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tch::Tensor;

use crate::compute::Seed;
use crate::data::{Augmentation, Classes, DataSettings, Format, Label, Labeller, Object, Split, Splits, yolo};
use crate::model::{Head, ImageFormat, LEVELS, NO_DETECTOR, Start};
use crate::settings::{Choice, Fraction, fill};
use crate::task::metrics::precision;
use crate::task::{Content, Dataset, Example, Found, Metrics, Objective, SceneLoss, Tally, Trainer, Verdict};

const USUAL_SIDE: usize = 640;
const USUAL_CHANGES: [Augmentation; 4] =
    [Augmentation::Mosaic, Augmentation::Scale, Augmentation::Colour, Augmentation::Flip];
/// The images of a step that the usual rate and weight decay are for.
const NOMINAL_STEP: f64 = 64.0;
const WARMUP_EPOCHS: u64 = 3;

/// A box and a class for each object of an image.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Detection {
    /// The least confidence of a box that counts towards mAP.
    least_confidence: Fraction,
    /// The least confidence of one that is drawn, and that counts towards precision and recall.
    confidence: Fraction,
    /// Of two boxes of a class whose IoU is above this, the less confident is dropped.
    overlap: Fraction,
    /// How many images `fedmpi evaluate` draws.
    pictures: usize,
}

impl Default for Detection {
    fn default() -> Self {
        Self { least_confidence: Fraction(0.001), confidence: Fraction(0.25), overlap: Fraction(0.6), pictures: 100 }
    }
}

impl SceneLoss for Detection {
    fn losses(&self, scores: &Tensor, batches: &[Vec<&[Object]>], side: u32) -> Tensor {
        loss::of_images(scores, batches, side)
    }

    fn find(&self, scores: &Tensor, side: u32) -> Vec<Found> {
        search::suppressed(search::candidates(scores, side, self.least_confidence.0 as f32), self.overlap.0 as f32)
    }
}

impl Trainer for Detection {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        data.allow_only(&["labels", "augment", "image_size"], "detection")?;
        ensure!(model.detects(), NO_DETECTOR);
        ensure!(*data.format.get_or_insert(Format::Yolo) == Format::Yolo, "`data.format`: detection reads yolo");
        let augmentations = data.augment.get_or_insert_with(|| USUAL_CHANGES.into()).clone();
        ensure!(
            !augmentations.contains(&Augmentation::Crop),
            "`data.augment`: detection has mosaic, scale, colour and flip"
        );
        let side = data.image_side()?.or(model.images.as_ref().map(|images| images.shape[1])).unwrap_or(USUAL_SIDE);
        let coarsest = LEVELS[LEVELS.len() - 1].stride as usize;
        ensure!(
            side.is_multiple_of(coarsest),
            "`data.image_size` must be a multiple of {coarsest}, such as {}",
            side.next_multiple_of(coarsest)
        );
        data.image_size = NonZeroUsize::new(side);

        let mut labeller =
            Labeller::new(data.labels.as_deref(), model.classes.clone(), model.is_final).taking_one_class();
        let examples = Splits::load(data, None, seed, |table, _, remarks| {
            let declared = table.classes_of(&yolo::CLASSES.into());
            labeller.declare(declared);
            // Where a file that is scored has no names, its numbers are the model's.
            let label = |name: &String, line| {
                let known = name.parse().ok().and_then(|number: usize| model.classes.get(number));
                Label::new(known.filter(|_| model.is_final && declared.is_none()).unwrap_or(name), line)
            };
            let scenes = yolo::scenes(table)?;
            let of_row = scenes.iter().zip(&table.rows);
            let labels =
                Vec::from_iter(of_row.flat_map(|((_, names), row)| names.iter().map(|name| label(name, row.line))));
            let mut classes = labeller.number(&labels, remarks)?.into_iter();
            let example = |(scene, names): (_, Vec<_>)| {
                Example::new(Content::Scene(std::sync::Arc::new(scene)), classes.by_ref().take(names.len()).collect())
            };
            Ok(scenes.into_iter().map(example).enumerate().collect())
        })?;
        let train = examples.get(Split::Train);
        if !model.is_final {
            ensure!(
                train.iter().any(|example| !example.targets.is_empty()),
                "{}: no training image has an object; the boxes of images/a.jpg go in labels/a.txt",
                data.train.display()
            );
            warn_of_tiny_boxes(train, side);
        }
        let images = ImageFormat {
            shape: [3, side, side],
            mean: vec![0.0; 3],
            deviation: vec![255.0; 3],
            ..ImageFormat::default()
        };
        Ok(Dataset { examples, classes: labeller.finish(), images: Some(images), augmentations, words: Vec::new() })
    }

    fn head(&self, dataset: &Dataset) -> Head {
        Head::Boxes(dataset.classes.predictable().to_vec())
    }

    fn objective(&self) -> Objective<'_> {
        Objective::Scenes(self)
    }

    fn fill_in(&self, experiment: &mut Value) {
        let (client, is) = (experiment["client"].clone(), |choice: &Value, kind| {
            Choice::try_from(choice.clone()).is_ok_and(|own| own.kind == kind)
        });
        // These have optimizers of their own.
        if ["decomfl", "split"].into_iter().any(|kind| is(&experiment["algorithm"], kind)) {
            return;
        }
        let (is_sgd, batch) =
            (!is(&client["optimizer"], "adamw"), client["batch_size"].as_f64().unwrap_or(16.0).max(1.0));
        let accumulation = client["accumulation"].as_f64().unwrap_or((NOMINAL_STEP / batch).round_ties_even().max(1.0));
        let lr = client["lr"].as_f64().unwrap_or(if is_sgd { 0.01 } else { 1e-3 });
        let warmup = WARMUP_EPOCHS.div_ceil(client["epochs"].as_u64().unwrap_or(1).max(1));
        let defaults = json!({
            "lr": lr, "accumulation": accumulation as usize, "weight_decay": 5e-4 * batch * accumulation / NOMINAL_STEP,
            "decay_vectors": false, "schedule": {"kind": "cosine", "floor": lr / 5.0, "warmup": warmup},
        });
        fill(experiment, "client", defaults);
        if is_sgd && client["momentum"].as_f64() != Some(0.0) {
            fill(experiment, "client", json!({"momentum": 0.937, "nesterov": true}));
        }
        fill(experiment, "server", json!({"average": 0.99}));
    }

    fn count(&self, example: &Example, verdict: &Verdict, _: &Classes, tally: &mut Tally) {
        example.scene().inspect(|scene| precision::count(&scene.boxes, &example.targets, verdict.found, tally));
    }

    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics {
        precision::metrics(tally, classes.names.len(), self.confidence.0 as f32)
    }

    fn describe(&self, example: &Example, verdict: &Verdict, Classes { names, .. }: &Classes) -> Value {
        // As text, an f32 has no more digits than it needs.
        let short = |number: f32| number.to_string().parse::<Value>().unwrap_or_default();
        let describe = |own: &Found| json!({"class": names[own.class as usize], "confidence": short(own.confidence), "box": own.bounds.0.map(short)});
        let path = example.picture().and_then(|picture| picture.path()).map(|path| path.to_string_lossy());
        json!({"image": path, "boxes": Vec::from_iter(verdict.found.iter().map(describe))})
    }

    fn illustrate(
        &self,
        number: usize,
        example: &Example,
        verdict: &Verdict,
        classes: &Classes,
    ) -> Result<Option<RgbImage>> {
        let Some(picture) = example.picture().filter(|_| number < self.pictures) else { return Ok(None) };
        let confident = verdict.found.iter().filter(|own| f64::from(own.confidence) >= self.confidence.0);
        Ok(Some(drawing::with_boxes(
            picture.decode().with_context(|| picture.complaint())?,
            confident.rev(),
            &classes.names,
        )))
    }
}

fn warn_of_tiny_boxes(examples: &[Example], side: usize) {
    let scenes = || examples.iter().filter_map(Example::scene);
    let sizes = scenes().flat_map(|scene| {
        let scale = side as f32 / scene.size[0].max(scene.size[1]) as f32;
        scene.boxes.iter().map(move |bounds| bounds.size().map(|length| length * scale))
    });
    let unfit = sizes
        .filter(|&size| !LEVELS.iter().flat_map(|level| level.anchors).any(|anchor| loss::fits(size, anchor)))
        .count();
    if unfit > 0 {
        let all: usize = scenes().map(|scene| scene.boxes.len()).sum();
        log::warn!(
            "{unfit} of {all} training boxes fit no anchor at a `data.image_size` of {side}, and are learnt only where scaling makes them fit"
        );
    }
}
