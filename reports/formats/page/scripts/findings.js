// The sections of a report, as tables whose rows lead to their models, runs, commits and causes.

function commitsCell({ commits }) {
  if (!commits.range) return commits.text;
  const [before, after] = commits.range.map(commitLink);
  return [before, "..", html("wbr", {}), after, commits.url && [" ", outsideLink(commits.url, "diff")]];
}

const FINDING_COLUMNS = {
  changes: [
    modelColumn((row) => row.job.model),
    { title: "job", text: (row) => row.job.label },
    { title: "kind", text: (row) => row.kind },
    { title: "change", text: (row) => row.change, sort: (row) => row.ratio },
    { title: "first run", text: (row) => row.run, cell: (row) => runLink(row.run) },
    { title: "commits", text: (row) => row.commits.text, cell: commitsCell },
    { title: "confidence", text: (row) => row.confidence },
    {
      title: "detail",
      text: (row) => row.detail,
      cell: (row) => [
        row.signatures.length ? link("cause", row.signatures[0], firstLine(row.detail) || "cause") : row.detail,
        row.kernels.length > 0 && address.get("view") !== "model" && [" ", link("model", row.job.model, "Kernels")],
        row.commands.length > 0 && html("details", {}, html("summary", {}, "Reproduce"), row.commands.map(command)),
      ],
      style: "prose",
    },
  ],
  notices: [
    modelColumn((row) => row.job.model),
    { title: "job", text: (row) => row.job.label },
    { title: "status", text: (row) => row.status },
    { title: "detail", text: (row) => row.detail, cell: (row) => messageCell(row.detail), style: "prose" },
  ],
  causes: [
    {
      title: "cause",
      text: (row) => site.causes[row.signature].pattern,
      cell: (row) => causeLinks([row.signature]),
      style: "prose name",
    },
    { title: "signature", text: (row) => row.signature, style: "commit" },
    { title: "stage", text: (row) => site.causes[row.signature].stage },
    { title: "category", text: (row) => site.causes[row.signature].category },
    numberColumn("models", (row) => row.models),
    numberColumn("new jobs", (row) => row.new_jobs),
    numberColumn("a fix unblocks", (row) => row.unblocks),
    { title: "first seen", text: (row) => row.first_seen, cell: (row) => runLink(row.first_seen) },
    { title: "known", text: knownText, cell: (row) => outsideLink(row.known?.url, knownText(row)) },
  ],
};

function knownText({ known, expected, quiet }) {
  if (known) return quiet ? "known" : "known, but back";
  return expected.length ? `expected of ${counted(expected.length, "model")}` : "";
}

function sectionTable(section, rows = section.rows, options = {}) {
  const columns = FINDING_COLUMNS[section.kind] ?? textColumns(section.header);
  return table(section.id, columns, rows, { searchable: rows.length > 10, ...options });
}

// For rows that are lists of text. The last two cells are the long ones.
function textColumns(header) {
  return header.map((title, index) => {
    const text = (row) => row[index];
    const sort = (row) => (/^[-+]?[\d.,]+$/.test(text(row)) ? Number(text(row).replaceAll(",", "")) : text(row));
    return { title, text, sort, style: index >= header.length - 2 && "prose" };
  });
}

function kernelCards(report, model) {
  const explained = report.findings.filter((finding) => finding.job.model === model && finding.kernels?.length);
  return explained.map(({ job, change, kernels }, index) => {
    const options = { page: 10, searchable: kernels.length > 10 };
    return card(`Kernels of ${job.label}: ${change}`, table(`kernels-${index}`, textColumns(report.kernel_header), kernels, options));
  });
}

function logOf({ log }) {
  return log && html("details", {}, html("summary", {}, "Log"), html("pre", { class: "log" }, log));
}

// Regressions start open and the others closed, unless the address says otherwise.
function foldingSection(section) {
  const key = `${section.id}.open`;
  const usual = section.tone === "bad";
  const open = address.get(key) ? address.get(key) === "yes" : usual;
  const ontoggle = () => {
    const state = node.open === usual ? "" : node.open ? "yes" : "no";
    if (node.isConnected && state !== address.get(key)) address.set(key, state, { replace: true });
  };
  const heading = html("summary", {}, html("h2", { class: section.tone }, section.title));
  const notes = section.notes.map((note) => html("p", {}, note));
  const node = html("details", { class: "card", open, ontoggle }, heading, notes, sectionTable(section));
  return node;
}

// The findings that `wanted` accepts, under the headings that the report gives them.
function findingCards(report, wanted) {
  return [...Map.groupBy(report.findings.filter(wanted), (finding) => finding.section)].map(([section, rows]) => {
    return card(span(section.tone, section.title.replace(/ \([\d,]+\)$/, "")), sectionTable(section, rows));
  });
}
