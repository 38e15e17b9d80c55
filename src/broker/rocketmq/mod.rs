//! Apache RocketMQ, with every queue handed over under the broker's lock.
//!
//! `member` decides, `calls` turns its calls into requests on the `wire`, and `source` drives the two.

mod admin;
mod browse;
mod calls;
mod dead;
mod find;
mod group;
mod group_admin;
mod history;
pub(crate) mod inspect;
mod join;
mod known;
mod layout;
pub(crate) mod member;
mod offsets;
mod origin;
mod own_offsets;
mod peers;
pub(crate) mod pop;
mod presence;
pub(crate) mod records;
pub(crate) mod roster;
mod send;
mod source;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::admin::Admin;
use super::{Broker, Patience, Sent, Sink, Source, Subscription};
use crate::config;
use crate::error::{Error, Result};
use crate::message::Outgoing;

/// Every broker has this group, for tools that only look.
const TOOLS_GROUP: &str = "TOOLS_CONSUMER";

pub(crate) struct RocketMq {
    config: Arc<config::RocketMq>,
    name_servers: wire::NameServers,
    sender: send::Sender,
    pools: group::Pools,
    onlooker_pools: group::Pools,
    /// `namespace%`, or nothing.
    prefix: String,
    /// By group. They outlast each stay in a group, so that a pause that a broker loses is written back.
    pauses: Mutex<BTreeMap<String, Arc<roster::KnownPause>>>,
    /// By group. They outlast a hold, so that a member that comes back from one is not taken for an arriving one.
    profiles: Mutex<BTreeMap<String, member::Profile>>,
}

impl RocketMq {
    pub fn new(config: &config::RocketMq) -> Self {
        let config = Arc::new(config.clone());
        let prefix = config.prefix();
        Self {
            name_servers: wire::NameServers::new(&config),
            sender: send::Sender::new(&config),
            pools: group::Pools::new(&config),
            onlooker_pools: group::Pools::new(&config),
            prefix,
            pauses: Mutex::default(),
            profiles: Mutex::default(),
            config,
        }
    }

    fn profile(&self, group: &str, fresh: member::Profile) -> member::Profile {
        let mut profiles = crate::sync::lock(&self.profiles);
        let profile = profiles.remove(group).filter(|known| known.takes == fresh.takes).unwrap_or(fresh);
        profiles.insert(group.into(), profile.clone());
        profile
    }

    fn full_name(&self, name: &str) -> String {
        full_name(&self.prefix, name)
    }
}

/// These two and a group's name make its topics for retries and for dead letters.
pub(crate) const RETRY_PREFIX: &str = "%RETRY%";
pub(crate) const DEAD_PREFIX: &str = "%DLQ%";

/// A topic or a group as the broker knows it. `prefix` is `namespace%`, or nothing.
pub(crate) fn full_name(prefix: &str, name: &str) -> String {
    if name == TOOLS_GROUP {
        return name.into();
    }
    let kind =
        [RETRY_PREFIX, DEAD_PREFIX].into_iter().find(|kind| name.starts_with(kind)).unwrap_or_default();
    let bare = &name[kind.len()..];
    format!("{kind}{prefix}{}", bare.strip_prefix(prefix).unwrap_or(bare))
}

impl Broker for RocketMq {
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Source> {
        self.subscribe_together(vec![subscription]).remove(0)
    }

    fn subscribe_together(self: Arc<Self>, subscriptions: Vec<Subscription>) -> Vec<Arc<dyn Source>> {
        source::start(self, subscriptions)
    }

    fn member_suffix(&self) -> &'static str {
        if self.config.group_records { member::READS_NOTES } else { "" }
    }

    fn admin(self: Arc<Self>, config: config::Consumer) -> Box<dyn Admin> {
        Box::new(admin::RocketAdmin::new(self, config))
    }

    fn reach(&self) -> BoxFuture<'_, Result<()>> {
        async { Ok(self.name_servers.route(send::TEMPLATE_TOPIC).await.map(drop)?) }.boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.name_servers.lane.close();
        self.sender.lane.close();
        std::future::ready(()).boxed()
    }
}

impl Sink for RocketMq {
    fn check(&self, message: &Outgoing) -> Result<()> {
        super::check(config::Kind::RocketMq, message)?;
        for (name, value) in message.content.properties() {
            if wire::frames::is_system_property(name) {
                return Err(Error::invalid(format!("RocketMQ keeps the property {name:?} for itself")));
            } else if value.is_empty() {
                return Err(Error::invalid(format!("RocketMQ would drop the empty property {name:?}")));
            }
        }
        Ok(())
    }

    fn send<'a>(&'a self, messages: &'a [Outgoing], _: Patience) -> BoxFuture<'a, Vec<Sent>> {
        self.sender.send(self, messages).boxed()
    }

    fn probe<'a>(&'a self, like: &'a Outgoing) -> BoxFuture<'a, Result<()>> {
        self.sender.probe(self, &like.content.topic).boxed()
    }
}

/// `String.hashCode`, by which Java clients filter tags and choose a key's queue.
fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}
