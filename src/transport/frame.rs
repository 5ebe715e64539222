//! Frames on a cell's channel.
//!
//! ```text
//! u32 length of the rest | u8 kind | u32 id | parts, each a u32 length and its bytes
//! ```
//!
//! The parts are the method, the JSON body, and the long strings that travel beside it.

use bytes::{Buf, Bytes, BytesMut};

/// What a frame is. `js/runtime/wire.ts` has the same numbers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Kind {
    Request = 0,
    /// A request that needs no reply.
    Notice = 1,
    Reply = 2,
    Failure = 3,
    /// The sender no longer wants the reply to its request.
    Cancel = 4,
    /// A report on a request that is still being served.
    Progress = 5,
}

impl TryFrom<u8> for Kind {
    type Error = Malformed;

    fn try_from(number: u8) -> Result<Self, Malformed> {
        let kinds = [Self::Request, Self::Notice, Self::Reply, Self::Failure, Self::Cancel, Self::Progress];
        kinds.get(usize::from(number)).copied().ok_or(Malformed::Kind(number))
    }
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("a message of {0} bytes, which is over the limit")]
    TooLarge(usize),
    #[error("a message of the unknown kind {0}")]
    Kind(u8),
    #[error("a message that is cut short")]
    Truncated,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Frame {
    pub kind: Kind,
    pub id: u32,
    pub method: Bytes,
    pub json: Bytes,
    pub texts: Vec<Bytes>,
}

impl Frame {
    pub fn size(&self) -> usize {
        self.json.len() + self.texts.iter().map(Bytes::len).sum::<usize>()
    }
}

/// Builds one frame in place.
pub(crate) struct FrameWriter(Vec<u8>);

impl FrameWriter {
    pub fn new(kind: Kind, id: u32, method: &str) -> Self {
        let mut bytes = Vec::with_capacity(256);
        bytes.extend([0, 0, 0, 0, kind as u8]);
        bytes.extend(id.to_le_bytes());
        let mut writer = Self(bytes);
        writer.text(method);
        writer
    }

    /// Adds the part that `write` appends.
    pub fn part<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.0.len();
        self.0.extend([0; 4]);
        let result = write(&mut self.0);
        let length = length_prefix(self.0.len() - start - 4);
        self.0[start..start + 4].copy_from_slice(&length);
        result
    }

    pub fn text(&mut self, text: &str) {
        self.part(|bytes| bytes.extend_from_slice(text.as_bytes()));
    }

    /// Ends the frame with these long strings, which are not copied.
    pub fn finish(mut self, texts: Vec<&str>) -> Encoded<'_> {
        let texts: Vec<_> = texts.into_iter().map(|text| (length_prefix(text.len()), text)).collect();
        let length = self.0.len() + texts.iter().map(|(_, text)| 4 + text.len()).sum::<usize>();
        self.0[..4].copy_from_slice(&length_prefix(length - 4));
        Encoded { head: self.0, texts, length }
    }
}

fn length_prefix(length: usize) -> [u8; 4] {
    u32::try_from(length).unwrap_or(u32::MAX).to_le_bytes()
}

/// A frame ready to be sent.
pub(crate) struct Encoded<'a> {
    head: Vec<u8>,
    texts: Vec<([u8; 4], &'a str)>,
    length: usize,
}

impl Encoded<'_> {
    pub fn len(&self) -> usize {
        self.length
    }

    /// Its bytes, in order.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let texts = self.texts.iter().flat_map(|(length, text)| [&length[..], text.as_bytes()]);
        std::iter::once(&self.head[..]).chain(texts)
    }
}

/// Cuts a stream of untrusted bytes into frames.
pub(crate) struct Decoder {
    buffer: BytesMut,
    limit: usize,
}

impl Decoder {
    pub fn new(limit: usize) -> Self {
        Self { buffer: BytesMut::new(), limit }
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    fn announced(&self) -> Option<usize> {
        self.buffer.first_chunk().map(|length| u32::from_le_bytes(*length) as usize)
    }

    /// The buffer to append to, with room for at least the rest of the current frame.
    pub fn room(&mut self) -> &mut BytesMut {
        let missing =
            self.announced().map_or(0, |length| (length.min(self.limit) + 4).saturating_sub(self.buffer.len()));
        if self.buffer.capacity() - self.buffer.len() < missing.max(256) {
            self.buffer.reserve(missing.max(4096));
        }
        &mut self.buffer
    }

    pub fn next(&mut self) -> Result<Option<Frame>, Malformed> {
        let Some(length) = self.announced() else { return Ok(None) };
        if length > self.limit {
            return Err(Malformed::TooLarge(length));
        }
        if self.buffer.len() < length + 4 {
            return Ok(None);
        }
        let mut rest = self.buffer.split_to(length + 4).freeze().slice(4..);
        if length > 1 << 16 {
            // An idle cell should not keep the buffer of its largest message.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        let kind = rest.try_get_u8().map_err(|_| Malformed::Truncated)?.try_into()?;
        let id = rest.try_get_u32_le().map_err(|_| Malformed::Truncated)?;
        let (method, json) = (take_part(&mut rest)?, take_part(&mut rest)?);
        let texts =
            std::iter::from_fn(|| (!rest.is_empty()).then(|| take_part(&mut rest))).collect::<Result<_, _>>()?;
        Ok(Some(Frame { kind, id, method, json, texts }))
    }
}

fn take_part(rest: &mut Bytes) -> Result<Bytes, Malformed> {
    let length = rest.try_get_u32_le().map_err(|_| Malformed::Truncated)? as usize;
    if length > rest.len() { Err(Malformed::Truncated) } else { Ok(rest.split_to(length)) }
}
