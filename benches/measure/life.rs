//! Stops, pauses, hand-overs and faults.

use std::time::{Duration, Instant};

use crate::support::*;
use crate::{Named, spread};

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

pub fn faults() {
    let rows: [Named<faults::Damage>; 9] = [
        ("`kill -9` of a member that returns", faults::member_killed_and_back),
        ("`kill -9` of a member that does not", faults::member_killed_for_good),
        ("SIGSTOP of a member for 90 s", || faults::member_frozen(90)),
        ("SIGSTOP of a member for 150 s", || faults::member_frozen(150)),
        ("the broker restarts", || faults::broker_ended(SIGTERM)),
        ("`kill -9` of the broker, which restarts", || faults::broker_ended(SIGKILL)),
        ("`kill -9` of one of two name servers", faults::name_server_lost),
        ("connections are refused for 2 min", || faults::network(Flow::Cut, 120)),
        ("connections go silent for 2 min", || faults::network(Flow::Stalled, 120)),
    ];
    println!("| fault | sent | lost | repeated | stalled |\n|---|---|---|---|---|");
    // They spend their time waiting, so they run side by side.
    let start = |(fault, run)| {
        sleep_ms(8000);
        (fault, std::thread::spawn(run))
    };
    for (fault, running) in rows.map(start) {
        let faults::Damage { sent, lost, repeated, stalled_ms } = running.join().unwrap();
        println!("| {fault} | {sent} | {lost} | {repeated} | {:.1} s |", stalled_ms as f64 / 1000.0);
    }
}

pub fn rolls() {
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
    for (broker, top) in [
        ("RocketMQ", format!("brokers: {{main: {{rocketmq: '{}'}}}}", cluster.name_server)),
        ("local", String::new()),
    ] {
        let consumer = |number| {
            let topic = format!("{}-{number}", site.topic);
            if !top.is_empty() {
                cluster.set_topic(&topic, 4);
            }
            format!("  c{number}: {{topic: {topic}, group: {topic}, handler: {{exec: cat}}}}\n")
        };
        site.write(
            "mqrun.yaml",
            format!("{top}\nconsumers:\n{}", (0..100).map(consumer).collect::<String>()),
        );
        let mut app = site.start();
        sleep_ms(15_000);
        let before = app.cpu_seconds();
        // A whole number of each timer's periods.
        sleep_ms(60_000);
        let share = (app.cpu_seconds() - before) / 60.0 * 100.0;
        println!(
            "100 idle consumers on {broker}: {share:.2}% of a core, {:.0} MB",
            app.peak_memory_kib() as f64 / 1000.0
        );
        app.stop();
    }
}
