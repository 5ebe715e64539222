//! A call's way to its cell and back: as text or as a value, alone or among others, at any pace.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plugcell::{ErrorCode, Event, Plugin, ToolCall};
use serde_json::json;
use serde_json::value::RawValue;
use tokio::runtime::Builder;
use tokio::task::JoinSet;

use crate::support::{World, assert_contains, fixture};

#[tokio::test]
async fn json_text_and_typed_results_act_as_values_do_with_and_without_a_policy() {
    let world = World::new();
    let members = "echo: (input) => input, nothing() {}, typed: ({ n }: { n: number }) => n + 1";
    let path = world.capabilities("p", json!({}), members);
    for builder in [world.builder(), world.builder().policy(|_: &ToolCall| Ok(()))] {
        let plugin = builder.build().await.unwrap().load(&path).await.unwrap();
        for text in ["\u{0}0".to_owned(), "[{\"\\".repeat(200), "é".repeat(20_000)] {
            let call = plugin.call_json("echo", json!([text]).to_string()).session("\0");
            assert_eq!(call.parse::<[String; 1]>().await.unwrap(), [text]);
        }
        assert_eq!(plugin.call_json("typed", r#" {"n": 1} "#).parse::<u8>().await.unwrap(), 2);
        assert_eq!(plugin.call("nothing", ()).parse::<Box<RawValue>>().await.unwrap().get(), "null");

        let nested = |levels| ["[", "]"].map(|bracket| bracket.repeat(levels)).concat();
        plugin.call_json("nothing", nested(100)).await.unwrap();
        for (tool, json, code) in [
            ("echo", nested(101), ErrorCode::LimitExceeded),
            ("echo", r#"1, "tool": "nothing""#.to_owned(), ErrorCode::InvalidInput),
            ("typed", r#"{"n": "one"}"#.to_owned(), ErrorCode::InvalidInput),
        ] {
            assert_eq!(plugin.call_json(tool, json).await.unwrap_err().code, code);
        }
        assert_contains(plugin.call("echo", "text").parse::<u8>().await.unwrap_err().to_string(), "expected u8");
    }
}

#[tokio::test]
async fn a_call_is_sent_though_the_one_beside_it_is_refused() {
    let world = World::new();
    let mut limits = plugcell::Limits::default();
    limits.message_size = 10_000;
    let probe = world.host().await.load(fixture("cortex/probe")).limits(limits).await.unwrap();
    let (small, large) = tokio::join!(biased; probe.call("echo", "a"), probe.call("echo", "a".repeat(20_000)));
    assert_eq!((small.unwrap().value, large.unwrap_err().code), (json!("a"), ErrorCode::LimitExceeded));
}

#[tokio::test]
async fn a_call_fails_with_the_cause_when_its_cell_ends_before_it_waits() {
    let world = World::new();
    let host = world.host().await;
    let (probe, mut events) = (host.load(fixture("cortex/probe")).await.unwrap(), host.events());
    let mut call = probe.call("run", "await new Promise(() => {})").into_future();
    assert!(futures_util::poll!(&mut call).is_pending());
    kill(Pid::from_raw(probe.status().pid.unwrap()), Signal::SIGKILL).unwrap();
    while !matches!(events.recv().await.unwrap(), Event::Crashed { .. }) {}
    assert_contains(call.await.unwrap_err().to_string(), "SIGKILL");
}

/// Pauses on both sides fall around the moment when the other stops polling and goes to sleep.
async fn call_at_every_pace(plugin: Plugin, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for n in 0..1500 {
        let until =
            Instant::now() + Duration::from_micros(random.choice([0, 0, 0, 100, 130]).unwrap() + random.u64(..20));
        while Instant::now() < until {}
        let text = "x".repeat(random.choice([0, 0, 0, 900, 3000, 40_000]).unwrap());
        let input = json!({ "n": n, "text": text, "us": random.choice([0, 0, 0, 115]), "asks": random.u8(..8) == 0 });
        assert_eq!(plugin.call("echo", input.clone()).await.unwrap().value, input);
    }
}

#[test]
fn no_message_is_lost_or_left_waiting_at_any_pace() {
    let world = World::new();
    let members = "async echo(input, { state }) {
        for (const until = performance.now() + input.us / 1000; performance.now() < until; );
        if (input.asks) await state.set('n', input.n);
        return input;
    }";
    let path = world.capabilities("p", json!({}), members);
    for mut runtime in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        runtime.enable_all().build().unwrap().block_on(async {
            let plugin = world.host().await.load(&path).await.unwrap();
            call_at_every_pace(plugin.clone(), 0).await;
            (1..4).map(|seed| call_at_every_pace(plugin.clone(), seed)).collect::<JoinSet<_>>().join_all().await;
        });
    }
}
