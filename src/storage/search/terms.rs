//! Splits text into the terms of the full-text index.
//!
//! FTS5's tokenizer splits only at separators, so a sentence in a script without spaces would be one term. Here such
//! text becomes overlapping pairs of characters (bigrams), and all text is normalized to NFKC. FTS5 then folds case,
//! removes diacritics and stems.

use std::collections::HashSet;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::error::{Error, ErrorCode, Result};

/// The most distinct phrases in a query. The time of a search is proportional to their number.
const MAX_PHRASES: usize = 1024;

#[derive(Clone, Copy, Eq, PartialEq)]
enum Script {
    /// Words are delimited by spaces or punctuation.
    Spaced,
    /// Chinese, Japanese and Korean, where one or two characters make a word.
    Cjk,
    /// Thai, Lao, Myanmar and Khmer: alphabets without spaces, where a bigram alone matches too much.
    SoutheastAsian,
}

/// Consecutive letters, digits and marks of one [`Script`].
struct Run {
    script: Script,
    characters: Vec<char>,
}

impl Run {
    fn to_word(&self) -> String {
        self.characters.iter().collect()
    }

    fn list_ngrams(&self, length: usize) -> Vec<String> {
        self.characters.windows(length).map(|ngram| ngram.iter().collect::<String>()).collect()
    }
}

fn get_script(character: char) -> Script {
    match character {
        '\u{e00}'..='\u{eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' => Script::SoutheastAsian,
        '\u{1100}'..='\u{11ff}'
        | '\u{3005}'..='\u{9fff}'
        | '\u{ac00}'..='\u{d7ff}'
        | '\u{f900}'..='\u{faff}'
        | '\u{20000}'..='\u{3ffff}' => Script::Cjk,
        _ => Script::Spaced,
    }
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || is_combining_mark(character)
}

fn is_variation_selector(character: char) -> bool {
    matches!(character, '\u{fe00}'..='\u{fe0f}' | '\u{e0100}'..='\u{e01ef}')
}

fn split_runs(text: &str) -> Vec<Run> {
    // Symbols become spaces before normalization, which would turn "Name™" into the one word "NameTM".
    let characters: Vec<char> = text
        .chars()
        .filter(|&character| !is_variation_selector(character))
        .map(|character| if is_word_character(character) { character } else { ' ' })
        .nfkc()
        .collect();
    characters
        .split(|&character| !is_word_character(character))
        .flat_map(|word| word.chunk_by(|&left, &right| get_script(left) == get_script(right)))
        .map(|run| Run { script: get_script(run[0]), characters: run.to_vec() })
        .collect()
}

/// Returns the space-separated terms to index for `text`, or `None` if FTS5 can index `text` as it is.
pub(in crate::storage) fn build_index_terms(text: &str) -> Option<String> {
    let list_terms = |run: Run| match run.script {
        Script::Spaced => vec![run.to_word()],
        // The bigrams are adjacent, so that a phrase of them matches a substring.
        Script::Cjk | Script::SoutheastAsian => [run.list_ngrams(2), run.list_ngrams(1)].concat(),
    };
    (!text.is_ascii()).then(|| split_runs(text).into_iter().flat_map(list_terms).collect::<Vec<_>>().join(" "))
}

/// Returns the distinct FTS5 phrases to search for. Each is quoted, so that none is parsed as an operator.
///
/// Stops at one more than [`MAX_PHRASES`], which [`check_query_length`] refuses.
pub(in crate::storage) fn build_query_phrases(text: &str) -> Vec<String> {
    let list_phrases = |run: Run| match run.script {
        Script::Cjk if run.characters.len() > 1 => run.list_ngrams(2),
        Script::SoutheastAsian if run.characters.len() > 1 => vec![run.list_ngrams(2).join(" ")],
        _ => vec![run.to_word()],
    };
    let mut seen: HashSet<String> = HashSet::new();
    let phrases = split_runs(text).into_iter().flat_map(list_phrases).filter(|phrase| seen.insert(phrase.clone()));
    phrases.take(MAX_PHRASES + 1).map(|phrase| format!("\"{phrase}\"")).collect()
}

/// Fails if the query `text` has more than [`MAX_PHRASES`] distinct phrases.
pub(in crate::storage) fn check_query_length(text: &str) -> Result<()> {
    if build_query_phrases(text).len() <= MAX_PHRASES {
        return Ok(());
    }
    let message = format!("the text of a memory query has more than {MAX_PHRASES} distinct words");
    Err(Error::new(ErrorCode::LimitExceeded, message).with_help("search for a shorter text"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn index_terms_are_normalized_and_split_by_script() {
        assert_eq!(build_index_terms("plain text"), None);
        for (text, expected) in [
            ("用Python写脚本。", "用 Python 写脚 脚本 写 脚 本"),
            ("re\u{301}sume\u{301}", "résumé"),
            ("Ｄｏｃｋｅｒ™ ❤\u{fe0f}tea", "Docker tea"),
            ("हिन्दी", "हिन्दी"),
        ] {
            assert_eq!(build_index_terms(text).as_deref(), Some(expected));
        }
    }

    #[test]
    fn query_phrases_are_quoted() {
        assert_eq!(build_query_phrases("NOT \"茶\" 喝绿茶?"), ["\"NOT\"", "\"茶\"", "\"喝绿\"", "\"绿茶\""]);
        assert_eq!(build_query_phrases("ไทย"), ["\"ไท ทย\""]);
        assert!(build_query_phrases("?! *").is_empty());
    }
}
