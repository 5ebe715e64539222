//! Replaces known secrets in text, in one pass however many there are.

use std::mem;
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use indexmap::IndexSet;
use parking_lot::RwLock;
use serde_json::Value;
use url::form_urlencoded;

use super::MASK;
use crate::error::Error;

/// A shorter pattern would mask ordinary words.
const MIN_PATTERN_LENGTH: usize = 4;
/// A plugin can store new secrets without end, so beyond this many bytes the oldest patterns are dropped.
const MAX_TOTAL_LENGTH: usize = 4 << 20;

/// The secrets that one plugin has been given.
#[derive(Default)]
pub(crate) struct Masker {
    patterns: RwLock<Patterns>,
}

#[derive(Default)]
struct Patterns {
    texts: IndexSet<String>,
    total_length: usize,
    /// Built on first use, so that a plugin that logs nothing pays nothing.
    automaton: OnceLock<AhoCorasick>,
}

impl Masker {
    /// From now on masks each of `secrets`, verbatim, JSON-escaped or URL-encoded. Output arrives line by line, so
    /// each line of a secret is masked separately.
    pub fn add(&self, secrets: impl IntoIterator<Item = String>) {
        let mut patterns = self.patterns.write();
        for secret in secrets {
            for line in secret.lines().map(str::trim).filter(|line| line.len() >= MIN_PATTERN_LENGTH) {
                let quoted = Value::from(line).to_string();
                let encoded: String = form_urlencoded::byte_serialize(line.as_bytes()).collect();
                patterns.insert(line);
                patterns.insert(&quoted[1..quoted.len() - 1]);
                patterns.insert(&encoded);
            }
        }
        patterns.evict_oldest();
    }

    pub fn mask_text(&self, text: &mut String) {
        self.patterns.read().mask_text(text);
    }

    /// Masks the strings, numbers and object keys in `value`.
    pub fn mask_value(&self, value: &mut Value) {
        let patterns = self.patterns.read();
        if !patterns.texts.is_empty() {
            patterns.mask_value(value);
        }
    }

    /// Masks every part of `error` that a plugin can influence.
    pub fn mask_error(&self, error: Error) -> Error {
        let mut failure = error.into_failure();
        let optional_texts = [&mut failure.help, &mut failure.stack, &mut failure.name].into_iter().flatten();
        optional_texts.chain([&mut failure.message]).for_each(|text| self.mask_text(text));
        [&mut failure.cause, &mut failure.value].into_iter().flatten().for_each(|value| self.mask_value(value));
        failure.into()
    }
}

impl Patterns {
    fn insert(&mut self, text: &str) {
        if self.texts.insert(text.to_owned()) {
            self.total_length += text.len();
            self.automaton.take();
        }
    }

    fn evict_oldest(&mut self) {
        let mut evicted_count = 0;
        while self.total_length > MAX_TOTAL_LENGTH {
            self.total_length -= self.texts[evicted_count].len();
            evicted_count += 1;
        }
        self.texts.drain(..evicted_count);
    }

    /// Returns `text` with its secrets masked, or `None` if it has none.
    fn replace_secrets(&self, text: &str) -> Option<String> {
        if self.texts.is_empty() {
            return None;
        }
        let automaton = self.automaton.get_or_init(|| {
            // A DFA, the default for few patterns, can take a kilobyte for each of their bytes.
            let mut builder = AhoCorasick::builder();
            builder.kind(Some(AhoCorasickKind::ContiguousNFA)).match_kind(MatchKind::LeftmostLongest);
            builder.build(&self.texts).expect("MAX_TOTAL_LENGTH is within the automaton's limits")
        });
        automaton.is_match(text).then(|| {
            let mut masked = String::with_capacity(text.len());
            automaton.replace_all_with(text, &mut masked, |_, _, output| {
                output.push_str(MASK);
                true
            });
            masked
        })
    }

    fn mask_text(&self, text: &mut String) {
        if let Some(masked) = self.replace_secrets(text) {
            *text = masked;
        }
    }

    fn mask_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.mask_text(text),
            Value::Number(number) if self.texts.contains(&number.to_string()) => *value = MASK.into(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_value(item)),
            Value::Object(members) => {
                for (mut key, mut member) in mem::take(members) {
                    self.mask_text(&mut key);
                    self.mask_value(&mut member);
                    members.insert(key, member);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::error::ErrorCode;

    fn create_masker(secrets: &[&str]) -> Masker {
        let masker = Masker::default();
        masker.add(secrets.iter().map(|secret| (*secret).to_owned()));
        masker
    }

    #[test]
    fn mask_text_covers_longer_matches_encodings_and_later_secrets() {
        let masker = create_masker(&["abcd", "abcdef", "a\"b/c", "line1\nline2", "abc"]);
        let mut text = r#"abcdef abcd a\"b/c a%22b%2Fc line2 abc later"#.to_owned();
        masker.mask_text(&mut text);
        assert_eq!(text, "*** *** *** *** *** abc later");
        masker.add(["later".to_owned()]);
        masker.mask_text(&mut text);
        assert!(text.ends_with("abc ***"));
    }

    #[test]
    fn mask_error_covers_every_field() {
        let mut failure = Error::new(ErrorCode::PluginError, "1 canary").with_help("2 canary").into_failure();
        failure.stack = Some("3 canary".to_owned());
        failure.cause = Some(json!({ "canary": ["4 canary"] }));
        failure.value = Some(json!([987_654]));
        let masked = json!(create_masker(&["canary", "987654"]).mask_error(failure.into())).to_string();
        assert_eq!(masked.matches(MASK).count(), 6, "{masked}");
    }
}
