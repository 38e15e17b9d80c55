//! What /proc says about processes that are not our direct, known children.

use std::collections::BTreeSet;
use std::io;
use std::sync::Mutex;

use nix::unistd::Pid;

/// The children that some task waits for.
pub(super) static WATCHED: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

pub(super) struct Entry {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    pub is_zombie: bool,
}

pub(super) fn processes() -> io::Result<impl Iterator<Item = Entry>> {
    // A process may exit at any point of this, and is then rightly left out.
    Ok(std::fs::read_dir("/proc")?.filter_map(|entry| {
        let pid = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse::<i32>().ok();
        Some(Entry {
            pid: Pid::from_raw(pid),
            parent: Pid::from_raw(number(1)?),
            group: Pid::from_raw(number(2)?),
            // A main thread that has exited also shows Z, while the other threads run.
            is_zombie: *fields.first()? == "Z" && number(17)? <= 1,
        })
    }))
}

pub(super) fn live_members(group: Pid) -> io::Result<Vec<Entry>> {
    Ok(processes()?.filter(|process| process.group == group && !process.is_zombie).collect())
}

/// Those with no parent among the members. A shell passes no signal on, so its children come with it, and after it.
pub(super) fn next_to_signal(members: &[Entry], signalled: &BTreeSet<Pid>) -> Vec<Pid> {
    let waiting = || members.iter().filter(|member| !signalled.contains(&member.pid));
    let is_topmost = |member: &&Entry| members.iter().all(|other| other.pid != member.parent);
    let mut next: Vec<Pid> = waiting().filter(is_topmost).map(|member| member.pid).collect();
    let mut index = 0;
    while let Some(&pid) = next.get(index) {
        let program = std::fs::read_link(format!("/proc/{pid}/exe"));
        if program.is_ok_and(|program| crate::text::is_shell(&program.to_string_lossy())) {
            next.extend(waiting().filter(|member| member.parent == pid).map(|member| member.pid));
        }
        index += 1;
    }
    next
}

/// The resident bytes of a process and of all that its main thread has started, such as the program behind a shell.
pub(crate) fn resident_bytes(pid: Pid) -> u64 {
    // One that has exited meanwhile takes no memory.
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let kib = read("status")
        .split_once("VmRSS:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    let children = read(&format!("task/{pid}/children"));
    let children = children.split_whitespace().filter_map(|child| child.parse().ok().map(Pid::from_raw));
    kib.unwrap_or(0_u64) * 1024 + children.map(resident_bytes).sum::<u64>()
}

/// Reaps the orphans that PID 1 inherits. It must run on the thread that spawns children.
pub(crate) async fn reap_orphans() -> io::Result<()> {
    use nix::sys::wait::{WaitPidFlag, waitpid};
    use tokio::signal::unix::{SignalKind, signal};

    let mut exits = signal(SignalKind::child())?;
    loop {
        for orphan in processes()?.filter(|process| process.is_zombie && process.parent == Pid::this()) {
            if !crate::sync::lock(&WATCHED).contains(&orphan.pid)
                && let Err(error) = waitpid(orphan.pid, Some(WaitPidFlag::WNOHANG))
            {
                tracing::debug!("could not reap {}: {error}", orphan.pid);
            }
        }
        exits.recv().await;
        // One pass serves a burst of exits.
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}
