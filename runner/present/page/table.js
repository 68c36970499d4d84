// Every case in a table that sorts and pages.

const PAGE_SIZE = 100;
const COLUMNS = Object.entries({
  kernel: "kernel", shape: "shape", dtype: "dtype", backend: "backend", variant: "variant", status: "status",
  latency_us: "latency", interval: "95%", speedup: "speed-up", baseline: "against", tflops: "TFLOP/s", gbps: "GB/s",
  roofline: "roofline", peak_mib: "peak", rel_l2: "rel_l2", flags: "flags",
}).filter(([key]) => key !== "variant" || CASES.some((c) => c.variant));
const isNumeric = (key) => key in CASES[0].text;

function cell(c, [key, label]) {
  const content = key === "flags" ? c.flags.map(chip) : key === "baseline" && !c.speedup ? !c.reason && element("small", c.why) : c.text[key] ?? c[key];
  const node = element(`td.${key}.${isNumeric(key) ? "number" : key === "status" ? moodOf(c.status) : ""}`, content);
  node.dataset.label = label;
  return node;
}

function tableRow(c) {
  const row = element("tr.case", { tabIndex: 0, ariaExpanded: "false" }, COLUMNS.map((column) => cell(c, column)));
  row.onclick = () => {
    row.ariaExpanded = String(row.ariaExpanded === "false");
    row.ariaExpanded === "true" ? row.after(element("tr.opened", element("td", { colSpan: COLUMNS.length }, details(c)))) : row.nextSibling.remove();
  };
  row.onkeydown = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), row.onclick());
  return row;
}

// `order` is a column's key, after a minus sign if it descends. Cases without a value come last either way.
function sorted(cases, order) {
  const key = order.replace("-", "");
  if (!COLUMNS.some(([other]) => other === key)) return cases;
  const compare = isNumeric(key) ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const known = cases.filter((c) => c[key] !== null).sort((a, b) => (order === key ? 1 : -1) * compare(a[key], b[key]));
  return [...known, ...cases.filter((c) => c[key] === null)];
}

function drawTable(cases, { sort = "", page }) {
  const place = Math.max(1, Math.min(parseInt(page) || 1, Math.ceil(cases.length / PAGE_SIZE)));
  const first = (place - 1) * PAGE_SIZE;
  const rows = sorted(cases, sort).slice(first, first + PAGE_SIZE).map(tableRow);
  find("#cases tbody").replaceChildren(...rows);
  COLUMNS.forEach(([key], column) => {
    const heading = find("#cases thead tr").children[column];
    heading.ariaSort = sort === key ? "ascending" : sort === `-${key}` ? "descending" : null;
    heading.onclick = () => go({ sort: sort === key ? `-${key}` : key, page: "" });
  });
  find("#place").textContent = `${first + 1} to ${first + rows.length} of ${cases.length}. Choose a heading to sort, or a row for its details.`;
  Object.assign(find("#previous"), { disabled: !first, onclick: () => go({ page: place - 1 }, "#cases") });
  Object.assign(find("#next"), { disabled: first + PAGE_SIZE >= cases.length, onclick: () => go({ page: place + 1 }, "#cases") });
}

find("#cases thead tr").append(...COLUMNS.map(([key, label]) => element(isNumeric(key) ? "th.number" : "th", element("button", label))));
