// The site's index, and the parts that views load when they need them.

const site = JSON.parse(document.getElementById("data").textContent);
site.runs.forEach((run, order) => (run.order = order));
site.runsByName = new Map(site.runs.map((run) => [run.name, run]));
site.modelsByName = new Map(site.models.map((model) => [model.name, model]));
site.jobs = site.jobs.map(([model, setup]) => ({ model: site.models[model].name, ...site.setups[setup] }));
site.headline = site.metrics.filter((metric) => metric.headline);

const parts = new Map();
const arrived = new Map();

// Each file in data/ is a call of this function. A script loads from a folder on disk as well as
// from a server, which `fetch` does not.
window.receive = (name, part) => arrived.set(name, part);

function load(name) {
  if (!parts.has(name)) {
    const embedded = document.getElementById(name);
    parts.set(name, embedded ? JSON.parse(embedded.textContent) : loadFile(name));
  }
  return parts.get(name);
}

function loadFile(name) {
  return new Promise((resolve, reject) => {
    const src = `data/${name}.js`;
    const onerror = () => {
      parts.delete(name);
      reject(new Error(`Cannot load ${src}. If the site has been published again, reload the page.`));
    };
    document.head.append(html("script", { src, onerror, onload: () => resolve(arrived.get(name)) }));
  });
}

// Turns a table of columns into an object for each result, keeping those that `wanted` accepts.
function resultsOf(table, wanted = () => true) {
  const results = [];
  const measured = Object.entries(table.values);
  table.jobs.forEach((jobNumber, row) => {
    const [job, run] = [site.jobs[jobNumber], site.runs[table.runs[row]]];
    if (!wanted(job, run)) return;
    const values = Object.fromEntries(measured.map(([column, all]) => [column, all[row]]));
    results.push({ job, run, values, ...table.outcomes[table.outcome[row]] });
  });
  return results;
}

// What `farm report` says of a branch, with each finding attached to its job's result.
async function loadReport(branch) {
  const report = await load(branch.part);
  if (report.results) return report;
  report.groups = report.sections.flatMap((section) => (section.kind === "causes" ? section.rows : []));
  report.groupsBySignature = new Map(report.groups.map((group) => [group.signature, group]));
  report.findings = [];
  for (const section of report.sections.filter(({ kind }) => kind === "changes" || kind === "notices")) {
    for (const row of section.rows) {
      report.findings.push(Object.assign(row, { job: site.jobs[row.job], section }));
    }
  }
  const findingsOf = Map.groupBy(report.findings, (finding) => finding.job);
  report.results = resultsOf(report.current).map((result, row) => ({
    ...result,
    ...report.states[row],
    findings: findingsOf.get(result.job) ?? [],
  }));
  return report;
}
