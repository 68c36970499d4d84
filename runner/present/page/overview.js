// Is anything wrong: warnings, then failures, losses and wins.

const filterButton = (text, filters) => element("button.link", { onclick: () => go(filters, "#speedups") }, text);

function drawWarnings(cases) {
  const timed = cases.filter((c) => c.latency_us);
  const lines = DATA.warnings.map((flag) => {
    const flagged = cases.filter((c) => c.flags.includes(flag));
    const among = flagged.every((c) => c.latency_us) ? counted(timed.length, "timed case") : counted(cases.length, "case");
    const start = `${number(flagged.length)} of ${among} ${flagged.length === 1 ? "is" : "are"} ${flag}`;
    return flagged.length && element("p", element("b", `⚠ ${start}: `), `${meaning(flag)}. `, filterButton("Show", { flag }));
  });
  find("#warnings").replaceChildren(...lines.filter(Boolean));
}

function failureLine(c) {
  const thumbnail = c.picture && element("img.thumbnail", { src: c.picture.url, alt: "" });
  const text = element("span", element("b", joined(c.kernel, c.shared, c.group, c.case, c.backend)), element("span.reason", c.reason));
  return opening(c, "failed", element("b.failure", c.status), text, thumbnail);
}

// The cases in which one backend of one kernel met one baseline with one outcome.
function matchLine(cases) {
  const [{ kernel, series, against, outcome }] = cases;
  const range = distinct(extent(cases.map((c) => c.speedup)).map(times)).join("–").replace("×–", "–");
  const which = cases.length > 1 ? counted(cases.length, "case") : cases[0].case;
  return element(
    "button.match",
    { onclick: () => go({ kernel, outcome }, "#speedups") },
    element(`b.${outcome}`, range),
    element("span", element("b", kernel), ` ${cases.length > 1 ? series : cases[0].backend} `, element("span.against", `${against} `), which && element("small", `(${which})`), cases.some(isDoubtful) && element("span.sign", { title: "in doubt" }, "\u00a0⚠")),
  );
}

function drawOverview(cases) {
  const having = (outcome) => cases.filter((c) => c.outcome === outcome);
  const matches = (outcome, noun, plural) => {
    const groups = groupBy(having(outcome), (c) => JSON.stringify([c.kernel, c.series, c.baseline]));
    if (outcome === "loss") groups.sort((a, b) => extent(a.map((c) => c.speedup))[0] - extent(b.map((c) => c.speedup))[0]);
    return [element(`h3.${groups.length ? outcome : ""}`, counted(having(outcome).length, noun, plural)), growing(groups, 20, matchLine)];
  };
  const failures = having("failure");
  const kind = (c) => (c.status === "unsupported" ? "unsupported" : c.latency_us ? "timed with no baseline" : "checked but not timed");
  const rest = groupBy(having("none"), kind).map((same) => `${number(same.length)} ${kind(same[0])}`);
  if (having("baseline").length) rest.unshift(counted(having("baseline").length, "baseline"));
  const compared = ["loss", "tie", "win"].some((outcome) => having(outcome).length);
  const parts = [
    failures.length ? element("h3.failure", counted(failures.length, "failure")) : element("h3.pass", "No case failed"),
    growing(failures, 8, failureLine),
    compared && element(
      "div.outcomes",
      element("div", matches("loss", "loss", "losses"), having("tie").length && [...matches("tie", "tie"), element("p.note", "A tie is within 1%, or within its own interval.")]),
      element("div.wins", matches("win", "win")),
    ),
    rest.length && element("p.note", `Without a speed-up: ${rest.join(", ")}.`),
    ...(cases.length === CASES.length ? DATA.scores : []).map((line) => element("p", line)),
  ];
  find("#overview .body").replaceChildren(...parts.filter(Boolean));
}
