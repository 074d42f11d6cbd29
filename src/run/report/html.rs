//! A page that is one file, and needs no network.

use anyhow::Result;
use minijinja::value::Serde;
use serde::Serialize;

use super::table::Table;

#[derive(Serialize)]
pub struct Page {
    title: String,
    status: String,
    sections: Vec<Section>,
}

#[derive(Default, Serialize)]
pub struct Section {
    heading: String,
    note: String,
    /// Each is an SVG of ours.
    figures: Vec<String>,
    table: Table,
    pub listing: String,
}

impl Page {
    pub fn new(title: &str, status: String) -> Self {
        Self { title: title.to_owned(), status, sections: Vec::new() }
    }

    /// One that stays empty is not shown.
    pub fn section(&mut self, heading: &str, note: &str) -> &mut Section {
        self.sections.push_mut(Section { heading: heading.to_owned(), note: note.to_owned(), ..Section::default() })
    }

    pub fn render(&self) -> Result<String> {
        // The name turns escaping on.
        Ok(minijinja::Environment::new().render_named_str("page.html", include_str!("page.html"), Serde(self))?)
    }
}

impl Section {
    pub fn figures(&mut self, figures: impl IntoIterator<Item = String>) -> &mut Self {
        self.figures.extend(figures);
        self
    }

    pub fn table(&mut self, table: Table) {
        self.table = table;
    }
}
