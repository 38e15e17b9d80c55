//! Who may use the gateway, which acts with mqrun's credentials, and the signatures of RocketMQ's ACL.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use tokio::net::TcpStream;

use crate::broker::rocketmq::wire::Command;
use crate::config::RocketMq;
use crate::error::{Context, Result};

const ACCESS_KEY: &str = "AccessKey";
const SIGNATURE: &str = "Signature";
/// What goes with a program's own credentials.
pub(super) const CREDENTIALS: [&str; 3] = [ACCESS_KEY, SIGNATURE, "SecurityToken"];

/// Whether the other end belongs to mqrun's own user or to root.
pub(super) async fn is_own_user(stream: &TcpStream) -> Result<bool> {
    // It has gone already.
    let (Ok(theirs), Ok(ours)) = (stream.peer_addr(), stream.local_addr()) else { return Ok(false) };
    let look = move || {
        // The kernel can leave a socket out while its table changes.
        for table in ["/proc/self/net/tcp", "/proc/self/net/tcp6"].repeat(3) {
            if let Some(user) = owner(table, theirs, ours)? {
                return Ok(user == 0 || user == nix::unistd::geteuid().as_raw());
            }
        }
        Ok(false)
    };
    tokio::task::spawn_blocking(look).await.context("looking for its user")?
}

fn owner(table: &str, local: SocketAddr, remote: SocketAddr) -> Result<Option<u32>> {
    let file = match std::fs::File::open(table) {
        // A kernel without IPv6 has only the one table.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        opened => opened.context(table)?,
    };
    for line in BufReader::new(file).lines().skip(1) {
        let line = line.context(table)?;
        let columns: Vec<&str> = line.split_whitespace().collect();
        // A socket that no process holds any more has no inode, and shows as root's.
        if let [_, from, to, _, _, _, _, user, _, inode, ..] = columns[..]
            && inode != "0"
            && (address(from), address(to)) == (Some(local), Some(remote))
        {
            return Ok(user.parse().ok());
        }
    }
    Ok(None)
}

/// The kernel writes an address as 32-bit words in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..host.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(host.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 16]>::try_from(&bytes[..]) {
        Ok(v6) => IpAddr::from(v6).to_canonical(),
        Err(_) => IpAddr::from(<[u8; 4]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

fn mac(command: &Command, secret: &str) -> Hmac<Sha1> {
    let mut mac = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
    for (_, value) in command.fields().into_iter().filter(|(name, _)| *name != SIGNATURE) {
        mac.update(value.as_bytes());
    }
    mac.chain_update(command.body())
}

pub(super) fn is_signed(request: &Command, broker: &RocketMq) -> bool {
    let Some((user, secret)) = &broker.credentials else { return false };
    let signature = request.text(SIGNATURE).and_then(|text| BASE64_STANDARD.decode(text).ok());
    request.text(ACCESS_KEY) == Some(user)
        && signature.is_some_and(|signature| mac(request, secret).verify_slice(&signature).is_ok())
}

/// For a request that the gateway has changed, and whose signature therefore no longer holds.
pub(super) fn signed(request: Command, broker: &RocketMq) -> Command {
    let request = request.without(&CREDENTIALS);
    let Some((user, secret)) = &broker.credentials else { return request };
    let request = request.with(ACCESS_KEY, user);
    let signature = BASE64_STANDARD.encode(mac(&request, secret).finalize().into_bytes());
    request.with(SIGNATURE, signature)
}
