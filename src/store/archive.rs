//! Unpacks tar and zip archives from untrusted sources.

use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, BufReader, Cursor, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use serde_json::Value;
use tar::EntryType;

use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;

/// Source code shrinks to about a fifth. An archive that grows more than this is a decompression bomb.
const MAX_GROWTH: usize = 100;
/// What even the smallest archive may grow to, and what not even the largest may pass.
const SIZE_BOUNDS: (usize, usize) = (32 << 20, 1 << 30);
const MAX_ENTRIES: usize = 100_000;
/// What a tar archive may spend on one entry's headers and padding.
const TAR_OVERHEAD: usize = 1024;
/// How much is decompressed, and how much is written, at a time.
const BUFFER_SIZE: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Format {
    Zip,
    Tar,
    GzippedTar,
}

impl Format {
    /// By the first bytes, since names and content types are often wrong.
    pub fn detect(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Self::Zip),
            [0x1f, 0x8b, ..] => Some(Self::GzippedTar),
            _ => (bytes.get(257..262) == Some(b"ustar") && bytes[..257].contains(&0)).then_some(Self::Tar),
        }
    }
}

/// Unpacks into a new directory, which the caller removes if this fails. Returns the directory that holds
/// the files: `into`, or the archive's one top directory.
pub(crate) fn unpack(bytes: &[u8], into: &Path) -> Result<PathBuf> {
    unpack_entries(bytes, into, false).and_then(|()| find_top_directory(into)).map_err(create_refusal)
}

/// Unpacks a registry's tarball into the new directory `into`, as npm does: without the first component
/// of each path, and without links and devices.
pub(crate) fn unpack_package(bytes: &[u8], into: &Path) -> Result<()> {
    unpack_entries(bytes, into, true).map_err(create_refusal)
}

/// Makes the files that `bin` in `package_json` names executable, whatever mode their archive had for them.
/// `directory` must contain no link.
pub(crate) fn mark_bins_executable(directory: &Path, package_json: &Value) {
    let bin = &package_json["bin"];
    let paths = bin.as_object().into_iter().flat_map(|bins| bins.values()).chain([bin]).filter_map(Value::as_str);
    for path in paths.map(Path::new).filter(|path| is_contained(path)).map(|path| directory.join(path)) {
        if path.is_file() {
            // Some file systems have no modes.
            let _ = fs::set_permissions(path, Permissions::from_mode(0o755));
        }
    }
}

fn create_refusal(cause: io::Error) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("the archive is refused: {cause}"))
}

/// Whether `path` is relative and has no `..`.
fn is_contained(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn unpack_entries(bytes: &[u8], into: &Path, is_package: bool) -> io::Result<()> {
    let limit = bytes.len().saturating_mul(MAX_GROWTH).clamp(SIZE_BOUNDS.0, SIZE_BOUNDS.1);
    let mut target = Target { root: into, is_package, limit, written: 0, entries: 0, buffer: vec![0; BUFFER_SIZE] };
    fs::create_dir_all(into)?;
    match Format::detect(bytes) {
        Some(Format::Zip) => target.unpack_zip(bytes),
        Some(Format::Tar) => target.unpack_tar(bytes),
        Some(Format::GzippedTar) => {
            target.unpack_tar(BufReader::with_capacity(BUFFER_SIZE, MultiGzDecoder::new(bytes)))
        }
        None => Err(io::Error::other("it is neither a zip nor a tar archive")),
    }
}

fn find_top_directory(root: &Path) -> io::Result<PathBuf> {
    let mut entries = fs::read_dir(root)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // What macOS adds beside a directory that it packs.
    entries.retain(|path| !path.ends_with("__MACOSX") && !path.file_name().is_some_and(is_resource_fork));
    Ok(match &entries[..] {
        [only] if only.is_dir() => only.clone(),
        _ => root.to_owned(),
    })
}

fn is_resource_fork(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"._")
}

enum Kind {
    Directory,
    File { mode: u32 },
    Link,
    Special,
}

struct Target<'a> {
    root: &'a Path,
    /// Whether the rules of [`unpack_package`] apply.
    is_package: bool,
    limit: usize,
    written: usize,
    entries: usize,
    buffer: Vec<u8>,
}

impl Target<'_> {
    fn unpack_tar(&mut self, stream: impl Read) -> io::Result<()> {
        // The reader keeps extended headers in memory, so they need a bound too.
        let mut archive = tar::Archive::new(stream.take((self.limit + MAX_ENTRIES * TAR_OVERHEAD) as u64));
        for entry in archive.entries()? {
            let entry = entry?;
            let kind = match entry.header().entry_type() {
                EntryType::XGlobalHeader => continue,
                EntryType::Directory => Kind::Directory,
                EntryType::Regular | EntryType::Continuous => Kind::File { mode: entry.header().mode().unwrap_or(0) },
                EntryType::Symlink | EntryType::Link => Kind::Link,
                _ => Kind::Special,
            };
            let (name, size) = (entry.path()?.into_owned(), entry.size());
            self.add_entry(&name, kind, size, entry)?;
        }
        Ok(())
    }

    fn unpack_zip(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(Cursor::new(bytes))?;
        for index in 0..archive.len() {
            let entry = archive.by_index(index)?;
            let kind = match entry.unix_mode().unwrap_or(0) {
                _ if entry.is_symlink() => Kind::Link,
                _ if entry.is_dir() => Kind::Directory,
                mode => Kind::File { mode },
            };
            // Some Windows programs write their own separator.
            let (name, size) = (entry.name()?.replace('\\', "/"), entry.size());
            self.add_entry(name.as_ref(), kind, size, entry)?;
        }
        Ok(())
    }

    /// No link is ever made, so a path of plain names cannot lead out of the root.
    fn add_entry(&mut self, name: &Path, kind: Kind, size: u64, contents: impl Read) -> io::Result<()> {
        let refuse = |why: &str| Err(io::Error::other(format!("\"{:.200}\" {why}", name.to_string_lossy())));
        if !is_contained(name) {
            return refuse("leads outside its directory");
        }
        self.entries += 1;
        self.written = self.written.saturating_add(usize::try_from(size).unwrap_or(usize::MAX));
        if self.entries > MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")));
        }
        if self.written > self.limit {
            return Err(io::Error::other(format!("it expands to more than {}", format_size(self.limit))));
        }
        let relative_path: PathBuf = name.components().skip(usize::from(self.is_package)).collect();
        let path = self.root.join(&relative_path);
        match kind {
            _ if self.is_package && relative_path.as_os_str().is_empty() => Ok(()),
            Kind::Link | Kind::Special if self.is_package => Ok(()),
            Kind::Link => refuse("is a link"),
            Kind::Special => refuse("is neither a file nor a directory"),
            Kind::Directory => fs::create_dir_all(path),
            Kind::File { mode } => {
                let mut options = OpenOptions::new();
                options.write(true).create(true).truncate(true).mode(if mode & 0o111 == 0 { 0o644 } else { 0o755 });
                let mut file = options.open(&path).or_else(|_| {
                    fs::create_dir_all(path.parent().unwrap_or(self.root))?;
                    options.open(&path)
                })?;
                // One byte more, so that a zip's reader reaches the end and checks its sum.
                let (mut contents, mut copied) = (contents.take(size + 1), 0);
                while let length @ 1.. = contents.read(&mut self.buffer)? {
                    file.write_all(&self.buffer[..length])?;
                    copied += length as u64;
                }
                if copied == size { Ok(()) } else { refuse("is not of the size that its header states") }
            }
        }
    }
}
