//! `mqrun schema`.

use super::say;
use crate::config::Loader;
use crate::database::Dialect;
use crate::error::{Error, Result};

#[derive(clap::Subcommand)]
pub(super) enum Subject {
    /// Print the file's JSON Schema, for editors
    Config,
    /// Print the statements that create mqrun's tables
    Sql {
        /// [default: that of the file's `sql` brokers]
        #[arg(ignore_case = true)]
        database: Option<Dialect>,
    },
}

pub(super) fn print(loader: &Loader, subject: &Subject) -> Result<()> {
    let Subject::Sql { database } = subject else {
        return say(format_args!("{:#}", crate::config::schema::file()));
    };
    let dialect = database.map_or_else(|| dialect_of(loader), Ok)?;
    say(dialect.schema().iter().map(|statement| format!("{statement};")).collect::<Vec<_>>().join("\n"))
}

fn dialect_of(loader: &Loader) -> Result<Dialect> {
    let which = "say which database: sqlite, mysql or postgres";
    let file = loader.load_brokers().map_err(|error| error.within(which))?;
    let mut dialects: Vec<_> =
        file.brokers.values().filter_map(|broker| broker.sql.as_ref()).map(Dialect::of).collect();
    dialects.dedup();
    if let [only] = dialects[..] { Ok(only) } else { Err(Error::invalid(which)) }
}
