//! What is particular to RocketMQ.

mod access;
mod cluster;
mod deploys;
mod faults;
mod java;
mod offsets;
mod others;
