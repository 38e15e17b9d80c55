//! More groups in one file than get a connection of their own.

use serde_json::json;

use crate::support::*;

const GROUPS: usize = 24;

fn group(site: &Site, number: usize) -> String {
    format!("{}-{number}", site.topic)
}

/// Each consumer adds a byte to a file of its own name for each message.
fn configure(site: &Site, name_server: &str) {
    let consumer = |number| {
        let handler = format!("{{exec: [sh, -c, 'echo >>c{number}']}}");
        format!(
            "  c{number}: {{topic: {}, group: {}, handler: {handler}}}\n",
            site.topic,
            group(site, number)
        )
    };
    let consumers: String = (0..GROUPS).map(consumer).collect();
    site.write(
        "mqrun.yaml",
        format!("brokers: {{main: {{rocketmq: '{name_server}'}}}}\nconsumers:\n{consumers}"),
    );
}

fn handled(site: &Site) -> Vec<usize> {
    (0..GROUPS).map(|number| site.read(&format!("c{number}")).len()).collect()
}

#[test]
fn groups_that_share_connections_leave_and_rejoin_one_by_one() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let (site, cable, broker) = (Site::on(&cluster, 1), Cable::new(&cluster), &cluster.brokers[0]);
        configure(&site, &cable.name_server);
        site.send("a", &[]);
        let mut app = site.start();
        until("every group", || handled(&site) == [1; GROUPS]);
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", app.pid())).unwrap().flatten();
        let targets = descriptors.flat_map(|entry| std::fs::read_link(entry.path()));
        let sockets = targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count();
        assert!(sockets < 2 * GROUPS - 16, "{sockets} sockets");

        site.mqrun(&["pause", "c0"]).ok();
        until("c0 to leave", || broker.members(&group(&site, 0)) == 0);
        site.send("b", &[]);
        until("the others", || handled(&site)[1..] == [2; GROUPS - 1]);
        assert_eq!(handled(&site)[0], 1);
        assert!(!app.log().contains("no answer from"), "{}", app.log());
        site.mqrun(&["resume", "c0"]).ok();
        until("c0", || handled(&site) == [2; GROUPS]);

        let members = || (0..GROUPS).map(|number| broker.members(&group(&site, number))).collect::<Vec<_>>();
        cable.set(Flow::Cut);
        until("the broker to notice", || members() == [0; GROUPS]);
        cable.set(Flow::Open);
        until("every group to rejoin", || members() == [1; GROUPS]);
        site.send("c", &[]);
        until("every group again", || handled(&site) == [3; GROUPS]);
        app.stop();
    }
}

#[test]
fn a_request_from_the_broker_reaches_the_group_that_it_names() {
    // 4.9 sends an offset reset to the members, where 5.x applies it itself.
    let cluster = Cluster::shared(Version::V4);
    let (site, broker) = (Site::on(&cluster, 1), &cluster.brokers[0]);
    configure(&site, &cluster.name_server);
    site.send("a", &[]);
    let mut app = site.start();
    until("every group", || handled(&site) == [1; GROUPS]);
    for name in (0..GROUPS).map(|number| group(&site, number)) {
        let members = broker.ask(38, json!({"consumerGroup": name}), b"").body;
        let member = &serde_json::from_str::<serde_json::Value>(&members).unwrap()["consumerIdList"][0];
        let info = broker.ask(307, json!({"consumerGroup": name, "clientId": member}), b"").body;
        assert!(info.contains(&format!(r#""consumerGroup":"{name}""#)), "{info}");
    }
    let offset = json!({"consumerGroup": group(&site, 5), "topic": site.topic, "queueId": "0"});
    until("the commit", || broker.offset(14, offset.clone()) == 1);
    cluster.admin(&["resetOffsetByTime", "-g", &group(&site, 5), "-t", &site.topic, "-s", "1000"]);
    until("the one group to run it again", || handled(&site)[5] == 2);
    app.stop();
    assert_eq!(handled(&site).iter().sum::<usize>(), GROUPS + 1);
}
