//! The one error type, and the exit status that goes with each kind.

use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why mqrun could not do what was asked. Its text names the cause.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    text: String,
    /// The setting that is wrong, as in `consumers.stock.topic`.
    key: Option<Box<str>>,
    /// The broker is well, and has no queue for this one message.
    is_unroutable: bool,
    /// That of the program that mqrun stands in front of.
    status: Option<u8>,
    /// It is only ever read, so a panic cannot leave it half changed.
    source: Option<Arc<AssertUnwindSafe<BoxError>>>,
}

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// It may work the next time.
    Failed,
    /// The broker works, but not for this destination, which may be missing, full or forbidden.
    Destination,
    /// Trying again cannot help.
    Permanent,
    /// Bad usage or configuration.
    Invalid,
    /// A drain or a teardown left something undone.
    Unclean,
}

impl ErrorKind {
    pub(crate) fn exit_code(self) -> u8 {
        match self {
            Self::Failed | Self::Destination | Self::Permanent => 1,
            Self::Invalid => 2,
            Self::Unclean => 3,
        }
    }

    pub(crate) fn of_exit_code(code: u8) -> Self {
        [Self::Invalid, Self::Unclean]
            .into_iter()
            .find(|kind| kind.exit_code() == code)
            .unwrap_or(Self::Failed)
    }
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl Display) -> Self {
        Self { kind, text: text.to_string(), key: None, is_unroutable: false, status: None, source: None }
    }

    pub(crate) fn unclean(text: impl Display) -> Self {
        Self::new(ErrorKind::Unclean, text)
    }

    pub(crate) fn failed(text: impl Display) -> Self {
        Self::new(ErrorKind::Failed, text)
    }

    pub(crate) fn foreign(error: impl Into<BoxError>) -> Self {
        let error = error.into();
        let failed = Self::failed(causes(&*error));
        Self { source: Some(AssertUnwindSafe(error).into()), ..failed }
    }

    pub(crate) fn invalid(text: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, text)
    }

    pub(crate) fn permanent(text: impl Display) -> Self {
        Self::new(ErrorKind::Permanent, text)
    }

    pub(crate) fn lacks(feature: &str) -> Self {
        Self::invalid(format_args!("this build of mqrun lacks the `{feature}` feature"))
    }

    pub(crate) fn of_destination(self) -> Self {
        Self { kind: ErrorKind::Destination, ..self }
    }

    pub(crate) fn unroutable(self) -> Self {
        Self { is_unroutable: true, ..self.of_destination() }
    }

    pub(crate) fn with_status(self, status: Option<u8>) -> Self {
        Self { status, ..self }
    }

    pub(crate) fn has_status(&self) -> bool {
        self.status.is_some()
    }

    pub(crate) fn is_unroutable(&self) -> bool {
        self.is_unroutable
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether trying again cannot help, as with a message that its broker could never take.
    pub fn is_permanent(&self) -> bool {
        matches!(self.kind, ErrorKind::Permanent | ErrorKind::Invalid)
    }

    pub(crate) fn is_of_destination(&self) -> bool {
        self.kind == ErrorKind::Destination
    }

    /// Says what the error happened on, and keeps its kind.
    pub(crate) fn within(self, subject: impl Display) -> Self {
        Self { text: format!("{subject}: {}", self.text), ..self }
    }

    /// Keeps its kind and its source.
    pub(crate) fn reworded(self, text: String) -> Self {
        Self { text, ..self }
    }

    /// Says which setting is wrong. If it has a key already, this one goes before that.
    pub(crate) fn at(self, key: impl Display) -> Self {
        let joint = match self.key.as_deref() {
            None => ": ",
            Some("") => "",
            Some(_) => ".",
        };
        let path =
            format!("{key}{}{}", joint.trim_start_matches(": "), self.key.as_deref().unwrap_or_default());
        Self { text: format!("{key}{joint}{}", self.text), key: Some(path.into()), ..self }
    }

    pub(crate) fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The status to exit with: 1 for a failure, 2 for bad usage or configuration, and 3 for a stop
    /// that cut a handler off, left outcomes unsettled or could not stop a resource.
    pub fn exit_code(&self) -> u8 {
        self.status.unwrap_or(self.kind.exit_code())
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

// `main` prints its error with Debug.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &*source.0 as _)
    }
}

pub(crate) trait Context<T> {
    /// Turns a foreign error into a failure that says what was being done.
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|error| Error::foreign(error).within(doing))
    }
}

/// An error and its sources on one line.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let more = source.to_string();
        if !text.contains(&more) {
            text = format!("{text}: {more}");
        }
    }
    text
}
