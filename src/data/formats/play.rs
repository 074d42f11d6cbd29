//! A play: speeches with empty lines between them, each of which starts with its speaker and a colon on a line.

use anyhow::{Context, Result};

use crate::data::{Row, Table};

/// A name in capitals needs no empty line before it. A paragraph that names no speaker goes on with the speech before it.
pub fn parse(text: &str) -> Result<Table> {
    let (mut speeches, mut follows_gap) = (Vec::<(usize, &str, Vec<&str>)>::new(), true);
    for (number, line) in (1..).zip(text.lines().map(str::trim_end)) {
        match line
            .strip_suffix(':')
            .filter(|name| follows_gap || name.contains(char::is_uppercase) && !name.contains(char::is_lowercase))
        {
            Some(speaker) => speeches.push((number, speaker.trim(), Vec::new())),
            None if line.is_empty() => {}
            None => speeches
                .last_mut()
                .with_context(|| {
                    format!("line {number}: a play starts with a speaker's name and a colon, on a line of their own")
                })?
                .2
                .push(line),
        }
        follows_gap = line.is_empty();
    }
    let row = |(line, speaker, lines): (usize, &str, Vec<&str>)| Row {
        line: line.into(),
        cells: vec![speaker.into(), lines.join("\n").into()],
    };
    Ok(Table::new(["speaker", "text"], speeches.into_iter().map(row).collect()))
}
#[cfg(test)]
mod tests {
    #[test]
    fn a_paragraphs_first_line_or_capitals_name_a_speaker() {
        let table = super::parse("\nOLD MAN: \nHear this:\nit rains.\n \nAnd snows.\n\n\nAll:\nBOY:\nYes").unwrap();
        let speeches = table
            .rows
            .iter()
            .map(|row| (row.line.number, [0, 1].map(|column| table.text(row, column).unwrap().into_owned()).join("|")));
        assert_eq!(
            Vec::from_iter(speeches),
            [(2, "OLD MAN|Hear this:\nit rains.\nAnd snows."), (9, "All|"), (10, "BOY|Yes")]
                .map(|(line, text)| (line, text.to_owned()))
        );
        assert!(super::parse("Act one\n\nBOY:\nYes").unwrap_err().to_string().starts_with("line 1"));
    }
}
