//! Manifests in both spellings, as people save them, and mangled at random.

use std::path::Path;

use super::Manifest;
use crate::error::{ErrorCode, Result};
use crate::json::parse_object;

const CLEAN: &str = r#"{
  "name": "wéather",
  "capabilities": ["tools", "network:fetch", "shell:run", "config:auth"],
  "permissions": { "network": ["fetch:https://api.example.com/v1"], "filesystem": ["read:/my data"], "env": ["KEY"] },
  "dependencies": { "base": "^1" },
  "ui": { "settings": { "section": "API", "fields": [{ "key": "token", "type": "secret" }, { "key": "n", "defaultValue": 3 }] } }
}"#;

fn parse(text: &str) -> Result<Manifest> {
    Manifest::parse(parse_object(text, Path::new("manifest.json"))?)
}

#[test]
fn both_spellings_combine_and_a_scoped_list_narrows_its_capability() {
    let manifest = parse(CLEAN).unwrap();
    let permissions: Vec<String> = manifest.permissions.iter().map(ToString::to_string).collect();
    assert_eq!(permissions, ["fetch:https://api.example.com/v1", "read:/my data", "env:KEY", "run"]);
    assert_eq!((manifest.settings.len(), &manifest.defaults["n"]), (2, &3.into()));
}

#[test]
fn a_manifest_as_people_save_it_reads_like_a_clean_one() {
    let saved = format!("\u{feff}// mine\n{}", CLEAN.replace("\"]", "\", /* more */ ]")).replace('\n', "\r\n");
    assert_eq!(parse(&saved).unwrap().raw, parse(CLEAN).unwrap().raw);
}

#[test]
fn a_mangled_manifest_is_read_or_refused_as_a_failure_to_load() {
    let mut random = fastrand::Rng::with_seed(5);
    let pieces = ["null", "[", "]", "{", "}", "\"", ":", ",", "7", "true", "\\u0000", "*", "[[]]", "{}", ""];
    for _ in 0..5000 {
        let mut text: Vec<String> = CLEAN.split_inclusive(['"', ':', ',']).map(str::to_owned).collect();
        for _ in 0..random.usize(1..4) {
            let index = random.usize(..text.len());
            text[index] = pieces[random.usize(..pieces.len())].to_owned();
        }
        match parse(&text.concat()) {
            Ok(manifest) => {
                assert!(manifest.permissions.iter().all(|asked| asked.to_string().parse().ok().as_ref() == Some(asked)))
            }
            Err(error) => assert_eq!(error.code, ErrorCode::LoadFailed, "{error}"),
        }
    }
}
