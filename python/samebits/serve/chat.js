// Text from the model, the user or the server only ever becomes a text node.
const element = (id) => document.getElementById(id);
let messages = [];
let writing = null;

function report(text, isError = false) {
  element("status").textContent = text;
  element("status").className = isError ? "error" : "";
}

function show(role, text) {
  const line = document.createElement("p");
  line.className = role;
  line.textContent = text;
  element("log").append(line);
  element("view").scrollTop = 0;
  return line;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (element("key").value) headers.Authorization = `Bearer ${element("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    element("key-label").hidden = false;
    throw new Error("Enter this server's API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    const models = data.filter((model) => model.has_chat_template);
    element("model").replaceChildren(...models.map((model) => new Option(model.id)));
    report(models.length ? "" : "None of this server's models can chat.", !models.length);
  } catch (error) {
    report(error.message, true);
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

async function stream(asked, line) {
  const body = JSON.stringify({
    model: element("model").value,
    messages: asked,
    temperature: Number(element("temperature").value),
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: writing.signal });
  const text = line.appendChild(new Text());
  let last;
  for await (const { choices, usage } of chunksOf(response)) {
    last = choices[0] ?? last;
    text.appendData(choices[0]?.delta.content ?? "");
    if (usage) {
      const cached = usage.prompt_tokens_details.cached_tokens;
      const cut = last.finish_reason === "length" ? " The context is full." : "";
      report(
        `Wrote ${usage.completion_tokens} tokens with seed ${last.seed}. ` +
          `Read ${usage.prompt_tokens}, of which ${cached} were cached.${cut}`,
      );
    }
  }
}

async function send(content) {
  const history = messages;
  const question = { role: "user", content };
  const lines = [show("user", content), show("assistant", "")];
  writing = new AbortController();
  element("message").value = "";
  element("send").textContent = "Stop";
  report("Writing…");
  try {
    await stream([...history, question], lines[1]);
  } catch (error) {
    report(writing.signal.aborted ? "" : error.message, true);
  }
  if (lines[1].textContent) {
    history.push(question, { role: "assistant", content: lines[1].textContent });
  } else {
    lines.forEach((line) => line.remove());
    element("message").value ||= content;
  }
  writing = null;
  element("send").textContent = "Send";
}

element("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (writing) writing.abort();
  else if (element("message").value.trim()) send(element("message").value);
});
element("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!writing) element("form").requestSubmit();
});
element("clear").addEventListener("click", () => {
  writing?.abort();
  messages = [];
  element("log").replaceChildren();
  report("");
});
element("key").addEventListener("change", listModels);
listModels();
