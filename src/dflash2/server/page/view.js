// What a turn looks like. Text reaches the document only as text nodes.

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), {className});
  made.append(...children);
  return made;
}

// Text that arrives in coloured runs, with Markdown's code shown as code. Only the last line is ever redrawn.
class Prose {
  #block;  // where lines go: the root, or the open code block
  #fence = null;  // the backticks or tildes that opened the code block
  #line = "";
  #runs = [];  // of the line: {start, end, colour}
  #nodes = [];  // of the line

  constructor(className) {
    this.root = this.#block = element("div", className);
  }

  append(text, colour) {
    for (const part of text.match(/[^\n]*\n|[^\n]+/g) ?? []) {
      this.#runs.push({start: this.#line.length, end: this.#line.length + part.length, colour});
      this.#line += part;
      const fence = this.#fenceOfLine();
      for (const node of this.#nodes) node.remove();
      this.#nodes = fence ? [] : this.#fence ? this.#slice(0, Infinity) : this.#withInlineCode();
      this.#block.append(...this.#nodes);
      if (part.endsWith("\n")) this.#endLine(fence);
    }
  }

  #fenceOfLine() {
    const [, fence, language] = this.#line.trim().match(/^(`{3,}|~{3,})([^`]*)$/) ?? [];
    return !this.#fence || (!language && fence?.startsWith(this.#fence)) ? fence : null;
  }

  #endLine(fence) {
    if (fence) {
      this.#block = this.#fence ? this.root : this.root.appendChild(element("pre", ""));
      this.#fence = this.#fence ? null : fence;
    }
    this.#line = "";
    this.#runs = [];
    this.#nodes = [];
  }

  #withInlineCode() {
    const nodes = [];
    let done = 0;
    for (const {0: whole, 1: ticks, index} of this.#line.matchAll(/(?<!`)(`+)[^`]+\1(?!`)/g)) {
      nodes.push(...this.#slice(done, index));
      done = index + whole.length;
      nodes.push(element("code", "", ...this.#slice(index + ticks.length, done - ticks.length)));
    }
    return [...nodes, ...this.#slice(done, Infinity)];
  }

  #slice(from, to) {
    return this.#runs.filter(run => run.start < to && run.end > from).map(run => {
      const text = this.#line.slice(Math.max(from, run.start), Math.min(to, run.end));
      return run.colour ? element("span", run.colour, text) : new Text(text);
    });
  }
}

// One reply, with its speed. It is built from the server's events alone, so saved ones restore it.
class Lane {
  events = [];
  reasoning = "";
  answer = "";
  tokens = 0;
  rate = 0;
  finish = null;
  #colouredRuns = 0;
  #prose = new Prose("text");
  #thoughts = new Prose("thoughts");
  #fold = element("details", "reasoning", element("summary", "", "Reasoning"), this.#thoughts.root);
  #speed = element("b", "", "–");
  #acceptance = element("b", "", "–");
  #tail = element("div", "tail");

  constructor(speculate) {
    this.speculate = speculate;
    const figures = element(
      "div", "figures",
      element("b", "name", speculate ? "Speculative" : "Plain"),
      element("span", "", this.#speed, " tokens/s"),
      element("span", "", this.#acceptance, " tokens/pass"),
    );
    this.root = element("section", "lane", figures, this.#fold, this.#prose.root, this.#tail);
    this.#fold.open = this.#fold.hidden = true;
  }

  // Whether any pass gave more than one token.
  get ranAhead() {
    return this.events.some(event => event.tokens > 1);
  }

  add(event) {
    this.events.push(event);
    if (event.finish) return void (this.finish = event.finish);
    const [draftedThought = "", sampledThought = ""] = event.reasoning ?? [];
    const colour = (draftedThought || event.drafted) && (this.#colouredRuns++ % 2 ? "odd" : "even");
    this.#thoughts.append(draftedThought, colour);
    this.#thoughts.append(sampledThought);
    this.#prose.append(event.drafted, colour);
    this.#prose.append(event.sampled);
    this.reasoning += draftedThought + sampledThought;
    this.answer += event.drafted + event.sampled;
    this.#fold.hidden = !this.reasoning;
    this.tokens += event.tokens;
    const passes = this.events.length - 1;  // the first token comes from prefill
    if (!passes) return;
    this.rate = (this.tokens - 1) / (event.time - this.events[0].time);
    this.#speed.textContent = this.rate.toFixed(this.rate < 20 ? 1 : 0);
    this.#acceptance.textContent = ((this.tokens - 1) / passes).toFixed(2);
  }

  // False once the reader has scrolled away from the reply's end.
  get followed() {
    const view = $("log").getBoundingClientRect();
    const {top} = this.#tail.getBoundingClientRect();
    return view.top < top && top < view.bottom + 40;
  }

  follow() {
    this.#tail.scrollIntoView({block: "nearest"});
  }
}

// A question, and its reply by speculation and perhaps by plain decoding too.
class Turn {
  #winner = element("strong", "winner");
  #remarks = new Text();
  verdict = element("p", "verdict", this.#winner, this.#remarks);

  constructor({question, lanes, winner = "", verdict = ""}) {
    this.question = question;
    this.lanes = lanes.map((events, index) => {
      const lane = new Lane(SPECULATES && index === 0);
      for (const event of events) lane.add(event);
      return lane;
    });
    this.conclude(verdict, winner);
    const asked = element("div", /^[ \t]+\S/m.test(question) ? "asked indented" : "asked", question);
    const columns = element("div", "lanes", ...this.lanes.map(lane => lane.root));
    this.root = $("log").appendChild(element("article", "", asked, columns, this.verdict));
  }

  conclude(remarks, winner = "") {
    this.#remarks.data = remarks;
    this.#winner.textContent = winner;
  }

  get answered() {
    return Boolean(this.lanes[0].answer || this.lanes[0].reasoning || this.lanes[0].finish);
  }

  get messages() {
    return [{role: "user", content: this.question}, {role: "assistant", content: this.lanes[0].answer}];
  }

  // What the constructor takes. A turn that is read back while it was under way has been cut by a reload.
  toJSON() {
    const verdict = this.#remarks.data || (this.lanes.every(lane => lane.finish) ? "" : "Cut off by a reload.");
    return {question: this.question, lanes: this.lanes.map(lane => lane.events), winner: this.#winner.textContent, verdict};
  }
}
