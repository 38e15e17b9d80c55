//! The gateway's ports: its own, and one for each real broker that a program has been told of.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tracing::Instrument;

use super::connection;
use crate::error::{Context, Error, Result};
use crate::gateway::Gateway;
use crate::sync::lock;

const MAX_BROKERS: usize = 512;
/// Each Spring listener has a connection of its own to each broker.
const MAX_CONNECTIONS: usize = 8192;

pub(in crate::gateway) struct Ports {
    /// For each real broker's address, the port that stands for it.
    stand_ins: Mutex<BTreeMap<String, u16>>,
    connections: Arc<Semaphore>,
}

impl Default for Ports {
    fn default() -> Self {
        Self { stand_ins: Mutex::default(), connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)) }
    }
}

/// A port, and the one that is 2 below it. A client with `vipChannelEnabled` sends some requests there.
pub(in crate::gateway) struct Sockets {
    pub port: u16,
    listeners: Vec<TcpListener>,
}

fn listen(port: u16) -> std::io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

impl Sockets {
    /// With 0, any free pair.
    pub fn bind(wanted: u16) -> Result<Self> {
        let mut tries_left = if wanted == 0 { 100 } else { 0 };
        loop {
            let main = listen(wanted).context(format_args!("cannot listen on 127.0.0.1:{wanted}"))?;
            let port = main.local_addr().context("cannot learn its port")?.port();
            match listen(port.saturating_sub(2).max(1)) {
                Ok(vip) => return Ok(Self { port, listeners: vec![main, vip] }),
                Err(_) if tries_left > 0 => tries_left -= 1,
                Err(error) => {
                    tracing::warn!(
                        "a client with `vipChannelEnabled` cannot work, as the port 2 below {port} is not free: {error}"
                    );
                    return Ok(Self { port, listeners: vec![main] });
                }
            }
        }
    }

    /// `broker` is the address of the real one that they stand for.
    pub fn serve(self, gateway: &Arc<Gateway>, broker: Option<&str>) {
        for listener in self.listeners {
            crate::tasks::spawn(accept(gateway.clone(), listener, broker.map(Into::into)).in_current_span());
        }
    }
}

async fn accept(gateway: Arc<Gateway>, listener: TcpListener, broker: Option<Arc<str>>) {
    loop {
        match (listener.accept().await, gateway.ports.connections.clone().try_acquire_owned()) {
            (Ok((stream, _)), Ok(permit)) => {
                let serving = connection::serve(gateway.clone(), stream, broker.clone(), permit);
                crate::tasks::spawn(serving.in_current_span());
            }
            (Ok(_), Err(_)) => gateway
                .problems
                .report("the gateway", format_args!("it is at its limit of {MAX_CONNECTIONS} connections")),
            (Err(error), _) => {
                gateway.problems.report("the gateway", format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

impl Gateway {
    pub(in crate::gateway) fn is_own_port(&self, port: u16) -> bool {
        port == self.address.port() || lock(&self.ports.stand_ins).values().any(|own| *own == port)
    }

    /// The address that a program is given in place of this broker's.
    pub(super) fn stand_in(self: &Arc<Self>, broker: &str) -> Result<String> {
        let mut ports = lock(&self.ports.stand_ins);
        if !ports.contains_key(broker) {
            if ports.len() == MAX_BROKERS {
                return Err(Error::failed(format!("the gateway is at its limit of {MAX_BROKERS} brokers")));
            }
            let sockets = Sockets::bind(0)?;
            ports.insert(broker.into(), sockets.port);
            sockets.serve(self, Some(broker));
        }
        Ok(format!("{}:{}", Ipv4Addr::LOCALHOST, ports[broker]))
    }
}
