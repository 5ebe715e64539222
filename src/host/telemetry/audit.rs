//! A plugin's audit trail on disk.

use std::io::Write;
use std::path::Path;

use serde_json::json;

use super::events::Audit;
use crate::error::{AtPath, Result};
use crate::store::files;

/// At this size the audit trail becomes `audit.jsonl.1`, and a new one starts.
const MAX_SIZE: u64 = 8 << 20;
const FORMAT: u32 = 1;

pub(super) fn append_record(path: &Path, audit: &Audit) -> Result<()> {
    let (mut file, mut line) = (files::open_private(path)?, json!(audit));
    line["format"] = FORMAT.into();
    file.write_all(format!("{line}\n").as_bytes()).at(path)?;
    if file.metadata().at(path)?.len() > MAX_SIZE {
        std::fs::rename(path, path.with_added_extension("1")).at(path)?;
    }
    Ok(())
}
