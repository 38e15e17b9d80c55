//! Topics, queues and brokers that come and go.

use serde_json::json;

use crate::support::*;

#[test]
fn a_topic_can_appear_grow_shrink_and_go() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::before_topic(&cluster).worker("start_from: last");
    let mut app = site.start();
    app.logs("it does not exist");
    for (round, queues) in [2, 6, 3].into_iter().enumerate() {
        cluster.set_topic(&site.topic, queues);
        site.send_numbers(round * 12..round * 12 + 12);
        site.done(round * 12 + 12);
        until("the new queues", || site.queues_of(".mqrun") == queues);
    }
    cluster.admin(&["deleteTopic", "-c", "DefaultCluster", "-t", &site.topic]);
    app.logs_times("it does not exist", 2);
    cluster.set_topic(&site.topic, 3);
    // More than it had before, so that the old offsets would lie inside the new queues.
    site.send_numbers(36..136);
    site.done(136);
    app.stop();
    site.assert_exactly_once(136);
}

#[test]
fn a_broker_can_join_and_leave() {
    let mut cluster = Cluster::bare(Version::V5, 2);
    cluster.add(cluster.new_broker(&[]));
    let site = Site::on(&cluster, 4).worker("");
    let mut group = Group::new(&site, Member::Worker, 2);
    cluster.add(cluster.new_broker(&["brokerName=broker-b"]));
    cluster.set_topic(&site.topic, 4);
    let load = Load::start(&site, 100);
    until("each to have a broker", || {
        ["member1", "member2"].iter().all(|member| site.queues_of(member) == 4)
    });
    group.roll(5);
    let sent = load.finish();
    site.done(sent);
    assert!(cluster.brokers[1].end(&site.topic, 0) > 0);
    site.assert_exactly_once(sent);

    let broker = &cluster.brokers[0];
    until("its last commits", || {
        (0..4).all(|queue| broker.committed(&site.topic, queue) == broker.end(&site.topic, queue))
    });
    // The first, which the members ask for the member list.
    cluster.servers[2].end(SIGTERM);
    site.send_numbers(0..40);
    site.done(sent + 40);
    group.roll(1);
    site.send_numbers(40..80);
    site.done(sent + 80);
    site.assert_exactly_once(sent + 80);
}

#[test]
fn a_replica_is_not_consumed_until_it_is_master() {
    let mut cluster = Cluster::own(Version::V5, &["brokerRole=SYNC_MASTER"]);
    let site = Site::on(&cluster, 2).worker("");
    let mut replica = cluster.new_broker(&["brokerRole=SLAVE", "brokerId=1"]).started();
    let copy = Broker(replica.address.clone());
    until("the replica to confirm", || site.mqrun(&["send", &site.topic, "probe"]).code == 0);
    site.send_numbers(0..20);
    let mut app = site.start();
    site.done(21);
    until("the replica to learn the topic", || copy.ask(21, json!({}), b"").body.contains(&site.topic));
    site.send("gate", &[]);
    until("it to begin", || site.attempts("gate").len() == 1);
    cluster.servers[1].end(SIGKILL);
    app.logs("has no master");
    site.write("gate", "");

    replica.end(SIGTERM);
    replica.command.args(["brokerRole=ASYNC_MASTER", "brokerId=0"]);
    replica.start();
    // A broker that boots before it has reached its name server registers 10 s later.
    until("the new master to register", || {
        route(&cluster.name_server, &site.topic).contains(&replica.address)
    });
    site.send_numbers(20..40);
    site.done(42);
    app.logs(&format!("is now at {}", replica.address)).stop();
}

#[test]
fn a_forbidden_queue_is_reported_until_it_is_mended() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 2).worker("");
        site.send("a", &[]);
        cluster.brokers[0].set_topic(&site.topic, 2, 2);
        let mut app = site.start();
        until("the cause", || {
            ["does not permit reading", "forbidden"].iter().any(|why| app.log().contains(why))
        });
        cluster.set_topic(&site.topic, 2);
        site.done(1);
        app.stop();
    }
}

#[test]
fn a_group_without_retry_queues_is_refused_until_it_is_mended() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 2).worker("");
        cluster.brokers[0].set_group(&site.topic, 0);
        site.send("a", &[]);
        let mut app = site.start();
        app.logs("has retryQueueNums 0");
        sleep_ms(1500);
        assert_eq!((site.seen().len(), app.log().matches("ERROR").count()), (0, 1));
        cluster.brokers[0].set_group(&site.topic, 1);
        site.done(1);
        app.stop();
    }
}

#[test]
fn a_group_that_the_broker_will_not_create_is_named() {
    for version in [Version::V5, Version::V4] {
        let cluster =
            Cluster::own(version, &["autoCreateSubscriptionGroup=false", "autoCreateTopicEnable=false"]);
        let site = Site::on(&cluster, 2).worker("");
        site.mqrun(&["send", "nowhere", "a"]).exits(1, "there is no such topic");
        site.send("a", &[]);
        let mut app = site.start();
        app.logs("ERROR");
        sleep_ms(1500);
        let log = app.log();
        let errors: Vec<&str> = log.lines().filter(|line| line.contains("ERROR")).collect();
        assert!(
            errors.len() == 1 && errors[0].contains("group") && errors[0].contains(&site.topic),
            "{errors:#?}"
        );
        cluster.brokers[0].set_group(&site.topic, 1);
        site.done(1);
        app.stop();
    }
}

#[test]
fn a_retry_topic_with_too_few_queues_is_refused_until_it_is_mended() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 2).worker("retry: {backoff: 1s}");
        let retries = format!("%RETRY%{}", site.topic);
        cluster.set_topic(&retries, 1);
        cluster.brokers[0].set_group(&site.topic, 3);
        site.send(&(0..12).map(|number| format!("fail:{}1 ", "0".repeat(number))).collect::<String>(), &[]);
        let mut app = site.start();
        app.logs(&format!("mqadmin updateTopic -t {retries} -r 3 -w 3"));
        cluster.set_topic(&retries, 3);
        site.done(12);
        app.stop();
    }
}

/// Each queue keeps a pull waiting, and the request layer takes only 512 requests on one connection.
#[test]
fn one_member_consumes_more_queues_than_a_connection_carries() {
    let site = Site::on(&Cluster::shared(Version::V5), 1024);
    let mut app = site.start();
    until("every queue", || site.queues_of(".mqrun") == 1024);
    site.send_numbers(0..2048);
    site.done(2048);
    app.stop();
    site.assert_exactly_once(2048);
    assert!(!app.log().contains("no answer from"), "{}", app.log());
}

/// They all ask for their routes at once, and the request layer queues only 64 such requests.
#[test]
fn many_consumers_start_together() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 1);
    let (topic, handler) = (&site.topic, "{exec: [sh, -c, 'echo >>handled']}");
    let consumer =
        |number| format!("  c{number}: {{topic: {topic}, group: {topic}-{number}, handler: {handler}}}\n");
    let consumers: String = (0..100).map(consumer).collect();
    site.write(
        "mqrun.yaml",
        format!("brokers: {{main: {{rocketmq: '{}'}}}}\nconsumers:\n{consumers}", cluster.name_server),
    );
    site.send("a", &[]);
    let mut app = site.start();
    until("every group", || site.read("handled").len() == 100);
    app.stop();
    assert!(!app.log().contains("no answer from"), "{}", app.log());
}

#[test]
fn a_topic_that_is_made_again_unseen_loses_nothing() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let (site, broker) = (Site::on(&cluster, 1).worker(""), &cluster.brokers[0]);
        site.send_numbers(0..10);
        let mut app = site.start();
        site.done(10);
        // So that it takes the queue above offset 0.
        app.stop();
        let (mut app, mut sent) = (site.start(), 10);
        until("its queue", || site.queues_of(".mqrun") == 1);
        // Its old offset lies inside the new queue, and then past its end.
        for count in [30, 5] {
            app.signal(SIGSTOP);
            broker.ask(215, json!({"topic": site.topic}), b"");
            cluster.set_topic(&site.topic, 1);
            site.send_numbers(sent..sent + count);
            sent += count;
            sleep_ms(1000);
            app.signal(SIGCONT);
            site.done(sent);
            until("the commit", || broker.committed(&site.topic, 0) == count as u64);
        }
        app.stop();
        site.assert_exactly_once(sent);
    }
}

#[test]
fn start_from_last_skips_nothing_after_a_lost_offset_and_a_cut_log() {
    let mut cluster = Cluster::own(Version::V5, &[]);
    let site = Site::on(&cluster, 1).worker("start_from: last");
    site.send_numbers(0..20);
    until("the broker to index them", || cluster.brokers[0].end(&site.topic, 0) == 20);
    let mut app = site.start();
    until("its queue", || site.queues_of(".mqrun") == 1);

    // A replica that had none of it takes over.
    app.signal(SIGSTOP);
    let server = &mut cluster.servers[1];
    server.end(SIGKILL);
    std::fs::remove_dir_all(server.folder.path().join("store")).unwrap();
    server.start();
    cluster.set_topic(&site.topic, 1);
    site.send_numbers(100..130);
    app.signal(SIGCONT);
    site.done(30);
    app.stop();
    site.assert_exactly_once(30);
}

#[test]
fn a_send_goes_to_the_next_broker_when_its_route_is_out_of_date() {
    let mut cluster = Cluster::own(Version::V5, &["autoCreateTopicEnable=false"]);
    cluster.add(cluster.new_broker(&["brokerName=broker-b"]));
    for is_deleted in [false, true] {
        let site = Site::on(&cluster, 2);
        let producer = block_on(mqrun::Producer::from_file(site.path("mqrun.yaml"), None)).unwrap();
        let send = || block_on(producer.send_all(&vec![mqrun::Outgoing::new(&site.topic, "x"); 4])).unwrap();
        send();
        if is_deleted {
            cluster.brokers[0].ask(215, json!({"topic": site.topic}), b"");
        } else {
            // A read-only broker refuses only the sends to such a topic.
            cluster.brokers[0].set_queues(&site.topic, [2, 2], 6, true);
            cluster.brokers[0].configure("brokerPermission=4");
        }
        send();
        cluster.brokers[0].configure("brokerPermission=6");
        until("all four", || {
            (0..2).map(|queue| cluster.brokers[1].end(&site.topic, queue)).sum::<u64>() == 6
        });
    }
}

#[test]
fn more_write_queues_than_read_queues_draw_a_warning() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::before_topic(&cluster);
    cluster.brokers[0].set_queues(&site.topic, [2, 4], 6, false);
    site.start().logs("has 4 write queues and only 2 read queues");
}

#[test]
fn every_port_of_the_tests_servers_is_on_the_loopback() {
    let cluster = Cluster::shared(Version::V5);
    let listening = Output::of(std::process::Command::new("ss").arg("-Hltnp")).ok();
    let ours: Vec<&str> = listening
        .lines()
        .filter(|line| line.contains(":1987") || line.contains(":1988") || line.contains(":1989"))
        .collect();
    assert!(
        ours.len() >= 8 && ours.iter().all(|line| line.contains("127.0.0.1")),
        "{}: {listening}",
        cluster.name_server
    );
}
