//! Dedup, the outbox and the local queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use sqlx::AssertSqlSafe;

use crate::support::*;
use crate::{rounds, spread};

const COUNT: usize = 30_000;
const LOOP_COUNT: usize = 2000;
const STORED: [usize; 2] = [50_000, 500_000];

pub fn kills() {
    for kind in Kind::DATABASES {
        let (bookings, orders) = crashes::with_transactions(kind, 20_000, 50);
        println!("the record in the handler's transaction, {kind:?}: {bookings} bookings of {orders} orders");
    }
    for kind in Kind::STORES {
        let twice = crashes::with_dedup(kind, 20_000, 50);
        println!(
            "dedup on {kind:?}: {twice} ran twice, of up to {} running at the kills",
            50 * crashes::CONCURRENCY
        );
    }
}

pub fn outbox() {
    println!("RocketMQ: 10000 arrived, first copies in order, {} twice", crashes::outbox_to_rocketmq(10_000));
    println!("RabbitMQ: 10000 arrived, first copies in order, {} twice", crashes::outbox_to_rabbitmq(10_000));
}

/// Messages a second through 64 handlers that do nothing, from the first to the last.
fn consume(site: &Site) -> f64 {
    let mut app = mqrun::Supervisor::from_file(site.path("mqrun.yaml")).unwrap();
    let (seen, (mark, mut marks)) = (Arc::new(AtomicUsize::new(0)), tokio::sync::mpsc::unbounded_channel());
    app.handler("orders", (), move |(), _| {
        if [0, COUNT].contains(&seen.fetch_add(1, Relaxed)) {
            mark.send(Instant::now()).unwrap();
        }
        async { Ok(()) }
    });
    let mut times = Vec::new();
    block_on(
        app.run_until(async { times.extend([marks.recv().await, marks.recv().await].into_iter().flatten()) }),
    )
    .unwrap();
    COUNT as f64 / (times[1] - times[0]).as_secs_f64()
}

/// Rounds a second of these statements, each committed by itself, with a fresh key bound to each.
fn sql_loop(place: &Place, rounds: [&str; 2]) -> f64 {
    let (mut connection, began) = (place.connect().unwrap(), Instant::now());
    block_on(async {
        for _ in 0..LOOP_COUNT {
            let key: [u8; 32] = std::array::from_fn(|_| fastrand::u8(..));
            for statement in rounds {
                let text = if place.kind == Kind::Postgres {
                    statement.replace('?', "$1")
                } else {
                    statement.into()
                };
                assert_eq!(
                    sqlx::query(AssertSqlSafe(text))
                        .bind(&key[..])
                        .execute(&mut connection)
                        .await
                        .unwrap()
                        .rows_affected(),
                    1
                );
            }
        }
    });
    LOOP_COUNT as f64 / began.elapsed().as_secs_f64()
}

fn redis(place: &Place) -> redis::Connection {
    redis::Client::open(place.url.as_str()).unwrap().get_connection().unwrap()
}

/// Claims a key and then marks it done, as a status table does.
fn dedup_loop(place: &Place) -> f64 {
    if place.kind != Kind::Redis {
        return sql_loop(
            place,
            [
                "INSERT INTO mqrun_done VALUES (?, 9000000000000)",
                "UPDATE mqrun_done SET ends_at = 9000000000001 WHERE digest = ?",
            ],
        );
    }
    let (mut connection, began) = (redis(place), Instant::now());
    for key in std::iter::repeat_with(|| fastrand::u128(..).to_string()).take(10 * LOOP_COUNT) {
        redis::cmd("SET").arg(&[&key, "claimed", "NX", "PX", "30000"]).exec(&mut connection).unwrap();
        redis::cmd("SET").arg(&[&key, "done", "PX", "3600000"]).exec(&mut connection).unwrap();
    }
    10.0 * LOOP_COUNT as f64 / began.elapsed().as_secs_f64()
}

fn fill(place: &Place, rows: usize) {
    let numbers = format!("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})");
    let insert = "INSERT INTO mqrun_done";
    match place.kind {
        Kind::Sqlite => place.sql(&format!("{numbers} {insert} SELECT randomblob(32), 9000000000000 FROM n")),
        Kind::MariaDb => {
            place.sql(&format!("{insert} SELECT unhex(sha2(seq, 256)), 9000000000000 FROM seq_1_to_{rows}"))
        }
        Kind::Postgres => place.sql(&format!(
            "{insert} SELECT sha256(i::text::bytea), 9000000000000 FROM generate_series(1, {rows}) i"
        )),
        _ => {
            let script = "redis.call('FLUSHALL') for i = 1, ARGV[1] do redis.call('SET', redis.sha1hex(i), 'done', 'EX', 3600) end";
            redis::cmd("EVAL").arg(script).arg(0).arg(rows).exec(&mut redis(place)).unwrap();
            Vec::new()
        }
    };
}

fn row(name: &str, mut round: impl FnMut(usize) -> [f64; 2]) {
    let all: Vec<[[f64; 2]; 2]> = (0..rounds()).map(|_| STORED.map(&mut round)).collect();
    let column = |stored: usize, who: usize| spread(all.iter().map(|round| round[stored][who]), 0);
    println!("| {name} | {} | {} | {} |", column(0, 1), column(0, 0), column(1, 0));
}

pub fn rates() {
    println!(
        "| store | plain loop | mqrun, {} rows | mqrun, {} rows |\n|---|---|---|---|",
        STORED[0], STORED[1]
    );
    row("the local queue", |stored| {
        let site = Site::local().with("", "concurrency: 64");
        site.send_numbers(0..stored);
        let mut queue = Place::new(Kind::Sqlite);
        queue.url = format!("sqlite://{}", site.path(".mqrun/local.db").display());
        let lease =
            "UPDATE mqrun_messages SET leased_by = hex(?) WHERE seq = (SELECT min(seq) FROM mqrun_messages)";
        let settle = "DELETE FROM mqrun_messages WHERE seq = (SELECT min(seq) FROM mqrun_messages) AND leased_by = hex(?)";
        [consume(&site), sql_loop(&queue, [lease, settle])]
    });
    let source = Site::on(&Cluster::shared(Version::V5), 8);
    source.send_numbers(0..COUNT + 1);
    for kind in Kind::STORES {
        row(&format!("dedup on {kind:?}"), |stored| {
            let (mut site, store) = (Site::before_topic(&Cluster::shared(Version::V5)), Place::new(kind));
            let (name, group) = (site.store(&store), site.topic.clone());
            site.configure("", &format!("concurrency: 64, dedup: {{store: {name}}}"));
            site.write(
                "mqrun.yaml",
                site.read("mqrun.yaml")
                    .replace(&format!("topic: {group}"), &format!("topic: {}", source.topic)),
            );
            if kind != Kind::Redis {
                site.mqrun(&["send", "elsewhere", "creates the tables", "--broker", "shop"]).ok();
            }
            fill(&store, stored);
            [consume(&site), dedup_loop(&store)]
        });
    }
}
