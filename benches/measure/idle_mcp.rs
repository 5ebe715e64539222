//! The most that any MCP server could do for the benchmark's client: this one does no work.

use std::io::{self, BufRead, BufReader, BufWriter, Write};

use serde::Deserialize;

use crate::Result;

#[derive(Deserialize)]
struct Message {
    id: Option<u64>,
}

pub fn serve() -> Result<()> {
    let (mut input, mut output, mut line) = (BufReader::new(io::stdin()), BufWriter::new(io::stdout()), String::new());
    while input.read_line(&mut line)? > 0 {
        if let Message { id: Some(id) } = serde_json::from_str(&std::mem::take(&mut line))? {
            writeln!(output, r#"{{"jsonrpc":"2.0","id":{id},"result":{{"content":[{{"type":"text","text":"a"}}]}}}}"#)?;
        }
        if input.buffer().is_empty() {
            output.flush()?;
        }
    }
    Ok(())
}
