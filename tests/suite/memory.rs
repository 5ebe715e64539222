//! The agent's memory: search in any script, migration, read-only stores, and scans during writes.

use std::collections::HashSet;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use plugcell::services::{Memory, MemoryEntry, MemoryOrder, MemoryQuery, SqliteMemory, async_trait};
use serde_json::{Value, json};

use crate::support::{PROGRAM, Ran, World, fixture};

const DATABASE: &str = "store/data/memory.sqlite";

fn list_texts(entries: &Value) -> Vec<&str> {
    entries.as_array().unwrap().iter().map(|entry| entry["text"].as_str().unwrap()).collect()
}

fn search_memory(world: &World, query: &str) -> Value {
    world.run(&["memory", "search", "--json", query]).ok().json()
}

fn create_format_1_database(world: &World) {
    let connection = rusqlite::Connection::open(world.write(DATABASE, "")).unwrap();
    connection.execute_batch(include_str!("../../fixtures/memory/format-1.sql")).unwrap();
}

/// Runs the program in a mount namespace in which the store is read-only.
fn run_read_only(world: &World, arguments: &[&str]) -> Ran {
    let script = r#"mount --bind -o ro "$PLUGCELL_HOME" "$PLUGCELL_HOME" && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["-rm", "sh", "-c", script, "sh", PROGRAM]).args(arguments).current_dir(world.path("work"));
    Ran::of(command.env("PLUGCELL_HOME", world.path("store")).env("HOME", world.path("home")))
}

/// Stores the entries `0..count`, whose sort keys have long runs of ties.
async fn create_numbered_memory(world: &World, count: usize) -> SqliteMemory {
    let create_entry = |index: usize| MemoryEntry {
        id: index.to_string(),
        text: format!("fact {index}{}", " padding".repeat(index % 7)),
        importance: [0.25, 0.5, 0.75][index % 3],
        created_at: format!("2026-01-0{}T00:00:00.000Z", 1 + index % 4),
        ..MemoryEntry::default()
    };
    let memory = SqliteMemory::new(world.path("numbered.sqlite"));
    memory.put_all((0..count).map(create_entry).collect()).await.unwrap();
    memory
}

#[test]
fn search_finds_words_in_any_script_and_normalization_form() {
    let world = World::new();
    let texts = [
        "用户喜欢喝绿茶，住在北京",
        "我用Python写脚本",
        "東京でサーバーを使う",
        "사용자는 녹차를 좋아합니다",
        "Ada sent her re\u{301}sume\u{301}",
        "ฉันชอบกินข้าวผัด",
        "shipped 🚀",
    ];
    for text in texts {
        world.run(&["memory", "add", text]).ok();
    }
    let queries: [&[&str]; 7] = [
        &["绿茶", "茶", "绿茶 北京", "用户喜欢喝什么？", "coffee 绿茶"],
        &["python", "python写", "Ｐｙｔｈｏｎ"],
        &["東京", "サーバー", "ｻｰﾊﾞｰ"],
        &["녹차", "\u{1102}\u{1169}\u{11a8}\u{110e}\u{1161}"],
        &["résumé", "resumes", "re\u{301}sume\u{301}"],
        &["ข้าว"],
        &["🚀", "shipping"],
    ];
    for (expected, queries) in texts.into_iter().zip(queries) {
        for query in queries {
            assert_eq!(list_texts(&search_memory(&world, query)), [expected], "{query}");
        }
    }
    assert_eq!(search_memory(&world, "南京"), json!([]));
}

#[tokio::test]
async fn replacing_or_deleting_an_entry_updates_the_index() {
    let world = World::new();
    let memory = SqliteMemory::new(world.path(DATABASE));
    let count_matches = async |text: &str| {
        memory.find(MemoryQuery { text: Some(text.to_owned()), ..MemoryQuery::default() }).await.unwrap().len()
    };
    for text in ["喜欢绿茶", "likes coffee", "喜欢咖啡"] {
        memory.put(MemoryEntry { id: "a".to_owned(), text: text.to_owned(), ..MemoryEntry::default() }).await.unwrap();
    }
    assert_eq!((count_matches("绿茶 coffee").await, count_matches("咖啡").await), (0, 1));
    memory.delete("a").await.unwrap();
    memory.put(MemoryEntry { text: "reuses the row id".to_owned(), ..MemoryEntry::default() }).await.unwrap();
    assert_eq!(count_matches("咖啡").await, 0);
}

#[test]
fn a_database_of_format_1_is_migrated_with_every_field() {
    let world = World::new();
    create_format_1_database(&world);
    let expected = json!([{
        "id": "english", "type": "semantic", "text": "The user deploys on Fridays", "importance": 0.9,
        "tags": ["work"], "metadata": { "n": 1 }, "created_at": "2026-01-01T00:00:00.000Z", "score": 1.0,
    }]);
    assert_eq!(search_memory(&world, "deploying"), expected);
    assert_eq!(search_memory(&world, "北京")[0]["id"], "chinese");
    world.run(&["memory", "remove", "chinese"]).ok();
    assert_eq!(search_memory(&world, "北京"), json!([]));
}

#[test]
fn a_database_of_a_newer_format_is_rejected() {
    let world = World::new();
    rusqlite::Connection::open(world.write(DATABASE, "")).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
    let ran = world.run(&["memory", "list"]);
    assert!(ran.code != 0 && ran.stderr.contains("format 99 needs a newer plugcell"), "{ran:#?}");
}

#[test]
fn a_read_only_store_is_listed_and_searched_before_and_after_migration() {
    let world = World::new();
    create_format_1_database(&world);
    for expected_count in [2, 3] {
        assert_eq!(run_read_only(&world, &["memory", "list"]).ok().stdout.lines().count(), expected_count);
        assert_eq!(run_read_only(&world, &["memory", "search", "--json", "绿茶"]).ok().json()[0]["id"], "chinese");
        assert_ne!(run_read_only(&world, &["memory", "add", "refused"]).code, 0);
        world.run(&["memory", "add", "accepted"]).ok();
    }
}

#[tokio::test]
async fn an_anchor_selects_the_same_page_as_its_offset() {
    let world = World::new();
    let memory = create_numbered_memory(&world, 40).await;
    for order in [MemoryOrder::Recent, MemoryOrder::Important] {
        let all = memory.find(MemoryQuery { order, limit: 40, ..MemoryQuery::default() }).await.unwrap();
        for (index, expected) in all.windows(15).enumerate() {
            let query = MemoryQuery { order, limit: 15, anchor: Some(expected[0].clone()), ..MemoryQuery::default() };
            assert_eq!(memory.find(query.clone()).await.unwrap(), expected);
            let moved = MemoryEntry { importance: 1.0, ..all[0].clone() };
            let query = MemoryQuery { offset: index as u32, anchor: Some(moved), ..query };
            assert_eq!(memory.find(query).await.unwrap(), expected);
        }
    }
}

#[test]
fn an_anchor_is_not_sent_to_rpc_clients() {
    let query = MemoryQuery { anchor: Some(MemoryEntry::default()), ..MemoryQuery::default() };
    assert_eq!(json!(query), json!(MemoryQuery::default()));
}

#[tokio::test]
async fn a_score_does_not_depend_on_the_page() {
    let world = World::new();
    let memory = create_numbered_memory(&world, 20).await;
    let query = MemoryQuery { text: Some("fact".to_owned()), limit: 20, ..MemoryQuery::default() };
    let all = memory.find(query.clone()).await.unwrap();
    assert_eq!(memory.find(MemoryQuery { offset: 10, ..query }).await.unwrap(), &all[10..]);
}

/// Changes the newest entries before each page of a scan.
struct ChangingMemory {
    inner: SqliteMemory,
    supports_anchor: bool,
    max_page_size: u32,
    insert_count: usize,
    delete_count: u32,
    page_count: AtomicUsize,
}

#[async_trait]
impl Memory for ChangingMemory {
    async fn find(&self, query: MemoryQuery) -> plugcell::Result<Vec<MemoryEntry>> {
        if (1..4).contains(&self.page_count.fetch_add(1, Ordering::Relaxed)) {
            for entry in self.inner.find(MemoryQuery { limit: self.delete_count, ..MemoryQuery::default() }).await? {
                self.inner.delete(&entry.id).await?;
            }
            self.inner.put_all(vec![MemoryEntry::default(); self.insert_count]).await?;
        }
        let anchor = query.anchor.clone().filter(|_| self.supports_anchor);
        self.inner.find(MemoryQuery { anchor, limit: query.limit.min(self.max_page_size), ..query }).await
    }

    async fn get(&self, id: &str) -> plugcell::Result<Option<MemoryEntry>> {
        self.inner.get(id).await
    }
}

#[tokio::test]
async fn a_scan_returns_each_entry_once_during_writes_with_any_backend() {
    const ENTRY_COUNT: usize = 5000;
    for (supports_anchor, max_page_size, insert_count, delete_count) in
        [(true, 10_000, 7, 0), (true, 10_000, 0, 7), (false, 10_000, 7, 0), (false, 10_000, 0, 7), (false, 300, 3, 9)]
    {
        let world = World::new();
        let (inner, page_count) = (create_numbered_memory(&world, ENTRY_COUNT).await, AtomicUsize::new(0));
        let memory = ChangingMemory { inner, supports_anchor, max_page_size, insert_count, delete_count, page_count };
        let host = world.builder().memory(memory).build().await.unwrap();
        let probe = host.load(fixture("timps/probe.ts")).accept_all().await.unwrap();
        let keys = probe.run("eval", ["return (await load()).map(({ key }) => key)"]).await.unwrap().value;
        let keys: Vec<String> = serde_json::from_value(keys).unwrap();
        let distinct_keys: HashSet<&String> = keys.iter().collect();
        assert_eq!(distinct_keys.len(), keys.len());
        assert!((0..ENTRY_COUNT).all(|index| distinct_keys.contains(&format!("id:{index}"))));
    }
}
