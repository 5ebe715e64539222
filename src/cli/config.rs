//! `plugcell config`.

use clap::Args;
use serde_json::Value;

use super::flags::{Flags, parse_setting};
use super::installer::with_installer;
use super::{Verdict, input, print};
use crate::Setting;
use crate::error::{Error, Result};
use crate::install::select::locate_plugin;
use crate::install::{needs_start_to_configure, store_settings};
use crate::json::Object;
use crate::storage::Storage;
use crate::storage::settings::{mask_settings, type_value, validate_value};
use crate::store::Located;

/// Show or change a plugin's settings
#[derive(Args)]
pub(super) struct Config {
    /// A directory, a file, an installed name or an install source
    plugin: String,
    /// A KEY to show, or settings to store: KEY=VALUE, or KEY=env:NAME. A dot in a key nests it
    #[arg(value_name = "SETTING")]
    words: Vec<String>,
    /// Remove a setting
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
    /// Show secrets as they are
    #[arg(long)]
    reveal: bool,
}

impl Config {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let store = flags.store()?;
        let Located { key, package, .. } = locate_plugin(&store, &self.plugin).await?;
        let (storage, described) = (Storage::new(&store), &package.manifest.settings);
        let (shown_key, assignments) = match &self.words[..] {
            [lone] if !lone.contains('=') => (Some(lone), &[][..]),
            all => (None, all),
        };

        let changes = self.parse_changes(assignments, storage.config.load(&key).await?, described)?;
        if !changes.is_empty() && needs_start_to_configure(&store, &key) {
            with_installer(flags, async |installer| installer.configure(&key, changes).await).await?;
        } else {
            store_settings(&store, &storage, &key, &changes).await?;
        }

        let mut values = package.manifest.defaults.clone();
        values.extend(storage.config.load(&key).await?);
        let values = if self.reveal { values } else { mask_settings(values, described) };
        match shown_key {
            Some(setting) => match find_setting(&values, setting) {
                Some(Value::String(text)) if !flags.json => print::line(text),
                Some(value) => print::json(value),
                None => {
                    return Err(Error::unknown(&self.plugin, "setting", setting, values.keys().map(String::as_str)));
                }
            },
            None if flags.json => print::json(&values.into()),
            None => print_settings(&values, described),
        }
        Ok(Verdict::Success)
    }

    /// The new value of each top-level setting that changes, or null for one that goes.
    fn parse_changes(&self, assignments: &[String], stored: Object, described: &[Setting]) -> Result<Object> {
        let mut values = stored.clone();
        let is_whole = |key: &str| stored.contains_key(key) || described.iter().any(|setting| setting.key == key);
        for assignment in assignments {
            let (key, value) = parse_setting(assignment)?;
            let value = validate_value(described, &key, type_value(described, &key, &value))?;
            if is_whole(&key) { drop(values.insert(key, value)) } else { input::insert_at(&mut values, &key, value) }
        }
        for key in &self.unset {
            match key.rsplit_once('.').filter(|_| !is_whole(key)) {
                Some((path, last)) => {
                    let parent =
                        path.split('.').try_fold(&mut values, |object, key| object.get_mut(key)?.as_object_mut());
                    parent.and_then(|parent| parent.shift_remove(last))
                }
                None => values.insert(key.clone(), Value::Null),
            };
        }
        values.retain(|key, value| stored.get(key).unwrap_or(&Value::Null) != value);
        Ok(values)
    }
}

fn find_setting<'a>(values: &'a Object, key: &str) -> Option<&'a Value> {
    let nested = || key.split_once('.').and_then(|(first, rest)| find_setting(values.get(first)?.as_object()?, rest));
    values.get(key).or_else(nested)
}

fn print_settings(values: &Object, described: &[Setting]) {
    values.iter().for_each(|(key, value)| print::line(&format!("{key} = {value}")));
    for setting in described.iter().filter(|setting| !values.contains_key(&setting.key)) {
        print::line(&format!("{} is not set ({}: {})", setting.key, setting.kind, setting.label));
    }
}
