//! Messages between any two ranks. Sending never waits, so that ranks which feed each other can work at the same time.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use mpi::request::scope;
use mpi::traits::{Communicator, Destination, Source};

use super::link::{complete, complete_when_met};

/// The collectives and the watch have others.
const LENGTH_TAG: mpi::Tag = 2;
const PIECE_TAG: mpi::Tag = 3;

/// One rank's messages to another arrive in order.
pub struct Post {
    outbox: Sender<(usize, Vec<u8>)>,
    sender: JoinHandle<()>,
    piece_bytes: usize,
}

impl Post {
    pub(super) fn open(piece_bytes: usize) -> Self {
        let (outbox, waiting) = mpsc::channel::<(usize, Vec<u8>)>();
        // MPI moves a message only while its sender calls MPI, so a thread does that while the rank computes.
        let send_all = move || {
            for (rank, bytes) in waiting {
                let (rank, length) = (rank as i32, bytes.len() as u64);
                scope(|scope| {
                    complete_when_met(|world| {
                        world.process_at_rank(rank).immediate_send_with_tag(scope, &length, LENGTH_TAG)
                    })
                });
                for piece in bytes.chunks(piece_bytes) {
                    scope(|scope| {
                        complete_when_met(|world| {
                            world.process_at_rank(rank).immediate_send_with_tag(scope, piece, PIECE_TAG)
                        })
                    });
                }
            }
        };
        Self { outbox, sender: thread::spawn(send_all), piece_bytes }
    }

    pub fn send(&self, rank: usize, bytes: Vec<u8>) {
        self.outbox.send((rank, bytes)).expect("the sender lives as long as its outbox");
    }

    /// Sleeps until a message comes from any rank.
    pub fn receive(&self) -> Vec<u8> {
        let mut length = 0_u64;
        let from = scope(|scope| {
            complete_when_met(|world| {
                world.any_process().immediate_receive_into_with_tag(scope, &mut length, LENGTH_TAG)
            })
        });
        let mut bytes = vec![0; length as usize];
        for piece in bytes.chunks_mut(self.piece_bytes) {
            scope(|scope| {
                complete(|world| {
                    world.process_at_rank(from.source_rank()).immediate_receive_into_with_tag(scope, piece, PIECE_TAG)
                })
            });
        }
        bytes
    }

    /// Waits until all that was sent has gone.
    pub fn close(self) {
        drop(self.outbox);
        drop(self.sender.join());
    }
}
