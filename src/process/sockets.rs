//! The TCP connections of this machine, as /proc lists them.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use nix::unistd::Pid;
use procfs::ProcError;
use procfs::process::{FDTarget, Process};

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

/// Where the processes of this group are connected to. One that has exited, or is another user's, shows nothing.
pub(crate) fn connections_of(group: Pid) -> Result<BTreeSet<SocketAddr>> {
    let members = super::table::live_members(group).context("cannot list the processes")?;
    let files = members.iter().filter_map(|member| Process::new(member.pid.as_raw()).ok()?.fd().ok());
    let inode = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    let inodes: BTreeSet<u64> = files.flatten().filter_map(|file| inode(file.ok()?.target)).collect();
    let own = sockets()?.into_iter().filter(|socket| inodes.contains(&socket.inode));
    Ok(own.map(|socket| socket.remote).filter(|remote| remote.port() != 0).collect())
}
