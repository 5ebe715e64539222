//! The format of a cache file: a sequence of segments, each written by one `write`.
//!
//! A segment is a header, an index and the values. All numbers are 64 bits, little-endian, and values
//! are padded to 8 bytes. A later record replaces an earlier one with the same key.
//!
//! | Part | Fields |
//! |---|---|
//! | Header | build id, record count, size of the values, checksum of the index |
//! | Index entry | key, version, length, checksum of the value |

use std::collections::HashMap;
use std::ops::Range;

use twox_hash::XxHash64;

const WORD_SIZE: usize = 8;
/// The size of a header, and of an index entry.
const ROW_SIZE: usize = 4 * WORD_SIZE;
/// A file with fewer unused bytes is not worth rewriting.
const MIN_GARBAGE_SIZE: usize = 64 << 10;

fn read_row(bytes: &[u8]) -> Option<[u64; 4]> {
    let (words, _) = bytes.get(..ROW_SIZE)?.as_chunks::<WORD_SIZE>();
    Some(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
}

fn write_row(bytes: &mut Vec<u8>, row: [u64; 4]) {
    bytes.extend_from_slice(row.map(u64::to_le_bytes).as_flattened());
}

struct Record {
    version: u64,
    range: Range<usize>,
    checksum: u64,
}

/// Where each record of a file is. Building it reads no value.
#[derive(Default)]
pub(super) struct Index {
    records: HashMap<u64, Record>,
    /// Whether the file has a damaged segment, which hides all later ones, or is mostly unused.
    pub needs_rewrite: bool,
}

impl Index {
    /// Reads the segments of `file` that have `build_id`.
    pub fn parse(file: &[u8], build_id: u64) -> Self {
        let (mut index, mut offset) = (Self::default(), 0);
        while let Some(end) = index.add_segment(file, offset, build_id) {
            offset = end;
        }
        let used_size: usize = index.records.values().map(|record| ROW_SIZE + record.range.len()).sum();
        let garbage_size = file.len().saturating_sub(used_size);
        index.needs_rewrite = offset != file.len() || garbage_size > used_size.max(MIN_GARBAGE_SIZE);
        index
    }

    /// Returns the end of the segment at `offset`, or `None` if there is no intact one.
    fn add_segment(&mut self, file: &[u8], offset: usize, build_id: u64) -> Option<usize> {
        let [segment_build_id, record_count, values_size, checksum] = read_row(file.get(offset..)?)?;
        let index_start = offset + ROW_SIZE;
        let mut start = index_start.checked_add((record_count as usize).checked_mul(ROW_SIZE)?)?;
        let end = start.checked_add(values_size as usize).filter(|end| *end <= file.len())?;
        let rows = &file[index_start..start];
        if XxHash64::oneshot(segment_build_id ^ values_size, rows) != checksum {
            return None;
        }
        if segment_build_id == build_id {
            self.records.reserve(record_count as usize);
            for [key, version, length, checksum] in rows.chunks(ROW_SIZE).filter_map(read_row) {
                let value_end = start.checked_add(length as usize).filter(|value_end| *value_end <= end)?;
                self.records.insert(key, Record { version, range: start..value_end, checksum });
                start = value_end.next_multiple_of(WORD_SIZE);
            }
        }
        Some(end)
    }

    /// The value for `key` in `file`, if it has `version` and is undamaged.
    pub fn get<'a>(&self, file: &'a [u8], key: u64, version: u64) -> Option<&'a [u8]> {
        let record = self.records.get(&key).filter(|record| record.version == version)?;
        file.get(record.range.clone()).filter(|value| XxHash64::oneshot(key, value) == record.checksum)
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The undamaged records of `file` in their order there, each as its key, version and value.
    pub fn list_records<'a>(&self, file: &'a [u8]) -> Vec<(u64, u64, &'a [u8])> {
        let read = |(key, record): (&u64, &Record)| Some((*key, record.version, self.get(file, *key, record.version)?));
        let mut records: Vec<_> = self.records.iter().filter_map(read).collect();
        records.sort_unstable_by_key(|(_, _, value)| value.as_ptr());
        records
    }
}

/// Records that have yet to be written.
#[derive(Default)]
pub(super) struct Segment {
    rows: Vec<u8>,
    values: Vec<u8>,
}

impl Segment {
    pub fn add(&mut self, key: u64, version: u64, value: &[u8]) {
        write_row(&mut self.rows, [key, version, value.len() as u64, XxHash64::oneshot(key, value)]);
        self.values.extend_from_slice(value);
        self.values.resize(self.values.len().next_multiple_of(WORD_SIZE), 0);
    }

    pub fn get_size(&self) -> usize {
        self.rows.len() + self.values.len()
    }

    /// Appends the segment to `file`, if it has a record, and empties it.
    pub fn write_to(&mut self, mut file: impl std::io::Write, build_id: u64) -> std::io::Result<()> {
        let Self { rows, values } = std::mem::take(self);
        if rows.is_empty() {
            return Ok(());
        }
        let (record_count, values_size) = ((rows.len() / ROW_SIZE) as u64, values.len() as u64);
        let mut header = Vec::new();
        write_row(&mut header, [build_id, record_count, values_size, XxHash64::oneshot(build_id ^ values_size, &rows)]);
        let parts = [&header, &rows, &values].map(|part| std::io::IoSlice::new(part));
        // A second call could interleave with another cell's segment.
        match file.write_vectored(&parts)? == header.len() + rows.len() + values.len() {
            true => Ok(()),
            false => Err(std::io::ErrorKind::WriteZero.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Index, Segment};

    const BUILD_ID: u64 = 7;

    fn append(file: &mut Vec<u8>, build_id: u64, key: u64, value: &str) {
        let mut segment = Segment::default();
        segment.add(key, 1, value.as_bytes());
        segment.write_to(file, build_id).unwrap();
    }

    #[test]
    fn the_last_record_of_this_build_wins() {
        let mut file = Vec::new();
        append(&mut file, BUILD_ID, 1, "old");
        append(&mut file, BUILD_ID, 1, "new");
        append(&mut file, BUILD_ID + 1, 1, "foreign");
        let index = Index::parse(&file, BUILD_ID);
        assert_eq!(index.get(&file, 1, 1), Some(&b"new"[..]));
        assert_eq!(index.get(&file, 1, 2), None);
        assert!(!index.needs_rewrite);
    }

    #[test]
    fn no_truncation_or_changed_byte_gives_a_wrong_value() {
        let mut file = Vec::new();
        append(&mut file, BUILD_ID, 1, "first");
        append(&mut file, BUILD_ID, 2, "second");
        for offset in 0..file.len() {
            let mut changed = file.clone();
            changed[offset] ^= 0x80;
            for damaged in [&changed[..], &file[..offset]] {
                let index = Index::parse(damaged, BUILD_ID);
                assert!(index.get(damaged, 1, 1).is_none_or(|value| value == b"first"));
                assert!(index.get(damaged, 2, 1).is_none_or(|value| value == b"second"));
            }
        }
    }
}
