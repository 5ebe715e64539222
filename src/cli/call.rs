//! `plugcell call`.

use clap::Args;
use serde_json::Value;

use super::flags::{Flags, LoadPurpose};
use super::{Verdict, input, print};
use crate::Plugin;
use crate::error::{Error, ErrorCode, Result};

/// Call one of a plugin's tools
///
/// The words after -- are an MCP server's arguments, or any other plugin's input.
#[derive(Args)]
pub(super) struct Call {
    /// A directory, a file, an installed name or an install source
    pub plugin: String,
    /// The tool's name
    tool: String,
    /// JSON, @file, - for standard input, key=value or --key value pairs, or bare text
    #[arg(allow_hyphen_values = true)]
    pub input: Vec<String>,
}

/// Of the plugins that one source gave, the first that `offers` what was requested, or else the last.
pub(super) fn find_owner(plugins: &[Plugin], offers: impl Fn(&crate::Catalog) -> bool) -> Result<&Plugin> {
    let found = plugins.iter().find(|plugin| offers(&plugin.catalog())).or(plugins.last());
    found.ok_or_else(|| Error::new(ErrorCode::NotFound, "the list has no plugins"))
}

impl Call {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let (words, is_file) = input::read(self.input, flags.limits().message_size)?;
        let verdict = flags.with_plugins(std::slice::from_ref(&self.plugin), LoadPurpose::Call, async |_, plugins| {
            let plugin = find_owner(&plugins, |catalog| catalog.tool(&self.tool).is_some())?;
            let input = match plugin.catalog().tool(&self.tool) {
                Some(tool) => input::parse(&words, is_file, &tool.input_schema)?,
                None => Value::Null,
            };
            print::result(plugin.call(&self.tool, input).on_progress(print::progress).await, flags.json)
        });
        verdict.await
    }
}
