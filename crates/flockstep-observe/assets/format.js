// Figures in words, and elements. Text is only ever set as text.
"use strict";

const byId = id => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** `columns` are `[heading, class]`, and each row has a text or an element for each. */
function table(columns, rows, ifEmpty) {
  if (!rows.length) return element("p", "empty", ifEmpty);
  const row = (tag, cells) =>
    element("tr", "", ...cells.map((cell, at) => element(tag, columns[at][1], cell)));
  const head = row("th", columns.map(column => column[0]));
  return element("table", "", head, ...rows.map(cells => row("td", cells)));
}

const NONE = "–";
const whole = value => Math.round(value).toLocaleString("en-US");
const percent = share => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : NONE);
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const rate = value => (Number.isFinite(value) ? compact.format(value) : NONE);
const bytes = count => (count < 2 ** 30 ? `${whole(count / 2 ** 20)} MiB` : `${(count / 2 ** 30).toFixed(2)} GiB`);

function number(value) {
  if (!Number.isFinite(value)) return NONE;
  const size = Math.abs(value);
  if (size === 0) return "0";
  return size < 1e-3 || size >= 1e6 ? value.toExponential(2) : String(+value.toPrecision(4));
}

function duration(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  if (seconds < 1e-3) return `${Math.round(seconds * 1e6)} µs`;
  if (seconds < 1) return `${+(seconds * 1e3).toPrecision(3)} ms`;
  if (seconds < 60) return `${+seconds.toPrecision(2)} s`;
  const two = (size, unit, lesser, lesserUnit) =>
    `${Math.floor(seconds / size)}${unit} ${Math.floor((seconds % size) / lesser)}${lesserUnit}`;
  if (seconds < 3600) return two(60, "m", 1, "s");
  return seconds < 86400 ? two(3600, "h", 60, "m") : two(86400, "d", 3600, "h");
}

function clock(time, now) {
  const [date, isToday] = [new Date(time * 1e3), now - time < 12 * 3600];
  const more = isToday ? { second: "2-digit" } : { month: "short", day: "numeric" };
  return date.toLocaleString("en-GB", { hour: "2-digit", minute: "2-digit", ...more });
}
