//! Answers one call, or passes it on.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use h2::server::SendResponse;
use hyper::http::Request;
use hyper::http::request::Parts;
use prost::Message;

use super::messages::{
    AckEntry, AckRequest, AckResponse, Address, Assignment, AssignmentRequest, AssignmentResponse, Broker,
    Endpoints, FailureRequest, Queue, ReceiveRequest, ReceiveResponse, Resource, Response, RouteRequest,
    RouteResponse, SERVICE, Status, TELEMETRY, TERMINATION, code,
};
use super::server::Connection;
use super::wire::{self, Reader, Writer};
use super::{Caller, HANDLE_PREFIX, POLL, convert, proxy};
use crate::error::{Error, Result};
use crate::gateway::Gateway;
use crate::gateway::clients::ClientId;
use crate::message::Outcome;
use crate::sync::lock;

const READ_AND_WRITE: i32 = 4;
const IPV4: i32 = 1;
const PASSING_ON: &str = "passing a gRPC call on";
pub(super) const REFUSING: &str = "the gateway refused a gRPC call";
const NO_SETTINGS: &str = "a client has not told mqrun its settings; Python's and Go's take minutes for that after a \
                           restart of mqrun, unless the program restarts too";

pub(super) struct Call {
    pub connection: Arc<Connection>,
    pub client: ClientId,
    pub head: Parts,
    pub request: Reader,
    pub respond: SendResponse<Bytes>,
}

impl Call {
    pub fn new(
        connection: Arc<Connection>,
        request: Request<RecvStream>,
        respond: SendResponse<Bytes>,
    ) -> Self {
        let (head, body) = request.into_parts();
        let client = head.headers.get("x-mq-client-id").map(|id| String::from_utf8_lossy(id.as_bytes()));
        Self {
            connection,
            client: client.unwrap_or_default().into(),
            head,
            request: Reader::new(body),
            respond,
        }
    }

    pub fn gateway(&self) -> &Arc<Gateway> {
        &self.connection.gateway
    }

    fn method(&self) -> &str {
        self.head.uri.path().strip_prefix(SERVICE).unwrap_or_default()
    }

    pub async fn answer(mut self) {
        let gateway = self.gateway().clone();
        let caller = lock(&gateway.state).grpc.caller(&self.client, Instant::now());
        let refuse = |error| gateway.problems.report(REFUSING, error);
        let answered = match (self.method(), caller) {
            (TELEMETRY, _) => Box::pin(self.keep_session()).await,
            ("QueryRoute", caller) => Box::pin(self.route(caller)).await,
            // To pass these on could let a push consumer go round mqrun.
            ("QueryAssignment" | "ReceiveMessage", Caller::Unknown) => {
                self.refuse(code::SERVER_ERROR, NO_SETTINGS);
                Err(Error::failed(NO_SETTINGS))
            }
            ("QueryAssignment", caller) => Box::pin(self.assign(caller)).await,
            ("ReceiveMessage", Caller::Supervised) => self.receive().await,
            ("AckMessage" | "ChangeInvisibleDuration" | "ForwardMessageToDeadLetterQueue", _) => {
                return self.settle().await.unwrap_or_else(refuse);
            }
            (TERMINATION, Caller::Supervised) => {
                gateway.act(|state, now| state.note_termination(&self.client, now));
                self.reply(&Response { status: Status::ok() });
                Ok(())
            }
            ("Heartbeat" | TERMINATION, caller)
                if caller != Caller::Other || !self.connection.proxy.is_known() =>
            {
                self.reply(&Response { status: Status::ok() });
                Ok(())
            }
            _ => return Box::pin(self.pass_on(Bytes::new())).await,
        };
        answered.unwrap_or_else(refuse);
    }

    pub fn reply(&mut self, response: &impl Message) {
        if let Some(mut writer) = Writer::begin(&mut self.respond) {
            writer.send(response);
            writer.end();
        }
    }

    pub fn refuse(&mut self, code: i32, why: impl ToString) {
        self.reply(&Response { status: Status::new(code, why) });
    }

    /// As it came, and as it reads.
    pub async fn read<M: Message + Default>(&mut self) -> Result<Option<(Bytes, M)>> {
        let Some(framed) = self.request.next().await? else { return Ok(None) };
        wire::decode(&framed).map(|message| Some((framed, message)))
    }

    fn refuse_for_proxy(&mut self, error: Error) {
        self.gateway().problems.report(PASSING_ON, &error);
        self.refuse(
            if self.connection.proxy.is_known() { code::SERVER_ERROR } else { code::UNSUPPORTED },
            error,
        );
    }

    /// `read` is what has been taken from its request.
    pub async fn pass_on(mut self, read: Bytes) {
        if !self.connection.proxy.is_known() {
            return self.refuse_for_proxy(Error::failed(proxy::IS_UNKNOWN));
        }
        let read = [&read[..], &self.request.unread].concat().into();
        match self.connection.proxy.pass_on(&self.head, read, self.request.stream, &mut self.respond).await {
            Ok(()) => self.connection.gateway.problems.clear(PASSING_ON),
            Err(error) => {
                self.connection.gateway.problems.report(PASSING_ON, error);
                self.respond.send_reset(h2::Reason::REFUSED_STREAM);
            }
        }
    }

    /// None if the proxy has not answered, and the client has been told so.
    pub async fn ask_proxy<M: Message + Default>(&mut self, framed: Bytes) -> Option<M> {
        let answer = self.connection.proxy.ask(&self.head, self.method(), framed).await;
        let answer = answer.and_then(|answer| wire::decode(&answer));
        answer.map_err(|error| self.refuse_for_proxy(error)).ok()
    }

    /// The gateway, as the client calls it.
    fn own_endpoints(&self, asked_at: Option<Endpoints>) -> Option<Endpoints> {
        let own = self.gateway().address;
        let address = Address { host: own.ip().to_string(), port: own.port().into() };
        asked_at
            .filter(|asked| !asked.addresses.is_empty())
            .or(Some(Endpoints { scheme: IPV4, addresses: vec![address] }))
    }

    /// A client asks for this before it says what it is. So every route leads to the gateway, with the real queues if a
    /// producer could use them.
    async fn route(&mut self, caller: Caller) -> Result<()> {
        let Some((framed, RouteRequest { topic, endpoints })) = self.read().await? else { return Ok(()) };
        let endpoints = self.own_endpoints(endpoints);
        if caller != Caller::Supervised && self.connection.proxy.is_known() {
            let Some(mut route) = self.ask_proxy::<RouteResponse>(framed).await else { return Ok(()) };
            for queue in &mut route.queues {
                queue.broker.endpoints.clone_from(&endpoints);
            }
            self.reply(&route);
            return Ok(());
        }
        let name = lock(&self.gateway().state).program.full_name(&topic.name);
        match self.gateway().name_servers.route(&name).await {
            Ok(Some(_)) => {
                self.reply(&RouteResponse { status: Status::ok(), queues: vec![own_queue(topic, endpoints)] })
            }
            Ok(None) => {
                self.refuse(code::TOPIC_NOT_FOUND, format_args!("no name server knows the topic {name}"))
            }
            Err(fault) => self.refuse(code::SERVER_ERROR, fault.text),
        }
        Ok(())
    }

    async fn assign(&mut self, caller: Caller) -> Result<()> {
        let Some((framed, AssignmentRequest { topic, endpoints })) = self.read().await? else {
            return Ok(());
        };
        let endpoints = self.own_endpoints(endpoints);
        if caller == Caller::Supervised {
            let assignments = vec![Assignment { queue: own_queue(topic, endpoints) }];
            self.reply(&AssignmentResponse { status: Status::ok(), assignments });
        } else if let Some(mut response) = self.ask_proxy::<AssignmentResponse>(framed).await {
            for assignment in &mut response.assignments {
                assignment.queue.broker.endpoints.clone_from(&endpoints);
            }
            self.reply(&response);
        }
        Ok(())
    }

    async fn receive(&mut self) -> Result<()> {
        let Some((_, request)) = self.read::<ReceiveRequest>().await? else { return Ok(()) };
        let gateway = self.gateway().clone();
        let Some((topic, arrivals)) = gateway.act(|state, now| state.note_poll(&self.client, &request, now))
        else {
            self.refuse(
                code::SERVER_ERROR,
                "mqrun does not have this client's settings, or it has too many topics",
            );
            return Ok(());
        };
        let (ends_at, most) = (Instant::now() + POLL, request.batch_size.max(1) as usize);
        let taken = loop {
            // The jobs that are starting now go together.
            tokio::task::yield_now().await;
            let taken =
                gateway.act(|state, _| state.grpc.take(&self.client, &topic, &request.attempt_id, most));
            if !taken.is_empty() {
                break taken;
            }
            tokio::select! {
                biased;
                _ = std::future::poll_fn(|context| self.respond.poll_reset(context)) => return Ok(()),
                () = arrivals.notified() => {}
                () = tokio::time::sleep_until(ends_at.into()) => break taken,
            }
        };
        let status = if taken.is_empty() {
            Status::new(code::MESSAGE_NOT_FOUND, "no new message")
        } else {
            Status::ok()
        };
        let mut bytes = BytesMut::new();
        wire::encode(&Response { status }, &mut bytes);
        for (handle, message) in taken {
            let message = Some(convert::delivered(&message, &request.queue.topic, handle));
            wire::encode(&ReceiveResponse { message, delivered_at: None }, &mut bytes);
        }
        // Without it, Python drops them all in silence.
        let delivered_at = SystemTime::UNIX_EPOCH.elapsed().ok().map(Into::into);
        wire::encode(&ReceiveResponse { message: None, delivered_at }, &mut bytes);
        match Writer::begin(&mut self.respond) {
            Some(mut writer) => _ = writer.send_encoded(bytes).and_then(|()| writer.end()),
            None => gateway.act(|state, _| state.grpc.take_back(&self.client, &topic)),
        }
        Ok(())
    }

    /// The handle says whose message it is, whatever is known of the client now.
    async fn settle(mut self) -> Result<()> {
        let Some(framed) = self.request.next().await? else { return Ok(()) };
        let mut entries = match self.method() {
            "AckMessage" => wire::decode::<AckRequest>(&framed)?.entries,
            _ => vec![AckEntry {
                handle: wire::decode::<FailureRequest>(&framed)?.handle,
                ..AckEntry::default()
            }],
        };
        let is_own = entries.iter().any(|entry| entry.handle.starts_with(HANDLE_PREFIX));
        if !is_own && self.connection.proxy.is_known() {
            Box::pin(self.pass_on(framed)).await;
            return Ok(());
        }
        let settle = |handle: &str, outcome| match self
            .gateway()
            .act(|state, now| state.grpc.settle(&self.client, handle, outcome, now))
        {
            true => Status::ok(),
            false => Status::new(code::INVALID_RECEIPT_HANDLE, "it is settled already, or will run again"),
        };
        let failure = match self.method() {
            "AckMessage" => None,
            "ChangeInvisibleDuration" => {
                Some(Outcome::retry("the listener failed it; its program's log says why"))
            }
            _ => Some(Outcome::dead("the listener failed it, and asked for no retry")),
        };
        if let Some(outcome) = failure {
            let status = settle(&entries[0].handle, outcome);
            self.reply(&Response { status });
            return Ok(());
        }
        for entry in &mut entries {
            entry.status = settle(&entry.handle, Outcome::Ack);
        }
        let failure =
            entries.iter().filter_map(|entry| entry.status.clone()).find(|status| status.code != code::OK);
        self.reply(&AckResponse { status: failure.or_else(Status::ok), entries });
        Ok(())
    }
}

fn own_queue(topic: Resource, endpoints: Option<Endpoints>) -> Queue {
    let broker = Broker { name: "mqrun-gateway".into(), id: 0, endpoints };
    Queue { topic, id: 0, permission: READ_AND_WRITE, broker, message_types: vec![1, 2, 3, 4] }
}
