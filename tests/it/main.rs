//! The real binary, with real signals, children and servers. `tests/run` starts what these need.

mod conformance;
mod control;
mod dedup;
mod docs;
mod examples;
mod files;
mod handlers;
mod hygiene;
mod library;
mod limits;
mod mending;
mod nacos;
mod observe;
mod outbox;
mod rabbitmq;
mod resources;
mod rocketmq;
mod stop;
mod support;
mod systemd;
