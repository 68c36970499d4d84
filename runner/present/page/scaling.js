// How latency scales: a chart for each kernel, along any size or knob that was swept.

// Cases that differ in nothing but `key` (and in sizes equal to it, as in T = S) form a line.
function linesAlong(cases, key, varied) {
  const usable = cases.filter((c) => typeof c.settings[key] === "number" && c.settings[key] > 0);
  const tied = (name) => usable.every((c) => c.settings[name] === c.settings[key]);
  const names = varied.filter((name) => !tied(name));
  const setting = (name, value) => {
    if (["dtype", "mode", "recipe"].includes(name)) return value;
    return value === undefined ? "" : `${name.split(".").pop()}=${spelled(value)}`;
  };
  const words = (c) => [...names.map((name) => setting(name, c.settings[name])), deviceOf(c), `(${c.source})`];
  const lines = groupBy(usable, (c) => JSON.stringify([c.series, c.source, deviceOf(c), names.map((name) => c.settings[name])]))
    .map((line) => line.sort((a, b) => a.settings[key] - b.settings[key]))
    .filter((line) => line[0].settings[key] !== line.at(-1).settings[key]);
  const all = lines.map(([c]) => words(c));
  const differs = all[0]?.map((first, place) => all.some((other) => other[place] !== first));
  return lines.map((line, place) => ({ cases: line, variant: joined(...all[place].filter((_, i) => differs[i])) }));
}

// The settings that a kernel's cases form lines along, those with the longest lines first.
function scalingChoices(cases) {
  const keys = Object.keys(cases.reduce((all, c) => Object.assign(all, c.settings), {}));
  const varied = keys.filter((key) => cases.some((c) => c.settings[key] !== cases[0].settings[key]));
  const steps = ({ lines }) => lines.reduce((sum, line) => sum + line.cases.length - 1, 0);
  return varied.filter((key) => key !== "seed").map((key) => ({ key, lines: linesAlong(cases, key, varied) })).filter(steps).sort((a, b) => steps(b) - steps(a));
}

function scalingCard(choices) {
  const [{ kernel }] = choices[0].lines[0].cases;
  const select = element("select", { ariaLabel: `What ${kernel} is plotted along`, onchange: () => draw(0) }, choices.map(({ key }) => new Option(key.split(".").pop())));
  const body = element("div");
  function draw(first) {
    const { key, lines } = choices[select.selectedIndex];
    const series = styled(lines.slice(first, first + MOST_SERIES));
    const [unit, divisor] = series.every((one) => one.cases.every((c) => c.latency_us > 1000)) ? ["ms", 1000] : ["µs", 1];
    const traces = series.map((one) => trace(one, "lines+markers", (c) => c.settings[key], (c) => c.latency_us / divisor, (c) => joined(c.text.latency_us, c.text.interval)));
    const xs = distinct(traces.flatMap(({ x }) => x));
    const xaxis = { ...logAxis(select.value, xs), autorange: true, ...(xs.length <= 8 && { tickmode: "array", tickvals: xs }) };
    const next = first + MOST_SERIES < lines.length ? first + MOST_SERIES : 0;
    const pager = lines.length > MOST_SERIES && element("button.more", { onclick: () => draw(next) }, `Lines ${first + 1} to ${first + series.length} of ${lines.length}. Show others`);
    const plot = chart(traces, xaxis, logAxis(`latency, ${unit}`, traces.flatMap(({ y }) => y)), series.map((one) => legendEntry(one, true)));
    body.replaceChildren(element("div", plot, hollowNote(series.flatMap((one) => one.cases)), pager));
  }
  draw(0);
  return element("div.card", element("h3", `${kernel} along `, select), body);
}

function drawScaling(cases) {
  const kernels = groupBy(cases.filter((c) => c.latency_us), (c) => c.kernel).map(scalingChoices).filter((choices) => choices.length);
  const none = element("p.note", "No two timed cases differ in just one size or knob. Sweep one, as in shape.NAME=1024,2048,4096.");
  find("#scaling .body").replaceChildren(kernels.length ? growing(kernels, 6, scalingCard) : none);
}
