//! The messages between the host and a cell, and between the host and the template.

pub(crate) mod body;
pub(crate) mod control;
pub(crate) mod frame;
pub(crate) mod spin;
pub(crate) mod stream;
#[cfg(test)]
mod tests;
