//! Installs, updates and removes plugins, and keeps a running host consistent with the store.
//!
//! ```no_run
//! # async fn example(host: plugcell::Host) -> plugcell::Result<()> {
//! use plugcell::install::Installer;
//!
//! let installer = Installer::new(&host);
//! let outcome = installer.install("npm:weather-plugin@^1").accept_all().config("units", "metric").await?;
//! let plugin = host.load(&outcome.name).await?;
//! # Ok(())
//! # }
//! ```

mod changes;
mod claim;
mod consent;
pub(crate) mod fetch;
pub(crate) mod follow;
mod import;
mod installer;
mod lifecycle;
mod list;
mod monitor;
mod outcome;
pub(crate) mod permissions;
mod remove;
mod request;
pub(crate) mod select;
mod server;
pub(crate) mod suggest;
mod transaction;

pub use self::changes::ToolChange;
pub use self::import::{EntryStatus, Import, ImportedEntry, ImportedFile, Replacement};
pub use self::installer::Installer;
pub(crate) use self::lifecycle::{needs_start_to_configure, store_settings};
pub(crate) use self::list::list_installed;
pub use self::list::{InstalledDetails, InstalledPlugin};
pub use self::outcome::{InstallEvent, InstallOutcome, InstallStatus, RemoveOutcome, SignatureStatus};
pub use self::remove::Remove;
pub use self::request::Install;
