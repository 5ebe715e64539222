//! The library, as an embedder's own tests use it.

use std::sync::{Arc, Mutex};

use plugcell::services::{Config, Memory, MemoryEntry, MemoryQuery, SqliteMemory, State, async_trait};
use plugcell::{ErrorCode, Host, Progress, Result, Service, Tool, ToolCall};
use serde_json::{Map, Value, json};

use crate::support::{World, assert_contains, eval, eval_fails, fixture, is_alive, wait_until};

#[derive(Clone, Default)]
struct Notebook(Arc<Mutex<Vec<String>>>);

#[async_trait]
impl State for Notebook {
    async fn load(&self, _plugin: &str) -> Result<Map<String, Value>> {
        Ok(Map::from_iter([("from".to_owned(), json!("state"))]))
    }

    async fn set(&self, _plugin: &str, key: &str, _value: Option<Value>) -> Result<()> {
        self.0.lock().unwrap().push(format!("state {key}"));
        Ok(())
    }
}

#[async_trait]
impl Config for Notebook {
    async fn load(&self, _plugin: &str) -> Result<Map<String, Value>> {
        Ok(Map::from_iter([("from".to_owned(), json!("config"))]))
    }

    async fn set(&self, _plugin: &str, key: &str, _value: Option<Value>) -> Result<()> {
        self.0.lock().unwrap().push(format!("config {key}"));
        Ok(())
    }
}

#[async_trait]
impl Memory for Notebook {
    async fn find(&self, query: MemoryQuery) -> Result<Vec<MemoryEntry>> {
        Ok(vec![MemoryEntry { text: format!("about {}", query.text.unwrap()), ..MemoryEntry::default() }])
    }

    async fn get(&self, _id: &str) -> Result<Option<MemoryEntry>> {
        Ok(None)
    }
}

#[tokio::test]
async fn each_service_can_be_replaced() {
    let (world, notebook) = (World::new(), Notebook::default());
    let host = world
        .builder()
        .state(notebook.clone())
        .config(notebook.clone())
        .memory(notebook.clone())
        .build()
        .await
        .unwrap();
    let probe = host.load(fixture("cortex/probe")).await.unwrap();
    let code = "await ctx.state.set('a', 1); await ctx.config.set('b', 2); ctx.log.info('said');
        return [ctx.state.get('from'), ctx.config.from, (await ctx.memory.search('tea'))[0].text]";
    assert_eq!(eval(&probe, code).await, json!(["state", "config", "about tea"]));
    assert_eq!(*notebook.0.lock().unwrap(), ["state a", "config b"]);
    assert_eq!(world.logs(), "[probe] said");
}

#[tokio::test]
async fn a_service_that_is_denied_is_refused_by_the_host() {
    let world = World::new();
    let probe = world.host().await.load(fixture("cortex/probe")).deny(Service::MemoryRead).await.unwrap();
    assert_contains(
        eval_fails(&probe, "await ctx.memory.recent()", ErrorCode::PermissionDenied).await.to_string(),
        "memory",
    );
    let raw = "await (await load('plugcell:///runtime/wire.ts')).request('memory.put', { text: 'forged' })";
    eval_fails(&probe, raw, ErrorCode::PermissionDenied).await;
}

#[tokio::test]
async fn without_init_or_a_program_building_says_what_to_do() {
    assert_contains(Host::builder().build().await.unwrap_err().help.as_ref().unwrap(), "plugcell::init()");
    let world = World::new();
    let host = world.builder().program("/bin/false").build().await.unwrap();
    assert_contains(host.load(fixture("cortex/hello")).await.unwrap_err().to_string(), "the template process ended");
}

#[tokio::test(flavor = "multi_thread")]
async fn many_tasks_share_a_plugin_and_each_gets_its_own_answer() {
    let world = World::new();
    let probe = world.host().await.load(fixture("cortex/probe")).await.unwrap();
    let tasks = (0..16).map(|task| {
        let probe = probe.clone();
        tokio::spawn(async move {
            for n in 0..500 {
                assert_eq!(probe.call("echo", json!([task, n])).await.unwrap().value, json!([task, n]));
            }
        })
    });
    futures_util::future::try_join_all(tasks).await.unwrap();
}

#[tokio::test]
async fn progress_arrives_in_order_before_the_result() {
    let (world, seen) = (World::new(), Arc::new(Mutex::new(Vec::new())));
    let probe = world.host().await.load(fixture("cortex/probe")).await.unwrap();
    let sink = Arc::clone(&seen);
    let note = move |news| {
        if let Progress::Progress { message, .. } = news {
            sink.lock().unwrap().extend(message)
        }
    };
    probe.call("run", "ctx.onProgress('one'); ctx.onProgress('two')").on_progress(note).await.unwrap();
    assert_eq!(*seen.lock().unwrap(), ["one", "two"]);
}

#[tokio::test]
async fn the_policy_covers_plugins_tools_and_the_embedders_own() {
    let world = World::new();
    let policy = |call: &ToolCall| if call.input == "no" { Err("not that".to_owned()) } else { Ok(()) };
    let host = world.builder().policy(policy).build().await.unwrap();
    host.load(fixture("cortex/probe")).await.unwrap();
    host.add_tool(Tool::new("echo", "", json!({ "type": "string" })), async |input| Ok(input));
    for owner in ["probe", "host"] {
        assert_eq!(host.call(owner, "echo", "yes").await.unwrap().text(), "yes");
        assert_eq!(host.call(owner, "echo", "no").await.unwrap_err().code, ErrorCode::Vetoed);
    }
}

#[tokio::test]
async fn the_best_memories_are_the_start_of_the_whole_ranking() {
    let (world, mut random) = (World::new(), fastrand::Rng::with_seed(12));
    let memory = SqliteMemory::new(world.path("memory.sqlite"));
    // Words are as unevenly common as in prose.
    let mut text = |most| {
        (0..random.usize(1..most)).map(|_| format!("w{} ", 500_f64.powf(random.f64()) as u32)).collect::<String>()
    };
    let entry = |n: usize| MemoryEntry {
        text: text(30),
        kind: ["episodic", "semantic"][n % 7 / 6].to_owned(),
        ..Default::default()
    };
    memory.put_all((0..2000).map(entry).collect()).await.unwrap();
    for round in 0..100 {
        let types = Vec::from_iter((round % 4 == 0).then(|| "semantic".to_owned()));
        let query = MemoryQuery { text: Some(text(7)), types, limit: 5000, ..Default::default() };
        let (limit, offset) = (1 + round % 5, round % 3);
        let ids = async |query| memory.find(query).await.unwrap().into_iter().map(|entry| entry.id).collect::<Vec<_>>();
        let whole = ids(query.clone()).await.into_iter().skip(offset as usize).take(limit as usize);
        assert_eq!(ids(MemoryQuery { limit, offset, ..query }).await, whole.collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn dropping_the_last_handle_ends_every_process_and_writes_state_json() {
    let world = World::new();
    let host = world.host().await;
    let probe = host.load(fixture("cortex/probe")).await.unwrap();
    let pids = [eval(&probe, "await ctx.state.set('a', 1); return process.pid").await, json!(host.template_pid())];
    drop((host, probe));
    wait_until("the cell and the template ended", || !pids.iter().any(is_alive)).await;
    assert_eq!(std::fs::read_to_string(world.stored("probe").join("state.json")).unwrap(), r#"{"a":1}"#);
}

#[tokio::test]
async fn a_lazy_load_starts_no_cell_until_it_is_called_or_its_files_change() {
    let world = World::new();
    let path = world.capabilities("p", json!({}), "old: () => 1");
    let load = async || world.host().await.load(&path).lazy().await.unwrap();
    assert!(load().await.status().running);
    let recalled = load().await;
    assert!(!recalled.status().running && recalled.catalog().tool("old").is_some());
    assert_eq!(recalled.call("old", ()).await.unwrap().value, 1);
    world.capabilities("p", json!({}), "fresh: () => 2");
    assert!(load().await.catalog().tool("fresh").is_some());
}

#[tokio::test]
async fn a_hostile_schema_cannot_stall_the_host() {
    let world = World::new();
    let members = "loop: { input: { allOf: [{ $ref: '#' }] }, handler: () => 'ran' },
        pattern: { input: { type: 'string', pattern: '^(a+)+$' }, handler: () => 'ran' },
        bomb: { input: { $ref: '#/$defs/0', $defs: Array.from({ length: 60 }, (_, i) => i == 59 ? false : { anyOf: Array(2).fill({ $ref: `#/$defs/${i + 1}` }) }) }, handler: () => 'ran' }";
    let plugin = world.host().await.load(world.capabilities("p", json!({}), members)).await.unwrap();
    for tool in ["loop", "bomb"] {
        assert_eq!(plugin.call(tool, 1).await.unwrap().value, "ran");
    }
    assert_eq!(plugin.call("pattern", "a".repeat(80) + "b").await.unwrap_err().code, ErrorCode::InvalidInput);
}
