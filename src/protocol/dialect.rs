//! The names of the plugin ecosystems.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, ErrorCode, Result};

/// One ecosystem's plugin contract.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dialect {
    /// CortexPrism.
    Cortex,
    /// TIMPS.
    Timps,
    /// DeepSeek Harness.
    Dsh,
    /// ClarkOS.
    Clarkos,
    /// Allternit.
    Allternit,
    /// A Model Context Protocol server on standard input and output.
    Mcp,
    /// A test file, whose tests `plugcell test` runs.
    #[doc(hidden)]
    Test,
}

impl FromStr for Dialect {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::deserialize(Value::from(name)).ok().filter(|dialect| *dialect != Self::Test).ok_or_else(|| {
            let message = format!("\"{name}\" is not a dialect: use cortex, timps, dsh, clarkos, allternit or mcp");
            Error::new(ErrorCode::InvalidInput, message)
        })
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
