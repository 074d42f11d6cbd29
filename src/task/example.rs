//! Data as a model reads it.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::{Augmentation, Classes, Split, Splits, Values};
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
    /// How many of a split's examples the model reads just as it reads a training example.
    pub fn overlap(&self, split: Split) -> usize {
        let digests = |split| self.examples.get(split).iter().map(Example::digest);
        let held_out = HashSet::<u64>::from_iter(digests(split));
        let shared = HashSet::<u64>::from_iter(digests(Split::Train).filter(|digest| held_out.contains(digest)));
        digests(split).filter(|digest| shared.contains(digest)).count()
    }

    /// Each training example's class, if each has just one.
    pub fn training_classes(&self) -> Option<Vec<u32>> {
        let only = |example| if let [class] = self.classes_of(example)[..] { Some(class) } else { None };
        self.examples.get(Split::Train).iter().map(only).collect()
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
    /// One for each position that is read, of which there is at least one. An image has one position.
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
    Image(#[serde(with = "serde_bytes")] Vec<u8>),
    Numbers(Vec<f32>),
}

impl From<Values> for Content {
    fn from(values: Values) -> Self {
        match values {
            Values::Bytes(bytes) => Self::Image(bytes),
            Values::Numbers(numbers) => Self::Numbers(numbers),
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

    /// Of what the model reads.
    fn digest(&self) -> u64 {
        let tokens = self.sequences().iter().map(|sequence| bytemuck::cast_slice(&sequence.tokens));
        tokens
            .chain([self.pixels(), bytemuck::cast_slice(self.numbers())])
            .fold(0, |seed, bytes| xxh3_64_with_seed(bytes, seed))
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let of_sequence = |sequence: &Sequence| {
            size_of::<Sequence>() + size_of_val(&sequence.tokens[..]) + size_of_val(&sequence.read[..])
        };
        size_of::<Self>()
            + size_of_val(&self.targets[..])
            + self.pixels().len()
            + size_of_val(self.numbers())
            + self.sequences().iter().map(of_sequence).sum::<usize>()
    }

    /// The rows of activations that it takes, which its cost follows: its tokens, or one for an image.
    pub fn rows(&self) -> usize {
        self.sequences().iter().map(|sequence| sequence.tokens.len()).sum::<usize>().max(1)
    }
}
