//! Who may use the gateway, which acts with mqrun's credentials, and the signatures of RocketMQ's ACL.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use tokio::net::TcpStream;

use crate::broker::rocketmq::wire::Command;
use crate::config::RocketMq;
use crate::error::{Context, Result};
use crate::process::{Socket, sockets};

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
        for _ in 0..3 {
            // One that no process holds any more has no inode, and shows as root's.
            let is_it =
                |socket: &Socket| socket.inode != 0 && (socket.local, socket.remote) == (theirs, ours);
            if let Some(socket) = sockets()?.into_iter().find(is_it) {
                return Ok(socket.user == 0 || socket.user == nix::unistd::geteuid().as_raw());
            }
        }
        Ok(false)
    };
    tokio::task::spawn_blocking(look).await.context("looking for its user")?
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
