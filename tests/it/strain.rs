//! Little memory, few descriptors, a full disk or pipe, and a state folder that goes away.

use std::process::Stdio;
use std::time::Duration;

use crate::support::*;

/// Each is 4 MB, and much less when compressed.
fn large_backlog(count: usize) -> Site {
    let site = Site::on(&Cluster::shared(Version::V5), 4);
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, &[b'x'; 4_000_000]).unwrap();
    let (body, broker) = (encoder.finish().unwrap(), Cluster::shared(Version::V5).brokers.remove(0));
    (0..count).for_each(|number| broker.send(&site.topic, number % 4, 1, &body));
    site
}

#[test]
fn a_lack_of_memory_makes_no_dead_letter() {
    let site = large_backlog(0).with("", "handler: {exec: 'echo end $(wc -c) 0 >> ledger'}");
    let mut app = site.start();
    until("its queues", || site.queues_of(".mqrun") == 4);
    let pid = app.pid().to_string();
    let cap = |bytes: &str| {
        Output::of(site.command("prlimit").args(["--pid", &pid, &format!("--data={bytes}:")])).ok()
    };
    cap(&((app.memory_kib("VmData") << 10) + (20 << 20)).to_string());
    site.send_input(vec![b'x'; 40 << 20], &["--file", "-"]).ok();
    app.logs("memory");
    cap("unlimited");
    until("it to run or die", || !site.ledger().ends.is_empty() || app.log().contains("dead: "));
    app.logs("mqrun has no memory for the next message").stop();
    assert_eq!((site.ledger().ends[0].0.parse(), site.dead_letters()), (Ok(40 << 20), 0));
}

#[test]
fn a_workers_bodies_are_held_once_and_given_back() {
    const BODIES_KIB: u64 = 32 * 4_000_000 / 1024;
    let site =
        large_backlog(48).with("", "concurrency: 32, handler: {worker: [python3, slow.py], processes: 1}");
    site.write(
        "slow.py",
        r#"import os, sys, time
print('{"ready": true}', flush=True)
while not os.path.exists("gate"): time.sleep(0.05)
for line in sys.stdin.buffer: print(line[:line.index(b",")].decode() + ', "outcome": "ack"}', flush=True)"#,
    );
    let mut app = site.start();
    site.status_shows("32 running");
    site.write("gate", "");
    site.status_shows("48 acked");
    assert!(app.peak_memory_kib() < 2 * BODIES_KIB, "{} KiB", app.peak_memory_kib());
    until("the memory to go back", || app.memory_kib("RssAnon") < BODIES_KIB / 4);
    app.stop();
}

#[test]
fn a_full_pipe_does_not_hold_up_the_exit() {
    for (stop, status) in [("", 0), (", stop: exit 1", 3)] {
        let site =
            Site::new(&format!("resources: {{loud: {{start: 'seq -f %0900g 200; touch said'{stop}}}}}"));
        let (_unread, writer) = std::io::pipe().unwrap();
        let mut command = site.command(program());
        let mut app = command
            .arg("run")
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        until("it to run", || site.path("said").exists() && site.status()["phase"] == "running");
        signal(app.id(), SIGUSR2);
        let (began, mut ended) = (now_ms(), None);
        while ended.is_none() && now_ms() < began + 32_000 {
            sleep_ms(50);
            ended = app.try_wait().unwrap();
        }
        app.kill().and_then(|()| app.wait()).unwrap();
        site.mqrun(&["check"]).exits(0, "longest stop: 32s");
        assert_eq!(ended.and_then(|ended| ended.code()), Some(status));
    }
}

#[test]
fn an_instance_whose_state_folder_is_deleted_stops_and_spares_the_next() {
    let site = Site::on_sql(Kind::Sqlite);
    site.send("gate", &[]);
    let mut first = site.start();
    site.begun(1);
    std::fs::remove_dir_all(site.path(".mqrun")).unwrap();
    first.logs("no longer has its state folder");
    let mut second = site.start();
    until("it to join", || !site.read(".mqrun/member.orders").is_empty());
    site.write("gate", "");
    assert_eq!(first.wait(), 1);
    assert_eq!(site.read(".mqrun/mqrun.pid").trim(), second.pid().to_string());
    assert!(site.status()["pid"] == second.pid() && site.path(".mqrun/member.orders").exists());
    second.stop();
}

#[test]
fn a_hundred_workers_reload_under_a_low_soft_limit_and_keep_it() {
    let site = Site::local().with("", "concurrency: 100, handler: {worker: [sh, light.sh]}");
    site.write("light.sh", r#"ulimit -n >> limits; echo '{"ready": true}'; read -r _"#);
    let mut app = Process::spawn(site.command("prlimit").arg("--nofile=1024:4096").arg(program()).arg("run"));
    app.logs("running: MQ_RUN=1");
    site.mqrun(&["reload"]).ok();
    app.stop();
    assert_eq!(site.read("limits"), "1024\n".repeat(200));
}

#[test]
fn a_pause_that_cannot_be_saved_is_not_shown_as_lasting() {
    let site = Site::local().worker("");
    let mut app = site.start();
    std::os::unix::fs::symlink("/dev/full", site.path(".mqrun/pauses.new")).unwrap();
    site.mqrun(&["pause"]).exits(1, "paused, but only until a restart");
    assert_eq!(site.status()["holds"][0]["survives_restart"], false);
    app.stop();
}

#[test]
fn rows_that_cannot_be_removed_are_not_sent_again() {
    let (table, mut site) = (Place::new(Kind::Sqlite), Site::on_rabbit("classic"));
    site.store(&table);
    let site = site.with_broker("outbox: shop");
    table.sql(&site.mqrun(&["schema", "sql", "sqlite"]).ok());
    table.sql(&format!(
        "INSERT INTO mqrun_outbox (broker, topic, body) VALUES ('main', '{}', 'a'); \
         CREATE TRIGGER full BEFORE DELETE ON mqrun_outbox BEGIN SELECT RAISE(FAIL, 'database or disk is full'); END",
        site.topic
    ));
    let mut app = site.start();
    app.logs("disk is full");
    sleep_ms(3000);
    table.sql("DROP TRIGGER full");
    within(Duration::from_secs(60), "the row to go", || table.count("mqrun_outbox") == 0);
    site.done(1);
    app.stop();
    site.assert_exactly_once(1);
}
