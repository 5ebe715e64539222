// Canned replies to `fetch`. The host still checks each request against the plugin's grants.

import { request } from "../../runtime/wire.ts";

/** A response, text, any other value as JSON, or an error for `fetch` to reject with. */
type Reply = Response | Error | string | number | boolean | object | null;
type Responder = (request: Request) => Reply | Promise<Reply>;

/** Keyed by a URL or its start, perhaps after a method: `POST https://example.com/v1`. The longest key wins. */
export type Replies = Record<string, Reply | Responder> | Responder;

export class CannedNetwork {
  readonly requests: Request[] = [];
  readonly #replies: Replies;

  constructor(replies: Replies) {
    this.#replies = replies;
  }

  #find({ method, url }: Request): Reply | Responder {
    if (typeof this.#replies === "function") return this.#replies;
    const whole = `${method} ${url}`;
    const [found] = Object.entries(this.#replies)
      .map(([key, reply]) => ({ key: /^[A-Z]+ /.test(key) ? key : `${method} ${key}`, reply, length: key.length }))
      .filter(({ key }) => whole.startsWith(key))
      .sort((a, b) => b.key.length - a.key.length || b.length - a.length);
    if (found !== undefined) return found.reply;
    return new TypeError(`no canned reply fits ${whole}: there are ${Object.keys(this.#replies).join(", ") || "none"}`);
  }

  async answer(asked: Request): Promise<Response> {
    await request("test.fetch", asked.url, { signal: asked.signal });
    this.requests.push(asked.clone());
    const found = this.#find(asked);
    const reply = typeof found === "function" ? await (found as Responder)(asked) : found;
    if (reply instanceof Error) throw reply;
    if (reply instanceof Response) return reply === found ? reply.clone() : reply;
    return typeof reply === "string" ? new Response(reply) : Response.json(reply);
  }
}

/** Runs before any module of the plugin, which may keep a reference to `fetch`. */
export function interceptFetch(current: () => CannedNetwork | undefined): void {
  const real = globalThis.fetch;
  globalThis.fetch = async function fetch(input: string | URL | Request, init?: RequestInit): Promise<Response> {
    const network = current();
    const isRemote = /^https?:/i.test(input instanceof Request ? input.url : String(input));
    return await (network && isRemote ? network.answer(new Request(input, init)) : real(input, init));
  };
}
