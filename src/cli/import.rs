//! `mqrun import`: begins a file, with an entry for each of a program's groups.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::say;
use crate::config::{Additions, Loader, Plan, quote, quote_script};
use crate::error::{Context, Error, Result};

const CREDENTIALS: [(&str, &str); 2] =
    [("access_key", "ROCKETMQ_ACCESS_KEY"), ("secret_key", "ROCKETMQ_SECRET_KEY")];

#[derive(clap::Args)]
#[command(
    after_help = "With ACL, set ROCKETMQ_ACCESS_KEY and ROCKETMQ_SECRET_KEY. The file names them, and does not hold them."
)]
pub(super) struct Options {
    /// The groups that are to get settings
    #[arg(required = true, value_name = "GROUP")]
    groups: Vec<String>,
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

pub(super) fn run(name_servers: Option<&str>, options: &Options) -> Result<()> {
    let name_servers = name_servers.ok_or_else(|| Error::invalid("give the name servers with --rocketmq"))?;
    let loader = Loader::new(Path::new("the imported file"), None);
    let mut lines = broker(name_servers, options)?;
    let brokers = loader.load_text(&lines.join("\n"))?;
    let command = match &options.command {
        Some(command) => quote_script(command),
        None => "java -jar app.jar   # UNKNOWN: the command that starts the program".into(),
    };
    lines.push(format!("resources:\n  app:\n    command: {command}\n    gateway: main"));
    lines.push("# The program says what each listener reads. Add only what it cannot say, such as `rate` or `order_by`.".into());
    lines.push("consumers:".into());
    for group in options.groups.iter().map(|group| group.trim()).collect::<BTreeSet<_>>() {
        // A mistyped group would get its settings in vain.
        super::locate::ask_brokers(&brokers, "main", group)?;
        lines.push(format!("  {0}:\n    group: {0}\n    handler: {{listener: app}}", quote(group)));
    }
    let text = lines.join("\n");
    Plan::new(loader.load_text(&text)?, &Additions::default())?;
    say(text)
}

fn broker(name_servers: &str, options: &Options) -> Result<Vec<String>> {
    let mut lines =
        vec!["brokers:".into(), "  main:".into(), format!("    rocketmq: {}", quote(name_servers))];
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
