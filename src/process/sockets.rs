//! The TCP connections of this machine, as /proc lists them.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use nix::unistd::Pid;
use procfs::ProcError;
use procfs::process::{FDTarget, Process};

use crate::error::{Context, Result};

struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    user: u32,
    inode: u64,
}

/// Who is at the other end of a connection on the loopback.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peer {
    /// mqrun's own user, root, or a process that mqrun has started.
    Own,
    Stranger,
    /// It has closed its end, and with that the kernel forgets its user.
    Gone,
}

/// Java makes its IPv4 connections on IPv6 sockets.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn sockets() -> Result<Vec<Socket>> {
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

/// `program` is a process group whose members count as started by mqrun.
pub(crate) fn peer(theirs: SocketAddr, ours: SocketAddr, program: Option<Pid>) -> Result<Peer> {
    let is_it = |socket: &Socket| (socket.local, socket.remote) == (theirs, ours);
    let mut found = None;
    // The kernel can leave a socket out while its table changes.
    for _ in 0..3 {
        if found.is_none() {
            found = sockets()?.into_iter().find(is_it);
        }
    }
    // One that no process holds any more has no inode, and shows as root's.
    let Some(socket) = found.filter(|socket| socket.inode != 0) else { return Ok(Peer::Gone) };
    let is_own = socket.user == 0
        || socket.user == nix::unistd::geteuid().as_raw()
        || super::table::descendants(program)
            .context("cannot list the processes")?
            .into_iter()
            .any(|pid| may_hold(pid, &socket));
    Ok(if is_own { Peer::Own } else { Peer::Stranger })
}

/// Without the right to trace a process, its user is all that can be seen of it.
fn may_hold(pid: Pid, socket: &Socket) -> bool {
    let Ok(process) = Process::new(pid.as_raw()) else { return false };
    let inodes = socket_inodes(pid);
    process.status().is_ok_and(|status| status.fuid == socket.user)
        && (inodes.contains(&socket.inode) || matches!(process.exe(), Err(ProcError::PermissionDenied(_))))
}

fn socket_inodes(pid: Pid) -> Vec<u64> {
    let files = Process::new(pid.as_raw()).and_then(|process| process.fd()).into_iter().flatten();
    let inode = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    files.filter_map(|file| inode(file.ok()?.target)).collect()
}

/// Where the processes of this group are connected to. One that has exited, or is another user's, shows nothing.
pub(crate) fn connections_of(group: Pid) -> Result<BTreeSet<SocketAddr>> {
    let members = super::table::live_members(group).context("cannot list the processes")?;
    let inodes: BTreeSet<u64> = members.iter().flat_map(|member| socket_inodes(member.pid)).collect();
    let own = sockets()?.into_iter().filter(|socket| inodes.contains(&socket.inode));
    Ok(own.map(|socket| socket.remote).filter(|remote| remote.port() != 0).collect())
}
