//! Counts of the rows of one file that were cut or left out, so that nothing is lost silently.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Remarks {
    /// For each remark: how many rows, and the line of the first.
    counts: BTreeMap<String, (usize, Option<usize>)>,
}

impl Remarks {
    /// `what` is a plural phrase, such as "rows left out for having no label".
    pub fn add(&mut self, what: impl Into<String>, line: impl Into<Option<usize>>) {
        self.counts.entry(what.into()).or_insert((0, line.into())).0 += 1;
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.counts.iter().map(|(what, (count, line))| {
            let place = line.map(|line| format!(" (first at line {line})")).unwrap_or_default();
            format!("{what}: {count}{place}")
        })
    }
}
