// A table that sorts, searches and filters, and keeps its state in the address.
//
// A column has a `title` and `text(row)`, which is what the search reads. It may have `cell(row)`
// where the cell is more than that text, `sort(row)` where the order is not that of the text, a
// `style`, and a `key` for the address where titles repeat.

const collator = new Intl.Collator("en", { numeric: true });

// `filters` maps a name to { title, keeps }, and `hidden(row)` is further text to search.
// Only `page` rows are drawn at first, so that a table of thousands answers each key at once.
function table(id, columns, rows, { filters = {}, hidden = () => "", page = 100, searchable = true } = {}) {
  const state = (key) => address.get(`${id}.${key}`);
  const keyOf = (column) => column.key ?? column.title;
  const change = (key, value, options) => {
    address.set(`${id}.${key}`, value, options);
    draw();
  };

  const texts = new Map();
  function searchText(row) {
    if (!texts.has(row)) {
      texts.set(row, [...columns.map((column) => column.text(row)), hidden(row)].join(" ").toLowerCase());
    }
    return texts.get(row);
  }

  function chosenRows() {
    const words = state("search").toLowerCase().split(/\s+/).filter(Boolean);
    const keeps = filters[state("show")]?.keeps ?? (() => true);
    const kept = rows.filter((row) => keeps(row) && words.every((word) => searchText(row).includes(word)));
    const column = columns.find((each) => keyOf(each) === state("sort").replace(/^-/, ""));
    return column ? sorted(kept, column.sort ?? column.text, state("sort").startsWith("-") ? -1 : 1) : kept;
  }

  function drawRow(row) {
    const cell = (column) => {
      const attributes = { class: column.style, "data-title": column.title };
      return html("td", attributes, (column.cell ?? column.text)(row));
    };
    return html("tr", {}, columns.map(cell));
  }

  function draw() {
    const chosen = chosenRows();
    const limit = Math.max(Number(state("rows")) || 0, page);
    body.replaceChildren(...chosen.slice(0, limit).map(drawRow));
    count.textContent = `${figure(chosen.length)} of ${figure(rows.length)}`;
    const more = () => change("rows", limit + 5 * page, { replace: true });
    footer.replaceChildren();
    if (chosen.length > limit) {
      const button = html("button", { onclick: more }, "Show more");
      footer.append(`These are the first ${figure(limit)} of ${figure(chosen.length)}. `, button);
    }
    headers.forEach((header, index) => {
      const key = keyOf(columns[index]);
      header.ariaSort = { [key]: "ascending", [`-${key}`]: "descending" }[state("sort")] ?? null;
    });
  }

  const headers = columns.map((column) => {
    const key = keyOf(column);
    const onclick = () => change("sort", state("sort") === key ? `-${key}` : key);
    return html("th", { class: column.style, scope: "col" }, html("button", { onclick }, column.title));
  });
  const [body, footer] = [html("tbody", {}), html("p", { class: "more" })];
  const count = html("span", { class: "count faint", "aria-live": "polite" });
  const search = html("input", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Search",
    value: state("search"),
    // A search is one step for the Back button, however many keys it takes.
    oninput: () => change("search", search.value, { replace: Boolean(state("search") && search.value) }),
  });
  const options = Object.entries({ "": { title: "All" }, ...filters }).map(([value, { title }]) => {
    return new Option(title, value, false, value === state("show"));
  });
  const show = html("select", { "aria-label": "Show", onchange: () => change("show", show.value) }, options);
  draw();
  return html(
    "div",
    { id },
    searchable && html("div", { class: "controls" }, search, options.length > 1 && show, count),
    html("table", { class: "rows" }, html("thead", {}, html("tr", {}, headers)), body),
    footer,
  );
}

// Rows without a value go last in either direction.
function sorted(rows, valueOf, direction) {
  const absent = (value) => value === null || value === undefined || value === "";
  const compare = ([a], [b]) => {
    if (absent(a) || absent(b)) return absent(a) - absent(b);
    return direction * (typeof a === "number" && typeof b === "number" ? (a > b) - (a < b) : collator.compare(a, b));
  };
  return rows.map((row) => [valueOf(row), row]).sort(compare).map(([, row]) => row);
}

function numberColumn(title, sort) {
  return { title, sort, text: (row) => figure(sort(row)), style: "number" };
}
