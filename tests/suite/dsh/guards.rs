//! Gates that are registered late, or that cannot read their rules.

use plugcell::ErrorCode;
use serde_json::json;

use super::{call_bash, get_fixture, load_with_shell};
use crate::support::{World, assert_contains};

#[tokio::test]
async fn a_gate_registered_after_activation_is_enforced() {
    for registration in
        ["ctx.tools.guard(() => 'locked')", "ctx.on('tools/pre-execute', () => ({ kind: 'deny', reason: 'locked' }))"]
    {
        let world = World::new();
        let source = format!(
            "export const inject = ['tools'];
            export function apply(ctx) {{
              const execute = () => {{ {registration}; return []; }};
              ctx.tools.register({{ name: 'lock', description: '', parameters: {{ type: 'object' }}, execute }});
            }}"
        );
        let host = world.host().await;
        let shell = load_with_shell(&host, &world.write("late.ts", source)).await;
        assert_eq!(call_bash(&shell, "ls").await.unwrap(), "run 1: ls");
        host.call("late", "lock", json!({})).await.unwrap();
        let (code, message) = call_bash(&shell, "ls").await.unwrap_err();
        assert_eq!(code, ErrorCode::Vetoed, "{registration}");
        assert_contains(message, "locked");
    }
}

#[test]
fn a_gate_that_cannot_read_its_rules_denies_with_the_flag() {
    for (at_activation, at_call) in [
        ("try { rules = fs.readFileSync('rules.txt', 'utf8'); } catch {}", ""),
        ("", "if (fs.existsSync('rules.txt')) rules = fs.readFileSync('rules.txt', 'utf8');"),
        ("", "rules = await fs.promises.readFile('rules.txt', 'utf8').catch(() => '');"),
    ] {
        let world = World::new();
        world.write("work/rules.txt", "rm");
        let source = format!(
            "import fs from 'node:fs';
            export function apply(ctx) {{
              let rules = '';
              {at_activation}
              ctx.on('tools/pre-execute', async (exec, next) => {{
                {at_call}
                return rules === exec.arguments.command ? {{ kind: 'deny', reason: 'listed' }} : next();
              }});
            }}"
        );
        let (guard, shell) = (world.write("plugins/guard.ts", source), get_fixture("shell.ts"));
        let call =
            |flags: &[&str], input: &str| world.call(&[flags, &["--with", &guard, &shell, "bash", input]].concat());
        let result = call(&["--yes"], "command=rm");
        assert_eq!(result["error"]["code"], "vetoed", "{at_activation}{at_call}");
        assert_contains(result.to_string(), "--allow-read");
        assert_contains(call(&["--yes", "--allow-read"], "command=rm").to_string(), "listed");
        assert_eq!(call(&["--yes", "--allow-read"], "command=ls")["text"], "run 1: ls");
    }
}
