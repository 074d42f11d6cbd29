//! The way that long values take from rank 0 to all others.
//!
//! Open MPI's own broadcast is blind to hosts: for 64 hosts of 8 ranks, the first sends every value to others 48 times.
//! Here the hosts' first ranks form a binary tree, and each heads another within its host.

use std::collections::HashMap;

/// One rank's neighbours.
pub struct Branch {
    pub parent: Option<usize>,
    /// Three at most, of which two at most are on other hosts.
    pub children: Vec<usize>,
}

impl Branch {
    /// `hosts` has each rank's.
    pub fn of(rank: usize, hosts: &[String]) -> Self {
        let (mut firsts, mut on_host) = (Vec::new(), HashMap::<&str, Vec<usize>>::new());
        let mut parents: Vec<Option<usize>> = Vec::new();
        for (rank, host) in hosts.iter().enumerate() {
            let fellows = on_host.entry(host).or_default();
            let parent = match fellows.len() {
                0 => firsts.len().checked_sub(1).map(|others| firsts[others / 2]),
                earlier => Some(fellows[earlier / 2]),
            };
            firsts.extend(fellows.is_empty().then_some(rank));
            fellows.push(rank);
            parents.push(parent);
        }
        Self {
            parent: parents[rank],
            children: (0..hosts.len()).filter(|&other| parents[other] == Some(rank)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_reach_every_rank_in_few_steps_and_enter_each_host_once() {
        let placements: [fn(usize) -> usize; 4] = [|_| 0, |rank| rank / 8, |rank| rank % 64, |rank| rank];
        for host_of in placements {
            let hosts = Vec::from_iter((0..513).map(|rank| host_of(rank).to_string()));
            let branches = Vec::from_iter((0..513).map(|rank| Branch::of(rank, &hosts)));
            let mut crossings = 0;
            for (rank, Branch { children, .. }) in branches.iter().enumerate() {
                let way = Vec::from_iter(std::iter::successors(Some(rank), |&own| branches[own].parent));
                let remote = children.iter().filter(|&&child| hosts[child] != hosts[rank]).count();
                assert!(way.len() <= 11 && way.last() == Some(&0) && children.len() <= 3 && remote <= 2, "{way:?}");
                assert!(children.iter().all(|&child| branches[child].parent == Some(rank)));
                crossings += remote;
            }
            assert_eq!(crossings, (0..513).map(host_of).max().unwrap());
        }
    }
}
