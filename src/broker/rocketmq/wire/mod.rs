//! RocketMQ's remoting protocol: connections, requests and the formats inside them.

mod connection;
pub(super) mod frames;
pub(super) mod json;
mod route;
mod stored;

use std::str::FromStr;

use bytes::Bytes;
use rocketmq_protocol::protocol::SerializeType;
use rocketmq_protocol::protocol::remoting_command::RemotingCommand;

use super::member::call::{Answer, Fault, FaultKind, QueueId};
pub(super) use connection::{Lane, Listener};
pub(super) use route::NameServers;

/// Request codes.
pub(super) mod code {
    pub const PULL: i32 = 11;
    pub const READ_OFFSET: i32 = 14;
    pub const COMMIT: i32 = 15;
    pub const SET_TOPIC: i32 = 17;
    pub const OFFSET_AT_TIME: i32 = 29;
    pub const MAX_OFFSET: i32 = 30;
    pub const MIN_OFFSET: i32 = 31;
    pub const HEARTBEAT: i32 = 34;
    pub const UNREGISTER: i32 = 35;
    pub const SEND_BACK: i32 = 36;
    pub const MEMBERS: i32 = 38;
    pub const MEMBERS_CHANGED: i32 = 40;
    pub const LOCK: i32 = 41;
    pub const UNLOCK: i32 = 42;
    pub const ALL_OFFSETS: i32 = 43;
    pub const CHECK_FILTER: i32 = 46;
    pub const ROUTE: i32 = 105;
    pub const ALL_GROUPS: i32 = 201;
    pub const RESET_OFFSETS: i32 = 220;
    pub const RUNNING_INFO: i32 = 307;
    pub const SEND: i32 = 310;
    pub const SEND_BATCH: i32 = 320;
    pub const GROUP: i32 = 352;
}

/// Response codes.
pub(super) mod status {
    pub const SUCCESS: i32 = 0;
    pub const SYSTEM_ERROR: i32 = 1;
    pub const BUSY: i32 = 2;
    pub const NOT_SUPPORTED: i32 = 3;
    pub const ILLEGAL_MESSAGE: i32 = 13;
    pub const UNAVAILABLE: i32 = 14;
    pub const NO_PERMISSION: i32 = 16;
    pub const NO_TOPIC: i32 = 17;
    pub const NOTHING_NEW: i32 = 19;
    pub const PULL_AGAIN: i32 = 20;
    pub const OFFSET_MOVED: i32 = 21;
    pub const NO_OFFSET: i32 = 22;
    pub const NO_GROUP: i32 = 26;
}

/// `MQVersion.V5_0_0`.
const VERSION_5: i32 = 413;

/// A request or a response.
#[derive(Clone)]
pub(super) struct Command(RemotingCommand);

impl Command {
    pub fn new(code: i32) -> Self {
        let mut command = RemotingCommand::create_remoting_command(code);
        command.ensure_ext_fields_initialized();
        // The binary header costs both sides less than JSON, which counts where requests are many.
        Self(if code == code::PULL { command.set_serialize_type(SerializeType::ROCKETMQ) } else { command })
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.add_ext_field(name, value.to_string());
        self
    }

    pub fn about(self, queue: &QueueId) -> Self {
        self.with("topic", &queue.topic).with("queueId", queue.number)
    }

    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Self(self.0.set_body(body.into()))
    }

    pub fn code(&self) -> i32 {
        self.0.code()
    }

    pub fn remark(&self) -> &str {
        self.0.remark().map_or("", |remark| remark.as_str())
    }

    pub fn body(&self) -> Bytes {
        self.0.body().cloned().unwrap_or_default()
    }

    pub fn is_from_version_5(&self) -> bool {
        self.0.version() >= VERSION_5
    }

    pub fn field<T: FromStr>(&self, name: &str) -> Answer<T> {
        let value = self
            .0
            .ext_fields()
            .and_then(|fields| fields.get(name))
            .and_then(|text| text.as_str().parse().ok());
        value.ok_or_else(|| Fault::refused(format_args!("its answer lacks a valid `{name}`")))
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self) -> Answer<T> {
        json::read(&self.body())
            .map_err(|error| Fault::refused(format_args!("its answer cannot be read: {error}")))
    }

    /// Itself if it says that all went well.
    pub fn success(self) -> Answer<Self> {
        if self.code() == status::SUCCESS { Ok(self) } else { Err(self.refusal()) }
    }

    pub fn refusal(&self) -> Fault {
        // Remarks go on with links and stack traces.
        let remark = self.remark().lines().next().unwrap_or_default();
        let remark = remark.split(", org.apache.").next().unwrap_or_default().trim();
        let is_about_access = self.code() == status::NO_PERMISSION || remark.contains("AclException");
        let hint =
            if is_about_access { "; check `access_key`, `secret_key` and the permissions" } else { "" };
        let kind = if self.code() == status::NO_TOPIC { FaultKind::NoTopic } else { FaultKind::Refused };
        Fault { kind, text: format!("{remark:.300} (code {}){hint}", self.code()) }
    }
}
