//! Overwrites the secrets in this process's arguments, which every user can read in the process list.

use std::ffi::OsString;
use std::ops::Range;

use memchr::{memchr, memmem, memrchr};

use crate::confine::raw::overwrite_arguments;

/// `words` are the original arguments. With `has_settings`, a positional `KEY=VALUE` is a setting.
pub(super) fn mask_secrets(words: &[OsString], has_settings: bool) {
    let secrets = find_secrets(words, has_settings);
    if secrets.iter().all(Vec::is_empty) {
        return;
    }
    overwrite_arguments(|index: usize, bytes: &mut [u8]| {
        for range in secrets.get(index).into_iter().flatten() {
            if let Some(secret) = bytes.get_mut(range.clone()) {
                secret.fill(b'*');
            }
        }
    });
}

/// The byte ranges to overwrite in each word.
fn find_secrets(words: &[OsString], has_settings: bool) -> Vec<Vec<Range<usize>>> {
    let mut previous: &[u8] = b"";
    let mut secrets = Vec::new();
    for word in words.iter().map(|word| word.as_encoded_bytes()) {
        let find_value = |from: usize| memchr(b'=', &word[from..]).map(|index| from + index + 1);
        let start = match previous {
            b"--token" => Some(0),
            b"--config" | b"--env" | b"--input" => find_value(0),
            _ if word.starts_with(b"--token=") => find_value(0),
            _ if word.starts_with(b"--config=") => find_value("--config=".len()),
            _ if word.starts_with(b"--env=") => find_value("--env=".len()),
            _ if word.starts_with(b"--input=") => find_value("--input=".len()),
            _ if has_settings && !word.starts_with(b"-") => find_value(0),
            _ => None,
        };
        secrets.push(start.map(|start| start..word.len()).into_iter().chain(find_url_credentials(word)).collect());
        previous = word;
    }
    secrets
}

/// The user information and the query of each URL in `word`.
fn find_url_credentials(word: &[u8]) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for start in memmem::find_iter(word, b"://").map(|index| index + "://".len()) {
        let rest = &word[start..];
        let authority = &rest[..rest.iter().position(|byte| b"/?#".contains(byte)).unwrap_or(rest.len())];
        ranges.extend(memrchr(b'@', authority).map(|length| start..start + length));
        ranges.extend(memchr(b'?', rest).map(|index| start + index + 1..word.len()));
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_secret_parts_are_masked() {
        for (line, expected) in [
            ("serve p --token abc --port 1", "serve p --token *** --port 1"),
            ("serve --token=a=c --config k=ab --config=k=a=b", "serve --token=*** --config k=** --config=k=***"),
            ("config p key=ab --unset=other", "config p key=** --unset=other"),
            ("call p tool city=Oslo", "call p tool city=Oslo"),
            ("install git+https://me:p@w@example.com/a@1", "install git+https://******@example.com/a@1"),
            ("serve --llm-url=https://example.com/v1?key=a", "serve --llm-url=https://example.com/v1?*****"),
        ] {
            let words: Vec<OsString> = line.split(' ').map(OsString::from).collect();
            let mut masked: Vec<String> = line.split(' ').map(str::to_owned).collect();
            for (word, ranges) in masked.iter_mut().zip(find_secrets(&words, line.starts_with("config"))) {
                for range in ranges {
                    word.replace_range(range.clone(), &"*".repeat(range.len()));
                }
            }
            assert_eq!(masked.join(" "), expected);
        }
    }
}
