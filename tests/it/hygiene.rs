//! What children inherit, and what is left of them.

use crate::support::*;

#[test]
fn no_child_outlives_a_killed_mqrun() {
    let site = Site::local().with(
        "resources: {app: {command: 'sleep 1000 & echo $! >> pids; echo ${$} >> pids; wait'}}",
        "concurrency: 1, handler: {worker: 'sleep 1000 & echo $! >> pids; echo ${$} >> pids; python3 worker.py'}",
    );
    site.send("hang", &[]);
    let mut app = site.start();
    site.begun(1);
    let mut pids: Vec<u32> = site.read("pids").lines().map(|pid| pid.parse().unwrap()).collect();
    pids.push(site.seen()[0]["pid"].as_u64().unwrap() as u32);
    assert!(pids.len() == 5 && pids.iter().copied().all(is_alive));
    app.end(SIGKILL);
    until("every child to be gone", || !pids.iter().copied().any(is_alive));
}

#[test]
fn children_inherit_no_descriptor_mask_or_notify_variable() {
    let site = Site::new(
        "resources:
           descriptors: {start: [ls, -m, /proc/self/fd]}
           signals: {start: [grep, -E, 'Sig(Blk|Ign)', /proc/self/status]}
           variables: {start: env > variables}",
    );
    let mut command = site.command("sh");
    command
        .args(["-c", r#"exec env --ignore-signal=HUP --block-signal=USR1,USR2 "$0" run 7</dev/null"#])
        .arg(program());
    let mut app =
        Process::spawn(command.env("NOTIFY_SOCKET", site.path("nobody")).env("WATCHDOG_USEC", "9000000"));
    app.logs("running: MQ_RUN=1").stop();
    // 3 is the folder that ls reads.
    assert_in_order(
        &app.log(),
        &[r#"0, 1, 2, 3 child="descriptors""#, "SigBlk:\t0000000000000000", "SigIgn:\t0000000000000000"],
    );
    let variables = site.read("variables");
    assert!(
        variables.contains("MQ_RUN_FILE=")
            && !variables.contains("NOTIFY_SOCKET")
            && !variables.contains("WATCHDOG")
    );
}

#[test]
fn a_child_that_floods_or_never_reads_blocks_nothing() {
    let site = Site::new(&format!(
        r#"grace: 200ms
resources: {{flood: {{command: yes}}, endless: {{command: cat /dev/zero}}}}
consumers:
  orders: {{topic: orders, {}}}
  deaf: {{topic: deaf, concurrency: 1, handler: {{worker: [sh, deaf.sh], stop_timeout: 100ms}}}}"#,
        Site::WORKER
    ));
    // Having read a byte, it has begun the message, and so is cut off.
    site.write("deaf.sh", r#"echo '{"ready": true}'; head -c 1 >begun; exec sleep 1000"#);
    site.write("large", "x".repeat(1 << 20));
    site.mqrun(&["send", "deaf", "--file", "large"]).ok();
    site.send_numbers(0..20);
    let mut app =
        Process::spawn(site.command("sh").args(["-c", r#"exec "$0" run 2>/dev/null"#]).arg(program()));
    site.done(20);
    until("the deaf worker to begin", || site.read("begun") == "{");
    assert!(app.peak_memory_kib() < 200 << 10);
    assert_eq!(app.end(SIGUSR2), 3);
}

#[test]
fn as_pid_1_it_reaps_orphans() {
    let site = Site::new(
        "resources: {app: {command: 'for n in 1 2 3; do (sleep 0.1 &); done; sleep 0.5; touch made; exec sleep 1000'}}",
    );
    let mut command = site.command("unshare");
    command
        .args(["--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"])
        .arg(program())
        .arg("run");
    let mut outer = Process::spawn(&mut command);
    outer.logs("pid=1").logs("running: MQ_RUN=1");
    let children = |pid: u32| -> Vec<u32> {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let lists: String = threads
            .map(|thread| std::fs::read_to_string(thread.unwrap().path().join("children")).unwrap())
            .collect();
        lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    };
    let mqrun = children(outer.pid())[0];
    until("the orphans", || site.path("made").exists());
    until("only the resource to be left", || children(mqrun).len() == 1);
    signal(mqrun, SIGTERM);
    assert_eq!(outer.wait(), 0);
}

#[test]
fn the_json_log_is_one_object_a_line() {
    let site = Site::new(r#"resources: {app: {start: [printf, 'a"b\033[2J\n']}}"#);
    let mut app = site.start_with(&[("MQRUN_LOG_FORMAT", "json")]);
    app.stop();
    let lines: Vec<serde_json::Value> =
        app.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(app.log().lines().all(|line| line.matches(r#""name":"#).count() <= 1));
    assert!(
        lines.iter().any(|line| line["span"] == serde_json::json!({"name": "resource", "subject": "app"}))
    );
    assert!(lines.iter().any(|line| line["child"] == "app" && line["message"] == r#"a"b\u{1b}[2J"#));
}
