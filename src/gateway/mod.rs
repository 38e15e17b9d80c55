//! Poses as a RocketMQ cluster, on loopback, to programs that keep their stock client.
//!
//! A supervised topic appears as virtual queues on a broker of the gateway's own, which `listener` fills and
//! `queues` watches. All else is passed on to the real servers. The gateway is no member of any group.

mod access;
mod agreement;
mod clients;
mod connection;
mod link;
mod listener;
mod pace;
mod peer;
mod ports;
mod queues;
mod requests;
mod route;
mod upstream;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore, watch};
use tracing::{Instrument, info};

use crate::broker::rocketmq::full_name;
use crate::broker::rocketmq::wire::NameServers;
use crate::config;
use crate::error::Result;
use crate::problems::Problems;
use crate::sync::lock;
use clients::Clients;
use queues::Queues;

const MAX_CONNECTIONS: usize = 1024;
/// How often to look for clients and queues that have gone silent.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Gateway {
    broker: Arc<config::RocketMq>,
    /// Of both its name server and its own broker.
    address: SocketAddrV4,
    /// Other modules name a subscription by its place here.
    subscriptions: Vec<Supervised>,
    name_servers: NameServers,
    state: Mutex<State>,
    routes: Mutex<route::Routes>,
    /// For each real broker's address, the port that stands for it.
    ports: Mutex<BTreeMap<String, u16>>,
    connections: Arc<Semaphore>,
    problems: Problems,
    /// Notified when a pull must be answered sooner than was planned.
    timer: Notify,
    /// Notified when a virtual queue can take a message.
    freed: Notify,
    /// Sent when what a listener can take may have changed.
    changes: watch::Sender<()>,
}

/// One topic of one group that the file gives to a listener. The names are the broker's.
struct Supervised {
    group: String,
    topic: String,
    resource: String,
}

struct State {
    clients: Clients,
    queues: Queues,
}

impl Gateway {
    /// The consumers are those of this broker that have a listener.
    pub fn open(broker: &config::RocketMq, consumers: &[&config::Consumer]) -> Result<Arc<Self>> {
        let (prefix, mut subscriptions) = (broker.prefix(), Vec::new());
        for (consumer, listener) in consumers.iter().filter_map(|one| Some((one, one.listener()?))) {
            subscriptions.extend(consumer.topics.iter().map(|topic| Supervised {
                group: full_name(&prefix, &consumer.group),
                topic: full_name(&prefix, topic),
                resource: listener.resource.clone(),
            }));
        }
        let (sockets, broker) = (ports::Sockets::bind(broker.gateway_port)?, Arc::new(broker.clone()));
        let gateway = Arc::new(Self {
            address: SocketAddrV4::new(Ipv4Addr::LOCALHOST, sockets.port),
            name_servers: NameServers::new(&broker),
            state: Mutex::new(State {
                clients: Clients::default(),
                queues: Queues::new(subscriptions.len()),
            }),
            routes: Mutex::default(),
            ports: Mutex::default(),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            problems: Problems::default(),
            timer: Notify::new(),
            freed: Notify::new(),
            changes: watch::Sender::new(()),
            broker,
            subscriptions,
        });
        consumers.iter().for_each(|consumer| gateway.make_room_for(consumer));
        info!("the gateway listens on {}", gateway.address);
        let _span = tracing::info_span!("gateway").entered();
        sockets.serve(&gateway, None);
        crate::tasks::spawn(gateway.clone().keep_time().in_current_span());
        Ok(gateway)
    }

    fn full_name(&self, name: &str) -> String {
        full_name(&self.broker.prefix(), name)
    }

    fn supervises_group(&self, group: &str) -> bool {
        self.subscriptions.iter().any(|one| one.group == group)
    }

    fn supervises_topic(&self, topic: &str) -> bool {
        self.subscriptions.iter().any(|one| one.topic == topic)
    }

    fn subscription(&self, group: &str, topic: &str) -> Option<usize> {
        self.subscriptions.iter().position(|one| one.group == group && one.topic == topic)
    }

    fn note_change(&self) {
        self.changes.send_replace(());
    }

    async fn keep_time(self: Arc<Self>) {
        let mut sweep_at = Instant::now();
        loop {
            let wake_at = {
                let (state, now) = (&mut *lock(&self.state), Instant::now());
                if sweep_at <= now {
                    state.queues.sweep(now);
                    state.clients.sweep(now);
                    self.note_change();
                    sweep_at = now + SWEEP_EVERY;
                }
                state.queues.answer_due_pulls(now, sweep_at)
            };
            tokio::select! {
                () = tokio::time::sleep_until(wake_at.into()) => {}
                () = self.timer.notified() => {}
            }
        }
    }
}
