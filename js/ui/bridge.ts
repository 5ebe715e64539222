// `window.Cortex`, inside a panel's frame. The server puts it first in each of a panel's pages as a
// classic script, so it imports nothing and declares nothing. `views/panel.ts` is the other side.

{
  type FromPanel = import("./types.ts").FromPanel;
  type ToPanel = import("./types.ts").ToPanel;

  const waiting = new Map<number, (response: Response) => void>();
  const events = new EventTarget();
  let lastId = 0;

  const post = (message: FromPanel): void => parent.postMessage(message, "*");

  addEventListener("message", ({ source, data }: MessageEvent<ToPanel>) => {
    if (source !== parent) return;
    if (data.type === "cortex-event") events.dispatchEvent(new CustomEvent(data.event, { detail: data.data }));
    if (data.type !== "cortex-response") return;
    waiting.get(data.id)?.(Response.json(data.body, { status: data.status }));
    waiting.delete(data.id);
  });

  const request = async (path: string, { method = "GET", body }: RequestInit = {}): Promise<Response> => {
    const [id, text] = [++lastId, await new Response(body).text()];
    post({ type: "cortex-request", id, method: method.toUpperCase(), path: String(path), body: text });
    return await new Promise((resolve) => waiting.set(id, resolve));
  };

  const config = async (init?: RequestInit): Promise<Record<string, unknown>> => {
    const response = await request("/config", init);
    const body = await response.json();
    if (!response.ok) throw new Error(body.error);
    return body;
  };

  const Cortex = {
    fetch: request,
    async getConfig(key?: string): Promise<unknown> {
      const values = await config();
      return key === undefined ? values : (values[key] ?? null);
    },
    async setConfig(key: string, value: unknown): Promise<void> {
      await config({ method: "PUT", body: JSON.stringify({ [key]: value }) });
    },
    /** Gives the function that stops listening. */
    onEvent(event: string, listener: (data: unknown) => void): () => void {
      const hear = (heard: Event): void => listener((heard as CustomEvent).detail);
      events.addEventListener(event, hear);
      return () => events.removeEventListener(event, hear);
    },
    emit: (event: string, data: unknown): void => post({ type: "cortex-event", event, data }),
    notify: (msg: string, type = "info"): void => post({ type: "cortex-notification", notification: { msg, type } }),
  };
  Object.assign(window, { Cortex });
}
