//! What a handler can say about a message.

use std::fmt;
use std::time::Duration;

/// What came of one attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Ack,
    Retry { error: String, delay: Option<Duration> },
    Dead { error: String },
}

impl Outcome {
    pub fn retry(error: impl fmt::Display) -> Self {
        Self::Retry { error: error.to_string(), delay: None }
    }

    pub fn dead(error: impl fmt::Display) -> Self {
        Self::Dead { error: error.to_string() }
    }
}

/// A Rust handler's error. `?` turns any error into one that is retried.
///
/// ```
/// use mqrun::Failure;
///
/// fn count(text: &str) -> Result<u32, Failure> {
///     match text.parse()? {
///         0 => Err(Failure::permanent("an order of nothing")),
///         count => Ok(count),
///     }
/// }
/// assert!(count("0").unwrap_err().is_permanent());
/// assert!(!count("many").unwrap_err().is_permanent());
/// ```
#[derive(Debug)]
pub struct Failure(pub(crate) Outcome);

impl Failure {
    /// Dead-letters the message now.
    pub fn permanent(error: impl fmt::Display) -> Self {
        Self(Outcome::dead(error))
    }

    /// Retries after `delay` in place of the consumer's backoff. It counts towards `retry.max`.
    pub fn retry_after(delay: Duration, error: impl fmt::Display) -> Self {
        Self(Outcome::Retry { error: error.to_string(), delay: Some(delay) })
    }

    /// Whether it dead-letters the message.
    pub fn is_permanent(&self) -> bool {
        matches!(self.0, Outcome::Dead { .. })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Outcome::Retry { error, .. } | Outcome::Dead { error } => f.write_str(error),
            Outcome::Ack => Ok(()),
        }
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Outcome::retry(crate::error::causes(&*error.into())))
    }
}
