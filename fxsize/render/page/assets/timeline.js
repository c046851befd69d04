// The plots arrive drawn. This adds the cursor, the tooltip and the marks of what is chosen.

function startTimeline() {
  const elements = [...document.querySelectorAll(".plot")];
  const buttons = [...byId("plot-buttons").children];
  const show = (chosen) => {
    elements.forEach((element, number) => (element.hidden = number !== chosen));
    buttons.forEach((button, number) => button.setAttribute("aria-pressed", number === chosen));
  };
  buttons.forEach((button, number) => button.addEventListener("click", () => show(number)));
  elements.forEach((element, number) => startPlot(element, data.plots[number]));
  show(0);
}

function startPlot(element, { top, bottom, columns: packed, runs }) {
  const columns = unpack(packed);
  if (!columns.length) return;
  const picture = element.firstElementChild;
  const marks = svg("g", { class: "marks" });
  const cursor = svg("rect", { class: "cursor", y: top, height: bottom - top, width: 0 });
  picture.append(marks, cursor);
  const peak = columns.find((column) => column.first <= data.peakPoint && data.peakPoint < column.stop);
  let current = null;

  function moveTo(column) {
    current = column;
    byId("tooltip").hidden = !column;
    cursor.setAttribute("width", column ? column.right - column.left : 0);
    if (!column) return;
    cursor.setAttribute("x", column.left);
    showTooltip(column, new DOMPoint(column.left, top).matrixTransform(picture.getScreenCTM()));
  }

  function columnUnder(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(picture.getScreenCTM().inverse());
    if (x < columns[0].left || y < top - 10 || y > bottom + 20) return null;
    // The peak may be one pixel wide, and it is what people point at.
    if (peak && Math.abs(x - (peak.left + peak.right) / 2) < 4) return peak;
    return columns.find((column) => x <= column.right);
  }

  const choose = () => current && choosePlace(places[current.place], "timeline");
  element.addEventListener("pointermove", (event) => moveTo(columnUnder(event)));
  element.addEventListener("pointerleave", () => moveTo(null));
  element.addEventListener("blur", () => moveTo(null));
  element.addEventListener("click", (event) => {
    moveTo(columnUnder(event));
    choose();
  });
  element.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Enter") choose();
    if (!step) return;
    event.preventDefault();
    moveTo(current ? (columns[current.index + step] ?? current) : (peak ?? columns[0]));
  });

  onSelection(() => {
    const boxes = markedStretches(columns, runs).flatMap(({ left, right }) => [
      svg("rect", { class: "wash", x: left, y: top, width: right - left, height: bottom - top }),
      svg("rect", { class: "tick", x: left - 1, y: bottom + 1, width: right - left + 2, height: 4 }),
    ]);
    setChildren(marks, boxes);
  });
}

function markedStretches(columns, runs) {
  const marked = new Uint8Array(columns.length);
  for (const place of selection.places) {
    const bounds = runs[place.index] ?? [];
    for (let n = 0; n < bounds.length; n += 2) marked.fill(1, bounds[n], bounds[n + 1]);
  }
  const stretches = [];
  for (const { index, left, right } of columns) {
    if (!marked[index]) continue;
    if (stretches.at(-1)?.right === left) stretches.at(-1).right = right;
    else stretches.push({ left, right });
  }
  return stretches;
}

function showTooltip(column, anchor) {
  const place = places[column.place];
  const covered = column.stop - column.first;
  const row = (name, bytes, color) =>
    html("div", { class: color ? null : "total" }, html("span", {}, color && swatch(color), name), formatBytes(bytes));
  const parts = categories.map(({ label, color }, n) => column.sizes[n] > 0 && row(label, column.sizes[n], color));
  const when = [column.when, covered > 1 && `highest of ${covered} ops`].filter(Boolean).join(" · ");
  const tooltip = byId("tooltip");
  tooltip.replaceChildren();
  fill(tooltip, {}, [
    html("b", {}, inModule(place.op, place.module)),
    html("p", { class: "muted" }, when),
    ...parts.reverse(),
    data.isBudget && row("allocated", column.allocated),
    column.reserved !== null && row("reserved", column.reserved),
  ]);
  const section = byId("timeline").getBoundingClientRect();
  const x = anchor.x - section.left;
  tooltip.style.left = `${Math.max(x > section.width / 2 ? x - tooltip.offsetWidth - 14 : x + 20, 0)}px`;
  tooltip.style.top = `${anchor.y - section.top}px`;
}
