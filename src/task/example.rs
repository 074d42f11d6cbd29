//! Data as a model reads it.

use serde::{Deserialize, Serialize};

use crate::data::{Augmentation, Classes, Split, Splits};
use crate::model::{ImageFormat, Sequence};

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
    /// Each training example's class, if each has just one.
    pub fn training_classes(&self) -> Option<Vec<u32>> {
        let only_target = |example: &Example| match example.targets[..] {
            [class] if !self.classes.names.is_empty() => Some(class),
            _ => None,
        };
        // Where the classes are written out, they are the answers.
        let class_of = |example: &Example| match &example.question {
            Some(question) => {
                self.classes.names.iter().position(|name| *name == question.answers[0]).map(|class| class as u32)
            }
            None => only_target(example),
        };
        self.examples.get(Split::Train).iter().map(class_of).collect()
    }
}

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// One sequence, or several that see of each other only what they borrow.
    Text(Vec<Sequence>),
    Image(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl Example {
    pub fn new(content: Content, targets: Vec<u32>) -> Self {
        Self { content, targets, question: None }
    }

    pub fn sequences(&self) -> &[Sequence] {
        match &self.content {
            Content::Text(sequences) => sequences,
            Content::Image(_) => &[],
        }
    }

    pub fn pixels(&self) -> &[u8] {
        match &self.content {
            Content::Text(_) => &[],
            Content::Image(pixels) => pixels,
        }
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let of_sequence = |sequence: &Sequence| {
            size_of::<Sequence>() + size_of_val(&sequence.tokens[..]) + size_of_val(&sequence.read[..])
        };
        size_of::<Self>()
            + size_of_val(&self.targets[..])
            + self.pixels().len()
            + self.sequences().iter().map(of_sequence).sum::<usize>()
    }

    /// The rows of activations that it takes, which its cost follows: its tokens, or one for an image.
    pub fn rows(&self) -> usize {
        self.sequences().iter().map(|sequence| sequence.tokens.len()).sum::<usize>().max(1)
    }
}
