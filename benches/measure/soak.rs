//! Twenty minutes of rolls, reloads, pauses and worker crashes, with one member there throughout.

use std::time::Instant;

use crate::support::*;

const MINUTES: u64 = 20;

fn children(pid: u32) -> Vec<u32> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let lists: String =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("children")).ok()).collect();
    lists.split_whitespace().map(|child| child.parse().unwrap()).collect()
}

pub fn soak() {
    let settings = "concurrency: 8, retry: {backoff: 1s}, dedup: local, handler: {worker: [python3, worker.py], processes: 2}";
    let site = Site::on(&Cluster::shared(Version::V5), 8).with("", settings);
    let (mut group, load) = (Group::new(&site, Member::Worker, 1), Load::start(&site, 50));
    let (mut stayer, began, mut cycles) = (site.start(), Instant::now(), 0);
    println!("| minute | cycles | memory, MB | descriptors | children |\n|---|---|---|---|---|");
    for minute in (2..=MINUTES).step_by(2) {
        while began.elapsed().as_secs() < minute * 60 {
            group.roll(1);
            ["reload", "pause", "resume"].iter().for_each(|command| drop(site.mqrun(&[command]).ok()));
            let is_worker = |child: &u32| {
                std::fs::read_to_string(format!("/proc/{child}/cmdline"))
                    .is_ok_and(|words| words.contains("worker.py"))
            };
            signal(children(stayer.pid()).into_iter().find(is_worker).unwrap(), SIGKILL);
            sleep_ms(2000);
            cycles += 1;
        }
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", stayer.pid())).unwrap().count();
        let memory = stayer.memory_kib("VmRSS") as f64 * 1024.0 / 1e6;
        println!("| {minute} | {cycles} | {memory:.1} | {descriptors} | {} |", children(stayer.pid()).len());
    }
    let sent = group.finish(load);
    stayer.stop();
    println!("{sent} sent, {:?}", site.ledger().tally(sent));
}
