//! Where a row is, for messages.

use std::fmt::{self, Display};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    /// From 1.
    pub number: usize,
    /// Present if the data is a folder of files.
    pub file: Option<&'static str>,
    /// Whether the file has no lines, and the number is a row's.
    pub is_row: bool,
}

impl Line {
    pub fn of_row(number: usize) -> Self {
        Self { number, file: None, is_row: true }
    }
}

impl From<usize> for Line {
    fn from(number: usize) -> Self {
        Self { number, file: None, is_row: false }
    }
}

impl Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", if self.is_row { "row" } else { "line" }, self.number)?;
        self.file.map_or(Ok(()), |file| write!(formatter, " of {file}"))
    }
}
