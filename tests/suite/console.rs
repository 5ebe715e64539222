//! The web console: in headless Chromium, whose steps are in `tests/clients/console.mjs`, and by its API.

use serde_json::{Value, json};

use crate::http::Serving;
use crate::mcp::node;
use crate::support::{Ran, World, assert_contains, fixture};

/// With a token, which is the harder case.
fn in_chromium(scenario: &str) {
    let world = World::new();
    let [forecast, report, prowler] = ["forecast", "report", "prowler"].map(|name| fixture(&format!("console/{name}")));
    let server = Serving::start(&world, &["--token", "sesame", &forecast, &report, &prowler]);
    Ran::of(node(&world, "console.mjs").args([scenario, &format!("http://{}/?token=sesame", server.address)])).ok();
}

#[test]
fn the_overview_shows_status_memory_and_grants() {
    in_chromium("overview");
}

#[test]
fn a_form_is_built_from_each_schema_and_gives_typed_input() {
    in_chromium("forms");
}

#[test]
fn progress_is_rendered_and_a_call_can_be_cancelled() {
    in_chromium("progress");
}

#[test]
fn logs_and_denials_arrive_live() {
    in_chromium("activity");
}

#[test]
fn a_secret_reaches_the_plugin_and_never_comes_back() {
    in_chromium("secrets");
}

#[test]
fn a_panel_uses_its_files_and_the_bridge() {
    in_chromium("panel");
}

#[test]
fn a_panel_reaches_nothing_but_its_own_plugin() {
    in_chromium("confinement");
}

#[test]
fn a_panel_waits_for_consent_in_a_browser_that_cannot_confine_it() {
    in_chromium("olderBrowser");
}

#[test]
fn markup_from_a_plugin_stays_text() {
    in_chromium("markup");
}

fn ask(server: &Serving, method: &str, params: Value) -> crate::http::Reply {
    server.send(&format!("POST /console/api/{method}"), &["Content-Type: application/json"], &params.to_string())
}

#[test]
fn malformed_requests_name_their_cause() {
    let world = World::new();
    let server = Serving::start(&world, &[&fixture("console/forecast")]);
    server.send("POST /console/api/call", &["Content-Type: application/json"], "{").is(400, "line 1 column 1");
    server.send("POST /console/api/call", &["Content-Type: text/plain"], "{}").is(415, "application/json");
    ask(&server, "call", json!({ "plugin": "forecast" })).is(400, r#"\"tool\" is missing"#);
    ask(&server, "configure", json!({ "plugin": "forecast", "changes": 5 })).is(400, "changes");
    ask(&server, "settings", json!({ "plugin": "forcast" })).is(404, "did you mean");
    ask(&server, "load", json!({ "source": "." })).is(404, "no method named");
}

#[test]
fn the_api_needs_the_token() {
    let world = World::new();
    let server = Serving::start(&world, &["--token", "sesame", &fixture("console/forecast")]);
    ask(&server, "plugins", json!({})).is(401, "token");
}

#[test]
fn a_panel_is_served_only_its_plugins_web_files() {
    let world = World::new();
    let manifest =
        json!({ "name": "p", "ui": { "panels": [{ "id": "main", "htmlPath": "a page.html" }] } }).to_string();
    let module = "export default { capabilities: {} };";
    let files = [("manifest.json", &*manifest), ("mod.ts", module), ("a page.html", "<p>hello"), (".keys.json", "{}")];
    let plugin = world.plugin("p", &files);
    std::os::unix::fs::symlink(world.write("plugins/private.json", "{}"), world.path("plugins/p/link.json")).unwrap();
    let server = Serving::start(&world, &[&plugin]);

    let address = ask(&server, "panel.open", json!({ "plugin": "p", "panel": "main" })).json();
    let (directory, page) = address.as_str().unwrap().rsplit_once('/').unwrap();
    let get = |file: &str| server.send(&format!("GET {directory}/{file}"), &[], "");
    get(page).is(200, "<p>hello");
    assert_contains(get(page).head, "content-security-policy: sandbox allow-scripts");
    get("link.json").is(404, "outside the plugin's directory");
    get("%2e%2e/private.json").is(404, "outside the plugin's directory");
    get(".keys.json").is(404, "hidden");
    get("mod.ts").is(404, "not a page");
    server.send("GET /panels/p/a%20page.html", &[], "").is(404, "no such panel");
}
