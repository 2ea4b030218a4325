// Curves over steps. A point is [first step, last step, mean, least, most].
"use strict";

const MARGIN = { left: 46, right: 14, top: 10, bottom: 22 };
/** A curve with more points is drawn as a moving mean, over a band that has every extreme. */
const SMOOTH_FROM = 100;

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

/** About `count` round values from `low` to `high`, at least `least` apart. */
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find(factor => factor * power >= rough * 0.8);
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap) - first + 1;
  return Array.from({ length: Math.min(length, 20) }, (_, index) => (first + index) * gap);
}

function movingMean(points) {
  const reach = Math.floor(points.length / SMOOTH_FROM);
  return points.map((_, at) => {
    const near = Math.min(reach, at, points.length - 1);
    const around = points.slice(at - near, at + near + 1);
    return around.reduce((sum, point) => sum + point[2], 0) / around.length;
  });
}

/** Draws `series`, each `{name, tone, points}`, and marks the `faults` on them. */
function chart(box, series, { last, faults, log = false, rates = false }) {
  const valid = point => point.every(Number.isFinite) && (!log || point[3] > 0);
  series = series.map(one => ({ ...one, points: one.points.filter(valid) }));
  series = series.filter(one => one.points.length);
  box.onpointermove = box.onpointerleave = null;
  if (!series.length) return box.replaceChildren(element("p", "empty", "Nothing to draw yet"));

  const [width, height, words] = [box.clientWidth, box.clientHeight, rates ? rate : number];
  const [warp, floor] = [log ? Math.log10 : value => value, height - MARGIN.bottom];
  const all = series.flatMap(one => one.points);
  let low = rates ? 0 : warp(Math.min(...all.map(point => point[3])));
  let high = warp(Math.max(...all.map(point => point[rates ? 2 : 4])));
  const room = (high - low) * 0.05 || Math.abs(high) * 0.05 || 1;
  [low, high] = [rates ? 0 : low - room, high + room];
  last = Math.max(last, 1, ...all.map(point => point[1]));
  const span = width - MARGIN.left - MARGIN.right;
  const x = step => MARGIN.left + (span * step) / last;
  const y = value => floor - ((floor - MARGIN.top) * (warp(value) - low)) / (high - low);
  const middle = point => x((point[0] + point[1]) / 2);

  const svg = shape("svg", { role: "img", "aria-label": series.map(one => one.name).join(", ") });
  const count = Math.max(height / 55, 3.5);
  let levels = log ? ticks(10 ** low, 10 ** high, count) : ticks(low, high, count);
  if (log && high - low > 1) {
    const factors = high - low > 3 ? [1] : [1, 3];
    levels = ticks(low - 1, high, count, 1).flatMap(power => factors.map(it => it * 10 ** power));
  }
  for (const level of levels.filter(it => y(it) <= floor + 0.5 && y(it) >= MARGIN.top)) {
    const at = Math.round(y(level)) + 0.5;
    const label = words(level).replace(".00e", "e");
    svg.append(shape("path", { class: "rule", d: `M${x(0)} ${at}H${x(last)}` }));
    svg.append(shape("text", { x: x(0) - 7, y: at + 4, "text-anchor": "end" }, label));
  }
  for (const step of ticks(0, last, span / 110, 1)) {
    svg.append(shape("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, rate(step)));
  }
  for (const at of new Set(faults.map(fault => Math.round(x(Math.min(fault.step, last))) + 0.5))) {
    svg.append(shape("path", { class: "fault", d: `M${at} ${MARGIN.top}V${floor}` }));
    svg.append(shape("path", { class: "dot red", d: `M${at - 4} 2h8l-4 7z` }));
  }
  for (const { tone, points } of series) {
    const line = values => values.map((it, at) => `${middle(points[at]).toFixed(1)} ${y(it).toFixed(1)}`);
    const edge = column => line(points.map(point => point[rates ? 2 : column]));
    svg.append(shape("path", { class: `band ${tone}`, d: `M${[...edge(4), ...edge(3).reverse()].join("L")}Z` }));
    svg.append(shape("path", { class: `curve ${tone}`, d: `M${line(movingMean(points)).join("L")}` }));
    for (const point of points.length <= 40 ? points : []) {
      svg.append(shape("circle", { class: `dot ${tone}`, cx: middle(point), cy: y(point[2]), r: 2.5 }));
    }
  }

  const [cursor, tip] = [shape("path", { class: "cursor" }), element("div", "tip")];
  const point = at => {
    [box.pointedAt, tip.hidden] = [at, at === undefined];
    if (tip.hidden) return cursor.removeAttribute("d");
    const distance = it => Math.abs(middle(it) - at);
    const nearest = series.map(one => one.points.reduce((a, b) => (distance(b) < distance(a) ? b : a)));
    const lines = series.map(({ name, tone }, index) => {
      const [first, end, mean, least, most] = nearest[index];
      const steps = first === end ? `step ${whole(first)}` : `steps ${whole(first)}–${whole(end)}`;
      const range = least === most || rates ? "" : `, from ${words(least)} to ${words(most)}`;
      return element("div", `key ${tone}`, `${name} ${words(mean)}`, element("div", "dim", steps + range));
    });
    const near = faults.filter(fault => Math.abs(x(fault.step) - at) < 6).slice(-3);
    tip.replaceChildren(...lines, ...near.map(fault => element("div", "key red", fault.text)));
    cursor.setAttribute("d", `M${middle(nearest[0])} ${MARGIN.top}V${floor}`);
    [tip.style.left, tip.style.right] = at < width / 2 ? [`${at + 14}px`, ""] : ["", `${width - at + 14}px`];
  };
  svg.append(cursor);
  box.replaceChildren(svg, tip);
  box.onpointermove = event => point(event.clientX - box.getBoundingClientRect().left);
  box.onpointerleave = () => point(undefined);
  point(box.pointedAt);
}
