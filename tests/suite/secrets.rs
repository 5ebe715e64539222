//! Secrets in settings and environment variables are masked in output, logs and errors, and leave no stray copy.

use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains};

/// Installs the probe as `p`, with `manifest` as its manifest and `settings` in `config.json`.
fn install_probe(world: &World, mut manifest: Value, settings: &Value) {
    let path = world.probe("p", json!({}));
    manifest["name"] = "p".into();
    manifest["version"] = "1.0.0".into();
    world.write("plugins/p/manifest.json", manifest.to_string());
    world.run(&["install", &path, "--yes"]).ok();
    world.write("store/config.json", json!({ "plugins": { "p": settings } }).to_string());
}

#[track_caller]
fn assert_masked(ran: &Ran) {
    let output = format!("{}{}", ran.stdout, ran.stderr);
    assert!(output.contains("***") && !output.contains("canary"), "{output}");
}

#[test]
fn secrets_of_every_shape_are_masked_in_config_output_and_logs() {
    let world = World::new();
    let settings = json!({
        "apiKeys": ["canary1", "canary2"],
        "AUTH_TOKEN_2": "canary3",
        "accounts": [{ "login": { "passwd": "canary\"4\\" } }],
        "headers": { "Authorization": "Bearer canary5", "cookie": "id=canary6" },
        "privateKeyPem": "-----BEGIN-----\ncanary7\n-----END-----",
        "databaseUrl": "postgres://user:canary%408@database.invalid/main",
        "feed": "https://canary9@feed.invalid/?page=2&access_token=canary10",
        "sortKey": "title",
        "maxTokens": 4096,
        "author": "somebody",
    });
    install_probe(&world, json!({}), &settings);

    let shown = world.run(&["config", "p", "--json"]).ok();
    assert_masked(&shown);
    assert_eq!(shown.json()["databaseUrl"], "postgres://user:***@database.invalid/main");
    for key in ["sortKey", "maxTokens", "author"] {
        assert_eq!(shown.json()[key], settings[key]);
    }

    let code = "const all = ctx.config.get();
        console.log(JSON.stringify(all));
        console.log(all.headers.Authorization.slice(7), decodeURIComponent(new URL(all.databaseUrl).password));
        ctx.log.info('settings', all)";
    let logged = world.run(&["call", "p", "run", code]).ok();
    assert_masked(&logged);
    assert_contains(&logged.stderr, "somebody");
}

#[test]
fn a_declared_type_decides_before_the_name() {
    let world = World::new();
    let fields = json!([
        { "key": "licenseKey", "type": "text" },
        { "key": "greeting", "type": "secret" },
        { "key": "endpoint", "type": "text" },
    ]);
    let schema = json!({ "properties": { "apiToken": { "type": "string" } } });
    let settings =
        json!({ "licenseKey": "public", "greeting": "one", "endpoint": "amqp://u:two@host", "apiToken": "three" });
    install_probe(&world, json!({ "ui": { "settings": [{ "fields": fields }] }, "config": schema }), &settings);
    let expected =
        json!({ "licenseKey": "public", "greeting": "***", "endpoint": "amqp://u:***@host", "apiToken": "***" });
    assert_eq!(world.run(&["config", "p", "--json"]).ok().json(), expected);
    world.run(&["config", "p", "endpoint=amqp://u:***@other"]).fails(2, "contains the mask");
}

#[test]
fn secrets_are_masked_in_errors() {
    let world = World::new();
    install_probe(&world, json!({}), &json!({ "token": "canary1" }));
    let code = "throw new Error(`bad ${ctx.config.token}`, { cause: { sent: [ctx.config.token] } })";
    assert_masked(&world.run(&["call", "p", "run", code]));
    assert_masked(&world.run(&["call", "--json", "p", "run", code]));
}

#[test]
fn secrets_from_the_environment_and_from_the_plugin_are_masked() {
    let world = World::new();
    let code = "await ctx.config.set('session', { refreshToken: 'can' + 'ary2' });
        console.log(process.env.CACHE_URL, ctx.config.session)";
    let mut command = world.command(&["call", &world.probe("p", json!({})), "run", code, "--allow-env=CACHE_URL"]);
    let ran = Ran::of(command.env("CACHE_URL", "redis://:canary1@cache.invalid")).ok();
    assert_masked(&ran);
    assert_contains(&ran.stderr, "redis://:***@cache.invalid");
}

#[test]
fn a_copy_of_the_config_file_from_a_killed_writer_is_removed() {
    let world = World::new();
    install_probe(&world, json!({}), &json!({}));
    for arguments in [&["config", "p"][..], &["config", "p", "a=1"][..]] {
        world.write("store/.new-a1B2c3", r#"{ "plugins": { "p": { "token": "canary" } } }"#);
        world.run(arguments).ok();
        assert!(!world.path("store/.new-a1B2c3").exists());
    }
}
