//! The TCP connections of this machine, and whose they are.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::SocketAddr;

use bytes::{Buf, BufMut};
use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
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

/// Looks one socket up with sock_diag(7), since a reading of /proc's table takes over 10 ms. None also where a kernel or
/// a sandbox lacks that.
fn ask_kernel(local: SocketAddr, remote: SocketAddr) -> Option<Socket> {
    const BY_FAMILY: u16 = 20;
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (local, remote) else { return None };
    let mut request = Vec::new();
    request.put_u32_ne(72);
    request.put_u16_ne(BY_FAMILY);
    request.put_u16_ne(libc::NLM_F_REQUEST as u16);
    request.put_bytes(0, 8);
    request.put_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    // In any state.
    request.put_u32_ne(u32::MAX);
    request.put_u16(from.port());
    request.put_u16(to.port());
    for address in [from, to] {
        request.put_slice(&address.ip().octets());
        request.put_bytes(0, 12);
    }
    // On any interface, and with any cookie.
    request.put_u32_ne(0);
    request.put_u64_ne(u64::MAX);

    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let kernel =
        socket(AddressFamily::Netlink, SockType::Datagram, flags, SockProtocol::NetlinkSockDiag).ok()?;
    let (mut kernel, mut answer) = (std::fs::File::from(kernel), [0; 88]);
    kernel.write_all(&request).and_then(|()| kernel.read_exact(&mut answer)).ok()?;
    // With no such connection, it describes whatever listens on the port.
    let is_it = (&answer[4..]).get_u16_ne() == BY_FAMILY && (&answer[22..]).get_u16() == to.port();
    let (user, inode) = ((&answer[80..]).get_u32_ne(), (&answer[84..]).get_u32_ne().into());
    is_it.then_some(Socket { local, remote, user, inode })
}

/// `program` is a process group whose members count as started by mqrun.
pub(crate) fn peer(theirs: SocketAddr, ours: SocketAddr, program: Option<Pid>) -> Result<Peer> {
    let is_it = |socket: &Socket| (socket.local, socket.remote) == (theirs, ours);
    let mut found = ask_kernel(theirs, ours);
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

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn the_kernel_and_its_table_agree() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(server.local_addr().unwrap()).unwrap();
        let (local, remote) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
        let listed = std::iter::repeat_with(|| sockets().unwrap())
            .flatten()
            .find(|one| (one.local, one.remote) == (local, remote))
            .unwrap();
        let asked = ask_kernel(local, remote).unwrap();
        assert_eq!((asked.user, asked.inode), (listed.user, listed.inode));
        assert!(ask_kernel(remote, "127.0.0.1:1".parse().unwrap()).is_none());
    }
}
