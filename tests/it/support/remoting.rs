//! A second, plain client of RocketMQ's protocol, to set brokers up and to look at them.

use std::io::{Read, Write};
use std::net::TcpStream;

use bytes::Buf;
use serde_json::{Map, Value, json};

pub struct Response {
    pub header: Value,
    pub body: String,
}

pub fn ask(address: &str, code: i32, fields: Value, body: &[u8]) -> Response {
    let stream =
        TcpStream::connect(address).unwrap_or_else(|error| panic!("no server at {address}: {error}"));
    ask_on(&stream, code, fields, body)
}

pub fn ask_on(mut stream: &TcpStream, code: i32, fields: Value, body: &[u8]) -> Response {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let fields: Map<_, _> =
        fields.as_object().unwrap().iter().map(|(name, value)| (name.clone(), text(value).into())).collect();
    let header = json!({"code": code, "language": "JAVA", "version": 413, "opaque": 1, "flag": 0, "extFields": fields}).to_string();
    let sizes = [4 + header.len() + body.len(), header.len()].map(|size| (size as u32).to_be_bytes());
    stream.set_read_timeout(Some(super::PATIENCE)).unwrap();
    stream.write_all(&[sizes.as_flattened(), header.as_bytes(), body].concat()).unwrap();
    let mut size = [0; 4];
    stream.read_exact(&mut size).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut frame).unwrap();
    let (header, body) = frame[4..].split_at((&frame[..]).get_u32() as usize & 0xFF_FFFF);
    let header = if frame[0] == 0 { serde_json::from_slice(header).unwrap() } else { binary_header(header) };
    Response { header, body: String::from_utf8_lossy(body).into() }
}

/// The gateway answers in this form.
fn binary_header(mut bytes: &[u8]) -> Value {
    let text = |bytes: &mut &[u8], length_bytes| {
        let length = bytes.get_uint(length_bytes) as usize;
        String::from_utf8(bytes.copy_to_bytes(length).into()).unwrap()
    };
    let code = bytes.get_i16();
    // The language, the version, the number and the flags.
    bytes.advance(11);
    let mut header = json!({"code": code, "remark": text(&mut bytes, 4)});
    bytes.advance(4);
    while bytes.has_remaining() {
        let name = text(&mut bytes, 2);
        header["extFields"][name] = text(&mut bytes, 4).into();
    }
    header
}

/// Empty if the name server knows no such topic.
pub fn route(name_server: &str, topic: &str) -> String {
    ask(name_server, 105, json!({"topic": topic}), b"").body
}

/// A broker's address.
#[derive(Clone)]
pub struct Broker(pub String);

impl Broker {
    #[track_caller]
    pub fn ask(&self, code: i32, fields: Value, body: &[u8]) -> Response {
        let response = ask(&self.0, code, fields, body);
        assert_eq!(response.header["code"], 0, "request {code}: {}", response.header);
        response
    }

    /// `perm` adds 4 for reading and 2 for writing.
    pub fn set_topic(&self, topic: &str, queues: usize, perm: u8) {
        self.set_queues(topic, [queues; 2], perm, false);
    }

    pub fn set_queues(&self, topic: &str, [read, write]: [usize; 2], perm: u8, is_ordered: bool) {
        let fields = json!({
            "topic": topic, "defaultTopic": "TBW102", "readQueueNums": read, "writeQueueNums": write, "perm": perm,
            "topicFilterType": "SINGLE_TAG", "topicSysFlag": 0, "order": is_ordered,
        });
        self.ask(17, fields, b"");
    }

    pub fn set_group(&self, group: &str, retry_queues: u8) {
        self.ask(
            200,
            json!({}),
            json!({"groupName": group, "retryQueueNums": retry_queues}).to_string().as_bytes(),
        );
    }

    pub fn configure(&self, setting: &str) {
        self.ask(25, json!({}), setting.as_bytes());
    }

    pub fn send(&self, topic: &str, queue: usize, flags: i32, body: &[u8]) {
        self.send_with(topic, queue, flags, "WAIT\u{1}true\u{2}", body);
    }

    pub fn send_with(&self, topic: &str, queue: usize, flags: i32, properties: &str, body: &[u8]) {
        let fields = json!({"a": "tests", "b": topic, "c": "TBW102", "d": 4, "e": queue, "f": flags, "g": 0, "h": 0, "i": properties});
        self.ask(310, fields, body);
    }

    pub fn offset(&self, code: i32, fields: Value) -> u64 {
        self.ask(code, fields, b"").header["extFields"]["offset"].as_str().unwrap().parse().unwrap()
    }

    pub fn start(&self, topic: &str, queue: usize) -> u64 {
        self.offset(31, json!({"topic": topic, "queueId": queue}))
    }

    pub fn end(&self, topic: &str, queue: usize) -> u64 {
        self.offset(30, json!({"topic": topic, "queueId": queue}))
    }

    /// Of the group that is named as the topic.
    pub fn committed(&self, topic: &str, queue: usize) -> u64 {
        self.offset(14, json!({"consumerGroup": topic, "topic": topic, "queueId": queue}))
    }

    pub fn members(&self, group: &str) -> usize {
        ask(&self.0, 38, json!({"consumerGroup": group}), b"").body.matches('@').count()
    }
}
