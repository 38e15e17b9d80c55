//! Follow-up sends, recycled workers, and the replay of dead letters.

use std::time::{Duration, Instant};

use crate::support::*;
use crate::{rounds, spread};

pub fn follow_ups() {
    let twice = crashes::with_follow_ups(20_000, 50);
    println!("20000 messages, 50 kills: {twice} ran twice upstream, and each follow-up ran once downstream");
}

pub fn leak() {
    let (workers, most) = crashes::with_a_leak(20_000, "{memory: 512MiB}");
    println!("20000 messages, none failed or twice: {workers} workers, of which the oldest had {most}");
}

pub fn replay() {
    const COUNT: usize = 20_000;
    let run = |site: Site| {
        site.configure("", "concurrency: 64, retry: 0");
        crate::dispatch::fill(&site, COUNT, 1000);
        let mut member =
            Process::spawn(site.command(example("member")).arg("mqrun.yaml").env("FAIL_ONE_IN", "1"));
        within(Duration::from_secs(600), "the dead letters", || site.dead_letters() == COUNT as u64);
        member.stop();
        let began = Instant::now();
        site.mqrun(&["dead", "replay", "orders"]).exits(0, &format!("replayed {COUNT}"));
        COUNT as f64 / began.elapsed().as_secs_f64()
    };
    let sites: [crate::Named<Site>; 3] = [
        ("RocketMQ", || Site::on(&crate::peers::cluster(), 4)),
        ("RabbitMQ", || Site::on_rabbit("classic")),
        ("PostgreSQL", || Site::on_sql(Kind::Postgres)),
    ];
    for (name, site) in sites {
        println!("{name}: {} a second", spread((0..rounds()).map(|_| run(site())), 0));
    }
}
