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

/// Where each typo stands in a line's code, what was meant by it, and its cause.
const RULES: [(&str, &str, &str); 7] = [
    (r"^[\s-]*[\w.-]*[[:word:]](：)", ": ", WIDE_COLON),
    (r"^[\s-]*[\w.-]+(：)\s*$", ": ", WIDE_COLON),
    (r"\{(?:[^}]*,)?\s*[[:word:].-]+(：)", ": ", WIDE_COLON),
    (r"\{[^}]*(，)\s*[[:word:]]+[:：]", ", ", WIDE_COMMA),
    (r"\[(?:[^\]{]*[[:ascii:]--\]])(，)[[:ascii:]]", ", ", WIDE_COMMA),
    (r"(?:^[\s-]*|[:,\[{]\s*)(\x{a0})", " ", NO_BREAK),
    (r"(?:^[\s-]*|[:,\[{]\s*)(\x{3000})", "  ", WIDE_SPACE),
];
/// Each costs a reading of its line.
const MOST_IN_A_LINE: usize = 64;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns here are valid")
}

static PLACES: LazyLock<[Regex; 7]> = LazyLock::new(|| RULES.map(|(pattern, ..)| regex(pattern)));
static NOT_CODE: LazyLock<Regex> = LazyLock::new(|| regex(r#""(?:\\.|[^"\\])*"|'[^']*'|(?:^|\s)#.*"#));
static OPENS_BLOCK: LazyLock<Regex> = LazyLock::new(|| regex(r"[:-]\s+[|>][-+0-9]*\s*(#.*)?$"));

/// A lone `*`, or a value with a variable in it, between what stands before and after it.
static IN_BRACKETS: LazyLock<Regex> = LazyLock::new(|| {
    regex(r#"(: +|\[ *|, *)(\*|(?:(?:[^,{}\[\]'":]|:\S)*\$\{[^}]*\})+[^,{}\[\]]*?)( *[,}\]])"#)
});

/// For a line that has an error, what in it may be the cause although it stands in a value.
pub(super) fn suspect(line: &str) -> Option<&'static str> {
    let code = line.split(" #").next()?;
    [('\u{a0}', "a no-break space"), ('\u{3000}', "a full-width space"), ('：', "a full-width colon")]
        .into_iter()
        .find_map(|(c, name)| code.contains(c).then_some(name))
}

/// With what is quoted or a comment blanked out, byte for byte.
fn code_of(line: &str) -> String {
    NOT_CODE.replace_all(line, |found: &regex::Captures| "?".repeat(found[0].len())).into()
}

/// Mends the first typo of a line, and gives its cause.
fn mend(line: &mut String) -> Option<&'static str> {
    let code = code_of(line);
    PLACES.iter().zip(RULES).find_map(|(place, (_, meant, cause))| {
        line.replace_range(place.captures(&code)?.get(1)?.range(), meant);
        Some(cause)
    })
}

/// Also gives the text as it was meant.
pub(super) fn find(text: &str) -> (Vec<Typo>, String) {
    let (mut typos, mut meant) = (Vec::new(), String::new());
    let has_spaces = text.lines().any(|line| line.starts_with(' '));
    // That of the key whose `|` or `>` block this line may be in.
    let mut block_indent = None;
    // How far the next line is likely to be indented.
    let mut likely_indent = 0;
    let mut open_brackets = 0;
    for (written, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let (mut line, rest) = (written.to_owned(), written.trim_start());
        let indent = written.len() - written.trim_start_matches(' ').len();
        if !rest.is_empty() && !rest.starts_with('#') && block_indent.is_none_or(|of_key| indent <= of_key) {
            let mut causes = Vec::new();
            if open_brackets == 0 && written[indent..].starts_with('\t') {
                causes.push(TAB);
                line = if has_spaces {
                    format!("{:likely_indent$}{rest}", "")
                } else {
                    line.replace('\t', "  ")
                };
            }
            for cause in std::iter::from_fn(|| mend(&mut line)).take(MOST_IN_A_LINE) {
                causes.extend(Some(cause).filter(|cause| !causes.contains(cause)));
            }
            typos.extend(causes.into_iter().map(|cause| Typo { line: number, cause }));
            let code = code_of(&line);
            open_brackets = (open_brackets + code.matches(['[', '{']).count())
                .saturating_sub(code.matches([']', '}']).count());
            likely_indent =
                line.len() - line.trim_start().len() + if line.trim_end().ends_with(':') { 2 } else { 0 };
            block_indent = OPENS_BLOCK.is_match(written).then_some(indent);
        }
        meant.extend([&line, "\n"]);
    }
    (typos, meant)
}

fn starts_with_key(text: &str) -> bool {
    let rest = text.trim_start().trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    rest.len() < text.trim_start().len() && rest.starts_with([':', '：'])
}

/// The line with its value in quotes, if YAML would take part of that value for its own syntax.
pub(super) fn with_quotes(line: &str) -> Option<String> {
    let (key, value) = line.split_once(": ").or_else(|| line.split_once("- "))?;
    let value = value.split(" #").next()?.trim();
    if value.starts_with(['{', '[']) && IN_BRACKETS.is_match(value) {
        return Some(format!("{}{}", &line[..key.len() + 2], IN_BRACKETS.replace_all(value, "$1'$2'$3")));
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
