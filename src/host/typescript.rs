//! Generates the TypeScript declarations of the wire types, and checks that the committed copies are current.

use std::path::Path;
use std::{env, fs};

use serde_json::Value;
use ts_rs::{Config, TS};

use super::launcher::Setup;
use super::registry::surroundings::{Peer, Surroundings};
use super::{Approval, Audit, Description, Event, PromptSection, Skill, Status, Tick, ToolCall};
use crate::dialect::clarkos::{AgentState, Counters};
use crate::error::{ErrorCode, Failure};
use crate::grants::Permission;
use crate::llm::{LlmMessage, LlmReply, LlmRequest};
use crate::manifest::{Panel, Setting};
use crate::protocol::Dialect;
use crate::protocol::catalog::{Catalog, Command, Declaration, Parameter, Provider, Tool};
use crate::protocol::log::{Level, LogRecord};
use crate::protocol::output::Progress;
use crate::storage::{MemoryEntry, MemoryOrder, MemoryQuery};

/// The client is published as a package of its own, so it cannot import the runtime's copy.
const OUTPUT_PATHS: [&str; 2] = ["js/runtime/generated.ts", "clients/typescript/src/generated.ts"];

const HEADER: &str = "\
// Generated from the Rust types by src/host/typescript.rs. Do not edit.
// To regenerate: UPDATE_GENERATED=1 cargo test --release --lib typescript
// biome-ignore-all format: ts-rs formats this file.
";

fn render_type<T: TS>() -> String {
    let config = Config::new().with_large_int("number");
    let declaration = format!("\n{}export {}", T::docs().unwrap_or_default(), T::decl(&config));
    // Puts each doc comment on the line of its item.
    let declaration = declaration.replace("/**\n *", "/**").replace("\n */\n", " */ ");
    declaration.lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

fn render_module() -> String {
    [
        HEADER.to_owned(),
        render_type::<Value>(),
        render_type::<ErrorCode>(),
        render_type::<Failure>(),
        render_type::<Permission>(),
        render_type::<Dialect>(),
        render_type::<Tool>(),
        render_type::<Parameter>(),
        render_type::<Command>(),
        render_type::<Provider>(),
        render_type::<Catalog>(),
        render_type::<Declaration>(),
        render_type::<Progress>(),
        render_type::<Level>(),
        render_type::<LogRecord>(),
        render_type::<Setting>(),
        render_type::<Panel>(),
        render_type::<AgentState>(),
        render_type::<Counters>(),
        render_type::<LlmMessage>(),
        render_type::<LlmRequest>(),
        render_type::<LlmReply>(),
        render_type::<MemoryEntry>(),
        render_type::<MemoryOrder>(),
        render_type::<MemoryQuery>(),
        render_type::<Audit>(),
        render_type::<Event>(),
        render_type::<Peer>(),
        render_type::<Surroundings>(),
        render_type::<ToolCall>(),
        render_type::<Approval>(),
        render_type::<Tick>(),
        render_type::<PromptSection>(),
        render_type::<Skill>(),
        render_type::<Description>(),
        render_type::<Status>(),
        render_type::<Setup<'static>>(),
    ]
    .concat()
}

#[test]
fn the_generated_typescript_is_current() {
    let expected = render_module();
    for relative_path in OUTPUT_PATHS {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(relative_path);
        // Writing an unchanged file in js/ would rebuild the snapshot.
        if fs::read_to_string(&path).is_ok_and(|actual| actual == expected) {
            continue;
        }
        let should_update = env::var("UPDATE_GENERATED").is_ok_and(|value| value == "1");
        assert!(should_update, "{relative_path} is stale: run this test with UPDATE_GENERATED=1");
        fs::write(&path, &expected).unwrap();
    }
}
