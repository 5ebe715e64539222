//! Shell deadlines, incomplete model replies, and storage that two hosts share.

use plugcell::Service;
use serde_json::json;

use super::get_fixture;
use crate::support::World;

#[test]
fn a_shell_deadline_ends_the_commands_descendants() {
    // The loops use only builtins, which `--allow-run=bash` permits.
    for grant in ["--allow-run", "--allow-run=bash"] {
        for prologue in ["", "trap '' TERM;"] {
            let world = World::new();
            let command = format!("({prologue} echo $BASHPID; while :; do :; done) & wait");
            let input = json!({ "command": command, "timeoutMs": 1000 }).to_string();
            let result = world.value(&[grant, &get_fixture("services.ts"), "sh-descendant", &input]);
            assert_eq!(result, json!({ "timedOut": true, "isRunning": false }), "{grant}: {command}");
        }
    }
}

#[tokio::test]
async fn only_a_stop_finish_is_a_successful_reply() {
    let world = World::new();
    let host = world.host().await;
    let source = std::fs::read_to_string(get_fixture("provider.ts")).unwrap();
    host.load(get_fixture("provider.ts")).config("provides", true).await.unwrap();
    let consumer = host.load(world.write("consumer.ts", source)).allow(Service::Llm).await.unwrap();
    for (prompt, expected) in [
        ("stop", ["stop", "partial"]),
        ("max-tokens", ["max-tokens", "partial"]),
        ("error", ["error", ""]),
        ("tool-calls", ["error", ""]),
        ("content-filter", ["error", ""]),
        ("none", ["error", ""]),
    ] {
        let output = consumer.call("stream", json!({ "prompt": prompt })).await.unwrap();
        assert_eq!(output.value, json!(expected), "{prompt}");
    }
}

#[tokio::test]
async fn two_hosts_keep_each_others_records_and_settings() {
    let world = World::new();
    let (first_host, second_host) = (world.host().await, world.host().await);
    let first = first_host.load(get_fixture("records.ts")).await.unwrap();
    let second = second_host.load(get_fixture("records.ts")).await.unwrap();
    first.call("add", json!({ "key": "a" })).await.unwrap();
    second.call("add", json!({ "key": "b" })).await.unwrap();
    let output = first.call("add", json!({ "key": "c" })).await.unwrap();
    assert_eq!(output.value, json!([["a", "b", "c"], ["a", "b", "c"]]));
}
