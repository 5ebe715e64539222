//! Node-API addons: the `native` grant, and the rules that apply to code that bypasses the cell's Rust checks.

use std::net::TcpListener;
use std::process::Command;

use plugcell::ErrorCode;
use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains, eval_fails};

/// An addon that is one function. It makes the system call that its arguments name, and returns the error number.
const ADDON_SOURCE: &str = r#"
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int napi_get_cb_info(void *, void *, size_t *, void **, void **, void **);
int napi_get_value_string_utf8(void *, void *, char *, size_t, size_t *);
int napi_create_int32(void *, int, void **);
int napi_create_function(void *, const char *, size_t, void *(*)(void *, void *), void *, void **);

static int make_call(const char *name, const char *first, const char *second) {
    struct sockaddr_in address = {AF_INET, htons(atoi(second)), {inet_addr(first)}};
    struct sockaddr *peer = (struct sockaddr *)&address;
    if (!strcmp(name, "read")) return open(first, O_RDONLY);
    if (!strcmp(name, "write")) return open(first, O_WRONLY | O_CREAT, 0644);
    if (!strcmp(name, "chmod")) return chmod(first, 0600);
    if (!strcmp(name, "rename")) return rename(first, second);
    if (!strcmp(name, "link")) return link(first, second);
    if (!strcmp(name, "symlink")) return symlink(first, second);
    if (!strcmp(name, "connect")) return connect(socket(AF_INET, SOCK_STREAM, 0), peer, sizeof address);
    if (!strcmp(name, "send")) return sendto(socket(AF_INET, SOCK_DGRAM, 0), "", 1, 0, peer, sizeof address);
    if (!strcmp(name, "exec")) return execl(first, first, NULL);
    size_t size = (size_t)atoi(first) << 20;
    memset(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 1, size);
    return 0;
}

static void *attempt(void *env, void *info) {
    size_t count = 3, length;
    void *values[3], *result;
    char texts[3][512] = {{0}};
    napi_get_cb_info(env, info, &count, values, NULL, NULL);
    for (size_t index = 0; index < count; index++) napi_get_value_string_utf8(env, values[index], texts[index], 512, &length);
    napi_create_int32(env, make_call(texts[0], texts[1], texts[2]) < 0 ? errno : 0, &result);
    return result;
}

void *napi_register_module_v1(void *env, void *exports) {
    napi_create_function(env, "attempt", 7, attempt, NULL, &exports);
    return exports;
}
"#;

const LOAD_ADDON: &str =
    "const attempt = (await load('node:module')).createRequire(`${ctx.pluginDir}/`)('./addon.node');";

/// A probe that asks for `native`, with the compiled addon.
fn create_plugin(world: &World) -> String {
    let (plugin, source) = (world.probe("p", json!({ "services": ["native"] })), world.write("addon.c", ADDON_SOURCE));
    Ran::of(Command::new("cc").args(["-shared", "-fPIC", "-o", &format!("{plugin}/addon.node"), &source])).ok();
    plugin
}

/// Asserts that each of `allowed` succeeds, and that each of `denied` fails with `EACCES`.
#[track_caller]
fn assert_outcomes(world: &World, flags: &[&str], allowed: &[&str], denied: &[&str]) {
    let calls = json!([allowed, denied].concat());
    let code = format!("{LOAD_ADDON} return {calls}.map((call) => [call, attempt(...call.split(' '))])");
    let outcomes = allowed.iter().map(|call| json!([call, 0])).chain(denied.iter().map(|call| json!([call, 13])));
    let value = world.value(&[&[&*create_plugin(world), "run", &*code, "--yes"], flags].concat());
    assert_eq!(value, outcomes.collect::<Value>());
}

#[test]
fn an_addon_needs_consent() {
    let world = World::new();
    let plugin = create_plugin(&world);
    let code = format!("{LOAD_ADDON} return attempt('write', '/dev/null')");
    let error = world.call(&[&plugin, "run", &code])["error"].take();
    assert_eq!(error["code"], "permission_denied");
    assert_contains(error.to_string(), "--allow=native");
    assert_eq!(world.value(&[&plugin, "run", &code, "--allow=native"]), 0);
}

#[test]
fn an_addon_changes_no_denied_or_protected_file() {
    let world = World::new();
    for file in ["home/secret", "work/.env", "work/.git/config", "work/project/.envrc", "work/staged/tasks.json"] {
        world.write(file, "");
    }
    let allowed = ["write new", "read new", "chmod new", "rename new moved", "write .git/index", "symlink moved alias"];
    let protected = [
        "write .git/config",
        "write .envrc",
        "chmod .git/config",
        "link .git/config copy",
        "rename moved .envrc",
        "rename project elsewhere",
        "rename staged .vscode",
        "symlink staged .vscode",
        "rename alias .vscode",
    ];
    assert_outcomes(&world, &["--allow-read", "--allow-write"], &allowed, &protected);
    let denied =
        ["read .env", "rename .env public", "read ../home/secret", "chmod ../home/secret", "write ../home/new"];
    let flags = ["--allow-read", "--allow-write", "--deny-read=.env"];
    assert_outcomes(&world, &flags, &["read moved"], &[&denied[..], &["exec /bin/true"]].concat());
}

#[test]
fn an_addon_reaches_only_the_granted_address() {
    let world = World::new();
    let granted = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = granted.local_addr().unwrap().port();
    let _other = TcpListener::bind(("127.0.0.2", port)).unwrap();
    let [allowed, denied] = [1, 2].map(|host| ["connect", "send"].map(|call| format!("{call} 127.0.0.{host} {port}")));
    let flag = format!("--allow-net=127.0.0.1:{port}");
    assert_outcomes(&world, &[&*flag], &[&*allowed[0], &*allowed[1]], &[&*denied[0], &*denied[1]]);
}

#[tokio::test]
async fn an_addons_shared_memory_counts_against_the_limit() {
    let world = World::new();
    let mut limits = plugcell::Limits::default();
    limits.memory = 96 << 20;
    let host = world.host().await;
    let plugin = host.load(create_plugin(&world)).accept_all().limits(limits).await.unwrap();
    let code = format!("{LOAD_ADDON} attempt('allocate', '128'); await sleep(25000)");
    eval_fails(&plugin, &code, ErrorCode::OutOfMemory).await;
}
