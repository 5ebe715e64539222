//! What the host does for plugins. Each service is a trait, with one embedded default that an
//! embedder can replace through [`HostBuilder`](crate::HostBuilder).

pub use async_trait::async_trait;

pub use crate::llm::{Llm, LlmMessage, LlmReply, LlmRequest, OnChunk, OpenAi};
pub use crate::protocol::log::{Level, Log, LogRecord};
pub use crate::storage::{Config, Memory, MemoryEntry, MemoryOrder, MemoryQuery, SqliteMemory, State};
