// Each view takes the chosen branch, its report and the name in the address, and returns a page.

function page(title, { tone = "", notes = [] }, ...body) {
  const remarks = notes.filter(Boolean).map((note) => html("p", {}, note));
  return { title, nodes: [html("h1", { class: tone }, title), ...remarks, ...body.flat().filter(Boolean)] };
}

function notFound(kind, name) {
  return page(`No ${kind} "${name}" is in these results`, { tone: "doubtful", notes: [site.remark] });
}

function overview(branch, report) {
  const lines = report.trends.map((trend) => ({
    label: trend.label,
    points: new Map(
      trend.runs.map((run, index) => {
        const [passing, jobs] = [trend.passing[index], trend.jobs[index]];
        return [site.runs[run], { value: (100 * passing) / jobs, text: `${figure(passing)} of ${figure(jobs)}` }];
      }),
    ),
  }));
  const rates = chart(lines, { format: (value) => `${figure(value)}%`, ceiling: 100, height: 170 });
  return page(
    report.title,
    report,
    html("div", { class: "charts" }, card("Pass rate", html("div", { id: "trend" }, rates)), categoriesCard(report.results)),
    report.sections.map(foldingSection),
    card("Models", modelsTable(report.results, report)),
  );
}

function categoriesCard(results) {
  const failed = results.filter((result) => !result.absent && statusTone(result.status) === "bad");
  const groups = [...Map.groupBy(failed, (result) => result.category ?? result.status)];
  const counts = groups.map(([name, each]) => [name, each.length]).sort((a, b) => b[1] - a[1]);
  const bars = counts.map(([category, count]) => {
    const bar = html("div", { class: "bar" });
    bar.style.width = `${(100 * count) / counts[0][1]}%`;
    const query = new URLSearchParams({ "models.search": category, "models.show": "failing" });
    const target = address.get("view") === "run" ? address.of("run", address.get("name")) : address.of("models");
    return [html("a", { href: `${target}&${query}` }, category), bar, span("number", figure(count))];
  });
  return card("Failures by category", counts.length ? html("div", { id: "categories" }, bars) : html("p", {}, "None."));
}

function models(branch, report) {
  return page("Models", { notes: report.notes }, html("section", {}, modelsTable(report.results, report)));
}

function causes(branch, report) {
  const section = report.sections.find(({ kind }) => kind === "causes");
  if (!section) return page("No failures", { notes: report.notes });
  const notes = ["They are in the order in which fixing them frees the most models."];
  const filters = {
    unknown: { title: "Not known", keeps: (row) => !row.quiet },
    new: { title: "With new jobs", keeps: (row) => row.new_jobs },
  };
  return page(section.title, { notes }, html("section", {}, sectionTable(section, section.rows, { filters, searchable: true })));
}

function cause(branch, report, signature) {
  if (!Object.hasOwn(site.causes, signature)) return notFound("cause", signature);
  const { stage, category, pattern } = site.causes[signature];
  const group = report.groupsBySignature.get(signature);
  const jobs = new Set(group?.jobs.map((job) => site.jobs[job]));
  const results = report.results.filter((result) => jobs.has(result.job));
  const lines = report.trends
    .filter((trend) => trend.causes[signature])
    .map(({ label, runs, causes }) => {
      const point = (count = 0) => ({ value: count, text: counted(count, "job") });
      return { label, points: new Map(runs.map((run) => [site.runs[run], point(causes[signature][run])])) };
    });
  const columns = [
    modelColumn((row) => row.job.model),
    { title: "job", text: (row) => row.job.label },
    { title: "run", text: (row) => row.run.name, cell: (row) => runLink(row.run.name) },
    { title: "message", text: (row) => row.message ?? "", cell: (row) => messageCell(row.message), style: "prose" },
  ];
  const summary = group && [
    facts([
      ["Fails", `${counted(results.length, "job")} of ${counted(group.models, "model")}, ${figure(group.new_jobs)} new`],
      ["A fix unblocks", counted(group.unblocks, "model")],
      ["First seen", runLink(group.first_seen)],
      ["Known", group.known && spaced([group.quiet ? "yes" : "yes, but back", outsideLink(group.known.url), group.known.note], ", ")],
      ...group.expected.map(([model, reason]) => ["Expected", [link("model", model), `: ${reason}`]]),
    ]),
    html("h3", {}, "Reproduce"),
    command(group.reproduce),
    html("h3", {}, "Example"),
    html("pre", {}, group.example),
    logOf(group),
  ];
  return page(
    pattern,
    { notes: [`Stage ${stage}, category ${category}, signature ${signature}.`] },
    html(
      "div",
      { class: "charts" },
      card("Now", summary ?? html("p", {}, "No job of this report fails this way.")),
      card("Jobs that fail this way", chart(lines, { format: figure, whole: true })),
    ),
    group && card("Jobs", table("jobs", columns, results)),
  );
}

function tally(run) {
  return Object.entries(run.statuses).map(([status, count]) => span(statusTone(status), `${figure(count)} ${status}`));
}

function runs() {
  const columns = [
    { title: "run", text: (run) => run.name, cell: (run) => runLink(run.name), style: "name" },
    { title: "started (UTC)", text: moment },
    { title: "branch", text: (run) => run.branch ?? "" },
    { title: "commit", text: (run) => run.commit?.text ?? "", cell: (run) => commitLink(run.commit) },
    { title: "set-ups", text: (run) => run.places.join(", ") },
    { title: "rerun of", text: (run) => run.rerun_of ?? "", cell: (run) => runLink(run.rerun_of) },
    { title: "results", text: (run) => tally(run).map((each) => each.textContent).join(", "), cell: (run) => spaced(tally(run), ", ") },
  ];
  return page("Runs", { notes: [site.remark] }, html("section", {}, table("runs", columns, site.runs.toReversed())));
}

async function run(branch, report, name) {
  const run = site.runsByName.get(name);
  if (!run) return notFound("run", name);
  const own = site.branches.find((each) => each.name === run.branch);
  if (own) report = await loadReport(own);
  const results = resultsOf(await load(run.part), (_, each) => each === run);
  const alike = site.runs.filter((each) => each.branch === run.branch && each.places.some((place) => run.places.includes(place)));
  const neighbour = (step) => runLink(alike[alike.indexOf(run) + step]?.name);
  const about = facts([
    ["Started", `${moment(run)} UTC`],
    ["Commit", run.commit && [commitLink(run.commit), run.dirty && " with uncommitted changes"]],
    ["Branch", run.branch],
    ["Rerun of", runLink(run.rerun_of)],
    ["Set-ups", run.places.join(", ")],
    ["Results", spaced(tally(run), ", ")],
    ["Previous", neighbour(-1)],
    ["Next", neighbour(1)],
  ]);
  const bySignature = Map.groupBy(results.flatMap((result) => result.signatures ?? []), (each) => each);
  const rows = [...bySignature].map(([signature, each]) => ({ signature, jobs: each.length })).sort((a, b) => b.jobs - a.jobs);
  const columns = [...FINDING_COLUMNS.causes.slice(0, 4), numberColumn("jobs", (row) => row.jobs)];
  return page(
    `Run ${name}`,
    { notes: [run.abridged && "This file has only those results of the run that are still a job's latest."] },
    html("div", { class: "charts" }, card("About", about), categoriesCard(results)),
    findingCards(report, (finding) => finding.run === name),
    rows.length > 0 && card("Causes of failure", table("causes", columns, rows, { page: 10, searchable: rows.length > 10 })),
    card("Models", modelsTable(results, report, { findings: false })),
  );
}

async function model(branch, report, name) {
  const entry = site.modelsByName.get(name);
  if (!entry) return notFound("model", name);
  // A branch has few runs of its own, so the main branch is drawn beside it.
  const shown = (job, run) => job.model === name && [branch.name, site.main].includes(run.branch);
  const results = entry.part ? resultsOf(await load(entry.part), shown).sort((a, b) => a.run.order - b.run.order) : [];
  const current = report.results.filter(({ job }) => job.model === name);
  const status = (row) => [row.status, row.replaced && "new model file or shapes"].filter(Boolean).join(", ");
  const columns = [
    { title: "run", text: (row) => row.run.name, cell: (row) => runLink(row.run.name), style: "name" },
    { title: "started (UTC)", text: (row) => moment(row.run) },
    branch.name !== site.main && { title: "branch", text: (row) => row.run.branch },
    { title: "commit", text: (row) => row.run.commit?.text ?? "", cell: (row) => commitLink(row.run.commit) },
    { title: "job", text: (row) => row.job.label },
    { title: "status", text: status, cell: (row) => span(statusTone(row.status), status(row)) },
    ...site.headline.map((metric) => metricColumn(metric, (row) => row)),
    { title: "message", text: (row) => row.message ?? "", cell: (row) => messageCell(row.message), style: "prose" },
  ];
  return page(
    name,
    { notes: [!current.length && "This report has no result of it.", site.remark] },
    findingCards(report, (finding) => finding.job.model === name),
    kernelCards(report, name),
    current.length > 0 && latestCard(current, report),
    current.filter((result) => result.message).map(failureCard),
    html("div", { class: "plots" }, site.metrics.map((metric) => metricCard(metric, results, branch, report))),
    card("History", table("history", columns.filter(Boolean), results.toReversed(), { page: 20 })),
  );
}

function latestCard(results, report) {
  const columns = [
    { title: "job", text: (row) => row.job.label, style: "name" },
    { title: "status", text: (row) => statusWords(row, report).join(" "), cell: (row) => statusCell(row, report) },
    { title: "run", text: (row) => row.run.name, cell: (row) => runLink(row.run.name) },
    { title: "commit", text: (row) => row.run.commit?.text ?? "", cell: (row) => commitLink(row.run.commit) },
    ...site.headline.map((metric) => metricColumn(metric, (row) => row)),
  ];
  return card("Latest results", table("latest", columns, results, { searchable: false }));
}

function failureCard(result) {
  return card(
    [`${result.job.label}: `, span(statusTone(result.status), result.status), result.stage && ` in stage ${result.stage}`],
    result.signatures && html("p", {}, "Cause: ", causeLinks(result.signatures)),
    html("pre", { class: "message" }, result.message),
    result.reproduce && command(result.reproduce),
    logOf(result),
  );
}

// Nothing for a metric that was never measured, or was always zero.
function metricCard(metric, results, branch, report) {
  if (!results.some((result) => result.values[metric.column])) return null;
  const labelOf = ({ job, run }) => (run.branch === branch.name ? job.label : `${job.label} on ${run.branch}`);
  const lines = [...Map.groupBy(results, labelOf)].sort(([a], [b]) => collator.compare(b, a)).map(([label, each]) => {
    const point = (result) => {
      const remark = !PASSING.includes(result.status) && result.status;
      const text = [valueText(result, metric), remark].filter(Boolean).join(", ") || "not measured";
      return [result.run, { value: result.values[metric.column], failed: statusTone(result.status) === "bad", text }];
    };
    return { label, points: new Map(each.map(point)) };
  });
  const marks = new Map(results.filter((result) => result.replaced).map(({ run }) => [run, "new model file or shapes"]));
  for (const { job, kind, run, tag, change } of report.findings) {
    const applies = job.model === results[0].job.model && kind === metric.kind && site.runsByName.has(run);
    if (!applies) continue;
    const first = site.runsByName.get(run);
    marks.set(first, [marks.get(first), `${job.label} ${tag}: ${change}`].filter(Boolean).join("\n"));
  }
  const format = (value) => (value >= 1e5 && !metric.scientific ? COMPACT.format(value) : measurement(metric, value));
  return card(metric.title, chart(lines, { format, marks, logarithmic: metric.scientific }));
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
