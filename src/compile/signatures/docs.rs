//! Doc comments.

use deno_ast::swc::common::comments::CommentKind;
use deno_ast::{ParsedSource, SourcePos};

#[derive(Default)]
pub(super) struct Doc {
    /// The text before the first tag.
    pub summary: Option<String>,
    /// The text of the first `@param`.
    pub parameter: Option<String>,
}

impl Doc {
    /// Reads the `/** … */` that ends right before a position.
    pub fn before(source: &ParsedSource, position: SourcePos) -> Self {
        let comments = source.comments().get_leading(position).into_iter().flatten();
        let mut docs = comments.filter(|comment| comment.kind == CommentKind::Block && comment.text.starts_with('*'));
        let doc = docs.next_back().map(|comment| &*comment.text).or_else(|| on_the_same_line(source, position));
        doc.map(Self::parse).unwrap_or_default()
    }

    fn parse(comment: &str) -> Self {
        let lines = comment.lines().map(|line| line.trim().strip_prefix('*').unwrap_or(line).trim());
        let text = format!("\n{}", lines.collect::<Vec<_>>().join("\n"));
        let mut sections = text.split("\n@");
        let summary = sections.next().and_then(unwrap_lines);
        let parameter = sections.find_map(|tag| tag.strip_prefix("param ")).and_then(|tag| {
            let untyped = if tag.starts_with('{') { tag.split_once("} ")?.1 } else { tag };
            unwrap_lines(untyped.trim_start().split_once(char::is_whitespace)?.1.trim_start_matches(['-', ' ']))
        });
        Self { summary, parameter }
    }
}

/// The parser gives such a comment to the token before it.
fn on_the_same_line(source: &ParsedSource, position: SourcePos) -> Option<&str> {
    let before = source.text().get(..position.as_byte_index(source.range().start))?;
    let (_, comment) = before.trim_end_matches([' ', '\t']).strip_suffix("*/")?.rsplit_once("/*")?;
    Some(comment).filter(|comment| comment.starts_with('*'))
}

/// Joins the lines of each paragraph.
fn unwrap_lines(text: &str) -> Option<String> {
    let paragraphs: Vec<String> = text.trim().split("\n\n").map(|paragraph| paragraph.replace('\n', " ")).collect();
    Some(paragraphs.join("\n\n")).filter(|text| !text.is_empty())
}
