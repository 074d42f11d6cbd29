//! A model's parameters, and where each trainable one lies in the flat buffer that ranks exchange.

use std::collections::BTreeSet;

use tch::Tensor;

/// Names one parameter of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Param(pub(super) usize);

impl Param {
    /// Its place in the order of declaration.
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Clone)]
pub struct Spec {
    pub name: String,
    pub shape: Vec<i64>,
    pub trainable: bool,
}

impl Spec {
    pub fn values(&self) -> i64 {
        self.shape.iter().product()
    }
}

/// Trainable parameters lie end to end, in the order of their declaration.
#[derive(Clone, Default)]
pub struct Layout {
    specs: Vec<Spec>,
    lookup: Option<Param>,
    /// Parameters that a training pass itself updates, as batch norm does. They have no gradient.
    statistics: BTreeSet<usize>,
}

impl Layout {
    pub fn declare(&mut self, spec: Spec) -> Param {
        self.specs.push(spec);
        Param(self.specs.len() - 1)
    }

    /// Notes that `table` is only ever read by token id, so that a client need hold only the rows of its own tokens.
    pub fn mark_lookup(&mut self, table: Param) {
        assert_eq!(table, Param(0), "the table comes first, so that cutting it leaves the rest in one piece");
        self.lookup = self.specs[0].trainable.then_some(table);
    }

    pub fn mark_statistic(&mut self, param: Param) {
        self.statistics.insert(param.0);
    }

    pub fn is_statistic(&self, param: Param) -> bool {
        self.statistics.contains(&param.0)
    }

    /// The layout of the statistics' own flat buffer, in which they count as trainable.
    pub fn statistics(&self) -> Self {
        self.of_these(|param| self.is_statistic(param))
    }

    /// The trainable table that was marked, if any.
    pub fn lookup(&self) -> Option<Param> {
        self.lookup
    }

    pub fn spec(&self, param: Param) -> &Spec {
        &self.specs[param.0]
    }

    pub fn iter(&self) -> impl Iterator<Item = (Param, &Spec)> {
        self.specs.iter().enumerate().map(|(index, spec)| (Param(index), spec))
    }

    /// The same parameters, of which only those that `is_kept` names still train.
    pub fn only(&self, is_kept: impl Fn(Param) -> bool) -> Self {
        self.of_these(|param| self.spec(param).trainable && is_kept(param))
    }

    /// The layout of a flat buffer of just the parameters that `is_held` names, each of which trains or is a statistic.
    pub fn of_these(&self, is_held: impl Fn(Param) -> bool) -> Self {
        let specs = self.iter().map(|(param, spec)| Spec { trainable: is_held(param), ..spec.clone() });
        Self { specs: specs.collect(), ..Self::default() }
    }

    pub fn trainable_values(&self) -> i64 {
        self.specs.iter().filter(|spec| spec.trainable).map(Spec::values).sum()
    }

    pub fn frozen_values(&self) -> i64 {
        self.specs.iter().map(Spec::values).sum::<i64>() - self.trainable_values()
    }

    /// As [`Self::views`], with those of the statistics too.
    pub fn all_views(&self, flat: &Tensor, lookup_rows: Option<i64>, statistics: &Tensor) -> Vec<Option<Tensor>> {
        let views = self.views(flat, lookup_rows);
        if self.statistics.is_empty() {
            return views;
        }
        views
            .into_iter()
            .zip(self.statistics().views(statistics, None))
            .map(|(value, statistic)| value.or(statistic))
            .collect()
    }

    /// Each trainable parameter's view of `flat`, `[clients, values]`, and `None` for each frozen one.
    /// `lookup_rows` is the number of rows that `flat` holds of the lookup table, if not all.
    pub fn views(&self, flat: &Tensor, lookup_rows: Option<i64>) -> Vec<Option<Tensor>> {
        let (clients, mut offset) = (flat.size()[0], 0);
        let view = |(param, spec): (Param, &Spec)| {
            spec.trainable.then(|| {
                let mut shape = [&[clients], &spec.shape[..]].concat();
                if let Some(rows) = lookup_rows.filter(|_| self.lookup == Some(param)) {
                    shape[1] = rows;
                }
                let length = shape[1..].iter().product();
                offset += length;
                flat.narrow(1, offset - length, length).view(&shape[..])
            })
        };
        self.iter().map(view).collect()
    }
}
