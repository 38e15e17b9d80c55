//! `mqrun check`.

use crate::support::*;

/// Each line of its errors must begin as one of these does, in their order.
#[track_caller]
fn assert_errors(file: &str, wanted: &[&str]) {
    for file in [file.to_owned(), format!("\u{feff}{}", file.replace('\n', "\r\n"))] {
        let text = Site::new(&file).mqrun(&["check"]).exits(2, "");
        let lines = text.lines().filter(|line| !line.starts_with("warning"));
        let errors: Vec<&str> = lines.filter_map(|line| Some(line.split_once("mqrun.yaml:")?.1)).collect();
        let is_as_wanted = errors.iter().zip(wanted).all(|(error, start)| error.starts_with(start));
        assert!(is_as_wanted && errors.len() == wanted.len(), "{text}");
    }
}

#[test]
fn every_error_is_reported_once_with_its_line() {
    let file = "grace: soon
brokers:
  main:
    rocketmq: ${NO_SUCH_VARIABLE}
resources:
  db:
    comand: postgres
consumers:
  a.b:
    topic: not a topic
    group: one
    Concurrency: 0
    handler:
      wroker: cat
  second:
    needs: [db, cache]
    ordered: perhaps
    handler: {worker: cat, dead_on: [422]}
alerts:
  - slack: http://localhost/a
  - slack: http://localhost/b
    every: 1
";
    assert_errors(
        file,
        &[
            "1: grace: ",
            "4: brokers.main.rocketmq: the variable NO_SUCH_VARIABLE is not set",
            "7: resources.db.comand: unknown key; did you mean `command`?",
            "10: consumers.a.b.topic: a topic has",
            "12: consumers.a.b.concurrency: must be from 1",
            "14: consumers.a.b.handler.wroker: unknown key; did you mean `worker`?",
            "15: consumers.second: `topic` is missing",
            "15: consumers.second: `group` is required",
            "16: consumers.second.needs: there is no resource `cache`",
            "17: consumers.second.ordered: expected true or false",
            "18: consumers.second.handler.dead_on: this is only for `http`",
            "22: alerts[1].every: ",
        ],
    );
}

#[test]
fn an_error_does_not_bring_others_that_only_follow_from_it() {
    let consumers =
        "consumers:\n  a: {broker: main, topic: t, group: g, filter: x > 1, needs: db, handler: {exec: cat}}";
    let (broker, db) = ("brokers: {main: {rocketmq: 'localhost:1'}}", "resources: {db: {command: cat}}");
    assert_errors(
        &format!("brokers: {{main: {{rocktmq: 'localhost:1'}}}}\n{db}\n{consumers}"),
        &["1: brokers.main.rocktmq"],
    );
    assert_errors(
        &format!("{broker}\nresources: {{db: 5}}\n{consumers}"),
        &["2: resources.db: expected keys"],
    );
    let merged = "x-all: &all {topic: t, retry: never, handler: {exec: cat}}\nconsumers:\n  a: {<<: *all}";
    assert_errors(merged, &["3: consumers.a.retry"]);
}

#[test]
fn a_key_that_is_written_twice_is_blamed_on_its_second_line() {
    let consumer = "consumers:\n  a:\n    topic: t\n    handler: {exec: cat}";
    for (again, error) in [
        ("    topic: u", r#"5: not valid YAML: consumers.a: duplicate key "topic""#),
        ("  a: {topic: u}", r#"5: not valid YAML: consumers: duplicate key "a""#),
        ("consumers: {}", r#"5: not valid YAML: duplicate key "consumers""#),
    ] {
        assert_errors(&format!("{consumer}\n{again}"), &[error]);
    }
}

#[test]
fn a_character_that_cannot_be_seen_and_a_value_that_needs_quotes_are_named() {
    let file = "consumers:
  a:
    topic：orders
\t\ttags: *
    retry: {max: 3，backoff: 1s}
    timeout:\u{a0}5s
    concurrency: none
    handler:
      exec: echo booked: 你好，世界
";
    assert_errors(
        file,
        &[
            "3: it has a full-width colon",
            "4: it is indented with a tab",
            "4: it has a value that YAML takes for its own syntax; put it in single quotes",
            "5: it has a full-width comma",
            "6: it has a no-break space",
            "7: consumers.a.concurrency: ",
            "9: it has a value that YAML takes",
        ],
    );
    let flow = "consumers:\n  a: {topic: t, tags: *, handler: {exec: echo ${HOME}/x}}\n  b: {topic: t\u{a0}, handler: {exec: cat}}";
    assert_errors(
        flow,
        &[
            "2: it has a value that YAML takes",
            "3: consumers.b.topic: a topic has 1 to 200 letters, digits and `_ - % | . :`; the line has a no-break space",
        ],
    );
    let chinese = "consumers:\n  a:\n    topic: t\n\thandler: {exec: echo 你好，世界, env: {SECRET: hun，ter2}}\n    timeout: 0s";
    assert_errors(chinese, &["4: it is indented with a tab", "5: consumers.a.timeout"]);
    Site::new("consumers:\n  a:\n    topic：orders")
        .mqrun(&["run"])
        .exits(2, "line 3 has a full-width colon");
}

#[test]
fn what_is_valid_and_likely_wrong_is_a_warning() {
    let site = Site::new(
        "resources:
  db: {command: no-such-server --port 1}
  fine: {start: cd /; true}
consumers:
  a:
    topic: orders
    handler: {worker: ./worker.py}",
    );
    let warnings = site.mqrun(&["check"]).exits(0, "is valid");
    assert_eq!(warnings.matches("warning: ").count(), 2, "{warnings}");
    for warning in [
        "mqrun.yaml:2: resources.db.command: cannot run `no-such-server`",
        "mqrun.yaml:7: consumers.a.handler.worker: cannot run `./worker.py`",
    ] {
        assert!(warnings.contains(warning), "{warnings}");
    }
    site.mqrun(&["check", "--json"]).exits(0, r#""warnings":["mqrun.yaml:"#);
    site.mqrun(&["check", "--connect"]).exits(2, "2 errors");
}

#[test]
fn connect_tries_every_broker_store_and_topic_and_takes_nothing() {
    let cluster = Cluster::shared(Version::V5);
    let redis = Place::new(Kind::Redis).url;
    let sites =
        [Site::on(&cluster, 2), Site::on(&Cluster::shared(Version::V4), 2), Site::on_sql(Kind::Postgres)];
    for site in sites.into_iter().chain([Site::on_rabbit("quorum")]) {
        site.configure("", &format!("dedup: {{store: '{redis}'}}, {}", Site::WORKER));
        site.send("a", &[]);
        assert_eq!(site.mqrun(&["check", "--connect"]).ok().matches("works: consumer orders").count(), 2);
        let mut app = site.start();
        site.done(1);
        app.stop();
        assert_eq!(site.attempts("a"), [1]);
    }

    let (rabbit, closed) = (Place::new(Kind::RabbitMq).url, free_port());
    let unreadable = Site::on(&cluster, 1).topic;
    let denied = Site::on(&cluster, 1).topic;
    cluster.brokers[0].set_topic(&unreadable, 1, 2);
    let group = serde_json::json!({"groupName": denied, "consumeEnable": false});
    cluster.brokers[0].ask(200, serde_json::json!({}), group.to_string().as_bytes());
    let site = Site::new(&format!(
        "brokers:
  rocket: {{rocketmq: '{}'}}
  rabbit: {{rabbitmq: '{rabbit}'}}
  spare: {{rocketmq: '127.0.0.1:{closed}'}}
consumers:
  missing: {{broker: rocket, topic: {unreadable}-x, group: g1, handler: {{forward: {{broker: rabbit}}}}}}
  unreadable: {{broker: rocket, topic: {unreadable}, group: {unreadable}, handler: {{exec: cat}}}}
  denied: {{broker: rocket, topic: {denied}, group: {denied}, handler: {{exec: cat}}}}
  queue: {{broker: rabbit, queue: {denied}, dedup: {{store: '{}'}}, handler: {{exec: cat}}}}",
        cluster.name_server,
        redis.replace(PASSWORD, "not-the-password"),
    ));
    let text = site.mqrun(&["check", "--connect"]).exits(1, "7 of 7 trials failed");
    assert_in_order(
        &text,
        &["does not exist", "forwarding to", "NOT_FOUND", "consumer denied", "no permission", "NOT_FOUND"],
    );
    assert!(!text.contains("not-the-password") && !text.contains(PASSWORD));
}

on_both_rabbitmqs!(connect_finds_a_user_who_may_not_read_the_queue);

fn connect_finds_a_user_who_may_not_read_the_queue(kind: Kind) {
    let rabbit = Rabbit::of(kind, &[]);
    rabbit.control(&["set_permissions", "app", ".*", ".*", "^allowed.*"]);
    let site = Site::new(&format!(
        "brokers: {{main: {{rabbitmq: '{}', declare: {{queues: {{allowed: classic, other: classic}}}}}}}}
consumers:
  allowed: {{queue: allowed, handler: {{exec: cat}}}}
  other: {{queue: other, handler: {{exec: cat}}}}",
        rabbit.place.url
    ));
    let text = site.mqrun(&["check", "--connect"]).exits(1, "1 of 2 trials failed");
    assert_in_order(&text, &["works: consumer allowed", "consumer other", "ACCESS_REFUSED"]);
}
