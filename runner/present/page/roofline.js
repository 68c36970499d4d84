// How near each case is to the limits of its hardware.

const TORCH_DTYPES = { bf16: "bfloat16", fp16: "float16", fp32: "float32", fp8: "float8_e4m3fn" };

// One for each device and dtype, from the middle one of the ceilings that its sweeps measured.
function roofs(cases, xs) {
  const middle = (values) => values.filter(Boolean).sort((a, b) => a - b).find((_, place, all) => place === all.length >> 1);
  const [least, most] = extent(xs);
  return groupBy(cases, (c) => joined(deviceOf(c), c.dtype)).flatMap((some, place) => {
    const [{ dtype }] = some;
    const copy = middle(some.map((c) => MACHINES[c.machine].copy_gbps));
    const top = middle(some.map((c) => MACHINES[c.machine].matmul_tflops?.[TORCH_DTYPES[dtype] ?? dtype]));
    if (!copy || !top) return [];
    const x = [Math.min((1000 * top) / copy, least) / 2, (1000 * top) / copy, Math.max((1000 * top) / copy, most) * 2];
    const roof = { name: `roof of ${joined(deviceOf(some[0]), dtype)}`, cases: [], color: "#5a6675", dash: DASHES[place % DASHES.length] };
    return { ...roof, trace: { ...trace(roof, "lines", Number, Number), x, y: x.map((value) => Math.min(top, (value * copy) / 1000)), hoverinfo: "skip" } };
  });
}

function rooflineCard(cases) {
  const intensity = (c) => (1000 * c.tflops) / c.gbps;
  const kernels = groupBy(cases, (c) => c.kernel);
  const mixed = kernels.some((some) => some.some((c) => c.dtype !== some[0].dtype));
  let variantOf = (c) => joined(kernels.length > 1 && `in ${c.kernel}`, mixed && c.dtype);
  if (distinct(cases.map((c) => joined(c.series, variantOf(c)))).length > MOST_SERIES) variantOf = () => "";
  const series = styled(groupBy(cases, (c) => joined(c.series, variantOf(c))).map((some) => ({ cases: some, variant: variantOf(some[0]) })));
  const lines = roofs(cases, cases.map(intensity));
  const points = series.map((one) => trace(one, "markers", intensity, (c) => c.tflops, (c) => joined(c.text.rate, c.text.roofline)));
  const traces = [...lines.map((roof) => roof.trace), ...points];
  const legend = [...series.map((one) => legendEntry(one, false)), ...lines.map((roof) => legendEntry(roof, true))];
  const axis = (title, name) => logAxis(title, traces.flatMap((one) => one[name]));
  return element("div.card", element("h3", "Roofline"), chart(traces, axis("FLOP per byte", "x"), axis("TFLOP/s", "y"), legend), hollowNote(cases));
}

function drawRoofline(cases) {
  const timed = cases.filter((c) => c.latency_us);
  const [both, one, neither] = [2, 1, 0].map((count) => timed.filter((c) => Boolean(c.tflops) + Boolean(c.gbps) === count));
  const scale = linearScale(one, "roofline");
  const title = one.some((c) => c.tflops) ? "Cases that count only bytes, or only FLOPs" : "Memory-bound cases, as a share of the copy rate";
  const bars = growing(one, 12, (c) => caseRow(c, joined(c.kernel, c.group, c.case), scale, "roofline"));
  const left = neither.length && `Left out, for want of a count of FLOPs or bytes: ${counted(neither.length, "timed case")}.`;
  find("#roofline").hidden = !timed.length;
  find("#roofline .body").replaceChildren(
    element("p.note", joined("The limits are the copy rate and the matmul rate that were measured in the same sweep. A kernel can pass them by a little.", left)),
    element("div.list", both.length && rooflineCard(both), one.length && element("div.card.shares", element("h3", title), bars)),
  );
}
