// Where a profiled call's time goes: its launches on a timeline. The backends of one case share their scale.

const MOST_LISTED = 12;

function timeline(c, length, colours) {
  const bars = c.launches.map(({ name, start, us, facts }) => {
    const bar = mark("bar", start / length, (start + us) / length);
    bar.style.backgroundColor = colours.get(name);
    return Object.assign(bar, { title: `${name}: ${facts}` });
  });
  const longest = [...c.launches].sort((a, b) => b.us - a.us).slice(0, MOST_LISTED);
  const lines = c.launches.filter((one) => longest.includes(one)).map(({ name, facts }) => element("li", swatch(colours.get(name)), element("span.legendtext", element("b", name), ` ${facts}`)));
  const rest = c.launches.length - longest.length;
  return element(
    "div.timeline",
    element("div.stack", element("span", c.backend), element("span.track", bars, figure(endOf(c) / length, c.text.span))),
    c.facts.diagnosis && element("p.diagnosis", `Diagnosis: ${c.facts.diagnosis}.`),
    element("ul.legend", lines, rest && element("li", `and ${number(rest)} shorter`)),
  );
}

const endOf = (c) => extent(c.launches.map(({ start, us }) => start + us))[1];

function timelines(cases) {
  const names = distinct(cases.flatMap((c) => c.launches.map((one) => one.name)));
  const colours = new Map(names.map((name, place) => [name, colour(place)]));
  const length = extent(cases.map(endOf))[1] || 1;
  const [{ kernel, shared, group, case: inputs }] = cases;
  return element("div", element("h3", kernel, " ", element("small", joined(shared, group, inputs))), cases.map((c) => timeline(c, length, colours)));
}

function drawLaunches(cases) {
  const groups = groupBy(cases.filter((c) => c.launches.length), (c) => JSON.stringify([c.kernel, c.group, c.case]));
  find("#launches .body")?.replaceChildren(growing(groups, 10, timelines));
}
