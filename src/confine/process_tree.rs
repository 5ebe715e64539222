//! Reads the tree of processes from `/proc`.

use std::collections::HashSet;
use std::path::Path;
use std::{fs, iter};

use nix::unistd::Pid;

/// The text of `/proc/<pid>/<file_name>`. A process chooses its own name, which need not be UTF-8.
pub(super) fn read_proc_file(pid: Pid, file_name: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file_name}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The first word of the line `name: value` in `text`.
pub(super) fn find_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next())
}

pub(super) fn parse_pids(text: &str) -> impl Iterator<Item = Pid> {
    text.split_whitespace().filter_map(|word| word.parse().ok().map(Pid::from_raw))
}

pub(super) fn get_parent(pid: Pid) -> Option<Pid> {
    parse_pids(find_field(&read_proc_file(pid, "status")?, "PPid")?).next()
}

pub(super) fn is_descendant(pid: Pid, ancestor: Pid) -> bool {
    iter::successors(get_parent(pid), |parent| get_parent(*parent)).any(|parent| parent == ancestor)
}

pub(super) fn list_threads(pid: Pid) -> impl Iterator<Item = Pid> {
    list_numbered_entries(format!("/proc/{pid}/task"))
}

/// The children of every thread of `pid`, with those that have exited and are not yet reaped.
pub(super) fn list_children(pid: Pid) -> Vec<Pid> {
    // The `children` files need `CONFIG_PROC_CHILDREN`.
    if !Path::new("/proc/thread-self/children").exists() {
        return list_numbered_entries("/proc".to_owned()).filter(|other| get_parent(*other) == Some(pid)).collect();
    }
    let lists = list_threads(pid).filter_map(|thread| read_proc_file(pid, &format!("task/{thread}/children")));
    lists.flat_map(|list| parse_pids(&list).collect::<Vec<_>>()).collect()
}

pub(super) fn list_descendants(ancestor: Pid) -> HashSet<Pid> {
    let (mut descendants, mut unvisited) = (HashSet::new(), vec![ancestor]);
    while let Some(pid) = unvisited.pop() {
        unvisited.extend(list_children(pid).into_iter().filter(|child| descendants.insert(*child)));
    }
    descendants
}

fn list_numbered_entries(directory: String) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn descendants_include_grandchildren() {
        let mut command = Command::new("sh");
        command.args(["-c", "sh -c 'echo $$; read line'; true"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = command.spawn().unwrap();
        let line = BufReader::new(shell.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (child, grandchild) = (Pid::from_raw(shell.id() as i32), parse_pids(&line).next().unwrap());
        assert_eq!(list_children(child), [grandchild]);
        assert!(list_descendants(Pid::this()).is_superset(&HashSet::from([child, grandchild])));
        assert!(is_descendant(grandchild, Pid::this()) && !is_descendant(child, grandchild));
        shell.wait().unwrap();
    }
}
