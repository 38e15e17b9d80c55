//! W3C trace context, which travels in a message's properties, and the span of an attempt.

#[cfg(feature = "opentelemetry")]
mod otlp;

use std::sync::Arc;

use crate::config;
use crate::message::Message;
use crate::problems::Problems;

pub(crate) const PARENT: &str = "traceparent";
pub(crate) const STATE: &str = "tracestate";
/// What W3C says that everyone must pass on.
const LONGEST: usize = 512;

pub(crate) trait Tracer: Send + Sync {
    /// Gives the span of an attempt, and the message with that span as its `traceparent`.
    fn start(&self, consumer: &config::Consumer, message: &Message, batch: usize)
    -> (Box<dyn Span>, Message);

    /// Blocks for a moment at most, while the last spans are exported.
    fn finish(&self);
}

pub(crate) trait Span: Send {
    /// `failure` is the outcome, and its error.
    fn end(self: Box<Self>, failure: Option<(&'static str, String)>);
}

/// None unless the environment names a collector.
#[cfg(feature = "opentelemetry")]
pub(crate) fn from_environment(problems: &Arc<Problems>) -> Option<Arc<dyn Tracer>> {
    otlp::Otlp::from_environment(problems).map(|tracer| Arc::new(tracer) as _)
}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn from_environment(_: &Arc<Problems>) -> Option<Arc<dyn Tracer>> {
    None
}

/// The names and values to pass on. With a malformed `traceparent` there are none, so a new trace starts.
pub(crate) fn context(message: &Message) -> impl Iterator<Item = (&'static str, &str)> {
    let property = |name| {
        let value = message.property(name)?.trim();
        let is_plain = value.len() <= LONGEST && value.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        is_plain.then_some((name, value))
    };
    let parent = property(PARENT).filter(|(_, value)| is_traceparent(value));
    parent.into_iter().chain(parent.and_then(|_| property(STATE)))
}

fn is_traceparent(text: &str) -> bool {
    let is_hex = |field: &str, digits: usize| {
        field.len() == digits && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |field: &str, digits: usize| is_hex(field, digits) && field.bytes().any(|byte| byte != b'0');
    let [version, trace, span, flags, ref later @ ..] = text.splitn(5, '-').collect::<Vec<_>>()[..] else {
        return false;
    };
    let is_known = version != "ff" && (version != "00" || later.is_empty());
    is_known && is_hex(version, 2) && is_id(trace, 32) && is_id(span, 16) && is_hex(flags, 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_is_read_as_w3c_says() {
        let (trace, span) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
        assert!(is_traceparent(&format!("00-{trace}-{span}-01")));
        assert!(is_traceparent(&format!("01-{trace}-{span}-01-more")));
        for malformed in [
            format!("00-{trace}-{span}-01-more"),
            format!("ff-{trace}-{span}-01"),
            format!("00-{}-{span}-01", trace.to_uppercase()),
            format!("00-{:032}-{span}-01", 0),
            format!("00-{trace}-{:016}-01", 0),
            format!("00-{trace}-{span}"),
            String::new(),
        ] {
            assert!(!is_traceparent(&malformed), "{malformed}");
        }
    }
}
