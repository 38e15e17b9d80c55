//! Which connection a request goes by, and how many groups share a few connections.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::connection::{Connection, Listener};
use super::{Command, code, status};
use crate::broker::rocketmq::member::call::{Answer, Fault, Master};
use crate::config;
use crate::sync::lock;

/// So many groups get a connection of their own to a server, and further ones share those. A connection takes
/// about 0.6 MB, but one that fails interrupts every group on it.
const UNSHARED_CONNECTIONS: usize = 8;

/// Connections for one kind of request. A request that times out closes its connection, so requests with
/// different timeouts have different pools.
pub(crate) struct Pool {
    config: Arc<config::RocketMq>,
    timeout: Duration,
    /// A broker holds pulls for many seconds, so a request must not wait for room among them.
    overflows: bool,
    connections: Mutex<Vec<Weak<Connection>>>,
}

impl Pool {
    pub fn new(config: &Arc<config::RocketMq>, timeout: Duration) -> Self {
        Self { config: config.clone(), timeout, overflows: false, connections: Mutex::default() }
    }

    pub fn for_held_pulls(config: &Arc<config::RocketMq>, timeout: Duration) -> Self {
        Self { overflows: true, ..Self::new(config, timeout) }
    }

    fn lease(&self, address: &Arc<str>, group: &str, listener: Option<Listener>) -> Answer<Lease> {
        let mut all = lock(&self.connections);
        all.retain(|connection| connection.strong_count() > 0);
        let open = all.iter().filter_map(Weak::upgrade);
        let open: Vec<_> = open.filter(|known| known.address == *address && !known.is_closed()).collect();
        // A broker lists one member of a group for each connection.
        let usable = open
            .iter()
            .filter(|known| !(lock(&known.groups).contains_key(group) || self.overflows && known.is_full()));
        let connection = match usable.min_by_key(|known| lock(&known.groups).len()) {
            Some(shared) if open.len() >= UNSHARED_CONNECTIONS => shared.clone(),
            _ => {
                let connection = Arc::new(Connection::open(&self.config, address.clone())?);
                all.push(Arc::downgrade(&connection));
                connection
            }
        };
        lock(&connection.groups).insert(group.into(), listener);
        Ok(Lease { connection, group: group.into(), listed_by: Mutex::default() })
    }
}

/// One lane's use of a connection.
struct Lease {
    connection: Arc<Connection>,
    group: String,
    /// The brokers that may list the member under this connection.
    listed_by: Mutex<HashSet<Arc<str>>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Other groups would keep the connection open, and with it a member that could not unregister.
        if !lock(&self.listed_by).is_empty() {
            self.connection.close();
        }
        lock(&self.connection.groups).remove(&self.group);
    }
}

/// One connection to each server, or more for many pulls.
pub(crate) struct Lane {
    pool: Arc<Pool>,
    group: String,
    /// A lane that has one carries a membership, which ends with its connection.
    listener: Option<Listener>,
    leases: Mutex<HashMap<Place, Arc<Lease>>>,
}

/// A server's name, and which of the connections to it.
type Place = (Arc<str>, usize);

impl Lane {
    /// One that shares no connection.
    pub fn new(config: &Arc<config::RocketMq>, timeout: Duration) -> Self {
        Self::of_group(&Pool::new(config, timeout).into(), "", None)
    }

    pub fn of_group(pool: &Arc<Pool>, group: &str, listener: Option<Listener>) -> Self {
        Self { pool: pool.clone(), group: group.into(), listener, leases: Mutex::default() }
    }

    /// Fails only if no response came.
    pub async fn ask(&self, to: &Master, command: Command) -> Answer<Command> {
        let (mut lease, mut number) = (self.lease(to, 0)?, 0);
        while self.pool.overflows && lease.connection.is_full() {
            number += 1;
            lease = self.lease(to, number)?;
        }
        // The proxy finds the broker by this.
        let mut command = command.with("bname", &to.name);
        if let Some(namespace) = &self.pool.config.namespace_v2 {
            command = command.with("nsd", true).with("ns", namespace);
        }
        let asked = command.code();
        if asked == code::HEARTBEAT {
            lock(&lease.listed_by).insert(to.name.clone());
        }
        match lease.connection.ask(command, self.pool.timeout, self.listener.is_some()).await {
            Ok(response) => {
                if asked == code::UNREGISTER && response.code() == status::SUCCESS {
                    lock(&lease.listed_by).remove(&to.name);
                }
                Ok(response)
            }
            Err(why) => {
                lock(&self.leases).retain(|_, known| !Arc::ptr_eq(known, &lease));
                lease.connection.close();
                Err(Fault::lost(format_args!("no answer from {}: {why}", to.address)))
            }
        }
    }

    fn lease(&self, to: &Master, number: usize) -> Answer<Arc<Lease>> {
        let (mut leases, place) = (lock(&self.leases), (to.name.clone(), number));
        let leads_there = |lease: &Lease| lease.connection.address == to.address;
        if let Some(known) = leases.get(&place).filter(|known| leads_there(known)) {
            return Ok(known.clone());
        }
        // The proxy stands for several brokers, and lists a member once for each of its connections.
        let lease = match leases.iter().find(|(place, known)| place.1 == number && leads_there(known)) {
            Some((_, known)) => known.clone(),
            None => Arc::new(self.pool.lease(&to.address, &self.group, self.listener.clone())?),
        };
        leases.insert(place, lease.clone());
        Ok(lease)
    }

    pub fn close(&self) {
        lock(&self.leases).clear();
    }
}
