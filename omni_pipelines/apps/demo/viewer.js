// The browser's half of viewer.py. Gradio provides `element`, `props`, `watch` and `trigger`.
const KEY = `omni-results-${location.pathname}-${options.mode}`;
const MOST_RENDERS = 24;
const BUTTONS = { // by event: the text, and the label for screen readers
  "reuse": ["Reuse", "Reuse the settings"],
  "animate": ["Animate", "Animate as a first frame"],
  "rework": ["Edit", "Edit this picture"],
  "extend": ["Extend", "Extend this clip with the prompt above"],
};
const renders = JSON.parse(sessionStorage.getItem(KEY) ?? "[]"); // the newest first; each is a list of results
let shown = 0;

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const addressOf = result => `${window.gradio_config.root}/gradio_api/file=${encodeURI(result.path)}`;
const pictureOf = result => make("img", {src: addressOf(result), alt: result.prompt.slice(0, 300)});

function card(result) {
  const playing = {controls: true, autoplay: true, loop: true, muted: true, playsInline: true};
  const clip = () => make("video", {src: addressOf(result), ariaLabel: result.prompt.slice(0, 300), ...playing});
  const button = event => {
    const [text, title] = BUTTONS[event];
    const onclick = () => trigger(event, {path: result.path});
    return make("button", {title, ariaLabel: `${title}, seed ${result.seed}`, onclick}, text);
  };
  const link = {href: addressOf(result), download: result.name, ariaLabel: `Download, seed ${result.seed}`};
  const actions = [make("a", link, "Download"), ...options.actions.map(button)];

  const media = options.mode === "video" ? clip() : pictureOf(result);
  media.style.aspectRatio = `${result.width} / ${result.height}`;
  const footer = make("figcaption", {}, make("b", {}, `Seed ${result.seed}`), ...actions);
  if (result.caption) {
    const text = make("textarea", {value: result.caption, readOnly: true, rows: 3});
    footer.append(make("label", {}, "Expanded caption", text));
  }
  return make("figure", {}, media, footer);
}

function thumbnail([first, ...others], index) {
  const label = `Show the result with seed ${first.seed}` + (others.length ? ` and ${others.length} more` : "");
  const media = options.mode === "video" ? make("video", {src: addressOf(first), muted: true}) : pictureOf(first);
  const onclick = () => {
    shown = index;
    draw();
    root.querySelector("[aria-pressed=true]").focus();
  };
  return make("button", {ariaLabel: label, title: first.prompt, ariaPressed: String(index === shown), onclick}, media);
}

const stage = make("div", {className: "stage"});
const history = make("section", {ariaLabel: "Earlier results"});
const root = make("div", {}, stage, history);

function draw() {
  const expected = options.mode === "video" ? "clip" : "pictures";
  const empty = make("p", {className: "empty"}, `Your ${expected} will appear here.`);
  stage.replaceChildren(...(renders[shown]?.map(card) ?? [empty]));
  const strip = make("div", {className: "strip"}, ...renders.map(thumbnail));
  history.replaceChildren(...(renders.length > 1 ? [make("h2", {}, "Earlier results"), strip] : []));
}

function drawPreviews(addresses) {
  const isPreviewing = stage.querySelectorAll(".preview").length === addresses.length;
  const frame = () => make("figure", {}, make("img", {className: "preview", alt: "Preview"}));
  if (!isPreviewing) stage.replaceChildren(...addresses.map(frame));
  stage.querySelectorAll(".preview").forEach((image, index) => (image.src = addresses[index]));
}

function attach() {
  const home = element.querySelector(".omni-viewer");
  if (root.parentNode !== home) home.replaceChildren(root);
}

watch("value", () => {
  const {previews, results} = JSON.parse(props.value);
  attach();
  if (previews?.length) return drawPreviews(previews);
  if (results) {
    renders.unshift(results);
    renders.length = Math.min(renders.length, MOST_RENDERS);
    shown = 0;
  }
  draw();
  sessionStorage.setItem(KEY, JSON.stringify(renders));
});
attach();
draw();
