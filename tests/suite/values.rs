//! What becomes of values, and of things that are not quite values, on their way out of a cell.

use plugcell::{ErrorCode, Limits, Plugin};
use serde_json::{Value, json};

use crate::support::{World, assert_contains, eval, eval_fails, fixture};

async fn probe(world: &World) -> Plugin {
    world.host().await.load(fixture("cortex/probe")).await.unwrap()
}

#[tokio::test]
async fn values_that_json_lacks_are_converted() {
    let world = World::new();
    let probe = probe(&world).await;
    for (code, expected) in [
        ("undefined", json!(null)),
        ("[undefined, Symbol(), () => 1, NaN, , 1]", json!([null, null, null, null, null, 1])),
        ("({ a: undefined, b: Symbol(), c: null })", json!({ "c": null })),
        ("2n ** 70n", json!("1180591620717411303424")),
        ("({ at: new Date(0), bad: new Date(NaN) })", json!({ "at": "1970-01-01T00:00:00.000Z", "bad": null })),
        ("new Map([['a', new Set([1n])], [2, 3]])", json!({ "2": 3, "a": ["1"] })),
        (
            "[new Uint8Array([104, 105]), Buffer.from('hi'), new Uint8Array([104, 105]).buffer]",
            json!(["aGk=", "aGk=", "aGk="]),
        ),
        ("({ ['k\\ud800']: 'a\\udc00b' })", json!({ "k\u{fffd}": "a\u{fffd}b" })),
        (r"['\\ud800', '\\\ud800', '\ud83d\ude00']", json!([r"\ud800", "\\\u{fffd}", "\u{1f600}"])),
        ("JSON.parse('{\"__proto__\": 1, \"n\": \"\\\\u00000\"}')", json!({ "__proto__": 1, "n": "\u{0}0" })),
        ("new (class { x = 1; get y() { return 2; } })()", json!({ "x": 1 })),
        ("((shared) => [shared, shared])({ n: 1 })", json!([{ "n": 1 }, { "n": 1 }])),
    ] {
        assert_eq!(eval(&probe, &format!("return {code}")).await, expected, "{code}");
    }
}

#[tokio::test]
async fn what_cannot_be_sent_is_an_error_that_names_its_path() {
    let world = World::new();
    let probe = probe(&world).await;
    for (code, words) in [
        ("const a = { list: [{}] }; a.list[0].back = a; return { a }", "$.a.list[0].back refers back to $.a"),
        ("const m = new Map(); m.set('me', m); return m", "$.me refers back to $"),
        ("return { a: { get b() { throw new Error('no') } } }", "$.a.b could not be read: no"),
        ("let deep = []; for (let i = 0; i < 1e5; i++) deep = [deep]; return deep", "more than 100 levels"),
        ("throw 'plain text'", "plain text"),
        ("throw { code: 7n }", "code: 7n"),
        ("throw Symbol('odd')", "Symbol(odd)"),
        ("throw null", "null"),
        ("throw new Proxy({}, { get() { throw 1 }, getPrototypeOf() { throw 1 } })", "cannot be read"),
    ] {
        assert_contains(&eval_fails(&probe, code, ErrorCode::PluginError).await.message, words);
    }
    assert_eq!(probe.status().restarts, 0);
}

fn arbitrary(random: &mut fastrand::Rng, depth: u32) -> Value {
    let text = |random: &mut fastrand::Rng| {
        let length = if random.u8(..20) == 0 { 20_000 } else { random.usize(..6) };
        (0..length)
            .map(|_| random.choice(['\0', '1', 'a', '"', '\\', '\n', 'é', '€', '😀']).unwrap())
            .collect::<String>()
    };
    match random.u8(..if depth == 0 { 4 } else { 6 }) {
        0 => Value::Null,
        1 => random.bool().into(),
        2 => random.i32(..).into(),
        3 => text(random).into(),
        4 => (0..random.u8(..4)).map(|_| arbitrary(random, depth - 1)).collect(),
        _ => (0..random.u8(..4)).map(|_| (text(random), arbitrary(random, depth - 1))).collect(),
    }
}

#[tokio::test]
async fn any_json_comes_back_as_it_went() {
    let (world, mut random) = (World::new(), fastrand::Rng::with_seed(7));
    let probe = probe(&world).await;
    for value in
        (0..300).map(|_| arbitrary(&mut random, 4)).chain([json!({ "big": "é".repeat(3 << 20), "pi": 0.1 + 0.2 })])
    {
        assert!(probe.call("echo", value.clone()).await.unwrap().value == value, "{value:.200}");
    }
}

#[tokio::test]
async fn messages_past_the_limits_are_refused_in_both_directions() {
    let (world, mut limits) = (World::new(), Limits::default());
    limits.message_size = 100_000;
    let probe = world.host().await.load(fixture("cortex/probe")).limits(limits).await.unwrap();
    let deep = (0..101).fold(json!(1), |inner, _| json!([inner]));
    for input in [json!("x".repeat(100_001)), deep] {
        assert_eq!(probe.call("echo", input).await.unwrap_err().code, ErrorCode::LimitExceeded);
    }
    eval_fails(&probe, "return 'x'.repeat(100_001)", ErrorCode::LimitExceeded).await;
    assert_eq!((eval(&probe, "return 1").await, probe.status().restarts), (json!(1), 0));
}

#[tokio::test]
async fn a_plugin_that_replaces_json_is_still_understood() {
    let world = World::new();
    let probe = probe(&world).await;
    assert_eq!(eval(&probe, "JSON.stringify = JSON.parse = () => '{'; return { a: 1 }").await, json!({ "a": 1 }));
    assert_eq!(probe.call("echo", json!([2])).await.unwrap().value, json!([2]));
}
