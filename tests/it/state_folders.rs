//! A command acts on its own file's instance, and an instance only on what was its own.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn a_command_leaves_the_instance_of_another_file_alone() {
    let site = Site::local().worker("");
    site.write("mails.yaml", site.read("mqrun.yaml").replace("orders", "mails"));
    let mut app = site.start();
    for command in ["stop", "pause", "reload", "status"] {
        site.mqrun(&[command, "-c", "mails.yaml"]).exits(1, "runs mqrun.yaml, and not ");
    }
    site.mqrun(&["status"]).exits(0, "running");
    site.mqrun(&["stop"]).ok();
    assert_eq!(app.wait(), 0);
}

#[test]
fn a_command_does_not_use_a_state_folder_that_its_instance_does_not_have() {
    let site = Site::local().worker("");
    let mut app = site.start_with(&[("STATE_DIRECTORY", "unit")]);
    for command in [&["send", "orders", "a"][..], &["dead", "list", "orders"], &["status"], &["stop"]] {
        site.mqrun(command).exits(1, &format!("has the state folder {}", site.path("unit").display()));
    }
    assert!(!site.path(".mqrun").exists());
    site.mqrun(&["send", "orders", "a", "--state-dir", "unit"]).ok();
    site.done(1);
    app.stop();
}

#[test]
fn only_its_owner_can_read_the_local_broker_in_a_folder_that_was_there() {
    let site = Site::local().worker("");
    std::fs::create_dir(site.path(".mqrun")).unwrap();
    let mode = |name: &str| site.path(name).metadata().unwrap().permissions().mode() & 0o777;
    site.send("a", &[]);
    assert_eq!(mode(".mqrun/local.db"), 0o600);
    std::fs::set_permissions(site.path(".mqrun/local.db"), PermissionsExt::from_mode(0o644)).unwrap();
    let _app = site.start();
    site.done(1);
    assert_eq!([".mqrun/local.db", ".mqrun/local.db-wal"].map(mode), [0o600; 2]);
}

#[test]
fn a_member_on_a_copy_of_a_live_members_folder_frees_nothing() {
    for site in [Site::on(&Cluster::shared(Version::V5), 2), Site::on_sql(Kind::Postgres)] {
        let site = site.worker("ordered: true");
        site.send("gate", &["--key", "a"]);
        site.send("gate:2", &["--key", "b"]);
        let mut live = site.start();
        site.begun(if site.read("mqrun.yaml").contains("rocketmq") { 2 } else { 1 });
        Output::of(site.command("cp").args(["-r", ".mqrun", "copy"])).ok();
        let mut second = site.start_with(&[("MQRUN_STATE_DIR", "copy")]);
        second.logs("consuming");
        sleep_ms(2000);
        site.write("gate", "");
        site.done(2);
        live.stop();
        second.stop();
        site.assert_exactly_once(2);
    }
}
