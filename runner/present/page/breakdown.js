// A whole as the sum of its parts: a bar for each stack, and a table that is also the legend.
function breakdownSection({ title, parts, stacks, rows: [header, ...rows] }, place) {
  const total = (shares) => Object.values(shares).reduce((sum, share) => sum + (share?.microseconds ?? 0), 0);
  const [, longest] = extent(Object.values(stacks).map(total));
  const bars = header.slice(1).map((name, column) => {
    let reached = 0;
    const pieces = parts.map((part, index) => {
      const piece = mark("bar", reached, (reached += (stacks[name][part]?.microseconds ?? 0) / longest));
      piece.style.backgroundColor = colour(index);
      return Object.assign(piece, { title: `${part}: ${rows[index][column + 1]}` });
    });
    return element("div.stack", element("span", name), element("span.track", pieces, figure(reached, rows.at(-1)[column + 1])));
  });
  const line = ([part, ...cells], index) => {
    const name = index < parts.length ? [swatch(colour(index)), element("span.legendtext", part)] : part;
    return element("tr", element("td", name), cells.map((text) => element("td.number", text)));
  };
  const head = element("thead", element("tr", header.map((text, column) => element(column ? "th.number" : "th", text))));
  const note = element("p.note", "Each part is the fastest passing case of its stack, measured alone with a cold L2. The filters do not apply.");
  return element("section", { id: `breakdown-${place}` }, element("h2", title), note, bars, element("table.parts", head, element("tbody", rows.map(line))));
}
