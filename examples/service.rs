//! An axum service with a consumer inside. One signal stops both, and the service can pause the consumer.
//!
//! ```sh
//! cargo run --example service
//! curl -d tea localhost:8080/orders; curl localhost:8080/stock; curl -X POST localhost:8080/pause
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use mqrun::{ErrorKind, Handle, Outgoing, Producer, Supervisor};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

const SETTINGS: &str = "consumers: {stock: {topic: orders, concurrency: 4}}";

type Stock = Arc<Mutex<BTreeMap<String, u32>>>;
type Answer<T = ()> = Result<T, (StatusCode, String)>;

#[derive(Clone)]
struct Shop {
    consumers: Handle,
    producer: Producer,
    stock: Stock,
}

fn refusal(error: mqrun::Error) -> (StatusCode, String) {
    let status = match error.kind() {
        ErrorKind::Invalid | ErrorKind::Permanent => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}

async fn order(State(shop): State<Shop>, item: String) -> Answer {
    shop.producer.send(Outgoing::new("orders", item)).await.map_err(refusal)
}

async fn stock(State(shop): State<Shop>) -> Json<BTreeMap<String, u32>> {
    Json(shop.stock.lock().await.clone())
}

async fn pause(State(shop): State<Shop>) -> Answer {
    shop.consumers.pause(Some("stock"), "asked for over HTTP").await.map_err(refusal)
}

async fn resume(State(shop): State<Shop>) -> Answer {
    shop.consumers.resume(Some("stock")).await.map_err(refusal)
}

async fn status(State(shop): State<Shop>) -> Answer<Json<serde_json::Value>> {
    shop.consumers.status().await.map(Json).map_err(refusal)
}

async fn report_holds(consumers: Handle) -> Result<(), mqrun::Error> {
    loop {
        let hold = consumers.until_held("stock").await?;
        println!("stock is held ({}): {}", hold.cause, hold.reason);
        consumers.until_lifted("stock").await?;
        println!("stock runs again");
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut app = Supervisor::from_yaml(SETTINGS)?;
    let shop = Shop { consumers: app.handle(), producer: app.producer(None).await?, stock: Stock::default() };
    let booked = shop.stock.clone();
    app.handler("stock", (), move |(), message| {
        let booked = booked.clone();
        async move {
            *booked.lock().await.entry(message.text()?.into()).or_default() += 1;
            println!("booked {} from {} at {:?}", message.text()?, message.queue(), message.offset());
            Ok(())
        }
    });
    tokio::spawn(report_holds(app.handle()));

    let routes = Router::new()
        .route("/orders", post(order))
        .route("/stock", get(stock))
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route("/status", get(status));
    let port: u16 = std::env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    let (mut terminate, consumers, stopping) =
        (signal(SignalKind::terminate())?, app.handle(), app.stopping());
    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => consumers.stop(),
            _ = tokio::signal::ctrl_c() => consumers.stop(),
            () = stopping.wait() => {}
        }
    };
    let server = axum::serve(listener, routes.with_state(shop)).with_graceful_shutdown(stop);
    println!("listening on port {port}");

    // `run_until` leaves the signals to the service.
    let (served, consumed) = tokio::join!(server.into_future(), app.run_until(std::future::pending()));
    served?;
    Ok(consumed?)
}
