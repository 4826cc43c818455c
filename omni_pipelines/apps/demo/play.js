// The browser's half of play.py. The world moves only while an arrow is held, so a visitor who waits costs nothing.
const API = `${window.gradio_config.root}/gradio_api`;
const ARROWS = { // by key: the sign on its button, and its direction as [right, up]
  ArrowUp: ["↑", [0, 1]],
  ArrowLeft: ["←", [-1, 0]],
  ArrowRight: ["→", [1, 0]],
  ArrowDown: ["↓", [0, -1]],
};
const REWIND = "Backspace";
const UNANSWERED = "The server did not answer. Try again, or reload the page.";

let game = null; // {key, fps, seed}
let isRunning = false;
let shownUntil = Promise.resolve(); // the end of the frames that are being shown
const held = new Set();
const tapped = new Set(); // since the last step. A tap that is shorter than a step still makes one.

const screen = make("img", {alt: "The world's latest frame", hidden: true, draggable: false});
const empty = make("p", {className: "empty"}, "Press Start, and steer with the arrow keys or the buttons.");
const stage = make("div", {className: "screen", tabIndex: 0, role: "application", ariaLabel: "The world"}, empty, screen);
const position = make("p", {className: "position"});
const notice = make("p", {className: "omni-notice", role: "status"});

const pause = seconds => new Promise(resolve => setTimeout(resolve, 1000 * seconds));

// Drawing

function setGame(newGame) {
  game = newGame;
  held.clear();
  tapped.clear();
  root.querySelectorAll("button").forEach(button => button.ariaDisabled = String(!game));
}

async function show({frames, numFrames}, shownGame) {
  for (const [index, frame] of frames.entries()) {
    if (game && game !== shownGame) return;
    screen.src = frame;
    position.textContent = `Frame ${numFrames - frames.length + index + 1}, seed ${shownGame.seed}`;
    await pause(1 / shownGame.fps);
  }
}

// Asking the server

// The reply, or null once its error has been shown.
async function ask(command, details = {}) {
  const asked = game;
  const reply = await server.play({key: asked.key, command, ...details}).then(JSON.parse).catch(() => null);
  if (game !== asked) return null;
  const {error = "", isOver = false} = reply ?? {error: UNANSWERED};
  notice.textContent = error;
  if (isOver) setGame(null);
  return error ? null : reply;
}

function nextCommand() {
  const keys = [...new Set([...held, ...tapped])];
  tapped.clear();
  if (keys.includes(REWIND)) return ["rewind"];
  const [right, up] = [0, 1].map(axis => keys.reduce((sum, key) => sum + ARROWS[key][1][axis], 0));
  return ["step", {right, up}];
}

// The server makes the next frames while these are shown, but it never gets further ahead than that.
async function run() {
  if (isRunning) return;
  isRunning = true;
  while (game && (held.size || tapped.size)) {
    const played = game;
    const reply = await ask(...nextCommand());
    await shownUntil;
    if (reply) shownUntil = show(reply, played);
    else held.clear();
  }
  isRunning = false;
}

async function download() {
  const reply = game && await ask("download");
  if (reply) make("a", {href: `${API}/file=${encodeURI(reply.path)}`, download: reply.name}).click();
}

// Events

function press(key) {
  if (!game) return;
  held.add(key);
  tapped.add(key);
  run();
}

function holdButton(key, text, ariaLabel) {
  const button = make("button", {className: key, ariaLabel}, text);
  button.onpointerdown = event => {
    button.setPointerCapture(event.pointerId);
    press(key);
  };
  button.onlostpointercapture = () => held.delete(key);
  button.oncontextmenu = event => event.preventDefault(); // A long touch would open a menu.
  button.onclick = event => {
    if (event.detail > 0) return; // Otherwise it came from a keyboard or a screen reader.
    press(key);
    held.delete(key);
  };
  return button;
}

root.onkeydown = event => {
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
  if (hasModifier || !(event.key in ARROWS || event.key === REWIND)) return;
  event.preventDefault();
  if (!event.repeat) press(event.key);
};
document.addEventListener("keyup", event => held.delete(event.key));
window.addEventListener("blur", () => held.clear()); // The key's release would go unseen.

const arrows = Object.entries(ARROWS).map(([key, [sign]]) => holdButton(key, sign, key.replace("Arrow", "")));
const tools = [holdButton(REWIND, "Rewind", "Rewind"), make("button", {onclick: download}, "Download")];
const pad = make("div", {className: "pad"}, make("div", {className: "arrows"}, ...arrows), make("div", {className: "tools"}, ...tools));
root.append(notice, stage, pad, position);
setGame(null);

onMessage(({error = "", game: newGame, ...reply}) => {
  notice.textContent = error;
  if (error) return;
  setGame(newGame);
  [empty.hidden, screen.hidden] = [true, false];
  shownUntil = show(reply, game);
  stage.focus({preventScroll: true});
  root.scrollIntoView({behavior: "smooth", block: "nearest"});
});
