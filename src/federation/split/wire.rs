//! The leader's way to its followers: over MPI, or by calling them in its own process.

use std::collections::VecDeque;

use anyhow::{Context, Result};

use super::Follower;
use crate::cluster::Post;

pub enum Wire<'a> {
    Ranks(Post),
    /// With the messages that wait for the leader.
    Local(Vec<Follower<'a>>, VecDeque<Vec<u8>>),
}

impl Wire<'_> {
    pub(super) fn send(&mut self, party: usize, bytes: Vec<u8>) -> Result<()> {
        match self {
            Self::Ranks(post) => post.send(party, bytes),
            Self::Local(followers, inbox) => {
                let mut waiting = VecDeque::from([(party, bytes)]);
                while let Some((party, bytes)) = waiting.pop_front() {
                    match party.checked_sub(1) {
                        Some(place) => {
                            _ = followers[place].handle(&bytes, &mut |to, answer| waiting.push_back((to, answer)))?
                        }
                        None => inbox.push_back(bytes),
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn receive(&mut self) -> Result<Vec<u8>> {
        match self {
            Self::Ranks(post) => Ok(post.receive()),
            Self::Local(_, inbox) => inbox.pop_front().context("the followers have nothing to say"),
        }
    }

    pub(super) fn close(self) {
        if let Self::Ranks(post) = self {
            post.close();
        }
    }
}
