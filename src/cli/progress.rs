//! A progress bar on a terminal, and plain lines in a log.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde_json::{Map, Value};

use super::say;
use crate::run::{Observer, Overview, Record};
use crate::{activity, cluster};

/// The bar, while there is one.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// From now on, work that lasts longer than `interval` is told of at that interval, or on the bar.
pub fn tell_of_long_work(interval: Duration) {
    let mut last = Instant::now();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep((interval / 10).min(Duration::from_secs(1)));
            match (bar(), activity::describe(interval)) {
                (Some(bar), work) => bar.set_prefix(work.map(|work| format!("  ({work})")).unwrap_or_default()),
                (None, Some(work)) if last.elapsed() >= interval => {
                    log::info!("{work}");
                    last = Instant::now();
                }
                (None, _) => {}
            }
        }
    });
}

/// Prints with the bar out of the way.
pub fn beside_bar<T>(print: impl FnOnce() -> T) -> T {
    match bar() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

fn bar() -> Option<ProgressBar> {
    BAR.lock().ok()?.clone()
}

pub struct Progress {
    /// The least time between two lines in a log.
    interval: Duration,
    /// Of a run in a sweep, which gets only lines, each under this name.
    name: Option<String>,
    rounds: usize,
    /// When this job began its rounds, and how many were done by then.
    began: (Instant, usize),
    last_line: Option<Instant>,
    /// From the latest evaluation.
    scores: Map<String, Value>,
}

impl Progress {
    pub fn new(interval: Duration, name: Option<&str>) -> Self {
        let last_line = name.map(|_| Instant::now());
        Self {
            interval,
            name: name.map(String::from),
            rounds: 0,
            began: (Instant::now(), 0),
            last_line,
            scores: Map::new(),
        }
    }
}

impl Observer for Progress {
    fn began(&mut self, overview: &Overview) {
        let Overview { rounds, rounds_done, .. } = *overview;
        (self.rounds, self.began) = (rounds, (Instant::now(), rounds_done));
        if self.name.is_some() {
            return;
        }
        super::overview::show(overview);
        if cluster::is_watched() {
            let style = ProgressStyle::with_template("round {pos}/{len} {bar:12} {msg}{prefix}")
                .expect("the template is valid");
            let bar =
                ProgressBar::with_draw_target(Some(rounds as u64), ProgressDrawTarget::stdout()).with_style(style);
            bar.set_position(rounds_done as u64);
            *BAR.lock().expect("no thread failed") = Some(bar);
        }
    }

    fn finished_round(&mut self, record: &Record) {
        if !record.scores.is_empty() {
            self.scores.clone_from(&record.scores);
        }
        let (Record { round, seconds, .. }, (began, before)) = (record, self.began);
        let loss = record.train_loss.map_or_else(|| "none".to_owned(), |loss| format!("{loss:.4}"));
        let first_of = |split: &str| self.scores.iter().filter(|(name, _)| name.starts_with(split)).take(2).last();
        let headline =
            first_of("test_").or_else(|| first_of("")).map(|score| format!("  {}", show(score))).unwrap_or_default();
        let left = Duration::try_from_secs_f64(
            began.elapsed().as_secs_f64() * (self.rounds - round) as f64 / (round - before) as f64,
        );
        let left = if *round < self.rounds {
            format!("  {:#} left", HumanDuration(left.unwrap_or_default()))
        } else {
            String::new()
        };
        if let Some(bar) = bar() {
            bar.set_message(format!("loss {loss}{headline}{left}"));
            bar.set_position(*round as u64);
        } else if *round == self.rounds || self.last_line.is_none_or(|time| time.elapsed() >= self.interval) {
            let name = self.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
            say(format_args!("{name}round {round}/{}  {seconds:.2} s  loss {loss}{headline}{left}", self.rounds));
            self.last_line = Some(Instant::now());
        }
    }

    fn finished(&mut self, last: &Record, model: &Path) {
        if self.name.is_some() {
            return;
        }
        BAR.lock().expect("no thread failed").take().inspect(ProgressBar::finish_and_clear);
        last.scores.iter().map(show).for_each(say);
        last.epsilon.inspect(|epsilon| say(format_args!("epsilon {epsilon:.4}")));
        say(format_args!("the model is in {}", model.display()));
        say(format_args!("the report is {}", model.with_file_name(crate::run::report::PAGE).display()));
    }
}

fn show((name, value): (&String, &Value)) -> String {
    format!("{} {:.4}", name.replace('_', " "), value.as_f64().unwrap_or(f64::NAN))
}
