// The details beside the graph: of what is chosen, or else of the whole model.

const MOST_LINKS = 12;

function startInspector() {
  const draw = () => {
    const [op] = selection.ops;
    const parts = selection.module || !op ? moduleDetails(selection.module ?? root) : opDetails(op);
    byId("inspector").replaceChildren(...parts.filter(Boolean));
  };
  onSelection(draw);
  draw();
}

function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value);
  return html("dl", {}, ...known.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function opLinks(heading, sources) {
  if (!sources.length) return null;
  const link = (source) =>
    html(
      "li",
      {},
      source.isInput ? source.name : html("button", { onclick: () => chooseOp(source, "inspector") }, source.name),
      html("small", {}, source.shape),
    );
  const more = sources.length > MOST_LINKS && html("li", { class: "muted" }, `and ${sources.length - MOST_LINKS} more`);
  return html("div", {}, html("h4", {}, heading), html("ul", {}, ...sources.slice(0, MOST_LINKS).map(link), more));
}

function opDetails(op) {
  return [
    html("h3", {}, op.name),
    selection.ops.size > 1 && html("p", { class: "muted" }, `The first of ${selection.ops.size} marked ops`),
    facts({
      Module: op.module.path,
      Calls: op.target,
      Shape: op.shape,
      Dtype: op.dtype,
      Output: formatBytes(op.output),
      Allocated: formatBytes(op.allocated),
      "At the peak": op.held && formatBytes(op.held),
      Parameters: op.params && formatCount(op.params),
      FLOPs: op.flops && formatFlops(op.flops),
      Source: op.location,
    }),
    opLinks("Reads", op.reads),
    opLinks(
      "Read by",
      ops.filter((other) => other.reads.includes(op)),
    ),
  ];
}

function moduleDetails(module) {
  const held = categories
    .map(({ label, color }, n) => ({ label, color, bytes: module.sizes[n] }))
    .filter(({ bytes }) => bytes);
  const row = ({ label, color, bytes }) =>
    html("li", {}, html("span", {}, swatch(color), label), html("small", {}, formatBytes(bytes)));
  const heaviest = module.ops.filter((op) => op.allocated).sort((a, b) => b.allocated - a.allocated);
  return [
    html("h3", {}, module.path),
    facts({
      Type: module.type,
      Ops: formatCount(module.ops.length),
      "Ops allocate": formatBytes(module.allocated),
      Parameters: formatCount(module.params),
    }),
    held.length &&
      html(
        "div",
        {},
        html("h4", {}, "Held at the peak"),
        html("ul", {}, ...held.sort((a, b) => b.bytes - a.bytes).map(row)),
      ),
    opLinks("Largest outputs", heaviest.slice(0, 5)),
  ];
}
