//! Books stock through an sqlx pool, which closes only after the last handler has finished.
//!
//! ```sh
//! cargo run -- send -c examples/stock.yaml orders '{"order": "o-1", "item": "tea", "count": 2}'
//! cargo run --example stock
//! ```

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use mqrun::{Failure, Message, Supervisor};
use serde::Deserialize;
use sqlx::SqlitePool;

#[derive(Deserialize)]
struct Order {
    order: String,
    item: String,
    count: i64,
}

async fn open() -> sqlx::Result<SqlitePool> {
    let url = std::env::var("DATABASE_URL").unwrap_or_else(|_| "sqlite://stock.db?mode=rwc".into());
    let pool = SqlitePool::connect(&url).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS bookings (id TEXT PRIMARY KEY, item TEXT, count INTEGER)")
        .execute(&pool)
        .await?;
    Ok(pool)
}

async fn book(pool: SqlitePool, message: Message) -> Result<(), Failure> {
    // A body that is not an order is dead-lettered. Any other error is retried.
    let Order { order, item, count } = message.json()?;
    // A crash can deliver an order again, so booking it twice must be harmless.
    sqlx::query("INSERT OR IGNORE INTO bookings VALUES (?, ?, ?)")
        .bind(&order)
        .bind(item)
        .bind(count)
        .execute(&pool)
        .await?;
    println!("booked {order}");
    Ok(())
}

async fn run() -> Result<(), mqrun::Error> {
    let file = std::env::args().nth(1).unwrap_or_else(|| "examples/stock.yaml".into());
    let mut app = Supervisor::from_file(file)?;
    let db = app.resource("db", open, async |pool| pool.close().await);
    app.handler("stock", db, book);
    app.run().await
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(stderr).with_ansi(stderr().is_terminal()).init();
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            error.exit_code().into()
        }
    }
}
