//! The limit of a drain: a socket for each queue that pulls and discards, with no group, commits or decoding.
//!
//! `bare BROKER TOPIC GROUP QUEUES` exits when it has reached the end of every queue.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

const PULL: i32 = 11;
const HAS_SUBSCRIPTION: &str = "4";

fn drain(broker: &str, topic: &str, group: &str, queue: usize) -> io::Result<()> {
    let (mut stream, mut frame) = (TcpStream::connect(broker)?, Vec::new());
    stream.set_nodelay(true)?;
    let mut offset = Value::from("0");
    loop {
        let fields = json!({
            "consumerGroup": group, "topic": topic, "queueId": queue.to_string(), "queueOffset": offset,
            "maxMsgNums": "256", "sysFlag": HAS_SUBSCRIPTION, "commitOffset": "0", "suspendTimeoutMillis": "0",
            "subVersion": "0", "expressionType": "TAG", "subscription": "*",
        });
        let header =
            json!({"code": PULL, "language": "JAVA", "version": 413, "flag": 0, "extFields": fields})
                .to_string();
        let sizes = [4 + header.len(), header.len()].map(|size| (size as u32).to_be_bytes());
        stream.write_all(&[sizes.as_flattened(), header.as_bytes()].concat())?;

        let mut sizes = [[0; 4]; 2];
        stream.read_exact(sizes.as_flattened_mut())?;
        let [frame_size, header_size] = sizes.map(|size| u32::from_be_bytes(size) as usize);
        frame.resize(frame_size - 4, 0);
        stream.read_exact(&mut frame)?;
        let header: Value = serde_json::from_slice(&frame[..header_size])?;
        if header["code"] != 0 {
            return Err(io::Error::other(format!("the pull failed: {header}")));
        }
        offset = header["extFields"]["nextBeginOffset"].clone();
        if offset == header["extFields"]["maxOffset"] {
            return Ok(());
        }
    }
}

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [broker, topic, group, queues] = &arguments[..] else {
        return Err(io::Error::other("usage: bare BROKER TOPIC GROUP QUEUES"));
    };
    let queues = 0..queues.parse().map_err(io::Error::other)?;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            queues.map(|queue| scope.spawn(move || drain(broker, topic, group, queue))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a queue's thread panicked"))
    })
}
