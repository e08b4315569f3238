// Calls the service. Addresses are relative, so that the page also works behind a proxy's prefix.

const KEY = "numoe.key";
const STATUS_MILLISECONDS = 10000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function hasKey() {
  return sessionStorage.getItem(KEY) !== null;
}

export function setKey(key) {
  sessionStorage.setItem(KEY, key.trim());
}

export async function readMachine(model) {
  const signal = AbortSignal.timeout(STATUS_MILLISECONDS);
  const response = await call(`page/machine?${new URLSearchParams({ model })}`, { signal });
  return response.json();
}

// Yields a chat completion's events. It throws if the stream ends before the reply does.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, return_progress: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new TypeError("The stream was cut short.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(500, event.error.message);
      yield event;
    }
  }
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The answer had the status ${response.status}.`);
}
