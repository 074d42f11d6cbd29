//! A federated-learning simulator for HPC clusters. Each module uses only those listed after it.

pub mod cli;

pub mod run;

pub mod federation;

pub mod cluster;

pub mod task;

pub mod model;

pub mod data;

pub mod compute;

pub mod settings;
