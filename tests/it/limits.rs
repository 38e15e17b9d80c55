//! Input past each stated limit is refused by a process that has little memory and processor time.

use crate::support::*;

/// `script` is run by `sh`, in which `$0` is mqrun.
fn capped(site: &Site, script: &str) -> Output {
    Output::of(
        site.command("prlimit").args(["--data=500000000", "--cpu=10", "sh", "-c", script]).arg(program()),
    )
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let entries = |section: &str, count: usize, entry: &str| {
        (0..count).fold(format!("{section}:\n"), |all, number| all + &format!("  n{number}: {entry}\n"))
    };
    let aliases = (1..60).fold(format!("x-0: &a0 [{}]", "x".repeat(10_000)), |all, n| {
        format!("{all}\nx-{n}: &a{n} [*a{0}, *a{0}]", n - 1)
    });
    for (file, error) in [
        ("[".repeat(1 << 20), "nested more than 128 deep"),
        ("- ".repeat(100_000), "not valid YAML"),
        (aliases, "more than 16 MiB"),
        (entries("resources", 257, "{start: x}"), "256 resources"),
        (entries("consumers", 1025, "{topic: t, handler: {exec: x}}"), "1024 consumers"),
        (entries("consumers", 25_000, "{}"), "1024 consumers"),
        (entries("consumers", 1, "{topic: t, concurrency: 10001}"), "from 1 to 10000"),
        (entries("consumers", 1, "{topic: t, serial_by: 'regex:(?:x{999}){999}{999}'}"), "size limit"),
    ] {
        capped(&Site::new(&file), "$0 check").exits(2, error);
    }
    capped(&Site::local(), "$0 check -c /dev/zero").exits(2, "limit of 1 MiB");
}

#[test]
fn a_file_at_the_limits_passes() {
    let resources: String = (0..256).map(|number| format!("  r{number}: {{start: x}}\n")).collect();
    let consumers: String = (0..1024)
        .map(|number| format!("  c{number}: {{topic: t{number}, handler: {{exec: x}}}}\n"))
        .collect();
    capped(&Site::new(&format!("resources:\n{resources}consumers:\n{consumers}")), "$0 check").ok();
}

#[test]
fn an_endless_body_or_line_is_refused() {
    let site = Site::local().worker("");
    capped(&site, "$0 send orders --file /dev/zero").exits(2, "64 MiB at most");
    capped(&site, "yes | tr -d '\\n' | $0 send orders").exits(2, "64 MiB at most");
    capped(&site, "$0 send orders x --key $(printf %031000d 0)").exits(2, "30 KiB");
}

#[test]
fn a_workers_huge_line_is_not_kept() {
    let site = Site::local()
        .with("", "handler: {worker: head -c 600M /dev/zero; echo; exec python3 worker.py, processes: 1, start_timeout: 80s}");
    site.send("a", &[]);
    let mut app = site.start();
    site.done(1);
    assert!(app.logs("longer than 16 MiB").peak_memory_kib() < 200_000);
    app.stop();
}
