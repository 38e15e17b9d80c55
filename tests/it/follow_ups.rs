//! `send` in an answer, and from a Rust handler.

use mqrun::{Outgoing, Supervisor};
use serde_json::json;

use crate::support::*;

#[test]
fn follow_ups_of_killed_members_arrive_and_dedup_runs_each_once() {
    assert!(crashes::with_follow_ups(1500, 6) > 0, "no kill made a message run again");
}

#[test]
fn a_follow_up_goes_to_any_broker_with_all_that_send_takes() {
    let (rocket, rabbit) = (Site::on(&Cluster::shared(Version::V4), 1), Site::on_rabbit("classic"));
    for downstream in [rocket, rabbit, Site::on_sql(Kind::Postgres)] {
        let brokers = format!("brokers: {{other: {{{}}}}}", downstream.broker.as_ref().unwrap());
        let site = Site::local().with(&brokers, &format!("broker: local, {}", Site::WORKER));
        let send = json!({
            "topic": downstream.topic, "broker": "other", "tag": "due", "key": "o-1", "keys": [7],
            "properties": {"total": 8.50}, "delay": "1s",
        });
        site.send("a", &["--broker", "local"]);
        let (mut consumer, began) = (downstream.start(), now_ms());
        let mut app = site.start_with(&[("SEND", &send.to_string())]);
        downstream.done(1);
        app.stop();
        consumer.stop();
        let seen = &downstream.seen()[0];
        assert_eq!(
            (&seen["name"], &seen["tag"], &seen["keys"]),
            (&json!("a"), &json!("due"), &json!(["o-1", "7"]))
        );
        assert!(seen["properties"]["total"] == "8.5" && downstream.ledger().begins[0].1 >= began + 1000);
    }
}

#[test]
fn a_send_that_fails_is_repeated_past_the_timeout_and_the_handler_is_not() {
    let cluster = Cluster::shared(Version::V5);
    let (downstream, cable) = (Site::on(&cluster, 1), Cable::new(&cluster));
    let top = format!("grace: 200ms\nbrokers: {{other: {{rocketmq: '{}'}}}}", cable.name_server);
    let site = Site::local().with(&top, &format!("broker: local, timeout: 1s, retry: 0, {}", Site::WORKER));
    let send = json!({"topic": downstream.topic, "broker": "other"}).to_string();
    let rows = || site.sqlite(".mqrun/local.db", "SELECT dead, failures FROM mqrun_messages");
    cable.set(Flow::Cut);
    site.send("a", &["--broker", "local"]);
    let mut app = site.start_with(&[("SEND", &send)]);
    site.status_shows("sending follow-ups to ");
    assert_eq!((app.end(SIGUSR2), rows()), (3, "0 0".into()));

    let mut app = site.start_with(&[("SEND", &send)]);
    site.status_shows(&format!("sending follow-ups to {} on broker other", downstream.topic));
    sleep_ms(1500);
    cable.set(Flow::Open);
    until("the ack", || rows().is_empty());
    assert_eq!(site.attempts("a"), [1, 1]);
    until("the follow-up", || cluster.brokers[0].end(&downstream.topic, 0) == 1);

    cable.set(Flow::Cut);
    let id = site.mqrun(&["send", "orders", "b", "--broker", "local"]).ok().trim().replace("sent ", "");
    site.done(2);
    site.mqrun(&["skip", "orders", "--id", &id]).ok();
    until("the dead letter", || site.dead_letters() == 1);
    app.stop();
}

#[test]
fn a_malformed_send_fails_its_attempt_with_the_reason_and_sends_nothing() {
    let site = Site::local().worker("retry: 0");
    let sound = json!({"topic": "next", "body": "x"});
    let cases = [
        (json!({"topic": "next"}), "`send[1]`: give exactly one of `body`"),
        (json!({"topic": "next", "body_base64": "?"}), "`body_base64`: Invalid"),
        (json!({"topic": "no/such", "body": ""}), "a topic has 1 to 200"),
        (json!({"topic": "next", "body": "", "broker": "lokal"}), "did you mean `local`"),
        (json!({"topic": "next", "body": "", "exchange": "x"}), "only RabbitMQ has exchanges"),
    ];
    for (wrong, _) in &cases {
        site.send(&format!("answer:{}", json!({"outcome": "ack", "send": [sound, wrong]})), &[]);
    }
    site.send(r#"answer:{"outcomes":["ack"]}"#, &[]);
    let mut app = site.start();
    until("the dead letters", || site.dead_letters() == 6);
    app.stop();
    let dead = site.mqrun(&["dead", "list", "orders"]).ok();
    for reason in cases.iter().map(|(_, reason)| *reason).chain(["`outcomes` must be a list of objects"]) {
        assert!(dead.contains(reason), "{reason}: {dead}");
    }
    assert_eq!(
        site.sqlite(".mqrun/local.db", "SELECT count(*) FROM mqrun_messages WHERE topic = 'next'"),
        "0"
    );
}

#[test]
fn sends_past_a_limit_fail_the_attempt() {
    let site = Site::local().with("", "retry: 0, handler: {worker: [python3, many.py], processes: 1}");
    site.write(
        "many.py",
        r#"import json, sys
print('{"ready": true}', flush=True)
for line in map(json.loads, sys.stdin):
    count, size = map(int, line["body"].split("x"))
    send = [{"topic": "next", "body": "x" * size}] * count
    print(json.dumps({"delivery": line["delivery"], "outcome": "ack", "send": send}), flush=True)
"#,
    );
    site.send("10001x1 1x17000000 10000x1", &[]);
    let mut app = site.start();
    let next = || {
        site.sqlite(".mqrun/local.db", "SELECT count(DISTINCT id) FROM mqrun_messages WHERE topic = 'next'")
    };
    until("the last one's follow-ups", || next() == "10000" && site.dead_letters() == 2);
    app.logs("10000 follow-ups at most").logs("longer than 16 MiB").stop();
    assert_eq!(next(), "10000");
}

#[tokio::test]
async fn what_an_attempt_sends_after_its_timeout_is_not_sent_with_the_next() {
    let site = Site::local().with("", "ordered: true, timeout: 1s, retry: {backoff: 1ms}");
    site.send("a", &[]);
    let mut app = Supervisor::from_file(site.path("mqrun.yaml")).unwrap();
    let (first, (done, mut is_done)) = (std::sync::OnceLock::new(), tokio::sync::mpsc::unbounded_channel());
    app.handler("orders", (), move |(), message| {
        let (first, done) = (first.get_or_init(|| message.clone()).clone(), done.clone());
        async move {
            if message.attempt() == 1 {
                std::future::pending::<()>().await;
            }
            first.send(Outgoing::new("next", "late"));
            message.send(Outgoing::new("next", "own"));
            Ok(done.send(())?)
        }
    });
    app.run_until(async { is_done.recv().await.unwrap() }).await.unwrap();
    assert_eq!(site.sqlite(".mqrun/local.db", "SELECT CAST(body AS TEXT) FROM mqrun_messages"), "own");
}

#[tokio::test]
async fn a_rust_handler_sends_only_for_a_success_and_ids_derive_from_the_message() {
    let site = Site::local().with("", "retry: {backoff: 1ms}");
    site.add_consumer("next", "next", "concurrency: 1");
    let mut app = Supervisor::from_file(site.path("mqrun.yaml")).unwrap();
    let order = Outgoing::new("orders", "").with_id("o-1");
    app.producer(None).await.unwrap().send_all(&[order.clone(), order]).await.unwrap();
    app.handler("orders", (), async |(), message| {
        message.send(Outgoing::new("next", message.attempt().to_string()));
        message.send_to("local", Outgoing::new("next", "own").with_id("own-id"));
        if message.attempt() == 1 { Err("not yet".into()) } else { Ok(()) }
    });
    let (seen, mut all) = tokio::sync::mpsc::unbounded_channel();
    app.handler("next", (), move |(), message| {
        seen.send(format!("{} {}", message.text().unwrap(), message.id())).unwrap();
        async { Ok(()) }
    });
    let mut four = Vec::new();
    let receive = async {
        while four.len() < 4 {
            four.extend(all.recv().await);
        }
    };
    app.run_until(receive).await.unwrap();
    four.sort();
    // Dedup stores keep it, so it must be the same in every release.
    let derived = "2 9BFCA614A58A350AE07E000000002EAA";
    assert_eq!(four, [derived, derived, "own own-id", "own own-id"]);
    assert!(all.recv().await.is_none());
}

#[test]
fn no_ack_rests_on_a_local_outbox() {
    for handler in [Site::WORKER, "handler: {forward: {broker: far, topic: next}}"] {
        let far =
            format!("brokers: {{far: {{rabbitmq: 'amqp://127.0.0.1:{}', outbox: local}}}}", free_port());
        let site = Site::local().with(&format!("grace: 100ms\n{far}"), &format!("broker: local, {handler}"));
        site.send(&"a ".repeat(20), &["--broker", "local"]);
        let mut app = site.start_with(&[("SEND", r#"{"topic": "next", "broker": "far"}"#)]);
        app.logs("Connection refused");
        app.end(SIGUSR2);
        let count = |table: &str| site.sqlite(".mqrun/local.db", &format!("SELECT count(*) FROM {table}"));
        assert_eq!([count("mqrun_messages"), count("mqrun_outbox")], ["20", "0"]);
    }
}

#[test]
fn a_stop_says_what_it_leaves_in_a_local_outbox() {
    let site = Site::new(&format!(
        "brokers: {{far: {{rabbitmq: 'amqp://127.0.0.1:{}', outbox: local}}}}",
        free_port()
    ));
    site.send("a b c", &[]);
    let mut app = site.start();
    site.mqrun(&["stop"]).exits(0, "3 sends to broker far are only in the `local` outbox");
    assert_eq!(app.logs("are only in the `local` outbox").wait(), 0);
}

#[test]
fn follow_ups_outlive_a_handler_that_has_recorded_its_message_itself() {
    for kind in Kind::DATABASES {
        // One is stopped while the follow-ups' broker is down. The other is killed between its commit and its return.
        for (body, end) in [("order", SIGUSR2), ("gate", SIGKILL)] {
            let (store, mut far) = (Place::new(kind), Place::new(Kind::Postgres));
            let (invoices, cable) = (far.share(), Cable::before(&mut far));
            let top = format!(
                "grace: 100ms\nbrokers: {{shop: {{sql: '{}'}}, far: {{sql: '{}'}}}}",
                store.url, far.url
            );
            let site = Site::local().with(&top, "broker: local, dedup: shop");
            site.mqrun(&["send", "elsewhere", "x", "--broker", "far"]).ok();
            site.send(&format!("{body} ").repeat(4), &["--broker", "local"]);
            let start = || {
                let mut command = site.command(example("member"));
                command.envs((end == SIGKILL).then_some(("ALL_RECORDS", "1")));
                Process::spawn(command.arg("mqrun.yaml").env("BOOKS", &store.url))
            };
            cable.set(Flow::Cut);
            let mut app = start();
            site.begun(4);
            app.end(end);
            assert_eq!(store.count("mqrun_done"), 4);

            cable.set(Flow::Open);
            let mut app = start();
            until("every ack", || {
                site.sqlite(".mqrun/local.db", "SELECT count(*) FROM mqrun_messages") == "0"
            });
            app.stop();
            let whole =
                "topic = 'invoices' AND tag = 'due' AND message_keys = 'o-1' AND properties LIKE '%总计%'";
            assert_eq!(invoices.count(&format!("mqrun_messages WHERE {whole}")), 4);
            assert_eq!((site.ledger().begins.len(), store.count("mqrun_outbox")), (4, 0));
        }
    }
}
