const $ = id => document.getElementById(id);
const report = $("report").attachShadow({ mode: "open" }); // isolates its styles; unlike an iframe, scrolls with the page
const MAX_TOKENS = 256;
const MAX_FILE_BYTES = 36e6; // in base64, such a file fits the server's limit on a request
const CONNECTION_LOST = "The connection to the server was lost. Check that it is running, and ask again.";

let imageUrlPromise; // resolves to a data URL
let abortController; // of the request in progress

const showError = error => {
  $("error").textContent = error.message;
  $("error").scrollIntoView({ block: "nearest" });
};
const throwNetworkError = error => { throw error.name === "AbortError" ? error : new Error(CONNECTION_LOST); };

async function callApi(path, options = {}) {
  const headers = new Headers($("key").value ? { Authorization: `Bearer ${$("key").value.trim()}` } : {});
  const response = await fetch(path, { ...options, headers }).catch(throwNetworkError);
  if (response.status === 401) {
    $("unlock").hidden = false;
    $("key").focus();
    throw new Error($("key").value ? "That API key is wrong." : "Enter this server's API key first.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", read; !(read = await reader.read().catch(throwNetworkError)).done;) {
    const events = (buffer + read.value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error(CONNECTION_LOST);
}

async function listMethods() {
  const { data } = await (await callApi("v1/models")).json();
  const selected = $("method").value;
  const createOption = ({ id, description }) => Object.assign(new Option(id, id, false, id === selected), { title: description });
  $("method").replaceChildren(...data.map(createOption));
  $("model").textContent = data[0].root;
  $("runs").hidden = false;
  $("unlock").hidden = true;
  $("error").textContent = "";
  describeMethod();
}

function describeMethod() {
  $("description").textContent = $("method").selectedOptions[0].title;
}

function abortRequest() {
  abortController?.abort();
  $("stop").hidden = true;
  $("status").className = $("status").textContent = "";
}

function clearOutput() {
  abortRequest();
  $("error").textContent = $("text").textContent = $("report").className = "";
  report.replaceChildren();
}

function readDataUrl(blob) {
  if (blob.size > MAX_FILE_BYTES) {
    throw new Error(`The file has ${(blob.size / 1e6).toFixed(1)} MB, and the limit is ${MAX_FILE_BYTES / 1e6} MB.`);
  }
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("That file can't be read."));
    reader.readAsDataURL(blob);
  });
}

async function setImage(file, name) {
  clearOutput();
  const pendingUrl = imageUrlPromise = Promise.resolve(file).then(readDataUrl);
  $("name").textContent = name;
  $("photo").hidden = true;
  try {
    const image = Object.assign(new Image(), { src: await pendingUrl });
    // The server decodes more formats than a browser, such as HEIC.
    const fetchPreview = async () => (await (await callApi("preview", { method: "POST", body: await file })).json()).url;
    const src = await image.decode().then(() => image.src, fetchPreview);
    if (imageUrlPromise === pendingUrl) Object.assign($("photo"), { src, hidden: false });
  } catch (error) {
    if (imageUrlPromise === pendingUrl) showError(error);
  }
}

async function streamAnswer(signal) {
  if (!$("method").value) await listMethods();
  const content = [{ type: "image_url", image_url: { url: await imageUrlPromise } }, { type: "text", text: $("question").value }];
  const request = { model: $("method").value, messages: [{ role: "user", content }], max_tokens: MAX_TOKENS };
  const body = JSON.stringify({ ...request, stream: true, report: true });
  for await (const chunk of readChunks(await callApi("v1/chat/completions", { method: "POST", body, signal }))) {
    signal.throwIfAborted();
    $("text").textContent += chunk.choices[0].delta.content ?? "";
    if (chunk.counterview) {
      report.replaceChildren(...new DOMParser().parseFromString(chunk.counterview.report, "text/html").body.children);
      $("report").className = "shown";
      $("text").textContent = "";
    }
  }
}

async function submitQuestion() {
  clearOutput();
  if (!imageUrlPromise) return showError(new Error("Choose a photo first."));
  if (!$("question").value.trim()) return showError(new Error("Type a question first."));
  const { signal } = abortController = new AbortController();
  const start = Date.now();
  const updateStatus = () => {
    const phase = $("text").textContent ? "Writing, checking and comparing" : "Reading the photo";
    $("status").textContent = `${phase}… ${Math.round((Date.now() - start) / 1000)} s`;
  };
  const timer = setInterval(updateStatus, 1000);
  signal.addEventListener("abort", () => clearInterval(timer));
  updateStatus();
  $("status").className = "busy";
  $("stop").hidden = false;
  $("status").scrollIntoView({ block: "center" });
  await streamAnswer(signal).catch(error => signal.aborted || showError(error));
  if (signal.aborted) return;
  abortRequest();
  document.querySelector("main").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

const selectFile = file => file && setImage(file, file.name);
$("file").onchange = () => { selectFile($("file").files[0]); $("file").value = ""; };
document.ondragover = event => event.preventDefault();
document.ondrop = event => { event.preventDefault(); selectFile(event.dataTransfer.files[0]); };
document.onpaste = event => selectFile(event.clipboardData.files[0]);
for (const example of $("examples").children) {
  example.onclick = () => {
    setImage(fetch(example.querySelector("img").src).then(response => response.blob(), throwNetworkError), "Choose another photo");
    $("question").value = example.textContent;
    submitQuestion();
  };
}
$("method").onchange = describeMethod;
$("stop").onclick = () => { abortRequest(); $("status").textContent = "Stopped before the answer's end."; };
$("ask").onsubmit = event => { event.preventDefault(); submitQuestion(); };
$("unlock").onsubmit = event => { event.preventDefault(); listMethods().catch(showError); };
listMethods().catch(showError);
