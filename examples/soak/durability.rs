//! Kills the host or its cell during state writes, and checks that no acknowledged write is lost.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plugcell::ErrorCode;
use serde::{Deserialize, Serialize};

use crate::{Result, create_host};

/// Write number `n` goes to key `n % KEY_COUNT`.
const KEY_COUNT: usize = 64;

/// Its values are large enough for the journal to be compacted every few dozen writes.
const LEDGER: &str = r#"
const padding = (n) => "x".repeat((n * 7919) % 65536);
export default { capabilities: {
  async write([key, n], ctx) { await ctx.state.set(String(key), { n, padding: padding(n) }); },
  async read(_, ctx) {
    const entries = Object.values(await ctx.state.list());
    return entries.filter((entry) => entry.padding === padding(entry.n)).map((entry) => entry.n);
  },
} };"#;

/// What a writing host reports to the process that kills it.
#[derive(Deserialize, Serialize)]
enum Report {
    /// A new cell, and the writes that it found intact.
    Started {
        cell: i32,
        found: Vec<usize>,
    },
    Acknowledged(usize),
}

/// The host that gets killed. It writes until then, and continues when only its cell is killed.
pub async fn run_writer(directory: &Path) -> Result {
    let report = |report| serde_json::to_string(&report).map(|line| println!("{line}"));
    let ledger = create_host(directory).await?.load(directory.join("ledger.js")).await?;
    loop {
        let found: Vec<usize> = serde_json::from_value(ledger.call("read", ()).await?.value)?;
        let next = found.iter().max().map_or(0, |last| last + 1);
        report(Report::Started { cell: ledger.status().pid.ok_or("there is no cell")?, found })?;
        let restarts = ledger.status().restarts;
        // A cell killed between two calls is replaced without an error.
        for n in (next..).take_while(|_| ledger.status().restarts == restarts) {
            match ledger.call("write", [n % KEY_COUNT, n]).await {
                Ok(_) => report(Report::Acknowledged(n))?,
                Err(error) if error.code == ErrorCode::Crashed => break,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub fn kill_during_writes(directory: &Path, kill_count: usize) -> Result {
    fs::write(directory.join("ledger.js"), LEDGER)?;
    let (start, mut latest) = (Instant::now(), [None; KEY_COUNT]);
    let (mut host_kill_count, mut cell_kill_count, mut write_count, mut is_checked) = (0, 0, 0, false);
    while !is_checked {
        let mut host =
            Command::new(env::current_exe()?).arg("--writer").arg(directory).stdout(Stdio::piped()).spawn()?;
        let (mut cell, mut writes_to_kill, mut is_killed) = (Pid::from_raw(i32::MAX), None, false);
        for line in BufReader::new(host.stdout.take().ok_or("no pipe")?).lines() {
            match serde_json::from_str(&line?)? {
                Report::Started { cell: pid, found } => {
                    for n in latest.into_iter().flatten() {
                        let is_kept = found.iter().any(|kept| kept % KEY_COUNT == n % KEY_COUNT && *kept >= n);
                        assert!(is_kept, "write {n} was acknowledged and lost; the state has {found:?}");
                    }
                    (cell, writes_to_kill) = (Pid::from_raw(pid), Some(fastrand::usize(..40)));
                    if host_kill_count + cell_kill_count == kill_count {
                        host.kill()?;
                        (writes_to_kill, is_killed, is_checked) = (None, true, true);
                    }
                }
                Report::Acknowledged(n) => {
                    (latest[n % KEY_COUNT], write_count) = (Some(n), write_count + 1);
                    if writes_to_kill == Some(0) {
                        thread::sleep(Duration::from_micros(fastrand::u64(..2000)));
                        is_killed = fastrand::bool();
                        kill(if is_killed { Pid::from_raw(host.id().cast_signed()) } else { cell }, Signal::SIGKILL)?;
                        *(if is_killed { &mut host_kill_count } else { &mut cell_kill_count }) += 1;
                    }
                    writes_to_kill = writes_to_kill.and_then(|left: usize| left.checked_sub(1));
                }
            }
        }
        let status = host.wait()?;
        assert!(is_killed, "the host ended by itself: {status}");
        wait_for_exit(cell);
    }
    println!(
        "{host_kill_count} kills of the host and {cell_kill_count} of the cell: \
         none of {write_count} writes lost ({:.1?})",
        start.elapsed()
    );
    Ok(())
}

fn wait_for_exit(cell: Pid) {
    let start = Instant::now();
    while fs::read_to_string(format!("/proc/{cell}/stat")).is_ok_and(|stat| !stat.contains(") Z ")) {
        assert!(start.elapsed() < Duration::from_secs(20), "cell {cell} outlived its host");
        thread::sleep(Duration::from_millis(1));
    }
}
