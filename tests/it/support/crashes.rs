//! Kills and stops in the middle of the work. The tests run short forms, and the benchmark long ones.

use mqrun::{Outgoing, Producer};

use super::*;

pub const CONCURRENCY: usize = 8;

impl Site {
    /// Declares this store, and gives the name by which a consumer's settings can use it.
    pub fn store(&mut self, store: &Place) -> String {
        if store.kind == Kind::Redis {
            return format!("'{}'", store.url);
        }
        self.more_brokers = format!("shop: {{sql: '{}'}}", store.url);
        "shop".into()
    }

    /// Each as many times as `copies` says, under one id.
    pub fn send_copies(&self, bodies: impl Iterator<Item = String>, copies: usize) {
        let messages: Vec<Outgoing> = bodies.map(|body| Outgoing::new(&self.topic, body)).collect();
        block_on(async {
            let producer = Producer::from_file(self.path("mqrun.yaml"), self.broker.as_ref().map(|_| "main"))
                .await
                .unwrap();
            // Copies stand close together, so that they meet while the first is running.
            for few in messages.chunks(101) {
                for _ in 0..copies {
                    producer.send_all(few).await.unwrap();
                }
            }
            producer.close().await;
        });
    }
}

/// Kills one of three members each time that another share of the work is done, and restarts it.
fn kill_in_turn(kills: usize, total: usize, spawn: impl Fn(&str) -> Process, done: impl Fn() -> usize) {
    let names = ["a", "b", "c"];
    let mut members = names.map(&spawn);
    for kill in 0..kills {
        until("more to be done", || done() >= (kill + 1) * total / (kills + 2));
        members[kill % 3].end(SIGKILL);
        members[kill % 3] = spawn(names[kill % 3]);
    }
    until("all to be done", || done() >= total);
    sleep_ms(2000);
    members.iter_mut().for_each(|member| member.logs("running").stop());
}

/// Returns how many ran twice.
pub fn with_dedup(kind: Kind, count: usize, kills: usize) -> usize {
    let (mut site, store) = (Site::on(&Cluster::shared(Version::V5), 6), Place::new(kind));
    let store = (site.store(&store), store);
    site.configure("", &format!("concurrency: {CONCURRENCY}, dedup: {{store: {}}}", store.0));
    site.send_copies((0..count).map(|number| format!("n-{number}")), 2);
    let group = Group::new(&site, Member::Rust, 0);
    kill_in_turn(kills, count, |name| group.spawn(name), || site.ledger().counts.len());
    site.ledger().tally(count).twice
}

/// Runs examples/once.rs. Returns how many bookings there are, and of how many orders.
pub fn with_transactions(kind: Kind, count: usize, kills: usize) -> (usize, usize) {
    let (cluster, shop) = (Cluster::shared(Version::V5), Place::new(kind));
    let site = Site::on(&cluster, 6);
    let orders = (0..count).map(|number| format!(r#"{{"order": "o-{number}", "item": "tea", "count": 1}}"#));
    site.send_copies(orders, 2);
    shop.sql(&std::fs::read_to_string(format!("{ROOT}/examples/once.sql")).unwrap());
    let spawn = |name: &str| {
        let mut command = site.command(example("once"));
        command.current_dir(ROOT).env("MQRUN_STATE_DIR", site.path(name)).env("DATABASE_URL", &shop.url);
        Process::spawn(
            command.env("NAMESRV", &cluster.name_server).env("TOPIC", &site.topic).env("GROUP", &site.topic),
        )
    };
    let orders = || shop.sql("SELECT count(DISTINCT order_id) FROM bookings")[0] as usize;
    kill_in_turn(kills, count, spawn, orders);
    (shop.count("bookings"), orders())
}

/// Sends `count` with one key, and has `outage` stop the broker after a third and start it at the end.
/// Then kills the replay twice. Returns how many arrived twice.
pub fn through_outbox(site: Site, count: usize, mut outage: impl FnMut(bool)) -> usize {
    let (mut site, table) = (site, Place::new(Kind::MariaDb));
    site.store(&table);
    let site = site.with_broker("outbox: shop").with("", "ordered: true");
    let bodies =
        |part: usize| (part * count / 10..(part + 1) * count / 10).map(|number| format!("n-{number} "));
    for part in 0..10 {
        if part == 3 {
            outage(true);
        }
        site.send(&bodies(part).collect::<String>(), &["--key", "one"]);
    }
    assert_eq!(table.count("mqrun_outbox"), count * 7 / 10);
    outage(false);

    let brokers = site.read("mqrun.yaml").lines().next().unwrap().to_owned();
    site.write("replay.yaml", brokers);
    let replay = || {
        Process::spawn(site.command(program()).args(["run", "-c", "replay.yaml", "--state-dir", "replay"]))
    };
    let mut connection = table.connect().unwrap();
    let mut left = || run_sql(&mut connection, "SELECT count(*) FROM mqrun_outbox").unwrap()[0];
    for _ in 0..2 {
        let (before, mut app) = (left(), replay());
        while left() == before {
            assert!(app.is_running());
        }
        app.end(SIGKILL);
        assert!(left() > 0, "the kill came after the replay");
    }
    let mut app = replay();
    until("the replay", || left() == 0);
    app.stop();

    let mut app = Process::spawn(site.command(example("member")).arg("mqrun.yaml"));
    // In steps, since one message at a time from a quorum queue is slow on a busy machine.
    (1..=10).for_each(|part| site.done(part * count / 10));
    app.stop();
    let (ledger, mut seen) = (site.ledger(), std::collections::HashSet::new());
    let firsts = ledger.ends.iter().map(|(body, _)| body).filter(|body| seen.insert(*body));
    assert!(
        firsts.cloned().eq((0..count).map(|number| format!("n-{number}"))),
        "first copies are out of order"
    );
    ledger.tally(count).twice
}

pub fn outbox_to_rocketmq(count: usize) -> usize {
    let mut cluster = Cluster::own(Version::V5, &[]);
    through_outbox(Site::on(&cluster, 4), count, |is_down| match is_down {
        true => cluster.servers[1].end(SIGTERM),
        false => cluster.servers[1].start(),
    })
}

pub fn outbox_to_rabbitmq(count: usize) -> usize {
    let mut rabbit = Rabbit::new(&[]);
    through_outbox(Site::at_rabbit(&rabbit.place, "quorum"), count, |is_down| match is_down {
        true => rabbit.end(SIGTERM),
        false => rabbit.start(),
    })
}

/// Two members under load, on a queue of this type.
pub fn rabbitmq_rolls(kind: &str, rolls: usize) -> (usize, Tally) {
    let site = Site::on_rabbit(kind).with("", "concurrency: 16");
    let load = Load::start(&site, 400);
    let mut group = Group::new(&site, Member::Rust, 2);
    for _ in 0..rolls {
        group.roll(1);
        sleep_ms(100);
    }
    let sent = group.finish(load);
    (sent, site.ledger().tally(sent))
}

/// A backlog of 256-byte messages with 997 keys, on two queues.
pub fn narrow_backlog(version: Version, count: usize) -> Site {
    let site = Site::on(&Cluster::shared(version), 2).with("", "ordered: true, concurrency: 32");
    let message = |number: usize| {
        Outgoing::new(&site.topic, format!("{:256}", format!("k{}-{number}", number % 997)))
            .key(format!("k{}", number % 997))
    };
    block_on(async {
        let producer = Producer::from_file(site.path("mqrun.yaml"), None).await.unwrap();
        for first in (0..count).step_by(10_000) {
            producer
                .send_all(&(first..count.min(first + 10_000)).map(message).collect::<Vec<_>>())
                .await
                .unwrap();
        }
        producer.close().await;
    });
    until("the broker to index them", || site.status()["consumers"][0]["lag"] == count);
    site
}

pub fn relay_command(site: &Site) -> std::process::Command {
    let mut command = site.command(program());
    command.args(["relay", "orders", "--to", &format!("{}-wide", site.topic), "--queues", "32"]);
    command
}

/// Relays to 32 queues, with two stops on the way, and checks what is there.
pub fn relay(version: Version, count: usize) {
    let (mut site, broker) = (narrow_backlog(version, count), Cluster::shared(version).brokers.remove(0));
    let wide = format!("{}-wide", site.topic);
    for _ in 0..2 {
        let (before, mut relay) = (broker.end(&wide, 0), Process::spawn(&mut relay_command(&site)));
        until("some to be moved", || broker.end(&wide, 0) > before + count as u64 / 32 / 20);
        relay.stop();
        relay.logs("run this again to go on");
    }
    let mut relay = Process::spawn(&mut relay_command(&site));
    within(std::time::Duration::from_secs(600), "the relay", || !relay.is_running());
    assert_eq!(relay.logs("none is left").wait(), 0);
    site.topic = wide;
    site.configure("", "ordered: true, concurrency: 32");
    let mut app = Process::spawn(site.command(example("member")).arg("mqrun.yaml"));
    site.done(count);
    until("the queues to be empty", || site.status()["consumers"][0]["lag"] == 0);
    app.stop();
    site.assert_exactly_once(count);
    assert_eq!(site.ledger().out_of_order(), 0);
}

/// Kills members whose worker sends a follow-up for each message, while a consumer with `dedup` takes those. Checks that
/// it runs each once. Returns how many messages ran twice upstream.
pub fn with_follow_ups(count: usize, kills: usize) -> usize {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 6).worker(&format!("concurrency: {CONCURRENCY}"));
    let downstream = Site::on(&cluster, 2).with("", "concurrency: 64, dedup: {store: local}");
    site.send_numbers(0..count);
    let mut consumer = Process::spawn(downstream.command(example("member")).arg("mqrun.yaml"));
    let send = serde_json::json!({"topic": downstream.topic}).to_string();
    let spawn = |name: &str| site.spawn(&[("MQRUN_STATE_DIR", name), ("WORK_MS", "20"), ("SEND", &send)]);
    kill_in_turn(kills, count, spawn, || site.ledger().counts.len());
    downstream.done(count);
    until("the last copies", || downstream.status()["consumers"][0]["lag"] == 0);
    consumer.stop();
    downstream.assert_exactly_once(count);
    site.ledger().tally(count).twice
}

/// Runs a worker that leaks 1 MiB for each message. Checks that none fails or repeats, and returns how many workers
/// there were and the most messages that one had.
pub fn with_a_leak(count: usize, recycle: &str) -> (usize, usize) {
    // The shell stays, so the memory is that of a child.
    let handler = format!("handler: {{worker: 'python3 worker.py; true', processes: 1, recycle: {recycle}}}");
    let site = Site::local().with("", &format!("retry: 0, {handler}"));
    site.send(&(0..count).map(|number| format!("leak:{number} ")).collect::<String>(), &[]);
    let mut app = site.start_with(&[("WORK_MS", "10")]);
    (1..=20).for_each(|part| site.done(part * count / 20));
    app.stop();
    site.assert_exactly_once(count);
    assert_eq!((site.retries(), site.dead_letters()), (0, 0));
    assert!(!app.log().contains("WARN") && !app.log().contains("ERROR"));
    let mut by_worker = std::collections::BTreeMap::<u64, usize>::new();
    site.seen().iter().for_each(|seen| *by_worker.entry(seen["pid"].as_u64().unwrap()).or_default() += 1);
    assert!(!by_worker.keys().any(|pid| is_alive(*pid as u32)));
    (by_worker.len(), by_worker.into_values().max().unwrap())
}
