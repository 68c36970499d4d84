// Can I trust the numbers: how wide the intervals are, what each flag means, and the machines.

const MEASURED = ["copy_gbps", "matmul_tflops", "timer"]; // these vary on one machine, so they do not make a new card

function machineCard(cases) {
  const machines = distinct(cases.map((c) => c.machine)).map((index) => MACHINES[index]);
  const range = (values) => distinct(values.some(Boolean) ? extent(values.filter(Boolean)).map(spelled) : []).join(" to ");
  const dtypes = distinct(machines.flatMap((machine) => Object.keys(machine.matmul_tflops ?? {})));
  const { copy_gbps, matmul_tflops, timer, ...same } = machines[0];
  const sweeps = groupBy(cases, (c) => c.source).map(([c]) => joined(c.source !== "sweep" && `${c.source}:`, c.facts.sweep));
  const known = facts({
    ...same,
    timer: distinct(machines.map((machine) => machine.timer).filter(Boolean)),
    "copy, GB/s": range(machines.map((machine) => machine.copy_gbps)),
    "matmul, TFLOP/s": dtypes.map((dtype) => `${dtype} ${range(machines.map((machine) => machine.matmul_tflops?.[dtype]))}`),
    sweeps: sweeps.length > 12 ? sweeps.length : sweeps,
  });
  return element("div.card", element("h3", same.gpu ?? same.cpu ?? "An unknown machine", " ", element("small", counted(cases.length, "case"))), known);
}

function drawTrust(cases) {
  const widths = cases.filter((c) => c.interval !== null).sort((a, b) => a.interval - b.interval);
  const widest = widths.at(-1);
  const flagLine = (flag) => {
    const count = cases.filter((c) => c.flags.includes(flag)).length;
    return element("p.flag", chip(flag), filterButton(counted(count, "case"), { flag }), element("span", meaning(flag)));
  };
  const flags = distinct(cases.flatMap((c) => c.flags)).sort((a, b) => DATA.warnings.includes(b) - DATA.warnings.includes(a));
  find("#trust .body").replaceChildren(element(
    "div",
    widest && element("p", `Half of the latencies have a 95% interval within ${widths[widths.length >> 1].text.interval}. The widest is ${widest.text.interval}, for ${nameOf(widest)}.`),
    flags.length ? flags.map(flagLine) : element("p", "No case has a flag."),
  ));
  const identities = MACHINES.map((machine) => JSON.stringify(Object.entries(machine).filter(([key]) => !MEASURED.includes(key)).sort()));
  find("#environment").replaceChildren(growing(groupBy(cases, (c) => identities[c.machine]), 6, machineCard));
}
