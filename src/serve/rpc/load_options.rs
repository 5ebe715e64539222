//! The options that a client gives for one plugin.

use serde_json::{Map, Value};

use super::params::Params;
use crate::error::Result;
use crate::grants::Permission;
use crate::host::Load;
use crate::limits::Limits;
use crate::protocol::Dialect;

const LIMITS: &[&str] = &[
    "callTimeoutMs",
    "loadTimeoutMs",
    "hookTimeoutMs",
    "memory",
    "subprocesses",
    "messageSize",
    "nesting",
    "stateSize",
    "logRate",
    "callsInFlight",
];

type Switch = fn(Load) -> Load;

/// Adds the parameters of `load`, other than its source, to what the operator chose.
pub(super) fn apply_load_options(mut load: Load, mut params: Params, defaults: &Limits) -> Result<Load> {
    load = params.or_default::<Vec<Permission>>("allow")?.into_iter().fold(load, Load::allow);
    load = params.or_default::<Vec<Permission>>("deny")?.into_iter().fold(load, Load::deny);
    load = params.optional::<String>("export")?.into_iter().fold(load, Load::export);
    if let Some(dialect) = params.optional::<String>("dialect")? {
        load = load.dialect(dialect.parse::<Dialect>()?);
    }
    for (key, value) in params.or_default::<Map<String, Value>>("config")? {
        load = load.config(key, value);
    }
    if let Some(given) = params.value("limits") {
        load = load.limits(parse_limits(Params::new("limits", LIMITS, given)?, defaults)?);
    }
    load = params.duration("idleTimeoutMs")?.into_iter().fold(load, Load::idle_timeout);
    let switches: [(&str, Switch); 3] =
        [("acceptAll", Load::accept_all), ("threaded", Load::threaded), ("lazy", Load::lazy)];
    for (name, switch_on) in switches {
        if params.or_default(name)? {
            load = switch_on(load);
        }
    }
    Ok(load)
}

fn parse_limits(mut given: Params, defaults: &Limits) -> Result<Limits> {
    Ok(Limits {
        call_timeout: given.duration("callTimeoutMs")?.unwrap_or(defaults.call_timeout),
        load_timeout: given.duration("loadTimeoutMs")?.unwrap_or(defaults.load_timeout),
        hook_timeout: given.duration("hookTimeoutMs")?.unwrap_or(defaults.hook_timeout),
        memory: given.optional("memory")?.unwrap_or(defaults.memory),
        subprocesses: given.optional("subprocesses")?.unwrap_or(defaults.subprocesses),
        message_size: given.optional("messageSize")?.unwrap_or(defaults.message_size),
        nesting: given.optional("nesting")?.unwrap_or(defaults.nesting).min(Limits::MAX_NESTING),
        state_size: given.optional("stateSize")?.unwrap_or(defaults.state_size),
        log_rate: given.optional("logRate")?.unwrap_or(defaults.log_rate),
        calls_in_flight: given.optional("callsInFlight")?.unwrap_or(defaults.calls_in_flight),
    })
}
