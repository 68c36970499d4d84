// What each search found: the latency of its candidates against each knob.

function knobCard(search, candidates, knob) {
  const values = search.tuning.space[knob].map((value) => spelled(value) || "null");
  const valueOf = (c) => spelled(c.settings[`backend.knobs.${knob}`]) || "null";
  const isWinner = (c) => Object.keys(search.tuning.space).every((name) => spelled(c.settings[`backend.knobs.${name}`]) === spelled(search.tuning.winner?.[name]));
  const series = [
    { name: "a candidate", cases: candidates.filter((c) => !isWinner(c)), color: PALETTE[0], symbol: SYMBOLS[0] },
    { name: "the winner", cases: candidates.filter(isWinner), color: PALETTE[5], symbol: SYMBOLS[5] },
  ].filter((one) => one.cases.length);
  const traces = series.map((one) => trace(one, "markers", (c) => literal(valueOf(c)), (c) => c.latency_us, (c) => c.text.latency_us));
  const xaxis = { type: "category", categoryarray: values.map(literal), title: { text: literal(knob), standoff: 10 }, automargin: true, fixedrange: true };
  return element("div.card", chart(traces, xaxis, logAxis("latency, µs", candidates.map((c) => c.latency_us)), series.map((one) => legendEntry(one, false))));
}

function searchSection(search) {
  const candidates = CASES.filter((c) => c.search === search.tuning.id && c.source === search.source && c.latency_us);
  const knobs = Object.keys(search.tuning.space).filter((knob) => search.tuning.space[knob].length > 1);
  const cards = candidates.length ? knobs.map((knob) => knobCard(search, candidates, knob)) : [];
  return element("div", element("h3", search.title), element("p", element("b", search.tuning.verdict), `. ${search.tuning.effort}.`), element("div.knobs", cards));
}

function drawTuning(cases) {
  find("#tuning .body")?.replaceChildren(growing(cases.filter((c) => c.tuning), 3, searchSection));
}
