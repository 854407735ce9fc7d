// Charts over time, drawn by uPlot. Drag to zoom, and click a point to open its run.

// These and the grey of the axes can be read on both the light and the dark background.
const COLOURS = ["#3b7ddd", "#e07b1a", "#1fa187", "#a862d1", "#b39b00", "#e0609e", "#22a5c9", "#8c7b6b"];
const [FAILED, AXIS, GRID] = ["#e5484d", "#7f8999", "#7f899930"];
const DRAG_PIXELS = 5; // A shorter drag is a click.
const charts = []; // Those of the present view. The next view destroys them.

// Each line is { label, points }, and `points` maps a run to { value, text, failed }.
// `marks` maps a run to a remark, and gets a vertical rule there.
function chart(lines, { format, height = 190, logarithmic = false, ceiling = Infinity, whole = false, marks = new Map() }) {
  const runs = [...new Set(lines.flatMap((line) => [...line.points.keys()]))].sort((a, b) => a.order - b.order);
  if (!runs.length) return html("p", {}, "No results.");
  const place = (value) => (logarithmic ? (value > 0 ? Math.log10(value) : null) : value);
  const values = lines.map((line) => runs.map((run) => place(line.points.get(run)?.value ?? null)));
  const failures = runs.map((run) => (lines.some((line) => line.points.get(run)?.failed) ? 0 : null));
  const anyFailed = failures.includes(0);

  const series = lines.map(({ label }, index) => {
    const stroke = COLOURS[index % COLOURS.length];
    // Every second line is dashed, or it would hide an equal one.
    return { label, stroke, width: 1.5, dash: index % 2 ? [6, 4] : [], spanGaps: true, points: { size: 5, fill: stroke } };
  });
  const failedPoints = { show: true, size: 7, fill: FAILED };
  if (anyFailed) series.push({ label: "failed", scale: "failed", stroke: FAILED, paths: () => null, points: failedPoints });

  const axis = { stroke: AXIS, grid: { stroke: GRID, width: 1 }, ticks: { show: false }, font: "11px system-ui" };
  const tickLabels = (_, ticks) => ticks.map((tick) => format(logarithmic ? 10 ** tick : tick));
  const steps = whole || logarithmic ? { incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 5e3, 1e4, 1e5] } : {};
  const tip = html("div", { class: "tip", hidden: true });
  const options = {
    width: 300,
    height,
    tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), "Etc/UTC"),
    series: [{}, ...series],
    scales: {
      x: { range: (_, first, last) => (first < last && runs.length > 1 ? [first, last] : [first - 86400, first + 86400]) },
      y: { range: (_, least, most) => valueRange(least, most, { logarithmic, ceiling, whole }) },
      failed: { range: [-0.03, 1] },
    },
    axes: [
      { ...axis, size: 26, space: 80, values: TIME_LABELS },
      { ...axis, size: 62, values: tickLabels, ...steps },
    ],
    legend: { live: false },
    cursor: { y: false, drag: { dist: DRAG_PIXELS, click: () => {} } },
    hooks: {
      setCursor: [(plot) => showTip(plot, tip, runs[plot.cursor.idx], lines, marks)],
      drawAxes: [(plot) => drawMarks(plot, marks)],
    },
  };
  const holder = html("div", { class: "chart" });
  const plot = new uPlot(options, [runs.map((run) => run.started), ...values, ...(anyFailed ? [failures] : [])], holder);
  plot.over.append(tip);
  let pressedAt = 0;
  plot.over.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
  plot.over.addEventListener("click", (event) => {
    const run = Math.abs(event.clientX - pressedAt) < DRAG_PIXELS && runs[plot.cursor.idx];
    if (run) location.hash = address.of("run", run.name);
  });
  const zoomOut = () => plot.setScale("x", { min: runs[0].started, max: runs.at(-1).started });
  const reset = html("button", { class: "reset", hidden: true, onclick: zoomOut }, "Reset zoom");
  plot.hooks.setScale = [() => (reset.hidden = plot.scales.x.min <= runs[0].started && plot.scales.x.max >= runs.at(-1).started)];
  holder.append(reset);
  const observer = new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height }));
  observer.observe(holder);
  charts.push({ plot, observer });
  return holder;
}

// For ticks that are at least so many seconds apart, the form of their labels.
const TIME_LABELS = [
  [28 * 86400, "{MMM} {YYYY}"],
  [86400, "{D} {MMM}"],
  [60, "{D} {MMM} {HH}:{mm}"],
  [0, "{HH}:{mm}:{ss}"],
];

// Wide enough that the noise of a calm series does not fill the height.
function valueRange(least, most, { logarithmic, ceiling, whole }) {
  if (least === null) return [0, 1];
  if (logarithmic) return [Math.floor(least - 0.05), Math.ceil(most + 0.05)];
  if (whole) return [0, most * 1.1 + 1];
  const margin = Math.max((most - least) * 0.12, most * 0.03) || 1;
  return [Math.max(least - margin, 0), Math.min(most + margin, ceiling)];
}

function showTip(plot, tip, run, lines, marks) {
  tip.hidden = !run;
  if (!run) return;
  // Another engine's run of the same night may be too close to point at, so it is listed too.
  const distance = (other) => Math.abs(plot.valToPos(other.started, "x") - plot.valToPos(run.started, "x"));
  const rows = lines.map(({ label, points }, index) => {
    const near = points.has(run) ? run : [...points.keys()].sort((a, b) => distance(a) - distance(b))[0];
    const key = span("", "\u25cf ");
    key.style.color = COLOURS[index % COLOURS.length];
    const text = `${label}: ${points.get(near).text}${near === run ? "" : ` (${near.name})`}`;
    return distance(near) < 8 && html("div", {}, key, text);
  });
  const when = html("div", { class: "faint" }, spaced([`${moment(run)} UTC`, run.commit?.text], ", "));
  tip.replaceChildren(html("div", {}, html("b", {}, run.name), when, rows, html("div", { class: "doubtful" }, marks.get(run))));
  const [left, room] = [plot.cursor.left, plot.over.clientWidth];
  tip.style.left = `${left < room / 2 ? Math.min(left + 12, room - tip.offsetWidth) : Math.max(left - 12 - tip.offsetWidth, -60)}px`;
}

function drawMarks(plot, marks) {
  const { left, top, width, height } = plot.bbox;
  plot.ctx.save();
  plot.ctx.fillStyle = `${AXIS}90`;
  for (const run of marks.keys()) {
    const x = plot.valToPos(run.started, "x", true);
    if (x >= left && x <= left + width) plot.ctx.fillRect(x - 1, top, 2, height);
  }
  plot.ctx.restore();
}
