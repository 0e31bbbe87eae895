// Calls to the server. A failure becomes an Error whose message says what to do on this page.

const $ = id => document.getElementById(id);
const SERVER_DOWN = "The server does not answer. Check that dflash2 serve is running, then send again.";

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));  // a header cannot hold other characters
  const headers = {"Content-Type": "application/json", "Authorization": `Bearer ${keyBytes}`, ...options.headers};
  const response = await fetch(path, {...options, headers}).catch(() => null);
  if (response?.ok) return response;
  const error = await response?.json().then(body => body.error, () => null);  // a proxy answers in HTML
  if (!error?.message) throw new Error(SERVER_DOWN);
  if (error.code === "invalid_api_key") {
    $("lock").hidden = false;
    const cause = key ? "That API key is wrong." : "This server needs an API key.";
    throw new Error(`${cause} Enter below the key that it was started with, in --api-key or DFLASH2_API_KEY.`);
  }
  if (error.code === "context_length_exceeded") {
    throw new Error("This does not fit in the model's context. Shorten the message, or press Clear to start anew.");
  }
  throw new Error(error.message);
}

// Yields an event for each pass, and a last one with the `finish` reason.
async function* generate(request, comparing, signal) {
  const headers = comparing ? {"X-Dflash2-Benchmark": "1"} : {};  // or a repeated question would be drafted from its last reply
  const response = await call("page/chat", {method: "POST", headers, body: JSON.stringify(request), signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (;;) {
    const {value} = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error(SERVER_DOWN);
    const lines = (held + value).split("\n");
    held = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.finish) return;
    }
  }
}
