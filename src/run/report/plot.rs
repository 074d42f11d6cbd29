//! Curves as SVG, and the canvas and legend that all plots share.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::series::DashedLineSeries;

use super::table::printable;

/// plotters rounds to whole pixels, so it draws this many times larger than the picture is shown.
pub const SCALE: i32 = 8;
const WIDTH: i32 = 480;
const FONT: i32 = 16;
const LEGEND_ROW: i32 = 19;
const MOST_POINTS: usize = 500;
/// Paul Tol's and Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [u32; 10] =
    [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x332288, 0x999933, 0x882255, 0x555555];
/// Each a dash and a gap, after the solid line.
const DASHES: [[i32; 2]; 3] = [[6, 4], [2, 3], [13, 4]];

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

#[derive(Clone, Copy)]
pub struct Style {
    colour: usize,
    dash: usize,
}

pub struct Curve {
    pub label: Option<String>,
    pub style: Style,
    /// Each an x, a mean and a deviation.
    pub points: Vec<[f64; 3]>,
    pub has_diverged: bool,
}

#[derive(Clone, Copy)]
pub enum Axis<'a> {
    Plain(&'a str),
    /// Of whole numbers.
    Count(&'a str),
    Seconds,
    Bytes,
}

impl Style {
    pub fn nth(number: usize) -> Self {
        Self { colour: number % COLOURS.len(), dash: number / COLOURS.len() % (DASHES.len() + 1) }
    }

    /// `None` if there are not so many.
    pub fn crossed(colour: usize, dash: usize) -> Option<Self> {
        (colour < COLOURS.len() && dash <= DASHES.len()).then_some(Self { colour, dash })
    }

    pub fn colour(self) -> RGBColor {
        let [_, red, green, blue] = COLOURS[self.colour].to_be_bytes();
        RGBColor(red, green, blue)
    }

    /// Through pixels of the area.
    fn draw(self, area: &Area, pixels: Vec<(i32, i32)>, width: i32) -> Result<()> {
        let stroke = self.colour().stroke_width(width as u32);
        match self.dash.checked_sub(1).map(|dash| DASHES[dash].map(|length| length * SCALE)) {
            Some([dash, gap]) => {
                DashedLineSeries::new(pixels, dash, gap, stroke).into_iter().try_for_each(|line| area.draw(&line))?
            }
            None => area.draw(&PathElement::new(pixels, stroke))?,
        }
        Ok(())
    }
}

impl Axis<'_> {
    /// Its title, and what its values are divided by.
    fn unit(self, largest: f64) -> (String, f64) {
        let (what, units): (_, &[(&str, f64)]) = match self {
            Self::Plain(title) | Self::Count(title) => return (printable(title), 1.0),
            Self::Seconds => ("time", &[("s", 1.0), ("min", 60.0), ("h", 3600.0)]),
            Self::Bytes => ("traffic", &[("bytes", 1.0), ("kB", 1e3), ("MB", 1e6), ("GB", 1e9), ("TB", 1e12)]),
        };
        let (name, size) = units.iter().rfind(|(_, size)| largest >= 3.0 * size).unwrap_or(&units[0]);
        (format!("{what} ({name})"), *size)
    }
}

pub fn figure(value: f64) -> String {
    to_digits(value, 4)
}

fn to_digits(value: f64, digits: usize) -> String {
    let rounded: f64 = format!("{value:.0$e}", digits - 1).parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) {
        (rounded + 0.0).to_string()
    } else {
        format!("{rounded:e}")
    }
}

/// Labels only the ticks at whole numbers.
pub fn whole(value: &f64) -> String {
    if (value - value.round()).abs() < 1e-6 { figure(value.round()) } else { String::new() }
}

pub fn font(size: i32) -> TextStyle<'static> {
    ("sans-serif", size * SCALE).into_font().color(&RGBColor(0x1d, 0x23, 0x29))
}

/// Has `draw` fill an area of this height, and puts the legend under it, with lines of this thickness.
pub fn canvas(
    height: i32,
    legend: &[(String, Style)],
    thickness: i32,
    draw: impl FnOnce(&Area) -> Result<()>,
) -> Result<String> {
    const LETTERS_A_ROW: usize = 62;
    let legend = Vec::from_iter(legend.iter().map(|(label, style)| (Vec::from_iter(printable(label).chars()), *style)));
    let columns = (LETTERS_A_ROW / (legend.iter().map(|(label, _)| label.len()).max().unwrap_or(0) + 5)).clamp(1, 4);
    // A label that is too long for a row goes on in the next.
    let rows = Vec::from_iter(legend.iter().flat_map(|(label, style)| {
        label.chunks(LETTERS_A_ROW).zip(0..).map(move |(part, number)| (part, (number == 0).then_some(*style)))
    }));
    let (size, mut svg) = ([WIDTH, height + rows.len().div_ceil(columns) as i32 * LEGEND_ROW + 10], String::new());
    {
        let root =
            SVGBackend::with_string(&mut svg, ((size[0] * SCALE) as u32, (size[1] * SCALE) as u32)).into_drawing_area();
        root.fill(&WHITE)?;
        let (upper, lower) = root.split_vertically(height * SCALE);
        draw(&upper)?;
        for (place, (label, style)) in rows.into_iter().enumerate() {
            let (x, y) = (
                14 + (place % columns) as i32 * (WIDTH - 14) / columns as i32,
                11 + (place / columns) as i32 * LEGEND_ROW,
            );
            style.map_or(Ok(()), |style| {
                style.draw(&lower, [x, x + 26].map(|x| (x * SCALE, (y + 5) * SCALE)).into(), thickness * SCALE)
            })?;
            lower.draw_text(&String::from_iter(label), &font(FONT), ((x + 32) * SCALE, y * SCALE))?;
        }
        root.present()?;
    }
    let sized = |scale: i32| format!("width=\"{}\" height=\"{}\"", size[0] * scale, size[1] * scale);
    Ok(svg.replacen(&sized(SCALE), &sized(1), 1))
}

/// `left` is the room for the vertical axis's labels.
pub fn chart<'a, 'b>(area: &'a Area<'b>, [x, y]: [std::ops::Range<f64>; 2], left: i32) -> Result<Chart<'a, 'b>> {
    let mut builder = ChartBuilder::on(area);
    builder
        .margin_top(10 * SCALE)
        .margin_right(20 * SCALE)
        .x_label_area_size(42 * SCALE)
        .y_label_area_size(left * SCALE);
    Ok(builder.build_cartesian_2d(x, y)?)
}

/// An axis's title, and the way to write its ticks.
type Lettering<'a> = (&'a str, &'a dyn Fn(&f64) -> String);

pub fn axes(chart: &mut Chart, [x, y]: [Lettering; 2], has_grid: bool) -> Result<()> {
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(x.0)
        .y_desc(y.0)
        .x_label_formatter(x.1)
        .y_label_formatter(y.1)
        .x_labels(7)
        .y_labels(7)
        .max_light_lines(0);
    mesh.label_style(font(FONT - 1)).axis_desc_style(font(FONT + 1)).set_all_tick_mark_size(3 * SCALE);
    mesh.axis_style(RGBColor(0x88, 0x90, 0x98).stroke_width(SCALE as u32))
        .bold_line_style(RGBColor(0xe6, 0xe9, 0xec).stroke_width(SCALE as u32));
    if !has_grid {
        mesh.disable_mesh().y_labels(0);
    }
    Ok(mesh.draw()?)
}

pub fn lines(x: Axis, y: Axis, curves: &[Curve]) -> Result<String> {
    let curves = Vec::from_iter(curves.iter().map(|curve| Curve {
        label: curve.label.clone(),
        points: thinned(&curve.points),
        ..*curve
    }));
    let all = || curves.iter().flat_map(|curve| &curve.points);
    // A run that diverged would flatten the others.
    let has_sound = curves.iter().any(|curve| !curve.has_diverged && !curve.points.is_empty());
    let framed = || curves.iter().filter(|curve| !(has_sound && curve.has_diverged)).flat_map(|curve| &curve.points);
    let bounds = |values: &mut dyn Iterator<Item = f64>| {
        values.fold([f64::MAX, f64::MIN], |[least, most], value| [least.min(value), most.max(value)])
    };
    let (right, [least, most]) =
        (bounds(&mut all().map(|point| point[0]))[1], bounds(&mut framed().map(|point| point[1])));
    let ((x_title, x_unit), (y_title, y_unit)) = (x.unit(right), y.unit(most));
    let is_logarithmic = matches!(y, Axis::Plain(title) if title.ends_with("loss") || title.ends_with("perplexity"))
        && least > 0.0
        && most > 200.0 * least;
    let height = |value: f64| if is_logarithmic { value.max(least / 2.0).log10() } else { value / y_unit };
    let [bottom, top] =
        bounds(&mut framed().flat_map(|[_, mean, deviation]| [height(mean - deviation), height(mean + deviation)]));
    let margin = ((top - bottom) * 0.04).max(top.abs().max(1e-9) * 2e-3);
    let (bottom, top) = (bottom - margin, top + margin);

    let legend = Vec::from_iter(curves.iter().filter_map(|curve| Some((curve.label.clone()?, curve.style))));
    canvas(290, &legend, 2, |area| {
        let mut chart = chart(area, [0.0..right / x_unit, bottom..top], 66)?;
        let x_tick = |value: &f64| if matches!(x, Axis::Count(_)) { whole(value) } else { figure(*value) };
        axes(
            &mut chart,
            [
                (&x_title, &x_tick),
                (&y_title, &|value| if is_logarithmic { to_digits(10_f64.powf(*value), 2) } else { figure(*value) }),
            ],
            true,
        )?;
        let pixel = |x: f64, y: f64| chart.backend_coord(&(x / x_unit, height(y).clamp(bottom, top)));
        for curve @ Curve { points, .. } in
            curves.iter().filter(|curve| curve.points.iter().any(|point| point[2] > 0.0))
        {
            let edge = |side: f64| points.iter().map(move |[x, mean, deviation]| pixel(*x, mean + side * deviation));
            area.draw(&Polygon::new(
                Vec::from_iter(edge(1.0).chain(edge(-1.0).rev())),
                curve.style.colour().mix(0.13),
            ))?;
        }
        for Curve { style, has_diverged, points, .. } in &curves {
            let pixels = Vec::from_iter(points.iter().map(|[x, mean, _]| pixel(*x, *mean)));
            match pixels[..] {
                [.., last] if *has_diverged => {
                    area.draw(&Cross::new(last, 4 * SCALE, style.colour().stroke_width(2 * SCALE as u32)))?
                }
                [only] => area.draw(&Circle::new(only, 3 * SCALE, style.colour().filled()))?,
                _ => {}
            }
            style.draw(area, pixels, if *has_diverged { SCALE / 2 } else { SCALE * 7 / 4 })?;
        }
        Ok(())
    })
}

/// The means of runs of neighbours, between the first point and the last.
fn thinned(points: &[[f64; 3]]) -> Vec<[f64; 3]> {
    let [first, inner @ .., last] = points else { return points.to_vec() };
    let mean = |run: &[[f64; 3]]| {
        std::array::from_fn(|part| run.iter().map(|point| point[part]).sum::<f64>() / run.len() as f64)
    };
    [*first].into_iter().chain(inner.chunks(points.len().div_ceil(MOST_POINTS)).map(mean)).chain([*last]).collect()
}
