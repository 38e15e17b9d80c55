//! One suite for the worker packages, as `tests/packages/install` has installed them.

use serde_json::{Value, json};

use crate::examples::{assert_each_once, booked, order};
use crate::support::*;

macro_rules! in_each_language {
    ($($language:ident),*) => {$(
        mod $language {
            const NAME: &str = stringify!($language);
            #[test] fn a_handler_gets_the_message_and_gives_each_outcome() { super::outcomes(NAME) }
            #[test] fn a_timeout_and_a_drain_reach_the_handler_and_spare_the_worker() { super::cancellation(NAME) }
            #[test] fn a_batch_has_a_result_for_each_message_or_fails_as_a_whole() { super::batches(NAME) }
        }
    )*};
}
in_each_language!(python, asyncio, node, go, java);

fn handler(language: &str, program: &str) -> String {
    let folder = installed(if language == "asyncio" { "python" } else { language });
    let command = match language {
        "python" => format!("venv/bin/python -u {program}.py threads"),
        "asyncio" => format!("venv/bin/python -u {program}.py asyncio"),
        "node" => format!("node {program}.mjs"),
        "go" => format!("./{program}"),
        _ => format!("java -XX:TieredStopAtLevel=1 -cp \".:jars/*\" S{}", &program[1..]),
    };
    format!("handler: {{worker: '{command}', cwd: '{folder}', processes: 1}}")
}

/// The suite's worker sends an echo of each message that it acks, which worker.py writes down.
fn suite(language: &str, settings: &str) -> Site {
    let site = Site::local().with("grace: 60s", &format!("{}, {settings}", handler(language, "suite")));
    let plain = "handler: {worker: [python3, worker.py], processes: 1, env: {OBEY_NOTHING: 1}}";
    site.add_consumer("echoes", "echoes", plain);
    site
}

fn echo(site: &Site, name: &str) -> Value {
    site.seen().into_iter().find(|seen| seen["name"] == name).unwrap_or_else(|| panic!("no echo of {name}"))
}

fn send_one(site: &Site, arguments: &[&str]) -> String {
    site.mqrun(&[&["send", "orders"], arguments].concat()).ok().trim().replace("sent ", "")
}

fn outcomes(language: &str) {
    let site = suite(language, "retry: {backoff: 1ms}");
    let began = now_ms();
    let id = send_one(
        &site,
        &["茶\u{2028}\"", "--tag", "paid", "--key", "a", "--key", "b", "--property", "colour=红"],
    );
    let sent_by = now_ms();
    let binary: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
    site.write("binary", &binary);
    send_one(&site, &["--file", "binary"]);
    send_one(&site, &[""]);
    site.send("later dead json", &[]);
    let mut app = site.start();
    site.done(4);
    let thrown = send_one(&site, &["throw"]);
    site.done(5);
    until("the dead letters", || site.dead_letters() == 2);
    app.stop();

    let text = echo(&site, "茶\u{2028}\"");
    assert_eq!((&text["tag"], &text["keys"]), (&json!("paid"), &json!(["a", "b"])));
    let property = |name: &str| text["properties"][name].as_str().unwrap();
    assert_eq!(["id", "topic", "attempt", "colour"].map(property), [&id, "orders", "1", "红"]);
    assert!((began..=sent_by).contains(&property("sent_at").parse().unwrap()));
    assert_eq!(echo(&site, &checksum(&binary))["tag"], Value::Null);
    echo(&site, &checksum(b""));
    assert_eq!(["later", "throw"].map(|name| echo(&site, name)["properties"]["attempt"].clone()), ["2", "2"]);
    assert!(site.ledger().ends.iter().any(|(name, at)| name == "later" && *at >= began + 1000));
    let dead = site.mqrun(&["dead", "list", "orders"]).ok();
    assert!(
        dead.contains("told to die") && dead.contains("JSON") && dead.matches("attempt 1").count() == 2,
        "{dead}"
    );

    let log = app.log();
    assert_in_order(&log, &["set up", "to be retried in 1s: not yet", "closed"]);
    assert_eq!(log.matches("is only a print").count(), 5);
    // One event, whose later lines are indented, and whose last has the id.
    let event = regex::Regex::new(&format!(r"ERROR .*(\n    .*)+ id={thrown} attempt=1")).unwrap();
    assert!(event.find(&log).is_some_and(|event| event.as_str().contains("it broke")), "{log}");
}

fn cancellation(language: &str) {
    let site = suite(language, "timeout: 3s, retry: {backoff: 1ms}");
    site.send("hang child first", &[]);
    let mut app = site.start();
    site.done(3);
    assert_eq!(app.logs("timed out after 3s").log().matches("timed out").count(), 1);
    assert_eq!(echo(&site, "hang")["properties"]["attempt"], "2");

    let id = send_one(&site, &["drain"]);
    app.logs(&format!("id={id} attempt=1"));
    site.mqrun(&["pause", "orders"]).ok();
    site.done(4);
    site.mqrun(&["resume"]).ok();
    app.logs("draining is false").stop();
    let pids = ["first", "hang", "drain"].map(|name| echo(&site, name)["properties"]["pid"].clone());
    assert!(pids.iter().all(|pid| *pid == pids[0]) && !app.log().contains("replacing"));
    assert_eq!(echo(&site, "drain")["properties"]["attempt"], "1");
}

fn batches(language: &str) {
    let site = suite(language, "concurrency: 1, batch: {size: 4, wait: 100ms}, retry: {backoff: 1ms}");
    site.send("a dead later b c whole d e", &[]);
    let mut app = site.start_with(&[("BATCH", "1")]);
    site.done(7);
    app.stop();
    site.assert_exactly_once(7);
    assert_eq!(site.dead_letters(), 1);
    let attempts =
        ["a", "later", "b", "c", "whole"].map(|name| echo(&site, name)["properties"]["attempt"].clone());
    assert_eq!(attempts, ["1", "2", "1", "1", "1"]);
    assert_eq!(app.log().matches("its batch failed as a whole").count(), 1);

    // A handler that changes the order of its list must not ack the message that failed.
    site.send("sort x y dead", &[]);
    let mut app = site.start_with(&[("BATCH", "1")]);
    site.done(10);
    until("the dead letter", || site.dead_letters() == 2);
    app.stop();
    assert_eq!(site.mqrun(&["dead", "list", "orders"]).ok().matches("body: dead").count(), 2);

    // A handler for one message loses none of a batch.
    site.send("f g h i", &[]);
    let mut app = site.start();
    site.done(14);
    app.logs("this consumer has `batch`").stop();
    site.assert_exactly_once(14);
}

#[test]
fn the_handler_of_each_readme_rolls_without_a_repeat() {
    let cluster = Cluster::shared(Version::V5);
    cluster.set_topic("invoices", 4);
    let invoices = || (0..4).map(|queue| cluster.brokers[0].end("invoices", queue)).sum::<u64>();
    for language in ["python", "node", "go", "java"] {
        let (site, before) = (Site::on(&cluster, 4).with("", &handler(language, "stock")), invoices());
        let start = |name: usize| site.start_with(&[("MQRUN_STATE_DIR", &name.to_string())]);
        let (mut old, mut log) = (start(0), String::new());
        let load = Load::with_bodies(&site, 100, order);
        for roll in 1..=3 {
            let mut new = start(roll);
            new.logs("booked o-");
            old.stop();
            log += &std::mem::replace(&mut old, new).log();
        }
        let sent = load.finish();
        until("every order", || booked(&log).len() + booked(&old.log()).len() >= sent);
        old.stop();
        assert_each_once(&(log + &old.log()), sent);
        until("the broker to index the invoices", || invoices() >= before + sent as u64);
        assert_eq!(invoices(), before + sent as u64, "{language}");
    }
}

#[test]
fn a_worker_that_asks_for_no_new_lines_gets_none_and_one_that_ignores_a_cancel_is_killed() {
    for (accepts, lines) in [("[]", 1), (r#"["cancel", "drain", "a later kind"]"#, 3)] {
        let site = Site::local().with("grace: 100ms", "handler: {worker: [sh, deaf.sh], processes: 1}");
        site.write("deaf.sh", format!("echo '{{\"ready\": true, \"accepts\": {accepts}}}'; cat >lines"));
        site.send("a", &[]);
        let mut app = site.start();
        until("the delivery", || site.read("lines").contains("delivery"));
        assert_eq!(app.end(SIGUSR2), 3);
        let heard = site.json_lines("lines");
        assert_eq!(heard[1..], [json!({"draining": true}), json!({"cancel": 1})][..lines - 1]);
        assert_eq!(site.sqlite(".mqrun/local.db", "SELECT failures FROM mqrun_messages"), "0");
    }
}
