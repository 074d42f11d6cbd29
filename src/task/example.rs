//! Data as a model reads it.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::shared::{Movable, Shared};
use crate::compute::{map_whole, memory_file};
use crate::data::{Augmentation, Classes, Split, Splits, Values};
use crate::data::{Picture, Scene};
use crate::model::{ImageFormat, Sequence};

/// All of a task's examples, which rank 0 makes once and sends to every rank.
#[derive(Default, Serialize, Deserialize)]
pub struct Dataset {
    pub examples: Splits<Example>,
    pub classes: Classes,
    /// Present if the examples are images.
    pub images: Option<ImageFormat>,
    /// Of training images.
    pub augmentations: Vec<Augmentation>,
    /// Each class's token, if a language model is to name the class.
    pub words: Vec<u32>,
}

impl Dataset {
    /// Takes all pixels and numbers out, into a file in memory. `None` if there are none.
    pub fn move_to_file(&mut self) -> io::Result<Option<File>> {
        let length: usize = self.movable().map(|values| values.room()).sum();
        if length == 0 {
            return Ok(None);
        }
        let ((file, mut bytes), mut end) = (memory_file(length)?, 0);
        for values in self.movable() {
            let start = end;
            end += values.room();
            values.move_to(&mut bytes, start);
        }
        Ok(Some(file))
    }

    /// Reads them from that file, or from a copy of it, from now on.
    pub fn find_in(&mut self, file: &File) -> io::Result<()> {
        let bytes = Arc::new(map_whole(file)?);
        self.movable().for_each(|values| values.find_in(&bytes));
        Ok(())
    }

    fn movable(&mut self) -> impl Iterator<Item = &mut dyn Movable> {
        self.examples.all_mut().filter_map(|example| match &mut example.content {
            Content::Image(pixels) => Some(pixels as &mut dyn Movable),
            Content::Numbers(numbers) => Some(numbers),
            _ => None,
        })
    }

    /// How many of a split's examples the model reads just as it reads a training example.
    pub fn overlap(&self, split: Split) -> usize {
        let digests = |split| self.examples.get(split).iter().map(Example::digest);
        let held_out = HashSet::<u64>::from_iter(digests(split));
        let shared = HashSet::<u64>::from_iter(digests(Split::Train).filter(|digest| held_out.contains(digest)));
        digests(split).filter(|digest| shared.contains(digest)).count()
    }

    /// Each training example's class, if each has just one. A scene counts as its rarest, and empty ones as another.
    pub fn training_classes(&self) -> Option<Vec<u32>> {
        let (examples, mut counts) = (self.examples.get(Split::Train), vec![0; self.classes.names.len()]);
        examples
            .iter()
            .filter(|example| example.scene().is_some())
            .flat_map(|example| &example.targets)
            .for_each(|&class| counts[class as usize] += 1);
        let only = |example: &Example| match self.classes_of(example)[..] {
            [class] => Some(class),
            ref classes => example.scene().map(|_| {
                classes
                    .iter()
                    .copied()
                    .min_by_key(|&class| (counts[class as usize], class))
                    .unwrap_or(counts.len() as u32)
            }),
        };
        examples.iter().map(only).collect()
    }

    /// Those that an example is labelled with, if the task has classes.
    pub fn classes_of(&self, example: &Example) -> Vec<u32> {
        match &example.question {
            // Where the classes are written out, they are the answers.
            Some(question) => Vec::from_iter(
                self.classes.names.iter().position(|name| *name == question.answers[0]).map(|class| class as u32),
            ),
            None if self.classes.names.is_empty() => Vec::new(),
            None => example.targets.clone(),
        }
    }
}

/// What the model reads, with what it should predict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Example {
    pub content: Content,
    /// One for each position that is read, of which there is at least one. An image has one position, and a scene
    /// has the class of each box instead.
    pub targets: Vec<u32>,
    /// Present if the model is to be evaluated by what it generates.
    pub question: Option<Box<Question>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub prompt: Vec<u32>,
    /// Each is right.
    pub answers: Vec<String>,
}

/// What the model reads of an example.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// One sequence, or several that see of each other only what they borrow.
    Text(Vec<Sequence>),
    Image(Shared<u8>),
    Numbers(Shared<f32>),
    /// An image that is decoded each time that it is needed.
    Picture(Arc<Picture>),
    /// The same, with a box for each target.
    Scene(Arc<Scene>),
}

impl From<Values> for Content {
    fn from(values: Values) -> Self {
        match values {
            Values::Bytes(bytes) => Self::Image(bytes.into()),
            Values::Numbers(numbers) => Self::Numbers(numbers.into()),
            Values::Picture(picture) => Self::Picture(picture.into()),
        }
    }
}

impl Example {
    pub fn new(content: Content, targets: Vec<u32>) -> Self {
        Self { content, targets, question: None }
    }

    pub fn sequences(&self) -> &[Sequence] {
        if let Content::Text(sequences) = &self.content { sequences } else { &[] }
    }

    pub fn pixels(&self) -> &[u8] {
        if let Content::Image(pixels) = &self.content { pixels } else { &[] }
    }

    pub fn numbers(&self) -> &[f32] {
        if let Content::Numbers(numbers) = &self.content { numbers } else { &[] }
    }

    pub fn scene(&self) -> Option<&Arc<Scene>> {
        if let Content::Scene(scene) = &self.content { Some(scene) } else { None }
    }

    /// Present if its pixels are not at hand.
    pub fn picture(&self) -> Option<&Picture> {
        if let Content::Picture(picture) = &self.content {
            Some(picture)
        } else {
            self.scene().map(|scene| &scene.picture)
        }
    }

    /// Of what the model reads. An image that stays in its file is known by its path.
    fn digest(&self) -> u64 {
        let tokens = self.sequences().iter().map(|sequence| bytemuck::cast_slice(&sequence.tokens));
        tokens
            .chain([self.picture().map_or(self.pixels(), Picture::bytes), bytemuck::cast_slice(self.numbers())])
            .fold(0, |seed, bytes| xxh3_64_with_seed(bytes, seed))
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let of_sequence = |sequence: &Sequence| {
            size_of::<Sequence>() + size_of_val(&sequence.tokens[..]) + size_of_val(&sequence.read[..])
        };
        size_of::<Self>()
            + size_of_val(&self.targets[..])
            + self.picture().map_or(self.pixels(), Picture::bytes).len()
            + size_of_val(self.numbers())
            + self.sequences().iter().map(of_sequence).sum::<usize>()
    }

    /// The rows of activations that it takes, which its cost follows: its tokens, or one for an image.
    pub fn rows(&self) -> usize {
        self.sequences().iter().map(|sequence| sequence.tokens.len()).sum::<usize>().max(1)
    }
}
