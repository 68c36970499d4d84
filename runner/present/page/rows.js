// Who wins against whom: a section for each kernel, with a bar and its figure for each case.

const TICKS = [1, 2, 0.5, 10, 0.1, 100, 0.01, 1000, 0.001, 5, 0.2, 50, 20, 3, 1.5, 0.75, 1.25, 0.9];
const percent = (share) => `${(100 * share).toFixed(2)}%`;
const mark = (kind, from, to = from) => element(`span.${kind}`, { style: `left:${percent(Math.min(from, to))};width:${percent(Math.abs(to - from))}` });
const figure = (place, ...text) => element("b.figure", { style: `left:${percent(place)}` }, ...text);

// A scale gives an axis, and the marks of a case. This one is logarithmic, so that 2× and 0.5× are equally long.
function speedupScale(cases) {
  const [low, top] = extent([1, ...cases.flatMap((c) => [c.speedup, c.speedup_low, c.speedup_high]).filter(Boolean)]);
  const high = Math.max(top, 1.5 * low); // or a difference of 1% would fill the width
  const at = (ratio) => Math.log(ratio / low) / Math.log(high / low);
  const ticks = [];
  for (const tick of TICKS) if (low <= tick && tick <= high && ticks.every((other) => Math.abs(at(other) - at(tick)) > 0.14)) ticks.push(tick);
  return {
    axis: ticks.map((tick) => element("span.tick", { style: `left:${percent(at(tick))}` }, `${tick}×`)),
    marks(c) {
      if (!c.speedup) return null;
      const [from, to] = [at(c.speedup_low || c.speedup), at(c.speedup_high || c.speedup)];
      if (c.outcome === "baseline") return [mark("parity", at(1)), figure(at(1), element("small", "baseline"))];
      return [mark("parity", at(1)), mark(`bar.${c.outcome}`, at(1), at(c.speedup)), mark("whisker", from, to), figure(Math.max(to, at(1)), element(`span.${c.outcome}`, times(c.speedup)))];
    },
  };
}

function linearScale(cases, field) {
  const [, high] = extent([field === "roofline" ? 1 : 1e-9, ...cases.map((c) => c[field] ?? 0)]);
  return {
    axis: [element("span.what", { latency_us: "latency", peak_mib: "peak memory", roofline: "share of the roofline" }[field])],
    marks(c) {
      if (c[field] === null) return null;
      const bar = mark("bar", 0, Math.max(0, c[field]) / high);
      bar.style.backgroundColor = BACKENDS.get(c.series);
      return [bar, figure(Math.max(0, c[field]) / high, c.text[field])];
    },
  };
}

function caseRow(c, label, scale, field) {
  const marks = scale.marks(c);
  const compared = c.baseline && !["baseline", "failure"].includes(c.outcome);
  const blank = field === "speedup" || !c.latency_us ? c.why : "not known";
  return opening(
    c,
    joined("row", label && "first", isDoubtful(c) && "doubtful").replaceAll(" ", "."),
    element("span.label", label),
    element("span.who", swatch(BACKENDS.get(c.series)), c.backend, compared && element("span.against", ` ${c.against}`)),
    marks ? element("span.track", marks) : element(`span.why.${c.outcome}`, blank),
    element("span.time", field === "roofline" ? c.text.rate : [c.text.latency_us, " ", element("small", c.text.interval)]),
    element("span.chips", c.flags.map(chip)),
    c.remarks && element("small.remarks", c.remarks),
  );
}

function lossesAmong(cases) {
  const count = (outcome) => cases.filter((c) => c.outcome === outcome).length;
  return `, with ${counted(count("failure"), "failure")} and ${counted(count("loss"), "loss", "losses")}`;
}

function kernelSection(cases, measure) {
  const field = measure || (cases.some((c) => c.speedup) ? "speedup" : "latency_us");
  const scale = field === "speedup" ? speedupScale(cases) : linearScale(cases, field);
  const reasons = distinct(cases.filter((c) => c.latency_us).map((c) => c.why));
  const hasMarks = cases.some((c) => c[field] !== null);
  if (!measure && field !== "speedup" && hasMarks) scale.axis[0].append(` (${reasons.join("; ")})`);
  const several = distinct(cases.map((c) => c.group)).length > 1;
  const row = (c, before) => {
    const isNewGroup = c.group !== before?.group;
    const label = isNewGroup || c.case !== before.case ? c.case : "";
    return [isNewGroup && (c.group || (several && before)) && element("h4", c.group || "other cases"), caseRow(c, label, scale, field)];
  };
  const title = element("h3", cases[0].kernel, " ", element("small", cases[0].shared));
  return element("div.kernel", element("div.row.head", title, element("span.track", hasMarks && scale.axis)), growing(cases, 50, row, lossesAmong));
}

function drawKernels(cases, measure) {
  const kernels = groupBy(cases, (c) => c.kernel);
  find("#speedups .body").replaceChildren(growing(kernels, 25, (some) => kernelSection(some, measure), (rest) => lossesAmong(rest.flat())));
}
