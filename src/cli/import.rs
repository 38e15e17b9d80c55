//! `mqrun import`: prints a file for groups that a program consumes today.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{block_on, say};
use crate::broker::rocketmq::inspect::{Inspection, inspect};
use crate::broker::rocketmq::wire::heartbeat::{Selector, Settings};
use crate::config::{self, Additions, Kind, Loader, MAX_LISTENER_CONCURRENCY, Plan, Tags, quote};
use crate::error::{Context, Error, Result};
use crate::text::printable;

const CREDENTIALS: [(&str, &str); 2] =
    [("access_key", "ROCKETMQ_ACCESS_KEY"), ("secret_key", "ROCKETMQ_SECRET_KEY")];

#[derive(clap::Args)]
#[command(
    after_help = "With ACL, set ROCKETMQ_ACCESS_KEY and ROCKETMQ_SECRET_KEY. The file names them, and does not hold them."
)]
pub(super) struct Options {
    /// The program's consumer groups
    #[arg(required = true, value_name = "GROUP")]
    groups: Vec<String>,
    /// The name servers, separated by `;`
    #[arg(long, value_name = "ADDRESS")]
    rocketmq: String,
    /// The command that starts the program
    #[arg(long)]
    command: Option<String>,
    /// The namespace of the groups and topics
    #[arg(long)]
    namespace: Option<String>,
    /// Use TLS, and trust the authorities in this PEM file, or else the system's
    #[arg(long, value_name = "CA")]
    tls: Option<Option<PathBuf>>,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let (loader, mut lines) = (Loader::new(Path::new("the imported file"), None), broker(options)?);
    let config::Broker::RocketMq(config) = loader.load_text(&lines.join("\n"))?.broker("main") else {
        return Err(Error::invalid("`--rocketmq` needs an address"));
    };
    lines.extend(["resources:".into(), "  app:".into()]);
    lines.push(match &options.command {
        Some(command) => format!("    command: {}", crate::config::quote_script(command)),
        None => format!("    command: java -jar app.jar{}", unknown("the command that starts the program")),
    });
    lines.extend(["    start_timeout: 2m".into(), "consumers:".into()]);

    let (mut names, mut seen) = (BTreeSet::new(), BTreeSet::new());
    for group in options.groups.iter().map(|group| group.trim()).filter(|group| seen.insert(*group)) {
        let of_group = |error: Error| error.within(format_args!("group {}", printable(group)));
        Kind::RocketMq
            .check_topic(group)
            .map_err(|_| of_group(Error::invalid("use letters, digits and `_ - % |`")))?;
        lines.extend(consumers(group, &block_on(inspect(&config, group)).map_err(of_group)?, &mut names));
    }
    if names.is_empty() {
        return Err(Error::failed("none of these groups is a listener that mqrun can supervise"));
    }
    let text = lines.join("\n");
    Plan::new(loader.load_text(&text)?, &Additions::default())?;
    say(text)
}

fn unknown(what: &str) -> String {
    format!("   # UNKNOWN: {what}")
}

fn broker(options: &Options) -> Result<Vec<String>> {
    let mut lines =
        vec!["brokers:".into(), "  main:".into(), format!("    rocketmq: {}", quote(&options.rocketmq))];
    lines.extend(options.namespace.iter().map(|namespace| format!("    namespace: {}", quote(namespace))));
    for (key, variable) in
        CREDENTIALS.into_iter().filter(|(_, variable)| std::env::var_os(variable).is_some())
    {
        lines.push(format!("    {key}: \"${{{variable}:-}}\""));
    }
    match &options.tls {
        Some(Some(ca)) => {
            let ca = std::path::absolute(ca).context(ca.display())?;
            lines.push(format!("    tls: {{ca: {}}}", quote(&ca.to_string_lossy())));
        }
        Some(None) => lines.push("    tls: true".into()),
        None => {}
    }
    Ok(lines)
}

fn consumers(group: &str, found: &Inspection, names: &mut BTreeSet<String>) -> Vec<String> {
    if let Some(kind) = found.other_kind {
        return vec![format!(
            "  # Group {group} is {kind}. It passes through the gateway, and is not supervised."
        )];
    }
    let mut lines: Vec<String> = found
        .gaps
        .iter()
        .map(|gap| format!("  # Group {group}: {}", crate::text::ascii(&printable(gap))))
        .collect();
    for (topic, selector) in &found.topics {
        let wanted = if found.topics.len() == 1 { group.into() } else { format!("{group}-{topic}") };
        lines.push(format!("  {}:", quote(&free_name(&wanted, names))));
        let mut keys = vec![format!("topic: {}", quote(topic)), format!("group: {}", quote(group))];
        keys.extend(selection(selector.as_ref(), found.disputed.contains(topic)));
        keys.extend(settings(found.settings.get(topic).map_or(&Settings::default(), |known| known)));
        if found.starts_at_time {
            keys.push(format!(
                "start_from: first{}",
                unknown("the time from which the listener starts a new group")
            ));
        }
        keys.push("handler: {listener: app}".into());
        lines.extend(keys.into_iter().map(|key| format!("    {key}")));
    }
    lines
}

fn free_name(wanted: &str, names: &mut BTreeSet<String>) -> String {
    let base = format!("{:.120}", wanted.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-"));
    let mut candidates = std::iter::once(base.clone()).chain((2..).map(|number| format!("{base}-{number}")));
    candidates.find(|name| names.insert(name.clone())).expect("the numbers do not end")
}

fn selection(selector: Option<&Selector>, is_disputed: bool) -> Option<String> {
    let all = |why: &str| Some(format!("tags: \"*\"{}", unknown(why)));
    match selector {
        None => all("the tags; `run` prints the line to write if the listener's differ"),
        Some(selector @ Selector::Tags(tags)) if !tags.is_empty() && Tags::of_list(tags).is_err() => {
            all(&format!("mqrun does not take the listener's {}", selector.yaml()))
        }
        Some(selector) if is_disputed => Some(selector.yaml() + &unknown("the members do not agree on this")),
        Some(Selector::Tags(tags)) if tags.is_empty() => None,
        Some(selector) => Some(selector.yaml()),
    }
}

fn settings(settings: &Settings) -> Vec<String> {
    let mut keys = vec![match settings.threads {
        Some(threads) => format!("concurrency: {}", threads.min(MAX_LISTENER_CONCURRENCY)),
        None => format!("concurrency: 20{}", unknown("how many messages the listener runs at once")),
    }];
    match settings.is_orderly {
        Some(true) => keys.push("ordered: true".into()),
        Some(false) => {}
        None => keys.push(format!("ordered: false{}", unknown("whether the listener is orderly"))),
    }
    if let Some(size @ 2..=1024) = settings.batch_size {
        keys.push(format!("batch: {{size: {size}, wait: 0s}}"));
    }
    // An orderly listener retries by itself.
    if let Some(most) = settings
        .max_retries
        .and_then(|most| u32::try_from(most).ok())
        .filter(|_| settings.is_orderly != Some(true))
    {
        keys.push(format!("retry: {{max: {most}}}"));
    }
    if let Some(minutes @ (1..=14 | 16..=10_000)) = settings.timeout_minutes {
        keys.push(format!("timeout: {minutes}m"));
    }
    keys
}
