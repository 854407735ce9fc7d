// Draws the view that the address names, at the start and whenever the address changes.

const VIEWS = { overview, models, causes, runs, model, cause, run };
const TABS = { overview: "Overview", models: "Models", causes: "Causes", runs: "Runs" };
let latestVisit = 0;
let shownPage = null;

function drawNavigation(view, branch) {
  const tabs = Object.entries(TABS).map(([name, title]) => {
    const current = name === view || name === `${view}s`;
    return html("a", { href: address.of(name, "", address.get("branch") && branch.name), "aria-current": current && "page" }, title);
  });
  const options = site.branches.map(({ name }) => new Option(name, name, false, name === branch.name));
  const onchange = () => (location.hash = address.of(view, address.get("name"), choice.value));
  const choice = html("select", { "aria-label": "Branch", onchange }, options);
  const branches = options.length > 1 ? [html("label", {}, span("", "Branch"), choice)] : [];
  document.querySelector("nav").replaceChildren(...tabs, ...branches);
}

async function visit() {
  const number = ++latestVisit;
  const view = Object.hasOwn(VIEWS, address.get("view")) ? address.get("view") : "overview";
  const asked = address.get("branch");
  const branch = asked ? site.branches.find(({ name }) => name === asked) : site.branches[0];
  const main = document.querySelector("main");
  main.ariaBusy = true;
  const earlierCharts = charts.splice(0);
  let drawn;
  try {
    drawn = branch ? await VIEWS[view](branch, await loadReport(branch), address.get("name")) : notFound("branch", asked);
  } catch (error) {
    drawn = page("This view cannot be shown", { tone: "bad", notes: [error.message] });
  }
  for (const { plot, observer } of earlierCharts) {
    observer.disconnect();
    plot.destroy();
  }
  if (number !== latestVisit) return; // The reader has gone on while this view was loading.
  drawNavigation(view, branch ?? { name: "" });
  document.title = drawn.title;
  main.replaceChildren(...drawn.nodes);
  main.ariaBusy = false;
  const thisPage = address.of(view, address.get("name"));
  if (shownPage && shownPage !== thisPage && !history.state?.visited) scrollTo(0, 0);
  history.replaceState({ visited: true }, ""); // Back and Forward restore the scroll position.
  shownPage = thisPage;
}

addEventListener("popstate", visit);
visit();
