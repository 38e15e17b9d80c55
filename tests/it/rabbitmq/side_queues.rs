//! mqrun's own queues, on a broker that others have set up.

use crate::support::*;

on_both_rabbitmqs!(
    a_dead_letter_queue_that_is_there_is_used,
    many_delays_share_few_queues_and_none_is_early,
    an_expires_policy_deletes_no_retry_or_dead_letter,
    a_queue_that_stalls_is_not_taken_for_empty,
    replies_to_callers_that_have_left_block_nothing,
);

fn an_expires_policy_deletes_no_retry_or_dead_letter(kind: Kind) {
    let rabbit = Rabbit::of(kind, &[]);
    rabbit.control(&["set_policy", "tidy", "\\.", r#"{"expires": 8000, "delivery-limit": 3}"#]);
    let site = Site::at_rabbit(&rabbit.place, "quorum").worker("retry: {backoff: 40s}, concurrency: 1");
    site.send("fail:1:a fail:1:b fail:1:c dead:1 dead:2", &[]);
    let mut app = site.start();
    site.done(3);
    let ledger = site.ledger();
    assert!(ledger.ends.iter().all(|(_, at)| *at >= ledger.begins[0].1 + 40_000), "a retry came early");
    app.stop();
    let listed = site.mqrun(&["dead", "list", "orders"]).exits(0, "2 dead");
    assert_in_order(&listed, &["dead:1", "dead:2"]);
    assert_eq!(["fail:1:a", "fail:1:b", "fail:1:c"].map(|name| site.attempts(name)), [[1, 2]; 3]);
}

fn a_queue_that_stalls_is_not_taken_for_empty(kind: Kind) {
    let rabbit = Rabbit::of(kind, &[]);
    let site = Site::at_rabbit(&rabbit.place, "quorum");
    let stall = |queue: &str| {
        let server = format!("'%2F_{}.{queue}'", site.topic);
        let resume = format!("spawn(fun() -> timer:sleep(3000), sys:resume({server}) end)");
        rabbit.control(&["eval", &format!("sys:suspend({server}), {resume}.")]);
    };
    site.send("dead", &[]);
    let mut app = site.start();
    until("the dead letter", || site.dead_letters() == 1);
    site.mqrun(&["pause", "orders", "--group"]).ok();
    site.send("waits", &[]);

    stall("paused");
    let mut late = site.start_with(&[("MQRUN_STATE_DIR", "late")]);
    late.logs("holding orders (group)");
    stall("dead");
    site.mqrun(&["dead", "list", "orders"]).exits(0, "1 dead");
    assert!(site.attempts("waits").is_empty() && !app.log().contains("lifted the hold"));

    site.mqrun(&["resume", "orders", "--group"]).ok();
    site.done(1);
    app.stop();
    late.stop();
}

fn replies_to_callers_that_have_left_block_nothing(kind: Kind) {
    let replier = "import json, sys
print('{\"ready\": true}', flush=True)
for line in map(json.loads, sys.stdin):
    reply = {'topic': line['properties']['amqp.reply_to'], 'body': 'pong'}
    print(json.dumps({'delivery': line['delivery'], 'outcome': 'ack', 'send': [reply]}), flush=True)";
    let site =
        Site::at_rabbit(&Place::new(kind), "classic").with("", "handler: {worker: [python3, replier.py]}");
    site.write("replier.py", replier);
    let mut app = site.start();
    site.status_shows("consuming");
    for caller in 0..4 {
        let properties = lapin::BasicProperties::default().with_reply_to(format!("amq.gen-{caller}").into());
        site.place().publish(&site.topic, "ping", properties);
    }
    site.place().pika(&["call", &site.topic]);
    site.status_shows("1 acked, 0 retried, 4 dead");
    app.stop();
}

fn a_dead_letter_queue_that_is_there_is_used(kind: Kind) {
    for (arguments, is_safe) in [("{}", true), (r#"{"x-message-ttl": 600000}"#, false)] {
        let site = Site::at_rabbit(&Place::new(kind), "classic");
        site.place().pika(&["declare", &format!("{}.dead", site.topic), arguments]);
        site.send("dead", &[]);
        let mut app = site.start();
        until("the dead letter", || site.dead_letters() == 1);
        if !is_safe {
            site.status_shows(
                "may drop dead letters: PRECONDITION_FAILED - inequivalent arg 'x-message-ttl'",
            );
        }
        app.stop();
        assert_eq!(app.log().contains("may drop"), !is_safe);
    }
}

fn many_delays_share_few_queues_and_none_is_early(kind: Kind) {
    let site = Site::at_rabbit(&Place::new(kind), "classic");
    let delays: Vec<u64> = (2100..4000).step_by(100).collect();
    site.send(&delays.iter().map(|millis| format!("later:{millis}ms ")).collect::<String>(), &[]);
    let mut app = site.start();
    site.done(delays.len());
    app.stop();
    let has_queue = |millis: &u64| site.place().depth(&format!("{}.wait.{millis}", site.topic)).is_some();
    assert_eq!(delays.iter().copied().chain([4000]).filter(has_queue).collect::<Vec<_>>(), [4000]);
    for millis in delays {
        let ledger = site.ledger();
        let begins: Vec<u64> = ledger
            .begins
            .iter()
            .filter(|(name, _)| *name == format!("later:{millis}ms"))
            .map(|(_, at)| *at)
            .collect();
        assert!(begins[1] - begins[0] >= millis, "{millis}: {begins:?}");
    }
}

#[test]
fn on_rabbitmq_4_missing_rights_and_harmful_policies_are_named_at_the_start() {
    let port = free_port();
    let rabbit = Rabbit::of(
        Kind::RabbitMq4,
        &[format!("management.tcp.port = {port}"), "management.tcp.ip = 127.0.0.1".into()],
    );
    let site = Site::at_rabbit(&rabbit.place, "quorum")
        .with_broker(&format!("management: 'http://127.0.0.1:{port}'"));
    site.send("dead", &[]);
    rabbit.control(&["set_permissions", "app", &format!("^{}$", site.topic), ".*", ".*"]);
    let mut app = site.start();
    site.status_shows(&format!(
        "failed messages will stall the consumer: give this user the right to configure {}.dead",
        site.topic
    ));
    rabbit.control(&["set_permissions", "app", ".*", ".*", ".*"]);
    until("the dead letter", || site.dead_letters() == 1);
    app.stop();

    rabbit.control(&["set_policy", "tidy", ".*", r#"{"message-ttl": 3600000, "delivery-limit": 2}"#]);
    let mut app = site.start();
    site.status_shows(&format!("the policy tidy sets message-ttl on {}.dead", site.topic));
    app.stop();
    for _ in 0..6 {
        site.mqrun(&["dead", "list", "orders"]).exits(0, "1 dead");
    }
}
