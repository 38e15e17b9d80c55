//! Finds every error in a file, each with its line, for `mqrun check`.
//!
//! Loading stops at its first error. So this takes the setting to blame out, or puts a sound one in its place, and
//! loads again. What only follows from such a change is not reported.

use std::cell::Cell;

use super::yaml::{self, Node, Step};
use super::{Additions, File, Loader, Plan, typos};
use crate::error::{Error, Result};

const MOST_ERRORS: usize = 50;
/// Each error costs a few readings of the file, so fewer are looked for in a large one.
const MOST_BYTES_READ: usize = 4 << 20;

/// For settings that others rest on. `*` is any name.
const STAND_INS: [(&str, &str); 15] = [
    ("consumers.*.topic", "topic"),
    ("consumers.*.group", "NAME"),
    ("consumers.*.concurrency", "512"),
    ("consumers.*.handler", "{exec: /bin/sh}"),
    ("consumers.*.handler.worker", "/bin/sh"),
    ("consumers.*.handler.exec", "/bin/sh"),
    ("consumers.*.handler.http", "http://localhost"),
    ("resources.*", "{command: /bin/sh}"),
    ("resources.*.command", "/bin/sh"),
    ("resources.*.start", "/bin/sh"),
    ("resources.*.needs", "[]"),
    ("brokers.*.rocketmq", "localhost:9876"),
    ("brokers.*.rabbitmq", "amqps://localhost"),
    ("brokers.*.sql", "sqlite://file"),
    ("alerts", "[]"),
];

pub(crate) struct Finding {
    pub line: Option<usize>,
    pub text: String,
}

#[derive(Default)]
pub(crate) struct Review {
    pub errors: Vec<Finding>,
    pub warnings: Vec<Finding>,
    /// If there are errors, that of what is left of the file.
    pub plan: Option<Plan>,
    text: String,
    written: Option<Node>,
    bytes_searched: Cell<usize>,
}

impl Review {
    pub fn new(loader: &Loader, additions: impl Fn(&File) -> Additions) -> Result<Self> {
        let text = loader.read().map_err(|error| error.within(loader.path.display()))?;
        let (typos, meant) = typos::find(&text);
        let typos =
            typos.iter().map(|typo| Finding { line: Some(typo.line), text: format!("it {}", typo.cause) });
        let mut review = Self::of(text.trim_start_matches('\u{feff}'), loader, &additions);
        if review.errors.is_empty() {
            review.warnings.extend(typos);
        } else if typos.len() > 0 {
            review = Self::of(&meant, loader, &additions);
            review.errors.splice(..0, typos.take(MOST_ERRORS));
        }
        review.errors.sort_by_key(|error| error.line.unwrap_or(usize::MAX));
        Ok(review)
    }

    /// Something about the setting with this path. Finding its line reads the file again, so after many
    /// findings the path alone says where.
    pub fn finding(&self, key: &str, text: impl std::fmt::Display) -> Finding {
        self.bytes_searched.update(|bytes| bytes + self.text.len());
        let line = if self.bytes_searched.get() <= MOST_BYTES_READ { self.line_of(key) } else { None };
        Finding { line, text: format!("{key}: {text}") }
    }

    fn has_enough(&self) -> bool {
        self.errors.len() >= (MOST_BYTES_READ / self.text.len().max(1)).min(MOST_ERRORS)
    }

    fn line_of(&self, key: &str) -> Option<usize> {
        yaml::line_of(&self.text, &resolve(self.written.as_ref()?, key).0)
    }

    fn of(text: &str, loader: &Loader, additions: &impl Fn(&File) -> Additions) -> Self {
        let mut review = Self { text: text.into(), ..Self::default() };
        review.written = review.parse();
        let Some(tree) = review.written.clone() else { return review };
        let mut draft = Draft { tree, changed: Vec::new(), filled: Vec::new(), is_partial: false };
        for _ in 0..3 * MOST_ERRORS {
            let plan = File::read(&draft.tree).and_then(|file| {
                let file = (!draft.is_partial).then(|| loader.complete(file)).transpose()?;
                file.map(|file| Plan::check(file.clone(), &additions(&file))).transpose()
            });
            let error = match plan {
                Ok(plan) => return Self { plan, ..review },
                Err(error) => error,
            };
            let is_new = !review.errors.iter().any(|known| known.text.starts_with(&error.to_string()));
            if is_new && !draft.explains(&error) {
                let line = error.key().and_then(|key| review.line_of(key));
                let suspect = line.and_then(|line| typos::suspect(review.text.lines().nth(line - 1)?));
                let hint = suspect.map(|suspect| format!("; the line has {suspect}")).unwrap_or_default();
                review.errors.push(Finding { line, text: format!("{error}{hint}") });
            }
            if review.has_enough() {
                review.errors.push(Finding { line: None, text: "there may be more errors".into() });
                break;
            } else if !error.key().is_some_and(|key| draft.set_aside(key)) {
                break;
            }
        }
        review
    }

    fn parse(&mut self) -> Option<Node> {
        while !self.has_enough()
            && let Some(line) = yaml::unquoted_line(&self.text)
        {
            self.errors.push(Finding { line: Some(line), text: format!("it {}", yaml::NEEDS_QUOTES) });
            self.text = yaml::quote_line(&self.text, line)?;
        }
        let unparsed = |error: Error| Finding { line: yaml::error_line(&self.text), text: error.to_string() };
        yaml::parse(&self.text).map_err(unparsed).map_err(|finding| self.errors.push(finding)).ok()
    }
}

/// The file, less what has been found wrong.
struct Draft {
    tree: Node,
    /// The paths of the settings that were taken out or replaced.
    changed: Vec<String>,
    /// Those that have had their stand-in.
    filled: Vec<String>,
    /// If so, each key can still be read, and nothing can be said of how they fit together.
    is_partial: bool,
}

fn is_within(inner: &str, outer: &str) -> bool {
    let rest = inner.split_at_checked(outer.len()).filter(|(start, _)| start.eq_ignore_ascii_case(outer));
    rest.is_some_and(|(_, rest)| rest.is_empty() || rest.starts_with(['.', '[']))
}

impl Draft {
    fn explains(&self, error: &Error) -> bool {
        let Some(key) = error.key() else { return !self.changed.is_empty() };
        let (steps, rest) = resolve(&self.tree, key);
        // What a consumer must have, it has a stand-in for.
        let is_consumer = is_within(key, "consumers") && steps.len() == 2 && rest.is_empty();
        self.changed
            .iter()
            .any(|changed| is_within(key, changed) || (is_within(changed, key) && !is_consumer))
    }

    /// False if there is nothing left to try.
    fn set_aside(&mut self, key: &str) -> bool {
        let (mut steps, rest) = resolve(&self.tree, key);
        let lacking = if rest.is_empty() { vec!["topic", "group"] } else { vec![rest] };
        for name in lacking {
            let below = [&steps[..], &[Step::Key(name.into())]].concat();
            let has = |name: &str| resolve(&self.tree, &format!("{}.{name}", path(&steps))).1.is_empty();
            let is_there = has(name) || (name == "topic" && (has("topics") || has("queue")));
            if !is_there && self.fill(&below) {
                return true;
            }
        }
        // Taking one item out of a list would renumber the others.
        let list = steps.iter().position(|step| matches!(step, Step::Index(_)));
        if !(list == Some(1) && steps.len() > 2) {
            steps.truncate(list.unwrap_or(steps.len()));
        }
        self.changed.push(path(&steps));
        if self.fill(&steps) {
            return true;
        }
        let Some((Step::Key(last), above)) = steps.split_last() else { return false };
        let is_in = |section| is_within(&path(&steps), section);
        // A section that cannot be read, or whose name is mistyped, may be what the consumers rest on.
        let stands_alone =
            ["grace", "session_timeout", "state_dir", "signals", "nacos", "metrics"].into_iter().any(is_in);
        self.is_partial |= (is_in("brokers") && steps.len() == 2) || (steps.len() == 1 && !stands_alone);
        entries(&mut self.tree, above).map(|entries| entries.retain(|(key, _)| key != last)).is_some()
    }

    fn fill(&mut self, steps: &[Step]) -> bool {
        let fits = |pattern: &str| {
            let is_step = |(part, step): (&str, &Step)| matches!(step, Step::Key(key) if part == "*" || key.eq_ignore_ascii_case(part));
            pattern.split('.').count() == steps.len() && pattern.split('.').zip(steps).all(is_step)
        };
        let Some((_, text)) = STAND_INS.iter().find(|(pattern, _)| fits(pattern)) else { return false };
        let own_name = format!("stand-in-{}", self.filled.len());
        let (Some((Step::Key(last), above)), Ok(node)) =
            (steps.split_last(), yaml::parse(&text.replace("NAME", &own_name)))
        else {
            return false;
        };
        let is_new = !self.filled.contains(&path(steps));
        let Some(entries) = entries(&mut self.tree, above).filter(|_| is_new) else { return false };
        match entries.iter_mut().find(|(key, _)| key == last) {
            Some((_, wrong)) => *wrong = node,
            None => entries.push((last.clone(), node)),
        }
        self.filled.push(path(steps));
        true
    }
}

/// Follows a path such as `alerts[0].on` as far as the tree has it, and gives the rest. A name may hold a dot.
fn resolve<'a>(mut node: &Node, mut rest: &'a str) -> (Vec<Step>, &'a str) {
    let mut steps = Vec::new();
    loop {
        let next = match node {
            Node::Map(entries) => {
                let fitting = entries.iter().filter(|(key, _)| !key.is_empty() && is_within(rest, key));
                let best = fitting.max_by_key(|(key, _)| (key.len(), rest.starts_with(key.as_str())));
                best.map(|(key, below)| (Step::Key(key.clone()), below, &rest[key.len()..]))
            }
            Node::List(items) => rest.strip_prefix('[').and_then(|rest| {
                let (index, after) = rest.split_once(']')?;
                let index: usize = index.parse().ok()?;
                Some((Step::Index(index), items.get(index)?, after))
            }),
            _ => None,
        };
        let Some((step, below, after)) = next else { return (steps, rest) };
        steps.push(step);
        node = below;
        rest = after.strip_prefix('.').unwrap_or(after);
    }
}

fn path(steps: &[Step]) -> String {
    let part = |step: &Step| match step {
        Step::Key(key) => format!(".{key}"),
        Step::Index(index) => format!("[{index}]"),
    };
    steps.iter().map(part).collect::<String>().replacen('.', "", 1)
}

fn entries<'a>(tree: &'a mut Node, steps: &[Step]) -> Option<&'a mut Vec<(String, Node)>> {
    let down = |node: &'a mut Node, step: &Step| match (node, step) {
        (Node::Map(entries), Step::Key(key)) => {
            entries.iter_mut().find(|(own, _)| own == key).map(|(_, node)| node)
        }
        (Node::List(items), Step::Index(index)) => items.get_mut(*index),
        _ => None,
    };
    if let Node::Map(entries) = steps.iter().try_fold(tree, down)? { Some(entries) } else { None }
}
