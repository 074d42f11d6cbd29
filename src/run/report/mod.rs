//! Reports: a page for one run, and a comparison of many.

mod charts;
mod comparison;
mod groups;
mod history;
mod html;
mod plot;
mod single;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use self::comparison::Comparison;
use self::history::History;
pub(super) use self::history::{PLANNED, Planned};
use super::durable;
use super::folder::METRICS;
use crate::settings::unknown;

pub const PAGE: &str = "report.html";

#[derive(Clone, Default, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// What to compare, such as accuracy or train_loss [default: the task's first test metric]
    #[arg(long, value_name = "NAME")]
    metric: Option<String>,
    /// The round of the table [default: the last that all finished runs have scored]
    #[arg(long)]
    round: Option<usize>,
    /// Add the rounds and bytes that it takes to reach this score
    #[arg(long, value_name = "SCORE", allow_negative_numbers = true)]
    target: Option<f64>,
}

impl Options {
    /// Finds a misspelt metric before any run has one. `own` are the task's.
    pub(super) fn check(&self, own: &[&str]) -> Result<()> {
        let known = [own, &["loss", "epsilon", "seconds"]].concat();
        match self.metric.as_ref().filter(|metric| !known.iter().any(|name| metric.contains(name))) {
            Some(metric) => bail!("`report.metric`: {}", unknown("metric", metric, &known)),
            None => Ok(()),
        }
    }
}

/// Writes a run's own page. No run is lost for that.
pub(super) fn write_page(run: &Path) {
    if let Err(error) =
        History::read(run).and_then(|history| durable::publish(&run.join(PAGE), &single::page(&history)?))
    {
        log::warn!("no report was written: {error:#}");
    }
}

/// Compares all the runs in these folders, and writes the files to `output`. It gives the table as text.
pub fn compare(folders: &[PathBuf], options: &Options, output: &Path) -> Result<String> {
    // A page that has a run's metrics beside it is that run's own.
    let is_ours = std::fs::read_to_string(output.join(PAGE)).is_ok_and(|page| page.contains("· fedmpi</title>"))
        && !output.join(METRICS).exists();
    let is_draft = |entry: std::io::Result<std::fs::DirEntry>| {
        entry.is_ok_and(|entry| entry.file_name().to_string_lossy().starts_with('.'))
    };
    ensure!(
        is_ours || output.read_dir().map_or(!output.exists(), |mut entries| entries.all(is_draft)),
        "{} holds other files; choose another --output",
        output.display()
    );
    let runs = History::find(folders)?;
    if let [only] = &runs[..] {
        write_page(&only.folder);
    }
    let comparison = Comparison::new(runs, options)?;
    let (table, plots) = (comparison.table(), comparison.plots()?);
    let files = [
        (PAGE, comparison.page(&table, &plots)?),
        ("table.csv", comparison.csv()?),
        ("table.md", table.markdown()),
        ("table.tex", table.latex()),
    ];
    files.iter().try_for_each(|(name, text)| durable::publish(&output.join(name), text))?;
    for (axis, svg) in plots {
        let path = output.join(format!("{axis}.svg"));
        svg.map_or_else(|| Ok(durable::remove(&path)?), |svg| durable::publish(&path, &svg))?;
    }
    Ok(table.text())
}
