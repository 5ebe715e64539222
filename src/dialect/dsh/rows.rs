//! Rows, and the patches that insert and change them.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{create_load_error, yaml};
use crate::error::Result;
use crate::json::Object;

const SCOPES: [&str; 3] = ["@deepseek-ai/dsh-", "@deepseek-ai/cordis-plugin-", "@cordisjs/plugin-"];
/// The parts of the harness whose work the host or each cell does by itself.
const BUILT_IN: &str = "agent agent-default-model agent-loop bash-local commands credentials-local fs-local hmr \
    invariants llm loader logger logger-console sandbox-policy session settings-file skill storage storage-domain \
    storage-json subprocess-local system-prompt timer tools user-approval web";

/// One module to run.
pub(super) struct Row {
    pub id: Option<String>,
    pub name: String,
    config: Value,
    inject: Option<Value>,
    /// The `!!js` conditions that turn it off: its own and those of its groups.
    disabled: Vec<Value>,
}

impl Row {
    /// The row as `js/dialects/dsh/rows.ts` reads it. Without a URL it is the plugin's entry.
    pub fn for_cell(&self, url: Option<String>) -> Value {
        let mut row = json!({ "config": self.config, "disabled": self.disabled });
        for (key, value) in [("url", url.map(Value::from)), ("inject", self.inject.clone())] {
            if let Some(value) = value {
                row[key] = value;
            }
        }
        row
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a row, such as `- name: ./plugin.ts`")]
struct RawRow {
    id: Option<String>,
    name: Option<String>,
    #[serde(default)]
    config: Value,
    #[serde(default)]
    disabled: Value,
    inject: Option<Value>,
    group: Option<bool>,
}

/// What one file adds up to.
#[derive(Default)]
pub(super) struct Layer {
    pub rows: Vec<Row>,
    pub warnings: Vec<String>,
}

impl Layer {
    /// Reads a patch, whose items insert rows or change earlier ones.
    pub fn read_patch(path: &Path) -> Result<Self> {
        Self::read(path, |_| false)
    }

    /// Reads a list, whose items are rows. Those of a patch may be among them.
    pub fn read_list(path: &Path) -> Result<Self> {
        Self::read(path, |item| item.contains_key("name") || item.contains_key("group") || !item.contains_key("id"))
    }

    fn read(path: &Path, is_row: impl Fn(&Object) -> bool) -> Result<Self> {
        let document = yaml::read(path)?;
        let mut layer = Self::default();
        layer
            .apply(document, is_row, path)
            .and_then(|tree| layer.flatten(Value::Array(tree), &[]))
            .map_err(|error| error.context(path.display()))?;
        Ok(layer)
    }

    fn apply(&mut self, document: Value, is_row: impl Fn(&Object) -> bool, path: &Path) -> Result<Vec<Value>> {
        let mut tree = Vec::new();
        for item in list(document, "the file")? {
            let Value::Object(mut item) = item else {
                return Err(create_load_error(format!("{item} is not a row, such as `- name: ./plugin.ts`")));
            };
            let inserted = item.remove("insert").map(|rows| list(rows, "`insert`")).transpose()?;
            if inserted.is_none() && is_row(&item) {
                tree.push(Value::Object(item));
                continue;
            }
            let Some(id) = item.remove("id") else {
                tree.extend(inserted.ok_or_else(|| create_load_error("a patch needs `insert` or an `id`".to_owned()))?);
                continue;
            };
            match (find(&mut tree, &id), inserted) {
                (Some(row), None) => row.extend(item),
                (Some(group), Some(rows)) => {
                    let members = list(group.remove("config").unwrap_or_default(), "a group's `config`")?;
                    group.insert("config".to_owned(), members.into_iter().chain(rows).collect());
                }
                // The harness's own groups do not exist here, but what is put into them can still run.
                (None, Some(rows)) => tree.extend(rows),
                (None, None) => self.warnings.push(format!("{}: there is no row {id} to change", path.display())),
            }
        }
        Ok(tree)
    }

    fn flatten(&mut self, rows: Value, conditions: &[Value]) -> Result<()> {
        for (index, row) in list(rows, "a group's `config`")?.into_iter().enumerate() {
            let invalid = |cause: &dyn std::fmt::Display| create_load_error(format!("row {}: {cause}", index + 1));
            let RawRow { id, name, config, disabled, inject, group } =
                RawRow::deserialize(row).map_err(|error| invalid(&error))?;
            let disabled = match disabled {
                Value::Bool(true) => continue,
                Value::Bool(false) | Value::Null => conditions.to_vec(),
                Value::Object(_) => [conditions, &[disabled]].concat(),
                other => {
                    return Err(invalid(&format!("`disabled` is {other}: use true, false or a `!!js` expression")));
                }
            };
            if group == Some(true) {
                self.flatten(config, &disabled)?;
                continue;
            }
            let name = name.ok_or_else(|| invalid(&"it needs a `name`, which is a package or a path"))?;
            if !is_built_in(&name) {
                self.rows.push(Row { id, name, config, inject, disabled });
            }
        }
        Ok(())
    }
}

fn is_built_in(name: &str) -> bool {
    let part = SCOPES.iter().find_map(|scope| name.strip_prefix(scope));
    BUILT_IN.split(' ').any(|built_in| part == Some(built_in))
}

fn list(value: Value, what: &str) -> Result<Vec<Value>> {
    match value {
        Value::Array(items) => Ok(items),
        Value::Null => Ok(Vec::new()),
        _ => Err(create_load_error(format!("{what} must be a list of rows, each starting with `- `"))),
    }
}

/// The row with this id, in groups too.
fn find<'a>(rows: &'a mut [Value], id: &Value) -> Option<&'a mut Object> {
    rows.iter_mut().filter_map(Value::as_object_mut).find_map(|row| {
        if row.get("id") == Some(id) {
            return Some(row);
        }
        row.get("group").filter(|group| **group == true)?;
        find(row.get_mut("config")?.as_array_mut()?, id)
    })
}
