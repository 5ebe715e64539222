//! CommonJS inside a bundle. One table holds every such module as a function, so that each still
//! runs when it is first required, and an ES module stands in for each that is imported.

use std::collections::{BTreeMap, BTreeSet};

use deno_ast::MediaType;
use serde_json::json;
use url::Url;

use super::link::outside_name;
use super::refused;
use crate::author::graph::{Graph, Link, Module, is_own};
use crate::compile::wrap;
use crate::error::Result;

/// The table's name among the modules.
pub(super) const TABLE: &str = "commonjs:table";

const LOADER: &str = r#"
const loaded = [];
export function load(index) {
  if (loaded[index]) return loaded[index].exports;
  const [links, run] = table[index];
  const module = (loaded[index] = { exports: {} });
  const outside = createRequire(import.meta.url);
  const require = (name) => {
    const target = Object.hasOwn(links, name) ? links[name] : name;
    return typeof target === "number" ? load(target) : outside(target);
  };
  try {
    run.call(module.exports, module, module.exports, Object.assign(require, outside), import.meta.filename, import.meta.dirname);
  } catch (thrown) {
    loaded[index] = undefined;
    throw thrown;
  }
  return module.exports;
}
"#;

pub(super) fn is_commonjs(module: &Module) -> bool {
    module.compiled.outline.commonjs.is_some()
}

pub(super) struct Table<'a> {
    graph: &'a Graph,
    /// Each CommonJS module, and the JSON that one requires.
    indexes: BTreeMap<&'a Url, usize>,
}

impl<'a> Table<'a> {
    pub fn of(graph: &'a Graph) -> Self {
        let scripts = graph.modules.values().filter(|module| is_commonjs(module));
        let targets = scripts
            .clone()
            .flat_map(|module| &module.links)
            .filter_map(|link| graph.modules.get(link.target.as_ref().ok()?));
        let members = scripts.chain(targets.filter(|module| module.media_type == MediaType::Json));
        let urls: BTreeSet<&Url> = members.map(|module| &module.url).collect();
        Self { graph, indexes: urls.into_iter().zip(0..).collect() }
    }

    fn row(&self, module: &Module) -> Result<String> {
        let mut links = serde_json::Map::new();
        for Link { import, target } in &module.links {
            let Ok(target) = target else { continue };
            let found =
                self.indexes.get(target).map(|index| json!(index)).or_else(|| outside_name(target).map(Into::into));
            let unfit = || {
                refused(format!(
                    "{}: CommonJS requires the ES module \"{}\"",
                    module.at(import.position),
                    import.specifier
                ))
            };
            links.insert(import.specifier.clone(), found.ok_or_else(unfit)?);
        }
        let code = &module.compiled.code;
        let body = match module.media_type {
            MediaType::Json => format!("module.exports = JSON.parse({});", json!(module.source)),
            _ if code.starts_with("#!") => format!("//{code}"),
            _ => code.clone(),
        };
        Ok(format!("[{}, function (module, exports, require, __filename, __dirname) {{\n{body}\n}}],\n", json!(links)))
    }

    pub fn code(&self) -> Result<String> {
        let rows = self.indexes.keys().map(|url| self.row(&self.graph.modules[*url])).collect::<Result<String>>()?;
        Ok(format!("import {{ createRequire }} from \"node:module\";\nconst table = [\n{rows}];\n{LOADER}"))
    }

    /// The names that a module can be seen to export, its own and those that it passes on.
    fn gather(&self, module: &'a Module, names: &mut BTreeSet<String>, seen: &mut BTreeSet<&'a Url>) {
        let Some(found) = module.compiled.outline.commonjs.as_ref().filter(|_| seen.insert(&module.url)) else {
            return;
        };
        names.extend(found.exports.iter().cloned());
        let passed_on = module.links.iter().filter(|link| found.reexports.contains(&link.import.specifier));
        for other in passed_on.filter_map(|link| self.graph.modules.get(link.target.as_ref().ok()?)) {
            self.gather(other, names, seen);
        }
    }

    pub fn stand_in(&self, module: &'a Module) -> String {
        let mut names = BTreeSet::new();
        self.gather(module, &mut names, &mut BTreeSet::new());
        let value =
            format!("import {{ load }} from \"{TABLE}\";\nconst value = load({});\n", self.indexes[&module.url]);
        value + wrap::exports(&names, is_own(&module.url)).as_str()
    }
}
