//! Finding the model that an experiment names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::adapter::Adapter;
use super::adapter::peft::{self, SavedAdapter};
use super::architectures::resnet::{PREPROCESSOR, Published};
use super::architectures::scripted::{self, TORCHSCRIPT};
use super::architectures::yolo;
use super::architectures::{self, BuiltIn, char_lstm, pangu};
use super::pretrained::{CONFIG, Pretrained, read_json};
use super::settings::Form;
use super::stored::{self, Stored};
use super::{Geometry, Head, ImageFormat, ModelSettings, Tokenizer, hub, tokenizer};
use crate::compute::Precision;
use crate::data::Framing;
use crate::settings::{self, Positive};

/// A key of ours in `config.json`. transformers passes over it.
pub(super) const TEMPLATE: &str = "_fedmpi_template";

/// How the names of the built-in ResNets start, and the name of any that is in another library's files.
const RESNET: &str = "resnet";

/// Where a model's definition and weights are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Source {
    /// The architecture, if it is one of ours and not one of transformers'.
    built_in: Option<String>,
    /// Absent for a model that starts at random.
    folder: Option<PathBuf>,
    adapter: Option<PathBuf>,
    /// Present for a model of text that has none of its own.
    tokenizer: Option<PathBuf>,
    /// A TorchScript module that is in no folder of ours.
    script: Option<PathBuf>,
}

/// What is known of a model before its task's data is read.
#[derive(Default)]
pub struct Start {
    /// One of these two is present.
    pub pretrained: Option<Pretrained>,
    pub built_in: Option<String>,
    /// Present for a ResNet of transformers or timm.
    pub(super) published: Option<Published>,
    /// Those of the head that it was saved with, in order.
    pub classes: Vec<String>,
    /// The images that it was trained on.
    pub images: Option<ImageFormat>,
    /// The layout of turns that it was tuned in.
    pub template: Option<String>,
    /// Whether the data must fit these, and cannot replace them.
    pub is_final: bool,
}

impl Start {
    /// Present for a model of text.
    pub fn geometry(&self) -> Option<Geometry> {
        let reads_characters =
            matches!(self.built_in.as_deref().and_then(architectures::built_in), Some(BuiltIn::Characters(_)));
        self.pretrained.as_ref().map(Pretrained::geometry).or(reads_characters.then(char_lstm::geometry))
    }

    pub fn detects(&self) -> bool {
        matches!(self.built_in.as_deref().and_then(architectures::built_in), Some(BuiltIn::Detector(_)))
    }

    /// The images that it was trained on, but of this `side`, if one is given and the model reads any.
    pub fn images_of_side(&self, side: Option<usize>) -> Result<Option<ImageFormat>> {
        let Some(own) = self.images.clone() else { return Ok(None) };
        let Some(side) = side else { return Ok(Some(own)) };
        let [channels, height, width] = own.shape;
        let reads_any = self.detects() || self.built_in.as_ref().is_some_and(|name| name.starts_with(RESNET));
        ensure!(
            reads_any || [height, width] == [side; 2],
            "`data.image_size` is {side}, and the model reads {width}x{height}"
        );
        Ok(Some(match &self.published {
            Some(published) => published.images_of_side(side),
            None => ImageFormat { shape: [channels, side, side], framing: own.framing.or(Some(Framing::COVER)), ..own },
        }))
    }

    /// Of a model of text.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.pretrained.as_ref().map_or_else(|| Tokenizer::of_characters(char_lstm::ALPHABET), Tokenizer::load)
    }

    /// For something that only they can do.
    pub fn require_transformer(&self, what: &str) -> Result<()> {
        self.built_in
            .as_ref()
            .map_or(Ok(()), |name| bail!("`model.name`: {what} needs a pretrained transformer, not {name}"))
    }
}

impl ModelSettings {
    /// Finds the model, downloading what the hub's cache lacks, and fills in the settings that depend on it.
    /// A folder must already have an absolute path.
    pub fn resolve(&mut self) -> Result<Source> {
        let source = self.find()?;
        let name = source.built_in.as_deref().unwrap_or_default();
        let (detects, is_resnet) = (name == yolo::NAME, name.starts_with(RESNET));
        ensure!(self.norm.is_none() || detects || is_resnet, "`model.norm` is for ResNets and {}", yolo::NAME);
        ensure!(
            self.width.or(self.depth).is_none() || detects,
            "`model.width` and `model.depth` are for {}",
            yolo::NAME
        );
        if source.folder.is_some() && (detects || is_resnet) {
            let saved: Form = settings::parse(source.saved_config()?).context("the model's config.json")?;
            let is_same = |given: Option<Positive>, saved| given.is_none() || given == saved;
            ensure!(
                is_same(self.width, saved.width) && is_same(self.depth, saved.depth),
                "{} has its own `model.width` and `model.depth`; leave them out",
                self.name
            );
            (self.norm, self.width, self.depth) = (self.norm.or(saved.norm), saved.width, saved.depth);
        }
        Ok(source)
    }

    fn find(&mut self) -> Result<Source> {
        if pangu::config_of(&self.name).is_some() {
            let name = self
                .tokenizer
                .as_ref()
                .with_context(|| format!("{} needs a `model.tokenizer`, such as distilbert/distilgpt2", self.name))?;
            ensure!(
                self.adapter.is_none() && self.base.is_none() && self.quantisation.is_none(),
                "{} starts from random weights, so there is nothing to adapt or to quantise",
                self.name
            );
            return Ok(Source {
                tokenizer: Some(locate(name, false).context("`model.tokenizer`")?),
                ..Source::default()
            });
        }
        let path = Path::new(&self.name);
        let is_saved_script = || {
            read_json::<Value>(&path.join(CONFIG)).is_ok_and(|config| config["model_type"] == TORCHSCRIPT.model_type)
        };
        if path.is_absolute() && (self.names_script() || path.is_file() || is_saved_script()) {
            return self.resolve_script();
        }
        ensure!(
            self.tokenizer.is_none(),
            "`model.tokenizer` is for TorchScript modules and the pangu models; {} has its own",
            self.name
        );
        let mut source = Source { built_in: self.names_built_in().then(|| self.name.clone()), ..Source::default() };
        if source.built_in.is_none() {
            source.folder = Some(locate(&self.name, true).context("`model.name`")?);
            source.adapter = source.folder.take_if(|folder| folder.join(peft::CONFIG).exists());
        }
        let saved = source.adapter.as_deref().map(SavedAdapter::read).transpose()?;
        ensure!(saved.is_some() || self.base.is_none(), "`model.base` is for a `model.name` that is an adapter");
        if let Some(saved) = &saved {
            self.base = self.base.take().or(saved.base.clone());
            let base = self.base.as_ref().context("the adapter does not name its base model; set `model.base`")?;
            source.folder =
                Some(locate(base, true).context("the adapter's base model, which `model.base` can replace")?);
        }
        if let Some(folder) = &source.folder {
            let config: Value = read_json(&folder.join(CONFIG))?;
            let known = architectures::BUILT_IN.iter().find(|(name, _)| config["model_type"] == *name);
            source.built_in = known
                .map(|(name, _)| *name)
                .or(Published::is_described_by(&config).then_some(RESNET))
                .map(String::from);
        }
        self.resolve_adapter(&source, saved.map(|saved| saved.adapter))?;
        ensure!(
            self.quantisation.is_none() || !source.is_built_in(),
            "`model.quantisation` is for a pretrained transformer's blocks, and {} has none; leave it out",
            self.name
        );
        ensure!(
            self.quantisation.is_none() || self.adapter.is_some() || self.is_final,
            "`model.quantisation` is for weights that do not train; add a `model.adapter`"
        );
        Ok(source)
    }

    fn resolve_script(&self) -> Result<Source> {
        let (path, mut source) = (
            PathBuf::from(&self.name),
            Source { built_in: Some(TORCHSCRIPT.model_type.to_owned()), ..Source::default() },
        );
        let unread = [
            ("adapter", self.adapter.is_some() || self.base.is_some()),
            ("precision", self.precision != Precision::Fp32),
            ("quantisation", self.quantisation.is_some()),
            ("checkpointing", self.checkpointing),
            ("dropout", self.dropout.is_some()),
        ];
        if let Some((key, _)) = unread.into_iter().find(|(_, is_set)| *is_set) {
            bail!("`model.{key}` cannot reach into a TorchScript module; leave it out");
        }
        std::fs::metadata(&path).with_context(|| format!("`model.name`: cannot read {}", self.name))?;
        source.tokenizer =
            self.tokenizer.as_ref().map(|name| locate(name, false)).transpose().context("`model.tokenizer`")?;
        if path.is_dir() {
            source.tokenizer = Some(path.clone()).filter(|folder| folder.join(tokenizer::DEFINITION).exists());
            source.folder = Some(path);
        } else {
            source.script = Some(path);
        }
        Ok(source)
    }

    fn resolve_adapter(&mut self, source: &Source, mut saved: Option<Adapter>) -> Result<()> {
        if let Some(Adapter::Lora(lora)) = &mut saved {
            lora.dropout = self.dropout.unwrap_or(lora.dropout);
        }
        self.adapter = self.adapter.take().or(saved.clone());
        let Some(adapter) = &mut self.adapter else { return Ok(()) };
        let Some(folder) = source.folder.as_ref().filter(|_| !source.is_built_in()) else {
            bail!("`model.adapter`: {} is not a pretrained transformer, so there is nothing to adapt", self.name)
        };
        let model = Pretrained::open(folder)?;
        adapter.resolve(model.architecture).context("`model.adapter`")?;
        let (taken, positions) = (adapter.virtual_tokens().iter().sum::<usize>(), model.geometry().positions);
        ensure!(taken < positions, "`model.adapter.tokens` is {taken}, and the model reads at most {positions} in all");
        ensure!(
            saved.is_none_or(|saved| saved.has_the_form_of(adapter)),
            "`model.adapter` is not the adapter in {}; leave it out to train that one on, or merge that one first with `fedmpi export`",
            self.name
        );
        Ok(())
    }
}

fn locate(name: &str, with_weights: bool) -> Result<PathBuf> {
    let path = Path::new(name);
    // peft notes a base model's folder as it was typed.
    if path.is_absolute() || path.join(CONFIG).exists() {
        path.read_dir().with_context(|| format!("cannot read the folder {name}"))?;
        return Ok(std::path::absolute(path)?);
    }
    hub::fetch(name, with_weights).with_context(|| name.to_owned())
}

impl Source {
    pub fn is_built_in(&self) -> bool {
        self.built_in.is_some()
    }

    /// Whether it has weights from outside, and not those of our own built-in models.
    pub fn is_pretrained(&self) -> bool {
        self.built_in.as_deref().is_none_or(|name| name == RESNET)
    }

    pub(super) fn script(&self) -> Option<PathBuf> {
        let is_script = self.built_in.as_deref() == Some(TORCHSCRIPT.model_type);
        self.script.clone().or(self.folder.as_ref().filter(|_| is_script).map(|folder| folder.join(scripted::FILE)))
    }

    pub fn start(&self, settings: &ModelSettings) -> Result<Start> {
        let pretrained = self.folder.as_deref().filter(|_| !self.is_built_in()).map(Pretrained::open);
        let config =
            || pangu::config_of(&settings.name).unwrap_or_else(|| json!({"model_type": TORCHSCRIPT.model_type}));
        let untrained = || self.tokenizer.as_ref().map(|folder| Pretrained::untrained(config(), folder));
        let pretrained = pretrained.or_else(untrained).transpose()?;
        let virtual_tokens = settings.adapter.as_ref().map(Adapter::virtual_tokens).unwrap_or_default();
        let config = self.saved_config()?;
        let names = serde_json::from_value::<BTreeMap<usize, String>>(config["id2label"].clone());
        let mut classes: Vec<String> = names.map(|names| names.into_values().collect()).unwrap_or_default();
        let published = self
            .folder
            .as_deref()
            .filter(|_| self.is_built_in() && self.is_pretrained())
            .map(Published::open)
            .transpose()?;
        if classes.is_empty() {
            // timm's.
            classes = serde_json::from_value(config["label_names"].clone()).unwrap_or_default();
        }
        if let Some(folder) = self.adapter.as_ref().filter(|folder| !folder.join(CONFIG).exists()) {
            // peft saves a head without its classes' names.
            let count = SavedAdapter::read(folder)?.classes.filter(|&count| count != classes.len());
            classes = count.map_or(classes, |count| (0..count).map(|class| class.to_string()).collect());
        }
        Ok(Start {
            pretrained: pretrained.map(|model| Pretrained { adapter: self.adapter.clone(), virtual_tokens, ..model }),
            built_in: self.built_in.clone(),
            classes,
            images: match &published {
                Some(published) => Some(published.images.clone()),
                None => serde_json::from_value(config["images"].clone())
                    .context("the model's config.json is not as expected")?,
            },
            published,
            template: config[TEMPLATE].as_str().map(String::from),
            is_final: settings.is_final,
        })
    }

    /// The head that an adapter was saved with.
    pub fn adapters_head(&self, classes: Vec<String>) -> Result<Head> {
        let folder = self.adapter.as_ref().context("it is a whole model already")?;
        Ok(match SavedAdapter::read(folder)?.task.as_deref() {
            Some("SEQ_CLS") => Head::Example(classes),
            Some("TOKEN_CLS") => Head::Token(classes),
            Some("CAUSAL_LM") | None => Head::NextToken,
            Some(other) => bail!("the adapter's task, {other}, is not implemented"),
        })
    }

    /// For each key that names a folder: the folder, and its files that decide what the model computes.
    pub fn files(&self) -> Result<Vec<(&'static str, &Path, Vec<PathBuf>)>> {
        let mut found = Vec::from_iter(self.script.iter().map(|path| ("model.name", &**path, vec![path.clone()])));
        let folders = ["model.name", "model.base"].into_iter().zip(self.adapter.iter().chain(&self.folder));
        for (key, folder) in folders.chain(self.tokenizer.iter().map(|folder| ("model.tokenizer", folder))) {
            let weights = match Some(folder) {
                own if own == self.adapter.as_ref() => [peft::CONFIG, peft::WEIGHTS].map(String::from).into(),
                _ if key == "model.tokenizer" => [].into(),
                _ if self.script().is_some() => [scripted::FILE.to_owned()].into(),
                _ => stored::file_names(folder)?,
            };
            let preprocessor = (self.built_in.as_deref() == Some(RESNET)).then_some(PREPROCESSOR);
            let names = [CONFIG]
                .into_iter()
                .chain(preprocessor)
                .chain(tokenizer::files_in(folder))
                .map(String::from)
                .chain(weights);
            found.push((key, &**folder, names.map(|name| folder.join(name)).filter(|path| path.exists()).collect()));
        }
        Ok(found)
    }

    pub(super) fn stored(&self) -> Result<Stored> {
        let mut stored = self
            .folder
            .as_deref()
            .filter(|_| self.script().is_none())
            .map(Stored::open)
            .transpose()?
            .unwrap_or_default();
        self.adapter.iter().try_for_each(|folder| stored.overlay(folder))?;
        Ok(stored)
    }

    /// The adapter's, or else the model's.
    fn saved_config(&self) -> Result<Value> {
        let path = self.adapter.iter().chain(&self.folder).map(|folder| folder.join(CONFIG)).find(|path| path.exists());
        path.map_or(Ok(Value::Null), |path| read_json(&path))
    }
}
