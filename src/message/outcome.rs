//! What a handler can say about a message.

use std::fmt;
use std::time::Duration;

/// What came of one attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Ack,
    Retry {
        error: String,
        delay: Option<Duration>,
    },
    Dead {
        error: String,
    },
    /// The handler or its destination cannot be reached, and the message is not to blame.
    Unreachable {
        error: String,
    },
}

impl Outcome {
    pub fn unreachable(error: impl fmt::Display) -> Self {
        Self::Unreachable { error: error.to_string() }
    }

    pub fn of(result: Result<(), Failure>) -> Self {
        result.map_or_else(|failure| failure.0, |()| Self::Ack)
    }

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
            Outcome::Retry { error, .. } | Outcome::Dead { error } | Outcome::Unreachable { error } => {
                f.write_str(error)
            }
            Outcome::Ack => Ok(()),
        }
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Outcome::retry(crate::error::causes(&*error.into())))
    }
}

/// What a batch handler gives in its `Ok`: `()` to acknowledge every message, or a `Vec` with a result for each
/// message, in their order.
pub trait BatchResult: sealed::Sealed {}

impl BatchResult for () {}
impl BatchResult for Vec<Result<(), Failure>> {}

pub(crate) mod sealed {
    use super::Failure;

    pub trait Sealed {
        fn each(self) -> Option<Vec<Result<(), Failure>>>;
    }

    impl Sealed for () {
        fn each(self) -> Option<Vec<Result<(), Failure>>> {
            None
        }
    }

    impl Sealed for Vec<Result<(), Failure>> {
        fn each(self) -> Option<Self> {
            Some(self)
        }
    }
}
