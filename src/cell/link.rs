//! A cell's way to the host, from any of its threads.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::confine::raw;
use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;
use crate::transport::body;
use crate::transport::frame::{Encoded, Frame, Kind};
use crate::transport::stream::Transport;

/// Requests with ids from here up are Rust's own. JavaScript has the rest.
const FIRST_ID: u32 = 1 << 31;

pub(super) struct Link {
    pub line: Transport,
    limit: usize,
    /// Whether this is a child that `process.execPath` started, which has no host at the other end.
    is_detached: bool,
    writing: Mutex<()>,
    waiters: Mutex<HashMap<u32, oneshot::Sender<Frame>>>,
    requests: AtomicU32,
    /// How many of the host's requests have been answered.
    pub answered: AtomicU32,
}

impl Link {
    pub fn new(line: Transport, limit: usize) -> Self {
        let (requests, answered) = Default::default();
        Self {
            line,
            limit,
            is_detached: false,
            writing: Mutex::default(),
            waiters: Mutex::default(),
            requests,
            answered,
        }
    }

    /// A link on which every request fails.
    pub fn create_detached() -> io::Result<Self> {
        Ok(Self { is_detached: true, ..Self::new(Transport::pair()?.0, 0) })
    }

    /// Sends a frame, and waits while the host is behind. A frame over the limit is refused.
    pub fn write(&self, frame: &Encoded) -> Result<(), String> {
        if self.is_detached {
            return Err("a child process cannot reach the host".to_owned());
        }
        if frame.len() > self.limit {
            return Err(format!(
                "the value is {}, over the limit of {}",
                format_size(frame.len()),
                format_size(self.limit)
            ));
        }
        let _writing = self.writing.lock();
        for mut rest in frame.pieces() {
            while !rest.is_empty() {
                match self.line.send(rest) {
                    Ok(count) => rest = &rest[count..],
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(_) => raw::exit(0),
                }
            }
        }
        Ok(())
    }

    pub fn notify(&self, method: &str, params: &Value) {
        if self.is_detached {
            return super::child::handle_notice(method, params);
        }
        let _ = self.write(&body::encode(Kind::Notice, 0, method, params));
    }

    pub async fn request<T: DeserializeOwned>(&self, method: &str, params: &Value) -> Result<T> {
        let failed = |cause: &dyn std::fmt::Display| Error::new(ErrorCode::LoadFailed, format!("{method}: {cause}"));
        let id = FIRST_ID | self.requests.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = oneshot::channel();
        self.waiters.lock().insert(id, sender);
        self.write(&body::encode(Kind::Request, id, method, params)).map_err(|cause| failed(&cause))?;
        let frame = reply.await.map_err(|cause| failed(&cause))?;
        match frame.kind {
            Kind::Reply => body::decode(&frame).map_err(|cause| failed(&cause)),
            _ => Err(body::decode(&frame).map_err(|cause| failed(&cause))?),
        }
    }

    /// Sends a request whose answer nobody needs.
    pub fn post(&self, method: &str, params: &Value) {
        let id = FIRST_ID | self.requests.fetch_add(1, Ordering::Relaxed);
        let _ = self.write(&body::encode(Kind::Request, id, method, params));
    }

    /// Keeps a frame that answers one of Rust's requests, and gives back any other.
    pub fn claim(&self, frame: Frame) -> Option<Frame> {
        if frame.id < FIRST_ID || !matches!(frame.kind, Kind::Reply | Kind::Failure) {
            return Some(frame);
        }
        let _ = self.waiters.lock().remove(&frame.id)?.send(frame);
        None
    }
}
