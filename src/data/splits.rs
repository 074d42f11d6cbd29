//! Training, validation and test examples: each from its own file, or held out of the training file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rand::seq::index;
use serde::{Deserialize, Serialize};

use super::formats::{self, Format, Rows};
use super::remarks::Remarks;
use super::settings::{DataSettings, HeldOut};
use super::table::Table;
use crate::compute::{Purpose, Seed};
use crate::settings::Amount;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Split {
    Train,
    Validation,
    Test,
}

impl Split {
    pub fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        }
    }
}

/// Something that was made from a file's row, with that row's number from 0.
pub type Numbered<T> = (usize, T);

/// Which example of its file an example is, whatever was left out or held out before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Origin {
    pub row: usize,
    /// Its place among the examples of a row that gave several, as a long document does.
    pub part: Option<usize>,
}

/// The training file, as a partition needs it.
#[derive(Default)]
pub struct Provenance {
    pub rows: usize,
    /// Absent for images.
    pub table: Option<Table>,
    /// One for each training example.
    pub origins: Vec<Origin>,
}

/// A split that the experiment does not have is empty.
#[derive(Serialize, Deserialize)]
pub struct Splits<T> {
    examples: [Vec<T>; 3],
    /// Only the rank that read the files has these two.
    #[serde(skip)]
    pub provenance: Provenance,
    /// One for each test example.
    #[serde(skip)]
    pub test_origins: Vec<Origin>,
}

impl<T> Default for Splits<T> {
    fn default() -> Self {
        Self { examples: Default::default(), provenance: Provenance::default(), test_origins: Vec::new() }
    }
}

impl<T> Splits<T> {
    /// Reads each file, the training file first, has `convert` make examples of it in the order of its rows, and
    /// reports what was remarked. `usual` is the task's format for a file whose name gives none.
    pub fn load(
        settings: &mut DataSettings,
        usual: Option<Format>,
        seed: Seed,
        mut convert: impl FnMut(&mut Rows, &mut DataSettings, &mut Remarks) -> Result<Vec<Numbered<T>>>,
    ) -> Result<Self> {
        let DataSettings { train: train_file, test, validation, limit, .. } = settings.clone();
        let mut read_file = |path: &Path| {
            let mut remarks = Remarks::default();
            let mut read = || {
                let mut rows = formats::read(path, settings, usual, &mut remarks)?;
                anyhow::Ok((rows.count(), convert(&mut rows, settings, &mut remarks)?, rows))
            };
            let (count, examples, rows) = read().with_context(|| path.display().to_string())?;
            remarks.lines().for_each(|line| log::warn!("{}: {line}", path.display()));
            ensure!(!examples.is_empty(), "{}: it has no usable examples", path.display());
            Ok((with_origins(examples), count, rows))
        };
        let (mut train, rows, read) = read_file(&train_file)?;
        let whole = train.len();
        let mut held_out = |source, split: Split| match source {
            None => Ok(Vec::new()),
            Some(HeldOut::File(path)) => read_file(&path).map(|(examples, ..)| examples),
            Some(HeldOut::Percent(percent)) => {
                let count = Amount::Percent(percent).of(whole);
                let name = split.name();
                ensure!(count < train.len(), "`data.{name}`: {percent}% leaves none of {whole} examples to train on");
                Ok(take_at_random(&mut train, count, seed, Purpose::HoldOut, split))
            }
        };
        let (test, validation) = (held_out(test, Split::Test)?, held_out(validation, Split::Validation)?);
        let limited = |(split, mut examples): (Split, Vec<_>)| match limit.map(usize::from) {
            Some(limit) if limit < examples.len() => take_at_random(&mut examples, limit, seed, Purpose::Limit, split),
            _ => examples,
        };
        let splits = [(Split::Train, train), (Split::Validation, validation), (Split::Test, test)].map(limited);
        let [origins, _, test_origins] =
            splits.each_ref().map(|split| split.iter().map(|(origin, _)| *origin).collect());
        Ok(Self {
            test_origins,
            examples: splits.map(|split| split.into_iter().map(|(_, example)| example).collect()),
            provenance: Provenance {
                rows,
                table: if let Rows::Table(table) = read { Some(table) } else { None },
                origins,
            },
        })
    }

    pub fn get(&self, split: Split) -> &[T] {
        &self.examples[split as usize]
    }
}

fn with_origins<T>(examples: Vec<Numbered<T>>) -> Vec<(Origin, T)> {
    let of_row = |own: &[Numbered<T>]| {
        let (row, parts) = (own[0].0, own.len());
        (0..parts).map(move |part| Origin { row, part: (parts > 1).then_some(part) })
    };
    let origins: Vec<Origin> = examples.chunk_by(|a, b| a.0 == b.0).flat_map(of_row).collect();
    origins.into_iter().zip(examples).map(|(origin, (_, example))| (origin, example)).collect()
}

/// Both what is taken and what stays keep the file's order.
fn take_at_random<T>(from: &mut Vec<T>, count: usize, seed: Seed, purpose: Purpose, split: Split) -> Vec<T> {
    let mut chosen = vec![false; from.len()];
    for position in index::sample(&mut seed.stream(purpose, [split as usize, 0]), from.len(), count) {
        chosen[position] = true;
    }
    let mut chosen = chosen.into_iter();
    from.extract_if(.., |_| chosen.next() == Some(true)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_out_shares_are_disjoint_and_lose_nothing() {
        let (test, validation) = (Some(HeldOut::Percent(20.0)), Some(HeldOut::Percent(10.0)));
        let mut settings = DataSettings { train: file!().into(), test, validation, ..DataSettings::default() };
        let pairs = |_: &mut Rows, _: &mut DataSettings, _: &mut Remarks| Ok((0..200).map(|id| (id / 2, id)).collect());
        let Splits { examples, provenance, .. } =
            Splits::load(&mut settings, Some(Format::Text), Seed(3), pairs).unwrap();
        assert_eq!(examples.each_ref().map(Vec::len), [140, 20, 40]);
        assert!(
            provenance.origins.into_iter().eq(examples[0].iter().map(|id| Origin { row: id / 2, part: Some(id % 2) }))
        );
        let mut all = examples.concat();
        all.sort_unstable();
        assert_eq!(all, (0..200).collect::<Vec<_>>());
    }
}
