//! A run's figures, in words.

use indicatif::{DecimalBytes, HumanCount};

use super::say;
use crate::federation::{Memory, Traffic};
use crate::run::Overview;

const CLASSES_NAMED: usize = 12;

fn count(number: usize) -> HumanCount {
    HumanCount(number as u64)
}

fn bytes(number: usize) -> DecimalBytes {
    DecimalBytes(number as u64)
}

/// What every run says at its start.
pub fn show(overview: &Overview) {
    let Overview { examples, clients, clients_per_round, client_sizes, trainable_values, frozen_values, .. } =
        *overview;
    let rows = examples
        .iter()
        .zip(overview.rows)
        .filter_map(|((split, _), rows)| Some(format!("{} {}", count(rows?), split.name())));
    say(format_args!("rows:     {}", Vec::from_iter(rows).join(", ")));
    let present = examples.iter().filter(|(_, size)| *size > 0);
    let examples: Vec<String> = present.map(|(split, size)| format!("{} {}", count(*size), split.name())).collect();
    say(format_args!("examples: {}", examples.join(", ")));
    for (split, shared) in overview.overlaps.into_iter().filter(|(_, shared)| *shared > 0) {
        say(format_args!("overlap:  {} of the {} examples are in the training data too", count(shared), split.name()));
    }
    if let classes @ [_, ..] = &overview.classes[..] {
        let more = if classes.len() > CLASSES_NAMED { " and others" } else { "" };
        say(format_args!("classes:  {}: {:?}{more}", classes.len(), &classes[..classes.len().min(CLASSES_NAMED)]));
    }
    let [least, median, most] = client_sizes.map(count);
    let (cohort, clients) = (count(clients_per_round), count(clients));
    say(format_args!(
        "clients:  {cohort} of {clients} a round, with {least} to {most} examples each (median {median})"
    ));
    say(format_args!("values:   {} trainable, {} frozen", count(trainable_values), count(frozen_values)));
    match overview.privacy {
        Some((noise, Some(epsilon), delta)) => say(format_args!(
            "privacy:  noise multiplier {noise:.4}; epsilon {epsilon:.4} at delta {delta:e} by the last round"
        )),
        Some(_) => say("privacy:  none; updates are clipped, and get no noise"),
        None => {}
    }
    if overview.rounds_done > 0 {
        say(format_args!("rounds:   {} of {} are done already", overview.rounds_done, overview.rounds));
    }
}

/// What `check` adds.
pub fn show_costs(overview: &Overview) {
    let (Traffic { up, down }, Memory { base, aggregation, weights, per_client, disk }) =
        (overview.traffic, overview.memory);
    say(format_args!("traffic:  {} up and {} down a round", bytes(up), bytes(down)));
    let (root, worker, on_device) =
        (bytes(base + aggregation), bytes(base + weights + per_client), bytes(weights + per_client));
    say(format_args!(
        "memory:   about {root} on rank 0, and up to {worker} on a worker ({on_device} of it on its device)"
    ));
    say(format_args!(
        "          each further client that a worker trains in the same group adds up to {}",
        bytes(per_client)
    ));
    if disk > 0 {
        say(format_args!(
            "disk:     up to {} of clients' state, and that again for each of two checkpoints",
            bytes(disk)
        ));
    }
}
