//! What the command line gives in place of a file, or adds to one: a broker and a program.

use super::broker::BrokerSection;
use super::{CommandLine, File, Kind, wrong};
use crate::error::{Context, Error, Result};

/// The resource that the command after `--` is.
pub(crate) const APP: &str = "app";
/// Holds the gateway's address for a program. The file can have it as `${MQRUN_GATEWAY}`.
pub(crate) const GATEWAY_VARIABLE: &str = "MQRUN_GATEWAY";
/// Where programs find their name servers: the Spring starter, Apache's client and Spring Cloud Stream. Spring reads
/// each of its names in two spellings.
pub(crate) const NAME_SERVER_VARIABLES: [&str; 5] = [
    "ROCKETMQ_NAMESERVER",
    "ROCKETMQ_NAME_SERVER",
    "NAMESRV_ADDR",
    "SPRING_CLOUD_STREAM_ROCKETMQ_BINDER_NAMESERVER",
    "SPRING_CLOUD_STREAM_ROCKETMQ_BINDER_NAME_SERVER",
];
/// Stays in a value until the gateway has a port.
pub(crate) const GATEWAY_REFERENCE: &str = "${MQRUN_GATEWAY}";

#[derive(Clone, Debug, Default)]
pub(crate) struct Flags {
    pub rocketmq: Option<String>,
    pub command: Vec<String>,
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The name servers that a program would use by itself.
pub(crate) fn name_servers_from_environment() -> Result<Option<String>> {
    let mut given = NAME_SERVER_VARIABLES.into_iter().filter_map(|name| Some((name, variable(name)?)));
    let Some((first, address)) = given.next() else { return Ok(None) };
    match given.find(|(_, other)| other.trim() != address.trim()) {
        Some((second, _)) => {
            Err(Error::invalid(format!("{first} and {second} differ; say which with --rocketmq")))
        }
        None => Ok(Some(address)),
    }
}

impl Flags {
    pub fn is_empty(&self) -> bool {
        self.rocketmq.is_none() && self.command.is_empty()
    }

    pub(super) fn apply(&self, file: &mut File) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let broker = self.choose_broker(file)?;
        if self.command.is_empty() {
            return Ok(());
        }
        let app = file.resources.entry(APP.into()).or_default();
        if app.is_ours() {
            return wrong(
                "resources.app",
                "it has a command, and so has the command line after `--`; give only one",
            );
        }
        app.command = Some(CommandLine(self.command.clone()));
        app.is_main = true;
        if app.cwd.is_none() {
            app.cwd = Some(std::env::current_dir().context("the current folder")?);
        }
        app.gateway = app.gateway.take().or(broker);
        match app.gateway {
            Some(_) => Ok(()),
            None => wrong(
                "resources.app.gateway",
                "the file has several RocketMQ brokers, so say which is the program's",
            ),
        }
    }

    /// Gives the address to the file's RocketMQ broker, or to a new one. None if the file has several.
    fn choose_broker(&self, file: &mut File) -> Result<Option<String>> {
        let names: Vec<String> =
            file.brokers.keys().filter(|name| file.kind_of(name) == Kind::RocketMq).cloned().collect();
        let name = match (&names[..], &self.rocketmq) {
            ([], _) => {
                if file.brokers.contains_key("main") {
                    "rocketmq"
                } else {
                    "main"
                }
            }
            ([only], _) => only,
            (_, None) => return Ok(None),
            (_, Some(_)) => {
                return wrong("brokers", "there are several RocketMQ brokers, so leave --rocketmq out");
            }
        };
        let address = match &self.rocketmq {
            Some(address) => Some(address.clone()),
            None => name_servers_from_environment()?,
        };
        if address.is_none() && names.is_empty() {
            return Err(Error::invalid(
                "no broker is named; give its name servers, as in `mqrun run --rocketmq ns1:9876 -- COMMAND`, or set \
                 ROCKETMQ_NAMESERVER or NAMESRV_ADDR",
            ));
        }
        let section: &mut BrokerSection = file.brokers.entry(name.into()).or_default();
        if let Some(address) = address {
            section.point_at(&address)?;
            file.given_rocketmq = Some(address);
        }
        section.take_keys_from_environment()?;
        Ok(Some(name.into()))
    }
}
