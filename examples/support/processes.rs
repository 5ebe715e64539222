//! What this process and all its descendants use, read from `/proc`.

use std::fs;

fn read_file(pid: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

/// The numbered entries of a process's `directory`, such as `task` or `fd`.
pub fn list_entries(pid: u32, directory: &str) -> Vec<u32> {
    let listing = fs::read_dir(format!("/proc/{pid}/{directory}")).into_iter().flatten().flatten();
    listing.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// This process, and then its descendants.
pub fn list_process_tree() -> Vec<u32> {
    let read_parent = |pid| read_file(pid, "stat").rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok();
    let all = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let links: Vec<(u32, u32)> = all.filter_map(|pid| Some((pid, read_parent(pid)?))).collect();
    let (mut tree, mut index) = (vec![std::process::id()], 0);
    while let Some(&ancestor) = tree.get(index) {
        tree.extend(links.iter().filter(|(_, parent)| *parent == ancestor).map(|(pid, _)| pid));
        index += 1;
    }
    tree
}

/// The sum of the lines of a process's `file` that start with `key`, in MiB.
pub fn read_mib(pid: u32, file: &str, key: &str) -> f64 {
    let parse_kib = |line: &str| line.strip_prefix(key)?.split_whitespace().nth_back(1)?.parse::<f64>().ok();
    read_file(pid, file).lines().filter_map(parse_kib).sum::<f64>() / 1024.0
}

/// The process tree's proportional set size and page tables, in MiB.
pub fn measure_footprint() -> f64 {
    let measure_process = |pid| read_mib(pid, "smaps_rollup", "Pss:") + read_mib(pid, "status", "VmPTE:");
    list_process_tree().into_iter().map(measure_process).sum()
}
