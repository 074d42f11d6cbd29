//! Training, validation and test examples: each from its own file, or held out of the training file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rand::seq::index;
use serde::{Deserialize, Serialize};

use super::remarks::Remarks;
use super::settings::{DataSettings, HeldOut};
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

/// A split that the experiment does not have is empty.
#[derive(Serialize, Deserialize)]
pub struct Splits<T>([Vec<T>; 3]);

impl<T> Default for Splits<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Splits<T> {
    /// Calls `read` on each file, the training file first, and reports what it remarked.
    pub fn load(
        settings: &mut DataSettings,
        seed: Seed,
        mut read: impl FnMut(&Path, &mut DataSettings, &mut Remarks) -> Result<Vec<T>>,
    ) -> Result<Self> {
        let DataSettings { train: train_file, test, validation, limit, .. } = settings.clone();
        let mut read_file = |path: &Path| {
            let mut remarks = Remarks::default();
            let examples = read(path, settings, &mut remarks).with_context(|| path.display().to_string())?;
            remarks.lines().for_each(|line| log::warn!("{}: {line}", path.display()));
            ensure!(!examples.is_empty(), "{}: it has no usable examples", path.display());
            Ok(examples)
        };
        let mut train = read_file(&train_file)?;
        let whole = train.len();
        let mut held_out = |source, split: Split| match source {
            None => Ok(Vec::new()),
            Some(HeldOut::File(path)) => read_file(&path),
            Some(HeldOut::Percent(percent)) => {
                let count = Amount::Percent(percent).of(whole);
                ensure!(
                    count < train.len(),
                    "`data.{}`: {percent}% leaves none of {whole} examples to train on",
                    split.name()
                );
                Ok(take_at_random(&mut train, count, seed, Purpose::HoldOut, split))
            }
        };
        let (test, validation) = (held_out(test, Split::Test)?, held_out(validation, Split::Validation)?);
        let limited = |(split, mut examples): (Split, Vec<T>)| match limit.map(usize::from) {
            Some(limit) if limit < examples.len() => take_at_random(&mut examples, limit, seed, Purpose::Limit, split),
            _ => examples,
        };
        Ok(Self([(Split::Train, train), (Split::Validation, validation), (Split::Test, test)].map(limited)))
    }

    pub fn get(&self, split: Split) -> &[T] {
        &self.0[split as usize]
    }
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
        let mut settings = DataSettings { test, validation, ..DataSettings::default() };
        let Splits(parts) = Splits::load(&mut settings, Seed(3), |_, _, _| Ok((0..200).collect())).unwrap();
        assert_eq!(parts.each_ref().map(Vec::len), [140, 20, 40]);
        let mut all = parts.concat();
        all.sort_unstable();
        assert_eq!(all, (0..200).collect::<Vec<_>>());
    }
}
