//! How much more host memory this process can pin. Past that the kernel does not refuse: it kills a process.

use std::fs;
use std::path::Path;

/// Where one version of cgroups keeps its figures.
struct Controller {
    name: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The keys in `memory.stat` of the file cache, which the kernel reclaims before it kills.
    cache: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller { name: "", limit: "memory.max", usage: "memory.current", cache: ["active_file", "inactive_file"] },
    Controller {
        name: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The least that the machine and each of the process's cgroups have left, if any of them says.
pub(super) fn available() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let read = |path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let mut rooms = Vec::from_iter(value_of("MemAvailable:", &read("proc/meminfo")).map(|kib| kib << 10));
    for line in read("proc/self/cgroup").lines() {
        let [_, names, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for controller in CONTROLLERS.iter().filter(|controller| names.split(',').any(|name| name == controller.name)) {
            // A container may see its own group at the top, under a path that does not exist there.
            let top = root.join("sys/fs/cgroup").join(names);
            let groups = Path::new(path.trim_start_matches('/')).ancestors();
            rooms.extend(groups.filter_map(|group| room_in(&top.join(group), controller)));
        }
    }
    rooms.into_iter().min()
}

fn room_in(group: &Path, controller: &Controller) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).unwrap_or_default();
    let limit: u64 = read(controller.limit).trim().parse().ok()?;
    let (usage, stat) = (read(controller.usage).trim().parse().unwrap_or(0u64), read("memory.stat"));
    let cache = controller.cache.iter().filter_map(|key| value_of(key, &stat)).sum();
    Some(limit.saturating_sub(usage.saturating_sub(cache)))
}

fn value_of(key: &str, table: &str) -> Option<u64> {
    let mut rows = table.lines().map(str::split_whitespace);
    rows.find_map(|mut words| (words.next() == Some(key)).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(case: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = std::env::temp_dir().join(format!("ebbpool-{case}-{}", std::process::id()));
        for (path, text) in files {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), text).unwrap();
        }
        let bytes = available_under(&root);
        let _ = fs::remove_dir_all(root);
        bytes
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   8 kB\n");

    #[test]
    fn the_tightest_group_above_the_process_counts_and_its_file_cache_is_room() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "4000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(available_with("v2", &files), Some(1300));
        assert_eq!(available_with("unlimited", &files[..3]), Some(8192));
        assert_eq!(available_with("silent", &[]), None);
    }

    #[test]
    fn a_container_with_the_first_version_finds_its_group_at_the_top() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(available_with("v1", &files), Some(2000));
    }
}
