//! Labels to class numbers.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::line::Line;
use super::remarks::Remarks;
use super::settings::Name;

/// The most classes that a task may have; more means that the wrong column was chosen.
const MOST_CLASSES: usize = 100_000;
/// One of these implies the other.
const TRUTH_VALUES: [[&str; 2]; 3] = [["false", "true"], ["False", "True"], ["FALSE", "TRUE"]];

/// The classes of a task, in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Classes {
    /// The model's classes, then those seen only in test or validation data, which it can never predict.
    pub names: Vec<String>,
    predictable: usize,
}

impl Classes {
    pub fn of(names: Vec<String>) -> Self {
        Self { predictable: names.len(), names }
    }

    pub fn predictable(&self) -> &[String] {
        &self.names[..self.predictable]
    }
}

/// A label as written in a file.
pub struct Label {
    pub name: String,
    pub line: Option<Line>,
}

impl Label {
    /// Spaces around a label do not count, nor does the `.0` that pandas adds to whole numbers.
    pub fn new(text: &str, line: impl Into<Option<Line>>) -> Self {
        let text = text.trim();
        let whole = text.strip_suffix(".0").filter(|digits| digits.parse::<i64>().is_ok());
        Self { name: whole.unwrap_or(text).to_owned(), line: line.into() }
    }
}

/// Numbers the labels of one file after another, the training file's first.
pub struct Labeller {
    given: Option<Vec<String>>,
    saved: Vec<String>,
    declared: Option<Vec<String>>,
    classes: Classes,
    least_classes: usize,
}

impl Labeller {
    /// The order is `given` by the user, or else `saved` with the starting model if that covers the training labels,
    /// or else the training file's own, or else sorted. The classes of a model that `is_final` stand, whatever the labels.
    pub fn new(given: Option<&[Name]>, saved: Vec<String>, is_final: bool) -> Self {
        let given = given.map(|names| names.iter().map(|Name(name)| Label::new(name, None).name).collect());
        Self {
            given,
            declared: None,
            least_classes: 2,
            classes: if is_final { Classes::of(saved.clone()) } else { Classes::default() },
            saved,
        }
    }

    /// For a task that has something to learn even of a single class.
    pub fn taking_one_class(self) -> Self {
        Self { least_classes: 1, ..self }
    }

    /// Takes the classes that a file lists, if it is the first to do so.
    pub fn declare(&mut self, names: Option<&Vec<String>>) {
        let spelt = |names: &Vec<String>| names.iter().map(|name| Label::new(name, None).name).collect();
        self.declared = self.declared.take().or(names.map(spelt));
    }

    pub fn number(&mut self, labels: &[Label], remarks: &mut Remarks) -> Result<Vec<u32>> {
        let is_training = self.classes.names.is_empty();
        if is_training && !labels.is_empty() {
            self.classes = Classes::of(self.order(labels)?);
        }
        let Classes { names, predictable } = &mut self.classes;
        let mut numbers: HashMap<String, usize> = names.iter().cloned().zip(0..).collect();
        if self.given.is_some() && names.iter().all(|name| name.parse::<f64>().is_err()) {
            // `data.labels` may name the classes of a file that numbers them from 0.
            numbers.extend((0..*predictable).map(|number| (number.to_string(), number)));
        }
        let mut numbered = Vec::with_capacity(labels.len());
        for Label { name, line } in labels {
            let number = numbers.get(name).copied().unwrap_or_else(|| {
                numbers.insert(name.clone(), names.len());
                names.push(name.clone());
                names.len() - 1
            });
            if number >= *predictable {
                let place = line.map(|line| format!("{line}: ")).unwrap_or_default();
                ensure!(!is_training, "{place}the label `{name}` is not in `data.labels`; add it there");
                remarks.add("labels that training never saw, which count as mistakes", *line);
            }
            numbered.push(number as u32);
        }
        if let Some(Label { name, .. }) = labels.first()
            && numbered.iter().all(|&number| number as usize >= *predictable)
        {
            let example = &names[0];
            bail!("none of its labels (such as `{name}`) is a training label (such as `{example}`); name them alike");
        }
        Ok(numbered)
    }

    /// Whether the label is empty, or what pandas and spreadsheets write for a missing value.
    pub fn is_missing(&self, Label { name, .. }: &Label) -> bool {
        ["", "NaN", "nan", "N/A", "#N/A", "<NA>"].contains(&&**name)
            && !self.given.iter().chain(&self.declared).flatten().any(|given| given == name)
    }

    pub fn finish(self) -> Classes {
        self.classes
    }

    fn order(&self, labels: &[Label]) -> Result<Vec<String>> {
        if let Some(given) = &self.given {
            let distinct = given.iter().collect::<BTreeSet<_>>().len();
            ensure!(
                distinct == given.len() && distinct >= self.least_classes,
                "`data.labels` must list two or more classes, each once"
            );
            return Ok(given.clone());
        }
        let seen: BTreeSet<&String> = labels.iter().map(|label| &label.name).collect();
        if seen.is_subset(&self.saved.iter().collect()) {
            return Ok(self.saved.clone());
        }
        if let Some(declared) = &self.declared {
            let listed = BTreeSet::from_iter(declared);
            return Ok(declared.iter().chain(seen.difference(&listed).copied()).cloned().collect());
        }
        if let [only] = Vec::from_iter(&seen)[..]
            && let Some(both) = TRUTH_VALUES.iter().find(|both| both.contains(&only.as_str()))
        {
            log::warn!("every training label is `{only}`");
            return Ok(both.map(String::from).into());
        }
        ensure!(seen.len() >= self.least_classes, "every label is `{}`; check `data.label`", labels[0].name);
        ensure!(
            seen.len() <= MOST_CLASSES,
            "it has {} classes, over the limit of {MOST_CLASSES}; check `data.label`",
            seen.len()
        );
        // Single letters in both cases are classes of their own in data such as EMNIST.
        let mut spellings = HashMap::new();
        for name in seen.iter().filter(|name| name.chars().count() > 1) {
            if let Some(twin) = spellings.insert(name.to_lowercase(), name) {
                bail!(
                    "the labels `{twin}` and `{name}` differ only in case; spell them alike, or list both in `data.labels`"
                );
            }
        }
        let mut names: Vec<String> = seen.into_iter().cloned().collect();
        let as_number = |name: &str| name.parse::<f64>().ok().filter(|number| number.is_finite());
        if names.iter().all(|name| as_number(name).is_some()) {
            names.sort_by(|a, b| as_number(a).partial_cmp(&as_number(b)).expect("the numbers are finite"));
        }
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(labeller: &mut Labeller, labels: &str) -> Result<Vec<u32>> {
        let labels: Vec<Label> =
            labels.split(',').zip(1..).map(|(text, line)| Label::new(text, Line::from(line))).collect();
        labeller.number(&labels, &mut Remarks::default())
    }

    fn names(list: &str) -> Vec<String> {
        list.split(',').map(String::from).collect()
    }

    #[test]
    fn numbers_sort_as_numbers_and_names_as_text() {
        assert_eq!(number(&mut Labeller::new(None, vec![], false), "10, 2,2.0,-1").unwrap(), [2, 1, 1, 0]);
        assert_eq!(number(&mut Labeller::new(None, vec![], false), "b,10,2").unwrap(), [2, 0, 1]);
        assert_eq!(number(&mut Labeller::new(None, vec![], false), "true,true").unwrap(), [1, 1]);
    }

    #[test]
    fn two_spellings_of_a_class_are_refused() {
        assert!(
            number(&mut Labeller::new(None, vec![], false), "Good,bad,good")
                .unwrap_err()
                .to_string()
                .contains("`Good` and `good`")
        );
        assert_eq!(number(&mut Labeller::new(None, vec![], false), "a,A").unwrap(), [1, 0]);
    }

    #[test]
    fn a_models_own_order_is_kept_when_it_covers_the_data() {
        assert_eq!(number(&mut Labeller::new(None, names("c,b,a"), false), "a,b").unwrap(), [2, 1]);
        assert_eq!(number(&mut Labeller::new(None, names("c,b"), false), "a,b").unwrap(), [0, 1]);
    }

    #[test]
    fn given_names_set_the_order_and_may_stand_for_numbers() {
        let given = [Name("bad".into()), Name("awful".into())];
        assert_eq!(number(&mut Labeller::new(Some(&given), vec![], false), "awful,bad,1").unwrap(), [1, 0, 1]);
        let error = number(&mut Labeller::new(Some(&given), vec![], false), "1,2").unwrap_err();
        assert_eq!(error.to_string(), "line 2: the label `2` is not in `data.labels`; add it there");
    }

    #[test]
    fn a_test_label_that_training_lacks_gets_no_output() {
        let mut labeller = Labeller::new(None, vec![], false);
        number(&mut labeller, "x,z").unwrap();
        assert_eq!(number(&mut labeller, "y,z").unwrap(), [2, 1]);
        assert!(number(&mut labeller, "0,1").unwrap_err().to_string().starts_with("none of its labels"));
        assert_eq!(labeller.finish().predictable(), ["x", "z"]);
    }
}
