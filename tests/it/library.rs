//! Rust handlers and Rust values.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mqrun::{ErrorKind, Failure, Outgoing, Producer, Supervisor};
use tokio::sync::mpsc;

use crate::support::*;

#[tokio::test]
async fn values_close_after_their_users_in_reverse_order() {
    let site = Site::local().with("", "");
    let producer = Producer::from_file(site.path("mqrun.yaml"), None).await.unwrap();
    producer.send(Outgoing::new("orders", "a")).await.unwrap();
    let steps = Arc::new(Mutex::new(Vec::new()));
    let step = |name: &'static str| {
        let steps = steps.clone();
        move || steps.lock().unwrap().push(name)
    };
    let (handled, closed_pool, closed_cache) = (step("handler"), step("pool"), step("cache"));
    let mut app = Supervisor::from_file(site.path("mqrun.yaml")).unwrap();
    let pool = app.resource("pool", async || Ok::<_, Infallible>(2), async move |_| closed_pool());
    let cache = app.resource_from(
        "cache",
        pool.clone(),
        async |pool| Ok::<_, Infallible>(pool * 10),
        async move |_| closed_cache(),
    );
    let (stopping, (began, mut beginnings)) = (app.stopping(), mpsc::unbounded_channel());
    app.handler("orders", (pool, cache), move |values, _| {
        let (stopping, began, handled) = (stopping.clone(), began.clone(), handled.clone());
        async move {
            began.send(values)?;
            stopping.wait().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
            handled();
            Ok(())
        }
    });
    app.run_until(async { assert_eq!(beginnings.recv().await, Some((2, 20))) }).await.unwrap();
    assert_eq!(*steps.lock().unwrap(), ["handler", "cache", "pool"]);
}

#[tokio::test]
async fn errors_panics_and_timeouts_retry_and_permanent_failures_do_not() {
    let site = Site::local().with("", "timeout: 1s, retry: {backoff: 1ms}");
    site.send("error panic slow permanent", &[]);
    let (mut app, (seen, mut attempts)) =
        (Supervisor::from_file(site.path("mqrun.yaml")).unwrap(), mpsc::unbounded_channel());
    app.handler("orders", (), move |(), message| {
        seen.send(format!("{} {}", message.text().unwrap(), message.attempt())).unwrap();
        async move {
            match (message.text()?, message.attempt()) {
                ("error", 1) => Err("no".into()),
                ("panic", 1) => panic!("on purpose"),
                ("slow", 1) => std::future::pending().await,
                ("permanent", _) => Err(Failure::permanent("never")),
                _ => Ok(()),
            }
        }
    });
    let mut all = Vec::new();
    let seven = async {
        while all.len() < 7 {
            all.extend(attempts.recv().await);
        }
    };
    app.run_until(seven).await.unwrap();
    all.sort();
    assert_eq!(all, ["error 1", "error 2", "panic 1", "panic 2", "permanent 1", "slow 1", "slow 2"]);
    assert_eq!(site.dead_letters(), 1);
}

#[test]
fn a_handler_that_blocks_leaves_its_values_open_and_exits_with_3() {
    for (body, closed) in [("gate", true), ("block", false)] {
        let site =
            Site::local().with("grace: 200ms\nresources: {db: {start: 'true', stop: touch undone}}", "");
        site.send(&format!("{body} a b"), &[]);
        let mut app = Process::spawn(site.command(example("member")).arg("mqrun.yaml"));
        site.done(2);
        assert_eq!(app.end(SIGUSR2), 3);
        assert_eq!((site.read("ledger").contains("closed"), site.path("undone").exists()), (closed, true));
        assert_eq!(
            site.sqlite(".mqrun/local.db", "SELECT CAST(body AS TEXT), failures FROM mqrun_messages"),
            format!("{body} 0")
        );
    }
}

#[tokio::test]
async fn a_value_that_fails_to_close_makes_the_stop_unclean() {
    let site = Site::local().with("", "");
    let mut app = Supervisor::from_file(site.path("mqrun.yaml")).unwrap();
    app.state_dir(site.path("elsewhere")).unwrap();
    app.producer(None).await.unwrap().send(Outgoing::new("orders", "a").with_id("o-1")).await.unwrap();
    let log = app.resource("log", async || Ok::<_, Infallible>(()), async |()| Err("cannot flush"));
    let (seen, mut ids) = mpsc::unbounded_channel();
    app.handler("orders", log, move |(), message| {
        seen.send(message.id().to_owned()).unwrap();
        async { Ok(()) }
    });
    let error = app.run_until(async { assert_eq!(ids.recv().await.unwrap(), "o-1") }).await.unwrap_err();
    assert!(error.exit_code() == 3 && error.to_string().contains("cannot flush"), "{error}");
}

#[tokio::test]
async fn a_handle_reloads_and_stops_and_a_message_knows_its_queue_and_offset() {
    let site = Site::on(&Cluster::shared(Version::V5), 1).with("", "concurrency: 1");
    site.send("a b", &[]);
    let mut app = Supervisor::from_file(site.path("mqrun.yaml")).unwrap();
    let (handle, (seen, mut places)) = (app.handle(), mpsc::unbounded_channel());
    app.handler("orders", (), move |(), message| {
        seen.send((message.queue().to_owned(), message.offset())).unwrap();
        async { Ok(()) }
    });
    let running = tokio::spawn(app.run_until(std::future::pending()));
    let (first, second) = (places.recv().await.unwrap(), places.recv().await.unwrap());
    let queue =
        handle.status().await.unwrap()["consumers"][0]["queues"][0]["name"].as_str().unwrap().to_owned();
    assert_eq!([first, second], [(queue.clone(), Some(0)), (queue, Some(1))]);

    site.configure("", "concurrency: 0");
    assert!(handle.reload().await.unwrap_err().to_string().contains("concurrency"));
    site.configure("", "concurrency: 2");
    handle.reload().await.unwrap();
    assert_eq!(handle.pause(Some("ordres"), "").await.unwrap_err().kind(), ErrorKind::Invalid);

    let waiting = tokio::spawn({
        let handle = handle.clone();
        async move { handle.until_held("orders").await }
    });
    handle.stop();
    running.await.unwrap().unwrap();
    assert!(waiting.await.unwrap().is_err() && handle.status().await.is_err());
    let never_run = Supervisor::from_yaml("{}").unwrap().handle();
    assert!(never_run.resume(None).await.is_err());
}

#[tokio::test]
async fn an_error_has_its_kind_and_its_source() {
    assert_eq!(Supervisor::from_yaml("grace: soon").unwrap_err().kind(), ErrorKind::Invalid);
    let (mut app, site) =
        (Supervisor::from_yaml("consumers: {orders: {topic: orders}}").unwrap(), Site::local());
    app.state_dir(site.path("state")).unwrap();
    let file = app.resource("file", async || std::fs::read("/no/such/file"), async |_| ());
    app.handler("orders", file, async |_, _| Ok(()));
    let error = app.run_until(std::future::pending()).await.unwrap_err();
    let source = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<std::io::Error>());
    assert_eq!((error.kind(), source.unwrap().kind()), (ErrorKind::Failed, std::io::ErrorKind::NotFound));
}
