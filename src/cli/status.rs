//! `mqrun status`.

use std::io::IsTerminal;

use super::{control, say};
use crate::config::Source;
use crate::error::{Context, Result};
use crate::message::printable;
use crate::supervisor::control::Request;
use crate::supervisor::status::Status;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Print JSON, on one line
    #[arg(long)]
    json: bool,
    /// Print it again every second, until the instance has gone
    #[arg(long)]
    watch: bool,
}

pub(super) fn show(source: &Source, options: &Options) -> Result<()> {
    loop {
        let status = control::ask(source, &Request::Status)?;
        if options.json {
            say(serde_json::to_string(&status).context("cannot encode the status")?)?;
        } else {
            let clear = if options.watch && std::io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
            let lines: Vec<String> =
                describe(&status).iter().map(|line| printable(line).into_owned()).collect();
            say(format_args!("{clear}{}", lines.join("\n")))?;
        }
        if !options.watch {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
}

fn describe(status: &Status) -> Vec<String> {
    let mut lines = vec![format!("{} (MQ_RUN={}, pid {})", status.phase, status.mq_run, status.pid)];
    for hold in &status.holds {
        let lasting = if hold.survives_restart { " (survives a restart)" } else { "" };
        lines.push(format!("hold on {} ({}): {}{lasting}", hold.on, hold.cause, hold.reason));
    }
    for resource in &status.resources {
        let pid = resource.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
        let state = format!("{:?}", resource.state).to_lowercase();
        lines.push(format!("resource {}: {state}{pid}, {} restarts", resource.name, resource.restarts));
        lines.extend(resource.troubles.iter().map(|trouble| format!("  ! {trouble}")));
    }
    for outbox in &status.outboxes {
        let [waiting, aside] = [outbox.waiting, outbox.set_aside].map(known);
        lines.push(format!("outbox of {}: {waiting} waiting, {aside} set aside", outbox.broker));
        lines.extend(outbox.troubles.iter().map(|trouble| format!("  ! {trouble}")));
    }
    for consumer in &status.consumers {
        let (name, counts) = (&consumer.name, &consumer.counts);
        lines
            .push(format!("consumer {name} ({} on {}): {}", consumer.topic, consumer.broker, consumer.state));
        lines.push(format!(
            "  {} running, {} acked, {} retried, {} dead, {} cut off",
            counts.running, counts.acked, counts.retried, counts.dead, counts.cut_off
        ));
        if counts.duplicates + counts.keyless > 0 {
            lines.push(format!("  {} skipped as done, {} without a key", counts.duplicates, counts.keyless));
        }
        lines.extend(consumer.feed.troubles.iter().map(|trouble| format!("  ! {trouble}")));
        let width = consumer.feed.queues.iter().map(|queue| queue.name.len()).max().unwrap_or(0);
        for queue in &consumer.feed.queues {
            let lag = known(queue.lag);
            lines.push(format!("  {:width$}  lag {lag:<8} {}", queue.name, queue.state));
        }
    }
    lines
}

fn known(count: Option<u64>) -> String {
    count.map_or("?".into(), |count| count.to_string())
}
