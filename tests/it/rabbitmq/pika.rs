//! Messages that another team's client sends.

use serde_json::{Value, json};

use crate::support::*;

on_both_rabbitmqs!(
    every_way_of_sending_arrives_once,
    amqps_own_properties_reach_the_handler_and_a_forward,
    strings_that_are_not_text_block_nothing,
    headers_that_fill_their_frame_can_be_retried,
);

fn site(kind: Kind, settings: &str) -> Site {
    let site = Site::at_rabbit(&Place::new(kind), "quorum").worker(settings);
    site.status();
    site
}

fn seen(site: &Site, name: &str) -> Vec<Value> {
    site.seen().into_iter().filter(|seen| seen["name"] == name).collect()
}

fn every_way_of_sending_arrives_once(kind: Kind) {
    let site = site(kind, "dedup: local");
    site.place().pika(&["send", &site.topic]);
    let mut app = site.start();
    site.done(7);
    app.stop();
    site.assert_exactly_once(7);
    for name in ["unconfirmed", "committed", "direct", "topic", "fanout", "headers"] {
        let route =
            json!({"amqp.exchange": format!("{}.{name}", site.topic), "amqp.routing_key": "order.paid"});
        let properties = if name.ends_with("ed") { json!({}) } else { route };
        let seen = &seen(&site, name)[0];
        assert_eq!([&seen["id"], &seen["properties"]], [&json!(format!("id-{name}")), &properties]);
    }
    assert_eq!(seen(&site, &checksum(&[0xff; 1_000_000]))[0]["id"], "id-large");
}

fn amqps_own_properties_reach_the_handler_and_a_forward(kind: Kind) {
    let (site, next) = (site(kind, "retry: {backoff: 100ms}"), site(kind, ""));
    site.place().pika(&["send_full", &site.topic]);
    let mut app = site.start();
    site.done(1);
    app.stop();
    let properties = json!({
        "text": "红", "count": "5", "large": "1099511627776", "yes": "true", "price": "-1.25", "at": "1767312000",
        "bytes": "base64:/wA=", "nested": r#"{"list":[1,"two",{"three":null}]}"#,
        "amqp.content_type": "text/plain", "amqp.content_encoding": "utf-8", "amqp.priority": "3",
        "amqp.correlation_id": "c-1", "amqp.reply_to": "answers", "amqp.type": "order", "amqp.app_id": "shop",
        "amqp.user_id": "app", "amqp.expiration": "600000",
        "amqp.exchange": format!("{}.shop", site.topic), "amqp.routing_key": "order.paid",
    });
    assert_eq!(
        seen(&site, "fail:1").iter().map(|seen| &seen["properties"]).collect::<Vec<_>>(),
        [&properties; 2]
    );

    site.configure("", &format!("handler: {{forward: {{queue: {}}}}}", next.topic));
    site.place().pika(&["send_full", &site.topic]);
    let _app = site.start();
    until("the copy", || site.place().depth(&next.topic) == Some(1));
    site.place().pika(&["expect_full", &next.topic]);
}

fn strings_that_are_not_text_block_nothing(kind: Kind) {
    const RAW: &str = "base64:nxwA/3pbTA6NIeDDobLD1A==";
    let site = site(kind, "retry: {backoff: 100ms}");
    site.place().pika(&["send_raw", &site.topic]);
    let mut app = site.start();
    site.done(7);
    until("the dead letter", || site.dead_letters() == 1);
    app.stop();
    assert_eq!(seen(&site, "fail:1")[1]["properties"]["amqp.correlation_id"], RAW);
    assert_eq!(
        [&seen(&site, "id")[0]["id"], &seen(&site, "key")[0]["properties"]["amqp.routing_key"]],
        [RAW; 2]
    );
    assert_eq!(seen(&site, "name")[0]["properties"]["outer"], json!({RAW: 1}).to_string());
    site.mqrun(&["dead", "list", "orders", "--json"]).exits(0, RAW);
    site.place().pika(&["expect_raw", &format!("{}.dead", site.topic)]);
}

fn headers_that_fill_their_frame_can_be_retried(kind: Kind) {
    let site = site(kind, "retry: {backoff: 100ms}");
    site.place().pika(&["send_heavy", &site.topic]);
    let mut app = site.start();
    site.done(1);
    app.stop();
    assert_eq!(seen(&site, "fail:1")[1]["properties"]["heavy"].as_str().map(str::len), Some(131_000));
}
