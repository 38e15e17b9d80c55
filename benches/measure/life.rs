//! Stops, pauses, hand-overs and faults.

use std::time::{Duration, Instant};

use crate::spread;
use crate::support::*;

const RUNS: usize = 21;
const SLOW_MS: u64 = 200;

fn report(what: &str, millis: Vec<i64>) {
    println!("{what}: {} ms", spread(millis.into_iter().map(|millis| millis as f64), 0));
}

fn since(millis: u64) -> i64 {
    now_ms() as i64 - millis as i64
}

fn rocketmq(queues: usize) -> Site {
    Site::on(&Cluster::shared(Version::V5), queues).with("", "concurrency: 16")
}

fn sites() -> [(&'static str, Site, usize); 2] {
    [("RocketMQ", rocketmq(8), 8), ("local", Site::local().with("", "concurrency: 16"), 1)]
}

fn member(site: &Site, work_ms: u64) -> Process {
    Process::spawn(site.command(example("member")).arg("mqrun.yaml").env("WORK_MS", work_ms.to_string()))
}

fn last_end(site: &Site) -> u64 {
    site.ledger().ends.last().unwrap().1
}

pub fn stop() {
    for (broker, site, queues) in sites() {
        let idle = |_| {
            let mut app = member(&site, 0);
            until("its queues", || site.queues_of(".mqrun") == queues);
            sleep_ms(200);
            let began = now_ms();
            app.stop();
            since(began)
        };
        report(&format!("{broker}, idle, from signal to exit"), (0..RUNS).map(idle).collect());
        site.send_numbers(0..20_000);
        let busy = |_| {
            let (before, mut app) = (site.ledger().begins.len(), member(&site, SLOW_MS));
            site.begun(before + 48);
            app.stop();
            let ended = now_ms();
            (ended - last_end(&site)) as i64
        };
        report(
            &format!("{broker}, busy, from the last handler's end to exit"),
            (0..RUNS).map(busy).collect(),
        );
    }
}

pub fn pause() {
    for (broker, site, _) in sites() {
        site.send_numbers(0..20_000);
        let mut app = member(&site, SLOW_MS);
        site.begun(16);
        let cycle = |_| {
            site.mqrun(&["pause"]).ok();
            let paused = now_ms();
            let (over, before, began) = (paused - last_end(&site), site.ledger().begins.len(), now_ms());
            site.mqrun(&["resume"]).ok();
            site.begun(before + 32);
            (over as i64, (site.ledger().begins[before].1 - began) as i64)
        };
        let (pauses, resumes) = (0..RUNS).map(cycle).unzip();
        report(&format!("{broker}, from the last handler's end until `pause` returns"), pauses);
        report(&format!("{broker}, from `resume` to the first message"), resumes);
        app.stop();
    }
}

pub fn memory() {
    for (backlog, is_stuck) in [(100_000, false), (1_000_000, false), (100_000, true), (1_000_000, true)] {
        let site = rocketmq(8);
        site.send(if is_stuck { "gate" } else { "first" }, &[]);
        site.send_input((0..backlog).map(|number| format!("{number:0256}\n")).collect::<String>(), &[]).ok();
        let mut app = member(&site, 0);
        within(Duration::from_secs(600), "the backlog", || site.ledger().counts.len() >= backlog);
        let stuck = if is_stuck { ", one handler stuck" } else { "" };
        println!("backlog of {backlog}{stuck}: peak {:.1} MiB", app.peak_memory_kib() as f64 / 1024.0);
        site.write("gate", "");
        app.stop();
    }
}

pub fn handover() {
    let site = rocketmq(256);
    let (mut group, load) = (Group::new(&site, Member::Rust, 1), Load::start(&site, 200));
    until("every queue", || site.queues_of("member1") == 256);
    let mut roll = |number: usize| {
        let (began, new) = (now_ms(), format!("next{number}"));
        group.members.push_back((group.spawn(&new), new.clone()));
        group.leave();
        until("every queue", || site.queues_of(&new) == 256);
        let took = since(began);
        sleep_ms(500);
        took
    };
    report("256 queues, from one member's stop until a new one has all", (0..RUNS).map(&mut roll).collect());
    let sent = group.finish(load);
    site.assert_exactly_once(sent);
}

/// `FAULTS=kill,cut` runs only the rows with one of those in their names.
pub fn faults() {
    use faults::*;
    type Fault = fn(Victims) -> Damage;
    let rows: [(&str, bool, Fault); 12] = [
        ("`kill -9` of a member that returns", false, member_killed_and_back),
        ("`kill -9` of a member that does not", false, member_killed_for_good),
        ("the same, ordered", true, member_killed_for_good),
        ("`kill -9` of both, and a new one starts", false, all_members_killed),
        ("SIGSTOP of a member for 40 s", false, |victims| member_frozen(victims, 40)),
        ("a member's connections are cut for 1 s", false, |victims| member_cut_off(victims, 1)),
        ("SIGSTOP of the broker for 10 s", false, |victims| broker_frozen(victims, 10)),
        ("the broker restarts", false, |victims| broker_ended(victims, SIGTERM)),
        ("`kill -9` of the broker, which restarts", false, |victims| broker_ended(victims, SIGKILL)),
        ("`kill -9` of one of two name servers", false, name_server_lost),
        ("all connections are refused for 40 s", false, |victims| network(victims, Flow::Cut, 40)),
        ("all connections go silent for 40 s", false, |victims| network(victims, Flow::Stalled, 40)),
    ];
    let chosen = std::env::var("FAULTS").unwrap_or_default();
    let columns = [
        (Version::V5, Member::Rust),
        (Version::V4, Member::Rust),
        (Version::V5, Member::Java),
        (Version::V4, Member::Java),
    ];
    println!("| fault | mqrun, 5.3.3 | mqrun, 4.9.7 | Java, 5.3.3 | Java, 4.9.7 |\n|---|---|---|---|---|");
    // They spend their time waiting, so they overlap.
    let start = |(name, is_ordered, fault): (&'static str, bool, Fault)| {
        let run = |(version, kind)| {
            // A JVM that is starved as it starts gives up, and a broker's start would count as a stall.
            sleep_ms(if name.contains("broker") || name.contains("name server") { 20_000 } else { 7000 });
            std::thread::spawn(move || fault(Victims { version, kind, is_ordered }))
        };
        (name, columns.map(run))
    };
    let running: Vec<_> = rows
        .into_iter()
        .filter(|(name, ..)| chosen.split(',').any(|part| name.contains(part)))
        .map(start)
        .collect();
    for (name, runs) in running {
        let cells = runs.map(|run| match run.join() {
            Ok(Damage { lost: 0, repeated, sent_again, stalled_ms, .. }) => {
                format!("{:.1} s, {}", stalled_ms as f64 / 1000.0, repeated - sent_again)
            }
            Ok(damage) => format!("LOST: {damage:?}"),
            Err(_) => "FAILED".into(),
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
}

/// Ten members under load.
pub fn group_pause() {
    let site = rocketmq(20).with("", "concurrency: 16");
    let (group, load) = (Group::new(&site, Member::Rust, 10), Load::start(&site, 1000));
    let pause = |_| {
        until("every member", || group.members.iter().all(|(_, name)| site.queues_of(name) == 2));
        site.mqrun(&["pause", "orders", "--group"]).ok();
        let (returned, begun) = (now_ms(), site.ledger().begins.len());
        sleep_ms(2000);
        assert_eq!((site.ledger().begins.len(), site.ledger().ends.len()), (begun, begun));
        let waited = returned - site.ledger().ends.iter().map(|(_, at)| *at).max().unwrap();
        site.mqrun(&["resume", "orders", "--group"]).ok();
        waited as f64
    };
    println!(
        "from the last handler's end until the command returns: {} ms",
        crate::spread((0..11).map(pause), 0)
    );
    site.assert_exactly_once(group.finish(load));
}

/// Two idle members, whose requests a cable counts.
pub fn group_idle() {
    const SECONDS: u64 = 60;
    let count = |version, records: &str| {
        let (cluster, mut members) = (Cluster::own(version, &[]), Vec::new());
        let (mut site, cable) = (Site::on(&cluster, 4), Cable::new(&cluster));
        site.broker = Some(format!("rocketmq: '{}', group_records: {records}", cable.name_server));
        let site = site.worker("");
        members.extend(["1", "2"].map(|name| site.start_with(&[("MQRUN_STATE_DIR", name)])));
        sleep_ms(15_000);
        let before = cable.requests();
        sleep_ms(SECONDS * 1000);
        (cable.requests() - before) as f64 / SECONDS as f64 / 2.0
    };
    std::thread::scope(|scope| {
        for version in [Version::V5, Version::V4] {
            let [with, without] =
                ["true", "false"].map(|records| scope.spawn(move || count(version, records)));
            scope.spawn(move || {
                let [with, without] = [with, without].map(|run| run.join().unwrap());
                println!(
                    "{}: {with:.2} requests a second, and {without:.2} with no group records",
                    version.name()
                );
            });
        }
    });
}

/// Two threads that spin keep both cores busy meanwhile.
pub fn rolls() {
    let is_over = std::sync::Arc::new(());
    for watch in [(); 2].map(|()| std::sync::Arc::downgrade(&is_over)) {
        std::thread::spawn(move || while watch.strong_count() > 0 {});
    }
    for ordered in [false, true] {
        let site = rocketmq(8).with("", &format!("concurrency: 16, ordered: {ordered}"));
        let (mut group, load, began) =
            (Group::new(&site, Member::Rust, 2), Load::start(&site, 250), Instant::now());
        for _ in 0..1000 {
            group.roll(1);
            sleep_ms(50);
        }
        let (sent, ledger) = (group.finish(load), site.ledger());
        let order = if ordered { format!(", {} out of order", ledger.out_of_order()) } else { String::new() };
        println!(
            "1000 rolls in {:.0?}, ordered: {ordered}: {sent} sent, {:?}{order}",
            began.elapsed(),
            ledger.tally(sent)
        );
    }
}

pub fn nacos() {
    report("from a change in Nacos until the queues have moved", web::nacos_cycles(20));
}

pub fn rabbitmq() {
    for kind in ["classic", "quorum"] {
        let (sent, tally) = crashes::rabbitmq_rolls(kind, 200);
        println!("200 rolls on a {kind} queue: {sent} sent, {tally:?}");
    }
}

pub fn idle() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 4);
    let rocketmq = format!("brokers: {{main: {{rocketmq: '{}'}}}}", cluster.name_server);
    for (broker, top, count) in
        [("RocketMQ", &rocketmq[..], 100), ("RocketMQ", &rocketmq, 1024), ("local", "", 100)]
    {
        let consumer = |number| {
            let topic = format!("{}-{number}", site.topic);
            if !top.is_empty() {
                cluster.set_topic(&topic, 4);
            }
            format!("  c{number}: {{topic: {topic}, group: {topic}, handler: {{exec: cat}}}}\n")
        };
        site.write(
            "mqrun.yaml",
            format!("{top}\nconsumers:\n{}", (0..count).map(consumer).collect::<String>()),
        );
        let mut app = site.start();
        sleep_ms(15_000);
        let before = app.cpu_seconds();
        // A whole number of each timer's periods.
        sleep_ms(60_000);
        let share = (app.cpu_seconds() - before) / 60.0 * 100.0;
        let files = std::fs::read_dir(format!("/proc/{}/fd", app.pid())).unwrap().count();
        println!(
            "{count} idle consumers on {broker}: {share:.2}% of a core, {:.0} MB, {files} open files",
            app.peak_memory_kib() as f64 / 1000.0
        );
        app.stop();
    }
}
