//! An unchanged listener behind the gateway, beside the same listener straight on the broker.

use crate::dispatch::fill;
use crate::peers::cluster;
use crate::support::*;
use crate::{rounds, spread};

/// Of a backlog, without the first third, in which the JVM warms up, and the last tenth, in which queues run dry.
fn per_second(site: &Site, count: usize) -> f64 {
    let (from, to) = (count / 3, count * 9 / 10);
    within(std::time::Duration::from_secs(600), "the backlog", || {
        sleep_ms(500);
        site.ledger().ends.len() > to
    });
    let ledger = site.ledger();
    (to - from) as f64 * 1000.0 / (ledger.ends[to].1 - ledger.ends[from].1) as f64
}

/// With no settings, the listener is straight on the broker.
fn drain(count: usize, work_ms: &str, options: &str, settings: Option<&str>) -> f64 {
    let site = Site::on(&cluster(), 4);
    fill(&site, count, 1000);
    let app = App::new(&site, Client::Java5, &format!("quiet,{options}")).env("WORK_MS", work_ms);
    let Some(settings) = settings else {
        let _program = app.start(&site, &cluster().name_server);
        return per_second(&site, count);
    };
    site.supervise(&app, settings);
    let mut instance = site.start();
    let rate = per_second(&site, count);
    site.done(count);
    instance.stop();
    site.assert_exactly_once(count);
    assert!(!options.contains("orderly") || site.ledger().out_of_order() == 0);
    rate
}

pub fn rates() {
    for (name, [alone, supervised], work_ms, options, settings) in [
        ("20 threads, 20 ms", [24_000; 2], "20", "threads=20", "concurrency: 20"),
        ("64 threads, 20 ms", [90_000; 2], "20", "threads=64", "concurrency: 64"),
        ("20 threads, no work", [900_000, 300_000], "0", "threads=20", "concurrency: 20"),
        ("no work, lists of 32", [900_000; 2], "0", "threads=20,batch=32", "concurrency: 20, batch: 32"),
        (
            "orderly, 64 threads, 20 ms",
            [2400, 90_000],
            "20",
            "threads=64,orderly",
            "concurrency: 64, order_by: keys",
        ),
    ] {
        let round =
            |_| (drain(alone, work_ms, options, None), drain(supervised, work_ms, options, Some(settings)));
        let (straight, through): (Vec<f64>, Vec<f64>) = (0..rounds()).map(round).unzip();
        let ratios = straight.iter().zip(&through).map(|(straight, through)| through / straight);
        let ratio = spread(ratios, 2);
        println!("| {name} | {} | {} | {ratio} |", spread(straight, 0), spread(through, 0));
    }
}

pub fn idle() {
    const SECONDS: u64 = 60;
    let (alone, supervised) =
        (Site::on(&cluster(), 4), Site::on(&cluster(), 4).listener(Client::Java5, "threads=20", ""));
    let program = App::new(&alone, Client::Java5, "threads=20").start(&alone, &cluster().name_server);
    let mut instance = supervised.start();
    let pids = [program.pid(), supervised.app_pid().unwrap(), instance.pid()];
    sleep_ms(20_000);
    let before = pids.map(cpu_seconds);
    sleep_ms(SECONDS * 1000);
    for (index, name) in ["the listener alone", "the listener behind the gateway", "mqrun"].iter().enumerate()
    {
        println!(
            "{name}: {:.2}% of a core",
            (cpu_seconds(pids[index]) - before[index]) * 100.0 / SECONDS as f64
        );
    }
    instance.stop();
}

pub fn rolls() {
    let rolls = std::env::var("ROLLS").map_or(200, |rolls| rolls.parse().expect("ROLLS is a number"));
    let sent = roll_listener(Client::Spring, false, 2, rolls);
    println!("Spring: {rolls} rolls, {sent} sent, none missing, twice or cut off");
}

pub fn faults() {
    std::thread::scope(|scope| {
        for client in [Client::Java5, Client::Go212] {
            scope.spawn(move || {
                let (sent, twice) = listener_under_faults(client, 50);
                println!("{client:?}: 50 faults, {sent} sent, none missing, {twice} twice");
            });
        }
    });
}
