//! RocketMQ 5's gRPC clients.

use serde_json::json;

use super::*;

fn set_group(cluster: &Cluster, group: &str, mut settings: serde_json::Value) {
    settings["groupName"] = group.into();
    cluster.brokers[0].ask(200, json!({}), settings.to_string().as_bytes());
}

fn held_by(site: &Site, folder: &str) -> serde_json::Value {
    let status: serde_json::Value =
        serde_json::from_str(&site.mqrun_in(folder, &["status", "--json"]).ok()).unwrap();
    status["consumers"][0]["held_by"].clone()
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
fn a_program_moves_from_pop_and_back_with_its_retries() {
    let cluster = Cluster::shared(Version::V5);
    let proxy = Server::new(Version::V5, "proxy", &[&cluster.name_server]).started();
    let site = Site::on(&cluster, 2);
    let waits = json!({"type": "CUSTOMIZED", "customizedRetryPolicy": {"next": [10_000, 10_000, 10_000]}});
    set_group(&cluster, &site.topic, json!({"groupRetryPolicy": waits}));
    let app = App::new(&site, Client::GrpcPython, "");
    site.send_numbers(0..20);
    let mut old = app.start(&site, &proxy.grpc_address());
    site.done(20);

    let mut new = app.deploy(&site, "pod", &cluster.name_server, &[]);
    assert_eq!(held_by(&site, "pod"), json!(["pop"]));
    site.send_numbers(20..40);
    site.done(40);
    site.send("fail:1", &[]);
    until("its failure", || times_begun(&site, "fail:1") == 1);
    old.end(SIGTERM);
    // A pop that the broker still holds for it can take a message, which is then invisible for a minute.
    let done = |count| {
        within(std::time::Duration::from_secs(180), "the retries", || site.ledger().counts.len() >= count)
    };
    done(41);
    site.send_numbers(40..60);
    done(61);

    site.send("fail:01", &[]);
    until("its failure", || times_begun(&site, "fail:01") == 1);
    let mut old = app.start(&site, &proxy.grpc_address());
    new.logs_times("consumes by POP", 2).logs("committed its work and left the group");
    site.send_numbers(60..80);
    new.stop();
    done(82);
    old.end(SIGTERM);
    assert_eq!(
        site.ledger().tally(82),
        Tally { missing: 0, twice: 0, cut_off: 2 },
        "only the two failures are not ended"
    );
}

#[test]
fn a_pop_member_that_no_proxy_names_shows_by_its_id_or_by_the_offsets() {
    let cluster = Cluster::shared(Version::V4);
    let (site, broker) = (Site::on(&cluster, 1), &cluster.brokers[0]);
    let consumer = json!({"groupName": site.topic, "consumeType": "CONSUME_PASSIVELY", "messageModel": "CLUSTERING",
        "consumeFromWhere": "CONSUME_FROM_LAST_OFFSET", "subscriptionDataSet": []});
    let member = std::net::TcpStream::connect(&broker.0).unwrap();
    let heartbeat = json!({"clientID": "shop-7@41@0@1x2y", "consumerDataSet": [consumer]});
    ask_on(&member, 34, json!({}), heartbeat.to_string().as_bytes());
    let mut instance = App::new(&site, Client::GrpcNode, "").deploy(&site, "pod", &cluster.name_server, &[]);
    assert_eq!(held_by(&site, "pod"), json!(["pop"]));
    drop(member);
    site.send("a", &[]);
    site.done(1);

    let mut offset = 1000;
    let mut pop = || {
        offset += 1;
        broker.ask(
            15,
            json!({"consumerGroup": site.topic, "topic": site.topic, "queueId": 0, "commitOffset": offset}),
            b"",
        );
    };
    until("the first sign", || {
        pop();
        site.send("b", &[]);
        instance.log().contains("has moved the group's offsets")
    });
    until("the hold to last", || {
        pop();
        sleep_ms(500);
        site.mqrun_in("pod", &["status", "--all"]).ok().contains("POP moves its offsets")
    });
    instance.stop();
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
