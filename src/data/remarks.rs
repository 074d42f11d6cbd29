//! Counts of the rows of one file that were cut or left out, so that nothing is lost silently.

use std::collections::BTreeMap;

use super::line::Line;

#[derive(Default)]
pub struct Remarks {
    /// For each remark: how many rows, and the line of the first.
    counts: BTreeMap<String, (usize, Option<Line>)>,
    /// The file of a folder that is being read.
    pub(super) file: Option<&'static str>,
}

impl Remarks {
    /// `what` is a plural phrase, such as "rows left out for having no label".
    pub fn add(&mut self, what: impl Into<String>, line: impl Into<Option<Line>>) {
        let line = line.into().map(|line| Line { file: line.file.or(self.file), ..line });
        self.counts.entry(what.into()).or_insert((0, line)).0 += 1;
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.counts.iter().map(|(what, (count, line))| {
            let place = line.map(|line| format!(" (first at {line})")).unwrap_or_default();
            format!("{what}: {count}{place}")
        })
    }
}
