//! Sessions of V8's inspector, carried over the wire. `src/host/debug.rs` has the other half.
//!
//! A breakpoint stops the cell's own thread, so from the first session on another reads the
//! socket. Each session is one request: V8's messages are its progress, and its end is the reply.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc;
use std::task::Waker;

use base64::Engine;
use deno_core::futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use deno_core::futures::executor::block_on_stream;
use deno_core::{InspectorMsg, InspectorSessionChannels, InspectorSessionKind, InspectorSessionProxy};
use serde_json::{Value, json};
use url::Url;

use super::Cell;
use super::events::Inbox;
use crate::protocol::DEBUGGER_METHOD;
use crate::transport::body;
use crate::transport::frame::{Frame, Kind};

/// A thread's stack counts against the memory limit.
fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().stack_size(1 << 20).spawn(work).map(drop)
}

struct Sessions {
    cell: &'static Cell,
    inspector: UnboundedSender<InspectorSessionProxy>,
    open: HashMap<u32, UnboundedSender<String>>,
}

impl Sessions {
    /// A request opens a session. A notice has a message for one, or null to close it.
    fn handle(&mut self, frame: &Frame) -> io::Result<()> {
        let (cell, id) = (self.cell, frame.id);
        if frame.kind == Kind::Request {
            let ((tx, from_v8), (to_v8, rx)) = (unbounded(), unbounded());
            let kind = InspectorSessionKind::NonBlocking { wait_for_disconnect: false };
            let _ = self
                .inspector
                .unbounded_send(InspectorSessionProxy { channels: InspectorSessionChannels::Regular { tx, rx }, kind });
            self.open.insert(id, to_v8);
            return spawn(move || forward(cell, id, from_v8));
        }
        match (body::decode::<Option<String>>(frame)?, self.open.get(&id)) {
            (Some(message), Some(session)) => drop(session.unbounded_send(message)),
            _ => drop(self.open.remove(&id)),
        }
        Ok(())
    }
}

/// Modules are compiled without their source maps, so a script's is added when V8 announces it.
fn add_source_map(cell: &Cell, message: &str) -> Option<String> {
    let mut event: Value =
        message.starts_with(r#"{"method":"Debugger.scriptParsed""#).then(|| serde_json::from_str(message))?.ok()?;
    let url = Url::parse(event["params"]["url"].as_str()?).ok()?;
    let mut map: Value = serde_json::from_str(&cell.modules.get_source_map(url.as_str())?).ok()?;
    map["sourcesContent"] = json!([cell.read_text(&url).ok()]);
    let encoded = base64::engine::general_purpose::STANDARD.encode(map.to_string());
    event["params"]["sourceMapURL"] = format!("data:application/json;base64,{encoded}").into();
    Some(event.to_string())
}

fn forward(cell: &Cell, id: u32, from_v8: UnboundedReceiver<InspectorMsg>) {
    let send = |kind, body: Value| drop(cell.link.write(&body::encode(kind, id, "", &body)));
    for InspectorMsg { content, .. } in block_on_stream(from_v8) {
        send(Kind::Progress, json!({ "type": "chunk", "text": add_source_map(cell, &content).unwrap_or(content) }));
    }
    send(Kind::Reply, Value::Null);
}

/// Takes over the socket, from the frame that opens the first session. Gives the frames that are not the debugger's.
pub(super) fn relay(
    cell: &'static Cell,
    inspector: UnboundedSender<InspectorSessionProxy>,
    (first, mut inbox): (Frame, Inbox),
    main: Waker,
) -> io::Result<mpsc::Receiver<Frame>> {
    let (others, relayed) = mpsc::channel();
    let mut sessions = Sessions { cell, inspector, open: HashMap::new() };
    sessions.handle(&first)?;
    let mut pass_on = move || -> io::Result<()> {
        loop {
            match inbox.wait(&cell.link.line)? {
                frame if frame.method == DEBUGGER_METHOD => sessions.handle(&frame)?,
                frame => others.send(frame).map(|()| main.wake_by_ref()).map_err(io::Error::other)?,
            }
        }
    };
    // The cell's own thread may be at a breakpoint when the host goes.
    spawn(move || {
        super::finish(
            pass_on().or_else(|error| if error.kind() == io::ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) }),
        )
    })?;
    Ok(relayed)
}
