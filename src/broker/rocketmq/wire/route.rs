//! Asks the name servers where a topic's queues are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use serde::Deserialize;

use super::{Command, Lane, code, status};
use crate::broker::rocketmq::member::call::{Answer, Fault, Master, Share};
use crate::config;

const MAX_QUEUES: i64 = 16_384;
const MASTER_ID: &str = "0";
const READ: i32 = 4;
const WRITE: i32 = 2;

pub(crate) struct NameServers {
    servers: Vec<Master>,
    /// The last one that gave a route.
    preferred: AtomicUsize,
    pub lane: Lane,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Route {
    broker_datas: Vec<BrokerData>,
    queue_datas: Vec<QueueData>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BrokerData {
    broker_name: String,
    broker_addrs: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct QueueData {
    broker_name: String,
    perm: i32,
    read_queue_nums: u16,
    write_queue_nums: u16,
}

impl NameServers {
    pub fn new(config: &Arc<config::RocketMq>) -> Self {
        let servers = config
            .name_servers
            .iter()
            .map(|address| Master { name: address[..].into(), address: address[..].into() });
        Self {
            servers: servers.collect(),
            preferred: AtomicUsize::new(0),
            lane: Lane::new(config, Duration::from_secs(4)),
        }
    }

    /// None only if no name server knows the topic: one that has just restarted knows none.
    pub async fn route(&self, topic: &str) -> Answer<Option<Vec<Share>>> {
        self.ask(Command::new(code::ROUTE).with("topic", topic), |response| {
            shares(response.success()?.json()?)
        })
        .await
    }

    /// Asks each in turn, until `read` accepts a response. None if they say that there is no such topic.
    pub async fn ask<T>(&self, request: Command, read: impl Fn(Command) -> Answer<T>) -> Answer<Option<T>> {
        let (first, mut faults) = (self.preferred.load(Relaxed), Vec::new());
        for index in (first..self.servers.len()).chain(0..first) {
            let response = self.lane.ask(&self.servers[index], request.clone()).await;
            if response.as_ref().is_ok_and(|response| response.code() == status::NO_TOPIC) {
                continue;
            }
            match response.and_then(&read) {
                Ok(value) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(Some(value));
                }
                Err(fault) => faults.push(fault.text),
            }
        }
        if faults.len() < self.servers.len() { Ok(None) } else { Err(Fault::lost(faults.join("; "))) }
    }
}

fn shares(route: Route) -> Answer<Vec<Share>> {
    let queues = route
        .queue_datas
        .iter()
        .map(|data| i64::from(data.read_queue_nums.max(data.write_queue_nums).max(1)));
    if queues.sum::<i64>() > MAX_QUEUES {
        return Err(Fault::refused(format_args!("the topic has more than the limit of {MAX_QUEUES} queues")));
    }
    let masters: BTreeMap<_, _> =
        route.broker_datas.iter().map(|data| (&data.broker_name, data.broker_addrs.get(MASTER_ID))).collect();
    let by_name: BTreeMap<_, _> = route.queue_datas.iter().map(|data| (&data.broker_name, data)).collect();
    let share = |data: &QueueData| Share {
        broker: data.broker_name.as_str().into(),
        address: masters.get(&data.broker_name).copied().flatten().map(|address| address.as_str().into()),
        readable: if data.perm & READ == 0 { 0 } else { data.read_queue_nums.into() },
        writable: if data.perm & WRITE == 0 { 0 } else { data.write_queue_nums.into() },
        usable: data.read_queue_nums.min(data.write_queue_nums).into(),
    };
    Ok(by_name.into_values().map(share).collect())
}
