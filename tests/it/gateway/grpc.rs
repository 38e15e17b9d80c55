//! RocketMQ 5's gRPC clients.

use serde_json::json;

use super::*;

pub(super) fn set_group(cluster: &Cluster, group: &str, mut settings: serde_json::Value) {
    settings["groupName"] = group.into();
    cluster.brokers[0].ask(200, json!({}), settings.to_string().as_bytes());
}

fn rolls(version: Version, client: Client) {
    let cluster = Cluster::shared(version);
    let site = Site::on(&cluster, 4);
    roll_in_backlog(&site, &App::new(&site, client, ""), &cluster.name_server, 200, 1);
}

#[test]
fn the_spring_starter_rolls_without_a_repeat() {
    rolls(Version::V5, Client::GrpcSpring);
}

#[test]
fn python_rolls_without_a_repeat_on_4_9() {
    rolls(Version::V4, Client::GrpcPython);
}

#[test]
fn node_rolls_without_a_repeat() {
    rolls(Version::V5, Client::GrpcNode);
}

#[test]
fn a_message_that_waits_in_the_client_has_its_own_grace_period() {
    stop_during_a_trial(&Site::on(&Cluster::shared(Version::V5), 1), Client::GrpcPython, 20);
}

#[test]
fn a_failure_is_retried_as_its_group_says_and_then_dead_and_a_send_needs_the_proxy() {
    for (version, client) in [(Version::V5, Client::GrpcJava), (Version::V4, Client::GrpcNode)] {
        let cluster = Cluster::shared(version);
        let site = Site::on(&cluster, 1);
        set_group(&cluster, &site.topic, json!({"retryMaxTimes": 1}));
        let app = App::new(&site, client, "").env("FORWARD", &site.topic).env("TAGS", "paid");
        site.supervise(&app, "");
        let mut instance = site.start_listening();
        site.send("fail:1 dead", &["--tag", "paid"]);
        until("the dead letter", || site.dead_letters() == 1);
        site.done(1);
        assert_eq!([times_begun(&site, "fail:1"), times_begun(&site, "dead")], [2, 2]);
        assert!(
            site.mqrun(&["dead", "list", "orders", "--json"])
                .ok()
                .contains(&format!(r#""topic":"{}""#, site.topic))
        );
        if client == Client::GrpcJava {
            assert!(site.seen().iter().all(|seen| seen["topic"] == site.topic));
            assert_eq!(
                cluster.brokers[0].end(&format!("%RETRY%{0}_{0}", site.topic), 0),
                2,
                "where POP would find them"
            );
            assert_in_order(&instance.log(), &["the send has failed", "--rocketmq-grpc"]);
        }
        instance.stop();
    }
}

#[test]
fn a_fifo_group_keeps_its_order_and_skip_reaches_it() {
    let cluster = Cluster::shared(Version::V5);
    let site =
        Site::on(&cluster, 1).listener(Client::GrpcPython, "", "retry: {backoff: 100ms, max: forever}");
    set_group(&cluster, &site.topic, json!({"consumeMessageOrderly": true}));
    site.send("a-1 fail:2 a-2 dead a-3", &[]);
    let mut instance = site.start_listening();
    until("its retries", || times_begun(&site, "dead") > 2);
    assert_eq!(site.ledger().ends.iter().map(|end| &end.0).collect::<Vec<_>>(), ["a-1", "fail:2", "a-2"]);
    let id = site.status()["consumers"][0]["queues"]
        .as_array()
        .unwrap()
        .iter()
        .find_map(|queue| queue["head"]["id"].as_str().map(String::from));
    until("a moment between two attempts", || {
        site.mqrun(&["skip", "orders", "--id", id.as_ref().unwrap()]).code == 0
    });
    site.done(4);
    instance.stop();
    assert_eq!(site.dead_letters(), 1);
}

#[test]
fn order_by_dedup_a_rate_and_a_pause_apply() {
    let site =
        site(Client::GrpcNode, "", "order_by: keys, dedup: {key: 'regex:.+', store: local}, rate: 5/s");
    let mut instance = site.start_listening();
    site.mqrun(&["pause"]).ok();
    for key in ["a", "b", "a"] {
        site.send(&(0..20).map(|number| format!("{key}-{number} ")).collect::<String>(), &["--key", key]);
    }
    assert!(site.ledger().begins.is_empty());
    site.mqrun(&["resume"]).ok();
    until("the commit", || committed(&site) == 60);
    assert!(site.status()["consumers"][0]["rate_wait_seconds"].as_f64().unwrap() > 0.0);
    instance.stop();
    site.assert_exactly_once(40);
    assert_eq!(site.ledger().out_of_order(), 0);
}

#[test]
fn handlers_that_block_nodes_event_loop_are_neither_frozen_nor_cut_off() {
    let site = Site::on(&Cluster::shared(Version::V5), 1);
    let resource = App::new(&site, Client::GrpcNode, "").resource("gateway: main");
    site.configure(&format!("grace: 4s\nsession_timeout: 5s\n{resource}"), Site::LISTENER);
    site.send("block:6000", &[]);
    let mut instance = site.start_listening();
    until("the commit", || committed(&site) == 1);
    site.send(&(0..20).map(|number| format!("block:{} ", 1000 + number)).collect::<String>(), &[]);
    site.begun(3);
    instance.stop();
    site.assert_exactly_once(committed(&site) as usize);
}

#[test]
fn a_message_that_the_client_cannot_read_holds_no_other_back() {
    let site = site(Client::GrpcNode, "", "retry: {max: 0}");
    // Node's gRPC library takes up to 4 MiB.
    site.send_input("x".repeat(5 << 20), &[]).ok();
    site.send("a b", &[]);
    let mut instance = site.start_listening();
    site.done(2);
    until("the dead letter", || site.dead_letters() == 1);
    instance.stop();
    site.assert_exactly_once(2);
}

#[test]
fn garbage_or_another_user_closes_only_its_own_connection() {
    let (site, gateway) = Site::on(&Cluster::shared(Version::V5), 1).with_gateway();
    let site = site.listener(Client::GrpcNode, "", "");
    let mut instance = site.start_listening();
    site.send("gate:1", &[]);
    site.begun(1);
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    send_garbage(&gateway, b"POST / HTTP/1.1\r\nHost: here\r\n\r\n");
    send_garbage(&gateway, &[&preface[..], &[0xff; 64]].concat());
    send_garbage(&gateway, &[0x16; 64]);
    let script = "import socket, sys\ns = socket.create_connection(sys.argv[1].split(':'))\ns.send(b'PRI')\ns.recv(99) and print('served')";
    assert!(!python_as_another_user(script, &gateway).text.contains("served"));
    site.status_shows("it comes from another user");
    site.write("gate:1", "");
    site.done(1);
    instance.stop();
    site.assert_exactly_once(1);
}

#[test]
fn kills_lose_nothing() {
    listener_under_kills(Client::GrpcNode, 3);
}
