//! Its streams, signals, user and end.

use std::io::{Read, Write};
use std::process::Stdio;

use super::{Way, shared, twins};
use crate::support::*;

const NOWHERE: &str = "127.0.0.1:1";
const BURST: &str = r#"
import sys
for number in range(5000):
    print('{"level": "INFO", "number": %d, "text": "%s"}' % (number, "x" * 200))
print('{"level": "ERROR", "trace": "%s"}' % ("长" * 700_000))
sys.stdout.flush()
open("printed", "w")
"#;

/// A file whose resource `app` has these settings and a gateway.
fn with_app(name_server: &str, settings: &str) -> String {
    format!(
        "brokers: {{main: {{rocketmq: '{name_server}'}}}}\nresources: {{app: {{gateway: main, {settings}}}}}"
    )
}

#[test]
fn its_output_is_untouched_whatever_the_level_of_the_log() {
    let output = twins(|way| {
        let site = Site::local();
        let mut command = way.command(&site, NOWHERE, &["python3", "-c", BURST]);
        let output = command.env("MQRUN_LOG", "warn").output().unwrap();
        (checksum(&output.stdout), String::from_utf8(output.stderr).unwrap())
    });
    assert_eq!(output.1, "");

    let site = Site::new(&with_app(NOWHERE, "command: [python3, burst.py], restart: on-failure"));
    site.write("burst.py", BURST);
    assert_eq!(checksum(&site.command(program()).arg("run").output().unwrap().stdout), output.0);
}

fn with_a_burst_to_log() -> (Site, std::process::Child) {
    let site = Site::new("resources: {app: {command: [python3, burst.py], restart: on-failure}}");
    site.write("burst.py", BURST);
    let instance = site.command(program()).arg("run").stderr(Stdio::piped()).spawn().unwrap();
    site.status_shows("app: up");
    (site, instance)
}

#[test]
fn logged_output_is_whole_and_waits_for_a_slow_reader() {
    let (site, mut instance) = with_a_burst_to_log();
    sleep_ms(2000);
    assert!(!site.path("printed").exists());
    let mut log = String::new();
    instance.stderr.take().unwrap().read_to_string(&mut log).unwrap();
    assert!(instance.wait().unwrap().success());
    assert_eq!(
        [r#""level": "INFO""#, "ERROR", "长"].map(|text| log.matches(text).count()),
        [5000, 1, 700_000]
    );
}

#[test]
fn a_log_that_nobody_reads_does_not_hold_up_the_exit() {
    let (_site, mut instance) = with_a_burst_to_log();
    sleep_ms(500);
    signal(instance.id(), SIGTERM);
    until("the exit", || instance.try_wait().unwrap().is_some());
    assert!(instance.wait().unwrap().success());
}

#[test]
fn a_workers_output_is_logged_whole() {
    let site =
        Site::local().with("", "handler: {worker: 'python3 burst.py; exec python3 worker.py', processes: 1}");
    site.write("burst.py", BURST);
    let mut instance = site.start();
    instance.stop();
    assert_eq!(
        [r#""level": "INFO""#, "长"].map(|text| instance.log().matches(text).count()),
        [5000, 700_000]
    );
}

#[test]
fn a_long_shutdown_is_not_cut_off() {
    const SCRIPT: &str =
        "trap 'sleep 12; echo destroyed; exit' TERM; echo serving; while :; do sleep 0.1; done";
    let has_finished = twins(|way| {
        let site = Site::new(&with_app(NOWHERE, "command: [python3, app.py]"));
        site.write(
            "app.py",
            format!(
                "import subprocess, signal\nchild = subprocess.Popen(['sh', '-c', {SCRIPT:?}])\n{}",
                "signal.signal(15, lambda *_: child.terminate())\nchild.wait()"
            ),
        );
        let mut process = match way {
            Way::Straight => Process::spawn(site.command("python3").arg("app.py")),
            Way::Behind => site.start(),
        };
        process.logs("serving");
        (process.end(SIGTERM), process.log().contains("destroyed"))
    });
    assert_eq!(has_finished, (0, true));
}

#[test]
fn sigquit_and_the_pid_in_the_status_reach_a_jvm_behind_a_shell() {
    twins(|way| {
        let site = Site::on(&shared(), 1);
        let mut app = App::new(&site, Client::Java5, "");
        if way == Way::Behind {
            app.0.splice(..0, ["sh", "-c", "\"$@\"; exit", "sh"].map(Into::into));
        }
        let mut process = way.start(&site, &app);
        process.signal(SIGQUIT);
        process.logs("Full thread dump");
        signal(way.pid(&site, &process), SIGQUIT);
        process.logs_times("Full thread dump", 2);
        site.send("a", &[]);
        site.done(1);
        process.is_running()
    });
}

#[test]
fn it_reads_its_stdin_and_gives_its_exit_status() {
    let status = twins(|way| {
        let site = Site::local();
        let mut command = way.command(&site, NOWHERE, &["sh", "-c", "read status; exit $status"]);
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(b"42\n").unwrap();
        child.wait().unwrap().code()
    });
    assert_eq!(status, Some(42));
}

#[test]
fn it_reads_from_a_terminal() {
    const TYPE: &str = "import os, pty, sys\npid, terminal = pty.fork()\npid or os.execvp(sys.argv[1], sys.argv[1:])\n\
                        os.write(terminal, b'42\\n')\nsys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))";
    let status = twins(|way| {
        let site = Site::local();
        let inner = way.command(&site, NOWHERE, &["sh", "-c", "read status; exit ${status:-7}"]);
        let mut command = site.command("python3");
        command.args(["-c", TYPE]).arg(inner.get_program()).args(inner.get_args());
        Output::of(command.current_dir(site.path("pod")).env("NAMESRV_ADDR", NOWHERE)).code
    });
    assert_eq!(status, 42);
}

#[test]
fn it_may_drop_to_another_user() {
    let script = std::fs::read_to_string(format!("{ROOT}/tests/fixtures/ask_route.py")).unwrap();
    let has_route = twins(|way| {
        let site = Site::on(&shared(), 1);
        let drop_root = "cd /; setpriv --reuid 65534 --regid 65534 --clear-groups /usr/bin/python3 -c \"$0\" $NAMESRV_ADDR $1 ''";
        let words = ["sh", "-c", drop_root, &script, &site.topic];
        Output::of(&mut way.command(&site, &shared().name_server, &words)).ok().contains("brokerDatas")
    });
    assert!(has_route);
}

#[test]
fn a_stray_client_is_no_stranger_and_fails_no_pause() {
    let (site, gateway) = Site::on(&shared(), 1).with_gateway();
    let site = site.listener(Client::Go, "", "");
    let mut instance = site.start_listening();
    let header =
        br#"{"code":105,"language":"JAVA","version":1,"opaque":1,"flag":0,"extFields":{"topic":"t"}}"#;
    let sizes = [4 + header.len(), header.len()].map(|size| (size as u32).to_be_bytes());
    instance.signal(SIGSTOP);
    for request in [&[sizes.as_flattened(), header].concat()[..], b"GET / HTTP/1.1\r\n\r\n"] {
        std::net::TcpStream::connect(&gateway).unwrap().write_all(request).unwrap();
    }
    instance.signal(SIGCONT);
    instance.logs("before its user could be told").logs("the gateway closed a connection");
    site.mqrun(&["pause"]).ok();
    instance.stop();
    assert!(!instance.log().contains("another user"));
}

#[test]
fn a_program_that_its_script_leaves_behind_is_followed() {
    for settings in
        ["command: sh start.sh, ready: {exec: test -s pid}", "start: sh start.sh, stop: kill $(cat pid)"]
    {
        let site = Site::on(&shared(), 1);
        let words = App::new(&site, Client::Go, "").0.join(" ");
        site.write("start.sh", format!("nohup {words} > out 2>&1 &\n(sleep 0.1; echo $! > pid) &"));
        site.write("mqrun.yaml", with_app(&shared().name_server, settings));
        let mut instance = site.start_listening();
        let first = site.app_pid().unwrap();
        assert_eq!(site.read("pid").trim(), first.to_string());
        signal(first, SIGKILL);
        instance.logs("the process that its script left behind is gone").logs_times("ready in", 2);
        site.send("a", &[]);
        site.done(1);
        let second = site.app_pid().unwrap();
        instance.stop();
        assert!(first != second && !is_alive(second));
    }
}
