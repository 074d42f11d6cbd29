//! Training, validation and test examples: each from its own file, or held out of the training file.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rand::seq::index;
use serde::{Deserialize, Serialize};

use super::formats::{self, Format};
use super::remarks::Remarks;
use super::settings::{DataSettings, HeldOut, Name};
use super::table::{Row, Table};
use crate::compute::{Purpose, Seed};
use crate::settings::Amount;

/// The usual name of the column that says which split a row belongs to.
pub(super) const SPLIT: &str = "split";
/// As `data.split`: no column does.
pub const NO_SPLIT: &str = "none";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Split {
    Train,
    Validation,
    Test,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];

    /// By the last word of a name that stands for a split.
    pub(super) fn named_in(name: &str) -> Option<Self> {
        name.to_lowercase().replace("t10k", "test").rsplit(|letter: char| !letter.is_alphabetic()).find_map(|word| {
            match word {
                "train" | "training" => Some(Self::Train),
                "val" | "valid" | "validation" | "dev" | "testa" => Some(Self::Validation),
                "test" | "testing" | "testb" => Some(Self::Test),
                _ => None,
            }
        })
    }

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
    pub table: Table,
    /// One for each training example.
    pub origins: Vec<Origin>,
}

/// A split that the experiment does not have is empty.
#[derive(Serialize, Deserialize)]
pub struct Splits<T> {
    examples: [Vec<T>; 3],
    /// Only the rank that read the files has the rest.
    #[serde(skip)]
    pub provenance: Provenance,
    /// One for each validation example, and one for each test example.
    #[serde(skip)]
    held_out_origins: [Vec<Origin>; 2],
    /// Of each split that has rows of its own: how many, whatever became of them.
    #[serde(skip)]
    pub rows: [Option<usize>; 3],
}

impl<T> Default for Splits<T> {
    fn default() -> Self {
        Self {
            examples: Default::default(),
            provenance: Provenance::default(),
            held_out_origins: Default::default(),
            rows: [None; 3],
        }
    }
}

impl<T> Splits<T> {
    /// Reads each file, the training file first, has `convert` make examples of it in the order of its rows, and
    /// reports what was remarked. `usual` is the task's format for a file whose name gives none.
    pub fn load(
        settings: &mut DataSettings,
        usual: Option<Format>,
        seed: Seed,
        mut convert: impl FnMut(&mut Table, &mut DataSettings, &mut Remarks) -> Result<Vec<Numbered<T>>>,
    ) -> Result<Self> {
        let DataSettings { train: train_file, test, validation, limit, .. } = settings.clone();
        let (mut own, mut rows) = (read_parts(&train_file, settings, usual)?, [None; 3]);
        let mut examples_of = |table: &mut Table, path: &Path, split: Split, settings: &mut DataSettings| {
            rows[split as usize] = Some(table.about.lines.unwrap_or(table.rows.len()));
            reporting(path, |remarks| convert(table, settings, remarks)).map(with_origins)
        };
        let no_examples = |path: &Path| format!("{}: it has no usable examples", path.display());
        let mut table = own[Split::Train as usize]
            .take()
            .with_context(|| format!("{}: none of it is for training", train_file.display()))?;
        let mut train = examples_of(&mut table, &train_file, Split::Train, settings)?;
        ensure!(!train.is_empty(), no_examples(&train_file));
        let whole = train.len();
        let mut held_out = |source, split: Split| match (source, &mut own[split as usize], split.name()) {
            (None, None, _) => Ok(Vec::new()),
            (None, Some(own), _) => examples_of(own, &train_file, split, settings),
            (Some(HeldOut::File(path)), ..) => {
                let mut parts = read_parts(
                    &path,
                    &mut DataSettings { split: settings.split.clone().filter(is_none), ..settings.clone() },
                    usual,
                )?;
                let part = if parts.iter().flatten().count() == 1 {
                    parts.into_iter().flatten().next()
                } else {
                    parts[split as usize].take()
                };
                let mut part =
                    part.with_context(|| format!("{}: it has splits, but none for {}", path.display(), split.name()))?;
                Some(examples_of(&mut part, &path, split, settings)?)
                    .filter(|examples| !examples.is_empty())
                    .with_context(|| no_examples(&path))
            }
            (Some(HeldOut::Percent(_)), Some(_), name) => {
                bail!(
                    "`data.{name}`: {} has its own {name} split; leave this out to keep that, or set `data.split` to none",
                    train_file.display()
                )
            }
            (Some(HeldOut::Percent(percent)), None, name) => {
                let count = Amount::Percent(percent).of(whole);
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
        let [origins, held_out_origins @ ..] =
            splits.each_ref().map(|split| split.iter().map(|(origin, _)| *origin).collect());
        Ok(Self {
            held_out_origins,
            examples: splits.map(|split| split.into_iter().map(|(_, example)| example).collect()),
            provenance: Provenance { rows: table.rows.len(), table, origins },
            rows,
        })
    }

    pub fn origins(&self, split: Split) -> &[Origin] {
        if split == Split::Train { &self.provenance.origins } else { &self.held_out_origins[split as usize - 1] }
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.examples.iter_mut().flatten()
    }

    pub fn get(&self, split: Split) -> &[T] {
        &self.examples[split as usize]
    }
}

fn reporting<T>(path: &Path, work: impl FnOnce(&mut Remarks) -> Result<T>) -> Result<T> {
    let mut remarks = Remarks::default();
    let result = work(&mut remarks).with_context(|| path.display().to_string())?;
    remarks.lines().for_each(|line| log::warn!("{}: {line}", path.display()));
    Ok(result)
}

fn is_none(Name(column): &Name) -> bool {
    column == NO_SPLIT
}

/// A table for each split that the data has. Without splits of its own, it is all for training.
fn read_parts(path: &Path, settings: &mut DataSettings, usual: Option<Format>) -> Result<[Option<Table>; 3]> {
    reporting(path, |remarks| {
        let mut table = formats::read_table(path, settings, usual, remarks)?;
        let splits_by = |Name(name): &Name| {
            let column = table.column(name).context("`data.split`")?;
            let of_row = |row: &Row| {
                let text = table.text(row, column)?;
                Split::named_in(&text).with_context(|| {
                    format!("its split is `{text}`; use train, validation or test, or set `data.split` to none")
                })
            };
            table.rows.iter().map(|row| of_row(row).context(row.line)).collect::<Result<Vec<_>>>()
        };
        let names_a_split = |name: &Name| {
            let column = table.column(&name.0).unwrap_or_default();
            let named =
                BTreeSet::from_iter(table.rows.iter().map(|row| Split::named_in(row.cells.get(column)?.as_str()?)));
            named.len() > 1 && named.contains(&Some(Split::Train))
        };
        settings.split = settings.split.take().or_else(|| table.first_of(&[SPLIT]).filter(names_a_split));
        let Some(splits) = settings.split.as_ref().filter(|name| !is_none(name)).map(splits_by).transpose()? else {
            return Ok([Some(table), None, None]);
        };
        let mut parts = [None, None, None];
        for (row, split) in std::mem::take(&mut table.rows).into_iter().zip(splits) {
            let empty = || Table { columns: table.columns.clone(), rows: Vec::new(), about: table.about.clone() };
            parts[split as usize].get_or_insert_with(empty).rows.push(row);
        }
        Ok(parts)
    })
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
        let pairs =
            |_: &mut Table, _: &mut DataSettings, _: &mut Remarks| Ok((0..200).map(|id| (id / 2, id)).collect());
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
