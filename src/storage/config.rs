//! Plugins' settings, kept under `plugins.<key>` in CortexPrism's `config.json`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use async_trait::async_trait;
use jsonc_parser::cst::{CstInputValue, CstRootNode};
use serde_json::{Map, Value};
use tokio::sync::Mutex;

use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::json::{self, Object};
use crate::store::files::{self, FileIdentity, LOCK_TIMEOUT};

/// Keeps each plugin's settings. `plugin` is its key: its name if it is installed, and else its
/// name with a hash of its path.
#[async_trait]
pub trait Config: Send + Sync + 'static {
    /// All of a plugin's settings.
    async fn load(&self, plugin: &str) -> Result<Map<String, Value>>;

    /// Stores one setting, or with `None` removes it.
    async fn set(&self, plugin: &str, key: &str, value: Option<Value>) -> Result<()>;
}

/// Parses the file once for each change, and edits it so that comments, layout and other programs' keys survive.
pub(super) struct FileConfig {
    path: PathBuf,
    cache: Arc<Mutex<ConfigCache>>,
}

#[derive(Default)]
struct ConfigCache {
    /// The file's identity, if that proves its contents. After a recent change, `text` is compared instead.
    identity: Option<FileIdentity>,
    text: String,
    root: Object,
}

impl ConfigCache {
    fn refresh(&mut self, path: &Path, identity: FileIdentity) -> Result<()> {
        // Evaluated before the read, so that a write after the read cannot have this identity.
        let identity = Some(identity).filter(FileIdentity::is_stable);
        let text = read_text(path)?;
        if text != self.text {
            self.root = json::parse_object(&text, path).map_err(|error| error.with_code(ErrorCode::Storage))?;
            self.text = text;
            // A copy that a killed writer left behind would keep removed secrets on disk.
            files::remove_leftovers(path);
        }
        self.identity = identity;
        Ok(())
    }
}

impl FileConfig {
    pub fn new(path: PathBuf) -> Self {
        Self { path, cache: Arc::default() }
    }
}

#[async_trait]
impl Config for FileConfig {
    async fn load(&self, plugin: &str) -> Result<Map<String, Value>> {
        let Some(identity) = FileIdentity::read(&self.path).at(&self.path)? else { return Ok(Map::new()) };
        let locked = tokio::time::timeout(LOCK_TIMEOUT, Arc::clone(&self.cache).lock_owned()).await;
        let mut cache = locked.at(&self.path)?;
        if cache.identity != Some(identity) {
            let path = self.path.clone();
            cache = files::run_blocking(move || cache.refresh(&path, identity).map(|()| cache)).await?;
        }
        match cache.root.get("plugins").and_then(|plugins| plugins.get(plugin)) {
            Some(Value::Object(settings)) => Ok(settings.clone()),
            None | Some(Value::Null) => Ok(Map::new()),
            Some(_) => Err(create_shape_error(&self.path, plugin)),
        }
    }

    async fn set(&self, plugin: &str, key: &str, value: Option<Value>) -> Result<()> {
        let (path, plugin, key) = (self.path.clone(), plugin.to_owned(), key.to_owned());
        files::run_blocking(move || write_setting(&path, &plugin, &key, value)).await
    }
}

fn write_setting(path: &Path, plugin: &str, key: &str, value: Option<Value>) -> Result<()> {
    let _lock = files::lock(path)?;
    let text = read_text(path)?;
    let body = json::strip_bom(&text);
    let root = CstRootNode::parse(body, &json::options()).at(path)?;
    let plugins = root.object_value_or_create().and_then(|object| object.object_value_or_create("plugins"));
    let settings = plugins.and_then(|plugins| plugins.object_value_or_create(plugin));
    let settings = settings.ok_or_else(|| create_shape_error(path, plugin))?;
    // The editor writes a number's text verbatim, which suits any JSON value and keeps it on one line.
    match (settings.get(key), value.map(|value| CstInputValue::Number(value.to_string()))) {
        (Some(property), Some(value)) => property.set_value(value),
        (None, Some(value)) => drop(settings.append(key, value)),
        (Some(property), None) => property.remove(),
        (None, None) => return Ok(()),
    }
    files::replace(path, format!("{}{root}", &text[..text.len() - body.len()]).as_bytes())
}

/// A missing or blank file reads as an empty object.
fn read_text(path: &Path) -> Result<String> {
    match fs::read_to_string(path) {
        Ok(text) if !text.trim().is_empty() => Ok(text),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::storage(path, error)),
        _ => Ok("{}\n".to_owned()),
    }
}

fn create_shape_error(path: &Path, plugin: &str) -> Error {
    Error::storage(path, format!("\"plugins\" and its \"{plugin}\" must be objects"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn load_sees_every_rewrite_of_the_same_size_and_inode() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("config.json");
        let config = FileConfig::new(path.clone());
        for number in 100..300 {
            fs::write(&path, format!(r#"{{ "plugins": {{ "p": {{ "n": {number} }} }} }}"#)).unwrap();
            assert_eq!(config.load("p").await.unwrap()["n"], number);
        }
        fs::write(&path, "{").unwrap();
        assert_eq!(config.load("p").await.unwrap_err().code, ErrorCode::Storage);
        fs::remove_file(&path).unwrap();
        assert!(config.load("p").await.unwrap().is_empty());
    }
}
