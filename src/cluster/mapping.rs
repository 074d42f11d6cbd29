//! FedML's `gpu_mapping.yaml`: for each key, the hosts, and for each host the number of ranks on each of its GPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_yaml::Value;

use crate::settings::{check_yaml, read_text};

/// More ranks than any cluster has; it keeps a mistyped count from filling the memory.
const MOST_RANKS: usize = 1 << 20;

/// The layout under one key.
#[derive(Clone, Debug)]
pub struct Mapping {
    /// The file and the key, for messages.
    pub origin: String,
    /// One for each rank: hosts in the file's order, and each host's GPUs in turn.
    pub slots: Vec<Slot>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub host: String,
    pub gpu: usize,
}

impl Mapping {
    pub fn read(file: &Path, key: &str) -> Result<Self> {
        let slots = slots_under(&read_text(file)?, key).with_context(|| file.display().to_string())?;
        Ok(Self { origin: format!("{}: `{key}`", file.display()), slots })
    }

    pub fn check_size(&self, ranks: usize) -> Result<()> {
        let (origin, wanted) = (&self.origin, self.slots.len());
        ensure!(
            wanted == ranks,
            "{origin} places {wanted} ranks, but the job has {ranks}; start it with `mpirun -n {wanted}`"
        );
        Ok(())
    }

    /// Each rank's GPU, given each real host's ranks.
    /// Hosts in a mapping are only labels, unless they are just the hosts that the job runs on.
    pub(super) fn gpus_on(&self, hosts: &BTreeMap<&str, Vec<usize>>) -> Result<Vec<usize>> {
        let Self { origin, slots } = self;
        self.check_size(hosts.values().map(Vec::len).sum())?;
        let mut gpus: Vec<usize> = slots.iter().map(|slot| slot.gpu).collect();
        let labels: BTreeSet<&str> = slots.iter().map(|slot| &*slot.host).collect();
        let label_of =
            |host: &str| labels.get(host).or_else(|| labels.iter().find(|label| is_same_host(label, host))).copied();
        if labels.len() != hosts.len()
            || hosts.keys().filter_map(|host| label_of(host)).collect::<BTreeSet<_>>() != labels
        {
            if hosts.len() < labels.len() && hosts.keys().all(|host| label_of(host).is_some()) {
                log::warn!(
                    "{origin} also names hosts that have no rank of this job, so its hosts are taken as mere labels"
                );
            }
            return Ok(gpus);
        }
        for (host, ranks) in hosts {
            let own: Vec<usize> =
                slots.iter().filter(|slot| label_of(host) == Some(&slot.host)).map(|slot| slot.gpu).collect();
            let (wanted, started) = (own.len(), ranks.len());
            ensure!(
                wanted == started,
                "{origin} places {wanted} ranks on {host}, but {started} were started there; check the host file"
            );
            ranks.iter().zip(own).for_each(|(&rank, gpu)| gpus[rank] = gpu);
        }
        Ok(gpus)
    }
}

/// Either name may lack the domain.
pub(super) fn is_same_host(a: &str, b: &str) -> bool {
    let short = |name: &str| name.split('.').next().unwrap_or(name).to_lowercase();
    a.eq_ignore_ascii_case(b) || short(a) == b.to_lowercase() || short(b) == a.to_lowercase()
}

fn slots_under(text: &str, key: &str) -> Result<Vec<Slot>> {
    check_yaml(text)?;
    let Entries(layouts): Entries<Option<Entries<Value>>> = serde_yaml::from_str(text)?;
    match &layouts.iter().filter(|(name, _)| name == key).collect::<Vec<_>>()[..] {
        [(_, layout)] => slots_of(layout.as_ref()).with_context(|| format!("`{key}`")),
        [] => {
            let describe = |(name, layout): &(String, Option<Entries<Value>>)| match slots_of(layout.as_ref()) {
                Ok(slots) => format!("{name} ({} ranks)", slots.len()),
                Err(_) => format!("{name} (faulty)"),
            };
            let keys: Vec<String> = layouts.iter().map(describe).collect();
            ensure!(!keys.is_empty(), "it has no keys");
            bail!("it has no key `{key}`; set --gpu-mapping-key to one of: {}", keys.join(", "))
        }
        _ => bail!("the key `{key}` is there twice; remove or rename one"),
    }
}

fn slots_of(layout: Option<&Entries<Value>>) -> Result<Vec<Slot>> {
    let (hosts, mut slots) = (layout.map_or(&[][..], |layout| &layout.0), Vec::new());
    for (index, (host, counts)) in hosts.iter().enumerate() {
        // PyYAML would silently keep the last list alone.
        ensure!(
            hosts[..index].iter().all(|(other, _)| other != host),
            "the host `{host}` is listed twice; give it one list"
        );
        let counts: Vec<usize> = serde_yaml::from_value(counts.clone())
            .map_err(|_| anyhow!("`{host}` needs a list with the number of ranks on each GPU, such as [2, 1]"))?;
        for (gpu, count) in counts.into_iter().enumerate() {
            ensure!(count <= MOST_RANKS - slots.len(), "it has more than the limit of {MOST_RANKS} ranks");
            slots.extend(std::iter::repeat_n(Slot { host: host.clone(), gpu }, count));
        }
    }
    ensure!(!slots.is_empty(), "it places no ranks");
    Ok(slots)
}

/// A YAML mapping in its own order, with its repeated keys, so that one faulty layout does not spoil the others.
struct Entries<T>(Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Collect<T> {
            type Value = Entries<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a key with indented lines such as `host: [2, 1]` under it")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Entries)
            }
        }
        deserializer.deserialize_map(Collect(PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str =
        "twice:\n  a: [1]\n  b: [1]\n  a: [2]\nmixed_9:  # 节点\n   Tesla V100 : [0, 2 ,1]\n   10:\n   - 1\nnone:\n";

    #[test]
    fn ranks_follow_the_files_order_and_skip_zeros() {
        let slots: Vec<String> =
            slots_under(FILE, "mixed_9").unwrap().iter().map(|slot| format!("{}/{}", slot.host, slot.gpu)).collect();
        assert_eq!(slots, ["Tesla V100/1", "Tesla V100/1", "Tesla V100/2", "10/0"]);
    }

    #[test]
    fn a_repeated_host_is_named_and_a_missing_key_lists_the_others() {
        assert_eq!(
            format!("{:#}", slots_under(FILE, "twice").unwrap_err()),
            "`twice`: the host `a` is listed twice; give it one list"
        );
        assert!(
            slots_under(FILE, "other")
                .unwrap_err()
                .to_string()
                .ends_with("twice (faulty), mixed_9 (4 ranks), none (faulty)")
        );
    }
}
