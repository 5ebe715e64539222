//! ES modules that stand in for CommonJS and JSON ones.

use std::collections::BTreeSet;
use std::fmt::Write;

use serde_json::{Value, json};

/// Exports each name as a property of `value`.
fn export_members<'a>(module: &mut String, names: impl Iterator<Item = &'a String>) {
    for (i, name) in names.filter(|name| !matches!(name.as_str(), "default" | "module.exports")).enumerate() {
        let _ = writeln!(module, "const e{i} = value[{0}]; export {{ e{i} as {0} }};", json!(name));
    }
}

/// With `interop`, a module compiled from ESM has its own default, as TypeScript would have it.
/// Without, the default is `module.exports`, as the packages written for Node expect.
pub(crate) fn exports(names: &BTreeSet<String>, interop: bool) -> String {
    let default = if interop { "value?.__esModule && \"default\" in value ? value.default : value" } else { "value" };
    let mut module = format!("export default {default};\n");
    export_members(&mut module, names.iter());
    module
}

pub(crate) fn commonjs(path: &str, names: &BTreeSet<String>, interop: bool) -> String {
    format!(
        "import {{ createRequire }} from \"node:module\";\n\
         const value = createRequire(import.meta.url)({});\n\
         export {{ value as \"module.exports\" }};\n{}",
        json!(path),
        exports(names, interop)
    )
}

pub(crate) fn is_name(key: &str) -> bool {
    key.starts_with(|c: char| !c.is_numeric()) && key.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '$')
}

/// JSON that was imported with no attribute, as TypeScript and bundlers allow.
pub(crate) fn json(text: &str) -> serde_json::Result<String> {
    let value: Value = serde_json::from_str(text)?;
    let mut module = format!("const value = JSON.parse({});\nexport default value;\n", json!(text));
    export_members(
        &mut module,
        value.as_object().into_iter().flat_map(|members| members.keys()).filter(|key| is_name(key)),
    );
    Ok(module)
}
