//! A field of a task: a column's name, or text with `{column}` placeholders.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, bail};

use super::cell::Cell;
use super::settings::Name;
use super::table::{Row, Table};

/// A field, bound to a table's columns.
pub struct Field<'a> {
    table: &'a Table,
    template: Template<usize>,
}

/// Literal text and placeholders, in order.
#[derive(Debug, PartialEq)]
struct Template<C>(Vec<(String, Option<C>)>);

/// A field's text for one row.
#[derive(Clone, Default)]
pub struct Filled {
    pub text: String,
    /// The bytes that came from the row and not from the template. Only these may be cut.
    pub spans: Vec<Range<usize>>,
}

impl Filled {
    /// Text that is all the row's.
    pub fn of(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { spans: std::iter::once(0..text.len()).collect(), text }
    }

    /// Without the spaces around each part that came from the row.
    pub fn trimmed(&self) -> Self {
        let (mut trimmed, mut end) = (Self::default(), 0);
        for span in &self.spans {
            trimmed.append(
                &self.text[std::mem::replace(&mut end, span.end)..span.start],
                &Self::of(self.text[span.clone()].trim()),
            );
        }
        trimmed.text.push_str(&self.text[end..]);
        trimmed
    }

    pub fn append(&mut self, literal: &str, other: &Self) {
        self.text.push_str(literal);
        let start = self.text.len();
        self.spans.extend(other.spans.iter().map(|span| start + span.start..start + span.end));
        self.text.push_str(&other.text);
    }

    pub fn is_blank(&self) -> bool {
        self.spans.iter().all(|span| self.text[span.clone()].trim().is_empty())
    }
}

impl<'a> Field<'a> {
    /// `key` is the setting under `data` that `source` came from.
    pub fn new(table: &'a Table, key: &str, Name(source): &Name) -> Result<Self> {
        let bind = || {
            let is_column = table.has(source) || !source.contains('{');
            let parts =
                if is_column { vec![(String::new(), Some(source.clone()))] } else { Template::parse(source)?.0 };
            let bound =
                |(text, name): (String, Option<String>)| Ok((text, name.map(|name| table.column(&name)).transpose()?));
            parts.into_iter().map(bound).collect::<Result<_>>()
        };
        Ok(Self { table, template: Template(bind().with_context(|| format!("`data.{key}`"))?) })
    }

    /// The same text for every row.
    pub fn literal(table: &'a Table, text: &str) -> Self {
        Self { table, template: Template(vec![(text.to_owned(), None)]) }
    }

    /// The columns that a field names.
    pub fn columns(Name(source): &Name) -> Result<Vec<String>> {
        let placeholders = || Ok(Template::parse(source)?.0.into_iter().filter_map(|(_, name)| name).collect());
        if source.contains('{') { placeholders() } else { Ok(vec![source.clone()]) }
    }

    pub fn fill(&self, row: &Row) -> Result<Filled> {
        self.fill_with(|column| self.table.text(row, column))
    }

    /// As [`Self::fill`], with nothing for a column that the row lacks.
    pub fn fill_if_there(&self, row: &Row) -> Result<Filled> {
        self.fill_with(
            |column| {
                if self.table.cell(row, column).is_ok() { self.table.text(row, column) } else { Ok("".into()) }
            },
        )
    }

    /// One text for each item, where a column holds a list such as a question's answers.
    pub fn fill_each(&self, row: &Row) -> Result<Vec<Filled>> {
        let mut columns = self.template.0.iter().filter_map(|(_, column)| *column);
        let Some(listing) = columns.find(|&column| self.table.holds_list(row, column)) else {
            return Ok(vec![self.fill(row)?]);
        };
        let with = |item: &Cow<str>| {
            self.fill_with(
                |column| if column == listing { Ok(item.to_string().into()) } else { self.table.text(row, column) },
            )
        };
        self.table.list(row, listing)?.iter().map(with).collect()
    }

    /// The row's cell, if the field is a column and no more.
    pub fn cell<'r>(&self, row: &'r Row) -> Option<&'r Cell> {
        match &self.template.0[..] {
            [(literal, Some(column))] if literal.is_empty() => row.cells.get(*column),
            _ => None,
        }
    }

    fn fill_with<'t>(&self, text: impl Fn(usize) -> Result<Cow<'t, str>>) -> Result<Filled> {
        let mut filled = Filled::default();
        for (literal, column) in &self.template.0 {
            filled.append(literal, &column.map(&text).transpose()?.map(Filled::of).unwrap_or_default());
        }
        Ok(filled)
    }
}

impl Template<String> {
    /// `{{` and `}}` stand for the braces themselves, as in Python.
    fn parse(mut rest: &str) -> Result<Self> {
        let (mut parts, mut literal) = (Vec::new(), String::new());
        while let Some(at) = rest.find(['{', '}']) {
            literal.push_str(&rest[..at]);
            let (brace, after) = rest[at..].split_at(1);
            if let Some(after) = after.strip_prefix(brace) {
                literal.push_str(brace);
                rest = after;
            } else if let ("{", Some((name, after))) = (brace, after.split_once('}')) {
                parts.push((std::mem::take(&mut literal), Some(name.to_owned())));
                rest = after;
            } else {
                bail!("a lone `{brace}`; write `{brace}{brace}` for the brace itself");
            }
        }
        if parts.is_empty() {
            bail!("the text has no {{column}} placeholder");
        }
        parts.push((literal + rest, None));
        Ok(Self(parts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(source: &str) -> Result<(String, Vec<Range<usize>>)> {
        let row = Row { line: 2.into(), cells: vec!["a {b}".into(), "7".into()] };
        let table = Table::new(["Title ", "b"], Vec::new());
        Field::new(&table, "text", &Name(source.into()))?.fill(&row).map(|filled| (filled.text, filled.spans))
    }

    #[test]
    fn placeholders_are_filled_once_and_braces_can_be_written() {
        assert_eq!(fill("{{{title}}} {b}!").unwrap(), ("{a {b}} 7!".into(), vec![1..6, 8..9]));
        assert_eq!(fill("title").unwrap().0, "a {b}");
    }

    #[test]
    fn mistakes_are_named() {
        assert!(format!("{:#}", fill("{titel}").unwrap_err()).contains("did you mean `Title `"));
        assert!(format!("{:#}", fill("{title} {").unwrap_err()).contains("a lone `{`"));
    }
}
