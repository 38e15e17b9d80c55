//! Poses as a RocketMQ cluster, on loopback, to one program that keeps its stock client.
//!
//! The core learns the program's listeners and gives them jobs, and `remoting` speaks the protocol. Both are state
//! machines, whose effects this file carries out. The gateway is no member of any group.

mod bypass;
mod clients;
mod link;
mod listener;
mod program;
mod remoting;
mod runs;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc, oneshot, watch};
use tracing::{Instrument, info, warn};

use crate::broker::rocketmq::wire::{Lane, NameServers};
use crate::config;
use crate::error::Result;
use crate::message::Outcome;
use crate::problems::Problems;
use crate::resource::GatewayLink;
use crate::sync::lock;
use crate::tasks::Tasks;
use crate::text::printable;
use clients::ConnectionId;
use program::Program;
use remoting::{Outgoing, Ports, Remoting, Sockets};

/// How often to look for clients and queues that have gone silent.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// The same while listeners are arriving, since some of them wait for the last.
const ARRIVAL_SWEEP: Duration = Duration::from_millis(50);

pub(crate) struct Gateway {
    broker: Arc<config::RocketMq>,
    /// Of both its name server and its own broker.
    address: SocketAddrV4,
    name_servers: NameServers,
    brokers: Lane,
    /// Those that send back what was acked in doubt.
    send_backs: Tasks,
    /// Notified while the program is frozen, and has a message that nothing may overtake.
    frozen: Notify,
    state: Mutex<State>,
    ports: Ports,
    bypass: bypass::Watch,
    problems: Problems,
    /// Notified when something is due sooner than was planned.
    timer: Notify,
    /// Notified when a client has room for a job.
    freed: Notify,
    /// Sent when what a listener can take may have changed.
    changes: watch::Sender<()>,
    /// Notified when the program's listeners are others than they were.
    discoveries: Arc<Notify>,
}

struct State {
    program: Program,
    remoting: Remoting,
    /// A connection reads no request while it writes, so what waits here is bounded by what it has asked.
    connections: BTreeMap<ConnectionId, mpsc::UnboundedSender<Outgoing>>,
    jobs: BTreeMap<JobId, oneshot::Sender<Ending>>,
    wake_at: Instant,
}

type JobId = u64;

#[derive(Debug, PartialEq)]
enum Ending {
    Outcomes(Vec<Outcome>),
    /// The same, but the client has let one go that its listener did not answer for.
    Unanswered(Vec<Outcome>),
    /// The client never got it.
    Missed,
    /// Nobody will say what became of it.
    Lost(&'static str),
}

impl Gateway {
    /// `discoveries` is notified when [`GatewayLink::listeners`] has changed.
    pub fn open(
        broker: &config::RocketMq,
        resource: &config::Resource,
        discoveries: Arc<Notify>,
    ) -> Result<Arc<dyn GatewayLink>> {
        let sockets = Sockets::bind(broker.gateway_port)?;
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, sockets.port);
        let broker = Arc::new(broker.clone());
        let state = State {
            program: Program::new(broker.prefix(), &resource.pass_through),
            remoting: Remoting::new(address),
            connections: BTreeMap::new(),
            jobs: BTreeMap::new(),
            wake_at: Instant::now(),
        };
        let gateway = Arc::new(Self {
            address,
            name_servers: NameServers::new(&broker),
            brokers: Lane::new(&broker, Duration::from_secs(4)),
            send_backs: Tasks::default(),
            frozen: Notify::new(),
            state: state.into(),
            ports: Ports::default(),
            bypass: bypass::Watch::default(),
            problems: Problems::default(),
            timer: Notify::new(),
            freed: Notify::new(),
            changes: watch::Sender::new(()),
            discoveries,
            broker,
        });
        info!("the gateway listens on {address}");
        let _span = tracing::info_span!("gateway").entered();
        sockets.serve_at_home(&gateway)?;
        crate::tasks::spawn(gateway.clone().keep_time().in_current_span());
        crate::tasks::spawn(gateway.clone().watch_for_bypass().in_current_span());
        Ok(Arc::new(link::Link { gateway, has_probe: resource.ready.is_some() }))
    }

    /// Takes a step of the state machines, and carries out what follows from it.
    fn act<T>(self: &Arc<Self>, step: impl FnOnce(&mut State, Instant) -> T) -> T {
        let state = &mut *lock(&self.state);
        let now = Instant::now();
        let result = step(state, now);

        let effects = std::mem::take(&mut state.remoting.effects);
        for (connection, outgoing) in effects.sends {
            // A client whose connection has closed asks again.
            if let Some(sender) = state.connections.get(&connection) {
                drop(sender.send(outgoing));
            }
        }
        for (job, ending) in effects.endings {
            // Nobody waits for it once mqrun is exiting.
            if let Some(waiter) = state.jobs.remove(&job) {
                drop(waiter.send(ending));
            }
        }
        for (group, messages) in effects.doubted.into_iter().filter(|(_, messages)| !messages.is_empty()) {
            self.send_backs.spawn(self.clone().run_again(group, messages));
        }
        if effects.must_end_program {
            self.frozen.notify_waiters();
        }
        let news = std::mem::take(&mut state.program.news);
        for (group, why) in news.passing {
            warn!(
                "group {:.200} passes through, and is not supervised: {}",
                printable(&group),
                printable(&why)
            );
        }
        if news.has_other_listeners {
            self.discoveries.notify_one();
        }
        if effects.has_news || news.has_other_clients {
            self.changes.send_replace(());
        }
        if effects.has_room {
            self.freed.notify_waiters();
        }
        let for_arrivals = state.program.is_arriving(now).then(|| now + ARRIVAL_SWEEP);
        if let Some(sooner) =
            effects.wake_at.into_iter().chain(for_arrivals).min().filter(|at| *at < state.wake_at)
        {
            state.wake_at = sooner;
            self.timer.notify_one();
        }
        result
    }

    async fn keep_time(self: Arc<Self>) {
        let mut swept_at = Instant::now();
        let mut was_arriving = false;
        loop {
            let wake_at = self.act(|state, now| {
                let is_arriving = state.program.is_arriving(now);
                let interval = if is_arriving || was_arriving { ARRIVAL_SWEEP } else { SWEEP_EVERY };
                if swept_at + interval <= now {
                    state.remoting.sweep(&mut state.program, now);
                    swept_at = now;
                    was_arriving = is_arriving;
                }
                let due = state.remoting.answer_due(&state.program, now);
                state.wake_at = due.map_or(swept_at + interval, |due| due.min(swept_at + interval));
                state.wake_at
            });
            tokio::select! {
                () = tokio::time::sleep_until(wake_at.into()) => {}
                () = self.timer.notified() => {}
            }
        }
    }
}
