//! The page of one run.

use anyhow::Result;

use super::charts;
use super::history::{History, Series};
use super::html::Page;
use super::plot::{Axis, Curve, Style, figure, lines};
use super::table::Table;
use crate::activity::{Phase, Times};
use crate::run::summary::Summary;

const SPLITS: [&str; 3] = ["test_", "validation_", "train_"];

/// So that a curve looks the same in every plot. Those from 10 on are dashed.
const STYLES: [(&str, usize); 8] = [
    ("train", 0),
    ("test", 1),
    ("validation", 2),
    ("client mean", 3),
    ("client worst tenth", 13),
    ("personal mean", 4),
    ("personal worst tenth", 14),
    ("down", 11),
];

pub fn page(run: &History) -> Result<String> {
    let name = std::path::absolute(&run.folder)?;
    let name = name.iter().skip(name.iter().count().saturating_sub(2)).collect::<std::path::PathBuf>();
    let (mut page, summary) = (Page::new(&name.to_string_lossy(), format!("State: {}", run.status())), &run.summary);

    let scores = Vec::from_iter(run.metrics.iter().filter(|(name, _)| quantity_of(name).is_some()));
    let (mut last, lasts) = (Table::default(), || scores.iter().filter_map(|(_, series)| series.last_key_value()));
    if !scores.is_empty() {
        last.add_column("metric", true, scores.iter().map(|(name, _)| name.replace('_', " ")).collect());
        last.add_column("last value", false, lasts().map(|(_, value)| figure(*value)).collect());
        last.add_column("at round", false, lasts().map(|(round, _)| round.to_string()).collect());
    }
    page.section("Curves", "").figures(curves(run)?).table(last);

    let clients = summary.sizes.len();
    let sample = if summary.labels.len() < clients {
        format!(" It shows {} of the {clients} clients.", summary.labels.len())
    } else {
        String::new()
    };
    let note = format!(
        "The heat map has each class's share of a client's labels, from white for none to dark blue for the largest.{sample}"
    );
    page.section("Partition", if summary.labels.is_empty() { "" } else { &note })
        .figures(charts::labels(summary)?)
        .figures(charts::sizes(&summary.sizes)?);

    let traffic = [("up", run.running_sum(&["bytes_up"])), ("down", run.running_sum(&["bytes_down"]))];
    let plots = [
        plot(Axis::Bytes, traffic.iter().map(|(name, series)| (*name, series)))?,
        plot(Axis::Plain("seconds a round"), run.series("seconds").map(|series| ("", series)))?,
    ];
    page.section("Traffic and time", "The traffic is what real clients would have sent and received so far.")
        .figures(plots.into_iter().flatten());

    let times = times_by_rank(summary);
    let note = format!("Seconds, over the run's {} job(s). Hosts and devices are the last job's.", summary.jobs.len());
    page.section("Ranks", &note).figures(charts::times(&times)?).table(ranks(summary, &times));
    page.section("Experiment", "").listing = serde_yaml::to_string(&run.experiment)?;
    page.section("Versions", "").listing =
        summary.versions.iter().map(|(name, version)| format!("{name}: {version}\n")).collect();
    page.render()
}

/// What a metric measures, and whose it is.
fn quantity_of(name: &str) -> Option<(&str, &str)> {
    let of_clients = || {
        name.strip_suffix("_mean")
            .or(name.strip_suffix("_worst_tenth"))?
            .split_once('_')
            .map(|(_, quantity)| (quantity, name))
    };
    let of_split = SPLITS.iter().find_map(|split| Some((name.strip_prefix(split)?, split.trim_end_matches('_'))));
    of_split.or_else(of_clients).or(["epsilon", "lr"].contains(&name).then_some((name, "")))
}

/// A plot for each quantity.
fn curves(run: &History) -> Result<Vec<String>> {
    let named = Vec::from_iter(run.metrics.iter().filter_map(|(name, series)| Some((quantity_of(name)?, series))));
    let firsts = named
        .iter()
        .enumerate()
        .filter(|(place, ((quantity, _), _))| named[..*place].iter().all(|((other, _), _)| other != quantity));
    let of_quantity = |(_, ((quantity, _), _)): (usize, &((&str, &str), &Series))| {
        let own = named.iter().filter(|((other, _), _)| other == quantity);
        let own = Vec::from_iter(
            own.map(|((_, whose), series)| (whose.replace(&format!("_{quantity}"), "").replace('_', " "), *series)),
        );
        plot(Axis::Plain(&quantity.replace('_', " ")), own.iter().map(|(whose, series)| (&**whose, *series)))
            .transpose()
    };
    firsts.filter_map(of_quantity).collect()
}

fn plot<'a>(axis: Axis, series: impl IntoIterator<Item = (&'a str, &'a Series)>) -> Result<Option<String>> {
    let curve = |(place, (label, series)): (usize, (&str, &Series))| Curve {
        label: Some(label.to_owned()).filter(|label| !label.is_empty()),
        style: STYLES
            .iter()
            .find(|(known, _)| *known == label)
            .map_or(Style::nth(place), |(_, number)| Style::nth(*number)),
        points: series.iter().map(|(&round, &value)| [round as f64, value, 0.0]).collect(),
        has_diverged: false,
    };
    let curves = Vec::from_iter(series.into_iter().enumerate().map(curve));
    curves
        .iter()
        .flat_map(|curve| &curve.points)
        .any(|point| point[1] != 0.0)
        .then(|| lines(Axis::Count("round"), axis, &curves))
        .transpose()
}

fn times_by_rank(summary: &Summary) -> Vec<Times> {
    let mut sums = vec![Times::default(); summary.jobs.iter().map(Vec::len).max().unwrap_or(0)];
    for (rank, own) in summary.jobs.iter().flat_map(|job| job.iter().enumerate()) {
        sums[rank].iter_mut().zip(own.seconds).for_each(|(sum, seconds)| *sum += seconds);
    }
    sums
}

fn ranks(summary: &Summary, times: &[Times]) -> Table {
    let mut table = Table::default();
    let Some(last) = summary.jobs.last() else { return table };
    let each =
        |cell: &dyn Fn(usize) -> Option<String>| (0..times.len()).map(|rank| cell(rank).unwrap_or_default()).collect();
    table.add_column("rank", false, each(&|rank| Some(rank.to_string())));
    table.add_column("host", true, each(&|rank| Some(last.get(rank)?.host.clone())));
    table.add_column("device", true, each(&|rank| Some(last.get(rank)?.device.clone())));
    table.add_column("threads", false, each(&|rank| Some(last.get(rank)?.threads.to_string())));
    Phase::NAMES.iter().enumerate().for_each(|(phase, name)| {
        table.add_column(name, false, each(&|rank| Some(format!("{:.2}", times[rank][phase]))))
    });
    table
}
