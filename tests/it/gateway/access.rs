//! Who may use the gateway, what it refuses, and the settings that change how a client connects.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;

use serde_json::json;

use crate::rocketmq::access::{SECRET, guarded};
use crate::support::*;

#[test]
fn garbage_closes_its_connection_and_harms_nothing() {
    let (site, gateway) = Site::on(&Cluster::shared(Version::V5), 1).with_gateway();
    let site = site.listener(Client::Go, "", "");
    site.send("gate:1", &[]);
    let mut instance = site.start();
    site.begun(1);
    let framed = |header: &str, body: &str| {
        let sizes = [4 + header.len() + body.len(), header.len()].map(|size| (size as u32).to_be_bytes());
        [sizes.as_flattened(), header.as_bytes(), body.as_bytes()].concat()
    };
    let request = |code: u32, fields: &str| {
        format!(
            r#"{{"code":{code},"language":"JAVA","version":1,"opaque":1,"flag":0,"extFields":{{{fields}}}}}"#
        )
    };
    let pull = format!(r#""consumerGroup":"{0}","topic":"%RETRY%{0}","queueId":"x""#, site.topic);
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        ((16 << 20) + 1_u32).to_be_bytes().to_vec(),
        vec![0; 8],
        vec![0, 0, 0, 4, 0, 0xff, 0xff, 0xff],
        framed("not json", ""),
        framed(&"[".repeat(100_000), ""),
        framed(&request(34, ""), &"[".repeat(100_000)),
        framed(&request(11, &pull), ""),
    ] {
        let mut stream = TcpStream::connect(&gateway).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        stream.write_all(&garbage).unwrap();
        let ending = stream.read(&mut [0; 64]).map_err(|error| error.kind());
        assert!(matches!(ending, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{ending:?}");
    }
    site.status_shows("the gateway closed a connection");
    site.write("gate:1", "");
    site.send("a", &[]);
    site.done(2);
    instance.stop();
    site.assert_exactly_once(2);
}

/// Asks for a route as `nobody`, signed with this secret if there is one. Gives the answer.
fn ask_as_another_user(gateway: &str, topic: &str, secret: &str) -> String {
    let script = std::fs::read_to_string(format!("{ROOT}/tests/fixtures/ask_route.py")).unwrap();
    let mut command = std::process::Command::new("/usr/bin/python3");
    Output::of(command.args(["-c", &script, gateway, topic, secret]).current_dir("/").uid(65534).gid(65534))
        .ok()
}

#[test]
fn with_acl_a_listener_and_its_producer_work_and_another_user_must_sign() {
    for (version, client) in [(Version::V5, Client::Java5), (Version::V4, Client::Java4)] {
        let cluster = guarded(version);
        let credentials = format!("access_key: shop-user, secret_key: {SECRET}");
        let (site, gateway) = Site::before_topic(&cluster).with_broker(&credentials).with_gateway();
        site.until_it_can_send();
        site.mqrun(&["send", "next", "first"]).ok();
        site.send("a", &[]);
        until("the routes", || {
            [&site.topic, "next"].iter().all(|topic| !route(&cluster.name_server, topic).is_empty())
        });
        let app = App::new(&site, client, &format!("secret={SECRET},forward=next"));
        site.supervise(&app.and(&format!("audit,next,secret={SECRET}")), "");
        let mut instance = site.start();
        site.done(3);
        for wrong in ["", "not-the-secret"] {
            assert!(ask_as_another_user(&gateway, &site.topic, wrong).contains("it comes from another user"));
        }
        assert!(ask_as_another_user(&gateway, &site.topic, SECRET).contains("brokerDatas"));
        instance.stop();
        assert!(!instance.log().contains(SECRET));
    }
}

#[test]
fn a_namespace_works_and_a_missing_one_is_named() {
    let cluster = Cluster::shared(Version::V5);
    let lacking = Site::on(&cluster, 1).with_broker("namespace: shop").listener(Client::Go, "", "");
    let mut passing = lacking.start();

    let app = |site: &Site| App::new(site, Client::Java4, "namespace=shop");
    let site = Site::before_topic(&cluster).with_broker("namespace: shop");
    cluster.set_topic(&format!("shop%{}", site.topic), 1);
    site.supervise(&app(&site), "retry: {backoff: 1s}");
    site.send("a fail:1", &[]);
    let mut instance = site.start();
    site.done(2);
    instance.stop();
    assert!(site.seen().iter().all(|seen| seen["topic"] == json!(site.topic)));
    passing.logs("does not put it in the `namespace`");
    lacking.mqrun(&["ready"]).exits(1, "lacks the `namespace`");
    passing.stop();
}

#[test]
fn a_client_with_tls_is_told_which_setting_to_change() {
    let site = super::site(Client::Java5, "tls", "");
    site.spawn(&[]).logs("turn `tlsEnable` or `useTLS` off").end(SIGUSR2);
}

#[test]
fn a_brokers_port_refuses_connections_while_it_is_down() {
    let mut cluster = Cluster::own(Version::V4, &[]);
    let (site, gateway) = Site::on(&cluster, 1).with_gateway();
    let site = site.listener(Client::Go, "", "");
    let _instance = site.start_listening();
    let before: serde_json::Value = serde_json::from_str(&route(&gateway, &site.topic)).unwrap();
    let stand_in = before["brokerDatas"][0]["brokerAddrs"]["0"].as_str().unwrap();
    cluster.servers[1].end(SIGKILL);
    until("the name server to forget the topic", || route(&cluster.name_server, &site.topic).is_empty());
    assert_eq!(route(&gateway, &site.topic), "");
    until("the refusal", || TcpStream::connect(stand_in).is_err());
    cluster.servers[1].start();
    until("the port", || TcpStream::connect(stand_in).is_ok());
    assert_eq!(Broker(stand_in.into()).end(&site.topic, 0), 0);
}
