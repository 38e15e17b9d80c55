//! What RocketMQ 5's gRPC clients see.

use super::*;

#[test]
fn messages_look_the_same_and_other_clients_reach_the_real_proxy() {
    let cluster = shared();
    let proxy = Server::new(Version::V5, "proxy", &[&cluster.name_server]).started();
    let start = |way: Way, site: &Site, app: &App| match way {
        Way::Straight => app.start(site, &proxy.grpc_address()),
        Way::Behind => {
            let mut command = site.command_in("pod");
            command.args([
                "run",
                "--rocketmq",
                &cluster.name_server,
                "--rocketmq-grpc",
                &proxy.grpc_address(),
                "--",
            ]);
            Process::spawn(
                command.args(&app.0).env("LEDGER", site.path("ledger")).env("SEEN", site.path("seen")),
            )
        }
    };
    let seen = twins(|way| {
        let (site, next) = (Site::on(&cluster, 1), Site::before_topic(&cluster));
        // The proxy refuses to send to a topic without a type.
        let topic = serde_json::json!({
            "topic": next.topic, "defaultTopic": "TBW102", "readQueueNums": 1, "writeQueueNums": 1, "perm": 6,
            "topicFilterType": "SINGLE_TAG", "topicSysFlag": 0, "order": false, "attributes": "+message.type=NORMAL",
        });
        cluster.brokers[0].ask(17, topic, b"");
        cluster.set_topic(&next.topic, 1);
        let send = |properties: &str, body: &str| {
            cluster.brokers[0].send_with(
                &site.topic,
                0,
                0,
                &properties.replace('=', "\u{1}").replace(';', "\u{2}"),
                body.as_bytes(),
            )
        };
        send("UNIQ_KEY=AA01;TAGS=paid;KEYS=k1 k2;颜色=红;__SHARDINGKEY=shop;TTL=3000;BUYER_ID=7;", "a");
        send("UNIQ_KEY=AA02;TAGS=other;", "skipped");
        send("UNIQ_KEY=AA03;TAGS=paid;", "fail:1");
        site.send(&"b".repeat(100_000), &["--tag", "paid"]);
        let _program = start(
            way,
            &site,
            &App::new(&site, Client::GrpcJava, "").env("FORWARD", &next.topic).env("TAGS", "paid"),
        );
        site.done(3);
        let _reader = start(way, &next, &App::new(&next, Client::GrpcPython, "simple"));
        until("a copy of each attempt", || next.ledger().begins.len() >= 4);
        let mut seen = site.seen();
        for one in &mut seen {
            assert_eq!(one["topic"].take(), site.topic);
            if one["name"].as_str().unwrap().starts_with("crc") {
                one["id"].take();
            }
        }
        seen.sort_by_key(|one| one.to_string());
        seen
    });
    assert_eq!(seen.len(), 4);
}
