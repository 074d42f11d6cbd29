//! The pictures of a run that are no curves. Each is `None` if there is nothing to show.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::plot::{Area, Chart, SCALE, Style, axes, canvas, chart, figure, font, whole};
use super::table::printable;
use crate::activity::{Phase, Times};
use crate::run::summary::Summary;

const MOST_CLASSES: usize = 40;
const MOST_BARS: usize = 200;
const MOST_RANKS: usize = 33;
const LONGEST_NAME: usize = 18;

/// Clients are sorted by their commonest class, which makes skew show as a diagonal.
pub fn labels(Summary { labels, classes, .. }: &Summary) -> Result<Option<String>> {
    let mut totals = BTreeMap::<usize, usize>::new();
    labels.iter().flatten().for_each(|(class, count)| *totals.entry(*class).or_default() += count);
    let (mut shown, mut clients) = (Vec::from_iter(totals.keys().copied()), Vec::from_iter(labels));
    shown.sort_by_key(|class| Reverse(totals[class]));
    shown.truncate(MOST_CLASSES);
    shown.sort_unstable();
    clients.sort_by_key(|counts| counts.first().map(|(class, _)| *class));
    let mut cells = Vec::new();
    for (column, counts) in clients.iter().enumerate() {
        let all = counts.iter().map(|(_, count)| count).sum::<usize>() as f64;
        cells.extend(counts.iter().filter_map(|(class, count)| {
            Some((column as f64, shown.binary_search(class).ok()? as f64, *count as f64 / all))
        }));
    }
    let largest = cells.iter().map(|cell| cell.2).fold(0.0, f64::max);
    let draw = |area: &Area| {
        let names = Vec::from_iter(shown.iter().map(|&class| {
            printable(classes.get(class).map_or("", |name| name)).chars().take(LONGEST_NAME).collect::<String>()
        }));
        let left = 16 + 7 * names.iter().map(|name| name.chars().count()).max().unwrap_or(0) as i32;
        let mut chart = chart(area, [0.0..clients.len() as f64, shown.len() as f64..0.0], left)?;
        let shade = |share: f64| Style::nth(0).colour().mix((share / largest).sqrt()).filled();
        chart.draw_series(
            cells.iter().map(|&(x, y, share)| Rectangle::new([(x, y), (x + 1.0, y + 1.0)], shade(share))),
        )?;
        let part =
            if totals.len() > shown.len() { format!(" (the {MOST_CLASSES} commonest classes)") } else { String::new() };
        axes(&mut chart, [(&format!("clients{part}"), &whole), ("", &whole)], false)?;
        name_rows(area, &chart, &names)
    };
    (!cells.is_empty()).then(|| canvas((52 + 12 * shown.len() as i32).max(290), &[], 0, draw)).transpose()
}

pub fn sizes(sizes: &[usize]) -> Result<Option<String>> {
    let mut sorted = sizes.to_vec();
    sorted.sort_unstable_by_key(|&size| Reverse(size));
    let draw = |area: &Area| {
        let (mut chart, each) = (
            chart(area, [0.0..sorted.len() as f64, 0.0..sorted[0] as f64 * 1.04], 66)?,
            sorted.len().div_ceil(MOST_BARS),
        );
        axes(&mut chart, [("clients, from the largest", &whole), ("training examples", &whole)], true)?;
        let width = if sorted.len() > 50 { 1.0 } else { 0.9 };
        let outline = sorted.chunks(each).zip((0..).step_by(each)).flat_map(|(own, first)| {
            let (start, end, top) = (first as f64, first as f64 + own.len() as f64 * width, own[0] as f64);
            [(start, 0.0), (start, top), (end, top), (end, 0.0)]
        });
        chart.draw_series([Polygon::new(Vec::from_iter(outline), Style::nth(0).colour().filled())])?;
        Ok(())
    };
    (!sizes.is_empty()).then(|| canvas(290, &[], 0, draw)).transpose()
}

/// Of many ranks, those at even steps.
pub fn times(ranks: &[Times]) -> Result<Option<String>> {
    let shown = Vec::from_iter(ranks.iter().enumerate().step_by(ranks.len().div_ceil(MOST_RANKS).max(1)));
    let longest = ranks.iter().map(|times| times.iter().sum()).fold(0.0, f64::max);
    let legend = Vec::from_iter(
        Phase::NAMES.iter().zip([0, 2, 3, 1, 5, 9]).map(|(name, colour)| (name.to_string(), Style::nth(colour))),
    );
    let draw = |area: &Area| {
        let mut chart = chart(area, [0.0..longest, shown.len() as f64..0.0], 66)?;
        for (row, (_, times)) in shown.iter().enumerate() {
            let mut end = 0.0;
            chart.draw_series(times.iter().zip(&legend).map(|(seconds, (_, style))| {
                end += seconds;
                Rectangle::new([(end - seconds, row as f64 + 0.1), (end, row as f64 + 0.9)], style.colour().filled())
            }))?;
        }
        axes(&mut chart, [("seconds", &|value| figure(*value)), ("", &whole)], false)?;
        name_rows(area, &chart, &Vec::from_iter(shown.iter().map(|(rank, _)| format!("rank {rank}"))))
    };
    (longest > 0.0).then(|| canvas(52 + (16 * shown.len() as i32).max(60), &legend, 10, draw)).transpose()
}

fn name_rows(area: &Area, chart: &Chart, names: &[String]) -> Result<()> {
    for (name, row) in names.iter().zip(0..) {
        let (x, y) = chart.backend_coord(&(0.0, f64::from(row) + 0.5));
        area.draw_text(name, &font(14).pos(Pos::new(HPos::Right, VPos::Center)), (x - 5 * SCALE, y))?;
    }
    Ok(())
}
