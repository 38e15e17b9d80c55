//! Requests that are well framed and make no sense, on the gateway's own port.

#[path = "../../../src/fuzz.rs"]
#[allow(dead_code, reason = "the unit tests use the rest")]
mod harness;

use std::io::Write;
use std::net::{Shutdown, TcpStream};

use serde_json::{Value, json};

use crate::support::*;

/// Those that the gateway answers by itself. Any other goes on to the name server.
const CODES: [i32; 13] = [105, 11, 11, 11, 14, 15, 34, 35, 36, 38, 41, 42, 310];
const NUMBERS: [i64; 8] = [0, 0, 1, 3, -1, 1 << 31, i64::MAX, i64::MIN];

fn frame(group: &str, random: &mut fastrand::Rng, offsets: &[i64]) -> Vec<u8> {
    let subscription = json!({"topic": group, "subString": "*", "expressionType": "TAG"});
    let consumer = json!({
        "groupName": group, "consumeType": "CONSUME_PASSIVELY", "messageModel": "CLUSTERING",
        "consumeFromWhere": "CONSUME_FROM_FIRST_OFFSET", "subscriptionDataSet": [subscription],
    });
    let body =
        json!({"clientID": "fuzz", "consumerGroup": group, "mqSet": [], "consumerDataSet": [consumer]});
    let body = body.to_string().into_bytes();
    let body = if random.bool() { harness::damaged(&[body], random) } else { body };
    let mut fields = json!({"consumerGroup": group, "group": group, "topic": format!("%RETRY%{group}"), "b": format!("%RETRY%{group}")});
    for name in ["queueId", "sysFlag", "suspendTimeoutMillis", "delayLevel", "maxReconsumeTimes"] {
        fields[name] = random.choice(NUMBERS).unwrap().to_string().into();
    }
    for name in ["queueOffset", "commitOffset", "offset"] {
        fields[name] = random.choice([&NUMBERS, offsets].concat()).unwrap().to_string().into();
    }
    let (code, flag) = (random.choice(CODES), random.choice([0, 0, 0, 1, 2]));
    let header: Value = json!({"code": code, "language": "JAVA", "version": 1, "opaque": 1, "flag": flag, "extFields": fields});
    let header = header.to_string();
    let sizes = [4 + header.len() + body.len(), header.len()].map(|size| (size as u32).to_be_bytes());
    [sizes.as_flattened(), header.as_bytes(), &body].concat()
}

#[test]
fn fuzz_the_gateways_port() {
    let (site, gateway) = Site::on(&Cluster::shared(Version::V5), 1).with_gateway();
    let site = site.listener(Client::Go, "", "");
    let mut instance = site.start_listening();
    let first = json!({"consumerGroup": site.topic, "topic": format!("%RETRY%{}", site.topic), "queueId": 0});
    let fresh = Broker(gateway.clone()).offset(14, first) as i64;
    for seed in harness::seeds() {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..1000 {
            let frames: Vec<Vec<u8>> =
                (0..4).map(|_| frame(&site.topic, &mut random, &[fresh, fresh + 1])).collect();
            let mut stream = TcpStream::connect(&gateway).unwrap();
            // The gateway may close the connection at any frame.
            let _ = stream.write_all(&frames.concat()).and_then(|()| stream.shutdown(Shutdown::Write));
            let _ = std::io::copy(&mut stream, &mut std::io::sink());
        }
        assert!(!instance.log().contains("panicked"), "seed {seed}");
    }
    site.send("a", &[]);
    site.done(1);
    instance.stop();
    site.assert_exactly_once(1);
}
