// Generated from the Rust types by src/host/typescript.rs. Do not edit.
// To regenerate: UPDATE_GENERATED=1 cargo test --release --lib typescript
// biome-ignore-all format: ts-rs formats this file.

export type JsonValue = number | string | boolean | Array<JsonValue> | { [key in string]: JsonValue } | null;

/** What kind of thing went wrong. In JSON these are spelled in snake case. */ export type ErrorCode = "not_found" | "invalid_input" | "permission_denied" | "timeout" | "cancelled" | "out_of_memory" | "crashed" | "vetoed" | "plugin_error" | "load_failed" | "limit_exceeded" | "unavailable" | "storage";

/** The parts of an [`Error`]. */ export type Failure = {
/** What kind of thing went wrong. */ code: ErrorCode,
/** What went wrong. */ message: string,
/** What the reader can do about it. */ help?: string,
/** The JavaScript stack, in the author's files and lines. */ stack?: string,
/** The class of the error that the plugin threw. */ name?: string,
/** That error's `status`, as an `HttpError` has one. */ status?: number,
/** That error's `cause`. */ cause?: JsonValue,
/** What the plugin returned, when it reported the failure instead of throwing. */ value?: unknown,
/** Present if the call did not run, and may succeed when it is repeated after this many milliseconds. */ retryAfterMs?: number,
/** The permission that was denied during the call, such as `net:example.com:443`. */ permission?: string, };

/** Something that a plugin may be allowed, or one thing that it tried.
 *
 * As text: `net`, `net:example.com`, `fetch:https://example.com/v1`, `read`, `read:/data`,
 * `write:out`, `env:NAME`, `env:AWS_*`, `run:git`, `preset:git`, or a [`Service`]. */ export type Permission = string;

/** One ecosystem's plugin contract. */ export type Dialect = "cortex" | "timps" | "dsh" | "clarkos" | "allternit" | "mcp" | "test";

/** Something that a model or a program can call. */ export type Tool = {
/** Its name within its plugin. */ name: string,
/** What it does. */ description: string,
/** The JSON Schema of its input. `{}` takes any value. */ inputSchema: { [key in string]: JsonValue },
/** A deadline that the plugin asks for, in milliseconds. The host's still applies. */ timeoutMs?: number, };

/** An argument or an option of a [`Command`]. */ export type Parameter = {
/** Its key among the values that the command gets. */ name: string,
/** `string`, `number` or `boolean`. */ type: string,
/** What it is for. */ description: string,
/** Whether it must be given. */ required: boolean,
/** Another spelling, such as `-v`. */ flag?: string,
/** Its value when it is not given. */ default?: JsonValue, };

/** Something that a person runs with arguments, as on a command line. */ export type Command = {
/** Its name within its plugin. */ name: string,
/** What it does. */ description: string,
/** How its author would show it in use. */ usage: string,
/** Its positional arguments. With neither these nor options, it takes any arguments. */ args: Array<Parameter>,
/** Its flags. */ options: Array<Parameter>, };

/** A language model that a plugin offers to others. */ export type Provider = {
/** What [`LlmRequest::provider`](crate::services::LlmRequest::provider) names. */ name: string,
/** The model that answers when a request names none. */ defaultModel: string, };

/** The part of a plugin's description that its cell reports, and may change. */ export type Catalog = {
/** Its tools, capabilities, actions or functions. */ tools: Array<Tool>,
/** Its commands. */ commands: Array<Command>,
/** The events and pipeline stages that it listens to. */ hooks: Array<string>,
/** Its language models. */ providers: Array<Provider>,
/** Services that it waits for, and this host lacks. */ unmet: Array<string>,
/** If it is an MCP server, all that it lists, as it sent it. */ mcp?: Record<string, unknown>, };

/** What a plugin's code declares about itself, once it has been evaluated. */ export type Declaration = { dialect?: Dialect, name?: string, version?: string, description?: string,
/** Requests, in any spelling that a manifest file accepts. */ permissions?: unknown,
/** Other plugins by name, each with a semver range. */ dependencies?: { [key in string]: string },
/** Defaults of its settings. */ settings?: { [key in string]: JsonValue },
/** Whether its exports show that it will register a guard's hook. */ isGuard: boolean, };

/** A report from a running call. */ export type Progress = { "type": "progress",
/** Grows with each report. */ progress: number,
/** What `progress` will reach, where known. */ total?: number,
/** What it is doing. */ message?: string, } | { "type": "chunk",
/** The piece. */ text: string, } | { "type": "ui",
/** `markdown`, `code`, `image`, `chart`, `table`, `panel`, `form` or `clear`. */ kind: string,
/** What to show. */ data: unknown, };

/** How much a record matters. */ export type Level = "debug" | "info" | "output" | "warn" | "error";

/** One record of a plugin, or of the host about a plugin. Its secrets are masked already. */ export type LogRecord = {
/** The plugin's name. */ plugin: string,
/** How much it matters. */ level: Level,
/** What it says. */ message: string,
/** The values that came with it. */ fields?: JsonValue, };

/** One setting that a plugin describes. */ export type Setting = {
/** Its key in the plugin's config. */ key: string,
/** Its display name. */ label: string,
/** The heading of its section. */ section: string,
/** `text`, `number`, `boolean`, `select` or `secret`. */ type: string,
/** What it is for. */ description: string,
/** Its value until the operator gives one. */ default: JsonValue | null,
/** The choices of a `select`, each `{label, value}`. */ options: Array<JsonValue>, };

/** A page that a plugin adds to the web console. */ export type Panel = {
/** Its name in URLs. */ id: string,
/** Its display name. */ title: string,
/** Its HTML file, relative to the plugin's directory. */ htmlPath: string, };

/** The state of the agent that ticks, as ClarkOS defines it. */ export type AgentState = {
/** `neutral`, `expressive`, `curious`, `excited`, `reflective` or `concerned`. */ mood: string,
/** From 0 to 100. */ health: number,
/** `morning`, `day`, `evening` or `overnight`. */ routine: string,
/** From 0 to 1. */ volatility: number,
/** What has happened so far. */ counters: Counters,
/** RFC 3339 time. */ lastTick: string | null,
/** While this is set, ticks fail. */ cryo: boolean, };

/** The counters of an [`AgentState`]. */ export type Counters = {
/** Ticks so far. */ ticks: number,
/** Feeds so far. */ feeds: number, };

/** One turn of a conversation. */ export type LlmMessage = {
/** `user`, `assistant` or `system`. */ role: string,
/** What was said. */ content: string, };

/** What a plugin asks of the model. What it leaves out is the service's to choose. */ export type LlmRequest = {
/** The conversation so far. */ messages: Array<LlmMessage>,
/** A plugin's provider, by name, to use instead of the host's own service. */ provider?: string,
/** Which model. */ model?: string,
/** The system prompt. */ system?: string,
/** The longest reply. */ maxTokens?: number,
/** The sampling temperature. */ temperature?: number,
/** The nucleus of sampling. */ topP?: number,
/** Texts that end the reply. */ stop?: Array<string>, };

/** The model's whole answer. */ export type LlmReply = {
/** Its text. */ content: string,
/** The model that gave it. */ model: string,
/** Tokens read, where known. */ tokensIn?: number,
/** Tokens written, where known. */ tokensOut?: number, };

/** One thing that the agent remembers. */ export type MemoryEntry = {
/** Unique. Storing an entry without one gives it one. */ id: string,
/** `episodic`, `semantic`, or any other that a writer chose. */ type: string,
/** What is remembered. */ text: string,
/** From 0 to 1. */ importance: number,
/** Labels to filter by. */ tags: Array<string>,
/** Whatever else the writer keeps with it. */ metadata: { [key in string]: JsonValue },
/** RFC 3339 time. Storing an entry without one gives it the present. */ created_at: string,
/** In search results: from 0 to 1, higher for a better match. */ score?: number, };

/** The order of entries that are not searched for. */ export type MemoryOrder = "recent" | "important";

/** Which entries to find. */ export type MemoryQuery = {
/** Words to look for. With them, the best match comes first. */ text: string | null,
/** Only entries of these types, unless it is empty. */ types: Array<string>,
/** Only entries with one of these tags, unless it is empty. */ tags: Array<string>,
/** The order where there is no text. */ order: MemoryOrder,
/** How many at most. 6 by default. */ limit: number,
/** How many to skip. */ offset: number, };

/** One access that a plugin tried. */ export type Audit = {
/** RFC 3339 time. */ time: string,
/** The plugin's name. */ plugin: string,
/** What it tried. */ access: Permission,
/** Whether it was allowed. */ allowed: boolean, };

/** Something that happened in a [`Host`](crate::Host). */ export type HostEvent = { "event": "log" } & LogRecord | { "event": "audit" } & Audit | { "event": "changed",
/** Its name. */ plugin: string, } | { "event": "crashed",
/** Its name. */ plugin: string,
/** Why. */ error: Failure, } | { "event": "message",
/** Its name. */ plugin: string,
/** The agent's session. */ session: string,
/** `send` for the next turn, `steer` or `inject` for this one, `conclude` or `cancel`. */ kind: string,
/** The message, in the plugin's own dialect. */ content: JsonValue, };

/** Another loaded plugin, as far as a cell may know it. */ export type Peer = { name: string, version: string, description: string, dialect: string, dependencies: Array<string>, tools: Array<Tool>,
/** Whether this plugin may call its tools. */ callable: boolean, };

/** What a cell mirrors of the host. */ export type Surroundings = {
/** In load order. The embedder's own tools belong to the peer named `host`. */ peers: Array<Peer>,
/** The services that are granted. */ services: Array<string>,
/** The default model, if one is configured and granted. */ model: string | null, };

/** A call of a tool, as policy and hooks see it. */ export type ToolCall = {
/** The same through every stage of one call. */ id: string,
/** The plugin that owns the tool, or `host`. */ plugin: string,
/** The tool's name. */ tool: string,
/** Its input. */ input: JsonValue,
/** The agent's session, if the caller named one. */ session: string | null, };

/** A plugin's question whether a tool may run. */ export type Approval = {
/** The plugin that asks. */ plugin: string,
/** The tool in question. */ tool: string,
/** Why it asks. */ reason: string | null,
/** The agent's session. */ session: string | null, };

/** What came of one tick. */ export type Tick = {
/** False if the agent is in cryo. */ success: boolean,
/** The state after it. */ state: AgentState,
/** One line about it. */ summary: string, };

/** A part of the system prompt that a plugin contributes. */ export type PromptSection = {
/** The plugin's name. */ plugin: string,
/** The section's name. */ name: string,
/** Lower comes first. */ order: number,
/** Its text. */ text: string,
/** Whether the plugin means it to replace all other sections. */ complete: boolean, };

/** Instructions that a plugin offers the model for one kind of task. */ export type Skill = {
/** The plugin's name. */ plugin: string,
/** The skill's name. */ name: string,
/** When to use it. */ description: string,
/** The instructions. */ content: string, };

/** All that is known of a loaded plugin. As JSON it is what `plugcell inspect --json` prints. */ export type Description = {
/** Its name. */ name: string,
/** Its version, or `0.0.0`. */ version: string,
/** What it is for. */ description: string,
/** Its ecosystem. */ dialect: Dialect,
/** What it asks for. */ permissions: Array<Permission>,
/** What it has, besides its own directories. */ granted: Array<Permission>,
/** What it asks for and needs the operator's consent to have. */ withheld: Array<Permission>,
/** Other plugins that it needs, each with a semver range. */ dependencies: { [key in string]: string },
/** The settings that it describes. */ settings: Array<Setting>,
/** The pages that it adds to the console. */ panels: Array<Panel>,
/** Its entry file. */ entry: string,
/** Its directory, unless it is a lone file. */ folder: string | null,
/** Its tools, capabilities, actions or functions. */ tools: Array<Tool>,
/** Its commands. */ commands: Array<Command>,
/** The events and pipeline stages that it listens to. */ hooks: Array<string>,
/** Its language models. */ providers: Array<Provider>,
/** Services that it waits for, and this host lacks. */ unmet: Array<string>,
/** If it is an MCP server, all that it lists, as it sent it. */ mcp?: Record<string, unknown>, };

/** A plugin's process and counters. */ export type Status = {
/** Whether it has a cell. Without one, the next call starts one. */ running: boolean,
/** Its cell's process. */ pid: number | null,
/** Calls of its tools and commands so far. */ calls: number,
/** How many of those failed. */ failures: number,
/** How often its cell has been started again. */ restarts: number, };

/** What the host tells a cell's JavaScript about the plugin that it is to load. */ export type Setup = {
/** The `file:` URL of the entry module. */ entry: string,
/** The name from a manifest file, or else from the path. */ name: string,
/** The operator's choice of dialect, or the one that the manifest file shows. */ dialect: Dialect | null,
/** The operator's choice of export. */ export: string | null,
/** The manifest file as it was written, if there is one. */ manifest: { [key in string]: JsonValue } | null,
/** What the dialect's manifest reader adds for its adapter, such as dsh's rows. */ extra: JsonValue, pluginDir: string, dataDir: string,
/** The working directory: the workspace, or the data directory where there is none. */ workspace: string,
/** The value of `process.execPath`. */ node: string | null, maxDepth: number, };
