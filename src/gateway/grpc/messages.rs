//! The messages of `apache.rocketmq.v2` that the gateway reads or writes, with the fields that it needs.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;

pub(super) mod code {
    pub const OK: i32 = 20_000;
    pub const INVALID_RECEIPT_HANDLE: i32 = 40_013;
    pub const MESSAGE_NOT_FOUND: i32 = 40_401;
    pub const TOPIC_NOT_FOUND: i32 = 40_402;
    pub const SERVER_ERROR: i32 = 50_001;
    pub const UNSUPPORTED: i32 = 50_500;
}

pub(super) const SERVICE: &str = "/apache.rocketmq.v2.MessagingService/";
pub(super) const TELEMETRY: &str = "Telemetry";
pub(super) const TERMINATION: &str = "NotifyClientTermination";
pub(super) const PUSH_CONSUMER: i32 = 2;
pub(super) const SQL_FILTER: i32 = 2;

/// A `Duration` and a `Timestamp` are alike.
#[derive(Clone, Copy, Message)]
pub(super) struct Time {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

impl From<Duration> for Time {
    fn from(time: Duration) -> Self {
        Self { seconds: time.as_secs() as i64, nanos: time.subsec_nanos() as i32 }
    }
}

impl From<Time> for Duration {
    fn from(time: Time) -> Self {
        Self::new(time.seconds.max(0) as u64, time.nanos.clamp(0, 999_999_999) as u32)
    }
}

#[derive(Clone, Message)]
pub(super) struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

impl Status {
    pub fn new(code: i32, message: impl ToString) -> Option<Self> {
        Some(Self { code, message: message.to_string() })
    }

    pub fn ok() -> Option<Self> {
        Self::new(code::OK, "OK")
    }
}

/// Every response begins so.
#[derive(Message)]
pub(super) struct Response {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
}

#[derive(Clone, Message)]
pub(super) struct Resource {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub name: String,
}

#[derive(Clone, Message)]
pub(super) struct Address {
    #[prost(string, tag = "1")]
    pub host: String,
    #[prost(int32, tag = "2")]
    pub port: i32,
}

#[derive(Clone, Message)]
pub(super) struct Endpoints {
    #[prost(int32, tag = "1")]
    pub scheme: i32,
    #[prost(message, repeated, tag = "2")]
    pub addresses: Vec<Address>,
}

#[derive(Clone, Message)]
pub(super) struct Broker {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int32, tag = "2")]
    pub id: i32,
    #[prost(message, optional, tag = "3")]
    pub endpoints: Option<Endpoints>,
}

#[derive(Clone, Message)]
pub(super) struct Queue {
    #[prost(message, required, tag = "1")]
    pub topic: Resource,
    #[prost(int32, tag = "2")]
    pub id: i32,
    #[prost(int32, tag = "3")]
    pub permission: i32,
    #[prost(message, required, tag = "4")]
    pub broker: Broker,
    #[prost(int32, repeated, tag = "5")]
    pub message_types: Vec<i32>,
}

#[derive(Message)]
pub(super) struct RouteRequest {
    #[prost(message, required, tag = "1")]
    pub topic: Resource,
    #[prost(message, optional, tag = "2")]
    pub endpoints: Option<Endpoints>,
}

#[derive(Message)]
pub(super) struct RouteResponse {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, repeated, tag = "2")]
    pub queues: Vec<Queue>,
}

#[derive(Message)]
pub(super) struct AssignmentRequest {
    #[prost(message, required, tag = "1")]
    pub topic: Resource,
    #[prost(message, optional, tag = "3")]
    pub endpoints: Option<Endpoints>,
}

#[derive(Message)]
pub(super) struct Assignment {
    #[prost(message, required, tag = "1")]
    pub queue: Queue,
}

#[derive(Message)]
pub(super) struct AssignmentResponse {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, repeated, tag = "2")]
    pub assignments: Vec<Assignment>,
}

#[derive(Clone, Message)]
pub(super) struct Filter {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(string, tag = "2")]
    pub expression: String,
}

#[derive(Clone, Message)]
pub(super) struct Entry {
    #[prost(message, required, tag = "1")]
    pub topic: Resource,
    #[prost(message, required, tag = "2")]
    pub filter: Filter,
}

#[derive(Clone, Message)]
pub(super) struct Subscription {
    #[prost(message, required, tag = "1")]
    pub group: Resource,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<Entry>,
    #[prost(bool, optional, tag = "3")]
    pub fifo: Option<bool>,
    #[prost(int32, optional, tag = "4")]
    pub batch_size: Option<i32>,
    #[prost(message, optional, tag = "5")]
    pub poll_timeout: Option<Time>,
}

#[derive(Clone, Message)]
pub(super) struct Publishing {
    #[prost(int32, tag = "2")]
    pub max_body_size: i32,
}

#[derive(Clone, Message)]
pub(super) struct ExponentialBackoff {
    #[prost(message, required, tag = "1")]
    pub initial: Time,
    #[prost(message, required, tag = "2")]
    pub max: Time,
    #[prost(float, tag = "3")]
    pub multiplier: f32,
}

#[derive(Clone, Message)]
pub(super) struct CustomBackoff {
    #[prost(message, repeated, tag = "1")]
    pub next: Vec<Time>,
}

#[derive(Clone, Message)]
pub(super) struct RetryPolicy {
    #[prost(int32, tag = "1")]
    pub max_attempts: i32,
    #[prost(message, optional, tag = "2")]
    pub exponential: Option<ExponentialBackoff>,
    #[prost(message, optional, tag = "3")]
    pub custom: Option<CustomBackoff>,
}

#[derive(Clone, Message)]
pub(super) struct Metric {
    #[prost(bool, tag = "1")]
    pub is_on: bool,
}

#[derive(Clone, Message)]
pub(super) struct Settings {
    #[prost(int32, optional, tag = "1")]
    pub client_type: Option<i32>,
    #[prost(message, required, tag = "3")]
    pub retries: RetryPolicy,
    #[prost(message, optional, tag = "5")]
    pub publishing: Option<Publishing>,
    #[prost(message, optional, tag = "6")]
    pub subscription: Option<Subscription>,
    #[prost(message, required, tag = "8")]
    pub metric: Metric,
}

#[derive(Message)]
pub(super) struct Telemetry {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, optional, tag = "2")]
    pub settings: Option<Settings>,
}

#[derive(Message)]
pub(super) struct ReceiveRequest {
    #[prost(message, required, tag = "2")]
    pub queue: Queue,
    #[prost(message, required, tag = "3")]
    pub filter: Filter,
    #[prost(int32, tag = "4")]
    pub batch_size: i32,
    #[prost(string, tag = "8")]
    pub attempt_id: String,
}

/// It has one of these, or only a status.
#[derive(Message)]
pub(super) struct ReceiveResponse {
    #[prost(message, optional, tag = "2")]
    pub message: Option<Delivered>,
    #[prost(message, optional, tag = "3")]
    pub delivered_at: Option<Time>,
}

#[derive(Message)]
pub(super) struct Delivered {
    #[prost(message, required, tag = "1")]
    pub topic: Resource,
    #[prost(btree_map = "string, string", tag = "2")]
    pub properties: BTreeMap<String, String>,
    #[prost(message, required, tag = "3")]
    pub system: SystemProperties,
    #[prost(bytes = "bytes", tag = "4")]
    pub body: Bytes,
}

#[derive(Message)]
pub(super) struct Digest {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(string, tag = "2")]
    pub checksum: String,
}

#[derive(Message)]
pub(super) struct DeadLetter {
    #[prost(string, tag = "1")]
    pub topic: String,
    #[prost(string, tag = "2")]
    pub id: String,
}

#[derive(Message)]
pub(super) struct SystemProperties {
    #[prost(string, optional, tag = "1")]
    pub tag: Option<String>,
    #[prost(string, repeated, tag = "2")]
    pub keys: Vec<String>,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(message, required, tag = "4")]
    pub digest: Digest,
    #[prost(int32, tag = "5")]
    pub encoding: i32,
    #[prost(int32, tag = "6")]
    pub kind: i32,
    #[prost(message, required, tag = "7")]
    pub born_at: Time,
    #[prost(string, tag = "8")]
    pub born_host: String,
    #[prost(message, required, tag = "9")]
    pub stored_at: Time,
    #[prost(message, optional, tag = "11")]
    pub due_at: Option<Time>,
    #[prost(string, tag = "12")]
    pub handle: String,
    #[prost(int32, tag = "13")]
    pub queue: i32,
    #[prost(int64, optional, tag = "14")]
    pub offset: Option<i64>,
    #[prost(int32, tag = "16")]
    pub attempt: i32,
    #[prost(string, optional, tag = "17")]
    pub message_group: Option<String>,
    #[prost(string, optional, tag = "18")]
    pub trace_context: Option<String>,
    #[prost(message, optional, tag = "20")]
    pub dead_letter: Option<DeadLetter>,
}

/// Only a response's has a status.
#[derive(Message)]
pub(super) struct AckEntry {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub handle: String,
    #[prost(message, optional, tag = "3")]
    pub status: Option<Status>,
}

#[derive(Message)]
pub(super) struct AckRequest {
    #[prost(message, repeated, tag = "3")]
    pub entries: Vec<AckEntry>,
}

#[derive(Message)]
pub(super) struct AckResponse {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<AckEntry>,
}

#[derive(Message)]
pub(super) struct TerminationRequest {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
}

/// For `ChangeInvisibleDuration` and `ForwardMessageToDeadLetterQueue`.
#[derive(Message)]
pub(super) struct FailureRequest {
    #[prost(string, tag = "3")]
    pub handle: String,
}
