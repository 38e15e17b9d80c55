//! The TCP connections of this machine, as /proc lists them.

use std::net::SocketAddr;

use procfs::ProcError;

use crate::error::{Context, Result};

pub(crate) struct Socket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub user: u32,
    pub inode: u64,
}

/// Java makes its IPv4 connections on IPv6 sockets.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

pub(crate) fn sockets() -> Result<Vec<Socket>> {
    let mut all = procfs::net::tcp().context("cannot list the connections")?;
    match procfs::net::tcp6() {
        // A kernel without IPv6 has only the one table.
        Err(ProcError::NotFound(_)) => {}
        more => all.extend(more.context("cannot list the connections")?),
    }
    let socket = |entry: procfs::net::TcpNetEntry| Socket {
        local: canonical(entry.local_address),
        remote: canonical(entry.remote_address),
        user: entry.uid,
        inode: entry.inode,
    };
    Ok(all.into_iter().map(socket).collect())
}
