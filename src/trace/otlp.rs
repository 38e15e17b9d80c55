//! Spans as OpenTelemetry's messaging conventions have them, exported over OTLP by a thread of their own.
//!
//! The SDK's queue is bounded, and drops spans rather than make a message wait.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::WithHttpConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use tracing::warn;

use super::{PARENT, STATE, Span, Tracer};
use crate::config::{self, Kind};
use crate::error::{Context as _, Error, Result};
use crate::message::Message;
use crate::problems::Problems;

/// Enough for a collector that is well.
const FLUSH_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Otlp {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The one for traces outranks the general one.
fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The SDK does not read the variables for certificates. None if they are not set.
fn client_with_certificates() -> Result<Option<reqwest::blocking::Client>> {
    let read = |name: &str| {
        let subject = format!("OTEL_EXPORTER_OTLP_{name}");
        exporter_variable(name).map(|path| std::fs::read(path).context(subject)).transpose()
    };
    let (authorities, certificate, key) =
        (read("CERTIFICATE")?, read("CLIENT_CERTIFICATE")?, read("CLIENT_KEY")?);
    if authorities.is_none() && certificate.is_none() {
        return Ok(None);
    }
    let timeout = exporter_variable("TIMEOUT").and_then(|millis| millis.parse().ok()).unwrap_or(10_000);
    let mut client = reqwest::blocking::Client::builder().timeout(Duration::from_millis(timeout));
    if let Some(pem) = authorities {
        client = client.tls_certs_only(
            reqwest::Certificate::from_pem_bundle(&pem).context("the collector's certificate")?,
        );
    }
    if let Some(certificate) = certificate {
        let pem = [certificate, key.unwrap_or_default()].join(&b'\n');
        client =
            client.identity(reqwest::Identity::from_pem(&pem).context("the client's certificate and key")?);
    }
    // A blocking client cannot be made on a runtime's thread.
    let built =
        std::thread::spawn(|| client.build()).join().map_err(|_| Error::failed("cannot set up HTTP"))?;
    built.map(Some).context("cannot set up HTTP")
}

impl Otlp {
    /// The variables may be meant for mqrun's children, so what it cannot do is only a warning.
    pub fn from_environment(problems: &Arc<Problems>) -> Option<Self> {
        let endpoint = exporter_variable("ENDPOINT")?;
        let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
            || variable("OTEL_TRACES_EXPORTER").is_some_and(|names| !names.to_lowercase().contains("otlp"));
        if is_off {
            return None;
        }
        if exporter_variable("PROTOCOL").is_some_and(|protocol| protocol.eq_ignore_ascii_case("grpc")) {
            warn!(
                "no traces are exported, as OTEL_EXPORTER_OTLP_PROTOCOL is grpc and mqrun speaks http/protobuf"
            );
            return None;
        }
        let mut exporter = opentelemetry_otlp::SpanExporter::builder().with_http();
        if let Some(client) =
            client_with_certificates().inspect_err(|error| warn!("no traces are exported: {error}")).ok()?
        {
            exporter = exporter.with_http_client(client);
        }
        let exporter = exporter.build();
        let report = |error: &_| format!("{error}").replace(&endpoint, "the endpoint");
        let exporter =
            exporter.inspect_err(|error| warn!("no traces are exported: {}", report(error))).ok()?;

        let mut resource = Resource::builder();
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name"));
        if !is_named {
            resource = resource.with_service_name("mqrun");
        }
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(Reporting { exporter, endpoint, problems: problems.clone() })
            .build();
        Some(Self { tracer: provider.tracer("mqrun"), provider })
    }
}

impl Tracer for Otlp {
    fn start(
        &self,
        consumer: &config::Consumer,
        message: &Message,
        batch: usize,
    ) -> (Box<dyn Span>, Message) {
        let propagator = TraceContextPropagator::new();
        let carrier: HashMap<String, String> =
            super::context(message).map(|(name, value)| (name.into(), value.into())).collect();
        let parent = propagator.extract_with_context(&Context::new(), &carrier);
        let span = self
            .tracer
            .span_builder(format!("process {}", message.topic()))
            .with_kind(SpanKind::Consumer)
            .with_attributes(attributes(consumer, message, batch))
            .start_with_context(&self.tracer, &parent);
        let context = parent.with_span(span);

        let mut carrier = HashMap::new();
        propagator.inject_context(&context, &mut carrier);
        let mut content = (*message.content).clone();
        content.properties_mut().retain(|name, _| name != PARENT && name != STATE);
        content.properties_mut().extend(carrier.into_iter().filter(|(_, value)| !value.is_empty()));
        (Box::new(context), Message { content: content.into(), ..message.clone() })
    }

    fn finish(&self) {
        if let Err(error) = self.provider.shutdown_with_timeout(FLUSH_WAIT) {
            warn!("the last spans were not exported: {error}");
        }
    }
}

fn attributes(consumer: &config::Consumer, message: &Message, batch: usize) -> Vec<KeyValue> {
    let text = |name: &'static str, value: &str| KeyValue::new(name, value.to_owned());
    let system = match consumer.kind {
        Kind::RocketMq => "rocketmq",
        Kind::RabbitMq => "rabbitmq",
        Kind::Sql => "mqrun_sql",
    };
    let mut all = vec![
        text("messaging.system", system),
        text("messaging.operation.name", "process"),
        text("messaging.operation.type", "process"),
        text("messaging.destination.name", message.topic()),
        text("messaging.message.id", message.id()),
        KeyValue::new("messaging.message.body.size", message.body().len() as i64),
        KeyValue::new("mqrun.attempt", i64::from(message.attempt())),
    ];
    all.extend(consumer.batch.map(|_| KeyValue::new("messaging.batch.message_count", batch as i64)));
    if consumer.kind == Kind::RocketMq {
        all.push(text("messaging.consumer.group.name", &consumer.group));
        all.push(text("messaging.destination.partition.id", message.queue()));
        all.extend(message.tag().map(|tag| text("messaging.rocketmq.message.tag", tag)));
        let keys: Vec<opentelemetry::StringValue> = message.keys().map(|key| key.to_owned().into()).collect();
        if !keys.is_empty() {
            all.push(KeyValue::new(
                "messaging.rocketmq.message.keys",
                opentelemetry::Value::Array(keys.into()),
            ));
        }
    }
    all
}

impl Span for Context {
    fn end(self: Box<Self>, failure: Option<(&'static str, String)>) {
        let span = self.span();
        if let Some((outcome, error)) = failure {
            span.set_attribute(KeyValue::new("error.type", outcome));
            span.set_status(Status::error(format!("{error:.500}")));
        }
        span.end();
    }
}

/// Shows a collector's faults in the log and in `status`, which the SDK would keep to itself.
struct Reporting {
    exporter: opentelemetry_otlp::SpanExporter,
    /// It may hold a secret.
    endpoint: String,
    problems: Arc<Problems>,
}

impl SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        const SUBJECT: &str = "exporting traces";
        let result = self.exporter.export(batch).await;
        match &result {
            Ok(()) => self.problems.clear(SUBJECT),
            Err(error) => {
                self.problems.report(SUBJECT, error.to_string().replace(&self.endpoint, "the endpoint"))
            }
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

impl std::fmt::Debug for Reporting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reporting").finish_non_exhaustive()
    }
}
