// What opens under a case: from a failure to its cause, and the command that runs it again.

function commandLine(command) {
  const code = element("code", command);
  const button = element("button.copy", "Copy command");
  button.onclick = () => {
    getSelection().selectAllChildren(code); // navigator.clipboard is missing from a page served over plain HTTP
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  };
  return element("div.command", code, button);
}

function errorMap({ picture: { url, shape, worst }, wrong }) {
  const frame = element("div.map", element("img", { src: url, alt: "Error map" }));
  let place = "Rows run down, and the last axis across.";
  if (shape?.length) {
    const index = (flat, sizes) => sizes.map((size, axis) => Math.floor(flat / sizes.slice(axis + 1).reduce((a, b) => a * b, 1)) % size);
    const [leading, columns] = [shape.slice(0, -1), shape.at(-1)];
    const rows = leading.reduce((a, b) => a * b, 1);
    const at = (position, size) => `${(100 * (position + 0.5)) / size}%`;
    const ticks = (size) => distinct([0, 0.25, 0.5, 0.75, 1].map((share) => Math.min(size - 1, Math.floor(share * size))));
    frame.append(
      ...ticks(columns).map((x) => element("span.x", { style: `left:${at(x, columns)}` }, String(x))),
      ...ticks(rows).map((y) => element("span.y", { style: `top:${at(y, rows)}` }, index(y, leading).join(","))),
      element("span.marker", { style: `left:${at(worst % columns, columns)};top:${at(Math.floor(worst / columns), rows)}` }),
    );
    frame.style.marginLeft = `${2 + index(rows - 1, leading).join(",").length * 0.85}ch`;
    place = `${joined(wrong?.output, `[${shape.join(", ")}]`)}: the last axis runs across, and the others down. The ring marks the worst element, [${index(worst, shape).join(", ")}].`;
  }
  const colours = "Blue is within the limit, yellow to red beyond it, and magenta a stray NaN, infinity or integer.";
  return element("figure", frame, element("figcaption.note", `${place} ${colours}`));
}

function edgeList(edges) {
  const rank = (edge) => ["failure", "unsupported", "unchecked", "pass"].indexOf(moodOf(edge.status));
  const line = ({ status, name, reason, command }) => [
    element("p", element(`b.${moodOf(status)}`, status), " ", joined(name, reason && `(${reason})`)),
    moodOf(status) === "failure" && command && commandLine(command),
  ];
  const tally = groupBy(edges, (edge) => edge.status).map((same) => `${same.length} ${same[0].status}`);
  return [element("h4", `Edges: ${tally.join(", ")}`), growing([...edges].sort((a, b) => rank(a) - rank(b)), 10, line)];
}

function details(c) {
  const { rate, roofline, peak_mib: peak, metrics } = c.text;
  const known = facts({
    case: c.title,
    reason: c.reason,
    "speed-up": c.speedup ? c.outcome === "baseline" ? "this is the baseline" : joined(c.text.speedup, c.against) : !c.reason && c.why || "",
    flags: c.flags.map((flag) => `${flag}: ${meaning(flag)}`).join("\n"),
    rate: joined(rate, roofline && `(${roofline} of the roofline)`),
    "peak memory": peak,
    metrics,
    ...c.facts,
  });
  const lost = c.outcome === "failure" && c.facts.log && c.tail === null;
  return element(
    "div.details",
    element("div.beside", c.picture && errorMap(c), known),
    c.edges.length && edgeList(c.edges),
    c.tail && [element("h4", "The end of its log"), element("pre", c.tail)],
    lost && element("p.note", "Its log is not in this page: it was missing, or too many cases failed before this one."),
    c.command && commandLine(c.command),
  );
}

// A line that opens into the case's details, which are built only then.
function opening(c, kind, ...cells) {
  const node = element("details", element(`summary.${kind}`, ...cells));
  node.addEventListener("toggle", () => node.append(details(c)), { once: true });
  return node;
}
