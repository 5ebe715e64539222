//! `plugcell memory`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::flags::Flags;
use super::{Verdict, print};
use crate::error::{Error, ErrorCode, Result};
use crate::storage::{MemoryEntry, MemoryQuery, Storage};

/// Fill and query the memory that plugins see
#[derive(Args)]
pub(super) struct Memory {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Remember something
    Add {
        /// The text, or - for one entry from each line of standard input
        #[arg(required = true)]
        text: Vec<String>,
        /// episodic, semantic, or any other
        #[arg(long = "type", value_name = "TYPE", default_value = "semantic")]
        kind: String,
        /// A label to filter by
        #[arg(long = "tag", value_name = "TAG")]
        tags: Vec<String>,
    },
    /// Find the entries that best match some words
    Search {
        /// The words
        #[arg(required = true)]
        words: Vec<String>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Show the newest entries
    List(Filter),
    /// Forget an entry
    Remove {
        /// Its id
        id: String,
    },
}

#[derive(Args)]
struct Filter {
    /// Only entries of this type
    #[arg(long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Only entries with this tag
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// How many at most
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: u32,
}

impl Filter {
    fn query(self, text: Option<String>) -> MemoryQuery {
        MemoryQuery { text, types: self.types, tags: self.tags, limit: self.limit, ..MemoryQuery::default() }
    }
}

impl Memory {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let memory = Storage::new(&flags.store()?).memory;
        let entries = match self.action {
            Action::Search { words, filter } => memory.find(filter.query(Some(words.join(" ")))).await?,
            Action::List(filter) => memory.find(filter.query(None)).await?,
            Action::Add { text, kind, tags } => {
                let texts = match text.join(" ") {
                    text if text == "-" => read_stdin_lines()?,
                    text => vec![text],
                };
                let entry =
                    |text| MemoryEntry { text, kind: kind.clone(), tags: tags.clone(), ..MemoryEntry::default() };
                memory.put_all(texts.into_iter().map(entry).collect()).await?
            }
            Action::Remove { id } => {
                let entry = memory.get(&id).await?;
                let entry =
                    entry.ok_or_else(|| Error::new(ErrorCode::NotFound, format!("no memory has the id \"{id}\"")))?;
                memory.delete(&id).await?;
                vec![entry]
            }
        };
        if flags.json {
            print::json(&json!(entries));
        } else if !entries.is_empty() {
            print::line(
                &entries
                    .iter()
                    .map(|entry| format!("{}  {:8}  {}\n", entry.id, entry.kind, entry.text))
                    .collect::<String>(),
            );
        }
        Ok(Verdict::Success)
    }
}

fn read_stdin_lines() -> Result<Vec<String>> {
    let text = std::io::read_to_string(std::io::stdin()).map_err(|cause| Error::new(ErrorCode::InvalidInput, cause))?;
    Ok(crate::json::strip_bom(&text).lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect())
}
