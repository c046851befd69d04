// Placing nodes, boxes and edges with Graphviz. It is given numbers only, never a name.

const POINTS_PER_INCH = 72;
const BOX_HEADER = 22;
const LARGE_GRAPH = 600; // nodes; above this Graphviz is told to settle early

// Adds x and y (the top left) to each node and `path` to each edge, and returns the boxes and the size.
function layOut(graphviz, { nodes, edges }, headerWidth) {
  const output = graphviz.renderJSON(toDot(nodes, edges, headerWidth), { yInvert: true });
  const numbers = (text) => text.split(",").map(Number);
  const rectangle = (text) => {
    const [left, y1, right, y2] = numbers(text);
    return { x: left, y: Math.min(y1, y2), width: right - left, height: Math.abs(y2 - y1) };
  };
  const boxes = [];
  for (const object of output.objects ?? []) {
    const [kind, number] = object.name.split("_");
    if (kind === "cluster") {
      boxes.push({ module: modules[number], ...rectangle(object.bb) });
    } else {
      const [node, [x, y]] = [nodes[number], numbers(object.pos)];
      Object.assign(node, { x: x - node.width / 2, y: y - node.height / 2 });
    }
  }
  for (const { id, pos } of output.edges ?? []) {
    const [start, ...curve] = pos?.split(" ") ?? [];
    if (start) edges[id].path = `M${start}C${curve.join(" ")}`;
  }
  boxes.sort((a, b) => a.module.lineage.length - b.module.lineage.length);
  return { boxes, bounds: rectangle(output.bb) };
}

function toDot(nodes, edges, headerWidth) {
  const members = new Map([[root, []]]);
  for (const node of nodes) {
    for (const module of node.box.lineage) if (!members.has(module)) members.set(module, []);
    members.get(node.box).push(node);
  }
  const inches = (points) => (points / POINTS_PER_INCH).toFixed(3);
  const contents = (module) => [
    ...members
      .get(module)
      .map(({ id, width, height }) => `node_${id} [width=${inches(width)} height=${inches(height)}]`),
    ...module.children.filter((child) => members.has(child)).map(cluster),
  ];
  // An empty table keeps room for the header, which the page draws itself.
  const cluster = (module) => `subgraph cluster_${module.index} {
    label=<<table border="0" fixedsize="true" width="${Math.ceil(headerWidth(module))}" height="${BOX_HEADER - 8}"
      cellpadding="0" cellspacing="0"><tr><td></td></tr></table>>
    ${contents(module).join("\n")} }`;
  return `digraph {
    graph [ranksep=0.26 nodesep=0.25 labeljust=l ${nodes.length > LARGE_GRAPH ? "nslimit=1 mclimit=0.2" : ""}]
    node [shape=box fixedsize=true label=""]
    edge [arrowhead=none]
    ${contents(root).join("\n")}
    ${edges.map(({ from, to }, id) => `node_${from.id} -> node_${to.id} [id=${id}]`).join("\n")}
  }`;
}
