//! Connections, by way of rocketmq-client-rust's request layer.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rocketmq_client_rust::{AclClientRPCHook, SessionCredentials};
use rocketmq_runtime::RuntimeContext;
use rocketmq_transport::api::{
    CachedConnectionState, ConnectionNetEvent, OutboundRequestOutcome, RemotingRequest, RemotingResponse,
    RequestProcessor, ResponseAction, TransportClient, TransportClientConfig,
};
use tokio::sync::{Semaphore, broadcast};

use super::{Command, code, status};
use crate::broker::rocketmq::member::call::{Answer, Fault, Master};
use crate::config;
use crate::error::causes;
use crate::sync::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// What one connection carries at once, counted in small requests. The request layer refuses more than
/// 512 requests, 64 for routes or 16 MiB, and this is half of each.
const ROOM: usize = 256;
const ROUTE_WEIGHT: usize = ROOM / 32;
const BYTES_PER_WEIGHT: usize = (8 << 20) / ROOM;
const CLOSE_CHECK: Duration = Duration::from_millis(100);
const CLOSED: &str = "the connection was closed";

/// Answers the requests that a broker makes of its client.
pub(crate) type Listener = Arc<dyn Fn(&Command) -> Command + Send + Sync>;

/// One connection to each server, or more for many pulls. A request that times out closes its
/// connection, so requests with different timeouts go by different lanes.
pub(crate) struct Lane {
    config: Arc<config::RocketMq>,
    timeout: Duration,
    /// A lane that has one carries a membership, which ends with its connection.
    listener: Option<Listener>,
    connections: Mutex<HashMap<Place, Arc<Connection>>>,
}

/// A server's name, and which of the connections to it.
type Place = (Arc<str>, usize);

struct Connection {
    address: Arc<str>,
    room: Semaphore,
    client: TransportClient<Processor>,
    /// The client connects again by itself, and only these events tell.
    connects: Mutex<(broadcast::Receiver<ConnectionNetEvent>, usize)>,
    _context: RuntimeContext,
}

impl Lane {
    pub fn new(config: &Arc<config::RocketMq>, timeout: Duration, listener: Option<Listener>) -> Self {
        Self { config: config.clone(), timeout, listener, connections: Mutex::default() }
    }

    /// Fails only if no response came.
    pub async fn ask(&self, to: &Master, command: Command) -> Answer<Command> {
        let (mut connection, mut number) = (self.connection(to, 0)?, 0);
        // A broker holds pulls for many seconds, so one must not wait for another.
        while command.code() == code::PULL && connection.room.available_permits() == 0 {
            number += 1;
            connection = self.connection(to, number)?;
        }
        let lost = |why: &str| Fault::lost(format_args!("no answer from {}: {why}", to.address));
        let _room = connection.room.acquire_many(weight(&command)).await.map_err(|_| lost(CLOSED))?;
        // The proxy finds the broker by this.
        let mut command = command.with("bname", &to.name);
        if let Some(namespace) = &self.config.namespace_v2 {
            command = command.with("nsd", true).with("ns", namespace);
        }
        let (address, timeout) = ((*to.address).into(), self.timeout.as_millis() as u64);
        let is_pull = command.code() == code::PULL;
        let answer = tokio::select! {
            biased;
            answer = connection.client.invoke_request(Some(&address), command.0, timeout) => Some(answer),
            () = connection.closed(), if !is_pull => None,
        };
        let why = match answer {
            None => CLOSED.into(),
            Some(Ok(OutboundRequestOutcome::Response(_)))
                if self.listener.is_some() && connection.has_reconnected() =>
            {
                CLOSED.into()
            }
            Some(Ok(OutboundRequestOutcome::Response(response))) => return Ok(Command(response)),
            Some(Ok(OutboundRequestOutcome::Rejected(rejection))) => format!("{:?}", rejection.reason()),
            Some(Ok(OutboundRequestOutcome::Contract(contract))) => format!("{:?}", contract.reason()),
            Some(Err(error)) => causes(&error),
        };
        lock(&self.connections).retain(|_, known| !Arc::ptr_eq(known, &connection));
        connection.room.close();
        connection.client.shutdown_now();
        Err(lost(&why))
    }

    fn connection(&self, to: &Master, number: usize) -> Answer<Arc<Connection>> {
        let (mut connections, place) = (lock(&self.connections), (to.name.clone(), number));
        if let Some(known) = connections.get(&place).filter(|known| known.address == to.address) {
            return Ok(known.clone());
        }
        // The proxy stands for several brokers, and lists a member once for each of its connections.
        let shared =
            connections.iter().find(|(place, known)| place.1 == number && known.address == to.address);
        let connection = match shared {
            Some((_, shared)) => shared.clone(),
            None => Arc::new(self.open(to.address.clone())?),
        };
        connections.insert(place, connection.clone());
        Ok(connection)
    }

    fn open(&self, address: Arc<str>) -> Answer<Connection> {
        let mut settings = TransportClientConfig::default();
        (settings.connect.timeout, settings.maintenance.idle_scan_interval) = (CONNECT_TIMEOUT, None);
        if let Some(files) = &self.config.tls {
            let (tls, text) = (&mut settings.tls, |path: &Option<PathBuf>| {
                Some(path.as_ref()?.to_string_lossy().into_owned())
            });
            // Test mode accepts any certificate, and the properties file could switch it on.
            (tls.enable, tls.test_mode_enable, tls.config_file, tls.client.auth_server) =
                (true, false, String::new(), true);
            (tls.client.trust_cert_path, tls.client.cert_path, tls.client.key_path) =
                (text(&files.ca), text(&files.cert), text(&files.key));
        }
        let failed = |error: &dyn std::error::Error| {
            Fault::lost(format_args!("cannot set up a connection: {}", causes(error)))
        };
        let context = RuntimeContext::try_from_current("mqrun").map_err(|error| failed(&error))?;
        let (events, connects) = broadcast::channel(8);
        let builder = TransportClient::builder(
            Arc::new(settings),
            Processor(self.listener.clone()),
            context.service_context("connection"),
        );
        let client = builder.connection_events(events).build().map_err(|error| failed(&*error))?;
        if let Some((user, secret)) = &self.config.credentials {
            client.register_rpc_hook(Arc::new(AclClientRPCHook::new(SessionCredentials::with_keys(
                user.as_str(),
                secret.as_str(),
            ))));
        }
        Ok(Connection {
            address,
            room: Semaphore::new(ROOM),
            client,
            connects: Mutex::new((connects, 0)),
            _context: context,
        })
    }

    pub fn close(&self) {
        lock(&self.connections).clear();
    }
}

fn weight(command: &Command) -> u32 {
    let least = if command.code() == code::ROUTE { ROUTE_WEIGHT } else { 1 };
    command.body().len().div_ceil(BYTES_PER_WEIGHT).clamp(least, ROOM) as u32
}

impl Connection {
    /// The request layer fails a request whose connection has closed only when the next one finds that out. With no
    /// next one, a member would wait out its timeout, and be taken for dead meanwhile. Held pulls are too many to ask.
    async fn closed(&self) {
        loop {
            tokio::time::sleep(CLOSE_CHECK).await;
            let state = self.client.reconcile_cached_connection(&(*self.address).into());
            if state == CachedConnectionState::UnhealthyRetired {
                return;
            }
        }
    }

    fn has_reconnected(&self) -> bool {
        let (events, connects) = &mut *lock(&self.connects);
        while let Ok(event) = events.try_recv() {
            *connects += usize::from(matches!(event, ConnectionNetEvent::CONNECTED(_)));
        }
        *connects > 1
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.client.shutdown_now();
    }
}

#[derive(Clone)]
struct Processor(Option<Listener>);

impl RequestProcessor for Processor {
    async fn process(
        &mut self,
        request: &mut RemotingRequest,
    ) -> Result<ResponseAction, rocketmq_error::SharedError> {
        let request = Command(request.command().clone());
        let mut response =
            self.0.as_ref().map_or_else(|| Command::new(status::NOT_SUPPORTED), |listen| listen(&request)).0;
        response.mark_response_type_ref();
        let invalid =
            |error| Arc::new(rocketmq_error::Error::caused_by(&rocketmq_error::CORE_INTERNAL_FAILURE, error));
        RemotingResponse::from_command(response).map(ResponseAction::Reply).map_err(invalid)
    }
}
