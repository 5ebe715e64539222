
export abstract class BasePlugin implements Plugin {
  abstract readonly manifest: PluginManifest;
  protected host: PluginHost;
  initialize(host: PluginHost): Promise<void>;
  abstract execute(name: string, params: Fields, context: ExecutionContext): Promise<ExecutionResult>;
  destroy(): Promise<void>;
}
