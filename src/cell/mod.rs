//! The untrusted side: the template, and the cells that it forks.

mod child;
mod debugger;
mod denial;
mod events;
mod fs;
mod guard;
mod isolate;
mod link;
mod loader;
mod main_module;
mod net;
mod programs;
mod protected;
mod proxy;
mod start;
mod system;
mod template;
mod workers;

use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use arc_swap::ArcSwap;

use self::link::Link;
use self::loader::Modules;
use crate::confine::raw;
use crate::grants::{Grants, Permissions};
use crate::protocol::spec::Spec;
use crate::protocol::{INITIALIZED, TEMPLATE_FLAG, VERSION};

const THREADED_FLAG: &str = "--plugcell-threaded-cell";

/// What makes this process one plugin's cell. The template has none, and so allows nothing.
struct Cell {
    spec: Spec,
    /// The current grants: `spec.grants`, until the host narrows them.
    grants: ArcSwap<Grants>,
    /// `spec.withheld`, until the host adds what the plugin's code has declared.
    withheld: ArcSwap<Permissions>,
    link: Link,
    modules: Modules,
}

static CELL: OnceLock<Cell> = OnceLock::new();

/// Call this first in `main`, before any thread or async runtime starts.
///
/// A [`Host`](crate::Host) runs cells in a second copy of the program. In that copy this function
/// takes over and never returns; anywhere else it returns at once.
pub fn init() {
    let mut arguments = std::env::args_os().skip(1);
    let result = match arguments.next() {
        Some(flag) if flag == TEMPLATE_FLAG => match arguments.next() {
            Some(version) if version == VERSION => with_known_stack(template::main),
            _ => Err(std::io::Error::other(format!("this program has plugcell {VERSION}, and its host has another"))),
        },
        Some(flag) if flag == THREADED_FLAG => with_known_stack(start::threaded),
        _ => match child::open_spec() {
            Some(spec_file) => child::main(spec_file),
            None => return INITIALIZED.store(true, Ordering::Relaxed),
        },
    };
    finish(result)
}

/// swc asks once where the stack ends, and libc looks that up in `/proc`, which a cell cannot read.
fn with_known_stack(main: fn() -> std::io::Result<()>) -> std::io::Result<()> {
    stacker::remaining_stack();
    main()
}

/// Ends the template or a cell. The host reads its stderr.
fn finish(result: std::io::Result<()>) -> ! {
    if let Err(error) = &result {
        eprintln!("{error}");
    }
    raw::exit(result.is_err().into())
}
