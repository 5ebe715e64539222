//! A new plugin from `templates/`: its code, test and manifest, and types for editors.

use std::fs;
use std::path::{Path, PathBuf};

use super::{file_stem, save};
use crate::dialect::descriptor::Template;
use crate::dialect::get_descriptor;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::grants::directories::resolve_real_path;
use crate::protocol::Dialect;

/// What the templates call their plugin.
const PLACEHOLDER: &str = "my-plugin";
/// What may be in a directory that still counts as empty.
const HARMLESS: [&str; 2] = [".git", ".DS_Store"];

/// Returns the contents of `types/sdk.d.ts`.
fn render_sdk_types(template: &Template) -> String {
    let Some(package) = template.sdk_package else { return template.sdk_types.concat() };
    let lines = template.sdk_types.iter().flat_map(|types| types.lines());
    let body: String = lines.map(|line| format!("  {line}").trim_end().to_owned() + "\n").collect();
    format!("declare module \"{package}\" {{\n{body}}}\n")
}

/// Writes a plugin into a new or empty directory, whose name it takes. Gives that name and its files.
pub(crate) fn create(directory: &Path, dialect: Dialect) -> Result<(String, Vec<PathBuf>)> {
    let invalid = |message: String| Error::new(ErrorCode::InvalidInput, message);
    let whole = resolve_real_path(&std::path::absolute(directory).at(directory)?);
    let name = file_stem(&whole.file_name().unwrap_or_default().to_string_lossy());
    if name.is_empty() || name == "host" {
        let error = invalid(format!("\"{}\" cannot name a plugin", directory.display()));
        return Err(error.with_help("use letters, digits and hyphens, as in weather-report"));
    }
    let is_used =
        |entries: fs::ReadDir| entries.flatten().any(|entry| HARMLESS.iter().all(|name| entry.file_name() != *name));
    if fs::read_dir(directory).map_or_else(|_| directory.exists(), is_used) {
        let error = invalid(format!("{} exists already, and is not an empty directory", directory.display()));
        return Err(error.with_help("choose another name"));
    }

    let template = &get_descriptor(dialect).template;
    let (mut files, sdk_types) = (template.files.to_vec(), render_sdk_types(template));
    files.extend([
        ("types/sdk.d.ts", sdk_types.as_str()),
        ("types/testing.d.ts", include_str!("../../templates/types/testing.d.ts")),
        ("tsconfig.json", include_str!("../../templates/tsconfig.json")),
        ("README.md", include_str!("../../templates/README.md")),
        (".gitignore", include_str!("../../templates/gitignore")),
    ]);
    let write = |(file, text): (&str, &str)| {
        let path = directory.join(file);
        save(&path, text.replace(PLACEHOLDER, &name).as_bytes()).map(|()| path)
    };
    let written = files.into_iter().map(write).collect::<Result<_>>()?;
    Ok((name, written))
}
