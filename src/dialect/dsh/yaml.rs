//! YAML as JSON. A `!!js` scalar becomes `{"__jsExpr": source}`, which only a cell evaluates.

use std::collections::HashMap;
use std::path::Path;
use std::str::Chars;

use serde_json::{Value, json};
use yaml_rust2::Yaml;
use yaml_rust2::parser::{Event, Parser, Tag};
use yaml_rust2::scanner::{Marker, ScanError, TScalarStyle};

use super::create_load_error;
use crate::error::Result;
use crate::json::{Object, strip_bom};

const MAX_DEPTH: usize = 64;
/// Roughly in bytes. Aliases can make a few lines stand for gigabytes.
const MAX_SIZE: usize = 8 << 20;
const VALUE_SIZE: usize = size_of::<Value>();

/// Reads the file's first document.
pub(super) fn read(path: &Path) -> Result<Value> {
    let text =
        std::fs::read_to_string(path).map_err(|error| create_load_error(format!("{}: {error}", path.display())))?;
    let mut reader = Reader { parser: Parser::new_from_str(strip_bom(&text)), anchors: HashMap::new(), size: 0 };
    reader.value(0).map(Option::unwrap_or_default).map_err(|error| {
        let at = error.marker();
        create_load_error(format!("{}:{}:{}: {}", path.display(), at.line(), at.col() + 1, error.info()))
    })
}

struct Reader<'a> {
    parser: Parser<Chars<'a>>,
    anchors: HashMap<usize, Value>,
    size: usize,
}

impl Reader<'_> {
    /// The next value, or `None` at the end of the list or mapping that is being read.
    fn value(&mut self, depth: usize) -> Result<Option<Value>, ScanError> {
        let (event, at) = self.parser.next_token()?;
        if depth > MAX_DEPTH {
            return Err(too_deep(at));
        }
        let (value, anchor) = match event {
            Event::StreamStart | Event::DocumentStart | Event::Nothing => return self.value(depth),
            Event::StreamEnd | Event::DocumentEnd | Event::SequenceEnd | Event::MappingEnd => return Ok(None),
            Event::Scalar(text, style, anchor, tag) => (scalar(text, style, tag), anchor),
            Event::SequenceStart(anchor, _) => {
                let items = std::iter::from_fn(|| self.value(depth + 1).transpose());
                (Value::Array(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(anchor, _) => (Value::Object(self.mapping(depth + 1, at)?), anchor),
            Event::Alias(anchor) => {
                let value = self.anchors.get(&anchor).cloned();
                let value = value.ok_or_else(|| ScanError::new(at, "an alias cannot be inside what it names"))?;
                self.count(&value, depth, at)?;
                (value, 0)
            }
        };
        if anchor != 0 {
            self.count(&value, depth, at)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(Some(value))
    }

    fn mapping(&mut self, depth: usize, at: Marker) -> Result<Object, ScanError> {
        let mut mapping = Object::new();
        while let Some(key) = self.value(depth)? {
            let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
            if mapping.contains_key(&key) {
                return Err(ScanError::new_string(at, format!("the key \"{key}\" appears twice")));
            }
            mapping.insert(key, self.value(depth)?.unwrap_or_default());
        }
        Ok(mapping)
    }

    /// Counts a copy of `value` against `MAX_SIZE` and `MAX_DEPTH`.
    fn count(&mut self, value: &Value, depth: usize, at: Marker) -> Result<(), ScanError> {
        self.size += VALUE_SIZE + value.as_str().map_or(0, str::len);
        if self.size > MAX_SIZE {
            return Err(ScanError::new_string(at, format!("its aliases stand for more than {} MiB", MAX_SIZE >> 20)));
        }
        match value {
            _ if depth > MAX_DEPTH => Err(too_deep(at)),
            Value::Array(items) => items.iter().try_for_each(|item| self.count(item, depth + 1, at)),
            Value::Object(members) => members.iter().try_for_each(|(key, member)| {
                self.size += key.len();
                self.count(member, depth + 1, at)
            }),
            _ => Ok(()),
        }
    }
}

fn too_deep(at: Marker) -> ScanError {
    ScanError::new_string(at, format!("it is nested more than {MAX_DEPTH} levels deep"))
}

fn scalar(text: String, style: TScalarStyle, tag: Option<Tag>) -> Value {
    match tag.as_ref().map(|tag| tag.suffix.as_str()) {
        Some("js") => json!({ "__jsExpr": text }),
        Some("str") => text.into(),
        None if style != TScalarStyle::Plain => text.into(),
        _ => match Yaml::from_str(&text) {
            Yaml::Null => Value::Null,
            Yaml::Boolean(truth) => truth.into(),
            Yaml::Integer(number) => number.into(),
            real @ Yaml::Real(_) => real.as_f64().into(),
            _ => text.into(),
        },
    }
}
