//! The methods that change the store: each is one call of an [`Installer`].

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::params::Params;
use crate::error::Result;
use crate::grants::{Permission, Permissions};
use crate::host::Host;
use crate::install::{Install, Installer};

/// Runs `install`, `update`, `remove`, `enable`, `disable` or `installed`. `prompt` is asked for
/// consent unless `accepts_all` or the parameter `acceptAll` is true.
pub(super) async fn call_store_method(
    host: &Host,
    mut params: Params,
    accepts_all: bool,
    prompt: impl Fn(&str, &Permissions) -> bool + Send + Sync + 'static,
) -> Result<Value> {
    let installer = Installer::new(host);
    let install = match params.owner {
        "install" => {
            let install = installer.install(params.required::<String>("source")?);
            let install = params.optional::<String>("name")?.into_iter().fold(install, Install::name);
            if params.or_default("replace")? { install.replace() } else { install }
        }
        "update" => {
            let update = installer.update(params.required::<String>("name")?);
            if params.or_default("check")? { update.check_only() } else { update }
        }
        "remove" => {
            let remove = installer.remove(params.required::<String>("name")?);
            let remove = if params.or_default("purge")? { remove.purge() } else { remove };
            let remove = if params.or_default("force")? { remove.force() } else { remove };
            return Ok(json!(remove.await?));
        }
        "enable" => return installer.enable(&params.required::<String>("name")?).await.map(|()| Value::Null),
        "disable" => return installer.disable(&params.required::<String>("name")?).await.map(|()| Value::Null),
        _ => return Ok(json!(installer.list()?)),
    };
    let is_accepted = params.or_default::<bool>("acceptAll")? || accepts_all;
    let install = if is_accepted { install.accept_all() } else { install.ask(prompt) };
    Ok(json!(apply_install_options(install, params)?.await?))
}

fn apply_install_options(mut install: Install, mut params: Params) -> Result<Install> {
    install = params.or_default::<Vec<Permission>>("allow")?.into_iter().fold(install, Install::allow);
    install = params.or_default::<Vec<Permission>>("deny")?.into_iter().fold(install, Install::deny);
    let settings = params.or_default::<Map<String, Value>>("config")?;
    install = settings.into_iter().fold(install, |install, (key, value)| install.config(key, value));
    install = params.optional::<Vec<String>>("args")?.into_iter().fold(install, Install::args);
    let variables = params.or_default::<BTreeMap<String, String>>("env")?;
    Ok(variables.into_iter().fold(install, |install, (name, value)| install.env(name, value)))
}
