//! Locates the credentials inside URLs.
//!
//! It scans the text itself, because a URL parser reports no offsets into its input, and rejects connection strings
//! with several hosts or with unescaped characters in the password.

use std::ops::Range;

use percent_encoding::percent_decode_str;

use super::names::is_secret_name;

/// Outside HTTP, a shorter username with no password is an account, such as `git` or `postgres`.
const MIN_TOKEN_LENGTH: usize = 16;
/// Parameters that are credentials only in a URL.
const SIGNATURE_PARAMETERS: [&str; 4] = ["sig", "signature", "x-amz-signature", "x-goog-signature"];

/// Returns the byte ranges of the credentials in all URLs in `text`, in order and without overlap.
pub(super) fn find_credentials(text: &str) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    let mut start = 0;
    let mut previous: Option<&str> = None;
    for segment in text.split("://") {
        if let Some(before) = previous.replace(segment) {
            let url = segment.split(|character: char| character.is_whitespace() || character == '"').next();
            let url = url.unwrap_or_default();
            let userinfo = find_userinfo(url);
            let is_http = ["http", "https", "ws", "wss"].iter().any(|scheme| before.ends_with(scheme));
            let in_userinfo = userinfo.and_then(|userinfo| find_in_userinfo(userinfo, is_http));
            let in_parameters = find_in_parameters(url, userinfo.map_or(0, str::len));
            let found = in_userinfo.into_iter().chain(in_parameters).filter(|range| !range.is_empty());
            ranges.extend(found.map(|range| start + range.start..start + range.end));
        }
        start += segment.len() + "://".len();
    }
    ranges
}

/// Returns the forms that `secret` takes when it is decoded as a URL component or a form value, if they differ.
pub(super) fn list_decoded_forms(secret: &str) -> Vec<String> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut forms = vec![decode(secret), decode(&secret.replace('+', " "))];
    forms.dedup();
    forms.retain(|form| form != secret);
    forms
}

/// `url` starts after the scheme's `://`.
fn find_userinfo(url: &str) -> Option<&str> {
    let first = url.split(['/', '?', '#', ';']).next()?;
    let has_no_password = first.rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_ok());
    if first.starts_with('[') || (has_no_password && !first.contains('@')) {
        return None;
    }
    // An authority without `@` was cut short by an unescaped `/`, `?` or `#` in the password.
    let searched = url.split(['/', '?', '#']).next().filter(|authority| authority.contains('@')).unwrap_or(url);
    searched.rsplit_once('@').map(|(userinfo, _)| userinfo)
}

/// Returns the password, or else the username if that is a token.
fn find_in_userinfo(userinfo: &str, is_http: bool) -> Option<Range<usize>> {
    let (username, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
    match password {
        "" | "x-oauth-basic" => (is_http || username.len() >= MIN_TOKEN_LENGTH).then_some(0..username.len()),
        _ => Some(username.len() + 1..userinfo.len()),
    }
}

/// Searches the query, the fragment and JDBC's `;name=value` properties of `url`, from the index `start` on.
fn find_in_parameters(url: &str, mut start: usize) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for (index, parameter) in url[start..].split(['?', '&', ';', '#']).enumerate() {
        if index > 0
            && let Some((name, _)) = parameter.split_once('=')
            && (is_secret_name(name) || SIGNATURE_PARAMETERS.iter().any(|known| name.eq_ignore_ascii_case(known)))
        {
            ranges.push(start + name.len() + 1..start + parameter.len());
        }
        start += parameter.len() + 1;
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_credentials_returns_exactly_the_secret_parts() {
        let cases: [(&str, &[&str]); 12] = [
            ("postgres://user:p@ss@host:5432/db", &["p@ss"]),
            ("postgres://user:a/b#c@host/db", &["a/b#c"]),
            ("mongodb://user:pw@one:1,two:2/db?authSource=admin", &["pw"]),
            ("https://token@host/repo.git", &["token"]),
            ("https://token:x-oauth-basic@host", &["token"]),
            ("https://host/é?api_key=one&page=2&sig=two#access_token=three", &["one", "two", "three"]),
            ("jdbc:sqlserver://host:1433;user=u;password=p@ss", &["p@ss"]),
            ("see amqp://a:one@x and amqp://b:two@y", &["one", "two"]),
            ("ssh://git@host/repo", &[]),
            ("https://host:8080/@scope/name?token=", &[]),
            ("http://[::1]/a@b", &[]),
            ("user:password@host", &[]),
        ];
        for (text, expected) in cases {
            let found: Vec<&str> = find_credentials(text).into_iter().map(|range| &text[range]).collect();
            assert_eq!(found, expected, "{text}");
        }
    }
}
