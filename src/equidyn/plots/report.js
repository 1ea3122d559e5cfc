// Draws the report's charts with Plotly, from the JSON that _charts.py writes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const hidden = new Set(); // the numbers of the groups that are unticked
const inView = new Set();
const stale = new Set(document.querySelectorAll("[data-chart]"));
const extremesBox = document.getElementById("extremes");

const MANY_STROKES = 150;
const EXTREMES = ["lowest seed", "highest seed"];
const THIN = ["single seeds", "one run, outside the mean", ...EXTREMES];
const MARKERS = {
  points: { symbol: "circle", size: 6 },
  "single steps": { symbol: "circle", size: 3, opacity: 0.4 },
  audit: { symbol: "circle", size: 9, line: { color: "white", width: 1 } },
  "audit on a larger set": { symbol: "triangle-down-open", size: 9 },
  "not converged": { symbol: "circle-open", size: 11 },
  "lower bound": { symbol: "arrow-up-open", size: 9 },
  diverged: { symbol: "x", size: 9 },
  failed: { symbol: "cross", size: 9 },
  unfinished: { symbol: "square-open", size: 9 },
  repeated: { symbol: "diamond-open", size: 9 },
};
const SIGNS = {
  audit: "●", "audit on a larger set": "▽", "not converged": "○", "lower bound": "△", diverged: "✖", failed: "✚",
  unfinished: "□", repeated: "◇",
};

// Plotly reads tags, entities and %{fields} in a label, but decodes numeric entities last.
const asText = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

const strokesOf = (chart) =>
  chart.strokes
    .map(([group, kind, run, setsScale, x, y, high]) => ({ group, kind: data.kinds[kind], run, setsScale, x, y, high }))
    .filter(({ group, kind }) => !hidden.has(group) && (extremesBox.checked || !EXTREMES.includes(kind)));

// One closed outline for each stretch between nulls. A log axis has no zero, so there it ends at `floor`.
function bandTrace({ x, y, high }, colour, floor) {
  const outline = { x: [], y: [] };
  let start = 0;
  for (let i = 0; i <= x.length; i++) {
    if (i < x.length && y[i] !== null && high[i] !== null) continue;
    const steps = x.slice(start, i);
    const lower = y.slice(start, i).map((value) => Math.max(value, floor));
    outline.x = outline.x.concat(steps, steps.slice().reverse(), [null]);
    outline.y = outline.y.concat(lower, high.slice(start, i).reverse(), [null]);
    start = i + 1;
  }
  return { ...outline, mode: "none", fill: "toself", fillcolor: `${colour}22`, hoverinfo: "skip" };
}

function nameOf({ group, kind, run }) {
  const what = { line: run === null ? "mean" : "", points: "", "single seeds": "" }[kind] ?? kind;
  return asText((run === null ? data.groups[group].label : data.runs[run]) + (what && ` (${what})`));
}

// `shown` is the lowest and the highest value that the y axis is scaled to.
function trace(stroke, chart, isLog, shown) {
  const { kind, x, y, names, setsScale } = stroke;
  const { colour, dash } = data.groups[stroke.group];
  if (stroke.high) return bandTrace(stroke, colour, isLog ? shown[0] / 3 : -Infinity);
  const format = chart.percent ? ".3~%" : ".6~g";
  const hovertemplate = `%{text}<br>step %{x:,}: <b>%{customdata:${format}}</b><extra></extra>`;
  const common = { x, y, customdata: y, text: names ?? Array(x.length).fill(nameOf(stroke)), hovertemplate };
  if (kind in MARKERS) {
    const clip = (value) => Math.min(Math.max(value, shown[0]), shown[1]);
    const places = setsScale || shown[0] > shown[1] ? y : y.map((value) => value && clip(value));
    return { ...common, y: places, mode: "markers", marker: { color: colour, ...MARKERS[kind] } };
  }
  const isMain = kind === "line" || kind === "running median";
  if (!isMain && !THIN.includes(kind)) return { ...common, mode: "lines", line: { color: colour, width: 1, dash: "dash" } };
  const isLone = (i) => y[i] !== null && (y[i - 1] ?? null) === null && (y[i + 1] ?? null) === null;
  const sizes = y.map((_, i) => (setsScale && (isLone(i) || (isMain && y.length <= 30)) ? 5 : 0));
  return {
    ...common,
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    opacity: isMain ? 1 : 0.55,
    line: { color: colour, width: isMain && !names ? 1.8 : 0.8, dash: names ? "solid" : dash },
    marker: { color: colour, size: sizes, opacity: 1, line: { width: 0 } },
  };
}

// Plotly takes seconds for a thousand traces, so the strokes of one colour and kind become one, broken by nulls.
function joined(strokes) {
  const found = new Map();
  for (const stroke of strokes.filter(({ high }) => !high)) {
    const key = [data.groups[stroke.group].colour, stroke.kind, stroke.setsScale].join();
    if (!found.has(key)) found.set(key, { ...stroke, x: [], y: [], names: [] });
    const [all, name] = [found.get(key), nameOf(stroke)];
    for (let i = 0; i <= stroke.x.length; i++) {
      all.x.push(stroke.x[i] ?? null);
      all.y.push(stroke.y[i] ?? null);
      all.names.push(name);
    }
  }
  return [...strokes.filter(({ high }) => high), ...found.values()];
}

function extent(strokes) {
  let [low, high] = [Infinity, -Infinity];
  for (const stroke of strokes) {
    for (const value of stroke.y) if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

function draw(figure) {
  const chart = data.charts[figure.dataset.chart];
  const isLog = figure.querySelector("input").checked;
  const strokes = strokesOf(chart);
  const [low, high] = extent(strokes.filter((stroke) => stroke.setsScale && !stroke.high));
  const axis = { gridcolor: "#ececec", zeroline: false, automargin: true, exponentformat: "e" };
  const yaxis = { ...axis, type: isLog ? "log" : "linear", minorloglabels: "complete", uirevision: String(isLog) };
  if (chart.percent) yaxis.tickformat = "~%";
  if (low <= high && strokes.some((stroke) => !stroke.setsScale)) { // a run that blew up would flatten the others
    const [from, to] = isLog ? [Math.log10(low), Math.log10(high)] : [low, high];
    const room = 0.06 * (to - from) || 1;
    yaxis.range = [from - room, to + room];
  }
  const level = { type: "line", xref: "paper", x0: 0, x1: 1, y0: chart.level, y1: chart.level };
  const layout = {
    margin: { l: 45, r: 10, t: 22, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12 },
    showlegend: false,
    hovermode: "closest",
    hoverdistance: 40,
    uirevision: "kept",
    xaxis: { ...axis, exponentformat: "SI", title: { text: "Optimiser step", standoff: 6 } },
    yaxis,
    shapes: chart.level === null ? [] : [{ ...level, line: { color: "#666", width: 1, dash: "dash" } }],
  };
  const traces = (strokes.length > MANY_STROKES ? joined(strokes) : strokes).map((stroke) =>
    trace(stroke, chart, isLog, [low, high]),
  );
  const buttons = [["zoom2d", "pan2d", "autoScale2d", "toImage"]];
  Plotly.react(figure.querySelector(".plot"), traces, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
  stale.delete(figure);
}

// Only the charts in view are drawn, so that a page of hundreds stays quick.
function redraw() {
  document.querySelectorAll("[data-chart]").forEach((figure) => stale.add(figure));
  inView.forEach(draw);
}

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      inView[isIntersecting ? "add" : "delete"](target);
      if (isIntersecting && stale.has(target)) draw(target);
    }
  },
  { rootMargin: "300px" },
);

function explain(chart) {
  const kinds = new Set(chart.strokes.map((stroke) => data.kinds[stroke[1]]));
  const isBand = (kind) => chart.strokes.some((stroke) => data.kinds[stroke[1]] === kind && stroke.length > 6);
  const notes = [...kinds]
    .filter((kind) => !["line", "points", ...EXTREMES].includes(kind))
    .map((kind) => {
      if (kind in SIGNS) return `${SIGNS[kind]}\u00a0${kind}`;
      const look = { "running median": "Line", "single steps": "Dots" }[kind];
      return `${look ?? (isBand(kind) ? "Band" : THIN.includes(kind) ? "Thin" : "Dashed")}: ${kind}`;
    });
  if (chart.thinned) notes.push("Thinned to the lowest and highest value of each stretch");
  return notes.map((note) => ` ${note}.`).join("");
}

for (const figure of stale) {
  const chart = data.charts[figure.dataset.chart];
  const box = figure.querySelector("input");
  box.checked = chart.log === true;
  box.parentElement.hidden = chart.log === null;
  box.onchange = () => draw(figure);
  figure.querySelector("figcaption").append(explain(chart));
  observer.observe(figure);
}
window.addEventListener("beforeprint", () => [...stale].forEach(draw));

// A box for each model, and under it one for each of its groups.
const boxes = new Map();

function addToggle(parent, text, groups) {
  const label = parent.appendChild(document.createElement("label"));
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
  const { colour, dash } = data.groups[groups[0]];
  const dashes = { solid: "", dash: "6 3", dot: "2 2" }[dash] ?? "6 2 2 2";
  label.innerHTML = '<svg width="22" height="4"><path d="M0 2h22" stroke-width="3"/></svg>';
  Object.assign(label.querySelector("path").style, { stroke: colour, strokeDasharray: dashes });
  label.prepend(box);
  label.append(text);
  boxes.set(box, groups);
  box.onchange = () => {
    groups.forEach((group) => hidden[box.checked ? "delete" : "add"](group));
    for (const [other, own] of boxes) {
      other.checked = own.every((group) => !hidden.has(group));
      other.indeterminate = !other.checked && own.some((group) => !hidden.has(group));
    }
    redraw();
  };
}

const models = new Map();
data.groups.forEach(({ model }, group) => models.set(model, [...(models.get(model) ?? []), group]));
for (const [model, groups] of models) {
  const list = document.getElementById("models");
  addToggle(list, groups.length > 1 ? model : data.groups[groups[0]].label, groups);
  if (groups.length === 1) continue;
  const variants = list.appendChild(Object.assign(document.createElement("details"), { open: data.groups.length <= 12 }));
  variants.appendChild(document.createElement("summary")).append(`${groups.length} variants`);
  groups.forEach((group) => addToggle(variants, data.groups[group].label, [group]));
}
extremesBox.parentElement.hidden = !data.kinds.includes(EXTREMES[0]);
extremesBox.onchange = redraw;
