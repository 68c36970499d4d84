// Filters, the table, error maps and environments. Data reaches the page only as text nodes.
"use strict";

const PAGE_SIZE = 100;
const MOST_CARDS = 24;
const TEXT_COLUMNS = { source: "sweep", kernel: "kernel", shape: "shape", dtype: "dtype", backend: "backend", words: "variant", status: "status" };
const NUMBER_COLUMNS = { latency_us: "latency", wall_us: "wall", speedup: "speed-up", tflops: "rate", roofline: "roofline", peak_mib: "peak", rel_l2: "rel_l2" };
const COLUMNS = [
  ...Object.entries(TEXT_COLUMNS).filter(([key]) => CASES.some((c) => c[key])),
  ...Object.entries(NUMBER_COLUMNS),
  ["remarks", "remarks"],
];
const view = { shown: CASES, page: 0, sortKey: null, descending: false };
const find = (selector) => document.querySelector(selector);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function spelled(value) {
  if (Array.isArray(value)) return value.join("; ");
  if (typeof value === "number") return Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(4)));
  if (value === null || typeof value !== "object") return String(value ?? "");
  return Object.entries(value).map(([key, item]) => `${key} ${spelled(item)}`).join(", ");
}

function facts(entries) {
  const filled = Object.entries(entries).filter(([, value]) => spelled(value));
  return element("dl", {}, ...filled.flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, spelled(value))]));
}

function toggleDetails(row, c) {
  if (row.nextSibling?.className === "details") return row.nextSibling.remove();
  const { reason, notes, dims, baseline, samples, setup_s, readings, command } = c;
  const list = facts({ reason, notes, dims, baseline, samples, setup_s, rel_l2: c.errors, metrics: c.text.metrics, readings, command });
  row.after(element("tr", { className: "details" }, element("td", { colSpan: COLUMNS.length }, list)));
}

function cell(c, key) {
  if (key in NUMBER_COLUMNS) return element("td", { className: "number" }, c.text[key]);
  const mood = ["pass", "unsupported"].includes(c.status) ? c.status : "failed";
  return element("td", { className: key === "status" ? mood : "", title: c[key] ?? "" }, c[key] ?? "");
}

function sorted(cases) {
  const { sortKey: key, descending } = view;
  if (!key) return cases;
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = key in NUMBER_COLUMNS ? (a, b) => a - b : collator.compare;
  const known = cases.filter((c) => c[key] !== null).sort((a, b) => (descending ? -1 : 1) * compare(a[key], b[key]));
  return [...known, ...cases.filter((c) => c[key] === null)];
}

function drawTable() {
  const first = view.page * PAGE_SIZE;
  const rows = sorted(view.shown).slice(first, first + PAGE_SIZE).map((c) => {
    const row = element("tr", { className: "case" }, ...COLUMNS.map(([key]) => cell(c, key)));
    row.onclick = () => toggleDetails(row, c);
    return row;
  });
  find("#cases tbody").replaceChildren(...rows);
  find("#place").textContent = rows.length
    ? `${first + 1} to ${first + rows.length} of ${view.shown.length}. Click a heading to sort, a row for its details.`
    : "No case matches.";
  find("#previous").disabled = !first;
  find("#next").disabled = first + PAGE_SIZE >= view.shown.length;
}

function drawCards(id, cards) {
  find(id).hidden = !cards.length;
  const more = cards.length > MOST_CARDS ? [element("p", { className: "note" }, `${cards.length - MOST_CARDS} more. Filter to see them.`)] : [];
  find(`${id} .cards`).replaceChildren(...cards.slice(0, MOST_CARDS).map((card) => card()), ...more);
}

function mapCard(c) {
  const caption = element("figcaption", {}, element("b", {}, nameOf(c)), element("p", { className: "note" }, c.reason ?? ""));
  return element("figure", {}, element("img", { src: c.picture, alt: `Error map of ${nameOf(c)}` }), caption);
}

function refresh() {
  const words = find("#search").value.toLowerCase().split(/\s+/);
  const chosen = [...document.querySelectorAll("#filters select")].filter((select) => select.selectedIndex);
  view.shown = CASES.filter((c) => chosen.every((s) => c[s.name] === s.value) && words.every((word) => c.haystack.includes(word)));
  view.page = 0;
  drawTable();
  drawCards("#maps", view.shown.filter((c) => c.picture).map((c) => () => mapCard(c)));
  drawCards("#environment", distinct(view.shown.map((c) => c.machine)).map((index) => () => facts(MACHINES[index])));
  for (const chart of [drawSpeedups, drawMemory, drawScaling, drawRoofline]) chart(view.shown);
}

function heading([key, label]) {
  const th = element("th", { className: key in NUMBER_COLUMNS ? "number" : "", tabIndex: 0 }, label);
  th.onclick = () => {
    Object.assign(view, { descending: view.sortKey === key && !view.descending, sortKey: key, page: 0 });
    for (const other of th.parentNode.children) other.removeAttribute("aria-sort");
    th.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    drawTable();
  };
  th.onkeydown = (event) => event.key === "Enter" && th.onclick();
  return th;
}

for (const c of CASES) {
  c.remarks = [c.reason, ...c.flags, c.text.metrics].filter(Boolean).join("; ");
  c.haystack = joined(nameOf(c), c.status, c.remarks).toLowerCase();
}
for (const [key, label] of Object.entries(TEXT_COLUMNS)) {
  const values = distinct(CASES.map((c) => c[key]));
  if (key === "words" || values.length < 2) continue;
  const options = [new Option(`any ${label}`), ...values.map((value) => new Option(value, value))];
  find("#filters").append(element("select", { name: key, ariaLabel: label, onchange: refresh }, ...options));
}
BREAKDOWNS.forEach((breakdown, place) => {
  const line = (tag, cells) => element("tr", {}, ...cells.map((text, column) => element(tag, { className: column ? "number" : "" }, text)));
  const [header, ...rows] = breakdown.rows;
  const table = element("table", {}, element("thead", {}, line("th", header)), element("tbody", {}, ...rows.map((row) => line("td", row))));
  const contents = [element("h2", {}, breakdown.title), element("div", { className: "plot" }), element("div", { className: "wide" }, table), element("p", { className: "note" })];
  find("#breakdowns").append(element("section", { id: `breakdown-${place}` }, ...contents));
  drawBreakdown(`breakdown-${place}`, breakdown);
});
const tally = groupBy(CASES, (c) => c.status).map(([status, members]) => `${members.length} ${status}`);
const devices = distinct(MACHINES.map((machine) => machine.gpu ?? machine.cpu).filter(Boolean));
find("#summary").textContent = joined(`${CASES.length} cases: ${tally.join(", ")}.`, devices.join(", "));
find("#cases thead tr").append(...COLUMNS.map(heading));
find("#filters").onsubmit = (event) => event.preventDefault();
let typing;
find("#search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(refresh, 150);
};
find("#dimension").onchange = () => drawScaling(view.shown);
find("#previous").onclick = () => (view.page--, drawTable());
find("#next").onclick = () => (view.page++, drawTable());
refresh();
