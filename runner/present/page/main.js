// The filters, the sort order and the page live in the URL, and everything is drawn from there.

const FILTERS = {
  source: "sweep", kernel: "kernel", shape: "shape", dtype: "dtype", series: "backend", baseline: "baseline",
  status: "status", outcome: "outcome", flag: "flag",
};
const MOST_OPTIONS = 500; // past this, a menu is of less use than the search
const stateOf = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const valuesOf = (c, key) => (key === "flag" ? c.flags : [c[key]]);
const haystack = (c) => (c.haystack ??= joined(c.title, nameOf(c), c.source, c.against, c.status, c.outcome, c.reason, c.why, c.remarks, c.text.metrics, ...c.flags).toLowerCase());
const view = { key: null, cases: [] };

// Change some of the state, as a step that Back undoes unless it `replaces` the last one.
function go(changes, section, replaces = false) {
  const state = Object.entries({ ...stateOf(), page: "", ...changes }).filter(([, value]) => value);
  history[replaces ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(state)}`);
  draw();
  if (section) find(section).scrollIntoView();
}

function draw() {
  const state = stateOf();
  const { sort, page, ...rest } = state;
  for (const control of document.querySelectorAll("[name]:is(select, input)")) {
    if (control.value !== (state[control.name] ?? "")) control.value = state[control.name] ?? "";
  }
  if (view.key !== JSON.stringify(rest)) {
    const words = (state.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    const chosen = Object.keys(FILTERS).filter((key) => state[key]);
    const cases = CASES.filter((c) => chosen.every((key) => valuesOf(c, key).includes(state[key])) && words.every((word) => haystack(c).includes(word)));
    Object.assign(view, { key: JSON.stringify(rest), cases });
    const clear = element("button.link", { onclick: () => go(Object.fromEntries(["search", ...chosen].map((key) => [key, ""]))) }, "Show all");
    find("#filtered").replaceChildren(...(state.search || chosen.length ? [`The filters leave ${number(cases.length)} of ${counted(CASES.length, "case")}. `, clear] : []));
    find("main").classList.toggle("empty", !cases.length);
    document.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    // A search's winner stands for its candidates, but for those that failed.
    const main = cases.some((c) => c.tuning) ? cases.filter((c) => !c.search || c.outcome === "failure") : cases;
    for (const part of [drawWarnings, drawOverview, drawTuning, drawLaunches, drawScaling, drawRoofline, drawTrust]) part(main);
    drawKernels(main, find("[name=measure]").value);
  }
  drawTable(view.cases, state);
}

for (const [key, label] of Object.entries(FILTERS)) {
  const values = distinct(CASES.flatMap((c) => valuesOf(c, key))).filter(Boolean);
  const options = [new Option(`any ${label}`, ""), ...values.slice(0, MOST_OPTIONS).map((value) => new Option(value, value))];
  if (values.length > (key === "flag" ? 0 : 1) && values.length <= MOST_OPTIONS) find("#filters").append(element("select", { name: key, ariaLabel: label }, options));
}
for (const select of document.querySelectorAll("select[name]")) select.onchange = () => go({ [select.name]: select.value });
if (!CASES.some((c) => c.tuning)) find("#tuning").remove();
if (!CASES.some((c) => c.launches.length)) find("#launches").remove();
for (const section of document.querySelectorAll("[data-name]")) {
  find("nav").append(element("button.link", { onclick: () => section.scrollIntoView() }, section.dataset.name));
}
let typing;
find("#search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => go({ search: find("#search").value }, null, "search" in stateOf()), 200);
};
find("#filters").onsubmit = (event) => event.preventDefault();
find("#breakdowns").append(...DATA.breakdowns.map(breakdownSection));

const tally = groupBy(CASES, (c) => c.status).map((same) => `${number(same.length)} ${same[0].status}`);
const doubtful = CASES.filter(isDoubtful).length;
const devices = distinct(MACHINES.map((machine) => machine.gpu ?? machine.cpu).filter(Boolean));
find("#summary").append(`${counted(CASES.length, "case")}: ${tally.join(", ")}. `, doubtful ? element("b.sign", `${number(doubtful)} in doubt. `) : "", devices.join(", "));
window.onpopstate = draw;
draw();
