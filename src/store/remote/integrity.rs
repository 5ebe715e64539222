//! Hashes as Subresource Integrity spells them: `sha512-<base64>`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha384, Sha512};

type Hash = fn(&[u8]) -> Vec<u8>;

/// The strongest first.
const ALGORITHMS: [(&str, Hash); 4] =
    [("sha512-", hash::<Sha512>), ("sha384-", hash::<Sha384>), ("sha256-", hash::<Sha256>), ("sha1-", hash::<Sha1>)];

fn hash<D: Digest>(bytes: &[u8]) -> Vec<u8> {
    D::digest(bytes).to_vec()
}

pub(super) fn compute(bytes: &[u8]) -> String {
    format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(bytes)))
}

/// The oldest npm packages have only a SHA-1, in hexadecimal.
pub(super) fn from_shasum(hex: &str) -> Option<String> {
    let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok());
    Some(format!("sha1-{}", BASE64_STANDARD.encode(bytes.collect::<Option<Vec<u8>>>()?)))
}

/// Of several hashes, only those of the strongest algorithm count.
pub(super) fn matches(integrity: &str, bytes: &[u8]) -> bool {
    let stated = |prefix: &'static str| integrity.split_whitespace().filter_map(move |each| each.strip_prefix(prefix));
    ALGORITHMS.iter().find(|(prefix, _)| stated(prefix).next().is_some()).is_some_and(|(prefix, hash)| {
        let actual = BASE64_STANDARD.encode(hash(bytes));
        stated(prefix).any(|expected| expected.split('?').next() == Some(&actual))
    })
}
