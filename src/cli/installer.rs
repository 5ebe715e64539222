//! Connects an installer to the terminal, for the commands that change the store.

use std::io::IsTerminal;

use indicatif::{ProgressBar, ProgressStyle};

use super::flags::Flags;
use super::signals::run_until_interrupted;
use super::{print, prompt};
use crate::error::Result;
use crate::install::{InstallEvent, Installer};

/// Passes `work` an installer that has the flags' options and reports on stderr. A signal cancels it.
pub(super) async fn with_installer<T>(flags: &Flags, work: impl AsyncFnOnce(Installer) -> Result<T>) -> Result<T> {
    let host = flags.builder().spares(0).build().await?;
    let bar = create_progress_bar();
    let event_bar = bar.clone();
    let mut installer = Installer::new(&host).with_options(flags.build_load_options()?);
    if prompt::has_terminal() {
        installer = installer.review_tools(|_, _| prompt::confirm("Accept these changes?"));
    }
    let result = run_until_interrupted(work(installer.on_event(move |event| print_event(&event_bar, event)))).await;
    bar.finish_and_clear();
    result
}

fn create_progress_bar() -> ProgressBar {
    let bar = if std::io::stderr().is_terminal() { ProgressBar::new(0) } else { ProgressBar::hidden() };
    bar.with_style(ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {wide_msg}").expect("a valid template"))
}

fn print_event(bar: &ProgressBar, event: InstallEvent) {
    if !matches!(event, InstallEvent::Download { .. }) {
        bar.finish_and_clear();
    }
    match event {
        InstallEvent::Note { message } => print::note(&message),
        InstallEvent::Warning { message } => print::note(&format!("warning: {message}")),
        InstallEvent::PermissionRequest { plugin, permissions } => prompt::print_request(&plugin, &permissions),
        InstallEvent::ToolChanges { plugin, changes } => {
            let lines: Vec<String> = changes.iter().map(ToString::to_string).collect();
            print::note(&format!("The new version of \"{plugin}\" has:\n  {}", lines.join("\n").replace('\n', "\n  ")));
        }
        InstallEvent::Download { file, expected_bytes, received_bytes } => {
            if bar.is_finished() {
                bar.reset();
                bar.set_length(0);
            }
            bar.set_message(file);
            bar.inc_length(expected_bytes);
            bar.inc(received_bytes);
            // Cleared between downloads, so that results and plugins' logs start on a line of their own.
            if bar.length() == Some(bar.position()) {
                bar.finish_and_clear();
            }
        }
    }
}
