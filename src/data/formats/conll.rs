//! CoNLL: a word and its tags on each line, and an empty line between sentences.
//!
//! A sentence becomes a row whose cells are lists. The first column is `tokens`, the last `tags`, and those between go
//! by their number from 1.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::data::{Row, Table};

/// No text holds this.
const SKIPPED: &str = "\0";
const HEADER_WORDS: [&str; 4] = ["word", "words", "token", "tokens"];
const HEADER_TAGS: [&str; 7] = ["tag", "tags", "label", "labels", "ner", "ner_tags", "pos"];

/// Tagged words are saved as `.tsv` both ways: with a word on each line, or with a sentence and all its tags.
pub fn has_a_word_a_line(text: &str) -> bool {
    text.lines()
        .filter(|line| !line.starts_with('#'))
        .all(|line| fields_of(line).last().is_none_or(|tags| !tags.contains(' ')))
}

pub fn parse(text: &str, columns: Option<Vec<String>>) -> Result<Table> {
    let mut sentences: Vec<(usize, Vec<Vec<&str>>)> = Vec::new();
    let (mut width, mut open) = (columns.as_ref().map(Vec::len), false);
    for (content, line) in text.lines().zip(1..) {
        let fields = fields_of(content);
        if fields.is_empty() || fields[0] == "-DOCSTART-" {
            open = false;
        } else if content == SKIPPED || sentences.is_empty() && is_header(&fields) {
            continue;
        } else if open || !is_comment(content, &fields, width) {
            let expected = *width.get_or_insert(fields.len().max(2));
            let found = fields.len();
            ensure!(found == expected, "line {line}: expected {expected} fields (a word and its tags), found {found}");
            if !std::mem::replace(&mut open, true) {
                sentences.push((line, Vec::new()));
            }
            sentences.last_mut().expect("a sentence is open").1.push(fields);
        }
    }
    let Some(width) = width.filter(|_| !sentences.is_empty()) else { bail!("it has no sentences") };
    let counts_up = |words: &[Vec<&str>]| {
        words
            .windows(2)
            .all(|pair| pair[0][0].parse().is_ok_and(|number: u32| pair[1][0].parse() == Ok(u64::from(number) + 1)))
    };
    let long = || sentences.iter().map(|(_, words)| words).filter(|words| words.len() > 1);
    if columns.is_none() && width > 2 && long().filter(|words| counts_up(words)).count() * 2 > long().count() {
        bail!("its first column numbers the words; name the columns in `data.columns`, such as [id, tokens, tags]");
    }
    let name = |column| match column {
        1 => "tokens".to_owned(),
        _ if column == width => "tags".to_owned(),
        _ => column.to_string(),
    };
    let row = |(line, words): (usize, Vec<Vec<&str>>)| {
        let list = |column: usize| words.iter().map(|fields| fields[column]).collect::<Value>().into();
        Row { line: line.into(), cells: (0..width).map(list).collect() }
    };
    Ok(Table::new(columns.unwrap_or_else(|| (1..=width).map(name).collect()), sentences.into_iter().map(row).collect()))
}

/// CoNLL-U. Its comments, its ranges of words such as `1-2` and its empty nodes such as `8.1` are no words.
pub fn parse_universal(text: &str) -> Result<Table> {
    const COLUMNS: [&str; 10] = ["id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"];
    let is_word = |line: &str| {
        !line.starts_with('#') && !line.split(['\t', ' ']).next().is_some_and(|id| id.contains(['-', '.']))
    };
    // The others stay as comments, so that lines keep their numbers.
    let words = Vec::from_iter(text.lines().map(|line| if is_word(line) { line } else { SKIPPED })).join("\n");
    parse(&words, Some(COLUMNS.map(String::from).into()))
}

/// Where there are tabs, a word may hold spaces.
fn fields_of(line: &str) -> Vec<&str> {
    let line = line.trim_ascii();
    let separator = if line.contains('\t') { '\t' } else { ' ' };
    line.split(separator).map(str::trim_ascii).filter(|field| !field.is_empty()).collect()
}

fn is_header(fields: &[&str]) -> bool {
    let is_among = |field: &str, names: &[&str]| names.contains(&&*field.to_lowercase());
    is_among(fields[0], &HEADER_WORDS) && is_among(fields[fields.len() - 1], &HEADER_TAGS)
}

/// A sentence may also start with the word `#`, whose line then has the usual fields.
fn is_comment(line: &str, fields: &[&str], width: Option<usize>) -> bool {
    line.starts_with("# ") && (line.contains(" = ") || width.is_some_and(|width| width != fields.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sentences_end_at_blank_lines_and_document_marks() {
        let table =
            parse("# id = 1\nEU NNP I-ORG\nsaid  VBD O\n\t\n-DOCSTART- -X- O\n\n# # O\n5\tCD\tO", None).unwrap();
        assert_eq!(table.columns, ["tokens", "2", "tags"]);
        assert_eq!(table.rows.iter().map(|row| row.line.number).collect::<Vec<_>>(), [2, 7]);
        assert_eq!(table.list(&table.rows[0], 2).unwrap(), ["I-ORG", "O"]);
        assert_eq!(table.list(&table.rows[1], 0).unwrap(), ["#", "5"]);
    }

    #[test]
    fn a_header_is_no_word_and_numbers_are_not_taken_for_words() {
        let table = parse("Word\tTag\na\tO\n", None).unwrap();
        assert_eq!(table.list(&table.rows[0], 0).unwrap(), ["a"]);
        assert!(parse("1 a O\n2 b O\n", None).unwrap_err().to_string().contains("numbers the words"));
    }

    #[test]
    fn a_word_without_its_tag_is_an_error() {
        assert!(parse("a O\nb\n", None).unwrap_err().to_string().starts_with("line 2: expected 2 fields"));
    }
}
