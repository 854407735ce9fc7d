// Elements, figures and links. Text from the data reaches the page only as text nodes.

function html(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value || value === 0) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function span(style, ...children) {
  return html("span", { class: style }, children);
}

function spaced(parts, separator = " ") {
  return parts.filter(Boolean).flatMap((part, index) => (index ? [separator, part] : [part]));
}

function card(title, ...children) {
  return html("section", {}, html("h2", {}, title), children);
}

// `pairs` are [name, value]. Those without a value are left out.
function facts(pairs) {
  const items = pairs.filter(([, value]) => value);
  return html("dl", {}, items.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

// One click selects the whole command.
function command(text) {
  return html("pre", { class: "command" }, text);
}

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

function figure(value) {
  return (Math.abs(value) >= 999.5 ? WHOLE : THREE_DIGITS).format(value);
}

function counted(count, noun) {
  return `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function measurement(metric, value) {
  if (metric.share) return `${(100 * value).toFixed(2)}%`;
  if (!metric.scientific) return figure(value);
  return value ? value.toExponential(1) : "0";
}

function day(run) {
  return new Date(run.started * 1000).toISOString().slice(0, 10);
}

function moment(run) {
  return new Date(run.started * 1000).toISOString().slice(0, 16).replace("T", " ");
}

function statusTone(status) {
  if (status === "pass" || status === "compiled") return "good";
  return status === "infra" || status === "bad_reference" ? "doubtful" : "bad";
}

// The address holds all of the page's state, as in #view=model&name=resnet50&branch=main.
const address = {
  read: () => new URLSearchParams(location.hash.slice(1)),

  get: (key) => address.read().get(key) ?? "",

  // Records the state of a control. `replace` adds no step for the Back button.
  set(key, value, { replace = false } = {}) {
    const state = address.read();
    if (value) state.set(key, value);
    else state.delete(key);
    history[replace ? "replaceState" : "pushState"](history.state, "", `#${state}`);
  },

  of(view, name, branch = address.get("branch")) {
    const entries = Object.entries({ view, name, branch }).filter(([, value]) => value);
    return `#${new URLSearchParams(entries)}`;
  },
};

function link(view, name, text = name) {
  return html("a", { href: address.of(view, name) }, text);
}

function outsideLink(url, text = url) {
  return /^https?:\/\//i.test(url ?? "") ? html("a", { href: url, rel: "noreferrer" }, text) : text;
}

function runLink(name) {
  return site.runsByName.has(name) ? link("run", name) : name;
}

function commitLink(commit) {
  return commit && span("commit", outsideLink(commit.url, commit.text));
}
