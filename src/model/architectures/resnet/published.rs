//! A ResNet in the files of transformers or of timm, with the preprocessing that it was trained for.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Block, Names, ResNet};
use crate::data::Framing;
use crate::model::ImageFormat;
use crate::model::architectures::convolutional::Kernel;
use crate::model::architectures::{Count, with_defaults};
use crate::model::pretrained::{CONFIG, read_json};
use crate::settings::{Positive, parse};

pub const PREPROCESSOR: &str = "preprocessor_config.json";
/// Neither library has this `model_type`, so neither runs such a model with statistics that it lacks.
const WITH_GROUP_NORM: &str = "resnet_with_group_norm";
const LONGEST_SIDE: i64 = 4096;
/// From this side on, transformers stretches an image and does not crop it.
const LEAST_STRETCHED: usize = 384;

pub struct Published {
    pub resnet: ResNet,
    pub images: ImageFormat,
    config: Value,
    /// Only transformers has one.
    preprocessor: Option<Value>,
}

impl Published {
    /// Whether a `config.json` is for [`Self::open`], which may yet refuse it.
    pub fn is_described_by(config: &Value) -> bool {
        config["pretrained_cfg"].is_object()
            || ["resnet", WITH_GROUP_NORM].iter().any(|own| config["model_type"] == *own)
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let config: Value = read_json(&folder.join(CONFIG))?;
        let preprocessor =
            (!config["pretrained_cfg"].is_object()).then(|| read_json(&folder.join(PREPROCESSOR))).transpose()?;
        let read = preprocessor
            .as_ref()
            .map_or_else(|| of_timm(&config), |preprocessor| of_transformers(&config, preprocessor));
        let (resnet, images) = read.with_context(|| format!("the model in {}", folder.display()))?;
        Ok(Self { resnet, images, config, preprocessor })
    }

    /// Its `config.json` and its preprocessor's, once it has been trained on such images and classes.
    pub fn described(&self, images: &ImageFormat, classes: &[String], has_group_norm: bool) -> (Value, Option<Value>) {
        let (mut config, mut preprocessor) = (self.config.clone(), self.preprocessor.clone());
        let stale = ["model_type", "norm", "num_labels", "problem_type", "label_descriptions"];
        config.as_object_mut().into_iter().for_each(|config| config.retain(|key, _| !stale.contains(&&**key)));
        if let Some(preprocessor) = &mut preprocessor {
            (config["model_type"], config["architectures"]) =
                ("resnet".into(), json!(["ResNetForImageClassification"]));
            preprocessor["size"] = json!({"shortest_edge": images.shape[1]});
            if self.images.framing.is_some_and(|framing| framing.share.is_none()) {
                preprocessor["crop_pct"] = 1.into();
            }
        } else {
            (config["num_classes"], config["label_names"]) = (classes.len().into(), classes.into());
            let own = &mut config["pretrained_cfg"];
            (own["num_classes"], own["input_size"]) = (classes.len().into(), json!(images.shape));
            own.as_object_mut().into_iter().for_each(|own| own.retain(|key, _| !key.starts_with("test_")));
        }
        if has_group_norm {
            config["model_type"] = WITH_GROUP_NORM.into();
        }
        (config, preprocessor)
    }

    /// For images of another side than its own.
    pub fn images_of_side(&self, side: usize) -> ImageFormat {
        let is_stretched = self.preprocessor.is_some() && side >= LEAST_STRETCHED;
        let framing =
            self.images.framing.map(|own| Framing { share: own.share.or(Some(1.0)).filter(|_| !is_stretched), ..own });
        ImageFormat { shape: [self.images.shape[0], side, side], framing, ..self.images.clone() }
    }
}

fn of_timm(config: &Value) -> Result<(ResNet, ImageFormat)> {
    #[derive(Deserialize)]
    struct Preprocessing {
        input_size: [Count; 3],
        interpolation: String,
        crop_pct: Positive,
        crop_mode: Option<String>,
        mean: Vec<f32>,
        std: Vec<f32>,
    }
    let name = config["architecture"].as_str().unwrap_or_default();
    let resnet = name.strip_prefix("resnet").and_then(|layers| ResNet::of_depth(layers.parse().ok()?));
    let resnet =
        resnet.with_context(|| format!("timm's `{name}` is not implemented; resnet18, 34, 50, 101 and 152 are"))?;
    ensure!(
        config["model_args"].is_null() && config["global_pool"].as_str().is_none_or(|pool| pool == "avg"),
        "`model_args` and other pools than avg are not implemented"
    );
    let own: Preprocessing = parse(config["pretrained_cfg"].clone()).context("`pretrained_cfg`")?;
    let [channels, Count(height), Count(width)] = own.input_size;
    ensure!(
        height == width && own.crop_mode.is_none_or(|mode| mode == "center"),
        "only a square crop of the centre is implemented"
    );
    let framing =
        Framing { share: Some(own.crop_pct.0), is_cubic: is_cubic(&own.interpolation)?, rounds_to_even: true };
    Ok((resnet, format_of(channels, height, [own.mean, own.std], framing)?))
}

fn of_transformers(config: &Value, preprocessor: &Value) -> Result<(ResNet, ImageFormat)> {
    #[derive(Deserialize)]
    struct Form {
        num_channels: Count,
        embedding_size: Count,
        hidden_sizes: Vec<Count>,
        depths: Vec<Count>,
        layer_type: String,
        hidden_act: String,
        downsample_in_first_stage: bool,
        downsample_in_bottleneck: bool,
    }
    #[derive(Deserialize)]
    struct Preprocessing {
        crop_pct: Positive,
        resample: u8,
        do_resize: bool,
        do_rescale: bool,
        do_normalize: bool,
        image_mean: Vec<f32>,
        image_std: Vec<f32>,
    }
    const FORM: &str = r#"{"num_channels": 3, "embedding_size": 64, "hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck", "hidden_act": "relu", "downsample_in_first_stage": false, "downsample_in_bottleneck": false}"#;
    const PREPROCESSING: &str = r#"{"crop_pct": 0.875, "resample": 3, "do_resize": true, "do_rescale": true, "do_normalize": true,
        "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}"#;

    let form: Form = with_defaults(serde_json::from_value(config.clone())?, FORM)?;
    ensure!(form.hidden_act == "relu", "`hidden_act` is {}, and only relu is implemented", form.hidden_act);
    let block = match &*form.layer_type {
        "basic" => Block::Basic,
        "bottleneck" => Block::Bottleneck(usize::from(!form.downsample_in_bottleneck)),
        other => bail!("`layer_type` is {other}, and not basic or bottleneck"),
    };
    let resnet = ResNet {
        stem: Kernel::new(form.embedding_size.0, 7, 2),
        stages: form
            .hidden_sizes
            .iter()
            .zip(form.depths)
            .map(|(outputs, blocks)| (outputs.0, blocks.0 as usize))
            .collect(),
        block,
        strides_first_stage: form.downsample_in_first_stage,
        names: Names::Transformers,
    };
    let own: Preprocessing =
        with_defaults(serde_json::from_value(preprocessor.clone())?, PREPROCESSING).context(PREPROCESSOR)?;
    ensure!(own.do_resize && own.do_rescale && own.do_normalize, "{PREPROCESSOR} must resize, rescale and normalise");
    let side = preprocessor["size"].as_u64().or(preprocessor["size"]["shortest_edge"].as_u64());
    let side = side.with_context(|| format!("{PREPROCESSOR} needs a `size`, as a number or a `shortest_edge`"))?;
    // Pillow's numbers.
    let filter = [(2, "bilinear"), (3, "bicubic")]
        .iter()
        .find(|(number, _)| *number == own.resample)
        .map_or("another", |(_, name)| name);
    let share = Some(own.crop_pct.0).filter(|_| side < LEAST_STRETCHED as u64);
    let framing = Framing { share, is_cubic: is_cubic(filter)?, rounds_to_even: false };
    Ok((resnet, format_of(form.num_channels, side as i64, [own.image_mean, own.image_std], framing)?))
}

fn is_cubic(filter: &str) -> Result<bool> {
    ensure!(
        ["bilinear", "bicubic"].contains(&filter),
        "it scales images by {filter} interpolation, and only bilinear and bicubic are implemented"
    );
    Ok(filter == "bicubic")
}

/// The mean and the deviation are of values from 0 to 1.
fn format_of(Count(channels): Count, side: i64, moments: [Vec<f32>; 2], framing: Framing) -> Result<ImageFormat> {
    ensure!(
        [1, 3].contains(&channels) && moments.iter().all(|own| own.len() as i64 == channels),
        "it must read 1 or 3 channels, with a mean and a deviation for each"
    );
    ensure!((1..=LONGEST_SIDE).contains(&side), "its images must have a side of 1 to {LONGEST_SIDE}");
    ensure!(framing.share.is_none_or(|share| (0.1..=1.0).contains(&share)), "`crop_pct` must be from 0.1 to 1");
    let [mean, deviation] = moments.map(|own| own.into_iter().map(|value| 255.0 * value).collect());
    Ok(ImageFormat {
        shape: [channels, side, side].map(|size| size as usize),
        mean,
        deviation,
        columns: None,
        framing: Some(framing),
    })
}
