// The browser's half of brush.py. The paint is a canvas of its own over the image, so no button can touch the image.
const COLOUR = "#ff2d95"; // unlike any colour that is common in photos
let strokes = []; // each is {erases, width, points}, in the canvas's pixels
let current = null; // the stroke under the pointer

const image = make("img", {alt: "The image to edit", draggable: false});
const canvas = make("canvas");
const context = canvas.getContext("2d");
const size = make("input", {type: "range", min: 1, max: 40, value: 12}); // in percent of the longest side
const eraser = make("input", {type: "checkbox"});
const undo = make("button", {onclick: () => setStrokes(strokes.slice(0, -1))}, "Undo");
const clear = make("button", {onclick: () => setStrokes([])}, "Clear the paint");

function drawStroke({erases, width, points}) {
  context.globalCompositeOperation = erases ? "destination-out" : "source-over";
  Object.assign(context, {strokeStyle: COLOUR, fillStyle: COLOUR, lineWidth: width, lineCap: "round", lineJoin: "round"});
  context.beginPath();
  context.arc(...points[0], width / 2, 0, 2 * Math.PI); // A tap has no length, and still paints.
  context.fill();
  context.beginPath();
  points.forEach(point => context.lineTo(...point));
  context.stroke();
}

function setStrokes(kept) {
  strokes = kept;
  context.clearRect(0, 0, canvas.width, canvas.height);
  strokes.forEach(drawStroke);
  const png = strokes.length ? canvas.toDataURL("image/png").split(",")[1] : null;
  props.value = JSON.stringify({paint: png});
}

function pointOf(event) {
  const scale = canvas.width / canvas.clientWidth;
  return [event.offsetX * scale, event.offsetY * scale];
}

canvas.onpointerdown = event => {
  if (!event.isPrimary || event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  current = {erases: eraser.checked, width: (size.value / 100) * options.longestSide, points: [pointOf(event)]};
  drawStroke(current);
};

canvas.onpointermove = event => {
  if (!current || !event.isPrimary) return;
  current.points.push(pointOf(event));
  drawStroke({...current, points: current.points.slice(-2)});
};

canvas.onlostpointercapture = () => {
  if (current) setStrokes([...strokes, current]);
  current = null;
};

image.onload = () => {
  const scale = options.longestSide / Math.max(image.naturalWidth, image.naturalHeight);
  canvas.width = Math.max(1, Math.round(image.naturalWidth * scale));
  canvas.height = Math.max(1, Math.round(image.naturalHeight * scale));
  root.style.setProperty("--aspect-ratio", image.naturalWidth / image.naturalHeight);
  root.hidden = false;
};

root.hidden = true;
onMessage(message => {
  setStrokes([]);
  if (message.image === null) root.hidden = true;
  if (message.image) image.src = message.image;
});

root.append(
  make("p", {}, "Paint what to redraw"),
  make("div", {className: "layers"}, image, canvas),
  make("div", {className: "tools"}, make("label", {}, "Size", size), make("label", {}, eraser, "Eraser"), undo, clear),
);
