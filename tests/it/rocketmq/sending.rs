//! Which queue a message is sent to.

use crate::support::*;

#[test]
fn nothing_is_sent_to_a_queue_that_is_not_read_and_what_lies_there_is_lag() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let (site, broker) = (Site::before_topic(&cluster), &cluster.brokers[0]);
        broker.set_queues(&site.topic, [2, 4], 6, false);
        until("the route", || route(&cluster.name_server, &site.topic).contains("\"writeQueueNums\":4"));
        site.send_numbers(0..76);
        for key in ["a", "b", "c", "d"] {
            site.send(key, &["--key", key]);
        }
        assert_eq!(site.stored(2), 80);
        broker.send(&site.topic, 3, 0, b"by another producer");
        let mut app = site.start();
        site.done(80);
        until("the lag", || site.status()["consumers"][0]["lag"] == 1);
        site.status_shows("not a read queue");
        app.stop();
    }
}

#[test]
fn a_key_stays_in_its_queue_while_its_broker_is_down() {
    let mut cluster = Cluster::own(Version::V5, &["brokerName=a"]);
    cluster.add(cluster.new_broker(&["brokerName=b"]));
    let site = Site::on(&cluster, 2);
    // These hash to the queues 0 and 1 of broker a, and then of broker b.
    let send = |key: &str| site.mqrun(&["send", &site.topic, key, "--key", key]);
    ["d", "e", "f", "g"].into_iter().for_each(|key| drop(send(key).ok()));

    // One instance has seen both brokers, and the other starts only when b is down.
    let forwarder = |more: &str| {
        let top = format!("brokers: {{far: {{rocketmq: '{}'{more}}}}}", cluster.name_server);
        let handler = format!("handler: {{forward: {{broker: far, topic: {}}}}}", site.topic);
        Site::local().with(&top, &format!("broker: local, order_by: keys, {handler}"))
    };
    let (early, late) = (forwarder(", group_records: false"), forwarder(""));
    early.send("x", &["--key", "g", "--broker", "local"]);
    let mut apps = vec![early.start()];
    early.status_shows("1 acked");
    cluster.servers[2].end(SIGKILL);
    until("the name server to drop it", || !route(&cluster.name_server, &site.topic).contains("\"b\""));
    apps.push(late.start());

    let on_a = || cluster.brokers[0].end(&site.topic, 0) + cluster.brokers[0].end(&site.topic, 1);
    for (forwarder, app) in [&early, &late].into_iter().zip(&mut apps) {
        forwarder.send("x", &["--key", "g", "--broker", "local"]);
        app.logs("broker b: it is down");
    }
    send("f").exits(1, "name it in `retired`");
    assert_eq!(on_a(), 2);
    send("d").ok();
    site.send("keyless", &[]);
    assert_eq!(on_a(), 4);

    apps.iter_mut().for_each(Process::stop);
    let site = site.with_broker("retired: b");
    site.send("f", &["--key", "f"]);
    assert_eq!(cluster.brokers[0].end(&site.topic, 0) + cluster.brokers[0].end(&site.topic, 1), 5);
}
