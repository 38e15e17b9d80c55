//! A command as a server reads and writes it, for the gateway.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use rocketmq_protocol::protocol::LanguageCode;
use rocketmq_protocol::protocol::remoting_command::RemotingCommand;

use super::Command;
use crate::error::{Error, Result};

/// `MQVersion.V4_9_3`. Clients ask nothing of such a broker that the gateway lacks.
const SERVER_VERSION: i32 = 399;

impl Command {
    /// Of one whole frame, with its length.
    pub fn decode(mut frame: BytesMut) -> Result<Self> {
        // The decoder's error may quote the frame, and with it a signature.
        let command = RemotingCommand::decode(&mut frame).ok().flatten();
        command
            .map(Self)
            .ok_or_else(|| Error::failed("it sent something that is not RocketMQ's remoting protocol"))
    }

    pub fn encode(mut self, out: &mut BytesMut) -> Result<()> {
        self.0.try_fast_header_encode(out).map_err(|error| Error::foreign(&error))?;
        out.extend_from_slice(self.0.body().map_or(&[][..], Bytes::as_ref));
        Ok(())
    }

    /// The number that pairs a request with its response.
    pub fn opaque(&self) -> i32 {
        self.0.opaque()
    }

    pub fn is_response(&self) -> bool {
        self.0.is_response_type()
    }

    pub fn is_oneway(&self) -> bool {
        self.0.is_oneway_rpc()
    }

    pub fn with_remark(self, remark: impl ToString) -> Self {
        Self(self.0.set_remark(remark.to_string()))
    }

    pub fn oneway(self) -> Self {
        Self(self.0.mark_oneway_rpc())
    }

    /// Old clients know no language that was added after them.
    pub fn as_from_server(self) -> Self {
        Self(self.0.set_language(LanguageCode::JAVA).set_version(SERVER_VERSION))
    }

    pub fn responding_to(self, opaque: i32) -> Self {
        Self(self.0.set_opaque(opaque).mark_response_type())
    }

    /// In the order in which they are signed.
    pub fn fields(&self) -> BTreeMap<&str, &str> {
        self.0
            .ext_fields()
            .into_iter()
            .flatten()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .collect()
    }

    pub fn without(self, names: &[&str]) -> Self {
        let mut fields = self.0.ext_fields().cloned().unwrap_or_default();
        fields.retain(|name, _| !names.contains(&name.as_str()));
        Self(self.0.set_ext_fields(fields))
    }

    /// To send on over a connection of mqrun's own.
    pub fn renumbered(self) -> Self {
        Self(self.0.set_opaque(RemotingCommand::create_new_request_id()))
    }
}
