//! gRPC clients beside RocketMQ's real proxy, and the retries and members that it has by POP.

use serde_json::json;

use super::grpc::set_group;
use super::*;

fn held_by(site: &Site, folder: &str) -> serde_json::Value {
    let status: serde_json::Value =
        serde_json::from_str(&site.mqrun_in(folder, &["status", "--json"]).ok()).unwrap();
    status["consumers"][0]["held_by"].clone()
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
fn a_frozen_broker_does_not_keep_a_new_instance_from_the_others() {
    let mut cluster = Cluster::own(Version::V4, &[]);
    cluster.add(cluster.new_broker(&["brokerName=second"]));
    let site = Site::on(&cluster, 1);
    cluster.brokers[1].send_with(&site.topic, 0, 0, "", b"a");
    // A new group would wait to give every queue its start.
    for broker in &cluster.brokers {
        broker.ask(
            15,
            json!({"consumerGroup": site.topic, "topic": site.topic, "queueId": 0, "commitOffset": 0}),
            b"",
        );
    }
    cluster.servers[1].signal(SIGSTOP);
    let _instance = App::new(&site, Client::GrpcNode, "").spawn_in(&site, "pod", &cluster.name_server, &[]);
    site.done(1);
    cluster.servers[1].signal(SIGCONT);
}

#[test]
fn no_retry_is_lost_when_the_clock_is_ahead_of_the_brokers() {
    let site = site(Client::GrpcNode, "", "retry: {backoff: 1s}");
    let mut command = site.command("faketime");
    command.args(["-m", "-f", "+0.003"]).arg(program()).arg("run").env("DONT_FAKE_MONOTONIC", "1");
    let _instance = Process::spawn(&mut command);
    site.send(&(0..300).map(|number| format!("fail:1:{number} ")).collect::<String>(), &[]);
    site.done(300);
    site.mqrun(&["stop"]).ok();
}

#[test]
fn a_proxy_tells_the_groups_settings_and_serves_others_after_a_cut() {
    let cluster = Cluster::shared(Version::V5);
    let proxy = Server::new(Version::V5, "proxy", &[&cluster.name_server]).started();
    let cable = Cable::before_gateway(&proxy.grpc_address());
    let deploy = |site: &Site, client, options, name_server: &str| {
        let mut command = site.command_in("pod");
        command.args(["run", "--rocketmq", name_server, "--rocketmq-grpc", &cable.name_server, "--"]);
        Process::spawn(command.args(App::new(site, client, options).0).env("LEDGER", site.path("ledger")))
    };

    // Over remoting, a proxy does not show a group's settings.
    let site = Site::on(&cluster, 2);
    let mut first = deploy(&site, Client::GrpcNode, "", &proxy.address);
    site.send("a", &[]);
    site.done(1);
    let mut second = App::new(&site, Client::GrpcNode, "").deploy(&site, "second", &cluster.name_server, &[]);
    assert_eq!(held_by(&site, "second"), json!([]), "neither the first nor its client consumes by POP");
    first.stop();
    second.stop();

    // Python's client takes minutes to open its telemetry stream again.
    let site = Site::on(&cluster, 1);
    let mut simple = deploy(&site, Client::GrpcPython, "simple", &cluster.name_server);
    site.send("gate:1", &[]);
    site.begun(1);
    cable.set(Flow::Cut);
    sleep_ms(200);
    cable.set(Flow::Open);
    site.write("pod/gate:1", "");
    site.send("b", &[]);
    site.done(2);
    simple.stop();
    site.assert_exactly_once(2);
}
