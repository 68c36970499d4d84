// The charts. Each but the last takes the cases that the filters leave, and hides itself if it has nothing to show.
"use strict";

const { cases: CASES, machines: MACHINES, breakdowns: BREAKDOWNS } = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5cc0", "#7f7f7f", "#a6a000", "#222222"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const MOST_ROWS = 30;
const MOST_LINES = 24;
const TORCH_DTYPES = { bf16: "bfloat16", fp16: "float16", fp32: "float32", fp8: "float8_e4m3fn" };

const distinct = (values) => [...new Set(values)];
const joined = (...words) => words.filter(Boolean).join(" ");
const nameOf = (c) => joined(c.source, c.kernel, c.shape, c.dtype, c.backend, c.words);
// Plotly reads tags and %{…} in its labels.
const literal = (text) => String(text).replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const BACKENDS = distinct(CASES.filter((c) => c.status === "pass").map((c) => c.backend));
const colourOf = (backend) => PALETTE[BACKENDS.indexOf(backend) % PALETTE.length];

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    groups.has(key) ? groups.get(key).push(item) : groups.set(key, [item]);
  }
  return [...groups];
}

function draw(id, traces, layout, note) {
  const section = document.getElementById(id);
  section.hidden = !traces.length;
  section.querySelector(".note").textContent = note;
  if (!traces.length) return;
  const common = {
    height: 360,
    margin: { l: 60, r: 16, t: 10, b: 45 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", y: 1, yanchor: "bottom", maxheight: 0.3 },
    showlegend: true,
    hovermode: "closest",
  };
  const config = { responsive: true, displaylogo: false, displayModeBar: false };
  Plotly.react(section.querySelector(".plot"), traces, { ...common, ...layout }, config);
}

function logAxis(title, values) {
  const decades = Math.log10(Math.max(...values) / Math.min(...values));
  const middle = Math.log10(Math.max(...values)) - decades / 2;
  // An axis spans a factor of 3 at least, or a difference of 1% would fill it.
  const range = decades < 0.45 && { range: [middle - 0.25, middle + 0.25] };
  const ticks = decades > 1 && { dtick: decades > 2.2 ? 1 : "D2" };
  return { type: "log", title: { text: title }, tickformat: ",~g", minorloglabels: "complete", automargin: true, ...range, ...ticks };
}

// A row for each shape, and on it a point for each backend.
function dotChart(id, cases, field, title, extra, shapes) {
  const caseOf = (c) => joined(c.kernel, c.shape, c.dtype, c.words);
  const sweeps = new Map(groupBy(cases, caseOf).map(([name, members]) => [name, distinct(members.map((c) => c.source)).length]));
  const rowOf = (c) => joined(caseOf(c), sweeps.get(caseOf(c)) > 1 && `(${c.source})`);
  const all = distinct(cases.map(rowOf));
  const rows = all.slice(0, MOST_ROWS);
  const shown = cases.filter((c) => rows.includes(rowOf(c)));
  const traces = groupBy(shown, (c) => c.backend).map(([backend, members], place, groups) => ({
    name: literal(backend),
    mode: "markers",
    x: members.map((c) => c[field]),
    y: members.map((c) => rows.indexOf(rowOf(c)) + (0.5 * (place + 0.5)) / groups.length - 0.25),
    hovertext: members.map((c) => literal(joined(`${nameOf(c)}: ${c.text[field]}`, field === "speedup" && `(${c.baseline})`))),
    hoverinfo: "text",
    marker: { color: colourOf(backend), size: 9 },
    ...extra(members),
  }));
  const yaxis = { tickvals: rows.map((_, i) => i), ticktext: rows.map(literal), range: [rows.length - 0.5, -0.5], zeroline: false, automargin: true };
  const layout = { xaxis: logAxis(title, shown.map((c) => c[field])), yaxis, shapes, height: Math.max(360, 100 + 26 * rows.length) };
  draw(id, traces, layout, all.length > rows.length ? `The first ${rows.length} of ${all.length} rows. Filter to see others.` : "");
}

function drawSpeedups(cases) {
  const intervals = (members) => ({
    error_x: { array: members.map((c) => c.speedup_high - c.speedup), arrayminus: members.map((c) => c.speedup - c.speedup_low), thickness: 1.5, width: 7 },
  });
  const parity = { type: "line", x0: 1, x1: 1, yref: "paper", y0: 0, y1: 1, line: { color: "#5a6675", width: 1, dash: "dot" } };
  const timed = cases.filter((c) => c.speedup);
  const baselines = distinct(timed.map((c) => c.baseline));
  dotChart("speedups", timed, "speedup", literal(`times as fast as ${baselines.length === 1 ? baselines[0] : "its baseline"}`), intervals, [parity]);
}

function drawMemory(cases) {
  dotChart("memory", cases.filter((c) => c.peak_mib), "peak_mib", "MiB added by one call", () => ({}), []);
}

// Every number that a sweep can vary: dimensions, then knobs and options.
function numbersOf(c) {
  const varied = Object.entries(c.variant).filter(([key]) => !key.startsWith("shape."));
  return Object.fromEntries([...Object.entries(c.dims), ...varied.map(([key, value]) => [key.split(".").pop(), value])]);
}

// Cases that differ in nothing but `key` (and in dimensions equal to it, as in T = S) form a line.
function linesAlong(cases, key) {
  const usable = cases.filter((c) => typeof c.numbers[key] === "number" && c.numbers[key] > 0);
  const tied = (name) => usable.every((c) => !(name in c.numbers) || c.numbers[name] === c.numbers[key]);
  const names = distinct(usable.flatMap((c) => Object.keys(c.numbers))).filter((name) => !tied(name));
  const family = (c) => [c.source, c.kernel, c.dtype, c.backend, c.mode, c.recipe, c.seed, MACHINES[c.machine].gpu];
  return groupBy(usable, (c) => JSON.stringify([family(c), names.map((name) => c.numbers[name])]))
    .map(([, members]) => members.sort((a, b) => a.numbers[key] - b.numbers[key]))
    .filter((members) => members[0].numbers[key] !== members.at(-1).numbers[key]);
}

function drawScaling(cases) {
  const timed = cases.filter((c) => c.latency_us);
  timed.forEach((c) => (c.numbers ??= numbersOf(c)));
  const keys = distinct(timed.flatMap((c) => Object.keys(c.numbers)));
  const swept = keys.filter((key) => distinct(timed.map((c) => c.numbers[key])).length > 1);
  const choices = new Map(swept.map((key) => [key, linesAlong(timed, key)]).filter(([, lines]) => lines.length));
  const select = document.getElementById("dimension");
  const key = choices.has(select.value) ? select.value : [...choices.keys()][0];
  select.replaceChildren(...[...choices.keys()].map((name) => new Option(name, name, false, name === key)));
  const all = choices.get(key) ?? [];
  const lines = all.slice(0, MOST_LINES);
  const named = new Set();
  const kernels = distinct(lines.map(([c]) => c.kernel));
  const traces = lines.map((members) => {
    const { backend, kernel } = members[0];
    const name = joined(kernels.length > 1 && kernel, backend);
    return {
      name: literal(name),
      legendgroup: name,
      showlegend: !named.has(name) && Boolean(named.add(name)),
      mode: "lines+markers",
      x: members.map((c) => c.numbers[key]),
      y: members.map((c) => c.latency_us),
      hovertext: members.map((c) => literal(`${nameOf(c)}: ${c.text.latency_us}`)),
      hoverinfo: "text",
      line: { color: colourOf(backend), dash: DASHES[kernels.indexOf(kernel) % DASHES.length] },
    };
  });
  const xs = distinct(traces.flatMap((trace) => trace.x));
  const xaxis = { ...logAxis(literal(key), xs), ...(xs.length <= 12 && { tickmode: "array", tickvals: xs }) };
  const note = all.length > lines.length ? `The first ${lines.length} of ${all.length} lines. Filter to see others.` : "";
  draw("scaling", traces, { xaxis, yaxis: logAxis("latency, µs", traces.flatMap((trace) => trace.y)) }, note);
}

function drawRoofline(cases) {
  const rated = cases.filter((c) => c.tflops && c.gbps);
  const intensity = (c) => (1000 * c.tflops) / c.gbps;
  const xs = rated.map(intensity);
  const traces = groupBy(rated, (c) => c.backend).map(([backend, members]) => ({
    name: literal(backend),
    mode: "markers",
    x: members.map(intensity),
    y: members.map((c) => c.tflops),
    hovertext: members.map((c) => literal(`${nameOf(c)}: ${c.text.roofline} of the roofline`)),
    hoverinfo: "text",
    marker: { color: colourOf(backend), size: 8, opacity: 0.85 },
  }));
  for (const [label, [c]] of groupBy(rated, (c) => joined(MACHINES[c.machine].gpu?.replace("NVIDIA ", "") ?? "CPU", c.dtype))) {
    const { copy_gbps: copy, matmul_tflops: rates = {} } = MACHINES[c.machine];
    const top = rates[TORCH_DTYPES[c.dtype] ?? c.dtype];
    if (!copy || !top) continue;
    const ridge = (1000 * top) / copy;
    const x = [Math.min(ridge, ...xs) / 2, ridge, Math.max(ridge, ...xs) * 2];
    const y = x.map((value) => Math.min(top, (value * copy) / 1000));
    traces.push({ name: literal(label), mode: "lines", x, y, hoverinfo: "name", line: { color: "#5a6675", width: 1.5 } });
  }
  const axis = (title, name) => logAxis(title, traces.flatMap((trace) => trace[name]));
  const note = "The roof is the copy rate and the matmul rate measured in the same sweep.";
  draw("roofline", traces, { xaxis: axis("FLOP per byte", "x"), yaxis: axis("TFLOP/s", "y") }, note);
}

// A bar for each stack, in a section that holds a plot and a note.
function drawBreakdown(id, { parts, stacks }) {
  const names = Object.keys(stacks);
  const traces = parts.map((part, place) => ({
    type: "bar",
    orientation: "h",
    name: literal(part),
    y: names.map(literal),
    x: names.map((name) => (stacks[name][part]?.microseconds ?? 0) / 1000),
    hovertext: names.map((name) => literal(`${part}: ${stacks[name][part]?.backend ?? ""}`)),
    hoverinfo: "text+x",
    marker: { color: PALETTE[place % PALETTE.length], pattern: { shape: place < PALETTE.length ? "" : "/" } },
  }));
  const legend = { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" };
  const layout = { barmode: "stack", height: 320, legend, xaxis: { title: { text: "ms" } }, yaxis: { autorange: "reversed", automargin: true } };
  draw(id, traces, layout, "Each part is the fastest passing case of its stack, measured alone with a cold L2. The filters do not apply.");
}
