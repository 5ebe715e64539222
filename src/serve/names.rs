//! Names that every model's API accepts: unique, and at most 64 of `A-Za-z0-9_-`.

use std::collections::{HashMap, HashSet};

use sha2::{Digest, Sha256};

use crate::digest::to_hex;

const MAX_LENGTH: usize = 64;
const HASH_LENGTH: usize = 8;
/// What a shortened name keeps of its plugin's, so that there is room for its own.
const SHORT_PREFIX: usize = 16;

/// A plugin's name, and that of one of its tools or prompts.
pub(super) type Origin<'a> = (&'a str, &'a str);

/// The name with its plugin's before it.
pub(super) fn qualify_name((plugin, name): Origin<'_>) -> String {
    format!("{plugin}__{name}")
}

fn sanitize_name(name: &str) -> String {
    name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}

/// A name for each origin, which does not depend on their order. Only one that is too long, or
/// that clashes, gets a hash.
pub(super) fn assign_names(origins: &[Origin<'_>], is_prefixed: bool) -> Vec<String> {
    let requested: Vec<String> =
        origins.iter().map(|&origin| if is_prefixed { qualify_name(origin) } else { origin.1.to_owned() }).collect();
    // For each sanitized name, how many tools request it, and how many of those had it before it was sanitized.
    let mut claims: HashMap<String, (usize, usize)> = HashMap::new();
    for name in &requested {
        let (all, exact) = claims.entry(sanitize_name(name)).or_default();
        *all += 1;
        *exact += usize::from(sanitize_name(name) == *name);
    }
    let plain = requested.iter().map(|name| {
        let sanitized = sanitize_name(name);
        let (all, exact) = claims[&sanitized];
        let is_unique = all == 1 || exact == 1 && sanitized == *name;
        (is_unique && (1..=MAX_LENGTH).contains(&sanitized.len())).then_some(sanitized)
    });
    let plain: Vec<Option<String>> = plain.collect();
    let mut taken: HashSet<String> = plain.iter().flatten().cloned().collect();
    let mut unused = |origin| {
        (0..u32::MAX)
            .map(|attempt| build_hashed_name(origin, is_prefixed, attempt))
            .find(|name| taken.insert(name.clone()))
    };
    plain
        .into_iter()
        .zip(origins)
        .map(|(plain, &origin)| plain.or_else(|| unused(origin)).unwrap_or_default())
        .collect()
}

fn build_hashed_name((plugin, name): Origin<'_>, is_prefixed: bool, attempt: u32) -> String {
    let hash = to_hex(&Sha256::digest(format!("{plugin}\0{name}\0{attempt}")));
    let stem = sanitize_name(&if is_prefixed {
        qualify_name((&format!("{plugin:.SHORT_PREFIX$}"), name))
    } else {
        name.to_owned()
    });
    format!("{stem:.stem_length$}_{hash:.HASH_LENGTH$}", stem_length = MAX_LENGTH - HASH_LENGTH - 1)
}

/// A name as one segment of a URL.
pub(super) fn encode_path_segment(name: &str) -> String {
    url::form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20")
}
