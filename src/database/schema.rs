//! mqrun's tables in each database's own SQL. Users keep them across releases, so a change needs a
//! new `VERSION` and a migration.

pub(super) const VERSION: i64 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub(crate) enum Dialect {
    Sqlite,
    #[cfg_attr(feature = "cli", value(name = "mysql", alias = "mariadb"))]
    MySql,
    #[cfg_attr(feature = "cli", value(alias = "postgresql"))]
    Postgres,
}

struct Table {
    name: &'static str,
    columns: &'static [&'static str],
    /// Each with the end of its name.
    indexes: &'static [(&'static str, &'static str)],
}

/// Times are milliseconds since 1970 by the database's clock. Keys are separated by spaces, and
/// properties are a JSON object of strings.
const CONTENT: &str = "seq {serial},
    id {name} NOT NULL DEFAULT ({id}),
    topic {name} NOT NULL,
    tag {text},
    message_keys {text},
    properties {text},
    sent_at BIGINT NOT NULL DEFAULT ({now}),
    due_at BIGINT NOT NULL DEFAULT ({now}),
    last_error {text}";
/// Last, so that SQLite reaches the other columns without reading it.
const BODY: &str = "body {bytes} NOT NULL";

const TABLES: [Table; 5] = [
    Table {
        name: "mqrun_messages",
        columns: &[
            CONTENT,
            "failures BIGINT NOT NULL DEFAULT 0",
            "dead INTEGER NOT NULL DEFAULT 0",
            "leased_by {name}",
            // While no member has the row: 0, or minus the time at which `due_at` was set.
            "leased_until BIGINT NOT NULL DEFAULT 0",
            BODY,
        ],
        indexes: &[
            ("due", "topic, dead, due_at, seq"),
            ("order", "topic, dead, seq"),
            ("leased", "topic, leased_by"),
        ],
    },
    Table {
        name: "mqrun_outbox",
        columns: &[
            CONTENT,
            "broker {name} NOT NULL",
            "exchange {name}",
            "routing_key {name}",
            "set_aside INTEGER NOT NULL DEFAULT 0",
            BODY,
        ],
        indexes: &[("order", "broker, set_aside, seq")],
    },
    Table {
        name: "mqrun_claims",
        columns: &[
            "digest {digest} NOT NULL PRIMARY KEY",
            "holder {name} NOT NULL",
            "ends_at BIGINT NOT NULL",
        ],
        indexes: &[],
    },
    Table {
        name: "mqrun_done",
        columns: &["digest {digest} NOT NULL PRIMARY KEY", "ends_at BIGINT NOT NULL"],
        indexes: &[("end", "ends_at")],
    },
    // Last, since MySQL cannot create them all in one transaction.
    Table { name: "mqrun_schema", columns: &["version BIGINT NOT NULL PRIMARY KEY"], indexes: &[] },
];

impl Dialect {
    pub fn pick<T>(self, [sqlite, mysql, postgres]: [T; 3]) -> T {
        match self {
            Self::Sqlite => sqlite,
            Self::MySql => mysql,
            Self::Postgres => postgres,
        }
    }

    /// The database's clock, in milliseconds since 1970 whatever the session's time zone.
    pub fn now(self) -> &'static str {
        self.pick([
            "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
            "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
            "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)",
        ])
    }

    /// Ends an INSERT so that it leaves a row whose `key` is there already.
    pub fn or_keep(self, key: &str) -> String {
        match self {
            Self::MySql => format!(" ON DUPLICATE KEY UPDATE {key} = {key}"),
            _ => " ON CONFLICT DO NOTHING".into(),
        }
    }

    /// Ends an INSERT so that it writes these columns to a row whose `key` is there already.
    pub fn or_replace(self, key: &str, columns: &[&str]) -> String {
        let each = |set: fn(&&str) -> String| columns.iter().map(set).collect::<Vec<_>>().join(", ");
        match self {
            Self::MySql => {
                format!(" ON DUPLICATE KEY UPDATE {}", each(|name| format!("{name} = VALUES({name})")))
            }
            _ => format!(
                " ON CONFLICT ({key}) DO UPDATE SET {}",
                each(|name| format!("{name} = excluded.{name}"))
            ),
        }
    }

    /// The statements that create all that is missing.
    pub fn schema(self) -> Vec<String> {
        let mut statements = Vec::new();
        for Table { name, columns, indexes } in TABLES {
            let mut lines: Vec<String> = columns.iter().map(|column| self.fill(column)).collect();
            let is_inline = self == Self::MySql;
            lines.extend(
                indexes.iter().filter(|_| is_inline).map(|(end, on)| format!("INDEX {name}_{end} ({on})")),
            );
            let by_digest = if columns[0].starts_with("digest") { " WITHOUT ROWID" } else { "" };
            let options = self.pick([by_digest, " ENGINE = InnoDB", ""]);
            statements.push(format!(
                "CREATE TABLE IF NOT EXISTS {name} (\n    {}\n){options}",
                lines.join(",\n    ")
            ));
            let apart = indexes.iter().filter(|_| !is_inline);
            statements.extend(
                apart.map(|(end, on)| format!("CREATE INDEX IF NOT EXISTS {name}_{end} ON {name} ({on})")),
            );
        }
        statements.push(format!("INSERT INTO mqrun_schema VALUES ({VERSION}){}", self.or_keep("version")));
        statements
    }

    /// MySQL's text would ignore case and trailing spaces, so there it is bytes.
    fn fill(self, columns: &str) -> String {
        let serial = [
            "INTEGER PRIMARY KEY AUTOINCREMENT",
            "BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY",
            "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
        ];
        let id =
            ["hex(randomblob(16))", "replace(uuid(), '-', '')", "replace(gen_random_uuid()::text, '-', '')"];
        let words = [
            ("{serial}", self.pick(serial)),
            ("{id}", self.pick(id)),
            ("{name}", self.pick(["TEXT", "VARBINARY(255)", "TEXT"])),
            ("{text}", self.pick(["TEXT", "MEDIUMBLOB", "TEXT"])),
            ("{bytes}", self.pick(["BLOB", "LONGBLOB", "BYTEA"])),
            ("{digest}", self.pick(["BLOB", "VARBINARY(32)", "BYTEA"])),
            ("{now}", self.now()),
        ];
        words.iter().fold(columns.into(), |text, (word, sql)| text.replace(word, sql))
    }
}
