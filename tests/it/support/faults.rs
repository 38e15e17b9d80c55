//! Faults that strike two members under load. The tests check the outcome, and the benchmark prints it.

use std::time::Duration;

use super::*;

pub const RATE: usize = 200;

#[derive(Debug)]
pub struct Damage {
    pub sent: usize,
    pub lost: usize,
    pub repeated: usize,
    pub stalled_ms: u64,
}

/// `broker` is for the members alone. The producer keeps the site's.
fn strike(mut site: Site, broker: Option<String>, fault: impl FnOnce(&Site, &mut Group)) -> Damage {
    let load = Load::start(&site, RATE);
    site.broker = broker.or(site.broker.take());
    site.configure("", "concurrency: 16");
    let mut group = Group::new(&site, Member::Rust, 2);
    // Long enough for the broker to have written the group's offsets to disk.
    site.done(12 * RATE);
    fault(&site, &mut group);
    sleep_ms(5000);
    let sent = load.finish();
    let (deadline, began) = (Duration::from_secs(150), std::time::Instant::now());
    while site.ledger().counts.len() < sent && began.elapsed() < deadline {
        sleep_ms(100);
    }
    // One that is stopped while it is still out of touch rightly exits with 3.
    until("every member to be back", || {
        group.members.iter().all(|(_, name)| site.queues_of(name) == 8 / group.members.len())
    });
    (0..group.members.len()).for_each(|_| group.leave());
    let ledger = site.ledger();
    let Tally { missing, twice, .. } = ledger.tally(sent);
    Damage { sent, lost: missing, repeated: twice, stalled_ms: ledger.longest_stall_ms() }
}

fn on_shared(fault: impl FnOnce(&Site, &mut Group)) -> Damage {
    strike(Site::on(&Cluster::shared(Version::V5), 8), None, fault)
}

pub fn member_killed_and_back() -> Damage {
    on_shared(|_, group| {
        let (mut member, state_dir) = group.members.pop_front().unwrap();
        member.end(SIGKILL);
        group.members.push_back((group.spawn(&state_dir), state_dir));
    })
}

pub fn member_killed_for_good() -> Damage {
    on_shared(|_, group| assert_eq!(group.members.pop_front().unwrap().0.end(SIGKILL), 128 + 9))
}

/// The broker forgets a lock after 60 s, and a silent member after 120 s.
pub fn member_frozen(seconds: u64) -> Damage {
    on_shared(|_, group| {
        group.members[0].0.signal(SIGSTOP);
        sleep_ms(seconds * 1000);
        group.members[0].0.signal(SIGCONT);
    })
}

pub fn broker_ended(signal: Signal) -> Damage {
    let mut cluster = Cluster::own(Version::V5, &[]);
    strike(Site::on(&cluster, 8), None, |_, _| {
        cluster.servers[1].end(signal);
        cluster.servers[1].start();
    })
}

/// One of two. A new member must then find its way by the other.
pub fn name_server_lost() -> Damage {
    let mut cluster = Cluster::bare(Version::V5, 2);
    cluster.add(cluster.new_broker(&[]));
    strike(Site::on(&cluster, 8), None, |_, group| {
        cluster.servers[0].end(SIGKILL);
        sleep_ms(11_000);
        group.roll(1);
    })
}

/// Between both members and the servers.
pub fn network(flow: Flow, seconds: u64) -> Damage {
    let cluster = Cluster::shared(Version::V5);
    let cable = Cable::new(&cluster);
    strike(Site::on(&cluster, 8), Some(format!("rocketmq: '{}'", cable.name_server)), |_, _| {
        cable.set(flow);
        sleep_ms(seconds * 1000);
        cable.set(Flow::Open);
    })
}
