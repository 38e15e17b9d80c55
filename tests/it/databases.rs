//! Databases as they are really run: behind a pooler, with limits, frozen clients, outages and wrong clocks.

use std::time::Duration;

use crate::support::*;

#[test]
fn behind_pgbouncer_it_works_and_leaves_nothing_in_the_session() {
    let postgres = Kind::Postgres.shared_port().to_string();
    for ignored in ["", "options,extra_float_digits"] {
        // With one server connection, the application gets the very session that mqrun has used.
        let bouncer = Service::new(
            "pgbouncer",
            &[&postgres, "default_pool_size=1", &format!("ignore_startup_parameters={ignored}")],
        );
        let mut place = Place::new(Kind::Postgres);
        place.url = place.url.replace(&format!(":{postgres}/"), &format!(":{}/", bouncer.port));
        let mut site = Site::at_sql(place.share());
        site.more_brokers = "far: {sql: 'sqlite://far.db', outbox: main}".into();
        let site = site.worker("dedup: main, retry: {backoff: 10ms}");
        site.send_copies((0..200).map(|number| format!("n-{number}")), 2);
        site.send("fail:1 dead", &[]);
        let mut members = ["a", "b"].map(|name| site.start_with(&[("MQRUN_STATE_DIR", name)]));
        site.done(201);
        until("the dead letter", || site.mqrun(&["dead", "list", "orders"]).ok().contains("1 dead"));
        let left = "SELECT (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name !~* 'zone|style|encoding|application') \
                    + (SELECT count(*) FROM pg_prepared_statements)";
        assert_eq!(Output::of(site.command("psql").args([&place.url, "-Atc", left])).ok().trim(), "0");
        members.iter_mut().for_each(Process::stop);
        assert_eq!(site.ledger().tally(201).twice, 0);
        assert!(members.iter().all(|member| !member.log().contains("trying again")));
    }
}

/// Stops it at a moment when it holds locks.
fn freeze_in_a_transaction(member: &Process, place: &Place) {
    let holds_locks = || {
        match place.kind {
        Kind::Postgres => place.count("pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction' AND backend_xid IS NOT NULL") > 0,
        _ => place.try_sql("SELECT ends_at FROM mqrun_claims FOR UPDATE NOWAIT").is_err(),
    }
    };
    until("a transaction to be caught open", || {
        member.signal(SIGSTOP);
        sleep_ms(50);
        holds_locks() || {
            member.signal(SIGCONT);
            sleep_ms(20);
            false
        }
    });
}

fn a_frozen_member_holds_its_locks_for_seconds(kind: Kind) {
    let busy = Site::on_sql(kind).worker("ordered: true, dedup: main");
    let other = Site::at_sql(busy.place().share()).worker("ordered: true, dedup: main");
    busy.send_numbers(0..5000);
    let mut frozen = busy.start();
    busy.done(5);
    freeze_in_a_transaction(&frozen, busy.place());
    other.send("a b c", &[]);
    let mut app = other.start();
    other.done(3);
    app.stop();
    until("the server to end the transaction", || {
        busy.place().try_sql("SELECT ends_at FROM mqrun_claims FOR UPDATE NOWAIT").is_ok()
    });
    frozen.signal(SIGCONT);
    let done = busy.ledger().counts.len();
    busy.done(done + 5);
    frozen.stop();
    assert_eq!((busy.ledger().out_of_order(), app.log().contains("ERROR")), (0, false));
}

fn a_wait_for_a_lock_ends_on_the_server_too(kind: Kind) {
    let site = Site::on_sql(kind).worker("ordered: true");
    site.send("a", &[]);
    let mut holder = site.place().connect().unwrap();
    run_sql(&mut holder, "BEGIN; SELECT seq FROM mqrun_messages FOR UPDATE").unwrap();
    let mut app = site.start();
    app.logs("trying again");
    let waiting = match kind {
        Kind::Postgres => "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        _ => "information_schema.processlist WHERE db = database() AND info LIKE '%FOR UPDATE'",
    };
    sleep_ms(2000);
    assert!(site.place().count(waiting) <= 1 && app.log().contains("timeout"));
    drop(holder);
    site.done(1);
    app.stop();
}

/// `refuse` makes the queue's table refuse a body of over 100 bytes for good.
fn a_row_that_can_never_be_stored_is_dead(place: Place, refuse: &str) {
    let site = Site::new(&format!(
        "brokers: {{shop: {{sql: '{}'}}}}\nconsumers: {{orders: {{broker: local, topic: orders, ordered: true, handler: {{forward: {{broker: shop}}}}}}}}",
        place.url
    ));
    site.mqrun(&["send", "other", "x"]).ok();
    place.sql(refuse);
    let lines = format!("a {} b", "x".repeat(200));
    site.send(&lines, &["--broker", "local"]);
    let mut app = site.start();
    until("its neighbours", || place.count("mqrun_messages WHERE topic = 'orders'") == 2);
    app.logs("dead: the queue did not store it").stop();
    assert_eq!(site.dead_letters(), 1);
}

#[test]
fn on_postgres_a_frozen_member_and_a_lock_cost_seconds() {
    a_frozen_member_holds_its_locks_for_seconds(Kind::Postgres);
    a_wait_for_a_lock_ends_on_the_server_too(Kind::Postgres);
}

#[test]
fn on_mariadb_a_frozen_member_and_a_lock_cost_seconds() {
    a_frozen_member_holds_its_locks_for_seconds(Kind::MariaDb);
    a_wait_for_a_lock_ends_on_the_server_too(Kind::MariaDb);
}

#[test]
fn on_mysql_8_a_frozen_member_and_a_lock_cost_seconds() {
    a_frozen_member_holds_its_locks_for_seconds(Kind::MySql);
    a_wait_for_a_lock_ends_on_the_server_too(Kind::MySql);
}

const CHECK: &str = "ALTER TABLE mqrun_messages ADD CHECK (length(body) < 100)";
const NARROW: &str = "ALTER TABLE mqrun_messages MODIFY body VARBINARY(100) NOT NULL";

#[test]
fn a_row_that_the_database_refuses_for_good_is_dead() {
    for (kind, refuse) in [(Kind::Postgres, CHECK), (Kind::MariaDb, CHECK), (Kind::MariaDb, NARROW)] {
        a_row_that_can_never_be_stored_is_dead(Place::new(kind), refuse);
    }
    let site = Site::on_sql(Kind::MariaDb);
    site.send_input(vec![7; 17 << 20], &["--file", "-"])
        .exits(1, "larger than the database's max_allowed_packet");
}

#[test]
fn a_row_that_mysql_8_refuses_for_good_is_dead() {
    [CHECK, NARROW]
        .iter()
        .for_each(|refuse| a_row_that_can_never_be_stored_is_dead(Place::new(Kind::MySql), refuse));
}

#[test]
fn an_error_that_the_databases_encoding_lacks_blocks_nothing() {
    let mut place = Place::new(Kind::Postgres);
    let name = place.url.rsplit_once('/').unwrap().1.to_owned();
    place.sql(&format!("CREATE DATABASE {name}_latin ENCODING 'LATIN1' TEMPLATE template0"));
    place.url += "_latin";
    let site = Site::at_sql(place).with("", "handler: {exec: 'echo 缺货; exit 65'}");
    site.send("a", &[]);
    let mut app = site.start();
    until("the dead letter", || site.dead_letters() == 1);
    app.stop();
}

#[test]
fn outcomes_outlast_an_outage_that_is_longer_than_a_lease() {
    let direct = Place::new(Kind::Postgres);
    let (mut near, mut far) = (direct.share(), direct.share());
    let cables = [Cable::before(&mut near), Cable::before(&mut far)];
    let site = Site::at_sql(near.share()).worker("concurrency: 8");
    site.write("other.yaml", site.read("mqrun.yaml").replace(&near.url, &far.url));
    site.send_numbers(0..2000);
    let mut members = ["mqrun.yaml", "other.yaml"].map(|file| {
        site.start_with(&[("MQRUN_CONFIG", file), ("MQRUN_STATE_DIR", &file[..5]), ("WORK_MS", "50")])
    });
    site.done(300);
    cables.iter().for_each(|cable| cable.set(Flow::Cut));
    sleep_ms(18_000);
    for cable in &cables {
        cable.set(Flow::Open);
        sleep_ms(2000);
    }
    site.done(2000);
    members.iter_mut().for_each(Process::stop);
    site.assert_exactly_once(2000);
}

/// Runs mqrun with a clock that is ahead by what the file `ahead` says.
fn with_fake_clock(site: &Site) -> std::process::Command {
    let mut command = site.command("faketime");
    command.args(["-m", "-f", "+0", "env", "-u", "FAKETIME"]).arg(program());
    command
        .env("FAKETIME_TIMESTAMP_FILE", site.path("ahead"))
        .env("FAKETIME_NO_CACHE", "1")
        .env("DONT_FAKE_MONOTONIC", "1");
    command
}

#[test]
fn a_clock_that_is_set_back_stalls_nothing() {
    for ordered in [false, true] {
        let handler = "handler: {worker: [env, -u, LD_PRELOAD, python3, worker.py], processes: 1}";
        let site = Site::local().with("", &format!("ordered: {ordered}, retry: {{backoff: 8s}}, {handler}"));
        site.write("ahead", "+1h");
        for body in ["n-1", "fail:1"] {
            Output::of(with_fake_clock(&site).args(["send", "orders", body])).ok();
        }
        Output::of(with_fake_clock(&site).args(["send", "orders", "delayed", "--delay", "30m"])).ok();
        assert_eq!(site.status()["consumers"][0]["lag"], 2);

        let mut app = Process::spawn(with_fake_clock(&site).arg("run"));
        until("the retry to be stored", || {
            site.sqlite(".mqrun/local.db", "SELECT max(failures) FROM mqrun_messages") == "1"
        });
        site.write("ahead", "+0");
        within(Duration::from_secs(60), "the retry", || site.ledger().counts.len() == 2);
        site.mqrun(&["stop"]).ok();
        assert_eq!((app.logs("clock was set back").wait(), site.attempts("delayed")), (0, vec![]));

        site.write("ahead", "+1h");
        Output::of(with_fake_clock(&site).args(["send", "orders", "while-stopped"])).ok();
        let _app = site.start();
        site.done(3);
    }
}

#[test]
fn the_manuals_inserts_keep_backslashes() {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/delivery.md")).unwrap();
    for (kind, name) in [(Kind::Postgres, "PostgreSQL"), (Kind::MariaDb, "MySQL"), (Kind::Sqlite, "SQLite")] {
        let insert = page
            .split_once(&format!("-- {name}"))
            .unwrap()
            .1
            .split_once('\n')
            .unwrap()
            .1
            .split_once(';')
            .unwrap()
            .0;
        let (table, mut site) = (Place::new(kind), Site::on_sql(Kind::Sqlite));
        site.store(&table);
        site.topic = "orders".into();
        let site = site.with_broker("outbox: shop");
        table.sql(&site.mqrun(&["schema", "sql", &kind.name()]).ok());
        table.sql(insert);
        let _app = site.start();
        site.done(1);
        assert_eq!(site.seen()[0]["name"], r#"{"note": "a \"b\" C:\\tea"}"#, "{name}");
    }
}

#[test]
fn a_second_group_takes_nothing_of_a_topic() {
    for kind in Kind::DATABASES {
        let site = Site::on_sql(kind).worker("tags: paid || new");
        let other = |tags: &str| {
            let file = site.read("mqrun.yaml").replace(&format!("group: {}", site.topic), "group: mails");
            site.write("mails.yaml", file.replace("paid || new", tags));
            site.start_with(&[
                ("MQRUN_CONFIG", "mails.yaml"),
                ("MQRUN_STATE_DIR", "mails"),
                ("SEEN", "mailed"),
            ])
        };
        let mut first = site.start_with(&[("WORK_MS", "20")]);
        site.send("one", &["--tag", "paid"]);
        site.done(1);
        let mut second = other("paid");
        site.send(&(0..100).map(|number| format!("n-{number} ")).collect::<String>(), &["--tag", "paid"]);
        site.done(101);
        assert_eq!(site.read("mailed"), "");
        second.logs(&format!("group {} takes the same messages", site.topic)).stop();
        site.mqrun(&["check", "--connect", "-c", "mails.yaml"]).exits(1, "takes the same messages");

        let mut second = other("refunded");
        site.send("refund", &["--tag", "refunded"]);
        site.done(102);
        first.stop();
        second.stop();
    }
}
