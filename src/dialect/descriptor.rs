//! The description of one dialect.

use std::path::Path;

use super::package::Package;
use crate::error::Result;
use crate::grants::{Permission, Permissions, Service};
use crate::json::Object;
use crate::manifest::Manifest;
use crate::protocol::Dialect;

/// Everything that the host and the author's commands need to know about one dialect.
pub(crate) struct Descriptor {
    pub dialect: Dialect,
    /// Whether a plugin can register a guard after its activation.
    pub registers_guards_dynamically: bool,
    /// What `plugcell new` writes.
    pub template: Template,
    /// Services that its plugins use without declaring them.
    pub(super) implied_services: &'static [Service],
    /// Environment variables that are set to a plugin's data directory.
    pub(super) data_variables: &'static [&'static str],
    /// Files in a plugin's root, besides the common ones, that affect how it loads.
    pub(super) watched_files: &'static [&'static str],
    /// The manifest member that names a plugin. If it is absent, `name` does.
    pub(super) name_key: &'static str,
    /// Whether `package.json` is ignored when the manifest names an entry point.
    pub(super) has_standalone_manifest: bool,
    /// Whether a manifest with no `dialect` member belongs to this dialect.
    pub(super) matches_manifest: fn(&Object) -> bool,
    /// Completes the manifest from a package's root and `package.json`. It is called for every package.
    pub(super) read_package: fn(&Path, &Object, &mut Manifest) -> Result<()>,
    /// Reads a file that lists plugins, or returns `None` if the path is not this dialect's list.
    pub(super) read_list: fn(&Path) -> Result<Option<Vec<Package>>>,
}

/// The dialect-specific files of a new plugin.
pub(crate) struct Template {
    /// Each file's relative path and contents.
    pub files: &'static [(&'static str, &'static str)],
    /// The SDK's type declarations.
    pub sdk_types: &'static [&'static str],
    /// The package whose `declare module` block must enclose `sdk_types`, unless they have their own.
    pub sdk_package: Option<&'static str>,
}

impl Descriptor {
    /// A descriptor with default values, for struct update syntax.
    pub(super) const fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            registers_guards_dynamically: false,
            template: Template { files: &[], sdk_types: &[], sdk_package: None },
            implied_services: &[],
            data_variables: &[],
            watched_files: &[],
            name_key: "name",
            has_standalone_manifest: false,
            matches_manifest: |_| false,
            read_package: |_, _, _| Ok(()),
            read_list: |_| Ok(None),
        }
    }

    /// The permissions that each of its plugins requests implicitly.
    pub fn implied_permissions(&self) -> Permissions {
        self.implied_services.iter().copied().map(Permission::Service).collect()
    }
}

/// Embeds files of `templates/$directory`, as the value of [`Template::files`].
macro_rules! include_template_files {
    ($directory:literal: $($file:literal),*) => {
        &[$(($file, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/templates/", $directory, "/", $file)))),*]
    };
}
pub(super) use include_template_files;
