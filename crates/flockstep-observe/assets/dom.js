// Elements. Text is only ever set as text.

const byId = id => document.getElementById(id);

const TONES = {
  blue: ["finished", "best"],
  violet: ["pinned"],
  red: ["failed", "left", "evicted", "silent", "suspect", "damaged", "doubted"],
  amber: ["waiting", "joining", "healing", "slow", "awaited", "writing", "local", "offline", "stalled"],
  grey: ["stopped", "unfinished", "dismissed", "abandoned", "interrupted"],
};
const toneOf = state => Object.keys(TONES).find(tone => TONES[tone].includes(state)) ?? "green";

/** Children that are `false`, `null` or empty are left out. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const dim = (...children) => element("span", "dim", ...children);
const key = (name, tone) => element("span", `key ${tone}`, name);
const pill = state => element("span", `pill ${toneOf(state)}`, state);

/** Names `node` for `fill`, which then follows it when its neighbours come and go. */
function keyed(name, node) {
  node.dataset.key = name;
  return node;
}

/**
 * Gives `box` these children, and changes only what differs. So what the user has selected, opened
 * or scrolled to stays while the page goes on. A chart draws its own contents.
 */
function fill(box, ...wanted) {
  const byKey = nodes => {
    let unnamed = 0;
    const all = new Map();
    for (const node of nodes) {
      const name = `${node.nodeName} ${node.dataset?.key ?? `#${unnamed++}`}`;
      all.set(all.has(name) ? `${name} ${all.size}` : name, node);
    }
    return all;
  };
  const [olds, news] = [byKey(box.childNodes), byKey(element("div", "", ...wanted).childNodes)];
  for (const [name, old] of olds) if (!news.has(name)) old.remove();
  let next = box.firstChild;
  for (const [name, node] of news) {
    const old = olds.get(name);
    if (old && !old.isEqualNode(node)) amend(old, node);
    if (old && old === next) next = next.nextSibling;
    else box.insertBefore(old ?? node, next);
  }
}

function amend(old, node) {
  if (old instanceof Text) return void (old.data = node.data);
  for (const name of ["className", "title", "ariaPressed"]) if (old[name] !== node[name]) old[name] = node[name];
  if (old.style.cssText !== node.style.cssText) old.style.cssText = node.style.cssText;
  if (!old.classList.contains("chart")) fill(old, ...node.childNodes);
}

/** `columns` are `[heading, class]`. A row is its key, and then a text or an element for each column. */
function table(columns, rows, ifEmpty) {
  if (!rows.length) return element("p", "empty", ifEmpty);
  const cell = (content, at) => {
    const made = element("td", columns[at][1], content);
    // A narrow page shows it in place of the head.
    made.dataset.label = columns[at][0];
    return keyed(columns[at][0], made);
  };
  const head = element("tr", "head", ...columns.map(([heading, className]) => element("th", className, heading)));
  return element("table", "", head, ...rows.map(([name, ...cells]) => keyed(name, element("tr", "", ...cells.map(cell)))));
}

/** A message in one line, with its error if it has one. */
const gist = ({ text, error }) => (error ? `${text}: ${error.split("\n")[0]}` : text);

/** The whole of a message that has more than that line. */
function detailOf({ error, detail }, open = false) {
  if (!detail) return null;
  const summary = element("summary", "", error ? "Traceback" : "In full");
  return Object.assign(element("details", "", summary, element("pre", "", detail)), { open });
}
