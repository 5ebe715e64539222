// The server's API. Where it needs a token, the browser has a cookie that stands for it.

import { isFields, parseJson } from "./dom.ts";
import type { Fields, Progress, Result } from "./types.ts";

export class ApiError extends Error {
  constructor(
    message: string,
    readonly status: number,
  ) {
    super(message);
  }
}

async function post(method: string, params: Fields, signal?: AbortSignal): Promise<Response> {
  const headers = { "content-type": "application/json" };
  const body = JSON.stringify(params);
  const response = await fetch(`/console/api/${method}`, { method: "POST", headers, body, signal });
  if (response.ok) return response;
  const text = await response.text();
  const reply = parseJson(text);
  const message = isFields(reply) && isFields(reply.error) ? String(reply.error.message) : text;
  throw new ApiError(message, response.status);
}

export async function ask<Reply>(method: string, params: Fields = {}): Promise<Reply> {
  return await (await post(method, params)).json();
}

/** Calls a tool or runs a command. Aborting the signal cancels it in the plugin too. */
export async function call(
  method: "call" | "run",
  params: Fields,
  onProgress: (progress: Progress) => void = () => {},
  signal?: AbortSignal,
): Promise<Result> {
  const reader = (await post(method, params, signal)).body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    const lines = read.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      const message: Progress | Result = JSON.parse(line);
      if ("ok" in message) return message;
      onProgress(message);
    }
  }
  throw new Error("the server closed the connection before the result");
}
