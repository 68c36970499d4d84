// The data, and what every part of the page uses. Data reaches the page only as text nodes.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const CASES = rowsOf(DATA.cases);
const MACHINES = DATA.machines;
const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#d1308f", "#56b4e9", "#d62718", "#6a3fb5", "#222222", "#a6a000", "#8c564b", "#6fd12f", "#8d99a6"];

const find = (selector) => document.querySelector(selector);
const distinct = (values) => [...new Set(values)];
const joined = (...words) => words.filter(Boolean).join(" ");
const number = (value) => value.toLocaleString("en");
const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;
const extent = (values) => values.reduce(([low, high], x) => [Math.min(low, x), Math.max(high, x)], [Infinity, -Infinity]);
const times = (ratio) => `${ratio >= 99.95 ? Math.round(ratio) : ratio.toPrecision(3)}×`;
const isDoubtful = (c) => c.flags.some((flag) => DATA.warnings.includes(flag));
const nameOf = (c) => joined(c.kernel, c.group, c.case, c.backend);

// Past the palette, hues a golden angle apart never repeat.
const colour = (place) => PALETTE[place] ?? `hsl(${Math.round(place * 137.508) % 360}, 60%, ${32 + 13 * (place % 3)}%)`;
const BACKENDS = new Map(distinct([...CASES.filter((c) => c.latency_us), ...CASES].map((c) => c.series)).map((name, place) => [name, colour(place)]));

// Undoes `_columns` of page_data.py.
function rowsOf({ length, same, varied, nested }) {
  const columns = [...Object.entries(varied), ...Object.entries(nested).map(([key, table]) => [key, [rowsOf(table)]])];
  const blank = { ...same, ...Object.fromEntries(columns.map(([key]) => [key, null])) };
  return Array.from({ length }, (_, place) => {
    const row = { ...blank };
    for (const [key, [values, picks]] of columns) row[key] = values[picks?.[place] ?? place];
    return row;
  });
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    groups.has(key) ? groups.get(key).push(item) : groups.set(key, [item]);
  }
  return [...groups.values()];
}

// `tag.class.class`, optional properties, and children, of which the empty ones are left out.
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat().filter(Boolean));
  return node;
}

// The first `step` items, and a button for more that says what is left.
function growing(items, step, render, describe = () => "") {
  const list = element("div.list");
  let shown = 0;
  const button = element("button.more", { onclick: grow });
  function grow() {
    const next = shown + Math.max(step, shown);
    list.append(...items.slice(shown, next).flatMap((item, place) => render(item, items[shown + place - 1])).filter(Boolean));
    shown = next;
    button.hidden = shown >= items.length;
    if (!button.hidden) button.textContent = `Show more (${number(items.length - shown)} left${describe(items.slice(shown))})`;
  }
  grow();
  return element("div", list, button);
}

function spelled(value) {
  if (Array.isArray(value)) return value.map(spelled).join("; ");
  if (typeof value === "number") return Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(4)));
  if (value === null || typeof value !== "object") return String(value ?? "");
  return Object.entries(value).filter(([, item]) => spelled(item)).map(([key, item]) => `${key} ${spelled(item)}`).join(", ");
}

function facts(entries) {
  const filled = Object.entries(entries).filter(([, value]) => spelled(value));
  return element("dl", filled.flatMap(([key, value]) => [element("dt", key), element("dd", spelled(value))]));
}

const meaning = (flag) => (Object.hasOwn(DATA.flags, flag) ? DATA.flags[flag] : "set by the backend's config");
const chip = (flag) => element(DATA.warnings.includes(flag) ? "span.chip.warn" : "span.chip", { title: meaning(flag) }, flag);
const swatch = (fill) => element("i.swatch", { style: `background:${fill}` });
const moodOf = (status) => (["pass", "unsupported", "unchecked"].includes(status) ? status : "failure");

for (const c of CASES) {
  c.interval = c.text.interval ? parseFloat(c.text.interval.slice(1)) : null;
  c.variant = joined(c.group, c.case).split(" ").filter((word) => word !== c.shape && word !== c.dtype).join(" ");
  c.against = c.baseline && `against ${c.baseline}${c.baseline === c.series && c.outcome !== "baseline" ? " at its defaults" : ""}`;
}
