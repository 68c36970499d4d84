// Plotly's charts. Legends are HTML, so that long names wrap and leave the plot its width.

const DASHES = ["", "8,4", "2,3", "10,3,2,3", "14,5", "4,4", "8,3,2,3,2,3", "2,7"];
const SYMBOLS = Object.entries({ circle: "●", square: "■", "triangle-up": "▲", diamond: "◆", "triangle-down": "▼", star: "★", "triangle-left": "◀", "triangle-right": "▶" });
const MOST_SERIES = 24;
// Plotly reads tags and %{…} in its labels.
const literal = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const deviceOf = (c) => MACHINES[c.machine].gpu?.replace("NVIDIA ", "") ?? "CPU";

function logAxis(title, values) {
  const [low, high] = extent(values).map(Math.log10);
  // An axis spans a factor of 3 at least, or a difference of 1% would fill it.
  const range = high - low < 0.45 && { range: [(low + high) / 2 - 0.25, (low + high) / 2 + 0.25] };
  const ticks = high - low > 0.8 && { dtick: high - low > 2.2 ? 1 : "D2" };
  return { type: "log", title: { text: literal(title), standoff: 10 }, tickformat: ",~g", minorloglabels: "complete", automargin: true, fixedrange: true, ...range, ...ticks };
}

// The dash and symbol stand for what differs besides the backend. The colour is the backend's, unless it is needed too.
function styled(series) {
  const variants = distinct(series.map((one) => one.variant));
  const byLine = variants.length > SYMBOLS.length || (variants.length > 1 && distinct(series.map((one) => one.cases[0].series)).length === 1);
  return series.map((one, place) => {
    const style = (byLine ? place : variants.indexOf(one.variant)) % SYMBOLS.length;
    const backend = one.cases[0].series;
    return { ...one, name: joined(backend, one.variant), color: byLine ? colour(place) : BACKENDS.get(backend), dash: DASHES[style], symbol: SYMBOLS[style] };
  });
}

function legendEntry({ name, color, dash, symbol }, hasLine) {
  const key = element("span.key", { style: `color:${color}` });
  if (hasLine) key.innerHTML = `<svg width="44" height="12"><path d="M0 6h44" stroke="currentColor" stroke-width="2" stroke-dasharray="${dash}"/></svg>`;
  key.append(element("span", symbol?.[1]));
  return element("li", key, element("span.legendtext", name));
}

function trace({ cases, color, dash, symbol }, mode, x, y, text) {
  return {
    mode,
    x: cases.map(x),
    y: cases.map(y),
    hovertext: cases.map((c) => `${literal(nameOf(c))}<br>${literal(joined(text(c), ...c.flags))}`),
    hoverinfo: "text",
    line: { color, width: 2, dash: dash ? dash.replace(/\d+/g, "$&px") : "solid" },
    marker: { color, size: cases.length > 50 ? 5 : 9, line: { color, width: 1.5 }, symbol: cases.map((c) => symbol[0] + (isDoubtful(c) ? "-open" : "")) },
  };
}

// Plotly is slow to start and to draw, so the text goes on screen first, and in a large report a plot waits until it is in view.
function chart(traces, xaxis, yaxis, legend) {
  const plot = element("div.plot");
  const layout = { xaxis, yaxis, height: 320, margin: { l: 50, r: 14, t: 8, b: 40 }, font: { family: "system-ui, sans-serif", size: 12 }, showlegend: false, hovermode: "closest" };
  const isSmall = CASES.length < 500;
  const watcher = new IntersectionObserver((entries) => {
    if (!isSmall && !entries.some((entry) => entry.isIntersecting)) return;
    watcher.disconnect();
    setTimeout(() => {
      if (!window.Plotly) document.body.append(element("script", find("#plotly").text));
      if (plot.isConnected) Plotly.newPlot(plot, traces, layout, { responsive: true, displayModeBar: false });
    }, 50);
  });
  watcher.observe(plot);
  return [plot, element("ul.legend", legend)];
}

const hollowNote = (cases) => cases.some(isDoubtful) && element("p.note", "A hollow point has a warning.");
