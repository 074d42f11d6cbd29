//! The MPI host file that goes with a mapping.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::mapping::{Mapping, is_same_host};
use crate::settings::read_text;

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum HostfileFormat {
    /// `host slots=4`
    #[default]
    Openmpi,
    /// `host:4`
    Mpich,
}

impl Mapping {
    /// The text of a host file under which the launcher places ranks as this mapping does.
    pub fn hostfile(&self, format: HostfileFormat) -> Result<String> {
        let line = |slots: &[super::Slot]| {
            let (host, count) = (&slots[0].host, slots.len());
            let is_name = host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
            ensure!(
                is_name && !host.is_empty(),
                "{}: `{host}` is only a label; a host file needs hosts' real names",
                self.origin
            );
            Ok(match format {
                HostfileFormat::Openmpi => format!("{host} slots={count}\n"),
                HostfileFormat::Mpich => format!("{host}:{count}\n"),
            })
        };
        self.slots.chunk_by(|a, b| a.host == b.host).map(line).collect()
    }

    /// Checks that a launcher that fills this file's hosts in turn places ranks as the mapping needs.
    pub fn check_hostfile(&self, file: &Path) -> Result<()> {
        self.fits(&read_text(file)?).with_context(|| file.display().to_string())
    }

    fn fits(&self, text: &str) -> Result<()> {
        let (lines, ranks) = (parse(text)?, self.slots.len());
        let mut placed: Vec<&str> = Vec::new();
        for (host, slots) in &lines {
            // A lone host takes all ranks. A repeated name is one slot each time. Otherwise launchers differ on what a bare name holds.
            let is_repeated = lines.iter().filter(|(other, _)| other == host).count() > 1;
            let slots = slots
                .or((lines.len() == 1).then_some(ranks))
                .or(is_repeated.then_some(1))
                .with_context(|| format!("give `{host}` its number of slots"))?;
            placed.extend(std::iter::repeat_n(host, slots.min(ranks - placed.len())));
        }
        ensure!(placed.len() == ranks, "it has {} slots, but {} places {ranks} ranks", placed.len(), self.origin);
        let mut hosts: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        placed.iter().enumerate().for_each(|(rank, host)| hosts.entry(host).or_default().push(rank));
        self.gpus_on(&hosts)?;

        // Under real names the order is free. A label must not be split over two hosts.
        let has_real_names = self.slots.iter().all(|slot| lines.iter().any(|(host, _)| is_same_host(host, &slot.host)));
        let is_unused =
            |slot: &&super::Slot| has_real_names && !hosts.keys().any(|host| is_same_host(host, &slot.host));
        if let Some(slot) = self.slots.iter().find(is_unused) {
            bail!("the hosts before {} have slots for all {ranks} ranks, so none would start there", slot.host);
        }
        for rank in (1..ranks).filter(|_| !has_real_names) {
            let (label, before, host) = (&self.slots[rank].host, placed[rank - 1], placed[rank]);
            if *label == self.slots[rank - 1].host && host != before {
                bail!(
                    "it starts rank {rank} on {host}, but {} keeps it with rank {} under `{label}`",
                    self.origin,
                    rank - 1
                );
            }
        }
        Ok(())
    }
}

/// Each line's host and slots, from `host`, `host:4` or `host slots=4`.
fn parse(text: &str) -> Result<Vec<(&str, Option<usize>)>> {
    let mut hosts = Vec::new();
    for (content, line) in text.lines().zip(1..) {
        let words: Vec<&str> = content
            .split('#')
            .next()
            .unwrap_or_default()
            .split([' ', '\t', '='])
            .filter(|word| !word.is_empty())
            .collect();
        let Some(&first) = words.first() else { continue };
        let value_of =
            |key| words.iter().position(|word| *word == key).map(|at| words.get(at + 1).copied().unwrap_or_default());
        let (host, slots) = match first.split_once(':') {
            Some((host, slots)) => (host, Some(slots)),
            None => (first, value_of("slots").or(value_of("max_slots")).or(value_of("max-slots"))),
        };
        let slots = slots
            .map(str::parse)
            .transpose()
            .ok()
            .with_context(|| format!("line {line}: expected `host slots=4` or `host:4`"))?;
        hosts.push((host, slots));
    }
    ensure!(!hosts.is_empty(), "it names no hosts");
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Slot;

    fn mapping() -> Mapping {
        Mapping {
            origin: "the mapping".into(),
            slots: ["b", "b", "b", "a"].map(|host| Slot { host: host.into(), gpu: 0 }).into(),
        }
    }

    #[test]
    fn a_written_file_fits() {
        for (format, expected) in
            [(HostfileFormat::Openmpi, "b slots=3\na slots=1\n"), (HostfileFormat::Mpich, "b:3\na:1\n")]
        {
            assert_eq!(mapping().hostfile(format).unwrap(), expected);
            mapping().fits(expected).unwrap();
        }
    }

    #[test]
    fn other_files_fit_only_if_ranks_land_together_as_mapped() {
        for text in
            ["a.lab:1\nb.lab:3", "# two\nx slots = 3 max_slots=8\ny slots=9 # big\n", "localhost", "b\nb\nb\na:1"]
        {
            mapping().fits(text).unwrap();
        }
        for (text, expected) in [
            ("b:2\na:2", "places 1 ranks on a, but 2"),
            ("x:2\ny:2", "starts rank 2 on y"),
            ("b:8\na:8", "none would start there"),
            ("x max_slots=2", "it has 2 slots"),
            ("x:3", "it has 3 slots"),
            ("x\ny", "give `x` its number of slots"),
            ("x slots=many", "line 1"),
        ] {
            let error = mapping().fits(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
