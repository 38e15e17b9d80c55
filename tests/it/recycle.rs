//! Workers that are replaced although they still work.

use crate::support::*;

#[test]
fn a_worker_that_leaks_is_replaced_with_no_failure_or_repeat() {
    for recycle in ["{memory: 100MiB}", "{messages: 100}"] {
        let (workers, _) = crashes::with_a_leak(800, recycle);
        assert!((2..=11).contains(&workers), "{recycle}: {workers} workers");
    }
}

#[test]
fn the_old_worker_goes_on_until_a_new_one_is_ready_and_then_finishes_what_it_has() {
    let site = Site::local()
        .with("", "handler: {worker: [python3, worker.py], processes: 1, recycle: {messages: 2}}");
    let mut app = site.start();
    site.write("broken", "");
    site.send("gate a", &[]);
    app.logs("the old worker goes on");
    site.send("b", &[]);
    site.done(2);
    site.remove("broken");
    let pid_of =
        |name: &str| site.seen().iter().rfind(|seen| seen["name"] == name).map(|seen| seen["pid"].clone());
    until("a new worker", || {
        site.send("c", &[]);
        pid_of("c").is_some_and(|pid| Some(pid) != pid_of("a"))
    });
    let old = pid_of("gate").unwrap().as_u64().unwrap() as u32;
    assert!(pid_of("b") == pid_of("a") && is_alive(old));
    site.write("gate", "");
    until("the old worker to exit", || !is_alive(old));
    app.stop();
    assert_eq!((site.attempts("gate"), site.ledger().counts["gate"]), (vec![1], 1));
}

/// Gives how many dead letters there were, once every message is acked or the first is dead.
fn restart_postgres(recycle: &str) -> u64 {
    const COUNT: usize = 300;
    let (folder, port, python) =
        (tempfile::tempdir().unwrap(), free_port(), installed("python/venv/bin/python"));
    let url = Kind::Postgres.url(port, "postgres");
    let create = "CREATE TABLE IF NOT EXISTS bookings (body TEXT)";
    let top = format!(
        "resources:
  db:
    command: ['{ROOT}/tests/servers/service', postgres, '{}', '{port}']
    ready: {{exec: ['{python}', probe.py]}}
    start_timeout: 80s
    restart: always",
        folder.path().display()
    );
    let worker = format!("['{python}', '{ROOT}/tests/fixtures/pg_worker.py']");
    let handler = format!("handler: {{worker: {worker}, recycle: {recycle}}}");
    let site =
        Site::local().with(&top, &format!("concurrency: 2, retry: {{max: 2, backoff: 1ms}}, {handler}"));
    site.write(
        "probe.py",
        format!("import psycopg2\nwith psycopg2.connect('{url}') as db: db.cursor().execute('{create}')"),
    );
    site.send_numbers(0..COUNT);
    let mut app = site.start_with(&[("DATABASE_URL", &url)]);
    let acked = || site.status()["consumers"][0]["acked"].as_u64().unwrap();
    until("the first acks", || acked() > 0);
    signal(site.status()["resources"][0]["pid"].as_u64().unwrap() as u32, SIGINT);
    app.logs("lifted the hold on what needs db");
    assert!(acked() < COUNT as u64, "the restart came after the work");
    // Each failure costs a probe, so failing all the rest would take most of a minute.
    until("every ack, or a dead letter", || acked() == COUNT as u64 || site.dead_letters() > 0);
    app.stop();
    site.dead_letters()
}

#[test]
fn workers_are_replaced_after_their_database_has_restarted() {
    assert_eq!(restart_postgres("{}"), 0);
    assert!(restart_postgres("{on_restart: false}") > 0);
}
