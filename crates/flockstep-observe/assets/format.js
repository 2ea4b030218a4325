// Figures in words.
"use strict";

const NONE = "–";
const sum = values => values.reduce((all, value) => all + value, 0);
const whole = value => Math.round(value).toLocaleString("en-US");
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const percent = share => (Number.isFinite(share) ? `${+(100 * share).toPrecision(share < 0.995 ? 2 : 3)}%` : NONE);
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const rate = value => (Number.isFinite(value) ? compact.format(value) : NONE);
const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** The run sends a value that is not finite as text: "NaN", "inf" or "-inf". */
const isNotFinite = value => typeof value === "string";

function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  const size = count / 1024 ** power;
  return `${size < 100 ? +size.toPrecision(3) : whole(size)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A loss or a metric, to so many `digits`. No digit before the point is rounded away. */
function number(value, digits = 4) {
  if (!Number.isFinite(value)) return isNotFinite(value) ? value : NONE;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return (+value.toPrecision(digits)).toExponential();
  const maximumSignificantDigits = Math.max(digits, whole(size).replaceAll(",", "").length + 1);
  return (value + 0).toLocaleString("en-US", { maximumSignificantDigits });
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

const TODAY = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const ANY_DAY = new Intl.DateTimeFormat("en-GB", { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

/** A time in `run`. A report may be read on any day, so it always has the date. */
function clock(time, run) {
  const date = new Date(time * 1e3);
  if (time == null || Number.isNaN(+date)) return NONE;
  return (run.live?.now - time < 12 * 3600 ? TODAY : ANY_DAY).format(date);
}
