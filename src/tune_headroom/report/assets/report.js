// Draws the report from the data that page.py embeds. The user's text reaches the page only as
// textContent, and Plotly, which reads some markup, only through `literal`.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE_SIZE = 25;
const BANDS = ["#3f7cc4", "#f0a04b", "#57b8a6", "#9a7bd0", "#8fbf5a", "#e58aa5", "#7fb8e6", "#c9a27a", "#e3cd5d"];
const BYTES = [["TiB", 2 ** 40, 2], ["GiB", 2 ** 30, 2], ["MiB", 2 ** 20, 0], ["KiB", 2 ** 10, 0], ["B", 1, 0]];
const SECONDS = [["h", 3600, 1], ["min", 60, 1], ["s", 1, 1]];

const unitFor = (units, value) => units.find(([, size]) => Math.abs(value) >= size) ?? units.at(-1);
const formatter = (units) => (value) => {
  const [name, size, digits] = unitFor(units, value);
  return value === undefined ? "" : `${(value / size).toFixed(digits)} ${name}`;
};
const bytes = formatter(BYTES);
const seconds = formatter(SECONDS);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const shorten = (text) => (text.length > 18 ? `${text.slice(0, 17)}…` : text);
const literal = (text) => String(text).replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function plot(node, traces, { xaxis, yaxis, ...layout }) {
  const axis = { ticklabelstandoff: 4, gridcolor: "#edf0f3", zeroline: false, automargin: true };
  const font = { family: getComputedStyle(document.body).fontFamily, color: "#1c2430" };
  Plotly.newPlot(node, traces, {
    font,
    margin: { l: 56, r: 10, t: 10, b: 36 },
    showlegend: false,
    hoverlabel: { bgcolor: "#fff", align: "left", font },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, rangemode: "tozero", ...yaxis },
    ...layout,
  }, { responsive: true, displayModeBar: false });
}

// Memory over time

// For each trial, its runs of consecutive samples, as [sample, bottom, top].
function stack(samples) {
  const bands = [];
  const open = new Map();
  samples.forEach((sample, index) => {
    let bottom = 0;
    for (const [trial, size] of sample.trials) {
      if (open.get(trial)?.at(-1)[0] !== index - 1) {
        open.set(trial, []);
        bands.push(open.get(trial));
      }
      open.get(trial).push([index, bottom, (bottom += size)]);
    }
  });
  return bands;
}

function describeSample(sample) {
  const holders = [
    ...sample.trials.map(([trial, size]) => [data.trials[trial].name, size]),
    ...sample.outsiders.map(([name, size]) => [`${name} (outside the sweep)`, size]),
  ].sort((a, b) => b[1] - a[1]);
  const lines = holders.slice(0, 10).map(([name, size]) => `${bytes(size)}  ${literal(name)}`);
  if (holders.length > 10) lines.push(`and ${holders.length - 10} more`);
  return [`<b>${bytes(sample.ours)} of ${bytes(sample.room)}</b>`, ...lines].join("<br>");
}

function drawPool(node, { samples }) {
  const top = largest(samples.map((sample) => Math.max(sample.room, sample.ours)));
  const [byteName, byte] = unitFor(BYTES, top);
  const [timeName, tick] = unitFor(SECONDS, data.seconds / 5);
  const x = [...samples.map((sample) => sample.time), data.seconds].map((time) => time / tick);
  const line = (size, trace) => ({
    x, y: [...samples, samples.at(-1)].map((sample) => size(sample) / byte), mode: "lines", hoverinfo: "skip",
    ...trace, line: { shape: "hv", ...trace.line },
  });

  // One trace for each colour, not for each trial, keeps ten thousand trials quick.
  const colours = BANDS.map((fillcolor) => (
    { x: [], y: [], fill: "toself", fillcolor, mode: "none", hoverinfo: "skip", showlegend: false }));
  for (const [band, steps] of stack(samples).entries()) {
    const edge = (side) => steps.flatMap((step) => [[x[step[0]], step[side]], [x[step[0] + 1], step[side]]]);
    const trace = colours[band % colours.length];
    for (const [time, size] of [...edge(2), ...edge(1).reverse()]) {
      trace.x.push(time);
      trace.y.push(size / byte);
    }
    trace.x.push(null);
    trace.y.push(null);
  }

  plot(node, [
    line((sample) => sample.ours, {
      name: "idle actors, leftovers and shared libraries", fill: "tozeroy", fillcolor: "#d3d8df", line: { width: 0 },
      hoverinfo: "text", text: samples.map(describeSample),
    }),
    ...colours,
    line((sample) => sample.room - sample.reserve, { name: "less the reserve", line: { color: "#cf2f2f", width: 1, dash: "dot" } }),
    line((sample) => sample.room, { name: "limit", line: { color: "#cf2f2f", width: 2 } }),
  ], {
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hovermode: "x",
    xaxis: { ticksuffix: ` ${timeName}`, range: [0, data.seconds / tick] },
    yaxis: { ticksuffix: ` ${byteName}`, range: [0, (1.05 * top) / byte], fixedrange: true },
    shapes: data.restores.map((time) => ({
      type: "line", x0: time / tick, x1: time / tick, yref: "paper", y0: 0, y1: 1,
      line: { dash: "dash", width: 1 }, label: { text: "restored", textposition: "end", xanchor: "right", yanchor: "bottom" },
    })),
  });
}

// Peaks

function drawKind({ kind, shown, drivers }) {
  const section = document.getElementById(kind);
  const trials = shown.map((place) => data.trials[place]);
  const peak = (trial) => trial[`${kind}_peak`];
  const expected = (trial) => trial[`${kind}_expected`];
  const [name, unit] = unitFor(BYTES, largest(trials.map(peak)));
  const yaxis = { title: { text: `real peak (${name})` } };
  const points = (some, x) => ({
    x, y: some.map((trial) => peak(trial) / unit), mode: "markers", hoverinfo: "text",
    text: some.map((trial) => `${literal(trial.name)}<br>${bytes(peak(trial))}`),
    marker: { color: BANDS[0], size: some.length > 200 ? 4 : 8, opacity: 0.65 },
  });

  const comparison = section.querySelector(".predicted");
  if (comparison) {
    const some = trials.filter(expected);
    const top = (1.05 * largest([...some.map(peak), ...some.map(expected)])) / unit;
    plot(comparison, [
      { x: [0, top], y: [0, top], mode: "lines", hoverinfo: "skip", line: { color: "#98a2b0", width: 1 } },
      points(some, some.map((trial) => expected(trial) / unit)),
    ], { xaxis: { title: { text: `predicted (${name})` } }, yaxis });
  }
  section.querySelectorAll(".driver").forEach((node, index) => {
    const { setting, values } = drivers[index];
    const named = typeof values[0] === "string";
    const most = named ? 0 : largest(values);
    const wide = !named && values.every((value) => value > 0) && values.some((value) => 100 * value < most);
    const xaxis = { title: { text: literal(shorten(setting)) }, type: named ? "category" : wide ? "log" : "linear" };
    if (named) {
      const labels = [...new Set(values)].map((value) => [literal(value), literal(shorten(value))]);
      Object.assign(xaxis, { labelalias: Object.fromEntries(labels), range: [-0.5, labels.length - 0.5] });
    }
    plot(node, [points(trials, named ? values.map(literal) : values)], { xaxis, yaxis });
  });
}

// Trials

function timeline(trial) {
  const share = (time) => `${(100 * time) / (view.to - view.from || 1)}%`;
  const piece = (className, title, start, end) => {
    const node = element("i", { className, title });
    Object.assign(node.style, { left: share(start - view.from), width: end === undefined ? "" : share(end - start) });
    return node;
  };
  const cause = (time) => trial.events.findLast((event) => event[0] <= time)?.[2] ?? "";
  const blows = trial.events.filter(([, action]) => ["requeue", "rerun", "too_large", "crowded_out", "decline"].includes(action));
  return element("div", { className: "bar" }, [
    ...trial.spans.map(([state, start, end]) => piece(state, `${seconds(end - start)}, ${cause(start)}`, start, end)),
    ...blows.map(([time, , text]) => piece("mark", text, time)),
  ]);
}

const column = (title, key, show = String) => ({ title, value: (trial) => trial[key], cell: (trial) => show(trial[key]) });
const unlessZero = (show) => (value) => (value ? show(value) : "");
const columns = [
  column("Trial", "name"),
  column("State", "state"),
  ...data.kinds.flatMap(({ kind }) => [
    column(kind === "gpu" ? "GPU peak" : "Peak", `${kind}_peak`, bytes),
    column("Predicted", `${kind}_expected`, bytes),
  ]),
  column("Waited", "memory_wait_s", unlessZero(seconds)),
  column("Held", "held_s", unlessZero(seconds)),
  column("Requeued", "requeues", unlessZero(String)),
  { title: "Timeline", value: (trial) => trial.spans.at(-1)?.[2], cell: timeline },
];
const view = { rows: data.trials, page: 0, column: null, direction: 1, from: 0, to: 0 };

function trialRow(trial) {
  const cells = columns.map(({ cell }) => element("td", {}, [cell(trial)]));
  const row = element("tr", { className: "trial", tabIndex: 0 }, cells);
  const lines = trial.events.map(([time, , text]) => `${seconds(time).padStart(9)}  ${text}`);
  const textContent = [trial.name, trial.config, ...lines].join("\n");
  const story = element("tr", { className: "story" }, [element("td", { colSpan: columns.length, textContent })]);
  row.onclick = () => (story.isConnected ? story.remove() : row.after(story));
  row.onkeydown = (event) => event.key === "Enter" && row.click();
  return row;
}

function showPage(page) {
  view.page = page;
  const first = page * PAGE_SIZE;
  const rows = view.rows.slice(first, first + PAGE_SIZE);
  const times = rows.flatMap((trial) => [...trial.events.map(([time]) => time), ...trial.spans.map((span) => span[2])]);
  view.to = largest(times);
  view.from = times.reduce((a, b) => Math.min(a, b), view.to);
  document.querySelector("#trials th:last-child button").textContent =
    `Timeline, ${seconds(view.from)} to ${seconds(view.to)}`;
  document.querySelector("#trials tbody").replaceChildren(...rows.map(trialRow));
  document.getElementById("range").textContent =
    rows.length ? `${first + 1} to ${first + rows.length} of ${view.rows.length}` : "No trials";
  document.getElementById("previous").disabled = page === 0;
  document.getElementById("next").disabled = first + PAGE_SIZE >= view.rows.length;
}

function selectRows() {
  const wanted = document.getElementById("search").value.toLowerCase();
  const matches = (text) => text.toLowerCase().includes(wanted);
  view.rows = data.trials.filter((trial) =>
    [trial.name, trial.trial_id, trial.state, trial.config].some(matches) || trial.events.some((event) => matches(event[2])));
  if (view.column) {
    const value = (trial) => view.column.value(trial) ?? -1;
    view.rows.sort((a, b) => view.direction * ((value(a) > value(b)) - (value(a) < value(b))));
  }
  showPage(0);
}

function heading(column) {
  const button = element("button", { textContent: column.title });
  const cell = element("th", {}, [button]);
  button.onclick = () => {
    view.direction = view.column === column ? -view.direction : -1;
    view.column = column;
    document.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
    selectRows();
  };
  return cell;
}

document.querySelector("#trials thead tr").append(...columns.map(heading));
document.getElementById("search").oninput = selectRows;
document.getElementById("previous").onclick = () => showPage(view.page - 1);
document.getElementById("next").onclick = () => showPage(view.page + 1);
showPage(0);
data.kinds.forEach(drawKind);
document.querySelectorAll(".pool").forEach((details, index) => {
  const chart = details.querySelector(".chart");
  details.ontoggle = () => details.open && !chart.hasChildNodes() && drawPool(chart, data.pools[index]);
  details.ontoggle();
});
