"use strict";
// Text from the data reaches the page only as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 100; // Rows drawn at a time, so that a table of thousands answers each key at once.
const MEASURES = [
  { title: "latency ms", format: figure },
  { title: "compile s", format: figure },
  { title: "error", format: (value) => (value ? value.toExponential(1) : "0") },
];
const FILTERS = {
  all: () => true,
  failing: (job) => statusTone(job.status) === "bad",
  worse: (job) => job.changes.some(([tone]) => tone !== "good"),
  better: (job) => job.changes.some(([tone]) => tone === "good"),
};

function figure(value) {
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

function statusTone(status) {
  if (status === "pass" || status === "compiled") return "good";
  return status === "infra" || status === "bad_reference" ? "doubtful" : "bad";
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function lineClass(precision) {
  return precision === "fp32" ? "line-0" : "line-1";
}

// Each line is { precision, points: [[run, value, label]], failures: [run] }.
function plot(lines, { width, height, format, ceiling = Infinity }) {
  const points = lines.flatMap((line) => line.points);
  if (!points.length) return html("p", {}, "Not measured.");
  const runs = [...points.map(([run]) => run), ...lines.flatMap((line) => line.failures)];
  const values = points.map(([, value]) => value);
  const [first, last] = [Math.min(...runs), Math.max(...runs)];
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const margin = (most - least) * 0.1 || most * 0.05 || 1;
  const [low, high] = [Math.max(least - margin, 0), Math.min(most + margin, ceiling)];
  const box = { left: 50, right: width - 8, top: 8, bottom: height - 20 };
  const x = (run) => box.left + (box.right - box.left) * (last > first ? (run - first) / (last - first) : 0.5);
  const y = (value) => box.bottom - ((box.bottom - box.top) * (value - low)) / (high - low);
  const dot = (run, cy, r, label) => {
    const [name, date, commit] = data.runs[run];
    return svg("circle", { cx: x(run), cy, r }, svg("title", {}, `${label}\n${name}, ${date}, ${commit}`));
  };

  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  for (const value of [low, (low + high) / 2, high]) {
    chart.append(
      svg("line", { x1: box.left, x2: box.right, y1: y(value), y2: y(value) }),
      svg("text", { x: box.left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    );
  }
  for (const [run, anchor] of last > first ? [[first, "start"], [last, "end"]] : [[last, "middle"]]) {
    chart.append(svg("text", { x: x(run), y: height - 3, "text-anchor": anchor }, data.runs[run][1]));
  }
  for (const { precision, points, failures } of lines) {
    const path = svg("polyline", { points: points.map(([run, value]) => `${x(run)},${y(value)}`).join(" ") });
    const dots = points.map(([run, value, label]) => dot(run, y(value), 1.8, `${precision}: ${label}`));
    const marks = failures.map((run) => dot(run, box.bottom, 3, `${precision}: failed`));
    chart.append(svg("g", { class: lineClass(precision) }, path, ...dots), svg("g", { class: "bad" }, ...marks));
  }
  const keys = lines.map(({ precision }) => html("span", { class: lineClass(precision) }, `\u2014 ${precision}`));
  if (lines.some((line) => line.failures.length)) keys.push(html("span", { class: "bad" }, "\u25cf failed"));
  return html("div", {}, chart, html("div", { class: "legend" }, ...keys));
}

function drawTrend() {
  const lines = data.precisions.map((precision) => ({
    precision,
    points: (data.trend[precision] ?? []).map(([run, good, all]) => [run, (100 * good) / all, `${good} of ${all}`]),
    failures: [],
  }));
  const format = (value) => `${value.toFixed(1)}%`;
  document.getElementById("trend").append(plot(lines, { width: 760, height: 130, format, ceiling: 100 }));
}

function drawCategories() {
  const place = document.getElementById("categories");
  if (!data.categories.length) place.append(html("p", {}, "None."));
  for (const [category, count] of data.categories) {
    const bar = html("div", { class: "bar" });
    bar.style.width = `${(100 * count) / data.categories[0][1]}%`;
    place.append(html("span", {}, category), bar, html("span", { class: "number" }, count));
  }
}

function historyRow(model) {
  const jobs = data.precisions.filter((each) => model.jobs[each]).map((each) => [each, model.jobs[each]]);
  const notes = jobs.flatMap(([precision, job]) => [
    ...job.changes.map(([tone, text]) => html("div", { class: tone }, `${precision}: ${text}`)),
    ...(job.message ? [html("pre", {}, `${precision} ${job.category ?? job.status}: ${job.message}`)] : []),
  ]);
  const plots = MEASURES.map(({ title, format }, measure) => {
    const lines = jobs.map(([precision, { history: [runs, failures, ...values] }]) => ({
      precision,
      points: runs.flatMap((run, place) => {
        const value = values[measure][place];
        return value === null ? [] : [[run, value, format(value)]];
      }),
      failures,
    }));
    return html("div", {}, html("h3", {}, title), plot(lines, { width: 400, height: 120, format }));
  });
  const cell = html("td", { colspan: columns.length }, ...notes, html("div", { class: "plots" }, ...plots));
  return html("tr", { class: "history" }, cell);
}

// A column has a title, the value that it sorts by, and optionally the cell's text and class.
function tableColumns() {
  const columns = [{ title: "model", value: (model) => model.name }];
  ["target", "hardware", "engine"].forEach((title, part) => {
    const value = (model) => model.setup[part];
    if (new Set(data.models.map(value)).size > 1) columns.push({ title, value });
  });
  const changes = (model) => Object.values(model.jobs).flatMap((job) => job.changes);
  const worst = (model) => ["bad", "doubtful", "good"].find((tone) => changes(model).some(([each]) => each === tone));
  const words = { bad: "regressed", doubtful: "suspect", good: "improved" };
  columns.push({ title: "change", value: (model) => words[worst(model)], tone: worst });
  for (const precision of data.precisions) {
    const status = (model) => model.jobs[precision]?.status;
    columns.push({ title: precision, value: status, style: "group", tone: (model) => statusTone(status(model)) });
    MEASURES.forEach(({ title, format }, measure) => {
      columns.push({ title, format, style: "number", value: (model) => model.jobs[precision]?.now[measure] });
    });
  }
  if (data.precisions.includes("fp32") && data.precisions.includes("fp16")) {
    const value = ({ jobs }) => (jobs.fp32?.now[0] && jobs.fp16?.now[0] ? jobs.fp32.now[0] / jobs.fp16.now[0] : null);
    columns.push({ title: "fp16 speed-up", value, format: (ratio) => `${ratio.toFixed(2)}x`, style: "number group" });
  }
  return columns;
}

function modelRow(model) {
  const toggle = html("button", { "aria-expanded": false }, model.name);
  const cells = columns.slice(1).map(({ value, format = String, style = "", tone }) => {
    const shown = value(model) ?? null;
    return html("td", { class: `${style} ${tone?.(model) ?? ""}` }, shown === null ? "" : format(shown));
  });
  const row = html("tr", { class: "model" }, html("td", {}, toggle), ...cells);
  row.addEventListener("click", () => {
    const open = toggle.getAttribute("aria-expanded") === "true";
    toggle.setAttribute("aria-expanded", !open);
    if (open) row.nextElementSibling.remove();
    else row.after(historyRow(model));
  });
  return row;
}

function compare(left, right) {
  const [a, b] = [view.column.value(left) ?? null, view.column.value(right) ?? null];
  if (a === null || b === null) return (a === null) - (b === null); // Gaps go last either way.
  return view.direction * (typeof a === "number" ? a - b : collator.compare(a, b));
}

function drawTable(limit = PAGE) {
  const words = document.getElementById("search").value.toLowerCase().split(/\s+/);
  const wanted = FILTERS[document.getElementById("filter").value];
  const models = data.models
    .filter((model) => Object.values(model.jobs).some(wanted) && words.every((word) => model.text.includes(word)))
    .sort(compare);
  document.querySelector("#models tbody").replaceChildren(...models.slice(0, limit).map(modelRow));
  document.getElementById("count").textContent = `${models.length} of ${data.models.length}`;
  const more = document.getElementById("more");
  more.hidden = models.length <= limit;
  more.onclick = () => drawTable(limit + 4 * PAGE);
}

function drawHeader() {
  const cells = columns.map((column) => {
    const cell = html("th", { class: column.style ?? "" }, html("button", {}, column.title));
    cell.addEventListener("click", () => {
      view.direction = view.column === column ? -view.direction : 1;
      view.column = column;
      for (const other of cells) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
      drawTable();
    });
    return cell;
  });
  document.querySelector("#models thead").append(html("tr", {}, ...cells));
}

for (const model of data.models) {
  const jobs = Object.values(model.jobs).flatMap((job) => [job.status, job.category, job.message]);
  model.text = [model.name, model.setup[0], ...jobs].join(" ").toLowerCase();
}
const collator = new Intl.Collator("en", { numeric: true });
const columns = tableColumns();
const view = { column: columns[0], direction: 1 };
for (const id of ["search", "filter"]) {
  document.getElementById(id).addEventListener(id === "search" ? "input" : "change", () => drawTable());
}
drawTrend();
drawCategories();
drawHeader();
drawTable();
