// The browser's half of viewer.py. Every render of a tab starts here, so that only one runs at a time.
const KEY = `omni-viewer-${location.pathname}-${options.mode}`;
const UNANSWERED = `omni-unanswered-${location.pathname}`; // the tabs whose last render has no answer; see page.py
const API = `${window.gradio_config.root}/gradio_api`;
const MOST_RENDERS = 24;
const BUTTONS = { // by event: the text, and the label for screen readers
  "reuse": ["Reuse", "Reuse the settings"],
  "animate": ["Animate", "Animate as a first frame"],
  "rework": ["Edit", "Edit this image"],
  "extend": ["Extend", "Extend this video with the prompt above"],
};
const INTERRUPTED = "The render was stopped, because the page was reloaded or lost its connection. Start it again.";
const SIGNED_OUT = "Your sign-in has lapsed. Reload the page and sign in again. What you typed is kept.";
const FAILED = "The server did not take that request. Reload the page and try again.";
const EXPIRED = "This result has expired, and the server has deleted its file.";

const renders = JSON.parse(sessionStorage.getItem(KEY)) ?? []; // the newest first; each is {results, status}
let shown = 0;
let isRendering = false;

const stage = make("div", {className: "stage", tabIndex: -1});
const history = make("section", {ariaLabel: "Earlier results"});

function store() {
  sessionStorage.setItem(KEY, JSON.stringify(renders));
}

const unansweredModes = () => JSON.parse(sessionStorage.getItem(UNANSWERED)) ?? [];

function setUnanswered(isUnanswered) {
  const others = unansweredModes().filter(mode => mode !== options.mode);
  sessionStorage.setItem(UNANSWERED, JSON.stringify(isUnanswered ? [options.mode, ...others] : others));
}

// Puts a text into the tab's status box.
function say(text) {
  root.dataset.status = text;
  trigger("say");
}

// Drawing

const urlOf = result => `${API}/file=${encodeURI(result.path)}`;

function mediaOf(result, videoProperties) {
  const description = result.prompt.slice(0, 300);
  const source = {src: urlOf(result), onerror: () => checkExpiry(result)};
  if (options.mode !== "video") return make("img", {...source, alt: description});
  return make("video", {...source, ariaLabel: description, muted: true, ...videoProperties});
}

async function checkExpiry(result) {
  const {status} = await fetch(urlOf(result), {method: "HEAD", cache: "no-store"});
  if (result.isExpired || ![403, 404].includes(status)) return;
  result.isExpired = true;
  store();
  drawHistory();
  if (!isRendering && renders[shown].results.includes(result)) drawResults();
}

function actionButton(event, result) {
  const [text, title] = BUTTONS[event];
  const send = event === "extend" ? start : trigger;
  const onclick = () => send(event, {path: result.path});
  return make("button", {title, ariaLabel: `${title}, seed ${result.seed}`, onclick}, text);
}

function card(result) {
  const footer = make("figcaption", {}, make("b", {}, `Seed ${result.seed}`));
  if (result.isExpired) return make("figure", {}, make("p", {className: "empty"}, EXPIRED), footer);

  const media = mediaOf(result, {controls: true, autoplay: true, loop: true, playsInline: true});
  media.style.aspectRatio = `${result.width} / ${result.height}`;
  const link = make("a", {href: urlOf(result), download: result.name, onclick: () => checkExpiry(result)}, "Download");
  link.ariaLabel = `Download, seed ${result.seed}`;
  footer.append(link, ...options.actions.map(event => actionButton(event, result)));
  if (result.caption) {
    const text = make("textarea", {value: result.caption, readOnly: true, rows: 3});
    footer.append(make("label", {}, "Expanded caption", text));
  }
  return make("figure", {}, media, footer);
}

function thumbnail({results: [first, ...others]}, index) {
  let ariaLabel = `Show the result with seed ${first.seed}`;
  if (others.length) ariaLabel += ` and ${others.length} more`;
  if (first.isExpired) ariaLabel += ", expired";
  const content = first.isExpired ? make("span", {}, "Expired") : mediaOf(first);
  const properties = {ariaLabel, title: first.prompt, ariaPressed: String(index === shown)};
  return make("button", {...properties, onclick: () => choose(index)}, content);
}

function fillStage(children) {
  if (stage.contains(document.activeElement)) stage.focus({preventScroll: true}); // Its holder is about to go.
  stage.replaceChildren(...children);
}

function drawResults() {
  const results = renders[shown]?.results ?? [];
  const expected = options.mode === "video" ? "video" : "images";
  const placeholder = make("p", {className: "empty"}, `Your ${expected} will appear here.`);
  fillStage(results.length ? results.map(card) : [placeholder]);
  // The browser's cache may still show a result that can no longer be downloaded.
  results.filter(result => !result.isExpired).forEach(checkExpiry);
}

function drawHistory() {
  if (renders.length < 2) return;
  const hadFocus = history.contains(document.activeElement);
  const strip = make("div", {className: "strip"}, ...renders.map(thumbnail));
  history.replaceChildren(make("h2", {}, "Earlier results"), strip);
  if (hadFocus) strip.children[shown].focus();
}

function drawPreviews(urls) {
  const isPreviewing = stage.querySelectorAll(".preview").length === urls.length;
  const frame = () => make("figure", {}, make("img", {className: "preview", alt: "Preview"}));
  if (!isPreviewing) fillStage(urls.map(frame));
  stage.querySelectorAll(".preview").forEach((image, index) => (image.src = urls[index]));
}

const buttonOf = name => document.getElementById(`${options.mode}-${name}`);

// A button with `disabled` would drop the keyboard's focus.
function setEnabled(name, isEnabled) {
  buttonOf(name).ariaDisabled = String(!isEnabled);
}

// Events

function choose(index) {
  shown = index;
  drawResults();
  drawHistory();
  if (!isRendering) say(renders[index].status);
}

function scrollToPrompt() {
  // With the prompt at the top of the window, the status and the result fit below it, on a phone too.
  document.getElementById(`${options.mode}-prompt`).scrollIntoView({behavior: "smooth"});
}

function start(event, data) {
  if (isRendering) return;
  isRendering = true;
  setUnanswered(true);
  setEnabled("generate", false);
  scrollToPrompt();
  trigger(event, data);
}

function finish() {
  isRendering = false;
  setEnabled("generate", true);
  setEnabled("stop", false);
  drawResults();
  drawHistory();
}

async function explainFailure() {
  const {status} = await fetch(`${API}/login_check`);
  if (status === 401) setUnanswered(false);
  say(status === 401 ? SIGNED_OUT : FAILED);
  scrollToPrompt();
}

async function open() {
  while (!buttonOf("stop")) await new Promise(requestAnimationFrame); // Gradio mounts components in any order.
  finish();
  if (unansweredModes().includes(options.mode)) say(INTERRUPTED);
  setUnanswered(false);
}

onMessage(({isDone, previews, render}) => {
  if (!isDone) setEnabled("stop", true);
  if (previews?.length) drawPreviews(previews);
  if (render) {
    renders.unshift(render);
    renders.length = Math.min(renders.length, MOST_RENDERS);
    shown = 0;
    store();
  }
  if (isDone) {
    setUnanswered(false);
    finish();
  }
});

const COMMANDS = {finish, explainFailure, generate: () => start("generate")};
document.addEventListener(`omni-${options.mode}`, ({detail: names}) => names.forEach(name => COMMANDS[name]()));
root.append(stage, history);
open();
