//! The dependency graph of the resources: what each one needs, and the order that follows.

use std::collections::BTreeSet;
use std::time::Duration;

use indexmap::IndexMap;

use super::suggest;
use crate::error::{Error, Result};

/// Each resource with all that it needs, directly or not. Needs come before their users.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Dependencies(IndexMap<String, BTreeSet<String>>);

impl Dependencies {
    pub(super) fn new(direct: &IndexMap<String, Vec<String>>) -> Result<Self> {
        let mut order = Self::default();
        for name in direct.keys() {
            order.visit(name, direct, &mut Vec::new())?;
        }
        Ok(order)
    }

    fn visit<'a>(
        &mut self,
        name: &'a str,
        direct: &'a IndexMap<String, Vec<String>>,
        path: &mut Vec<&'a str>,
    ) -> Result<()> {
        if self.0.contains_key(name) {
            return Ok(());
        }
        if let Some(start) = path.iter().position(|earlier| *earlier == name) {
            let cycle = path[start..].join(" -> ");
            return super::wrong(
                format_args!("resources.{name}.needs"),
                format_args!("a cycle: {cycle} -> {name} (a resource without `needs` needs all above it)"),
            );
        }
        path.push(name);
        for need in &direct[name] {
            if !direct.contains_key(need) {
                return Err(unknown(need, direct.keys()).at(format_args!("resources.{name}.needs")));
            }
            self.visit(need, direct, path)?;
        }
        path.pop();
        self.0.insert(name.into(), self.closure(&direct[name])?);
        Ok(())
    }

    /// These resources and all that they need.
    pub fn closure(&self, names: &[String]) -> Result<BTreeSet<String>> {
        let mut all = BTreeSet::new();
        for name in names.iter().rev() {
            if all.insert(name) {
                all.extend(self.0.get(name).ok_or_else(|| unknown(name, self.0.keys()))?);
            }
        }
        Ok(all.into_iter().cloned().collect())
    }

    pub fn needs(&self, name: &str) -> &BTreeSet<String> {
        &self.0[name]
    }

    /// Groups that can start together, first to last.
    pub fn stages(&self) -> Vec<Vec<&str>> {
        let mut stages: Vec<Vec<&str>> = Vec::new();
        for (name, depth) in self.longest_chains(|_| Duration::from_secs(1)) {
            let depth = depth.as_secs() as usize;
            stages.resize(stages.len().max(depth), Vec::new());
            stages[depth - 1].push(name);
        }
        stages
    }

    /// For each resource, the heaviest chain of needs that ends in it.
    pub fn longest_chains(&self, weight: impl Fn(&str) -> Duration) -> IndexMap<&str, Duration> {
        let mut chains: IndexMap<&str, Duration> = IndexMap::new();
        for (name, needs) in &self.0 {
            let below = needs.iter().map(|need| chains[need.as_str()]).max().unwrap_or_default();
            chains.insert(name, below + weight(name));
        }
        chains
    }
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Error {
    Error::invalid(format!(
        "there is no resource `{}`; {}",
        super::shown(name),
        suggest(name, known.map(String::as_str))
    ))
}
