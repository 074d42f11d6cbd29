//! The epsilon of rounds that each add Gaussian noise to the sum of a Poisson sample, by Renyi differential privacy
//! (Mironov et al., 2019, arXiv:1908.10530). Two populations are neighbours if one has a client that the other lacks.

use tch::{Device, Kind, Tensor};

/// One round's divergence at each order.
pub struct Accountant(Vec<(f64, f64)>);

impl Accountant {
    pub fn new(sampling_rate: f64, noise_multiplier: f64) -> Self {
        // The orders that `dp_accounting` takes by default.
        let orders = (11..110)
            .map(|tenths| f64::from(tenths) / 10.0)
            .chain((11..64).chain([128, 256, 512, 1024]).map(f64::from));
        Self(orders.map(|order| (order, divergence(sampling_rate, noise_multiplier, order))).collect())
    }

    /// By proposition 12 of Canonne et al. (2020, arXiv:2004.00010), at the best order.
    pub fn epsilon(&self, rounds: usize, delta: f64) -> f64 {
        let at_order = |&(order, divergence): &(f64, f64)| match divergence * rounds as f64 {
            // The total variation is then below delta.
            total if delta * delta + (-total).exp_m1() > 0.0 => 0.0,
            total => total + (-1.0 / order).ln_1p() - (delta * order).ln() / (order - 1.0),
        };
        self.0.iter().map(at_order).fold(f64::INFINITY, f64::min).max(0.0)
    }
}

/// By the series of the paper's section 3.3, which for a whole order is exact. For another, its later terms alternate in
/// sign. Like `dp_accounting`, we add their magnitudes, which errs on the safe side, and give up after 1,000.
fn divergence(rate: f64, deviation: f64, order: f64) -> f64 {
    const TERMS: i64 = 1000;
    const NEGLIGIBLE: f64 = -30.0;
    let variance = deviation * deviation;
    if rate == 1.0 {
        return order / (2.0 * variance);
    }
    let terms = if order.fract() == 0.0 { order as i64 + 2 } else { TERMS };
    let (term, split) = (Tensor::arange(terms, (Kind::Double, Device::Cpu)), variance * (1.0 / rate - 1.0).ln() + 0.5);
    let log_binomials = Tensor::from(order + 1.0).lgamma() - (&term + 1.0).lgamma() - (order + 1.0 - &term).lgamma();
    let half = |power: Tensor, side: f64| {
        let log_tail = ((split - &power) * (side / deviation)).special_log_ndtr();
        &log_binomials
            + &power * rate.ln()
            + (order - &power) * (-rate).ln_1p()
            + (power.square() - &power) / (2.0 * variance)
            + log_tail
    };
    let logs = Tensor::stack(&[half(term.copy(), 1.0), half(order - &term, -1.0)], 1);
    let log_moment = logs.logsumexp([0, 1], false).double_value(&[]);
    // Rounding must not pass for perfect privacy.
    if logs.get(terms - 1).max().double_value(&[]) - log_moment < NEGLIGIBLE {
        log_moment.max(1e-14) / (order - 1.0)
    } else {
        f64::INFINITY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergences_equal_their_closed_forms() {
        for deviation in [0.05, 0.3, 1.0, 20.0_f64] {
            let is_near = |found: f64, expected: f64| (found / expected - 1.0).abs() < 1e-5;
            assert!(is_near(divergence(1.0 - 1e-12, deviation, 7.5), divergence(1.0, deviation, 7.5)), "{deviation}");
            assert!(
                is_near(divergence(0.01, deviation, 2.0), (1e-4 * deviation.powi(-2).exp_m1()).ln_1p()),
                "{deviation}"
            );
        }
    }

    #[test]
    fn epsilons_are_within_a_percent_of_dp_accountings() {
        let cases: Vec<(f64, f64, usize, f64, f64)> =
            serde_json::from_str(include_str!("../../../tests/fixtures/epsilons.json")).unwrap();
        let gap = |&(rate, noise, rounds, delta, expected): &(f64, f64, usize, f64, f64)| {
            let found = Accountant::new(rate, noise).epsilon(rounds, delta);
            assert!(
                (found - expected).abs() <= 0.01 * expected,
                "{rate} {noise} {rounds} {delta}: {found}, not {expected}"
            );
            (found / expected - 1.0).abs()
        };
        println!("{} cases, within {:.1e}", cases.len(), cases.iter().map(gap).fold(0.0, f64::max));
    }
}
