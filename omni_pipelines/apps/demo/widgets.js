// The start of each script of widgets.py. Gradio provides `element`, `props`, `watch` and `trigger`.
const root = element.firstElementChild;

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function onMessage(handle) {
  watch("value", () => handle(JSON.parse(props.value)));
  if (props.value) handle(JSON.parse(props.value)); // Gradio mounts a tab only when it is first shown.
}
