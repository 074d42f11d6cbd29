//! A progress bar on a terminal, and plain lines in a log.

use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde_json::{Map, Value};

use super::say;
use crate::cluster;
use crate::run::{Observer, Overview, Record};

/// The least time between two lines in a log.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Progress {
    bar: Option<ProgressBar>,
    rounds: usize,
    last_line: Option<Instant>,
    /// From the latest evaluation.
    scores: Map<String, Value>,
}

impl Observer for Progress {
    fn began(&mut self, overview: &Overview) {
        super::overview::show(overview);
        let Overview { rounds, rounds_done, .. } = *overview;
        self.rounds = rounds;
        self.bar = cluster::is_watched().then(|| {
            let style = ProgressStyle::with_template("round {pos}/{len} {bar:16} {eta:>3} left  {wide_msg}")
                .expect("the template is valid");
            let bar =
                ProgressBar::with_draw_target(Some(rounds as u64), ProgressDrawTarget::stdout()).with_style(style);
            bar.set_position(rounds_done as u64);
            bar.reset_eta();
            bar
        });
    }

    fn finished_round(&mut self, record: &Record) {
        if !record.scores.is_empty() {
            self.scores.clone_from(&record.scores);
        }
        let headline = |scores: &Map<String, Value>| {
            scores.iter().nth(1).map(|score| format!("  {}", show(score))).unwrap_or_default()
        };
        let loss = record.train_loss.map_or_else(|| "none".to_owned(), |loss| format!("{loss:.4}"));
        if let Some(bar) = &self.bar {
            bar.set_message(format!("loss {loss}{}", headline(&self.scores)));
            bar.set_position(record.round as u64);
        } else if record.round == self.rounds || self.last_line.is_none_or(|time| time.elapsed() >= LINE_INTERVAL) {
            let Record { round, seconds, .. } = record;
            say(format_args!("round {round}/{}  {seconds:.2} s  loss {loss}{}", self.rounds, headline(&record.scores)));
            self.last_line = Some(Instant::now());
        }
    }

    fn finished(&mut self, last: &Record, model: &Path) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
        last.scores.iter().map(show).for_each(say);
        last.epsilon.inspect(|epsilon| say(format_args!("epsilon {epsilon:.4}")));
        say(format_args!("the model is in {}", model.display()));
    }
}

fn show((name, value): (&String, &Value)) -> String {
    format!("{} {:.4}", name.replace('_', " "), value.as_f64().unwrap_or(f64::NAN))
}
