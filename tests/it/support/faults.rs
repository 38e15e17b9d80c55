//! Faults that strike two members under load. The tests check the outcome, and the benchmark prints it.

use std::time::Duration;

use super::*;

pub const RATE: usize = 200;

#[derive(Debug)]
pub struct Damage {
    pub sent: usize,
    pub lost: usize,
    pub repeated: usize,
    /// Second copies on the broker, from sends that got no answer in time. They are among the repeats.
    pub sent_again: usize,
    pub stalled_ms: u64,
}

/// Those that a fault strikes.
#[derive(Clone, Copy)]
pub struct Victims {
    pub version: Version,
    pub kind: Member,
    pub is_ordered: bool,
}

pub const USUAL: Victims = Victims { version: Version::V5, kind: Member::Rust, is_ordered: false };

/// `broker` is for the members alone. The producer keeps the site's.
fn strike(
    victims: Victims,
    mut site: Site,
    broker: Option<String>,
    fault: impl FnOnce(&Site, &mut Group),
) -> Damage {
    let load = Load::start(&site, RATE);
    site.broker = broker.or(site.broker.take());
    site.configure("", &format!("concurrency: 16, ordered: {}", victims.is_ordered));
    let mut group = Group::new(&site, victims.kind, 0);
    if victims.is_ordered {
        // With one handler for each queue, a single member could not keep up otherwise.
        group.env.extend([("WORK_MS", "5"), ("ORDERLY", "orderly")]);
    }
    (0..2).for_each(|_| group.join());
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
        victims.kind == Member::Java
            || group.members.iter().all(|(_, name)| site.queues_of(name) == 8 / group.members.len())
    });
    (0..group.members.len()).for_each(|_| group.leave());
    let ledger = site.ledger();
    let Tally { missing, twice, .. } = ledger.tally(sent);
    let sent_again = site.stored(8).saturating_sub(sent);
    Damage { sent, lost: missing, repeated: twice, sent_again, stalled_ms: ledger.longest_stall_ms() }
}

fn on_shared(victims: Victims, fault: impl FnOnce(&Site, &mut Group)) -> Damage {
    strike(victims, Site::on(&Cluster::shared(victims.version), 8), None, fault)
}

pub fn member_killed_and_back(victims: Victims) -> Damage {
    on_shared(victims, |_, group| {
        let (mut member, state_dir) = group.members.pop_front().unwrap();
        member.end(SIGKILL);
        group.members.push_back((group.spawn(&state_dir), state_dir));
    })
}

pub fn member_killed_for_good(victims: Victims) -> Damage {
    on_shared(victims, |_, group| assert_eq!(group.members.pop_front().unwrap().0.end(SIGKILL), 128 + 9))
}

/// The only taker starts afterwards, on a state folder of its own.
pub fn all_members_killed(victims: Victims) -> Damage {
    on_shared(victims, |_, group| {
        group.members.drain(..).for_each(|(mut member, _)| _ = member.end(SIGKILL));
        group.join();
    })
}

pub fn member_frozen(victims: Victims, seconds: u64) -> Damage {
    on_shared(victims, |_, group| {
        group.members[0].0.signal(SIGSTOP);
        sleep_ms(seconds * 1000);
        group.members[0].0.signal(SIGCONT);
    })
}

pub fn broker_frozen(victims: Victims, seconds: u64) -> Damage {
    let cluster = Cluster::own(victims.version, &[]);
    strike(victims, Site::on(&cluster, 8), None, |_, _| {
        cluster.servers[1].signal(SIGSTOP);
        sleep_ms(seconds * 1000);
        cluster.servers[1].signal(SIGCONT);
    })
}

pub fn broker_ended(victims: Victims, signal: Signal) -> Damage {
    let mut cluster = Cluster::own(victims.version, &[]);
    strike(victims, Site::on(&cluster, 8), None, |_, _| {
        cluster.servers[1].end(signal);
        cluster.servers[1].start();
    })
}

/// One of two. A new member must then find its way by the other.
pub fn name_server_lost(victims: Victims) -> Damage {
    let mut cluster = Cluster::bare(victims.version, 2);
    cluster.add(cluster.new_broker(&[]));
    strike(victims, Site::on(&cluster, 8), None, |_, group| {
        cluster.servers[0].end(SIGKILL);
        sleep_ms(11_000);
        group.roll(1);
    })
}

/// Between both members and the servers.
pub fn network(victims: Victims, flow: Flow, seconds: u64) -> Damage {
    let cluster = Cluster::shared(victims.version);
    let cable = Cable::new(&cluster);
    strike(victims, Site::on(&cluster, 8), Some(format!("rocketmq: '{}'", cable.name_server)), |_, _| {
        cable.set(flow);
        sleep_ms(seconds * 1000);
        cable.set(Flow::Open);
    })
}

/// Of one member, while the other is well and wants its queues.
pub fn member_cut_off(victims: Victims, seconds: u64) -> Damage {
    let cable = Cable::new(&Cluster::shared(victims.version));
    on_shared(victims, |site, group| {
        let (file, name_server) = (site.read("mqrun.yaml"), Cluster::shared(victims.version).name_server);
        site.write("mqrun.yaml", file.replace(&name_server, &cable.name_server));
        group.roll(1);
        site.write("mqrun.yaml", file);
        sleep_ms(2000);
        cable.set(Flow::Cut);
        sleep_ms(seconds * 1000);
        cable.set(Flow::Open);
    })
}
