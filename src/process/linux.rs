//! The system calls that keep children tidy. The only file with `unsafe`.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpid, getppid};

/// Missing from the libc crate.
const F_SETSIG: libc::c_int = 10;

/// The soft and the hard limit on open files that mqrun was started with, once it has raised the first.
static FILE_LIMIT: OnceLock<(libc::rlim_t, libc::rlim_t)> = OnceLock::new();

/// Each child takes several descriptors here. Children get the old limit, which `select` depends on.
pub(crate) fn raise_file_limit() -> nix::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    FILE_LIMIT.get_or_init(|| (soft, hard));
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
}

/// glibc keeps freed memory for as long as anything above it is in use.
pub(crate) fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives back pages that are free, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// A child in a session of its own leads a process group too, and is not suspended when it reads from the terminal.
pub(super) fn start_session(command: &mut tokio::process::Command) {
    // SAFETY: the call is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
}

/// Gives the child default signal handling and only its three standard descriptors.
pub(super) fn start_clean(command: &mut tokio::process::Command, on_orphaned: Signal) {
    let (parent, file_limit) = (getpid(), FILE_LIMIT.get().copied());
    let prepare = move || {
        // Covers the moment before the tether is tied.
        nix::sys::prctl::set_pdeathsig(on_orphaned)?;
        if getppid() != parent {
            return Err(Errno::ESRCH.into());
        }
        // The C library would skip the two signals that it keeps for itself, and that its posix_spawn ignores.
        let default_action = [0_u64; 4];
        for signal in 1..=64 {
            // SAFETY: sets no handler. It fails, harmlessly, for signals that cannot be changed.
            unsafe {
                libc::syscall(libc::SYS_rt_sigaction, signal, &raw const default_action, 0_usize, 8_usize)
            };
        }
        SigSet::empty().thread_set_mask()?;
        // The static build turns huge pages off, and a child would inherit that. Old kernels lack the call.
        if cfg!(all(target_env = "musl", feature = "cli")) {
            _ = nix::sys::prctl::set_thp_disable(false);
        }
        // SAFETY: only marks descriptors, so the pipe that reports a failed exec stays open.
        unsafe {
            if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
                // Kernels before 5.11.
                for descriptor in 3..1024 {
                    libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
        }
        if let Some((soft, hard)) = file_limit {
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        }
        Ok(())
    };
    // SAFETY: the closure makes only async-signal-safe calls and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Signals a whole process group when it is dropped, or when mqrun dies, even by SIGKILL.
///
/// It is a pipe with both ends held here and set to raise the signal on any event. Nothing is ever
/// written, so the only event is that the kernel closes one of the ends.
pub(super) struct Tether {
    _ends: (PipeReader, PipeWriter),
}

impl Tether {
    pub fn tie(group: Pid, signal: Signal) -> io::Result<Self> {
        let ends = io::pipe()?;
        for end in [ends.0.as_raw_fd(), ends.1.as_raw_fd()] {
            for (call, value) in
                [(libc::F_SETOWN, -group.as_raw()), (F_SETSIG, signal as i32), (libc::F_SETFL, libc::O_ASYNC)]
            {
                // SAFETY: the descriptor is open, and each of these calls takes one integer.
                Errno::result(unsafe { libc::fcntl(end, call, value) })?;
            }
        }
        Ok(Self { _ends: ends })
    }
}

/// The bytes written to a pipe that nobody has read.
pub(crate) fn unread_bytes(pipe: impl AsFd) -> io::Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: FIONREAD writes one integer.
    Errno::result(unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &raw mut bytes) })?;
    Ok(bytes as u64)
}
