// Places boxes with dagre, one level at a time. An open box is laid out first, and then takes
// part in its parent's level as one large node.

const HEADER = 32;
const PADDING = 14;
const PORT_HEIGHT = 16;
const LABEL_HEIGHT = 14;
const SIGNS = { added: "+ ", removed: "− ", changed: "~ " };
const UNITS = { parameters: " params", flops: " FLOPs" };

// An estimate, so that the same picture comes out with and without a browser.
function textWidth(text, size) {
  let width = 0;
  for (const letter of text) {
    if (letter.codePointAt(0) > 0x2e7f) width += 1.05;
    else if ("iljtfr.,:' []()".includes(letter)) width += 0.38;
    else if ("mwMW×…←→".includes(letter)) width += 0.92;
    else width += letter >= "A" && letter <= "Z" ? 0.73 : 0.63;
  }
  return Math.ceil(width * size);
}

function clipped(text, length = 40) {
  const letters = [...text];
  if (letters.length <= length) return text;
  const half = Math.floor(length / 2);
  return `${letters.slice(0, half - 1).join("")}…${letters.slice(-half).join("")}`;
}

function subtitle(box, cost) {
  const isEnd = box.kind === "input" || box.kind === "output";
  const parts = isEnd ? [(box.dtypes || [])[0]] : [box.detail && clipped(box.detail)];
  const amount = box.costs && box.costs[cost];
  if (amount) parts.push(amount[1] + (UNITS[cost] || ""));
  if (box.bad) parts.push(box.bad.includes("nan") ? "NaN" : "inf");
  return parts.filter(Boolean).join(" · ");
}

// A sign goes with a comparison's colours, for those who cannot tell them apart.
function caption(box) {
  return (SIGNS[box.mark] || "") + clipped(box.label);
}

function titleWidth(box) {
  return textWidth(caption(box), 13) + (box.count ? textWidth(` ×${box.count}`, 13) + 4 : 0);
}

class Layouts {
  // `cost` is the one that the boxes' second lines give.
  constructor(levels, cost) {
    this.levels = levels;
    this.cost = cost;
    // Repeated blocks have the same layout, so dagre computes it once.
    this.answers = new Map();
  }

  closed(id) {
    const box = this.levels.boxes[id];
    const second = subtitle(box, this.cost);
    const text = Math.max(titleWidth(box), textWidth(second, 10.5));
    const margins = this.levels.opens(id) ? 52 : 26;
    return { id, width: Math.max(text + margins, 54), height: second ? 42 : 26 };
  }

  // The size of an open box, and the place of everything in it.
  opened(id, open) {
    const { boxes } = this.levels;
    const bundles = this.levels.bundles(id, open);
    const sparse = withoutFans(bundles);
    const { kept, notes } = withoutLongWires(sparse.kept, boxes[id].children || []);
    const items = new Map();
    for (const child of boxes[id].children || []) {
      items.set(child, open.has(child) ? this.opened(child, open) : this.closed(child));
    }
    const farLabel = (bundle, end) => {
      return `${end}`.endsWith(" many") ? "many tensors" : boxes[typeof end === "number" ? end : bundle.far].label;
    };
    for (const bundle of bundles) {
      for (const end of [bundle.from, bundle.to]) {
        if (items.has(end)) continue;
        const text = clipped(farLabel(bundle, end), 22);
        const width = textWidth(text, 9.5) + 14;
        const goesTo = this.levels.farNode(bundle, end.split(" ")[0]);
        items.set(end, { port: end, text, goesTo, width, height: PORT_HEIGHT });
      }
    }
    for (const { bundle, side } of [...sparse.notes, ...notes]) {
      const [near, far, arrow] = side === "in" ? [bundle.to, bundle.from, "←"] : [bundle.from, bundle.to, "→"];
      const item = items.get(near);
      item.notes = item.notes || new Map();
      item.notes.set(`${arrow} ${clipped(farLabel(bundle, far), 24)}`, this.levels.farNode(bundle, side));
    }

    const placed = this.place([...items.entries()], kept);
    const framed = id !== this.levels.root;
    const heading = framed ? titleWidth(boxes[id]) + textWidth(subtitle(boxes[id], this.cost), 10.5) + 66 : 0;
    const width = Math.max(placed.width + 2 * PADDING, heading);
    const top = framed ? HEADER : PADDING;
    const [dx, dy] = [(width - placed.width) / 2, top];
    [...items.values()].forEach((item, i) => {
      [item.x, item.y] = [placed.nodes[i].x + dx, placed.nodes[i].y + dy];
    });
    const moved = ({ x, y, reach }) => ({ x: x + dx, y: y + dy, reach });
    const wires = kept.map((bundle, i) => ({
      ...bundle,
      source: items.get(bundle.from),
      target: items.get(bundle.to),
      points: placed.edges[i].points.map(moved),
      label: moved(placed.edges[i].label),
    }));
    const ports = new Map([...items].filter(([, item]) => item.port));
    const height = placed.height + top + PADDING;
    return { id, width, height, items: [...items.values()], wires, ports };
  }

  place(entries, bundles) {
    const position = new Map(entries.map(([key], i) => [key, i]));
    const question = JSON.stringify({
      nodes: entries.map(([, item]) => {
        const notes = Math.max(0, ...[...(item.notes || [])].slice(0, 4).map(([note]) => textWidth(note, 9.5) + 8));
        return [item.width + 2 * notes, item.height, item.port ? item.port.split(" ")[0] : ""];
      }),
      edges: bundles.map((b) => [position.get(b.from), position.get(b.to), textWidth(b.text, 10) + 6]),
    });
    if (!this.answers.has(question)) this.answers.set(question, askDagre(JSON.parse(question)));
    return this.answers.get(question);
  }
}

// Lays out nodes [width, height, side] and edges [from, to, label width], from (0, 0).
function askDagre({ nodes, edges }) {
  if (!nodes.length) return { width: 0, height: 0, nodes: [], edges: [] };
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ nodesep: 18, edgesep: 12, ranksep: 24 });
  nodes.forEach(([width, height], i) => graph.setNode(`${i}`, { width, height }));
  edges.forEach(([from, to, width], i) => {
    const label = { width, height: LABEL_HEIGHT, labelpos: "c", weight: 4 };
    graph.setEdge(`${from}`, `${to}`, label, `${i}`);
  });
  pinPorts(graph, nodes, "in");
  pinPorts(graph, nodes, "out");
  dagre.layout(graph);

  const boxes = nodes.map((_, i) => graph.node(`${i}`));
  const wires = edges.map(([from, to], i) => graph.edge(`${from}`, `${to}`, `${i}`));
  // How far each row reaches up and down. Wires run straight through that band.
  const reaches = new Map();
  for (const { y, height } of boxes) reaches.set(y, Math.max(reaches.get(y) || 0, height / 2));
  const bends = wires.map((wire) => wire.points.slice(1, -1));
  const bounds = { left: Infinity, right: -Infinity, top: Infinity, bottom: -Infinity };
  for (const { x, y, width = 0, height = 0 } of [...boxes, ...wires, ...bends.flat()]) {
    bounds.left = Math.min(bounds.left, x - width / 2);
    bounds.right = Math.max(bounds.right, x + width / 2);
    bounds.top = Math.min(bounds.top, y - height / 2);
    bounds.bottom = Math.max(bounds.bottom, y + height / 2);
  }
  const moved = ({ x, y }) => ({ x: x - bounds.left, y: y - bounds.top, reach: reaches.get(y) || 0 });
  return {
    width: bounds.right - bounds.left,
    height: bounds.bottom - bounds.top,
    nodes: boxes.map(moved),
    edges: wires.map((wire, i) => ({ points: bends[i].map(moved), label: moved(wire) })),
  };
}

// Holds the ports of one side in a row of their own, by tying them to an unseen node beyond it.
function pinPorts(graph, nodes, side) {
  if (!nodes.some((node) => node[2] === side)) return;
  graph.setNode(side, { width: 1, height: 1 });
  nodes.forEach((node, i) => {
    const id = `${i}`;
    const isOutermost = !(side === "in" ? graph.inEdges(id) : graph.outEdges(id)).length;
    if (node[2] !== side && !isOutermost) return;
    const tie = node[2] === side ? { weight: 200, minlen: 1 } : { weight: 1, minlen: 2 };
    if (side === "in") graph.setEdge(side, id, tie);
    else graph.setEdge(id, side, tie);
  });
}
