//! Books each order exactly once, even under `kill -9`, by writing dedup's record in the booking's
//! own transaction. The database can be SQLite, MySQL or PostgreSQL, and needs the table in once.sql.
//!
//! ```sh
//! NAMESRV=127.0.0.1:9876 DATABASE_URL=mysql://app@127.0.0.1/shop cargo run --example once
//! ```

use std::error::Error;

use mqrun::{Failure, Message, Supervisor};
use serde::Deserialize;
use sqlx::AnyPool;

#[derive(Deserialize)]
struct Order {
    order: String,
    item: String,
    count: i64,
}

async fn book(pool: AnyPool, message: Message) -> Result<(), Failure> {
    let Order { order, item, count } = message.json()?;
    let records = message.done_records().ok_or_else(|| Failure::permanent("the order has no number"))?;
    let mut transaction = pool.begin().await?;
    // This fails if another run has committed, and the booking is then rolled back.
    for record in records {
        sqlx::query(record.statement())
            .bind(record.key())
            .bind(record.keep_millis())
            .execute(&mut *transaction)
            .await?;
    }
    let insert = match transaction.backend_name() {
        "PostgreSQL" => "INSERT INTO bookings VALUES ($1, $2, $3)",
        _ => "INSERT INTO bookings VALUES (?, ?, ?)",
    };
    sqlx::query(insert).bind(order).bind(item).bind(count).execute(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    sqlx::any::install_default_drivers();
    let url = std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?;
    let mut app = Supervisor::from_file("examples/once.yaml")?;
    let db = app.resource("db", async move || AnyPool::connect(&url).await, async |pool| pool.close().await);
    app.handler("stock", db, book);
    Ok(app.run().await?)
}
