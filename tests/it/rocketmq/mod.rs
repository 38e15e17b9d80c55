//! What is particular to RocketMQ.

mod access;
mod cluster;
mod deploys;
mod faults;
mod java;
mod notes;
mod offsets;
mod others;
