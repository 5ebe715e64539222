//! The two files of a plugin's cache. Any error in using one only costs time.

use std::collections::HashSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::archive::{Index, Segment};
use crate::confine::mapping::FileMapping;

/// Pending records are written once they have this many bytes, which bounds their memory.
const MAX_SEGMENT_SIZE: usize = 2 << 20;
/// Files stop growing at these sizes, and the next cell starts them again.
const MAX_MAPPED_SIZE: u64 = 512 << 20;
const MAX_SEALED_SIZE: u64 = 32 << 20;

/// Opens `path` and returns its size. Fails for a link or a special file, which a plugin could have put there.
fn open_regular_file(path: &Path, options: &mut OpenOptions) -> io::Result<(File, u64)> {
    let file = options.mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    match metadata.is_file() && metadata.nlink() == 1 {
        true => Ok((file, metadata.len())),
        false => Err(io::ErrorKind::InvalidInput.into()),
    }
}

/// What the loader needs before the plugin's code runs, when the host still downloads what it asks for.
///
/// No grant covers the file. The cell opens it before it confines itself, and closes it before any of
/// the plugin's code runs, so neither that code nor a subprocess can change it.
pub(in crate::cell) struct SealedFile {
    file: File,
    build_id: u64,
    contents: Vec<u8>,
    index: Index,
    pending: Segment,
}

impl SealedFile {
    pub(super) fn open(path: &Path, build_id: u64) -> io::Result<Self> {
        let (file, size) = open_regular_file(path, OpenOptions::new().read(true).append(true).create(true))
            .or_else(|_| open_regular_file(path, OpenOptions::new().read(true)))?;
        let mut contents = vec![0; if size < MAX_SEALED_SIZE { size as usize } else { 0 }];
        (&file).read_exact(&mut contents)?;
        let mut index = Index::parse(&contents, build_id);
        index.needs_rewrite |= size >= MAX_SEALED_SIZE;
        Ok(Self { file, build_id, contents, index, pending: Segment::default() })
    }

    pub(super) fn get(&self, key: u64, version: u64) -> Option<Vec<u8>> {
        self.index.get(&self.contents, key, version).map(<[u8]>::to_vec)
    }

    pub(super) fn put(&mut self, key: u64, version: u64, value: &[u8]) {
        self.pending.add(key, version, value);
    }

    pub(super) fn close(mut self) -> io::Result<()> {
        if self.index.needs_rewrite {
            let mut kept = Segment::default();
            for (key, version, value) in self.index.list_records(&self.contents) {
                kept.add(key, version, value);
            }
            self.file.set_len(0)?;
            kept.write_to(&self.file, self.build_id)?;
        }
        self.pending.write_to(&self.file, self.build_id)
    }
}

/// Resolutions, sources and V8's code. The file is mapped at its first use, and only ever appended to
/// or replaced, so V8 can use sources in place. This cell does not see what it adds.
pub(super) struct MappedFile {
    path: PathBuf,
    build_id: u64,
    contents: OnceLock<Option<(FileMapping, Index)>>,
    additions: Mutex<Additions>,
}

#[derive(Default)]
struct Additions {
    pending: Segment,
    /// A hash of the key, version and length of each record that this cell has added.
    record_ids: HashSet<u64>,
    is_unwritable: bool,
}

impl MappedFile {
    pub fn new(path: PathBuf, build_id: u64) -> Self {
        Self { path, build_id, contents: OnceLock::new(), additions: Mutex::default() }
    }

    fn get_contents(&self) -> Option<&(FileMapping, Index)> {
        let load = || match self.map_file() {
            Ok((mapping, index)) if index.needs_rewrite => {
                let _ = self.rewrite(mapping, &index).or_else(|_| fs::remove_file(&self.path));
                Some((mapping, index))
            }
            Ok(contents) => Some(contents),
            Err(error) => {
                if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) {
                    let _ = fs::remove_file(&self.path).or_else(|_| fs::remove_dir(&self.path));
                }
                None
            }
        };
        self.contents.get_or_init(load).as_ref()
    }

    fn map_file(&self) -> io::Result<(FileMapping, Index)> {
        let (file, size) = open_regular_file(&self.path, OpenOptions::new().read(true))?;
        if size >= MAX_MAPPED_SIZE {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mapping = FileMapping::create(&file, size as usize)?;
        Ok((mapping, Index::parse(mapping.as_bytes(), self.build_id)))
    }

    /// Replaces the file with one that has only the records of `index`.
    fn rewrite(&self, mapping: FileMapping, index: &Index) -> io::Result<()> {
        let mut replacement = tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(&self.path))?;
        let mut segment = Segment::default();
        for (key, version, value) in index.list_records(mapping.as_bytes()) {
            segment.add(key, version, value);
            if segment.get_size() >= MAX_SEGMENT_SIZE {
                segment.write_to(replacement.as_file_mut(), self.build_id)?;
            }
        }
        segment.write_to(replacement.as_file_mut(), self.build_id)?;
        replacement.persist(&self.path).map(drop).map_err(|failure| failure.error)
    }

    pub fn get(&self, key: u64, version: u64) -> Option<&'static [u8]> {
        let (mapping, index) = self.get_contents()?;
        index.get(mapping.as_bytes(), key, version)
    }

    pub fn put(&self, key: u64, version: u64, value: &[u8]) {
        let mut additions = self.additions.lock();
        let record_id = key ^ version.rotate_left(1) ^ value.len() as u64;
        if !additions.is_unwritable && additions.record_ids.insert(record_id) {
            additions.pending.add(key, version, value);
        }
        if additions.pending.get_size() >= MAX_SEGMENT_SIZE {
            self.append(&mut additions);
        }
    }

    /// Whether this cell has found or added a record.
    pub fn is_in_use(&self) -> bool {
        let has_records = self.contents.get().and_then(Option::as_ref).is_some_and(|(_, index)| !index.is_empty());
        has_records || !self.additions.lock().record_ids.is_empty()
    }

    /// Writes the pending records.
    pub fn flush(&self) {
        let mut additions = self.additions.lock();
        if additions.pending.get_size() > 0 {
            self.append(&mut additions);
        }
    }

    fn append(&self, additions: &mut Additions) {
        // A damaged file is repaired first.
        self.get_contents();
        let mut segment = std::mem::take(&mut additions.pending);
        additions.is_unwritable = match open_regular_file(&self.path, OpenOptions::new().append(true).create(true)) {
            Ok((file, size)) if size < MAX_MAPPED_SIZE => segment.write_to(&file, self.build_id).is_err(),
            _ => true,
        };
    }

    pub fn release_pages(&self) {
        if let Some(Some((mapping, _))) = self.contents.get() {
            mapping.release_pages();
        }
    }
}
