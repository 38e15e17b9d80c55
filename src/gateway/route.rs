//! The gateway as a name server. Its routes name only its own ports.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Gateway, access};
use crate::broker::rocketmq::member::call::Answer;
use crate::broker::rocketmq::wire::{Command, code, status};
use crate::config;
use crate::error::{Error, Result};
use crate::sync::lock;

const OWN_BROKER: &str = "mqrun-gateway";
const READ: u64 = 4;
const WRITE: u64 = 2;
/// A client gives up after 3 s, and may then close the connection that its pulls are on.
const LOOKUP_WAIT: Duration = Duration::from_millis(2500);
/// A broker that creates topics on demand copies this one. Clients use this many of its queues.
const TEMPLATE_TOPIC: &str = "TBW102";
const TEMPLATE_QUEUES: u64 = 4;

#[derive(Default)]
pub(super) struct Routes {
    /// The last topic that was asked for and differs from a supervised one only in its namespace.
    pub near_miss: Option<String>,
    /// These two are by supervised topic. The count never falls, since a client forgets what it is running when a queue goes.
    virtual_queues: BTreeMap<String, usize>,
    /// For while no name server answers.
    last: BTreeMap<String, Value>,
}

fn empty_route() -> Value {
    json!({"brokerDatas": [], "queueDatas": [], "filterServerTable": {}})
}

fn items<'a>(route: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> {
    route.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().filter(|item| item.is_object())
}

impl Gateway {
    /// Gives its topics a virtual queue for each job that it may run.
    pub(super) fn make_room_for(&self, consumer: &config::Consumer) {
        let mut routes = lock(&self.routes);
        for topic in &consumer.topics {
            let count = routes.virtual_queues.entry(self.full_name(topic)).or_default();
            *count = consumer.concurrency.max(*count);
        }
    }

    fn virtual_queues(&self, topic: &str) -> usize {
        lock(&self.routes).virtual_queues.get(topic).copied().unwrap_or(0)
    }

    /// Answers a request that is meant for a name server.
    pub(super) async fn look_up(self: &Arc<Self>, request: Command) -> Command {
        let found = match request.text("topic").filter(|_| request.code() == code::ROUTE) {
            Some(topic) => self
                .route(topic)
                .await
                .map(|route| route.map(|route| Command::new(status::SUCCESS).with_body(route.to_string()))),
            None => self.ask(request.without(&access::CREDENTIALS).renumbered(), Ok).await,
        };
        match found {
            Ok(Some(response)) => response,
            Ok(None) => {
                Command::new(status::NO_TOPIC).with_remark("no name server has a route for this topic")
            }
            Err(error) => {
                Command::new(status::SYSTEM_ERROR).with_remark(format_args!("mqrun's gateway: {error}"))
            }
        }
    }

    async fn ask<T>(&self, request: Command, read: impl Fn(Command) -> Answer<T>) -> Result<Option<T>> {
        crate::pace::within(LOOKUP_WAIT, async { Ok(self.name_servers.ask(request, read).await?) }).await
    }

    async fn route(self: &Arc<Self>, topic: &str) -> Result<Option<Value>> {
        if topic.strip_prefix("%RETRY%").is_some_and(|group| self.supervises_group(group)) {
            // An orderly listener sends there what it has given up on.
            return Ok(Some(self.with_own_broker(empty_route(), 0, 1)));
        }
        if !self.supervises_topic(topic) {
            let bare = |name: &str| name.rsplit('%').next().map(str::to_owned);
            if !topic.starts_with('%') && self.subscriptions.iter().any(|one| bare(&one.topic) == bare(topic))
            {
                lock(&self.routes).near_miss = Some(topic.into());
            }
            return self.real_route(topic).await;
        }
        match self.route_for_sending(topic).await {
            Ok(route) => drop(lock(&self.routes).last.insert(topic.into(), route)),
            // The listener can do without. The consumer reports name servers that are down.
            Err(error) => tracing::debug!("no route for {topic}: {error}"),
        }
        let route = lock(&self.routes).last.get(topic).cloned().unwrap_or_else(empty_route);
        Ok(Some(self.with_own_broker(route, self.virtual_queues(topic), 0)))
    }

    /// With the gateway's ports in place of the brokers' addresses.
    async fn real_route(self: &Arc<Self>, topic: &str) -> Result<Option<Value>> {
        let request = Command::new(code::ROUTE).with("topic", topic);
        let Some(mut route) = self.ask(request, |response| response.success()?.json::<Value>()).await? else {
            return Ok(None);
        };
        if !route["brokerDatas"].is_array() || !route["queueDatas"].is_array() {
            return Err(Error::failed("the name server's answer is not a route"));
        }
        for broker in items(&mut route, "brokerDatas") {
            for address in broker["brokerAddrs"].as_object_mut().into_iter().flat_map(|all| all.values_mut())
            {
                *address = self.stand_in(address.as_str().unwrap_or_default())?.into();
            }
        }
        Ok(Some(route))
    }

    /// A supervised topic's real queues, which the program may write to and must not read.
    async fn route_for_sending(self: &Arc<Self>, topic: &str) -> Result<Value> {
        let (mut route, most) = match self.real_route(topic).await? {
            Some(route) => (route, u64::MAX),
            // As a client does, since a name server that has just restarted knows no topic.
            None if let Some(last) =
                lock(&self.routes).last.get(topic).filter(|last| last["brokerDatas"][0].is_object()) =>
            {
                return Ok(last.clone());
            }
            // A producer would turn to the template only if the topic had no route at all.
            None => (self.real_route(TEMPLATE_TOPIC).await?.unwrap_or_else(empty_route), TEMPLATE_QUEUES),
        };
        for queues in items(&mut route, "queueDatas") {
            queues["perm"] = (queues["perm"].as_u64().unwrap_or(0) & WRITE).into();
            queues["writeQueueNums"] = queues["writeQueueNums"].as_u64().unwrap_or(0).min(most).into();
        }
        Ok(route)
    }

    fn with_own_broker(&self, mut route: Value, readable: usize, writable: usize) -> Value {
        let broker =
            json!({"cluster": OWN_BROKER, "brokerName": OWN_BROKER, "brokerAddrs": {"0": self.address}});
        let queues = json!({
            "brokerName": OWN_BROKER, "perm": if writable == 0 { READ } else { READ | WRITE },
            "readQueueNums": readable, "writeQueueNums": writable, "topicSysFlag": 0,
        });
        for (key, item) in [("brokerDatas", broker), ("queueDatas", queues)] {
            if let Some(all) = route[key].as_array_mut() {
                all.push(item);
            }
        }
        route
    }
}
