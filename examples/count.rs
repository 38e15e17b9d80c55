//! Consumes COUNT messages with a handler that does nothing, and stops cleanly.
//!
//! ```sh
//! cargo run --release --example count -- NAMESRV TOPIC GROUP COUNT
//! ```

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use mqrun::Supervisor;
use tokio::sync::Notify;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [namesrv, topic, group, count] = &arguments[..] else {
        return Err("usage: count NAMESRV TOPIC GROUP COUNT".into());
    };
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("mqrun.yaml");
    let settings = serde_json::json!({
        "brokers": {"main": {"rocketmq": namesrv}},
        "consumers": {"count": {"topic": topic, "group": group}},
    });
    std::fs::write(&file, settings.to_string())?;

    let (left, done) = (AtomicU64::new(count.parse()?), Arc::new(Notify::new()));
    let (mut app, finished) = (Supervisor::from_file(file)?, done.clone());
    app.handler("count", (), move |(), _message| {
        if left.fetch_sub(1, Ordering::Relaxed) == 1 {
            finished.notify_one();
        }
        async { Ok(()) }
    });
    Ok(app.run_until(done.notified()).await?)
}
