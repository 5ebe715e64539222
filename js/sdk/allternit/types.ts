// The Allternit plugin contract.

type Fields = Record<string, unknown>;

export interface PluginFunction {
  name: string;
  description?: string;
  /** A JSON Schema, in which `file` is a type too. */
  parameters?: Fields;
}

export interface PluginManifest {
  id: string;
  name: string;
  version: string;
  runtime: string;
  description?: string;
  requires?: {
    llm?: unknown;
    tools?: (string | { tool?: string; id?: string; required?: boolean })[];
    [other: string]: unknown;
  };
  provides?: { functions?: PluginFunction[] };
  config?: { properties?: Record<string, { default?: unknown }> };
  defaults?: Fields;
}

export interface ExecutionContext {
  executionId: string;
  startedAt: Date;
  parentExecutionId?: string;
  metadata: Fields;
}

export interface ExecutionError {
  code: string;
  message: string;
  retryable: boolean;
  details?: unknown;
  retryAfter?: number;
}

export interface Artifact {
  id: string;
  type: "image" | "code" | "document" | "data" | "chart" | "file";
  format: string;
  content: string | Uint8Array;
  filename?: string;
  metadata?: Fields;
}

export interface ExecutionResult {
  success: boolean;
  content?: string;
  data?: unknown;
  artifacts?: Artifact[];
  error?: ExecutionError;
}

export interface Plugin {
  readonly manifest: PluginManifest;
  initialize?(host: PluginHost): Promise<void>;
  execute(functionName: string, params: Fields, context: ExecutionContext): Promise<ExecutionResult>;
  destroy?(): Promise<void>;
}

export interface LlmOptions {
  model?: string;
  temperature?: number;
  maxTokens?: number;
  stop?: string[];
  system?: string;
  tools?: string[];
}

export interface ToolMetadata {
  id: string;
  name: string;
  description: string;
  parameters: Fields;
}

export interface ToolResult {
  success: boolean;
  data?: unknown;
  error?: ExecutionError;
  metadata: { duration_ms: number };
}

export type ImageData =
  string | { url: string } | { base64: string; mimeType: string } | { buffer: Uint8Array; mimeType: string };

export interface Message {
  role: "user" | "assistant" | "system";
  content: string;
  timestamp: Date;
}

export interface FormField {
  name: string;
  type?: string;
  label?: string;
  default?: unknown;
}

export interface FormSchema {
  title?: string;
  description?: string;
  fields?: FormField[];
}

export interface PluginHost {
  readonly platform: string;
  readonly version: string;
  /** Settings as properties, and through `get(key)`. */
  readonly config: Fields;
  readonly llm: {
    complete(prompt: string, options?: LlmOptions): Promise<string>;
    stream(prompt: string, onChunk: (chunk: string) => void | Promise<void>, options?: LlmOptions): Promise<void>;
    countTokens(text: string): Promise<number>;
    readonly models: string[];
    readonly defaultModel: string | undefined;
    readonly maxContextWindow: number;
  };
  readonly tools: {
    has(id: string): boolean;
    list(): ToolMetadata[];
    metadata(id: string): ToolMetadata | undefined;
    execute(id: string, params?: Fields): Promise<ToolResult>;
  };
  readonly ui: {
    renderMarkdown(text: string): void;
    renderCode(text: string, language?: string, filename?: string): void;
    renderImage(image: ImageData, alt?: string): void;
    renderChart(type: string, data: unknown, options?: unknown): void;
    renderTable(headers: string[], rows: unknown[][]): void;
    renderInteractive(component: { id: string; type?: string; label?: string }): Promise<unknown>;
    showForm(schema: FormSchema): Promise<Fields>;
    openPanel(title: string, content: unknown): { id: string; update(content: unknown): void; close(): void };
    progress(percent: number, message?: string): void;
    clear(): void;
  };
  readonly storage: {
    get(key: string): Promise<unknown>;
    set(key: string, value: unknown): Promise<void>;
    delete(key: string): Promise<void>;
    keys(): Promise<string[]>;
    clear(): Promise<void>;
    readonly isPersistent: boolean;
  };
  readonly session: { id: string; startedAt: Date; metadata: Fields; getHistory(): Promise<Message[]> };
  readonly logger: Record<"debug" | "info" | "warn" | "error", (message: string, ...args: unknown[]) => void>;
}

export interface AdapterInstance {
  start(): Promise<void>;
  stop(): Promise<void>;
  getEndpoint(): { type: "stdio" | "http" | "websocket" | "custom"; url?: string; command?: string[] };
}

export interface Adapter {
  readonly name: string;
  readonly version: string;
  canActivate(): boolean;
  initialize(plugin: Plugin, config?: Fields): Promise<AdapterInstance>;
}

export interface AdapterEntry {
  name: string;
  adapter: Adapter;
  config?: Fields;
}
