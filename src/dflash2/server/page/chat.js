// The conversation, and the controls that change it.

const STORAGE_KEY = "dflash2-conversation-v1";
const TIE = 1.05;  // two timings that differ by less than this factor prove nothing
let turns = [];
let running = null;  // the AbortController of the turn under way

async function ask(question) {
  const request = {
    messages: [...turns.flatMap(turn => turn.messages), {role: "user", content: question}],
    seed: Math.floor(Math.random() * 2 ** 31),
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("limit").valueAsNumber,
  };
  const turn = new Turn({question, lanes: SPECULATES && $("compare").checked ? [[], []] : [[]]});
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
    turn.conclude(remarks(turn.lanes, request.max_tokens), winner(turn.lanes));
  } catch (error) {
    const stopped = running.signal.aborted;
    turn.conclude(stopped ? "Stopped." : "Interrupted.");
    if (!stopped) showProblem(error.message);
    takeBackUnanswered();
  }
  if (following) turn.verdict.scrollIntoView({block: "nearest"});
}

function takeBackUnanswered() {
  if (!turns.length || turns.at(-1).answered) return;
  const turn = turns.pop();
  turn.root.remove();
  $("prompt").value = [turn.question, $("prompt").value].filter(Boolean).join("\n");
}

function winner([reply, plain]) {
  if (!plain?.rate || !reply.ranAhead) return "";
  const ratio = reply.rate / plain.rate;
  if (ratio >= TIE) return `Speculation wins: ${ratio.toFixed(2)}× as fast.`;
  return 1 / ratio >= TIE ? `Plain decoding wins: ${(1 / ratio).toFixed(2)}× as fast.` : "A tie.";
}

function remarks([reply, plain], maxTokens) {
  const sentences = [];
  if (reply.finish === "length") {
    const full = reply.tokens < maxTokens;
    sentences.push(full ? "The model's context is full. Press Clear to start anew." : "Cut off: raise Max tokens for more.");
  }
  if (plain) sentences.push(plain.answer === reply.answer && plain.reasoning === reply.reasoning ? "The same text." : "The texts differ.");
  if (plain && !reply.ranAhead) sentences.push("No draft token was accepted, so the race has no result.");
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
    const settings = {compare: $("compare").checked, temperature: $("temperature").value, limit: $("limit").value};
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({turns, settings, draft: $("prompt").value}));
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
  takeBackUnanswered();
  if (saved.settings) {
    $("compare").checked = saved.settings.compare;
    $("temperature").value = saved.settings.temperature;
    $("limit").value = saved.settings.limit;
  }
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
