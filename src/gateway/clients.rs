//! What the gateway knows of the programs' clients, from their heartbeats and from asking them. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::broker::rocketmq::wire::heartbeat::{ConsumerData, Settings};

/// How long to wait for a client to tell its settings. Not every client does.
const SETTINGS_WAIT: Duration = Duration::from_secs(5);
/// A client that comes back sends its next heartbeat only after 30 s, so it is remembered for longer than that.
const KEPT_FOR: Duration = Duration::from_secs(120);
const MAX_CLIENTS: usize = 4096;

pub(super) type ClientId = Arc<str>;

#[derive(Default)]
pub(super) struct Clients {
    /// Each with its client, once that is known.
    connections: BTreeMap<u64, Option<ClientId>>,
    all: BTreeMap<ClientId, Client>,
}

#[derive(Default)]
struct Client {
    groups: BTreeMap<String, Registration>,
    /// While it has no connection.
    gone_since: Option<Instant>,
}

/// One client as a consumer in one group.
pub(super) struct Registration {
    pub data: ConsumerData,
    /// It has locked a queue.
    pub is_orderly: bool,
    pub settings: Option<Settings>,
    /// The request for its settings, and when that left.
    asked: Option<(i32, Instant)>,
}

impl Registration {
    /// Whether it has told all that it is going to.
    pub fn is_known(&self, now: Instant) -> bool {
        self.settings.is_some() || self.asked.is_some_and(|(_, at)| at + SETTINGS_WAIT <= now)
    }

    pub fn threads(&self) -> Option<usize> {
        self.settings.as_ref()?.threads
    }

    pub fn batch_size(&self) -> Option<usize> {
        self.settings.as_ref()?.batch_size
    }
}

impl Clients {
    pub fn connect(&mut self, connection: u64) {
        self.connections.insert(connection, None);
    }

    pub fn disconnect(&mut self, connection: u64) {
        self.connections.remove(&connection);
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    pub fn on(&self, connection: u64) -> Option<&ClientId> {
        self.connections.get(&connection)?.as_ref()
    }

    pub fn identify(&mut self, connection: u64, id: &ClientId) {
        if let Some(client) = self.connections.get_mut(&connection) {
            client.get_or_insert_with(|| id.clone());
        }
    }

    /// Takes a heartbeat. One that leaves the subscriptions out says that they have not changed.
    pub fn register(&mut self, id: &ClientId, consumers: Vec<ConsumerData>, has_subscriptions: bool) {
        if self.all.len() >= MAX_CLIENTS && !self.all.contains_key(id) || !has_subscriptions {
            return;
        }
        let client = self.all.entry(id.clone()).or_default();
        let mut before = std::mem::take(&mut client.groups);
        for data in consumers {
            let registration = match before.remove(&data.group_name) {
                Some(known) => Registration { data, ..known },
                None => Registration { data, is_orderly: false, settings: None, asked: None },
            };
            client.groups.insert(registration.data.group_name.clone(), registration);
        }
    }

    pub fn get(&self, id: &str, group: &str) -> Option<&Registration> {
        self.all.get(id)?.groups.get(group)
    }

    fn get_mut(&mut self, id: &str, group: &str) -> Option<&mut Registration> {
        self.all.get_mut(id)?.groups.get_mut(group)
    }

    pub fn note_lock(&mut self, id: &str, group: &str) {
        self.get_mut(id, group).into_iter().for_each(|registration| registration.is_orderly = true);
    }

    /// Says whether this request for its settings is needed.
    pub fn begin_asking(&mut self, id: &str, group: &str, opaque: i32, now: Instant) -> bool {
        let Some(registration) = self.get_mut(id, group).filter(|known| known.settings.is_none()) else {
            return false;
        };
        registration.asked = Some((opaque, registration.asked.map_or(now, |(_, first)| first)));
        true
    }

    pub fn learn(&mut self, opaque: i32, settings: Settings) {
        let mut all = self.all.values_mut().flat_map(|client| client.groups.values_mut());
        if let Some(registration) = all.find(|one| one.asked.is_some_and(|(asked, _)| asked == opaque)) {
            registration.settings = Some(settings);
        }
    }

    pub fn unregister(&mut self, id: &str, group: &str) {
        self.all.get_mut(id).into_iter().for_each(|client| drop(client.groups.remove(group)));
    }

    /// For when the program has ended.
    pub fn forget_clients_of(&mut self, group: &str, topic: &str) {
        self.all.retain(|_, client| {
            client.groups.get(group).is_none_or(|one| one.data.subscription(topic).is_none())
        });
    }

    /// Those of the clients that are connected now.
    pub fn registrations(&self) -> impl Iterator<Item = (&ClientId, &Registration)> {
        let connected = self.connected();
        let clients = self.all.iter().filter(move |(id, _)| connected.contains(id));
        clients.flat_map(|(id, client)| client.groups.values().map(move |registration| (id, registration)))
    }

    fn connected(&self) -> BTreeSet<&ClientId> {
        self.connections.values().flatten().collect()
    }

    /// Who asks on this connection. After a reconnect that is known only if the group has one client.
    pub fn asker(&self, connection: u64, group: &str) -> Option<&ClientId> {
        let mut in_group =
            self.all.iter().filter(|(_, client)| client.groups.contains_key(group)).map(|(id, _)| id);
        self.on(connection).or_else(|| in_group.next().filter(|_| in_group.next().is_none()))
    }

    pub fn sweep(&mut self, now: Instant) {
        let connected: BTreeSet<ClientId> = self.connected().into_iter().cloned().collect();
        self.all.retain(|id, client| {
            client.gone_since = (!connected.contains(id)).then(|| client.gone_since.unwrap_or(now));
            client.gone_since.is_none_or(|since| now < since + KEPT_FOR)
        });
    }
}
