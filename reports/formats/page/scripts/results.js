// The table of models, and the cells that show one result.

const PASSING = ["pass", "compiled"];

// A failure is known if each of its causes is tracked or expected, unless it has just broken anew.
function isKnown(result, report) {
  const broke = result.findings?.some((finding) => finding.section.tone === "bad");
  const signatures = result.signatures ?? [];
  const excuses = (group) => group?.known || group?.expected.some(([model]) => model === result.job.model);
  return !broke && signatures.length > 0 && signatures.every((each) => excuses(report.groupsBySignature.get(each)));
}

function statusWords(result, report) {
  if (result.absent) return [result.absent, `${result.status} on ${day(result.run)}`];
  const remarks = [isKnown(result, report) && "known", result.status === "pass" && result.doubt];
  return [result.status, remarks.filter(Boolean).join(", ")];
}

function statusCell(result, report) {
  const [status, remark] = statusWords(result, report);
  const tone = result.absent ? "doubtful" : isKnown(result, report) ? "faint" : statusTone(result.status);
  return [span(`status ${tone}`, status), remark && [" ", html("small", {}, remark)]];
}

// A wrong answer without a measured error, such as one that holds NaN, is worse than any with one.
function valueOf(result, metric) {
  const value = result?.values[metric.column] ?? null;
  return value === null && metric.of_wrong_answers && result?.status === "inaccurate" ? Infinity : value;
}

function valueText(result, metric) {
  const value = valueOf(result, metric);
  if (value === Infinity) return result.category === "non_finite" ? "NaN" : "wrong";
  return value === null ? "" : measurement(metric, value);
}

// `resultOf` picks the result that the column shows from a row of the table.
function metricColumn(metric, resultOf) {
  const text = (row) => valueText(resultOf(row), metric);
  const cell = (row) => text(row) && span(resultOf(row).absent ? "faint" : "", text(row));
  return { title: metric.title, text, cell, sort: (row) => valueOf(resultOf(row), metric), style: "number" };
}

function precisionColumns(precision, report) {
  const resultOf = (row) => row.byPrecision.get(precision);
  const status = {
    title: precision,
    text: (row) => (resultOf(row) ? statusWords(resultOf(row), report).join(" ") : ""),
    cell: (row) => resultOf(row) && statusCell(resultOf(row), report),
    style: "group",
  };
  const metrics = site.headline.map((metric) => metricColumn(metric, resultOf));
  return [status, ...metrics.map((column) => ({ ...column, key: `${precision} ${column.title}` }))];
}

function speedUpColumn() {
  const sort = ({ byPrecision }) => {
    const pair = [byPrecision.get("fp32"), byPrecision.get("fp16")];
    const [full, half] = pair.map((result) => result?.status === "pass" && !result.absent && result.values.latency_ms);
    return full && half ? full / half : null;
  };
  return { title: "fp16 speed-up", sort, text: (row) => (sort(row) ? `${sort(row).toFixed(2)}x` : ""), style: "number group" };
}

function findingsColumn() {
  const tags = (row) => [...new Map(row.results.flatMap((result) => result.findings).map(({ section, tag }) => [tag, section.tone]))];
  return {
    title: "findings",
    text: (row) => tags(row).map(([tag]) => tag).join(", "),
    cell: (row) => spaced(tags(row).map(([tag, tone]) => span(tone, tag)), ", "),
  };
}

// A row for each model and set-up, with the precisions side by side.
function modelsTable(results, report, { findings = true } = {}) {
  const groups = Map.groupBy(results, ({ job }) => `${job.model}\n${job.place}`);
  const rows = [...groups.values()].map((results) => ({
    ...results[0].job,
    results,
    byPrecision: new Map(results.map((result) => [result.job.precision, result])),
  }));
  const precisions = [...new Set(results.map(({ job }) => job.precision))].sort().reverse();
  const places = [...new Set(rows.map((row) => row.place))].sort();
  const columns = [
    modelColumn((row) => row.model),
    places.length > 1 && { title: "set-up", text: (row) => row.place },
    findings && findingsColumn(),
    ...precisions.flatMap((precision) => precisionColumns(precision, report)),
    precisions.includes("fp32") && precisions.includes("fp16") && speedUpColumn(),
  ];

  const filter = (title, keeps) => ({ title, keeps: (row) => row.results.some(keeps) });
  const failing = (result) => !result.absent && statusTone(result.status) === "bad";
  const found = (...tags) => (result) => result.findings.some(({ tag }) => tags.includes(tag));
  const filters = {
    failing: filter("Failing", failing),
    unknown: filter("Failing and not known", (result) => failing(result) && !isKnown(result, report)),
    ...(findings && {
      worse: filter("Regressed or suspect", found("regressed", "suspect")),
      better: filter("Improved", found("improved")),
      absent: filter("Not run, or no verdict", (result) => result.absent || result.status === "infra"),
    }),
  };
  const hidden = (row) => row.results.flatMap((r) => [r.job.label, r.stage, r.category, r.message, r.signatures]).join(" ");
  const byName = sorted(rows, (row) => `${row.model} ${row.place}`, 1);
  return table("models", columns.filter(Boolean), byName, { filters, hidden });
}

function modelColumn(nameOf) {
  return { title: "model", text: nameOf, cell: (row) => link("model", nameOf(row)), style: "name" };
}

function firstLine(message = "") {
  const line = message.trim().split("\n", 1)[0];
  return line.length > 200 ? `${line.slice(0, 200)}\u2026` : line;
}

// The first line of a message, which opens to all of it if there is more.
function messageCell(message = "") {
  if (firstLine(message) === message.trim()) return message;
  return html("details", {}, html("summary", {}, firstLine(message)), html("pre", {}, message));
}

function causeLinks(signatures = []) {
  return spaced(signatures.map((each) => link("cause", each, site.causes[each]?.pattern ?? each)), "; ");
}
