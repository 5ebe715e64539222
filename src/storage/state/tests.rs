use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::index::MAX_TRACKED_CHANGES;
use super::*;
use crate::error::ErrorCode;
use crate::store::Store;

const NO_LIMIT: usize = usize::MAX;

struct Fixture {
    _root: tempfile::TempDir,
    backend: FileState,
    snapshot: PathBuf,
    journal: PathBuf,
}

fn create_fixture() -> Fixture {
    let root = tempfile::tempdir().unwrap();
    let store = Store::new(root.path().to_owned());
    let snapshot = store.plugin("p").state();
    Fixture { _root: root, backend: FileState::new(store), journal: snapshot.with_extension("journal"), snapshot }
}

fn create_write(key: &str, json: Option<&str>, base_revision: Option<u64>) -> StateWrite {
    StateWrite { key: key.to_owned(), json: json.map(str::to_owned), base_revision, sequence: 0 }
}

async fn write_one(session: &Arc<dyn StateSession>, key: &str, json: Option<&str>, base: Option<u64>) -> Result<()> {
    session.write(vec![create_write(key, json, base)]).await.remove(0)
}

async fn read_entries(session: &Arc<dyn StateSession>) -> Value {
    let entries = session.read_changes().await.unwrap().entries;
    Value::Object(entries.into_iter().map(|(key, json)| (key, json.into())).collect())
}

#[derive(Default)]
struct MemoryState(Mutex<Map<String, Value>>);

#[async_trait]
impl State for MemoryState {
    async fn load(&self, _plugin: &str) -> Result<Map<String, Value>> {
        Ok(self.0.lock().clone())
    }

    async fn set(&self, _plugin: &str, key: &str, value: Option<Value>) -> Result<()> {
        let mut values = self.0.lock();
        match value {
            Some(value) => values.insert(key.to_owned(), value),
            None => values.swap_remove(key),
        };
        Ok(())
    }
}

#[tokio::test]
async fn a_plugin_without_state_creates_no_file() {
    let fixture = create_fixture();
    let session = fixture.backend.open("p", NO_LIMIT);
    assert!(session.read_changes().await.unwrap().is_empty() && !session.is_stale());
    session.close().await;
    assert!(!fixture.journal.parent().unwrap().exists());
}

#[tokio::test]
async fn a_write_from_an_outdated_read_is_refused_and_a_blind_write_wins() {
    let (fixture, adapted) = (create_fixture(), adapt_state(MemoryState::default()));
    for backend in [&fixture.backend as &dyn StateBackend, &*adapted] {
        let (first, second) = (backend.open("p", NO_LIMIT), backend.open("p", NO_LIMIT));
        let base = Some(first.read_changes().await.unwrap().revision);
        write_one(&second, "list", Some("[1]"), None).await.unwrap();
        let error = write_one(&first, "list", Some("[2]"), base).await.unwrap_err();
        assert!(error.code == ErrorCode::Unavailable && error.message.contains("\"list\""), "{error}");
        write_one(&first, "other", Some("1"), base).await.unwrap();
        write_one(&first, "list", Some("[3]"), None).await.unwrap();
        write_one(&first, "list", Some("[3,4]"), base).await.unwrap();
        assert!(first.read_changes().await.unwrap().is_empty());
        assert_eq!(read_entries(&second).await, serde_json::json!({ "list": "[3,4]", "other": "1" }));
    }
}

#[tokio::test]
async fn a_conflict_is_detected_after_its_revision_was_discarded() {
    let fixture = create_fixture();
    let (first, second) = (fixture.backend.open("p", NO_LIMIT), fixture.backend.open("p", NO_LIMIT));
    let old_revision = first.read_changes().await.unwrap().revision;
    second.write((0..=MAX_TRACKED_CHANGES).map(|key| create_write(&key.to_string(), Some("1"), None)).collect()).await;
    first.read_changes().await.unwrap();
    write_one(&second, "last", Some("1"), None).await.unwrap();
    let new_revision = first.read_changes().await.unwrap().revision;
    write_one(&first, "0", Some("2"), Some(old_revision)).await.unwrap_err();
    write_one(&first, "0", Some("2"), Some(new_revision)).await.unwrap();
}

#[tokio::test]
async fn each_write_of_a_group_is_validated_separately() {
    let fixture = create_fixture();
    let session = fixture.backend.open("p", 10);
    let values = ["12345678", "1]\n[\"b\",2", "1,2", "", "1234567890", "1"];
    let results = session.write(values.iter().map(|json| create_write("a", Some(*json), None)).collect()).await;
    let codes: Vec<_> = results.into_iter().map(|result| result.err().map(|error| error.code)).collect();
    let invalid = Some(ErrorCode::InvalidInput);
    assert_eq!(codes, [None, invalid, invalid, invalid, Some(ErrorCode::LimitExceeded), None]);

    write_one(&session, "b", Some("1234567"), None).await.unwrap();
    let over_limit = fixture.backend.open("p", 1);
    write_one(&over_limit, "b", Some("123"), None).await.unwrap();
    write_one(&over_limit, "b", Some("1234"), None).await.unwrap_err();
}

#[tokio::test]
async fn values_of_any_depth_survive_the_journal_and_compaction() {
    let fixture = create_fixture();
    let json = ["[".repeat(100_000), "]".repeat(100_000)].concat();
    write_one(&fixture.backend.open("p", NO_LIMIT), "deep", Some(&json), None).await.unwrap();
    for _ in 0..2 {
        let session = fixture.backend.open("p", NO_LIMIT);
        assert_eq!(read_entries(&session).await["deep"], json);
        session.close().await;
        assert!(fixture.snapshot.exists());
    }
}

#[tokio::test]
async fn the_remains_of_an_interrupted_write_never_become_readable() {
    for remains in ["[\"b\",12345678", "\0\0\0\0\0\0\0\0[\"b\",2]\n", "[\"b\"\0\0\0[\"b\",2]\n\0\0"] {
        let fixture = create_fixture();
        fs::create_dir_all(fixture.journal.parent().unwrap()).unwrap();
        fs::write(&fixture.journal, format!("{{\"plugcellState\":1}}\n[\"a\",1]\n{remains}")).unwrap();
        write_one(&fixture.backend.open("p", NO_LIMIT), "c", Some("3"), None).await.unwrap();
        let entries = read_entries(&fixture.backend.open("p", NO_LIMIT)).await;
        assert_eq!(entries, serde_json::json!({ "a": "1", "c": "3" }));
    }
}

#[tokio::test]
async fn a_session_follows_the_removal_of_its_files() {
    let fixture = create_fixture();
    let session = fixture.backend.open("p", NO_LIMIT);
    write_one(&session, "a", Some("1"), None).await.unwrap();
    fs::remove_dir_all(fixture.journal.parent().unwrap()).unwrap();
    assert!(session.is_stale());
    write_one(&session, "b", Some("2"), None).await.unwrap();
    assert_eq!(read_entries(&session).await, serde_json::json!({ "a": null }));
    assert_eq!(read_entries(&fixture.backend.open("p", NO_LIMIT)).await, serde_json::json!({ "b": "2" }));
}

#[tokio::test]
async fn mirrors_match_a_model_through_random_writes_and_compactions() {
    fn apply(values: &mut BTreeMap<String, String>, key: String, json: Option<String>) {
        match json {
            Some(json) => values.insert(key, json),
            None => values.remove(&key),
        };
    }
    let (fixture, mut random) = (create_fixture(), fastrand::Rng::with_seed(11));
    let mut model = BTreeMap::new();
    let mut cells: Vec<_> = (0..3).map(|_| (fixture.backend.open("p", NO_LIMIT), BTreeMap::new())).collect();
    for step in 0..600 {
        let (session, mirror) = &mut cells[random.usize(..3)];
        match random.u8(..20) {
            0 => session.close().await,
            1..10 => {
                let key = random.u8(..6).to_string();
                let length = if random.u8(..10) == 0 { 600_000 } else { 1 };
                let json = (random.u8(..4) > 0).then(|| format!("[{step},\"{}\"]", "x".repeat(length)));
                write_one(session, &key, json.as_deref(), None).await.unwrap();
                apply(mirror, key.clone(), json.clone());
                apply(&mut model, key, json);
            }
            _ => {
                if session.is_stale() {
                    for (key, json) in session.read_changes().await.unwrap().entries {
                        apply(mirror, key, json);
                    }
                }
                assert!(*mirror == model && !session.is_stale(), "step {step}");
            }
        }
    }
}
