//! Class fields as TypeScript emits them without `useDefineForClassFields`: a field with no initializer
//! does not exist, and an initializer is an assignment, which runs an inherited setter.

use std::ops::Range;

use deno_ast::swc::ast::{ClassProp, PropName};
use deno_ast::swc::ecma_visit::{Visit, VisitWith};
use deno_ast::{ParsedSource, SourceRangedForSpanned, TextChange, apply_text_changes};

/// Rewrites the emitted JavaScript `source`. Every line keeps its number, so the source map still applies.
pub(super) fn convert_to_assignments(source: &ParsedSource) -> String {
    let mut editor = Editor { source, changes: Vec::new() };
    source.program().visit_with(&mut editor);
    apply_text_changes(source.text(), editor.changes)
}

struct Editor<'a> {
    source: &'a ParsedSource,
    changes: Vec<TextChange>,
}

impl Editor<'_> {
    fn get_byte_range(&self, node: &impl SourceRangedForSpanned) -> Range<usize> {
        node.range().as_byte_range(self.source.text_info_lazy().range().start)
    }
}

impl Visit for Editor<'_> {
    fn visit_class_prop(&mut self, field: &ClassProp) {
        let text = self.source.text();
        let Some(value) = &field.value else {
            let range = self.get_byte_range(field);
            let new_text = text[range.clone()].chars().map(|c| if c == '\n' { c } else { ' ' }).collect();
            return self.changes.push(TextChange { range, new_text });
        };
        let key_range = self.get_byte_range(&field.key);
        let member = match &field.key {
            PropName::Ident(_) => Some(format!(".{}", &text[key_range.clone()])),
            PropName::Str(_) | PropName::Num(_) => Some(format!("[{}]", &text[key_range.clone()])),
            // A computed key is evaluated once, with the class, so that field stays a definition.
            _ => None,
        };
        // The initializer of a private field runs at the same point, and is not visible.
        let name = format!("#field{}", key_range.start);
        if let Some(member) = &member {
            self.changes.push(TextChange { range: key_range, new_text: format!("{name} = void (this{member}") });
        }
        value.visit_with(self);
        if member.is_some() {
            let end = self.get_byte_range(&**value).end;
            self.changes.push(TextChange { range: end..end, new_text: ")".to_owned() });
        }
    }
}
