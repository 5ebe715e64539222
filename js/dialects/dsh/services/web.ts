// `ctx.web`: the harness's own registry, with a fetch provider on the cell's `fetch`. Search needs a
// provider of the plugin's own.

import { WebError, type WebFetchProvider, type WebFetchResult, WebRuntime } from "@deepseek-ai/dsh-web";
import type { Harness } from "../harness.ts";

const MAX_CHARS = 5_000_000;
const TEXT = /^$|^text\/|[/+](json|xml|javascript)$/;

async function fetchText(url: string, signal?: AbortSignal): Promise<WebFetchResult> {
  if (!/^https?:$/.test(URL.parse(url)?.protocol ?? "")) {
    throw new WebError(`"${url}" is not an http or https URL`, "WEB_INVALID_URL");
  }
  const response = await fetch(url, { signal });
  const header = response.headers.get("content-type")?.toLowerCase() ?? "";
  const type = header.split(";")[0]?.trim() ?? "";
  if (!TEXT.test(type)) {
    await response.body?.cancel();
    throw new WebError(`${url} is ${type}, and not text`, "WEB_UNSUPPORTED_CONTENT_TYPE");
  }
  const charset = /charset="?([\w-]+)/.exec(header)?.[1];
  let content = "";
  for await (const text of response.body?.pipeThrough(new TextDecoderStream(charset)) ?? []) {
    content += text;
    if (content.length > MAX_CHARS) break;
  }
  return {
    url: response.url,
    statusCode: response.status,
    body: { kind: type.includes("html") ? "html" : "text", content: content.slice(0, MAX_CHARS) },
    truncated: content.length > MAX_CHARS,
  };
}

export function mountWeb({ builtIn }: Harness): void {
  let isReplaced = false;

  class Web extends WebRuntime {
    override registerFetchProvider(provider: WebFetchProvider): () => void {
      isReplaced = provider !== standard;
      return super.registerFetchProvider(provider);
    }
  }

  const standard: WebFetchProvider = {
    id: "plugcell",
    available: () => !isReplaced,
    fetch: ({ url }, signal) => fetchText(url, signal),
  };
  new Web(builtIn).registerFetchProvider(standard);
}
