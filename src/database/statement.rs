//! SQL text with its bound values, written once for all three databases.

use sqlx::any::AnyArguments;
use sqlx::{Any, Arguments, Encode, Type};

use super::Dialect;

/// In its text `?` is a value, `{now}` the database's clock and `{integer}` a type to cast to.
/// `{lock}` locks the rows that are read, and `{skip}` also passes over those that another has locked.
/// Data goes in only through `bind`.
#[must_use]
pub(crate) struct Statement {
    text: String,
    values: Result<AnyArguments, sqlx::error::BoxDynError>,
}

pub(crate) fn sql(text: impl Into<String>) -> Statement {
    Statement { text: text.into(), values: Ok(AnyArguments::default()) }
}

impl Statement {
    pub fn push(mut self, text: &str) -> Self {
        self.text.push_str(text);
        self
    }

    pub fn bind<'a>(mut self, value: impl Encode<'a, Any> + Type<Any>) -> Self {
        self.values = self.values.and_then(|mut values| values.add(value).map(|()| values));
        self
    }

    /// Adds `(?, ...)` for values of which there is at least one. They are repeated up to a power
    /// of two, so that the database has few statements to prepare.
    pub fn list<'a, T: Encode<'a, Any> + Type<Any>>(
        self,
        values: impl IntoIterator<Item = T, IntoIter: Clone>,
    ) -> Self {
        let values = values.into_iter();
        let count = values.clone().count().next_power_of_two();
        values.cycle().take(count).fold(self.push(&format!("(?{})", ", ?".repeat(count - 1))), Self::bind)
    }

    /// Adds `row` for each item, with commas between, and has `bind` supply its values.
    pub fn rows<T>(self, row: &str, items: &[T], bind: impl FnMut(Self, &T) -> Self) -> Self {
        items.iter().fold(self.push(&vec![row; items.len()].join(", ")), bind)
    }

    pub(super) fn finish(self, dialect: Dialect) -> sqlx::Result<(String, AnyArguments)> {
        let locking = |clause| if dialect == Dialect::Sqlite { "" } else { clause };
        let text = self.text.replace("{now}", dialect.now());
        let text = text.replace("{integer}", dialect.pick(["INTEGER", "SIGNED", "BIGINT"]));
        let mut text = text
            .replace("{lock}", locking("FOR UPDATE"))
            .replace("{skip}", locking("FOR UPDATE SKIP LOCKED"));
        if dialect == Dialect::Postgres {
            let number = |(index, part): (usize, &str)| {
                if index == 0 { part.into() } else { format!("${index}{part}") }
            };
            text = text.split('?').enumerate().map(number).collect();
        }
        Ok((text, self.values.map_err(sqlx::Error::Encode)?))
    }
}
