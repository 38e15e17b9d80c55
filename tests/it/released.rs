//! The two promises to users: programs and stored data from a release keep working.

use serde_json::json;

use crate::support::*;

const SETTINGS: &str = "dedup: {store: STORE, key: keys}, retry: {backoff: 5s}";

fn fixture(name: &str) -> String {
    format!("{ROOT}/tests/released/1/{name}")
}

fn read(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

fn replays_the_dead_letter(site: &Site) {
    site.mqrun(&["dead", "list", "orders"]).exits(0, "error: told to");
    site.mqrun(&["dead", "replay", "orders"]).exits(0, "replayed 1");
    until("the dead letter to run", || site.attempts("dead") == [1]);
}

/// `tests/released/record` says what the tables hold.
fn with_tables(mut site: Site, database: &Place, before: impl FnOnce(&Site)) {
    // The records were to be kept for three days.
    database.sql("UPDATE mqrun_done SET ends_at = 9000000000000");
    site.topic = "released".into();
    site.broker = Some(format!("sql: '{}'", database.url));
    site.more_brokers = "far: {sql: 'sqlite://far.db', outbox: main}".into();
    let site = site.worker(&SETTINGS.replace("STORE", "main"));
    let mut app = site.start();
    before(&site);
    site.done(2);
    site.status_shows("1 skipped as done");
    replays_the_dead_letter(&site);
    site.status_shows("outbox of far: 0 waiting, 0 set aside");
    app.stop();
    assert_eq!(["waiting", "fail:1", "copy"].map(|name| site.attempts(name)), [vec![1], vec![2], vec![]]);
    let waiting = site.seen().into_iter().find(|seen| seen["name"] == "waiting").unwrap();
    assert_eq!(
        json!([waiting["tag"], waiting["keys"], waiting["properties"]]),
        json!(["已付款", ["o-4"], {"colour": "red"}])
    );
    assert_eq!(
        site.sqlite("far.db", "SELECT CAST(body AS TEXT), message_keys FROM mqrun_messages"),
        "kept o-5"
    );
}

#[test]
fn its_state_folder_opens_whole() {
    let site = Site::local();
    Output::of(site.command("cp").args(["-r", &fixture("state"), ".mqrun"])).ok();
    let mut database = Place::new(Kind::Sqlite);
    database.url = format!("sqlite://{}", site.path(".mqrun/local.db").display());
    with_tables(site, &database, |site| {
        site.mqrun(&["status"]).exits(0, "hold on orders (operator): 盘点 (survives a restart)");
        site.mqrun(&["resume"]).ok();
    });
}

fn tables_open_whole(kind: Kind, dump: &str) {
    let database = Place::new(kind);
    block_on(sqlx::raw_sql(sqlx::AssertSqlSafe(read(dump))).execute(&mut database.connect().unwrap()))
        .unwrap();
    with_tables(Site::local(), &database, |_| ());
}

#[test]
fn its_tables_open_whole() {
    tables_open_whole(Kind::MariaDb, "mariadb.sql");
    tables_open_whole(Kind::Postgres, "postgres.sql");
}

#[test]
fn its_tables_open_whole_on_mysql_8() {
    tables_open_whole(Kind::MySql, "mysql.sql");
}

#[test]
fn its_redis_records_count() {
    let (redis, mut site) = (Service::new("redis", &[]), Site::local());
    let url = Kind::Redis.url(redis.port, "0");
    for record in read("redis.txt").lines() {
        Output::of(site.command("redis-cli").args(["-u", &url, "set"]).args(record.split(' ')))
            .exits(0, "OK");
    }
    site.topic = "released".into();
    let site = site.worker(&SETTINGS.replace("STORE", &format!("'{url}'")));
    site.send("copy", &["--key", "o-1"]);
    let _app = site.start();
    site.status_shows("1 skipped as done");
}

fn side_queues_are_used(kind: Kind) {
    let site = Site::at_rabbit(&Place::new(kind), "quorum").worker(&SETTINGS.replace("STORE", "local"));
    site.place().pika(&["load", &site.topic, &fixture("rabbitmq-queues.json"), &fixture("rabbitmq.json")]);
    site.send("fail:1:new", &["--key", "o-9"]);
    let mut app = site.start();
    site.done(2);
    replays_the_dead_letter(&site);
    app.stop();
    assert_eq!(["fail:1", "fail:1:new"].map(|name| site.attempts(name)), [vec![2], vec![1, 2]]);
    assert!(!app.log().contains("PRECONDITION"));
}

#[test]
fn its_side_queues_are_used() {
    side_queues_are_used(Kind::RabbitMq);
}

#[test]
fn its_side_queues_are_used_on_rabbitmq_4() {
    side_queues_are_used(Kind::RabbitMq4);
}

#[test]
fn a_program_on_its_api_runs() {
    let site = Site::local();
    let mut program = Process::spawn(&mut site.command(example("released")));
    program
        .logs(r#"o-1 orders Some("paid") ["k"] [("colour", "red")] Some("red") 2"#)
        .logs("MQ_RUN=1")
        .stop();
}
