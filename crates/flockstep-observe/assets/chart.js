// Curves over steps. A point is [first step, last step, mean, least, most].

const MARGIN = { right: 18, top: 12, bottom: 24 };
/** A curve with more points is drawn as a moving mean, over a band that has every extreme. */
const SMOOTH_FROM = 100;
/** How each kind of mark looks: its tone, and its outline at a place between a chart's top and floor. */
const MARKS = {
  fault: ["red", at => `M${at - 4} 2h8l-4 7z`],
  patch: ["violet", at => `M${at} 1l4.5 4.5l-4.5 4.5l-4.5 -4.5z`],
  checkpoint: ["green", (at, floor) => `M${at - 4} ${floor + 8}h8l-4 -7z`],
};
const ruler = document.createElement("canvas").getContext("2d");

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function movingMean(points) {
  const reach = Math.floor(points.length / SMOOTH_FROM);
  return points.map((_, at) => {
    const near = Math.min(reach, at, points.length - 1);
    const around = points.slice(at - near, at + near + 1);
    return sum(around.map(point => point[2])) / around.length;
  });
}

/**
 * Draws `series`, each `{name, tone, style, points, gaps}`, up to the step `last`. `marks` are
 * `{kind, step, text}`. A chart of `rates` starts at 0, and shows no extremes.
 */
function chart(box, series, { last, marks, log = false, rates = false }) {
  const isValid = point => point.every(Number.isFinite) && (!log || point[3] > 0);
  const flat = point => (rates ? [...point.slice(0, 3), point[2], point[2]] : point);
  series = series.map(one => ({ gaps: [], style: "", ...one, points: one.points.filter(isValid).map(flat) }));
  series = series.filter(one => one.points.length || one.gaps.length);
  box.point = null;
  if (!series.length) return box.replaceChildren(element("p", "empty", "Nothing to draw yet"));

  const frame = frameFor(box, series.flatMap(one => one.points), last, { log, fromZero: rates });
  marks = marks.filter(mark => mark.step <= frame.last);
  const svg = shape("svg", { role: "img", "aria-label": series.map(one => one.name).join(", ") });
  const [cursor, tip] = [shape("path", { class: "cursor" }), element("div", "tip")];
  svg.append(...grid(frame), ...markShapes(frame, marks), ...series.flatMap(one => curveShapes(frame, one)), cursor);
  box.replaceChildren(svg, tip);
  box.point = at => {
    [box.pointedAt, tip.hidden] = [at, at === undefined];
    if (tip.hidden) return cursor.removeAttribute("d");
    const found = series.map(one => nearest(frame, one, at, rates));
    const near = marks.filter(mark => Math.abs(frame.x(mark.step) - at) < 8).slice(-3);
    const lines = found.filter(it => it.isNear).map(it => it.line);
    tip.replaceChildren(...lines, ...near.map(mark => element("div", `key ${MARKS[mark.kind][0]}`, mark.text)));
    const closest = found.reduce((a, b) => (Math.abs(b.at - at) < Math.abs(a.at - at) ? b : a));
    if (!lines.length) tip.prepend(closest.line);
    cursor.setAttribute("d", `M${closest.at} ${MARGIN.top}V${frame.floor}`);
    const left = at < frame.width / 2 ? at + 14 : at - 14 - tip.offsetWidth;
    tip.style.left = `${Math.max(0, Math.min(left, frame.width - tip.offsetWidth))}px`;
  };
  box.point(box.pointedAt);
}

/** Where steps and values lie in `box`. The left margin is as wide as its labels. */
function frameFor(box, points, last, scale) {
  const [width, height] = [box.clientWidth, box.clientHeight];
  const floor = height - MARGIN.bottom;
  const extreme = (pick, column) => (points.length ? pick(...points.map(point => point[column])) : 1);
  const vertical = axis(extreme(Math.min, 3), extreme(Math.max, 4), Math.max(height / 55, 3.5), scale);
  ruler.font = `11px ${getComputedStyle(box).fontFamily}`;
  // Digits are drawn equally wide, which a canvas does not know.
  const widths = vertical.labels.map(label => ruler.measureText(label.replace(/\d/g, "0")).width);
  const left = Math.max(22, ...widths) * 1.08 + 9;
  last = Math.max(last, extreme(Math.max, 1), 1);
  const x = step => left + ((width - left - MARGIN.right) * step) / last;
  const y = value => floor - (floor - MARGIN.top) * vertical.share(value);
  const levels = points.length ? vertical.levels : [];
  return { width, height, floor, last, levels, labels: vertical.labels, x, y, middle: point => x((point[0] + point[1]) / 2) };
}

function grid({ height, last, levels, labels, x, y }) {
  const rules = levels.flatMap((level, index) => {
    const at = Math.round(y(level)) + 0.5;
    const label = shape("text", { class: "level", x: x(0) - 7, y: at + 4, "text-anchor": "end" }, labels[index]);
    return [shape("path", { class: "rule", d: `M${x(0)} ${at}H${x(last)}` }), label];
  });
  const steps = ticks(0, last, (x(last) - x(0)) / 90, 1);
  return [...rules, ...steps.map(step => shape("text", { x: x(step), y: height - 3, "text-anchor": "middle" }, rate(step)))];
}

function markShapes({ floor, x }, marks) {
  return Object.entries(MARKS).flatMap(([kind, [tone, outline]]) => {
    const places = new Set(marks.filter(mark => mark.kind === kind).map(mark => Math.round(x(mark.step)) + 0.5));
    // Many lines would hide the curves.
    const hasLines = kind !== "checkpoint" && places.size <= 12;
    return [...places].flatMap(at => [
      ...(hasLines ? [shape("path", { class: `drop ${tone}`, d: `M${at} ${MARGIN.top}V${floor}` })] : []),
      shape("path", { class: `dot ${tone} ${kind}`, d: outline(at, floor) }),
    ]);
  });
}

function curveShapes({ floor, x, y, middle }, { tone, style, points, gaps }) {
  const shapes = gaps.flatMap(({ first, last, value }) => [
    shape("rect", { class: "gap", x: x(first) - 2, y: MARGIN.top, width: x(last) - x(first) + 4, height: floor - MARGIN.top }),
    ...(last === gaps.at(-1).last ? [shape("text", { class: "alarm", x: x(last) - 4, y: MARGIN.top + 12, "text-anchor": "end" }, value)] : []),
  ]);
  if (!points.length) return shapes;
  const line = values => values.map((it, at) => `${middle(points[at]).toFixed(1)} ${y(it).toFixed(1)}`);
  const edge = column => line(points.map(point => point[column]));
  const dots = points.length <= (style === "lost" ? 1 : 40) ? points : [];
  return [
    ...shapes,
    shape("path", { class: `band ${tone}`, d: `M${[...edge(4), ...edge(3).reverse()].join("L")}Z` }),
    shape("path", { class: `curve ${tone} ${style}`, d: `M${line(movingMean(points)).join("L")}` }),
    ...dots.map(point => shape("circle", { class: `dot ${tone}`, cx: middle(point), cy: y(point[2]), r: 2.5 })),
  ];
}

/** The value of one series that lies nearest to the place `at`, as a line of the tip. */
function nearest({ x, middle }, { name, tone, points, gaps }, at, rates) {
  const all = [...points, ...gaps.map(({ first, last, value }) => [first, last, value, value, value])];
  const distance = point => Math.max(x(point[0]) - at, at - x(point[1]), 0);
  const point = all.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const [first, last, mean, least, most] = point;
  const words = value => (rates ? rate(value) : number(value, 7));
  const steps = first === last ? `step ${whole(first)}` : `steps ${whole(first)}–${whole(last)}`;
  const range = least === most ? "" : `, from ${words(least)} to ${words(most)}`;
  const line = element("div", `key ${tone}`, `${name} ${words(mean)}`, element("div", "dim", steps + range));
  const isNear = all.some(it => x(it[0]) - 20 <= at) && all.some(it => at <= x(it[1]) + 20);
  return { at: middle(point), line, isNear };
}

// A mouse shows values for as long as it is over a chart. A finger shows them until it taps elsewhere.
for (const type of ["pointerdown", "pointermove", "pointerleave"]) {
  document.documentElement.addEventListener(type, event => {
    if (type === "pointerleave" && event.pointerType !== "mouse") return;
    for (const box of document.querySelectorAll(".chart")) {
      const { left, top, right, bottom } = box.getBoundingClientRect();
      const [x, y] = [event.clientX, event.clientY];
      const isOver = type !== "pointerleave" && left <= x && x <= right && top <= y && y <= bottom;
      box.point?.(isOver ? x - left : undefined);
    }
  });
}
