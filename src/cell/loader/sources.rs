//! Reads and compiles modules through the cache. The grants are checked first, on every read.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use deno_ast::MediaType;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use url::Url;

use super::cache::{Kind, compute_hash};
use super::graph::failed;
use crate::cell::Cell;
use crate::compile::lookup;
use crate::compile::resolve::is_in_package;
use crate::compile::transpile::{Compiled, Outline, compile};
use crate::error::Result;
use crate::grants::Permission;
use crate::grants::directories::resolve_real_path;
use crate::json::strip_bom;

/// A plugin whose own modules are all smaller loads sooner without the mapped file.
pub(super) const MIN_MAPPED_SIZE: usize = 2048;

/// Borrowed from the mapped file, or owned.
pub(super) type Text = Cow<'static, str>;

/// A module's file, which the cell may read.
pub(super) struct SourceFile<'a> {
    pub url: &'a Url,
    pub real_path: PathBuf,
    /// See [`lookup::compute_stamp`]. Without one, nothing made from the file is cached.
    stamp: Option<u64>,
    size: usize,
}

/// JavaScript for V8, and its source map, which is empty where the code is the source.
pub(super) struct Code {
    text: Text,
    source_map: Text,
}

impl Code {
    /// The source map is JSON, and so takes one line.
    fn encode(&self) -> String {
        [&*self.source_map, &*self.text].join("\n")
    }

    fn decode(record: Text) -> Option<Self> {
        split_line(record).map(|(source_map, text)| Self { text, source_map })
    }
}

fn decode_text(record: Cow<'static, [u8]>) -> Option<Text> {
    match record {
        Cow::Borrowed(bytes) => str::from_utf8(bytes).ok().map(Cow::Borrowed),
        Cow::Owned(bytes) => String::from_utf8(bytes).ok().map(Cow::Owned),
    }
}

fn split_line(text: Text) -> Option<(Text, Text)> {
    match text {
        Cow::Borrowed(text) => text.split_once('\n').map(|(line, rest)| (line.into(), rest.into())),
        Cow::Owned(text) => text.split_once('\n').map(|(line, rest)| (line.to_owned().into(), rest.to_owned().into())),
    }
}

impl Cell {
    /// Checks the grants for the file of `url`, and takes its stamp.
    pub(super) fn open_source<'a>(&self, url: &'a Url) -> Result<SourceFile<'a>> {
        lookup::begin_memo();
        let real_path = lookup::get_status(&self.file_of(url)?).real_path.clone();
        if !self.may_read(&real_path) {
            return Err(self.record_denial(Permission::Read(Some(real_path))));
        }
        // Not from the memo, since the plugin may have just written the file.
        let metadata = real_path.metadata().map_err(|cause| failed(url, cause))?;
        if url.scheme() == "file" {
            self.modules.add_imported_file(&real_path);
        }
        Ok(SourceFile { url, real_path, stamp: lookup::compute_stamp(&metadata), size: metadata.len() as usize })
    }

    pub(super) fn read_bytes(&self, source: &SourceFile) -> Result<Vec<u8>> {
        // A directory on the path may have become a link since the memo resolved it.
        let how = OpenHow::new().flags(OFlag::O_RDONLY | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
        let opened = match openat2(AT_FDCWD, source.real_path.as_path(), how) {
            Ok(descriptor) => Ok(File::from(descriptor)),
            Err(_) => match resolve_real_path(&source.real_path) {
                real_path if self.may_read(&real_path) => File::open(real_path),
                real_path => return Err(self.record_denial(Permission::Read(Some(real_path)))),
            },
        };
        let mut bytes = Vec::with_capacity(source.size + 1);
        // `take` keeps `read_to_end` from asking for the size again.
        let result = opened.and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
        result.map(|_| bytes).map_err(|cause| failed(source.url, cause))
    }

    fn read_string(&self, source: &SourceFile) -> Result<String> {
        let text = String::from_utf8(self.read_bytes(source)?)
            .map_err(|cause| failed(source.url, format!("it is not UTF-8 text: {cause}")))?;
        Ok(if text.starts_with('\u{feff}') { strip_bom(&text).to_owned() } else { text })
    }

    pub(in crate::cell) fn read_text(&self, url: &Url) -> Result<String> {
        self.read_string(&self.open_source(url)?)
    }

    /// The text of `source`, unchanged.
    pub(super) fn get_text(&self, source: &SourceFile) -> Result<Text> {
        let is_cached = self.modules.is_sealed() && (source.size >= MIN_MAPPED_SIZE || is_in_package(source.url));
        let (cache, name) = (&self.modules.cache, source.url.as_str());
        let Some(stamp) = source.stamp.filter(|_| is_cached) else { return self.read_string(source).map(Cow::Owned) };
        if let Some(text) = cache.get(true, Kind::Text, name, stamp).and_then(decode_text) {
            return Ok(text);
        }
        let text = self.read_string(source)?;
        cache.put(true, Kind::Text, name, stamp, text.as_bytes());
        Ok(text.into())
    }

    /// A hash of all that the compiler's output depends on.
    fn compute_version(&self, source: &SourceFile) -> Result<Option<u64>> {
        let syntax = &self.modules.resolver.project()?.syntax;
        Ok(source.stamp.map(|stamp| compute_hash((stamp, syntax))))
    }

    fn compile_source(&self, source: &SourceFile) -> Result<(Outline, Code)> {
        let media_type = Some(self.media_type(source.url)?).filter(|found| *found != MediaType::Unknown);
        let (text, syntax) = (self.read_string(source)?, &self.modules.resolver.project()?.syntax);
        let Compiled { outline, code, source_map } =
            compile(source.url, &text, media_type.unwrap_or(MediaType::JavaScript), syntax)?;
        Ok((outline, Code { text: code.into(), source_map: source_map.into() }))
    }

    /// The outline of a JavaScript or TypeScript module, from memory, from the cache, or from swc.
    pub(super) fn get_outline(&self, source: &SourceFile) -> Result<Arc<Outline>> {
        let (modules, version) = (&self.modules, self.compute_version(source)?);
        if let Some((known_version, outline)) = modules.outlines.lock().get(source.url)
            && *known_version == version
        {
            return Ok(Arc::clone(outline));
        }
        let (outline, code) = match version.and_then(|version| self.find_outline(source, version)) {
            Some(cached) => cached,
            None => self.create_outline(source, version)?,
        };
        modules.unloaded_code.lock().extend(code.map(|code| (source.url.clone(), (version, code))));
        let outline = Arc::new(outline);
        modules.outlines.lock().insert(source.url.clone(), (version, Arc::clone(&outline)));
        Ok(outline)
    }

    fn find_outline(&self, source: &SourceFile, version: u64) -> Option<(Outline, Option<Code>)> {
        let record = self.modules.cache.get(self.modules.is_sealed(), Kind::Outline, source.url.as_str(), version)?;
        let (outline, code) = split_line(decode_text(record)?)?;
        Some((serde_json::from_str(&outline).ok()?, Code::decode(code)))
    }

    fn create_outline(&self, source: &SourceFile, version: Option<u64>) -> Result<(Outline, Option<Code>)> {
        let (outline, code) = self.compile_source(source)?;
        // `require` reads a JavaScript file as it is.
        let is_unused = outline.commonjs.is_some() && source.url.scheme() == "file" && code.source_map.is_empty();
        let code = (!is_unused).then_some(code);
        if let Some(version) = version {
            let (cache, name) = (&self.modules.cache, source.url.as_str());
            let mut record = format!("{}\n", serde_json::json!(outline));
            match &code {
                Some(code) if code.text.len() < MIN_MAPPED_SIZE => record.push_str(&code.encode()),
                Some(code) => cache.put(true, Kind::Compiled, name, version, code.encode().as_bytes()),
                None => {}
            }
            cache.put(self.modules.is_sealed(), Kind::Outline, name, version, record.as_bytes());
        }
        Ok((outline, code))
    }

    /// The JavaScript that `source` compiles to. Call [`Self::get_outline`] first.
    pub(super) fn get_compiled(&self, source: &SourceFile) -> Result<Text> {
        let (modules, name, version) = (&self.modules, source.url.as_str(), self.compute_version(source)?);
        let unloaded = modules.unloaded_code.lock().remove(source.url);
        let find_cached = || {
            let record = modules.cache.get(modules.is_sealed(), Kind::Compiled, name, version?);
            record.and_then(decode_text).and_then(Code::decode).or_else(|| self.find_outline(source, version?)?.1)
        };
        let current = unloaded.filter(|(unloaded_version, _)| *unloaded_version == version).map(|(_, code)| code);
        let Code { text, source_map } = match current.or_else(find_cached) {
            Some(code) => code,
            None => {
                let (_, code) = self.compile_source(source)?;
                if let Some(version) = version {
                    modules.cache.put(true, Kind::Compiled, name, version, code.encode().as_bytes());
                }
                code
            }
        };
        if !source_map.is_empty() {
            modules.source_maps.lock().insert(name.to_owned(), source_map);
        }
        Ok(text)
    }
}
