//! Real databases, Redis and RabbitMQ: those that all tests share, and those that a test starts to misuse.

use std::net::TcpStream;
use std::process::Command;
use std::sync::LazyLock;

use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Row};
use tempfile::TempDir;

use super::{Cluster, Process, ROOT, Signal, free_port, until};

pub const PASSWORD: &str = "open-sesame";

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
    });
    RUNTIME.block_on(work)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sqlite,
    MariaDb,
    Postgres,
    Redis,
    RabbitMq,
    /// Tests that need one of these two have `mysql_8` or `rabbitmq_4` in their names.
    MySql,
    RabbitMq4,
}

impl Kind {
    pub const DATABASES: [Self; 3] = [Self::Sqlite, Self::MariaDb, Self::Postgres];
    pub const STORES: [Self; 4] = [Self::Sqlite, Self::MariaDb, Self::Postgres, Self::Redis];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn is_rabbit(self) -> bool {
        matches!(self, Self::RabbitMq | Self::RabbitMq4)
    }

    /// As `tests/servers/with` has them.
    pub fn shared_port(self) -> u16 {
        19_896 + 10 * self as u16
    }

    pub fn url(self, port: u16, path: &str) -> String {
        let scheme = ["", "mysql", "postgres", "redis", "amqp", "mysql", "amqp"][self as usize];
        format!("{scheme}://app:{PASSWORD}@127.0.0.1:{port}/{path}")
    }
}

/// A fresh database, or the shared Redis or RabbitMQ.
pub struct Place {
    pub kind: Kind,
    pub url: String,
    _folder: Option<TempDir>,
}

impl Place {
    pub fn new(kind: Kind) -> Self {
        if kind == Kind::Sqlite {
            let folder = TempDir::new().unwrap();
            return Self {
                kind,
                url: format!("sqlite://{}/shop.db?mode=rwc", folder.path().display()),
                _folder: Some(folder),
            };
        }
        let at = |path: &str| Self { kind, url: kind.url(kind.shared_port(), path), _folder: None };
        until("the shared server, which tests/run starts", || {
            TcpStream::connect(("127.0.0.1", kind.shared_port())).is_ok()
        });
        if kind == Kind::Redis || kind.is_rabbit() {
            return at("");
        }
        let (name, first) = (Cluster::name(), at(if kind == Kind::Postgres { "postgres" } else { "" }));
        until("the database to start", || first.try_sql("SELECT 1").is_ok());
        first.sql(&format!("CREATE DATABASE {name}"));
        at(&name)
    }

    pub fn share(&self) -> Self {
        Self { kind: self.kind, url: self.url.clone(), _folder: None }
    }

    pub fn connect(&self) -> sqlx::Result<AnyConnection> {
        sqlx::any::install_default_drivers();
        block_on(AnyConnection::connect(&self.url))
    }

    /// The first column of each row, which must be a number.
    pub fn try_sql(&self, statements: &str) -> sqlx::Result<Vec<i64>> {
        run_sql(&mut self.connect()?, statements)
    }

    #[track_caller]
    pub fn sql(&self, statements: &str) -> Vec<i64> {
        self.try_sql(statements).unwrap()
    }

    #[track_caller]
    pub fn count(&self, rows: &str) -> usize {
        self.sql(&format!("SELECT count(*) FROM {rows}"))[0] as usize
    }

    pub fn amqp<T>(&self, work: impl AsyncFnOnce(&lapin::Channel) -> lapin::Result<T>) -> lapin::Result<T> {
        block_on(async {
            let connection =
                lapin::Connection::connect(&format!("{}%2f", self.url), Default::default()).await?;
            let done = work(&connection.create_channel().await?).await;
            connection.close(200, "".into()).await.and(done)
        })
    }

    /// Runs tests/fixtures/amqp.py.
    #[track_caller]
    pub fn pika(&self, arguments: &[&str]) {
        let mut command = Command::new("/usr/bin/python3");
        super::Output::of(
            command.arg(format!("{ROOT}/tests/fixtures/amqp.py")).arg(&self.url).args(arguments),
        )
        .ok();
    }

    /// How many messages wait in it. None if there is no such queue.
    pub fn depth(&self, queue: &str) -> Option<u64> {
        let passive = QueueDeclareOptions::default().passive();
        let found =
            self.amqp(async |channel| channel.queue_declare(queue.into(), passive, Default::default()).await);
        // mqrun takes a dead letter for a moment to keep its queue in use, and then counts as a consumer.
        let is_taken = |found: &lapin::Queue| queue.ends_with(".dead") && found.consumer_count() > 0;
        match found.ok()? {
            found if is_taken(&found) => self.depth(queue),
            found => Some(found.message_count().into()),
        }
    }

    /// As another producer would.
    pub fn publish(&self, queue: &str, body: &str, properties: lapin::BasicProperties) {
        let publish = async |channel: &lapin::Channel| {
            channel.confirm_select(Default::default()).await?;
            channel
                .basic_publish(
                    "".into(),
                    queue.into(),
                    BasicPublishOptions::default(),
                    body.as_bytes(),
                    properties,
                )
                .await?
                .await
        };
        assert!(self.amqp(publish).unwrap().is_ack());
    }
}

pub fn run_sql(connection: &mut AnyConnection, statements: &str) -> sqlx::Result<Vec<i64>> {
    let rows = block_on(sqlx::raw_sql(AssertSqlSafe(statements)).fetch_all(connection))?;
    rows.iter().map(|row| row.try_get(0)).collect()
}

/// A Redis or a PgBouncer of one test's own.
pub struct Service {
    pub port: u16,
    pub process: Process,
    _folder: TempDir,
}

impl Service {
    pub fn new(name: &str, settings: &[&str]) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let mut command = Command::new(format!("{ROOT}/tests/servers/service"));
        let process =
            Process::spawn(command.arg(name).arg(folder.path()).arg(port.to_string()).args(settings));
        until(name, || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { port, process, _folder: folder }
    }
}

/// A RabbitMQ of one test's own.
pub struct Rabbit {
    pub place: Place,
    pub port: u16,
    command: Command,
    process: Option<Process>,
}

impl Rabbit {
    pub fn new(settings: &[String]) -> Self {
        Self::of(Kind::RabbitMq, settings)
    }

    pub fn of(kind: Kind, settings: &[String]) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let mut command = Command::new(format!("{ROOT}/tests/servers/service"));
        command.arg(kind.name()).arg(folder.path()).arg(port.to_string()).args(settings);
        let place = Place { kind, url: kind.url(port, ""), _folder: Some(folder) };
        let mut rabbit = Self { place, port, command, process: None };
        rabbit.start();
        rabbit
    }

    pub fn start(&mut self) {
        self.process.insert(Process::spawn(&mut self.command)).logs("completed with");
    }

    pub fn end(&mut self, signal: Signal) {
        self.process.take().unwrap().end(signal);
    }

    pub fn control(&self, arguments: &[&str]) {
        // The running node's own, with its Erlang.
        let environment =
            std::fs::read_to_string(format!("/proc/{}/environ", self.process.as_ref().unwrap().pid()))
                .unwrap();
        let path = environment.split('\0').find_map(|entry| entry.strip_prefix("PATH=")).unwrap();
        let mut command = Command::new("rabbitmqctl");
        command.env("PATH", path);
        command
            .env("HOME", self.place._folder.as_ref().unwrap().path())
            .env("ERL_EPMD_PORT", (self.port + 1).to_string());
        super::Output::of(command.args(["-n", "test@localhost"]).args(arguments)).ok();
    }
}
