//! Groups of runs, compared by one metric.

use anyhow::{Context, Result, ensure};
use indicatif::DecimalBytes;

use super::Options;
use super::groups::{Group, Groups};
use super::history::{History, Series};
use super::html::Page;
use super::plot::{Axis, Curve, Style, figure, lines};
use super::table::{Table, as_spreadsheet_text};
use crate::run::saving::lower_is_better;
use crate::settings::unknown;

const BYTES: &[&str] = &["bytes_up", "bytes_down"];

pub struct Comparison {
    groups: Groups,
    metric: String,
    round: usize,
    target: Option<f64>,
}

/// Of some seeds.
#[derive(Clone, Copy)]
struct Spread {
    count: usize,
    mean: f64,
    /// The sample's, which one value does not have.
    deviation: Option<f64>,
}

/// A group's line of the table.
struct Figures {
    score: Option<Spread>,
    at_best_validation: Option<Spread>,
    /// Of the seeds that reached the target.
    rounds: Option<Spread>,
    bytes: Option<Spread>,
}

/// By the name of the horizontal axis. A plot is absent if no run has that axis.
pub type Plots = Vec<(&'static str, Option<String>)>;

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values = Vec::from_iter(values);
        let (count, mean) = (values.len(), values.iter().sum::<f64>() / values.len() as f64);
        let deviation = (count > 1)
            .then(|| (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1) as f64).sqrt());
        (count > 0).then_some(Self { count, mean, deviation })
    }

    fn text(self) -> String {
        let decimals = match self.mean.abs() {
            ..10.0 => 4,
            10.0..1e6 => 2,
            _ => return figure(self.mean),
        };
        self.deviation.map_or(format!("{:.decimals$}", self.mean), |deviation| {
            format!("{:.decimals$} ± {deviation:.decimals$}", self.mean)
        })
    }
}

impl Comparison {
    pub fn new(runs: Vec<History>, options: &Options) -> Result<Self> {
        let mut names = Vec::<&str>::new();
        runs.iter().flat_map(|run| &run.metrics).for_each(|(name, _)| {
            if !names.contains(&&**name) {
                names.push(name);
            }
        });
        let of_split = |split: &str| names.iter().filter(|name| name.starts_with(split)).take(2).last();
        let metric = match &options.metric {
            None => of_split("test_").or(of_split("validation_")).map_or("train_loss", |name| name).to_owned(),
            Some(given) => {
                let found = [format!("test_{given}"), format!("validation_{given}"), given.clone()]
                    .into_iter()
                    .find(|name| names.contains(&&**name) || names.is_empty());
                found.with_context(|| format!("--metric: {}", unknown("metric", given, &names)))?
            }
        };
        let sound = || runs.iter().filter(|run| !run.has_diverged());
        let any_finished = sound().any(History::is_finished);
        let counted = Vec::from_iter(
            sound().filter(|run| run.is_finished() || !any_finished).filter_map(|run| run.series(&metric)),
        );
        let is_common = |round: &&usize| counted.iter().all(|series| series.contains_key(round));
        let common = counted.first().map(|first| first.keys().rfind(is_common).copied());
        let round = options
            .round
            .or(common.unwrap_or(Some(0)))
            .with_context(|| format!("no round has `{metric}` in all runs; choose one with --round"))?;
        let is_scored = runs.iter().any(|run| run.series(&metric).is_some_and(|series| series.contains_key(&round)));
        ensure!(options.round.is_none() || is_scored, "--round: no run has `{metric}` at round {round}");
        Ok(Self { groups: Groups::new(runs), metric, round, target: options.target })
    }

    pub fn table(&self) -> Table {
        let figures = Vec::from_iter(self.groups.groups.iter().map(|group| (group, self.figures(group))));
        let mut table = Table::default();
        let mut column = |name: &str, is_text: bool, cell: &dyn Fn(&Group, &Figures) -> Option<String>| {
            let cells = Vec::from_iter(figures.iter().map(|(group, figures)| cell(group, figures)));
            if cells.iter().any(Option::is_some) {
                table.add_column(
                    name,
                    is_text,
                    cells.into_iter().map(|cell| cell.unwrap_or_else(|| "–".to_owned())).collect(),
                );
            }
        };
        self.groups.keys.iter().for_each(|key| column(key, true, &|group, _| Some(self.groups.value(group, key))));
        let (metric, of_all) =
            (self.metric.replace('_', " "), |spread: Spread, group: &Group| match group.runs.len() {
                planned if planned == spread.count => String::new(),
                planned => format!(" ({} of {planned})", spread.count),
            });
        column(&format!("{metric} at round {}", self.round), false, &|group, own| {
            own.score.map(|score| score.text() + &of_all(score, group))
        });
        column("at best validation", false, &|group, own| {
            own.at_best_validation.map(|score| score.text() + &of_all(score, group))
        });
        if let Some(target) = self.target {
            let rounds = |group: &Group, own: &Figures| {
                own.rounds.map(|rounds| format!("{:.1}{}", rounds.mean, of_all(rounds, group)))
            };
            column(&format!("rounds to {target}"), false, &|group, own| {
                rounds(group, own).or(Some("not reached".to_owned()))
            });
            column(&format!("bytes to {target}"), false, &|_, own| {
                own.bytes.map(|bytes| DecimalBytes(bytes.mean as u64).to_string())
            });
        }
        column("finished", false, &|group, _| {
            Some(format!("{} of {}", count(group, History::is_finished), group.runs.len()))
        });
        column("diverged", false, &|group, _| {
            Some(count(group, History::has_diverged)).filter(|&count| count > 0).map(|count| count.to_string())
        });
        table
    }

    /// With one number in each cell, unrounded.
    pub fn csv(&self) -> Result<String> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        let names = "metric round mean deviation seeds planned finished diverged best_validation_mean best_validation_deviation target seeds_at_target rounds_to_target bytes_to_target";
        writer.write_record(
            self.groups.keys.iter().map(|key| as_spreadsheet_text(key)).chain(names.split(' ').map(String::from)),
        )?;
        for group in &self.groups.groups {
            let Figures { score, at_best_validation: best, rounds, bytes } = self.figures(group);
            let (mean, deviation) =
                (|spread: Option<Spread>| Some(spread?.mean), |spread: Option<Spread>| spread?.deviation);
            let whole = |number: usize| Some(number as f64);
            let numbers = [
                [whole(self.round), mean(score), deviation(score), whole(score.map_or(0, |score| score.count))]
                    .to_vec(),
                [group.runs.len(), count(group, History::is_finished), count(group, History::has_diverged)]
                    .map(whole)
                    .to_vec(),
                [
                    mean(best),
                    deviation(best),
                    self.target,
                    self.target.and(whole(rounds.map_or(0, |rounds| rounds.count))),
                    mean(rounds),
                    mean(bytes),
                ]
                .to_vec(),
            ];
            let texts = self
                .groups
                .keys
                .iter()
                .map(|key| self.groups.value(group, key))
                .chain([self.metric.clone()])
                .map(|text| as_spreadsheet_text(&text));
            writer.write_record(texts.chain(
                numbers.concat().into_iter().map(|number| number.map(|number| number.to_string()).unwrap_or_default()),
            ))?;
        }
        Ok(String::from_utf8(writer.into_inner()?)?)
    }

    pub fn plots(&self) -> Result<Plots> {
        type Along = fn(&History) -> Series;
        let axes: [(_, _, Along); 4] = [
            ("rounds", Axis::Count("round"), |run| (1..=run.rounds).map(|round| (round, round as f64)).collect()),
            ("time", Axis::Seconds, |run| run.running_sum(&["seconds"])),
            ("bytes", Axis::Bytes, |run| run.running_sum(BYTES)),
            ("epsilon", Axis::Plain("epsilon"), |run| run.series("epsilon").cloned().unwrap_or_default()),
        ];
        let plot = |(name, axis, along)| {
            let curves = self.curves(along);
            let has_axis = curves.iter().flat_map(|curve| &curve.points).any(|point| point[0] > 0.0);
            Ok((name, has_axis.then(|| lines(axis, Axis::Plain(&self.metric.replace('_', " ")), &curves)).transpose()?))
        };
        axes.into_iter().map(plot).collect()
    }

    pub fn page(&self, table: &Table, plots: &Plots) -> Result<String> {
        let Groups { groups, differing, .. } = &self.groups;
        let runs = Vec::from_iter(groups.iter().flat_map(|group| group.runs.iter().map(move |run| (group, run))));
        let finished = runs.iter().filter(|(_, run)| run.is_finished()).count();
        let mut page = Page::new("Comparison", format!("{finished} of {} runs are finished", runs.len()));
        page.section(
            "Results",
            "Means over seeds, with the sample's standard deviation. Runs that diverged count in no mean.",
        )
        .table(table.clone());
        let note = "Each band is one standard deviation on either side. A group's curve is of its finished runs, if it has any. A cross ends a run that diverged.";
        page.section("Curves", note).figures(plots.iter().filter_map(|(_, svg)| svg.clone()));
        let (mut settings, mut listing) = (Table::default(), Table::default());
        differing.iter().for_each(|key| {
            settings.add_column(key, true, groups.iter().map(|group| self.groups.value(group, key)).collect())
        });
        page.section("Settings that differ", "").table(settings);
        listing.add_column("group", true, runs.iter().map(|(group, _)| self.groups.label(group)).collect());
        listing.add_column("seed", false, runs.iter().map(|(_, run)| run.experiment["seed"].to_string()).collect());
        listing.add_column("state", true, runs.iter().map(|(_, run)| run.status()).collect());
        listing.add_column("folder", true, runs.iter().map(|(_, run)| run.folder.display().to_string()).collect());
        page.section("Runs", "").table(listing);
        page.render()
    }

    fn figures(&self, group: &Group) -> Figures {
        let sign = if lower_is_better(&self.metric) { -1.0 } else { 1.0 };
        let scored = || {
            group.runs.iter().filter(|run| !run.has_diverged()).filter_map(|run| Some((run, run.series(&self.metric)?)))
        };
        let at_best = |(run, scores): (&History, &Series)| {
            let validation = run.series(&format!("validation_{}", self.metric.strip_prefix("test_")?))?;
            // Of equal rounds, the first.
            let (best, _) = validation.range(..=self.round).min_by(|a, b| (sign * b.1).total_cmp(&(sign * a.1)))?;
            scores.get(&self.round).and(scores.get(best)).copied()
        };
        let reach = |(run, scores): (&History, &Series)| {
            let (&round, _) =
                scores.iter().find(|(_, score)| self.target.is_some_and(|target| sign * **score >= sign * target))?;
            Some((round as f64, run.running_sum(BYTES)[&round]))
        };
        let (rounds, bytes): (Vec<f64>, Vec<f64>) = scored().filter_map(reach).unzip();
        Figures {
            score: Spread::of(scored().filter_map(|(_, scores)| scores.get(&self.round).copied())),
            at_best_validation: Spread::of(scored().filter_map(at_best)),
            rounds: Spread::of(rounds),
            bytes: Spread::of(bytes),
        }
    }

    fn curves(&self, along: fn(&History) -> Series) -> Vec<Curve> {
        let points = |runs: &[&History]| {
            let pairs = Vec::from_iter(runs.iter().filter_map(|run| Some((along(run), run.series(&self.metric)?))));
            let at = |round: &usize| {
                let (xs, ys): (Vec<f64>, Vec<f64>) =
                    pairs.iter().map(|(xs, ys)| Some((*xs.get(round)?, *ys.get(round)?))).collect::<Option<_>>()?;
                Spread::of(xs).zip(Spread::of(ys)).map(|(x, y)| [x.mean, y.mean, y.deviation.unwrap_or(0.0)])
            };
            pairs.iter().take(1).flat_map(|(_, first)| first.keys()).filter_map(at).collect()
        };
        let mut curves = Vec::new();
        for (group, style) in self.groups.groups.iter().zip(self.styles()) {
            let (finished, diverged) = (count(group, History::is_finished), count(group, History::has_diverged));
            let drawn = Vec::from_iter(
                group.runs.iter().filter(|run| if finished > 0 { run.is_finished() } else { !run.has_diverged() }),
            );
            let notes = [(diverged, "diverged"), (group.runs.len().saturating_sub(finished + diverged), "unfinished")];
            let notes =
                notes.into_iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(" ({count} {what})"));
            curves.push(Curve {
                label: Some(self.groups.label(group) + &String::from_iter(notes)),
                style,
                points: points(&drawn),
                has_diverged: false,
            });
            let lost = group.runs.iter().filter(|run| run.has_diverged());
            curves.extend(lost.map(|run| Curve { label: None, style, points: points(&[run]), has_diverged: true }));
        }
        curves
    }

    /// A colour for each value of the first key and a dash for each of the rest, if there are enough of both.
    fn styles(&self) -> Vec<Style> {
        let (Groups { groups, keys, .. }, mut seen) = (&self.groups, [Vec::new(), Vec::new()]);
        let (first, rest) = keys.split_at(keys.len().min(1));
        let mut number = |which: usize, group: &Group| {
            let values = Vec::from_iter([first, rest][which].iter().map(|key| group.settings.get(key).cloned()));
            if !seen[which].contains(&values) {
                seen[which].push(values.clone());
            }
            seen[which].iter().position(|known| *known == values).unwrap_or_default()
        };
        let crossed: Option<Vec<Style>> =
            groups.iter().map(|group| Style::crossed(number(0, group), number(1, group))).collect();
        crossed.unwrap_or_else(|| (0..groups.len()).map(Style::nth).collect())
    }
}

fn count(group: &Group, holds: fn(&History) -> bool) -> usize {
    group.runs.iter().filter(|run| holds(run)).count()
}
