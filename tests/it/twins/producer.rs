//! Its sends, and the routes that it is given.

use std::net::TcpStream;

use serde_json::{Value, json};

use super::{Way, twins};
use crate::support::*;

/// Ends once it has a route and a connection to each broker.
fn start_sender(way: Way, site: &Site, name_server: &str, arguments: &str) -> Process {
    let words = App::sender(site, Client::Java5, arguments).0.into_iter();
    let words: Vec<String> =
        words.map(|word| word.replace("connect.timeout=15000", "connect.timeout=1000")).collect();
    let mut process = Process::spawn(&mut way.command(site, name_server, &words));
    process.logs("the sender has started");
    process
}

fn failed_sends(site: &Site, process: &mut Process) -> usize {
    site.write("pod/go", "");
    process.logs("the sender has finished");
    process.log().lines().find_map(|line| line.split_once(" failed in ")?.0.parse().ok()).unwrap()
}

#[test]
fn asynchronous_sends_go_to_the_broker_that_is_up() {
    let mut cluster = Cluster::own(Version::V4, &[]);
    cluster.add(cluster.new_broker(&["brokerName=second"]));
    let mut both = [Way::Straight, Way::Behind].map(|way| {
        let site = Site::on(&cluster, 2);
        (start_sender(way, &site, &cluster.name_server, "async 100 1 30000"), site)
    });
    cluster.servers[2].end(SIGKILL);
    assert_eq!(both.each_mut().map(|(process, site)| failed_sends(site, process)), [0, 0]);
}

#[test]
fn a_send_that_was_given_up_does_not_arrive_when_its_broker_is_back() {
    let cluster = super::shared();
    let seen = twins(|way| {
        let (site, cable) = (Site::on(&cluster, 1), Cable::new(&cluster));
        let mut process = start_sender(way, &site, &cable.name_server, "sync 10 1 100");
        cable.set(Flow::Deaf);
        sleep_ms(1000);
        let failed = failed_sends(&site, &mut process);
        cable.set(Flow::Open);
        sleep_ms(5000);
        (failed, site.stored(1))
    });
    assert_eq!(seen, (10, 1));
}

/// The name server lists it for as long as the connection is open.
fn register(name_server: &TcpStream, name: &str, address: &str, zone: &str, version: usize) {
    let topic = json!({"topicName": "zoned", "readQueueNums": 1, "writeQueueNums": 1, "perm": 6});
    let topics = json!({"dataVersion": {"counter": version, "timestamp": version}, "topicConfigTable": {"zoned": topic, "other": {"topicName": "other"}}});
    let body = json!({"topicConfigSerializeWrapper": topics, "filterServerList": []});
    let fields = json!({
        "brokerName": name, "brokerAddr": address, "clusterName": "c", "haServerAddr": address, "brokerId": 0,
        "compressed": false, "bodyCrc32": 0, "__ZONE_NAME": zone,
    });
    let answer = ask_on(name_server, 103, fields, body.to_string().as_bytes());
    assert_eq!(answer.header["code"], 0, "{}", answer.header);
}

#[test]
fn routes_keep_to_their_zone_and_follow_brokers_that_move() {
    let cluster = Cluster::bare(Version::V5, 1);
    let (site, gateway) = Site::before_topic(&cluster).with_gateway();
    site.configure("resources: {app: {start: 'true'}}", Site::LISTENER);
    let _instance = site.start();
    let brokers = TcpStream::connect(&cluster.name_server).unwrap();
    let address = |number: usize| format!("127.1.{}.{}:1", number / 200, 1 + number % 200);
    register(&brokers, "east", &address(0), "east", 0);
    register(&brokers, "west", &address(1), "west", 0);
    let names = twins(|way| {
        let server = if way == Way::Straight { &cluster.name_server } else { &gateway };
        let route =
            ask(server, 105, json!({"topic": "zoned", "__ZONE_MODE": true, "__ZONE_NAME": "east"}), b"").body;
        ["east", "west"].map(|name| route.contains(name))
    });
    assert_eq!(names, [true, false]);

    let client = TcpStream::connect(&gateway).unwrap();
    for number in 2..600 {
        register(&brokers, "west", &address(number), "west", number);
        let route: Value =
            serde_json::from_str(&ask_on(&client, 105, json!({"topic": "zoned"}), b"").body).unwrap();
        assert_eq!(route["brokerDatas"].as_array().unwrap().len(), 2);
    }
}
