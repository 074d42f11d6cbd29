//! Each rank's device and threads, decided by rank 0 from what every rank sees.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tch::Device;

use super::cores::Cores;
use super::launcher::host_name;
use super::mapping::Mapping;
use super::world::World;
use crate::compute::{Gpus, prepare_process, prove_usable};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum DeviceChoice {
    /// GPUs where there are any, or where a mapping asks for them
    #[default]
    Auto,
    /// The CPU; a mapping is still checked against the number of ranks
    Cpu,
    /// GPUs, or an error
    Cuda,
}

/// How the user wants ranks put on GPUs.
pub enum Request {
    Mapping(Mapping),
    /// FedML's older rule: rank 0 takes GPU 0, and rank j takes GPU (j - 1) modulo this.
    PerServer(NonZeroUsize),
    /// Each host's workers take its GPUs in turn.
    Dealt,
}

/// What the job asks of its ranks.
#[derive(Clone, Copy)]
pub struct Needs {
    /// A worker has this many in a row, from the one that it is given.
    pub gpus_each: usize,
    /// Whether rank 0 trains even beside other ranks.
    pub root_trains: bool,
}

impl Default for Needs {
    fn default() -> Self {
        Self { gpus_each: 1, root_trains: false }
    }
}

/// What one rank sees.
#[derive(Serialize, Deserialize)]
struct Sighting {
    host: String,
    gpus: Gpus,
    cores: Cores,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub host: String,
    /// The first of its GPUs, and how many it has.
    gpu: Option<usize>,
    gpus: usize,
    pub threads: usize,
    trains: bool,
    /// This rank's share of the total memory of each of its GPUs, in bytes.
    pub gpu_memory: Option<usize>,
}

impl Seat {
    pub fn device_name(&self) -> String {
        match (self.gpu, self.gpus) {
            (None, _) => "cpu".to_owned(),
            (Some(gpu), 1) => format!("cuda:{gpu}"),
            (Some(gpu), gpus) => format!("cuda:{gpu}-{}", gpu + gpus - 1),
        }
    }

    pub fn devices(&self) -> Vec<Device> {
        self.gpu.map_or(vec![Device::Cpu], |first| (first..first + self.gpus).map(Device::Cuda).collect())
    }
}

/// A seat for each rank.
#[derive(Serialize, Deserialize)]
pub struct Placement(Vec<Seat>);

impl Placement {
    /// Agrees on the seats, and readies this process for its own. `request` is called on rank 0 alone.
    pub fn agree(
        world: &World,
        choice: DeviceChoice,

        request: impl FnOnce() -> Result<(Request, Needs)>,
    ) -> Result<Self> {
        let gpus = if choice == DeviceChoice::Cpu { Gpus::default() } else { Gpus::visible() };
        let sightings = world.collect(Sighting { host: host_name(), gpus, cores: Cores::own() })?;
        let placement: Self =
            world.share(|| request().and_then(|(request, needs)| Self::decide(&sightings, choice, needs, &request)))?;
        let seat = placement.seat(world.rank());
        prepare_process(seat.threads);
        for device in seat.devices().into_iter().filter(|_| seat.trains) {
            if let Device::Cuda(gpu) = device {
                prove_usable(device)
                    .with_context(|| format!("libtorch cannot use GPU {gpu}; --device cpu runs without it"))?;
            }
        }
        world.collect(())?;
        Ok(placement)
    }

    pub fn seat(&self, rank: usize) -> &Seat {
        &self.0[rank]
    }

    fn decide(
        ranks: &[Sighting],
        choice: DeviceChoice,
        Needs { gpus_each, root_trains }: Needs,
        request: &Request,
    ) -> Result<Self> {
        let is_worker = |rank: usize| rank > 0 || ranks.len() == 1 || root_trains;
        let mut hosts: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        ranks.iter().enumerate().for_each(|(rank, seen)| hosts.entry(&seen.host).or_default().push(rank));
        let workers_of = |host: &str| hosts[host].iter().copied().filter(|&rank| is_worker(rank));

        let (mut gpus, origin): (Vec<Option<usize>>, &str) = match request {
            Request::Mapping(mapping) => (mapping.gpus_on(&hosts)?.into_iter().map(Some).collect(), &mapping.origin),
            Request::PerServer(count) => {
                ((0..ranks.len()).map(|rank| Some(rank.saturating_sub(1) % *count)).collect(), "--gpu-num-per-server")
            }
            Request::Dealt => {
                let dealt = |(rank, seen): (usize, &Sighting)| {
                    let least = usize::from(choice == DeviceChoice::Cuda || !seen.gpus.cards.is_empty());
                    let place = workers_of(&seen.host).position(|worker| worker == rank)?;
                    Some(place.checked_rem((seen.gpus.cards.len() / gpus_each).max(least))? * gpus_each)
                };
                (
                    ranks.iter().enumerate().map(dealt).collect(),
                    if gpus_each > 1 { "--gpus-per-worker" } else { "--device cuda" },
                )
            }
        };
        for (host, own) in hosts.iter().filter(|(_, own)| is_bound_by_task(own.iter().map(|&rank| &ranks[rank].gpus))) {
            if own.iter().any(|&rank| gpus[rank].is_some_and(|gpu| gpu > 0)) {
                log::warn!("the launcher gave each rank on {host} one GPU of its own choice, which overrides {origin}");
            }
            own.iter().for_each(|&rank| gpus[rank] = gpus[rank].and(Some(0)));
        }
        if choice == DeviceChoice::Cpu {
            gpus.fill(None);
        }
        let cards_of = |rank: usize| {
            gpus[rank].into_iter().flat_map(move |first| ranks[rank].gpus.cards.iter().skip(first).take(gpus_each))
        };
        let seat = |(rank, Sighting { host, gpus: seen, cores }): (usize, &Sighting)| {
            let (gpu, works) = (gpus[rank], is_worker(rank));
            if let Some(fault) = seen.fault.as_ref().filter(|_| works || gpu.is_some()) {
                bail!(
                    "the GPUs of {host} cannot be used: {fault}; build against another libtorch, or pass --device cpu"
                );
            }
            let memory = |gpu: usize| {
                let count = seen.cards.len();
                let remedy = if count == 0 {
                    "pass --device cpu to run without GPUs"
                } else {
                    "check CUDA_VISIBLE_DEVICES or --gpus-per-node"
                };
                ensure!(
                    gpu < count,
                    "{origin} puts rank {rank} on GPU {gpu}, but on {host} it sees {count} GPUs; {remedy}"
                );
                Ok(seen.cards[gpu].memory
                    / workers_of(host)
                        .filter(|&worker| cards_of(worker).any(|card| *card == seen.cards[gpu]))
                        .count()
                        .max(1))
            };
            let threads = if works {
                cores.threads(&workers_of(host).map(|worker| &ranks[worker].cores).collect::<Vec<_>>())
            } else {
                1
            };
            let own = if works { gpus_each } else { 1 };
            let shares: Vec<usize> =
                gpu.into_iter().flat_map(|first| first..first + own).map(memory).collect::<Result<_>>()?;
            Ok(Seat {
                host: host.clone(),
                gpu,
                gpus: own,
                threads,
                trains: works,
                gpu_memory: shares.into_iter().min(),
            })
        };
        ranks.iter().enumerate().map(seat).collect::<Result<_>>().map(Self)
    }
}

/// Whether a host's ranks each see one GPU, and not all the same one, as under SLURM's `--gpus-per-task`.
fn is_bound_by_task<'a>(mut views: impl Iterator<Item = &'a Gpus> + Clone) -> bool {
    views.clone().all(|seen| seen.cards.len() == 1)
        && views.next().is_some_and(|first| views.any(|seen| seen.cards != first.cards))
}

impl fmt::Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let width = self.0.iter().map(|seat| seat.host.len()).fold(4, usize::max);
        write!(formatter, "rank  {:width$}  device   threads  role", "host")?;
        for (rank, seat @ Seat { host, threads, trains, .. }) in self.0.iter().enumerate() {
            let device = seat.device_name();
            let role = match (rank, self.0.len()) {
                (0, 1) => "aggregates and trains",
                (0, _) if *trains => "leads",
                (0, _) => "aggregates",
                _ => "trains",
            };
            write!(formatter, "\n{rank:>4}  {host:width$}  {device:7}  {threads:>7}  {role}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Slot;
    use crate::compute::Card;

    fn sightings(hosts: &str, gpus: usize) -> Vec<Sighting> {
        let gpus = Gpus { cards: (0..gpus as u8).map(|id| Card { id: [id; 16], memory: 60 }).collect(), fault: None };
        hosts
            .split(' ')
            .map(|host| Sighting { host: host.into(), gpus: gpus.clone(), cores: Cores::default() })
            .collect()
    }

    fn mapping(slots: &[(&str, usize)]) -> Request {
        let slots = slots.iter().map(|&(host, gpu)| Slot { host: host.into(), gpu }).collect();
        Request::Mapping(Mapping { origin: "map.yaml: `key`".into(), slots })
    }

    /// Each rank's GPU, with `-` for the CPU, or the error.
    fn place(ranks: &[Sighting], choice: DeviceChoice, request: &Request) -> String {
        let show = |seat: &Seat| seat.gpu.map_or("-".into(), |gpu| gpu.to_string());
        Placement::decide(ranks, choice, Needs::default(), request)
            .map_or_else(|error| error.to_string(), |seats| seats.0.iter().map(show).collect())
    }

    #[test]
    fn labels_go_by_rank_and_real_names_by_host() {
        let ranks = sightings("b.lab a b.lab a", 4);
        assert_eq!(place(&ranks, DeviceChoice::Auto, &mapping(&[("x", 0), ("x", 1), ("y", 2), ("y", 3)])), "0123");
        assert_eq!(
            place(&ranks, DeviceChoice::Auto, &mapping(&[("a.lab", 0), ("a.lab", 1), ("b", 2), ("b", 3)])),
            "2031"
        );
        let error = place(&ranks, DeviceChoice::Cpu, &mapping(&[("a", 0), ("b", 1), ("b", 2), ("b", 3)]));
        assert!(error.starts_with("map.yaml: `key` places 1 ranks on a, but 2 were started there"), "{error}");
    }

    #[test]
    fn without_a_mapping_workers_take_their_hosts_gpus_in_turn() {
        assert_eq!(place(&sightings("a a b a b a", 2), DeviceChoice::Auto, &Request::Dealt), "-00110");
        assert_eq!(place(&sightings("a", 2), DeviceChoice::Auto, &Request::Dealt), "0");
        assert_eq!(place(&sightings("a a", 0), DeviceChoice::Auto, &Request::Dealt), "--");
        assert_eq!(
            place(&sightings("a a a a", 4), DeviceChoice::Auto, &Request::PerServer(2.try_into().unwrap())),
            "0010"
        );
    }

    #[test]
    fn workers_on_one_gpu_divide_its_memory() {
        let seats = Placement::decide(&sightings("a a a a", 2), DeviceChoice::Auto, Needs::default(), &Request::Dealt)
            .unwrap()
            .0;
        assert_eq!(seats.iter().map(|seat| seat.gpu_memory).collect::<Vec<_>>(), [None, Some(30), Some(60), Some(30)]);
    }

    #[test]
    fn ranks_that_were_each_given_one_gpu_take_it() {
        let mut ranks = sightings("a a a a", 1);
        ranks[3].gpus.cards[0].id = [9; 16];
        for request in [Request::Dealt, mapping(&[("x", 0), ("x", 0), ("x", 0), ("x", 1)])] {
            let seats = Placement::decide(&ranks, DeviceChoice::Auto, Needs::default(), &request).unwrap().0;
            assert_eq!(
                Vec::from_iter(seats[1..].iter().map(|seat| seat.gpu.zip(seat.gpu_memory))),
                [Some((0, 30)), Some((0, 30)), Some((0, 60))]
            );
        }
    }

    #[test]
    fn a_gpu_that_is_absent_or_unusable_is_never_swapped_for_the_cpu() {
        let request = mapping(&[("x", 0), ("x", 1)]);
        assert!(
            place(&sightings("a a", 1), DeviceChoice::Auto, &request)
                .contains("puts rank 1 on GPU 1, but on a it sees 1 GPUs")
        );
        assert!(place(&sightings("a a", 0), DeviceChoice::Cuda, &Request::Dealt).contains("sees 0 GPUs"));
        assert_eq!(place(&sightings("a a", 0), DeviceChoice::Cpu, &request), "--");
        let mut ranks = sightings("a b", 1);
        ranks[1].gpus.fault = Some("an old driver".into());
        assert!(
            place(&ranks, DeviceChoice::Auto, &Request::Dealt)
                .starts_with("the GPUs of b cannot be used: an old driver")
        );
    }

    #[test]
    fn a_worker_with_several_gpus_takes_them_in_a_row() {
        let seats = |hosts, gpus, request: &Request| {
            let Placement(seats) = Placement::decide(
                &sightings(hosts, gpus),
                DeviceChoice::Auto,
                Needs { gpus_each: 2, root_trains: false },
                request,
            )?;
            anyhow::Ok(Vec::from_iter(seats[1..].iter().map(|seat| (seat.devices(), seat.gpu_memory.unwrap()))))
        };
        let pair = |first, memory| (vec![Device::Cuda(first), Device::Cuda(first + 1)], memory);
        assert_eq!(seats("a a a a", 5, &Request::Dealt).unwrap(), [pair(0, 30), pair(2, 60), pair(0, 30)]);
        let overlapping = mapping(&[("x", 2), ("x", 0), ("x", 1)]);
        assert_eq!(seats("a a a", 3, &overlapping).unwrap(), [pair(0, 30), pair(1, 30)]);
        let error = seats("a a", 1, &Request::Dealt).unwrap_err().to_string();
        assert!(error.contains("puts rank 1 on GPU 1, but on a it sees 1 GPUs"), "{error}");
    }
}
