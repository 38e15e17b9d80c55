//! What is particular to RocketMQ.

pub mod access;
mod cluster;
mod deploys;
mod faults;
pub mod java;
mod notes;
mod offsets;
mod others;
mod rolls;
mod sending;
mod shared_connections;
mod topics;
