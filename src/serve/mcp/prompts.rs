//! Commands and skills, as prompts: what a person picks from a menu. MCP servers' prompts are forwarded.

use rmcp::ErrorData;
use rmcp::model::{
    CompleteRequestParams, CompleteResult, CompletionInfo, GetPromptResult, JsonObject, ListPromptsResult, Prompt,
    PromptArgument, PromptMessage, Reference, Role,
};
use serde_json::{Value, json};

use super::results::convert_result;
use super::servers::{Forward, Route};
use super::verbatim::wrap_result;
use super::{replace_member, resources, to_protocol_error};
use crate::error::{Error, ErrorCode, Result};
use crate::host::Skill;
use crate::protocol::catalog::{Command, Parameter};
use crate::serve::{Directory, names};

/// The one argument of a command that declares none.
const ARGV_ARGUMENT: &str = "arguments";

enum Source {
    Command { plugin: String, command: Command },
    Skill(Skill),
    Server { plugin: String, definition: Value },
}

impl Source {
    fn origin(&self) -> names::Origin<'_> {
        match self {
            Self::Command { plugin, command } => (plugin, &command.name),
            Self::Skill(skill) => (&skill.plugin, &skill.name),
            Self::Server { plugin, definition } => (plugin, definition["name"].as_str().unwrap_or_default()),
        }
    }
}

/// Every prompt, with its published name.
async fn collect_prompts(directory: &Directory) -> Vec<(String, Source)> {
    let (mut sources, table) = (Vec::new(), directory.get_table());
    for (plugin, catalog) in &table.servers {
        let definitions = catalog.prompts.iter().cloned();
        sources.extend(definitions.map(|definition| Source::Server { plugin: plugin.clone(), definition }));
    }
    for plugin in directory.host().plugins() {
        let commands = plugin.catalog().commands.clone().into_iter();
        sources.extend(commands.map(|command| Source::Command { plugin: plugin.name().to_owned(), command }));
    }
    sources.extend(directory.host().skills(None).await.into_iter().map(Source::Skill));
    let origins: Vec<_> = sources.iter().map(Source::origin).collect();
    let has_several = origins.windows(2).any(|pair| pair[0].0 != pair[1].0);
    let published = match table.get_sole_server() {
        Some(_) => origins.iter().map(|(_, name)| (*name).to_owned()).collect(),
        None => names::assign_names(&origins, has_several || table.is_prefixed),
    };
    published.into_iter().zip(sources).collect()
}

/// Waits for plugins that are still loading if there is no prompt `name`. A sole server gets every name.
async fn find_prompt(directory: &Directory, name: &str) -> Result<Source> {
    if let Some((plugin, _)) = directory.get_table().get_sole_server() {
        return Ok(Source::Server { plugin: plugin.clone(), definition: json!({ "name": name }) });
    }
    let mut is_loading = true;
    loop {
        let mut prompts = collect_prompts(directory).await;
        if let Some(index) = prompts.iter().position(|(published, _)| published == name) {
            return Ok(prompts.swap_remove(index).1);
        }
        if !is_loading {
            return Err(Error::unknown("this server", "prompt", name, prompts.iter().map(|(name, _)| name.as_str())));
        }
        is_loading = directory.host().wait_for_load().await;
    }
}

fn list_parameters(command: &Command) -> impl Iterator<Item = &Parameter> {
    command.args.iter().chain(&command.options)
}

fn list_arguments(command: &Command) -> Vec<PromptArgument> {
    let argument = |name: &str, description: &str, required| {
        PromptArgument::new(name).with_description(description).with_required(required)
    };
    let declared = list_parameters(command)
        .map(|own| argument(&own.name, &own.description, own.required && own.default.is_none()));
    let declared: Vec<_> = declared.collect();
    let usage = if command.usage.is_empty() { "The words after the command's name" } else { &command.usage };
    if declared.is_empty() { vec![argument(ARGV_ARGUMENT, usage, false)] } else { declared }
}

pub(super) async fn list_prompts(directory: &Directory) -> ListPromptsResult {
    let describe = |(name, source): (String, Source)| match source {
        Source::Command { command, .. } => {
            json!(Prompt::new(name, Some(&command.description), Some(list_arguments(&command))))
        }
        Source::Skill(skill) => json!(Prompt::new(name, Some(skill.description), None)),
        Source::Server { definition, .. } => replace_member(&definition, "name", &name),
    };
    let prompts: Vec<_> = collect_prompts(directory).await.into_iter().map(describe).collect();
    ListPromptsResult { meta: wrap_result(json!({ "prompts": prompts }).to_string()), ..Default::default() }
}

/// The command line that a prompt's arguments stand for. A form's empty field is one not given.
fn build_argv(command: &Command, given: &JsonObject) -> Result<Vec<String>> {
    let known = list_arguments(command);
    if let Some(unknown) = given.keys().find(|name| !known.iter().any(|argument| argument.name == **name)) {
        let owner = format!("the prompt \"{}\"", command.name);
        return Err(Error::unknown(&owner, "argument", unknown, known.iter().map(|argument| argument.name.as_str())));
    }
    let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let text =
        |name: &str| given.get(name).filter(|value| !value.is_null()).map(format_value).filter(|text| !text.is_empty());
    if list_parameters(command).next().is_none() {
        return Ok(text(ARGV_ARGUMENT).unwrap_or_default().split_whitespace().map(str::to_owned).collect());
    }
    let options =
        command.options.iter().filter_map(|option| Some(format!("--{}={}", option.name, text(&option.name)?)));
    let count = command.args.iter().rposition(|arg| text(&arg.name).is_some()).map_or(0, |last| last + 1);
    let args = command.args[..count].iter().map(|arg| {
        let missing = || {
            Error::new(
                ErrorCode::InvalidInput,
                format!("{}: {} is needed before the later arguments", command.name, arg.name),
            )
        };
        text(&arg.name).or_else(|| arg.default.as_ref().map(format_value)).ok_or_else(missing)
    });
    options.chain(["--".to_owned()]).map(Ok).chain(args).collect()
}

/// A skill gives its instructions. A command is run, and gives its output.
pub(super) async fn get_prompt(
    directory: &Directory,
    name: &str,
    arguments: Option<JsonObject>,
) -> Result<Route<GetPromptResult>, ErrorData> {
    let (description, messages) = match find_prompt(directory, name).await.map_err(to_protocol_error)? {
        Source::Skill(skill) => (skill.description, vec![PromptMessage::new_text(Role::User, skill.content)]),
        Source::Command { plugin, command } => {
            let messages = run_command(directory, &plugin, &command, &arguments.unwrap_or_default()).await;
            (command.description, messages.map_err(to_protocol_error)?)
        }
        Source::Server { plugin, definition } => {
            let mut params = json!({ "name": definition["name"] });
            if let Some(arguments) = arguments {
                params["arguments"] = arguments.into();
            }
            return Forward::new(directory.host(), &plugin, "prompts/get", params).map(Route::Server);
        }
    };
    let mut result = GetPromptResult::new(messages).with_description(description);
    // rmcp adds it for the revisions that have it.
    result.result_type = None;
    Ok(Route::Local(result))
}

async fn run_command(
    directory: &Directory,
    plugin: &str,
    command: &Command,
    arguments: &JsonObject,
) -> Result<Vec<PromptMessage>> {
    let argv = build_argv(command, arguments)?;
    let output = directory.host().plugin(plugin)?.run(&command.name, argv).into_raw().await?;
    Ok(convert_result(Ok(output)).content.into_iter().map(|block| PromptMessage::new(Role::User, block)).collect())
}

/// Completes an argument of a prompt or of a resource template.
pub(super) async fn complete_argument(
    directory: &Directory,
    request: &CompleteRequestParams,
) -> Result<Route<CompleteResult>, ErrorData> {
    let target = match &request.r#ref {
        Reference::Prompt(prompt) => match find_prompt(directory, &prompt.name).await {
            Ok(Source::Server { plugin, definition }) => Some((plugin, "name", definition["name"].clone())),
            Ok(Source::Command { command, .. }) => return Ok(Route::Local(complete_parameter(&command, request))),
            _ => None,
        },
        Reference::Resource(template) => resources::find_server(&directory.get_table(), &template.uri)
            .map(|(plugin, uri)| (plugin, "uri", Value::from(uri))),
        _ => None,
    };
    // Beside other plugins, completions are declared even for a server that has none.
    let table = directory.get_table();
    let has_completions = |plugin: &String| {
        let mut servers = table.servers.iter();
        table.get_sole_server().is_some()
            || servers.any(|(name, catalog)| name == plugin && catalog.capabilities.get("completions").is_some())
    };
    let Some((plugin, key, own_name)) = target.filter(|(plugin, ..)| has_completions(plugin)) else {
        return Ok(Route::Local(CompleteResult::default()));
    };
    let mut params = json!(request);
    params["ref"][key] = own_name;
    Forward::new(directory.host(), &plugin, "completion/complete", params).map(Route::Server)
}

/// All that a command declares of an argument's values is its default, and whether it is a boolean.
fn complete_parameter(command: &Command, request: &CompleteRequestParams) -> CompleteResult {
    let values = match list_parameters(command).find(|parameter| parameter.name == request.argument.name) {
        Some(parameter) if parameter.kind == "boolean" => vec!["true", "false"],
        Some(Parameter { default: Some(Value::String(default)), .. }) => vec![default.as_str()],
        _ => Vec::new(),
    };
    let values = values.into_iter().filter(|value| value.starts_with(&request.argument.value)).map(str::to_owned);
    CompletionInfo::with_all_values(values.collect()).map(CompleteResult::new).unwrap_or_default()
}
