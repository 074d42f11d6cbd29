//! A table of text, in each format that it is shown in. Users' text stays text in all of them.

use serde::Serialize;

#[derive(Clone, Default, Serialize)]
pub struct Table {
    /// By column: whether it is text, and so set on the left.
    is_text: Vec<bool>,
    /// The header comes first.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn add_column(&mut self, name: &str, is_text: bool, cells: Vec<String>) {
        self.is_text.push(is_text);
        self.rows.resize(cells.len() + 1, Vec::new());
        self.rows
            .iter_mut()
            .zip([name.to_owned()].into_iter().chain(cells))
            .for_each(|(row, cell)| row.push(printable(&cell)));
    }

    pub fn text(&self) -> String {
        let widths = Vec::from_iter(
            (0..self.is_text.len())
                .map(|column| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)),
        );
        let padded = |((cell, &width), &is_text): ((&String, &usize), &bool)| {
            if is_text { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        };
        Vec::from_iter(
            self.rows
                .iter()
                .map(|row| Vec::from_iter(row.iter().zip(&widths).zip(&self.is_text).map(padded)).join("  ")),
        )
        .join("\n")
    }

    pub fn markdown(&self) -> String {
        let escape =
            |letter: char| if r"\`*_[]<>|&~$@:".contains(letter) { format!("\\{letter}") } else { letter.into() };
        let rule = String::from_iter(self.is_text.iter().map(|&is_text| if is_text { "|---" } else { "|--:" }));
        let lines = self.lines(escape, " | ", |cells| format!("| {cells} |\n"));
        format!("{}{rule}|\n{}", lines[0], lines[1..].concat())
    }

    /// It needs the package booktabs.
    pub fn latex(&self) -> String {
        let escape = |letter: char| match letter {
            '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{letter}"),
            '[' | ']' | '*' => format!("{{{letter}}}"),
            _ => {
                let named = [
                    ('\\', "backslash"),
                    ('~', "asciitilde"),
                    ('^', "asciicircum"),
                    ('<', "less"),
                    ('>', "greater"),
                    ('|', "bar"),
                    ('±', "pm"),
                    ('–', "endash"),
                ];
                named
                    .iter()
                    .find(|(known, _)| *known == letter)
                    .map_or(letter.into(), |(_, name)| format!("\\text{name}{{}}"))
            }
        };
        let columns = String::from_iter(self.is_text.iter().map(|&is_text| if is_text { 'l' } else { 'r' }));
        let lines = self.lines(escape, " & ", |cells| format!("{cells} \\\\\n"));
        format!(
            "\\begin{{tabular}}{{{columns}}}\n\\toprule\n{}\\midrule\n{}\\bottomrule\n\\end{{tabular}}\n",
            lines[0],
            lines[1..].concat()
        )
    }

    fn lines(&self, escape: impl Fn(char) -> String, between: &str, line: fn(String) -> String) -> Vec<String> {
        let of_row = |row: &Vec<String>| {
            line(Vec::from_iter(row.iter().map(|cell| String::from_iter(cell.chars().map(&escape)))).join(between))
        };
        self.rows.iter().map(of_row).collect()
    }
}

/// On one line, and with nothing that a terminal would obey or XML refuse.
pub fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|letter| if letter.is_control() { letter.escape_default().collect() } else { vec![letter] })
        .collect()
}

/// A spreadsheet would take some texts for formulas.
pub fn as_spreadsheet_text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    format!("{}{}", if is_formula { "'" } else { "" }, printable(text))
}
