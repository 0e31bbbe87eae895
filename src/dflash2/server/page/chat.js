// The conversation, and the controls that change it.

const STORAGE_KEY = "dflash2-conversation-v1";
let turns = [];
let running = null;  // the AbortController of the turn under way

async function ask(question) {
  const request = {
    messages: [...turns.flatMap(turn => turn.messages), {role: "user", content: question}],
    seed: Math.floor(Math.random() * 2 ** 31),
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("limit").valueAsNumber,
  };
  const turn = new Turn({question, lanes: $("compare").checked ? [[], []] : [[]]});
  turns.push(turn);
  let following = true;
  try {
    for (const lane of turn.lanes) {  // one after the other: at once, they would share their passes
      if (following) lane.follow();
      for await (const event of generate({...request, speculate: lane.speculate}, turn.lanes.length > 1, running.signal)) {
        following = lane.followed;
        lane.add(event);
        if (following) lane.follow();
      }
    }
    turn.verdict.append(verdict(turn.lanes, request.max_tokens));
  } catch (error) {
    const stopped = running.signal.aborted;
    turn.verdict.append(stopped ? "Stopped." : "Interrupted.");
    if (!stopped) showProblem(error.message);
    if (!stopped && !turn.lanes[0].text) {  // unanswered, so it goes back in the box
      turns.pop().root.remove();
      $("prompt").value = [question, $("prompt").value].filter(Boolean).join("\n");
    }
  }
  if (following) turn.verdict.scrollIntoView({block: "nearest"});
}

function verdict([reply, plain], maxTokens) {
  const sentences = [];
  if (reply.finish === "length") {
    const full = reply.tokens < maxTokens;
    sentences.push(full ? "The model's context is full. Press Clear to start anew." : "Cut off: raise Max tokens for more.");
  }
  if (plain) sentences.push(plain.text === reply.text ? "The same text." : "The texts differ.");
  if (plain?.rate) sentences.push(`Speculation ran at ${(reply.rate / plain.rate).toFixed(2)}× the plain speed.`);
  return sentences.join(" ");
}

function showProblem(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

function setRunning(controller) {
  running = controller;
  $("send").textContent = running ? "Stop" : "Send";
  $("send").type = running ? "button" : "submit";  // or Enter in a field would press Stop
  $("clear").disabled = Boolean(running);
  $("log").ariaBusy = Boolean(running);
}

async function showModel() {
  showProblem("");
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch (error) {
    showProblem(error.message);
  }
}

// False if the browser's storage is full or switched off.
function save() {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({turns, draft: $("prompt").value}));
    return true;
  } catch {
    return false;
  }
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  if (!saved) return;
  turns = saved.turns.map(turn => new Turn(turn));
  $("prompt").value = saved.draft;
  turns.at(-1)?.verdict.scrollIntoView();
}

$("form").addEventListener("submit", async event => {
  event.preventDefault();
  const question = $("prompt").value;
  if (running || !question.trim()) return;
  $("prompt").value = "";
  showProblem("");
  setRunning(new AbortController());
  await ask(question);
  setRunning(null);
});
$("send").addEventListener("click", event => {
  event.preventDefault();
  if (event.detail > 1) return;  // the second click of a double click
  if (running) running.abort();
  else $("form").requestSubmit();
});
$("prompt").addEventListener("keydown", event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
});
$("clear").addEventListener("click", () => {
  if (turns.length && !confirm("Clear the conversation? This cannot be undone.")) return;
  for (const turn of turns.splice(0)) turn.root.remove();
  showProblem("");
});
$("key").addEventListener("change", showModel);
addEventListener("keydown", event => event.key === "Escape" && !event.isComposing && running?.abort());
addEventListener("visibilitychange", save);  // phones discard a tab without `beforeunload`
addEventListener("beforeunload", event => !save() && turns.length && event.preventDefault());
showModel();
restore();
