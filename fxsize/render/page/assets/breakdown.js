// What is held at the peak, as two trees: by category and by module.

const MOST_CHILDREN = 8; // shown before the rest are summed in one row

// `toggle` is {open, flip}, for a row that has rows under it.
function treeRow({ key, level, name, remark, sizes, toggle, choose, chosen }) {
  const bytes = sum(sizes);
  const segments = categories.map(
    ({ color, label }, n) =>
      sizes[n] > 0 &&
      html("i", {
        style: `background:${color};width:${(100 * sizes[n]) / data.peakBytes}%`,
        title: `${label}: ${formatBytes(sizes[n])}`,
      }),
  );
  const arrow = toggle
    ? html("button", {
        class: "arrow",
        "aria-expanded": toggle.open,
        "aria-label": `Unfold ${name}`,
        "data-key": `arrow ${key}`,
        onclick: toggle.flip,
      })
    : html("span", { class: "arrow" });
  const action = choose ?? toggle?.flip;
  const title = [name, remark].filter(Boolean).join(" · ");
  const label = html(
    action ? "button" : "span",
    { class: "name", title, "data-key": key, onclick: action },
    name,
    remark && html("small", {}, remark),
  );
  return html(
    "div",
    { class: `row level-${level}${chosen ? " chosen" : ""}` },
    html("span", { class: "lead", style: `padding-left:${14 * level}px` }, arrow, label),
    html("span", { class: "bar" }, ...segments),
    html("span", { class: "number" }, formatBytes(bytes)),
    html("span", { class: "number muted" }, formatShare(bytes, data.peakBytes)),
  );
}

// Keeps the keyboard's place, which replacing the rows would lose.
function setRows(tree, rows) {
  const key = tree.contains(document.activeElement) && document.activeElement.dataset.key;
  setChildren(tree, rows);
  if (key) tree.querySelector(`[data-key="${key}"]`)?.focus({ preventScroll: true });
}

function toggleOf(opened, item, draw) {
  const flip = () => {
    if (!opened.delete(item)) opened.add(item);
    draw();
  };
  return { open: opened.has(item), flip };
}

function startCategories() {
  const ranked = categories.filter((category) => category.bytes).sort((a, b) => b.bytes - a.bytes);
  const opened = new Set(ranked.filter((category, rank) => !rank || 3 * category.bytes >= data.peakBytes));

  function* rows(category, rank) {
    const only = (bytes) => categories.map((other) => (other === category ? bytes : 0));
    const toggle = category.holders.length ? toggleOf(opened, category, draw) : null;
    yield treeRow({ key: `${rank}`, level: 0, name: category.label, sizes: only(category.bytes), toggle });
    if (!opened.has(category)) return;
    for (const [number, holder] of category.holders.entries()) {
      const held = holder.places.map((place) => places[place]);
      yield treeRow({
        key: `${rank} ${number}`,
        level: 1,
        name: holder.label,
        remark: holder.tensors > 1 && `×${formatCount(holder.tensors)}`,
        sizes: only(holder.bytes),
        choose: () => choosePlaces(held, holder.label, "categories"),
        chosen: !selection.module && held.some((place) => selection.places.includes(place)),
      });
    }
    if (category.others)
      yield treeRow({
        level: 1,
        name: "",
        remark: counted(category.others, "other"),
        sizes: only(category.otherBytes),
      });
  }

  function draw() {
    setRows(
      byId("by-category"),
      ranked.flatMap((category, rank) => [...rows(category, rank)]),
    );
  }
  onSelection(draw);
  draw();
}

function startModules() {
  const tree = byId("by-module");
  const opened = new Set();
  const unabridged = new Set();
  const holding = (module) => module.children.filter((child) => child.held).sort((a, b) => b.held - a.held);
  // Open down to where the memory divides.
  for (let module = root; module && 2 * module.held >= root.held; module = holding(module)[0]) opened.add(module);

  function* rows(module, level, onPath) {
    const children = module.children.filter((child) => child.held || onPath.has(child)).sort((a, b) => b.held - a.held);
    yield treeRow({
      key: `${module.index}`,
      level,
      name: module.name,
      remark: module.type !== module.name && module.type,
      sizes: module.sizes,
      toggle: children.length ? toggleOf(opened, module, draw) : null,
      choose: () => chooseModule(module, "modules"),
      chosen: selection.modules.has(module),
    });
    if (!opened.has(module) || !children.length) return;

    const abridge = !unabridged.has(module) && children.length > MOST_CHILDREN + 1;
    const rest = abridge ? children.slice(MOST_CHILDREN).filter((child) => !onPath.has(child)) : [];
    for (const child of children) if (!rest.includes(child)) yield* rows(child, level + 1, onPath);
    const total = (group) => categories.map((_, n) => sum(group.map((child) => child.sizes[n])));
    if (rest.length) {
      const choose = toggleOf(unabridged, module, draw).flip;
      yield treeRow({
        key: `rest ${module.index}`,
        level: level + 1,
        name: `${rest.length} more…`,
        sizes: total(rest),
        choose,
      });
    }
    const own = total(children).map((bytes, n) => module.sizes[n] - bytes);
    if (sum(own)) yield treeRow({ level: level + 1, name: "", remark: "outside its children", sizes: own });
  }

  function draw() {
    const onPath = new Set([...selection.modules].flatMap((module) => module.lineage));
    setRows(tree, rows(root, 0, onPath));
  }

  onSelection((origin) => {
    const [first] = selection.modules;
    for (const module of first?.lineage.slice(0, -1) ?? []) opened.add(module);
    draw();
    const row = tree.querySelector(".chosen");
    if (row && origin !== "modules") scrollWithin(tree, row.offsetTop, row.offsetHeight);
  });
  draw();
}
