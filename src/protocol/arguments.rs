//! A command's arguments, parsed as the command declares.

use std::fmt::Write;

use serde_json::{Map, Value};

use super::catalog::{Command, Parameter};
use crate::error::{Error, ErrorCode, Result};

impl Parameter {
    fn list_flags(&self) -> impl Iterator<Item = String> {
        let others = self.flag.iter().flat_map(|flags| flags.split([',', ' ', '|']));
        let others = others.filter(|flag| !flag.is_empty() && !flag.starts_with(['<', '[']));
        let dashed = |flag: &str| if flag.starts_with('-') { flag.to_owned() } else { format!("-{flag}") };
        others.map(dashed).filter(|flag| flag[1..] != format!("-{}", self.name)).chain([format!("--{}", self.name)])
    }

    fn parse_value(&self, word: &str) -> Result<Value, String> {
        match (self.kind.as_str(), serde_json::from_str(word)) {
            ("number", Ok(number @ Value::Number(_))) => Ok(number),
            ("boolean", Ok(flag @ Value::Bool(_))) => Ok(flag),
            (kind @ ("number" | "boolean"), _) => Err(format!("{} must be a {kind}, not \"{word}\"", self.name)),
            _ => Ok(word.into()),
        }
    }
}

impl Command {
    /// The value of each declared argument and option in `argv`.
    pub(crate) fn parse_arguments(&self, argv: &[String]) -> Result<Map<String, Value>> {
        if self.args.is_empty() && self.options.is_empty() {
            return Ok(Map::new());
        }
        parse_declared(self, argv).map_err(|cause| {
            Error::new(ErrorCode::InvalidInput, format!("{}: {cause}", self.name)).with_help(self.help())
        })
    }

    /// Its description, usage, arguments and options, as `--help` shows them.
    pub fn help(&self) -> String {
        let bracket =
            |arg: &Parameter| if arg.required { format!(" <{}>", arg.name) } else { format!(" [{}]", arg.name) };
        let options = if self.options.is_empty() { "" } else { " [OPTIONS]" };
        let usage = match self.usage.as_str() {
            "" => format!("{}{options}{}", self.name, self.args.iter().map(bracket).collect::<String>()),
            usage => usage.to_owned(),
        };
        let mut help = format!("{}\n\nUsage: {usage}\n", self.description).trim_start().to_owned();
        let args = self.args.iter().map(|arg| (bracket(arg).trim().to_owned(), arg));
        let options = self.options.iter().map(|option| {
            let value = if option.kind == "boolean" { String::new() } else { format!(" <{}>", option.kind) };
            (option.list_flags().collect::<Vec<_>>().join(", ") + value.as_str(), option)
        });
        let rows: Vec<_> = args.chain(options).collect();
        let width = rows.iter().map(|(left, _)| left.len()).max().unwrap_or(0);
        for (left, parameter) in rows {
            let _ = write!(help, "\n  {left:width$}  {}", parameter.description);
        }
        help.trim_end().to_owned()
    }
}

fn parse_declared(command: &Command, words: &[String]) -> Result<Map<String, Value>, String> {
    let mut values = Map::new();
    let (mut words, mut args, mut flags_ended) = (words.iter(), command.args.iter(), false);
    while let Some(word) = words.next() {
        if word == "--" && !flags_ended {
            flags_ended = true;
        } else if flags_ended || !word.starts_with('-') || word == "-" || word.parse::<f64>().is_ok() {
            let arg = args.next().ok_or_else(|| format!("unexpected argument \"{word}\""))?;
            values.insert(arg.name.clone(), arg.parse_value(word)?);
        } else {
            let (flag, attached) =
                word.split_once('=').map_or((word.as_str(), None), |(flag, value)| (flag, Some(value)));
            let option = command.options.iter().find(|option| option.list_flags().any(|spelling| spelling == flag));
            let option = option.ok_or_else(|| format!("unknown option {flag}"))?;
            let given =
                attached.or_else(|| if option.kind == "boolean" { Some("true") } else { words.next().map(|w| &**w) });
            values.insert(
                option.name.clone(),
                option.parse_value(given.ok_or_else(|| format!("{flag} needs a value"))?)?,
            );
        }
    }
    for parameter in command.args.iter().chain(&command.options) {
        match &parameter.default {
            _ if values.contains_key(&parameter.name) => {}
            Some(default) => drop(values.insert(parameter.name.clone(), default.clone())),
            None if parameter.required => return Err(format!("{} is required", parameter.name)),
            None => {}
        }
    }
    Ok(values)
}
