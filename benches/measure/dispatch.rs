//! Order by key, batches, the rate, and what a crash repeats.

use std::time::Duration;

use crate::peers::{cluster, peer};
use crate::support::*;
use crate::{rounds, spread};

/// Sends `kKEY-NUMBER`, each with its key.
pub fn fill(site: &Site, count: usize, keys: usize) {
    let message =
        |n| mqrun::Outgoing::new(&site.topic, format!("k{}-{n}", n % keys)).key(format!("k{}", n % keys));
    let messages: Vec<_> = (0..count).map(message).collect();
    block_on(async {
        mqrun::Producer::from_file(site.path("mqrun.yaml"), None).await?.send_all(&messages).await
    })
    .unwrap();
}

/// From the first handler's start to the last one's end.
fn per_second(ledger: &Ledger) -> f64 {
    ledger.ends.len() as f64 * 1000.0 / (ledger.ends[ledger.ends.len() - 1].1 - ledger.begins[0].1) as f64
}

fn rust_member(site: &Site, work_ms: &'static str) -> Process {
    let mut group = Group::new(site, Member::Rust, 0);
    group.env.push(("WORK_MS", work_ms));
    group.spawn("member")
}

pub fn keys() {
    let ours = || {
        let site = Site::on(&cluster(), 4).with("", "concurrency: 256, order_by: keys");
        fill(&site, 50_000, 1000);
        let mut member = rust_member(&site, "100");
        site.done(50_000);
        member.stop();
        site.assert_exactly_once(50_000);
        assert_eq!(site.ledger().out_of_order(), 0);
        per_second(&site.ledger())
    };
    let java = || {
        let site = Site::on(&cluster(), 4);
        fill(&site, 400, 1000);
        let _member = Process::spawn(
            peer(&site, "Java", "drill").arg("orderly").env("WORK_MS", "100").env("THREADS", "256"),
        );
        // Some queues would run dry before the end.
        site.done(300);
        per_second(&site.ledger())
    };
    let (ours, java): (Vec<f64>, Vec<f64>) = (0..rounds()).map(|_| (ours(), java())).unzip();
    println!("order_by: {} a second\nJava orderly: {} a second", spread(ours, 0), spread(java, 1));
}

pub fn key_rolls() {
    let rolls = std::env::var("ROLLS").map_or(1000, |rolls| rolls.parse().expect("ROLLS is a number"));
    std::thread::scope(|scope| {
        for version in [Version::V5, Version::V4] {
            scope.spawn(move || {
                let (sent, stops) = roll_with_a_stuck_key(version, rolls);
                let stops = spread(stops.iter().map(|stop| stop.as_secs_f64() * 1000.0), 0);
                println!("{}: {rolls} rolls, {sent} sent, none missing, twice or out of order; a stop takes {stops} ms", version.name());
            });
        }
    });
}

pub fn slow_crash() {
    let site = Site::on(&cluster(), 1).worker("concurrency: 32");
    site.send("gate", &[]);
    let (load, mut group) = (Load::start(&site, 340), Group::new(&site, Member::Worker, 1));
    sleep_ms(60_000);
    let killed_at = now_ms();
    group.members[0].0.end(SIGKILL);
    let sent = load.finish() + 1;
    site.write("gate", "");
    let mut member = group.spawn("member1");
    within(Duration::from_secs(300), "the last commit", || {
        cluster().brokers[0].committed(&site.topic, 0) == sent as u64
    });
    member.stop();
    let ledger = site.ledger();
    let oldest =
        ledger.ends.iter().find(|(body, _)| ledger.counts[body] > 1).map_or(killed_at, |(_, at)| *at);
    let Tally { missing, twice, .. } = ledger.tally(sent);
    println!(
        "{sent} sent, {missing} missing, {twice} twice, the oldest from {} ms before the kill",
        killed_at.saturating_sub(oldest)
    );
}

pub fn batches() {
    let run = |count: usize, batch: &str| {
        let (database, worker) = (Place::new(Kind::Postgres), format!("{ROOT}/benches/measure/book.py"));
        database.sql("CREATE TABLE bookings (id TEXT PRIMARY KEY, body BYTEA)");
        let site = Site::on(&cluster(), 4)
            .with("", &format!("{batch} handler: {{worker: [/usr/bin/python3, '{worker}']}}"));
        fill(&site, count, 1000);
        let mut app = site.start_with(&[
            ("DATABASE_URL", &database.url),
            ("PYTHONPATH", &format!("{ROOT}/packages/python/src")),
        ]);
        let began = now_ms();
        until("every ack", || site.status()["consumers"][0]["acked"] == count);
        let rate = count as f64 * 1000.0 / (now_ms() - began) as f64;
        app.stop();
        assert_eq!(database.count("bookings"), count);
        rate
    };
    let (single, batched): (Vec<f64>, Vec<f64>) =
        (0..rounds()).map(|_| (run(20_000, ""), run(200_000, "batch: 100,"))).unzip();
    println!(
        "one at a time: {} a second\nbatches of 100: {} a second",
        spread(single, 0),
        spread(batched, 0)
    );
}

pub fn rate() {
    let run = |rate: &str, per_second: f64, more: &str| {
        let site = Site::on(&cluster(), 4).worker(&format!("concurrency: 16, rate: {rate}, {more}"));
        fill(&site, (per_second * 34.0) as usize, 1000);
        let mut app = site.start();
        sleep_ms(32_000);
        app.stop();
        let ledger = site.ledger();
        let count = ledger.begins.iter().filter(|(_, at)| *at < ledger.begins[0].1 + 30_000).count();
        println!(
            "{rate} {more}: {count} in the first 30 s, {:+.2}%",
            (count as f64 / per_second / 30.0 - 1.0) * 100.0
        );
    };
    std::thread::scope(|scope| {
        for (rate, per_second, more) in
            [("600/m", 10.0, ""), ("200/s", 200.0, ""), ("1000/s", 1000.0, "batch: 50")]
        {
            scope.spawn(move || run(rate, per_second, more));
        }
    });
}
