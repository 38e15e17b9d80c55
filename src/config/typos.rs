//! Characters that an editor hides or an input method slips in, and that the parser does not name.
//!
//! It looks only where YAML wants its own punctuation, so Chinese text in a value or a comment is left alone.

use std::sync::LazyLock;

use regex::Regex;

pub(super) struct Typo {
    pub line: usize,
    /// Follows "line 3".
    pub cause: &'static str,
}

const TAB: &str = "is indented with a tab; use spaces";
const NO_BREAK: &str = "has a no-break space (U+00A0); use a plain one";
const WIDE_SPACE: &str = "has a full-width space (U+3000); use a plain one";
const WIDE_COLON: &str = "has a full-width colon `：`; type `:` and a space";
const WIDE_COMMA: &str = "has a full-width comma `，`; type `,`, or put the value in quotes if it is meant";

static OPENS_BLOCK: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"[:-]\s+[|>][-+0-9]*\s*(#.*)?$").ok());

/// A lone `*`, or a value with a variable in it, between what stands before and after it.
static IN_BRACKETS: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"(: +|\[ *|, *)(\*|(?:(?:[^,{}\[\]'":]|:\S)*\$\{[^}]*\})+[^,{}\[\]]*?)( *[,}\]])"#).ok()
});

/// For a line that has an error, what in it may be the cause although it stands in a value.
pub(super) fn suspect(line: &str) -> Option<&'static str> {
    let code = line.split(" #").next()?;
    [('\u{a0}', "a no-break space"), ('\u{3000}', "a full-width space"), ('：', "a full-width colon")]
        .into_iter()
        .find_map(|(c, name)| code.contains(c).then_some(name))
}

/// Also gives the text as it was meant.
pub(super) fn find(text: &str) -> (Vec<Typo>, String) {
    let (mut typos, mut meant) = (Vec::new(), String::new());
    let mut scanner = Scanner::default();
    // That of the key whose `|` or `>` block this line may be in.
    let mut block_indent = None;
    let has_spaces = text.lines().any(|line| line.starts_with(' '));
    // How far the next line is likely to be indented.
    let mut likely_indent = 0;
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let indent = line.len() - line.trim_start_matches(' ').len();
        if line.trim().is_empty() || block_indent.is_some_and(|of_key| indent > of_key) {
            meant.push_str(line);
        } else {
            let start = meant.len();
            let causes = scanner.line(line, &mut meant);
            let rest = meant[start..].trim_start().to_owned();
            if has_spaces && causes.contains(&TAB) {
                meant.replace_range(start.., &format!("{:likely_indent$}{rest}", ""));
            }
            if !rest.starts_with('#') {
                likely_indent =
                    meant.len() - start - rest.len() + if rest.trim_end().ends_with(':') { 2 } else { 0 };
            }
            typos.extend(causes.into_iter().map(|cause| Typo { line: number, cause }));
            block_indent = OPENS_BLOCK.as_ref().is_some_and(|opens| opens.is_match(line)).then_some(indent);
        }
        meant.push('\n');
    }
    (typos, meant)
}

#[derive(Default)]
struct Scanner {
    /// Those that are open.
    brackets: Vec<char>,
    quote: Option<char>,
}

#[derive(Clone, Copy, PartialEq)]
enum Position {
    BeforeKey,
    InKey,
    BeforeValue,
    InValue,
}

fn starts_with_key(text: &str) -> bool {
    let rest = text.trim_start().trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    rest.len() < text.trim_start().len() && rest.starts_with([':', '：'])
}

impl Scanner {
    /// Whether a comma between these two separates items, and is not part of a Chinese sentence.
    fn is_in_list(&self, before: char, after: &str) -> bool {
        self.brackets.last() == Some(&'[') && before.is_ascii() && after.starts_with(|c: char| c.is_ascii())
    }

    fn line(&mut self, line: &str, meant: &mut String) -> Vec<&'static str> {
        use Position::*;
        let (mut position, mut causes, mut previous) = (BeforeKey, Vec::new(), ' ');
        let mut variables = 0;
        for (at, c) in line.char_indices() {
            let rest = &line[at + c.len_utf8()..];
            let is_before_space = rest.chars().next().is_none_or(char::is_whitespace);
            let is_between = matches!(position, BeforeKey | BeforeValue);
            let mut typo = None;
            match c {
                _ if self.quote.is_some() => {
                    self.quote.take_if(|quote| *quote == c && !(c == '"' && previous == '\\'));
                }
                '#' if previous.is_whitespace() => {
                    meant.push_str(&line[at..]);
                    break;
                }
                '\t' if self.brackets.is_empty()
                    && line[..at].trim().is_empty()
                    && !line.trim().starts_with('#') =>
                {
                    typo = Some((TAB, "  "))
                }
                '\u{a0}' if is_between => typo = Some((NO_BREAK, " ")),
                '\u{3000}' if is_between => typo = Some((WIDE_SPACE, "  ")),
                ' ' | '\t' if position != InKey => {}
                '-' if position == BeforeKey && is_before_space => {}
                '"' | '\'' if is_between => (self.quote, position) = (Some(c), InKey),
                '{' if previous == '$' => variables += 1,
                '}' if variables > 0 => variables -= 1,
                '[' | '{' if is_between => {
                    self.brackets.push(c);
                    position = BeforeKey;
                }
                ']' | '}' if self.brackets.pop().is_some() => position = InValue,
                ',' if !self.brackets.is_empty() => position = BeforeKey,
                '，' if !self.brackets.is_empty()
                    && (self.is_in_list(previous, rest) || starts_with_key(rest)) =>
                {
                    (typo, position) = (Some((WIDE_COMMA, ", ")), BeforeKey)
                }
                '：' if position == InKey && (previous.is_ascii() || rest.trim().is_empty()) => {
                    (typo, position) = (Some((WIDE_COLON, ": ")), BeforeValue)
                }
                ':' if position == InKey && is_before_space => position = BeforeValue,
                _ if matches!(position, BeforeKey | InKey) && (c.is_alphanumeric() || "_-.".contains(c)) => {
                    position = InKey
                }
                _ => position = InValue,
            }
            match typo {
                Some((cause, plain)) => {
                    meant.push_str(plain);
                    if !causes.contains(&cause) {
                        causes.push(cause);
                    }
                }
                None => meant.push(c),
            }
            previous = c;
        }
        causes
    }
}

/// The line with its value in quotes, if YAML would take part of that value for its own syntax.
pub(super) fn with_quotes(line: &str) -> Option<String> {
    let (key, value) = line.split_once(": ").or_else(|| line.split_once("- "))?;
    let value = value.split(" #").next()?.trim();
    if let (true, Some(in_brackets)) = (value.starts_with(['{', '[']), IN_BRACKETS.as_ref())
        && in_brackets.is_match(value)
    {
        return Some(format!("{}{}", &line[..key.len() + 2], in_brackets.replace_all(value, "$1'$2'$3")));
    }
    // A mistyped alias and a key that lacks a line of its own are other mistakes.
    let is_alias = value.strip_prefix('*').is_some_and(|name| name.starts_with(char::is_alphanumeric));
    let has_colon = !value.starts_with('{') && (value.contains(": ") || value.ends_with(':'));
    let is_syntax = (value.starts_with(['*', '@', '%', '`', '!', '&', '"', '\'', '[', '|', '>'])
        && !is_alias)
        || (has_colon && !starts_with_key(value));
    is_syntax.then(|| format!("{}'{}'", &line[..key.len() + 2], value.replace('\'', "''")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_stands_for_punctuation_is_a_typo() {
        for (typed, meant) in [
            ("a：b", "a: b"),
            ("\ta:\u{a0}b", "  a: b"),
            ("\u{3000}- a： b", "  - a:  b"),
            ("a: {b：c，d: [e，f]}", "a: {b: c, d: [e, f]}"),
        ] {
            assert_eq!(find(typed).1.trim_end(), meant);
        }
        for sound in [
            "a: echo 你好，世界：再见\u{3000}了 # 注意：这里，",
            "a: {b: [echo, 你好，世界], d: 你好，世界, e: x，y}",
            "- 注意：这里",
            "a: {b: '你好，世界', c: \"x\\\"，\"}",
            "a: |\n  标题：一\n  \t二",
            "a: ${B:-c}，d",
            "- echo 注意：这里",
        ] {
            assert!(find(sound).0.is_empty(), "{sound}");
        }
    }
}
