//! The tests that go through the binary and the public API. They are one program, which links once and fills all cores.

mod algorithms;
mod check;
mod common;
mod data;
mod decomfl;
mod detection;
mod examples;
mod failures;
mod formats;
mod invariants;
mod language;
mod launches;
mod mapping;
mod methods;
mod own_models;
mod partitions;
mod reports;
mod resnet;
mod resume;
mod runs;
mod schema;
mod small_models;
mod split;
mod sweeps;
mod transformers;
mod tuning;
