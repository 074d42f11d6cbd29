//! An algorithm with its stages and its server: which of them go together, and what they do to a round's uplinks.

use anyhow::{Context, Result, bail, ensure};
use rand::RngExt;
use tch::Tensor;

use super::private::Private;
use super::stages::aggregators::{self, Aggregator, Defence};
use super::stages::attacks::{self, Adversary, Attack, Reach};
use super::stages::{Compression, Privacy, PrivacySettings};
use super::{
    Algorithm, ClientSettings, Cohort, Group, Guarantee, Member, Population, Roster, Selection, ServerSettings,
    Trained, Weighting,
};
use crate::compute::{Descent, Layout, Purpose};
use crate::settings::{Choice, Registry};

/// What a client did not send of its earlier uplinks.
const RESIDUAL: &str = "residual";
/// Published methods that are FedAvg with a server optimizer.
const SERVER_METHODS: [(&str, &str); 4] = [
    ("fedavgm", "{momentum: 0.9}"),
    ("fedadagrad", "{optimizer: adagrad}"),
    ("fedyogi", "{optimizer: yogi}"),
    ("fedadam", "{optimizer: adam}"),
];

/// The kinds that an experiment may name.
pub struct Kinds {
    pub algorithms: Registry<dyn Algorithm>,
    pub aggregators: Registry<dyn Aggregator>,
    pub attacks: Registry<dyn Attack>,
}

impl Default for Kinds {
    fn default() -> Self {
        Self { algorithms: super::registry(), aggregators: aggregators::registry(), attacks: attacks::registry() }
    }
}

/// The keys of an experiment that make a method. What they leave out is filled in.
pub struct MethodSettings<'a> {
    pub algorithm: &'a mut Choice,
    pub selection: &'a mut Option<Selection>,
    pub server: &'a mut ServerSettings,
    pub aggregator: &'a mut Choice,
    pub attack: Option<&'a mut Choice>,
    pub privacy: Option<PrivacySettings>,
    pub compression: Option<Compression>,
    pub client: &'a ClientSettings,
    pub starts_at_random: bool,
}

pub struct Method {
    pub algorithm: Box<dyn Algorithm>,
    pub(super) selection: Selection,
    pub(super) server: ServerSettings,
    defence: Option<Defence>,
    adversary: Option<Adversary>,
    compression: Option<Compression>,
    privacy_settings: Option<PrivacySettings>,
    /// Present once the method is fitted.
    pub privacy: Option<Privacy>,
    pub(super) private: Option<Private>,
    /// Of the statistics that travel.
    statistic_bytes: usize,
}

/// An error that is a result: the settings are sound, and the numbers are no longer finite.
#[derive(Debug)]
pub struct Diverged(String);

impl std::fmt::Display for Diverged {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// What real clients would exchange, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub up: usize,
    pub down: usize,
}

impl Method {
    /// Refuses parts that do not go together. [`Self::fit`] must follow before a round.
    pub fn new(settings: MethodSettings, kinds: &Kinds) -> Result<Self> {
        let MethodSettings {
            algorithm: choice,
            selection,
            server,
            aggregator,
            attack,
            privacy,
            compression,
            client,
            ..
        } = settings;
        let algorithm = kinds.algorithms.build(choice).map_err(|error| {
            let known = SERVER_METHODS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&choice.kind));
            known.map_or(error, |(name, server)| anyhow::anyhow!("{name} is fedavg with `server: {server}`"))
        });
        let algorithm = algorithm.context("`algorithm`")?;
        let defence = Defence::new(aggregator, &kinds.aggregators).context("`aggregator`")?;
        let adversary = attack.map(|choice| Adversary::new(choice, &kinds.attacks)).transpose().context("`attack`")?;
        privacy.iter().try_for_each(PrivacySettings::check)?;
        compression.into_iter().try_for_each(Compression::check)?;

        let selection =
            *selection.get_or_insert(if privacy.is_some() { Selection::Poisson {} } else { Selection::Uniform {} });
        // Weighting by size those that were drawn by size would count it twice.
        let is_unweighted = privacy.is_some() || defence.is_some() || selection == Selection::BySize {};
        server.weighting.get_or_insert(if is_unweighted {
            Weighting::Equal
        } else {
            algorithm.weighting(&client.descent())
        });
        server.resolve(settings.starts_at_random);
        let method = Self {
            algorithm,
            selection,
            server: *server,
            defence,
            adversary,
            compression,
            privacy_settings: privacy,
            privacy: None,
            private: None,
            statistic_bytes: 0,
        };
        method.check_pairs(&choice.kind).map(|()| method)
    }

    fn check_pairs(&self, algorithm: &str) -> Result<()> {
        let (is_private, is_weighted) =
            (self.privacy_settings.is_some(), self.server.weighting == Some(Weighting::Examples));
        let exchanges = [
            ("server", !self.server.is_plain()),
            ("aggregator", self.defence.is_some()),
            ("attack", self.adversary.is_some()),
            ("privacy", is_private),
            ("compression", self.compression.is_some()),
        ];
        if let Some((key, _)) =
            exchanges.iter().find(|(_, is_set)| *is_set && self.algorithm.roster() != Roster::Cohort)
        {
            bail!(
                "`algorithm: {algorithm}` has no server and no updates to combine, so `{key}` has nothing to act on; leave it out"
            );
        }
        let is_ours = |(key, is_set): &&(&str, bool)| *is_set && ["server", "compression"].contains(key);
        if let Some((key, _)) = exchanges.iter().find(is_ours).filter(|_| self.algorithm.replay().is_some()) {
            bail!(
                "`algorithm: {algorithm}` sends a few scalars, from which everyone takes the same step, so `{key}` has nothing to act on; leave it out"
            );
        }
        ensure!(
            !self.server.averages() || self.algorithm.replay().is_none() && self.algorithm.split().is_none(),
            "under `algorithm: {algorithm}` no server holds the model, so `server.average` has nothing to act on; leave it out"
        );
        if self.defence.is_some() {
            ensure!(
                !is_weighted,
                "a robust `aggregator` is unweighted, since an attacker could claim any size; set `server.weighting` to equal"
            );
            if let Some(reason) = self.algorithm.breaks(Guarantee::Robustness) {
                bail!("a robust `aggregator` cannot protect {algorithm}: {reason}");
            }
        }
        let reads_others = self.adversary.as_ref().is_some_and(|adversary| !adversary.ignores_others());
        let faults = [
            self.algorithm.breaks(Guarantee::Privacy).map(|reason| format!("{algorithm}: {reason}")),
            self.defence.is_some().then(|| "a robust `aggregator`: one client can move it further than it can move a mean".into()),
            (self.selection != Selection::Poisson {}).then(|| "this `selection`: the accountant assumes poisson".into()),
            is_weighted.then(|| "weights by examples: set `server.weighting` to equal".into()),
            reads_others.then(|| "attackers that depend on the other clients: use gaussian, sign or label_flip, with `attack.fixed: true`".into()),
        ];
        match faults.into_iter().flatten().find(|_| is_private) {
            Some(fault) => bail!("the epsilon of `privacy` would be false with {fault}"),
            None => Ok(()),
        }
    }

    /// Checks the method against the clients and the model, and derives what follows from them.
    pub fn fit(mut self, population: &Population, layout: &Layout) -> Result<Self> {
        self.statistic_bytes = layout.statistics().trainable_values() as usize * size_of::<f32>();
        ensure!(
            self.statistic_bytes == 0 || self.privacy_settings.is_none() || self.algorithm.replay().is_some(),
            "the epsilon of `privacy` would be false with a model that has buffers, such as batch norm's statistics, which get no noise; use group norm"
        );
        self.private = Private::new(layout, &self.algorithm.private(layout).context("`algorithm`")?);
        if let Some(Private { statistics, .. }) = &self.private {
            ensure!(
                self.privacy_settings.is_none(),
                "the epsilon of `privacy` would be false: the run's model has the mean of what clients keep, with no noise"
            );
            self.statistic_bytes -= statistics * size_of::<f32>();
        }
        self.algorithm.check(population).context("`algorithm`")?;
        let attackers = self.adversary.as_ref().map_or(Ok(1), |adversary| adversary.expected(population))?;
        if let Some(defence) = &mut self.defence {
            defence.fit(attackers, population.clients.per_round).context("`aggregator`")?;
        }
        self.privacy = self.privacy_settings.map(|settings| Privacy::new(settings, population)).transpose()?;
        Ok(self)
    }

    pub fn is_attacked(&self) -> bool {
        self.adversary.is_some()
    }

    /// The error for training that has diverged, with a remedy.
    pub fn diverged(&self, sign: impl std::fmt::Display) -> anyhow::Error {
        let remedy = if self.is_attacked() {
            "the attack may have succeeded; if not, lower `client.lr`"
        } else if self.algorithm.replay().is_some() {
            "lower `client.lr`"
        } else {
            "lower `client.lr`, or set `client.clip_norm`"
        };
        anyhow::Error::msg(Diverged(format!("{sign}; {remedy}")))
    }

    pub(super) fn is_robust(&self) -> bool {
        self.defence.is_some()
    }

    /// Whether rank 0 needs each uplink, and not only their sum.
    pub(super) fn gathers(&self) -> bool {
        self.is_robust() || self.attack(Reach::Cohort).is_some()
    }

    /// The buffers that workers have beside the values, with their first values.
    pub(super) fn sent_buffers(&self, descent: &Descent) -> Vec<(&'static str, f64)> {
        let replayed = self.algorithm.replay().map(|replay| replay.buffers(descent)).unwrap_or_default();
        self.algorithm.shared().iter().map(|&name| (name, 0.0)).chain(replayed).collect()
    }

    /// How many buffers each client remembers.
    pub fn kept(&self, descent: &Descent) -> usize {
        self.algorithm.kept(descent).len() + usize::from(self.compression.is_some_and(Compression::feeds_back))
    }

    /// Whether clients remember anything.
    pub fn keeps_state(&self, descent: &Descent) -> bool {
        self.kept(descent) > 0 || self.private.is_some()
    }

    pub(super) fn attack(&self, reach: Reach) -> Option<&dyn Attack> {
        self.adversary.as_ref().map(|adversary| &*adversary.attack).filter(|attack| attack.reach() == reach)
    }

    /// On rank 0: who takes part in a round, and how.
    pub fn enlist(&self, population: &Population, round: usize) -> Cohort {
        let drops = |client: &usize| {
            let chance = population.settings.drop_probability.0;
            chance > 0.0 && population.seed.stream(Purpose::Absence, [round, *client]).random_bool(chance)
        };
        let (mut dropped, mut clients): (Vec<usize>, Vec<usize>) = match self.algorithm.roster() {
            Roster::Cohort => self.selection.draw(population, round).into_iter().partition(drops),
            Roster::Only(client) => (Vec::new(), vec![client]),
            Roster::Pooled => (Vec::new(), vec![0]),
        };
        if self.defence.as_ref().is_some_and(|defence| clients.len() < defence.least_cohort()) {
            log::warn!("round {round} is given up: its {} clients are too few for the aggregator", clients.len());
            dropped.append(&mut clients);
            dropped.sort_unstable();
        }
        let weight = |client| if self.server.weighting == Some(Weighting::Equal) { 1 } else { population.size(client) };
        // The size of a private cohort is a secret, so the divisor is what it is on average.
        let total = if self.privacy.is_some() {
            population.clients.per_round
        } else {
            clients.iter().copied().map(weight).sum()
        };
        let attackers = self
            .adversary
            .as_ref()
            .map(|adversary| adversary.attackers(population, round, &clients))
            .unwrap_or_default();
        let member = |client| Member {
            client,
            share: (weight(client) as f64 / total as f64) as f32,
            attacks: attackers.binary_search(&client).is_ok(),
        };
        Cohort { round, members: clients.into_iter().map(member).collect(), dropped }
    }

    /// On a worker: trains a group, and passes its uplinks through the clients' stages.
    pub(super) fn train(&self, group: &mut Group) -> Result<Trained> {
        let mut trained = self.algorithm.train(group)?;
        let (seed, round) = (group.population.seed, group.round);
        let members: Vec<Member> = group.members.iter().map(|(member, _)| *member).collect();
        for (place, member) in members.iter().enumerate().filter(|(_, member)| member.attacks) {
            if let Some(attack) = self.attack(Reach::Own) {
                let own = trained.changes.dense().narrow(0, place as i64, 1);
                attack.forge(&own, &[0], &mut seed.stream(Purpose::Forgery, [round, member.client]));
            }
        }
        if let Some(compression) = self.compression {
            let uplinks = trained.changes.dense();
            let owed =
                compression.feeds_back().then(|| anyhow::Ok(group.recall(RESIDUAL)?.g_add_(uplinks))).transpose()?;
            for (member, place) in members.iter().zip(0..) {
                let random = &mut seed.stream(Purpose::Rounding, [round, member.client]);
                uplinks.get(place).copy_(&compression.apply(&owed.as_ref().unwrap_or(uplinks).get(place), random));
            }
            // A client that failed once must not fail for ever.
            owed.into_iter()
                .try_for_each(|mut owed| group.remember(RESIDUAL, &owed.g_sub_(uplinks).nan_to_num_(0.0, 0.0, 0.0)))?;
        }
        self.privacy.iter().for_each(|privacy| trained.changes.clip(privacy.settings.clip_norm.0));
        Ok(trained)
    }

    /// On rank 0: passes the uplinks through the server's stages. `received` is each member's uplink if the method
    /// gathers, and else their weighted sum. It gives their aggregate, unless there is nothing to move the model by, and
    /// the places of those that were discarded.
    pub(super) fn aggregate(
        &self,
        received: &Tensor,
        cohort: &Cohort,
        population: &Population,
    ) -> Result<(Option<Tensor>, Vec<usize>)> {
        if cohort.members.is_empty() && self.privacy.is_none() {
            return Ok((None, Vec::new()));
        }
        if let (Some(attack), attackers @ [_, ..]) = (self.attack(Reach::Cohort), &cohort.attackers()[..]) {
            attack.forge(received, attackers, &mut population.seed.stream(Purpose::Forgery, [cohort.round, 0]));
        }
        let shares = || Tensor::from_slice(&Vec::from_iter(cohort.members.iter().map(|member| member.share)));
        let (aggregate, discarded) = match &self.defence {
            Some(defence) => defence.aggregate_each(
                received,
                self.algorithm.replay().map_or(1, |replay| replay.shape(cohort.round, population)[0]),
            )?,
            None if self.gathers() => (received.tr().mv(&shares()), Vec::new()),
            None => (received.shallow_clone(), Vec::new()),
        };
        self.privacy.iter().for_each(|privacy| privacy.add_noise(&aggregate, population, cohort.round));
        Ok((Some(self.algorithm.conclude(aggregate, cohort, population)), discarded))
    }

    /// How many numbers a client sends, for a model with this many trainable values.
    pub(super) fn uplink_length(&self, values: usize, round: usize, population: &Population) -> usize {
        self.algorithm.replay().map_or(values, |replay| replay.shape(round, population).iter().product())
    }

    /// Of a round with a whole cohort. In the long run, every client reads a log once.
    pub fn usual_traffic(&self, values: usize, population: &Population) -> Traffic {
        let cohort = population.clients.per_round;
        match self.algorithm.replay().map(|replay| replay.shape(1, population)) {
            Some([steps, each]) => Traffic {
                up: cohort * steps * each * size_of::<f32>(),
                down: population.count() * steps * (each * size_of::<f32>() + size_of::<u64>())
                    + cohort * steps * size_of::<u64>(),
            },
            None => self.traffic(values, [cohort, 0, 0]),
        }
    }

    /// Of a cohort, for a model with this many trainable values.
    pub(super) fn traffic(&self, values: usize, [members, attackers, dropped]: [usize; 3]) -> Traffic {
        if self.algorithm.roster() != Roster::Cohort {
            return Traffic::default();
        }
        let values = values - self.private.as_ref().map_or(0, Private::trainable_values);
        let (whole, shared) = (values * size_of::<f32>(), self.algorithm.shared().len());
        // What attackers forge together is not compressed.
        let uncompressed = if self.attack(Reach::Cohort).is_some() { attackers } else { 0 };
        let compressed = self.compression.map_or(whole, |compression| compression.bytes(values));
        Traffic {
            up: (members - uncompressed) * compressed
                + (uncompressed + members * shared) * whole
                + members * self.statistic_bytes,
            down: (members + dropped) * ((1 + shared) * whole + self.statistic_bytes),
        }
    }
}
