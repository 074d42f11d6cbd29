//! CSV and TSV.

use anyhow::{Context, Result, bail};
use csv::{ReaderBuilder, StringRecord};

use super::Lines;
use crate::data::{Line, Remarks, Row, Table};

/// How far down a header may be, and how many rows show the delimiter.
const OPENING_ROWS: usize = 20;

/// `columns` names the columns of a file that has no header.
pub fn parse(text: &str, usual_delimiter: u8, columns: Option<Vec<String>>, remarks: &mut Remarks) -> Result<Table> {
    let delimiter = if usual_delimiter == b',' { delimiter_of(text) } else { usual_delimiter };
    // GLUE's TSV files never quote, and pandas' do. Quotes mean quoting only if they do so throughout the file.
    let quoting = match broken_quote(text, delimiter) {
        None => delimiter != b'\t' || !quoting_would_join_rows(text),
        Some(_) if delimiter == b'\t' => false,
        Some(offset) => bail!(
            "line {}: a quoted field does not end at its closing quote; write a quote inside a field as \"\"",
            Lines::of(text).at(offset)
        ),
    };
    let mut lines = Lines::of(text);
    let mut records = Vec::new();
    for record in reader(text, delimiter, quoting).into_records() {
        let record = record?;
        if filled(&record) > 0 {
            records.push((lines.at(record.position().map_or(0, |position| position.byte() as usize)), record));
        }
    }
    let mut records = records.into_iter();
    let columns = match columns {
        Some(columns) => columns,
        None => {
            let titles = titles_in(records.as_slice());
            records
                .by_ref()
                .take(titles)
                .for_each(|(line, _)| remarks.add("lines skipped above the header", Line::from(line)));
            match records.as_slice().first().filter(|(_, first)| is_numeric_row(first)) {
                Some((_, first)) => (1..=first.len()).map(|number| number.to_string()).collect(),
                None => records.next().context("it is empty")?.1.iter().map(|name| name.trim().to_owned()).collect(),
            }
        }
    };
    let named = columns.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    // Files that were joined end to end repeat their header, as does one whose columns the user named too.
    let has_names = columns.iter().any(|name| name.parse::<f64>().is_err());
    let is_header =
        |record: &StringRecord| record.iter().zip(&columns).all(|(cell, name)| cell.trim().eq_ignore_ascii_case(name));
    let (headers, records): (Vec<_>, Vec<_>) =
        records.partition(|(_, record)| has_names && record.len() >= named && is_header(record));
    headers
        .iter()
        .for_each(|(line, _)| remarks.add("rows skipped for repeating the columns' names", Line::from(*line)));
    let row = |(line, record): (usize, StringRecord)| {
        if record.len() < named || record.iter().skip(named).any(|cell| !cell.trim().is_empty()) {
            let (found, delimiter) = (record.len(), char::from(delimiter));
            bail!(
                "line {line}: expected {named} fields, found {found}; put quotes around text that holds {delimiter:?} or a line break"
            );
        }
        Ok(Row { line: line.into(), cells: record.iter().take(named).map(Into::into).collect() })
    };
    let rows = records.into_iter().map(row).collect::<Result<_>>()?;
    Ok(Table::new(columns, rows))
}

fn reader(text: &str, delimiter: u8, quoting: bool) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .quoting(quoting)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

/// Whether it is numbers, but for a label at most. Whole numbers that rise are names, such as pandas' own or years.
fn is_numeric_row(record: &StringRecord) -> bool {
    let numbers = Vec::from_iter(record.iter().filter_map(|cell| cell.trim().replace(',', ".").parse::<f64>().ok()));
    let are_names = numbers.iter().all(|number| number.fract() == 0.0) && numbers.is_sorted_by(|a, b| a < b);
    record.len() > 2 && numbers.len() + 1 >= filled(record) && !are_names
}

fn filled(record: &StringRecord) -> usize {
    record.iter().filter(|cell| !cell.trim().is_empty()).count()
}

/// The number of one-cell rows above the header, in a file whose rows mostly fill several cells.
fn titles_in(records: &[(usize, StringRecord)]) -> usize {
    let wide: Vec<bool> = records.iter().take(OPENING_ROWS).map(|(_, record)| filled(record) > 1).collect();
    let first = wide.iter().position(|&wide| wide).unwrap_or(0);
    let mostly_wide = wide[first..].iter().filter(|&&wide| wide).count() * 2 > wide.len() - first;
    if mostly_wide && wide.len() > first + 1 { first } else { 0 }
}

/// The delimiter that cuts the most opening rows to one width. Commas in the text of a file with another delimiter
/// give rows of many widths.
fn delimiter_of(text: &str) -> u8 {
    let rows_of_one_width = |delimiter: &u8| {
        let records = reader(text, *delimiter, true).into_records().take(OPENING_ROWS).flatten();
        let widths: Vec<usize> = records.map(|record| record.len()).filter(|&width| width > 1).collect();
        let agreeing = widths.iter().map(|width| widths.iter().filter(|other| *other == width).count()).max();
        // A stray semicolon in a file of one column is no delimiter.
        agreeing
            .filter(|&rows| rows * 2 >= text.lines().take(OPENING_ROWS).filter(|line| !line.is_empty()).count().min(4))
    };
    [b'\t', b';', b','].into_iter().max_by_key(rows_of_one_width).expect("there are candidates")
}

/// Whether each line is a whole row as it stands, while a quote in one happens to be closed by a quote in a later one.
fn quoting_would_join_rows(text: &str) -> bool {
    let tabs: Vec<usize> =
        text.lines().filter(|line| !line.is_empty()).map(|line| line.matches('\t').count()).collect();
    tabs.iter().all(|&count| count > 0 && count == tabs[0])
        && reader(text, b'\t', true).into_records().count() < tabs.len()
}

/// Where the first field starts that opens a quote and does not end by closing it. The `csv` crate would silently take
/// the following rows into such a field.
fn broken_quote(text: &str, delimiter: u8) -> Option<usize> {
    let (bytes, mut start) = (text.as_bytes(), 0);
    let ends_field = |byte: &u8| *byte == delimiter || *byte == b'\n';
    while start < bytes.len() {
        let mut end = start;
        while bytes.get(end) == Some(&b'"') {
            let Some(length) = bytes[end + 1..].iter().position(|&byte| byte == b'"') else { return Some(start) };
            end += length + 2;
        }
        let rest = bytes[end..].iter().position(ends_field).unwrap_or(bytes.len() - end);
        if end > start && !bytes[end..end + rest].trim_ascii().is_empty() {
            return Some(start);
        }
        start = end + rest + 1;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The header, then each row after its line number.
    fn read(text: &str, delimiter: u8) -> Result<Vec<String>> {
        let table = parse(text, delimiter, None, &mut Remarks::default())?;
        let cells = |row: &Row| row.cells.iter().map(|cell| cell.as_str().unwrap()).collect::<Vec<_>>().join("|");
        let rows = table.rows.iter().map(|row| format!("{} {}", row.line.number, cells(row)));
        Ok([table.columns.join("|")].into_iter().chain(rows).collect())
    }

    #[test]
    fn quoted_fields_hold_delimiters_quotes_and_line_breaks() {
        let rows = read("a,b\n\"x,\"\"y\"\"\nz\",1\n\n,\nw,2", b',').unwrap();
        assert_eq!(rows, ["a|b", "2 x,\"y\"\nz|1", "6 w|2"]);
    }

    #[test]
    fn a_spreadsheets_semicolons_and_title_are_understood() {
        let rows = read("Survey, 2026;\n;\ntext; label\na, b, c;1\nd, e;2\n", b',').unwrap();
        assert_eq!(rows, ["text|label", "4 a, b, c|1", "5 d, e|2"]);
    }

    #[test]
    fn tsv_quotes_are_text_unless_the_whole_file_quotes() {
        assert_eq!(
            read("a\tb\n\"so\" he said\t1\n\"x\"\t2\n", b'\t').unwrap()[1..],
            ["2 \"so\" he said|1", "3 \"x\"|2"]
        );
        assert_eq!(read("a\tb\n\"\"\"so\"\" he said\"\t1\n", b'\t').unwrap()[1], "2 \"so\" he said|1");
    }

    #[test]
    fn two_bare_quotes_do_not_join_rows() {
        assert_eq!(read("a\tb\n\"fine\t1\nat 15\"\t2\n", b'\t').unwrap()[1..], ["2 \"fine|1", "3 at 15\"|2"]);
        assert_eq!(read("a\tb\n\"two\nlines\"\t1\n", b'\t').unwrap()[1..], ["2 two\nlines|1"]);
    }

    #[test]
    fn a_repeated_header_is_no_row() {
        assert_eq!(read("a,b\nx,1\nA,B\ny,2\n", b',').unwrap()[1..], ["2 x|1", "4 y|2"]);
    }

    #[test]
    fn an_open_quote_or_a_stray_comma_is_an_error_with_its_line() {
        assert!(read("a,b\n1,x\n2,\"y\n3,z\n", b',').unwrap_err().to_string().starts_with("line 3: a quoted field"));
        assert!(read("a,b\n1,x\n2,y,z\n3,w\n", b',').unwrap_err().to_string().starts_with("line 3: expected 2 fields"));
    }
}
