//! Written against 0.1.0, and never to be changed: it uses all of that release's public API.

use std::error::Error;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use mqrun::{
    Closing, DoneRecord, Failure, MQ_RUN, Message, Needs, Outgoing, Producer, Resource, RunSwitch, Stopping,
    Supervisor,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

fn is_shared<T: Clone + std::fmt::Debug + Send + Sync + Unpin + 'static>() {}

fn is_unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}

fn closing(result: impl Closing) -> impl Closing {
    result
}

fn needs<N: Needs>(needs: N) -> N {
    needs
}

fn describe(message: &Message) -> Result<String, Failure> {
    let record: &DoneRecord = message.done_record().ok_or("no record")?;
    assert!(record.statement().starts_with("INSERT") && record.key().len() == 32 && record.keep_millis() > 0);
    assert!(message.sent_at() <= SystemTime::now() && message.body() == message.text()?.as_bytes());
    let (keys, properties): (Vec<&str>, Vec<(&str, &str)>) =
        (message.keys().collect(), message.properties().collect());
    let (count, colour): (u32, Option<&str>) = (message.json()?, message.property("colour"));
    match message.attempt() {
        1 => Err(Failure::retry_after(Duration::from_millis(1), "once more")),
        _ => Ok(format!(
            "{} {} {:?} {keys:?} {properties:?} {colour:?} {count}",
            message.id(),
            message.topic(),
            message.tag()
        )),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    is_shared::<(Message, Outgoing, DoneRecord, Producer, Stopping, Resource<u8>, mqrun::Error)>();
    is_unwind_safe::<(Message, Outgoing, DoneRecord, Failure, mqrun::Error)>();
    assert!(Failure::permanent("no").is_permanent() && !Failure::from("later").is_permanent());
    assert_eq!(Message::from(Outgoing::new("orders", "1")).attempt(), 1);
    std::fs::write("released.yaml", "consumers: {stock: {topic: orders, dedup: local}}")?;

    let producer = Producer::from_file("released.yaml", Some("local")).await?;
    let refusal: mqrun::Error =
        producer.send(Outgoing::new("orders", "1").exchange("e").routing_key("k")).await.unwrap_err();
    assert!(refusal.is_permanent() && refusal.exit_code() == 2);
    producer.close().await;

    let mut first = Supervisor::from_file("released.yaml")?;
    first.state_dir("state")?;
    let order = Outgoing::new("orders", "2").with_id("o-1").tag("paid").key("k").property("colour", "red");
    assert_eq!(order.id(), "o-1");
    first.producer(None).await?.send_all(&[order.delay(Duration::from_millis(1))]).await?;
    let (sender, mut booked) = unbounded_channel();
    let book: Resource<UnboundedSender<String>> =
        first.resource("book", async || Ok::<_, std::io::Error>(sender), async |_| ());
    let open = async |book| Ok::<_, std::io::Error>(book);
    let copy =
        first.resource_from("copy", book.clone(), open, async |_| closing(Ok::<(), std::io::Error>(())));
    first.handler("stock", needs((book, copy)), async |(book, _), message| {
        Ok(book.send(describe(&message)?)?)
    });
    let stopping: Stopping = first.stopping();
    first.run_until(async { println!("{}", booked.recv().await.unwrap_or_default()) }).await?;
    stopping.wait().await;
    assert!(stopping.has_begun());

    let mut second = Supervisor::from_file("released.yaml")?;
    second.producer(None).await?.send(Outgoing::new("orders", "")).await?;
    second.handler("stock", (), async |(), _| {
        let switch: &RunSwitch = &MQ_RUN;
        println!("MQ_RUN={}", switch.load(Ordering::SeqCst));
        Ok(())
    });
    Ok(second.run().await?)
}
