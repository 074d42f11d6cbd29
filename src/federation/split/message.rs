//! All that crosses between the parties once a run has begun.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use tch::{Cuda, Device};

use super::packed::Packed;
use crate::federation::Index;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// From the leader, and like its other orders passed along the followers: the files of the checkpoint that it goes on from.
    Restore(Index),
    /// From the leader, before the round's first step.
    Begin {
        round: usize,
    },
    /// From each party to the next, and from the last to the leader.
    Forward {
        /// For each example, the length of each of its sequences.
        lengths: Vec<Vec<u32>>,
        errand: Errand,
        activations: Packed,
    },
    /// The other way round, for the oldest micro-batch that has not come back.
    Backward(Packed),
    /// To the leader, after a step's last backward pass.
    SquaredNorm {
        party: usize,
        value: f64,
    },
    /// From the leader. Without an update, the step is skipped.
    Step(Option<Update>),
    /// From the leader, after the round's last step.
    End,
    /// The answer to that.
    Report {
        party: usize,
        effort: Effort,
        files: Index,
    },
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    Evaluate,
    Train,
    /// The last micro-batch of a step.
    TrainLast,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Update {
    /// On the gradient: clipping, over the loss scale.
    pub factor: f64,
    pub rate: f64,
    /// Of the steps that were taken, from 0.
    pub number: usize,
}

/// What a party spent on a round's training.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Effort {
    /// Receiving, forward, sending, backward, and updating.
    pub seconds: [f64; 5],
    pub bytes_sent: usize,
    pub bytes_received: usize,
}

#[derive(Clone, Copy)]
pub enum Phase {
    /// With the wait for it.
    Receive,
    Forward,
    Send,
    Backward,
    /// The optimizer, and saving.
    Update,
}

pub struct Stopwatch {
    pub effort: Effort,
    last: Instant,
    device: Device,
}

impl Stopwatch {
    pub fn start(device: Device) -> Self {
        Self { effort: Effort::default(), last: Instant::now(), device }
    }

    /// Counts the time since the last lap towards a phase.
    pub fn lap(&mut self, phase: Phase) {
        if let Device::Cuda(gpu) = self.device {
            Cuda::synchronize(gpu as i64);
        }
        self.effort.seconds[phase as usize] +=
            std::mem::replace(&mut self.last, Instant::now()).elapsed().as_secs_f64();
    }
}
