//! `mqrun check`.

use super::{block_on, say};
use crate::config::{Additions, File, HumanDuration, Loader, Plan};
use crate::error::{Error, Result};
use crate::observe::alert::Webhook;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Fail if the longest possible stop is longer than this
    #[arg(long, value_name = "DURATION")]
    budget: Option<HumanDuration>,
    /// The file is for a Rust program, which supplies the handlers and resources that it leaves out
    #[arg(long)]
    library: bool,
    /// Send a trial to each of the `alerts`
    #[arg(long)]
    alerts: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn check(loader: &Loader, options: &Options) -> Result<()> {
    let file = loader.load()?;
    let additions = if options.library { left_out(&file) } else { Additions::default() };
    let plan = Plan::new(file, &additions)?;
    let (bound, consumers) =
        (plan.stop_bound(), plan.file.consumers.keys().map(String::as_str).collect::<Vec<_>>());
    let mut start = plan.dependencies.stages();
    start.extend(Some(consumers).filter(|consumers| !consumers.is_empty()));
    let stop: Vec<_> = start.iter().rev().cloned().collect();

    if options.json {
        say(
            serde_json::json!({"start_order": start, "stop_order": stop, "longest_stop_seconds": bound.total().as_secs_f64()}),
        )?;
    } else {
        let chain = |stages: &[Vec<&str>]| {
            stages.iter().map(|stage| stage.join(", ")).collect::<Vec<_>>().join(" -> ")
        };
        say(format_args!("{} is valid", loader.path.display()))?;
        say(format_args!("start order:  {}", chain(&start)))?;
        say(format_args!("stop order:   {}", chain(&stop)))?;
        let [total, grace, settle, workers, resources] =
            [bound.total(), bound.grace, bound.settle, bound.workers, bound.resources].map(HumanDuration);
        say(format_args!(
            "longest stop: {total} (grace {grace} + settling {settle} + workers {workers} + resources {resources})"
        ))?;
    }
    if options.alerts {
        block_on(try_alerts(&plan.file, options.json))?;
    }
    match options.budget {
        Some(budget) if bound.total() > budget.0 => Err(Error::failed(format!(
            "a stop may take {}, which is over the budget of {budget}; shorten `grace` or the stop timeouts",
            HumanDuration(bound.total())
        ))),
        _ => Ok(()),
    }
}

async fn try_alerts(file: &File, is_quiet: bool) -> Result<()> {
    let mut refusals = Vec::from_iter(file.alerts.is_empty().then(|| "the file has no `alerts`".to_owned()));
    for (index, alert) in file.alerts.iter().enumerate() {
        let webhook = Webhook::new(alert)?;
        match webhook.trial().await {
            Ok(()) if is_quiet => {}
            Ok(()) => say(format_args!("sent a trial to {webhook}"))?,
            Err(error) => refusals.push(format!("alerts[{index}], {webhook}: {error}")),
        }
    }
    if refusals.is_empty() { Ok(()) } else { Err(Error::failed(refusals.join("; "))) }
}

fn left_out(file: &File) -> Additions {
    let functions =
        file.consumers.iter().filter(|(_, consumer)| consumer.handler.is_none()).map(|(name, _)| name);
    let values =
        file.resources.iter().filter(|(_, resource)| !resource.is_ours() && resource.stop.command.is_none());
    let values = values.filter(|(name, _)| !file.is_named_as_listener(name));
    Additions {
        functions: functions.map(|name| (name.clone(), Vec::new())).collect(),
        unbatched: Vec::new(),
        values: values.map(|(name, _)| (name.clone(), Vec::new())).collect(),
    }
}
