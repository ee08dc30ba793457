// Splits the graph's edges by level, so that each box can be laid out alone.
//
// An edge between two boxes of one level is a link there. Inside each box that it passes through
// on the way, it is a link to or from a port on that box's border.

const MAX_PORTS_PER_PAIR = 4;
const MAX_PORTS_PER_SIDE = 8;
const MAX_FAN = 6;
// The layout's time grows with the rows that wires cross, so each level has a budget of those.
const MAX_WIRE_LENGTH = 160;

class Levels {
  constructor(scene) {
    this.boxes = scene.boxes;
    this.edges = scene.edges;
    this.root = scene.root;
    this.parent = [];
    this.boxes.forEach((box, id) => (box.children || []).forEach((c) => (this.parent[c] = id)));
    this.links = new Map();

    const routes = this.edges.map((edge) => this.route(edge));
    const tensorsOfPair = new Map();
    for (const { pair, tensor } of routes) {
      if (!tensorsOfPair.has(pair)) tensorsOfPair.set(pair, new Set());
      tensorsOfPair.get(pair).add(tensor);
    }
    const keysAt = { in: new Map(), out: new Map() };
    for (const route of routes) {
      const { up, down, pair, tensor } = route;
      route.key = tensorsOfPair.get(pair).size > MAX_PORTS_PER_PAIR ? pair : `${pair}/${tensor}`;
      for (const [keys, boxes] of [[keysAt.out, up], [keysAt.in, down]]) {
        for (const box of boxes) keys.set(box, (keys.get(box) || new Set()).add(route.key));
      }
    }
    // Past a few ports on one side of a box, all of its tensors share one.
    const keyAt = (side, box, key) => (keysAt[side].get(box).size > MAX_PORTS_PER_SIDE ? "many" : key);
    routes.forEach(({ up, down, key }, edge) => {
      const [from, to] = [up[0], down[0]];
      this.add(this.parent[from], from, to, key, edge);
      for (let i = 1; i < up.length; i++) {
        const port = keyAt("out", up[i - 1], key);
        this.add(up[i - 1], up[i], `out ${port}`, keyAt("out", up[i], key), edge, to);
      }
      for (let i = 1; i < down.length; i++) {
        const port = keyAt("in", down[i - 1], key);
        this.add(down[i - 1], `in ${port}`, down[i], keyAt("in", down[i], key), edge, from);
      }
    });
  }

  // The boxes from the root down to this one.
  ancestry(id) {
    const chain = [];
    for (let at = id; at !== undefined; at = this.parent[at]) chain.push(at);
    return chain.reverse();
  }

  route([source, target, output]) {
    const [a, b] = [this.ancestry(source), this.ancestry(target)];
    let shared = 0;
    while (a[shared] === b[shared]) shared++;
    const [up, down] = [a.slice(shared), b.slice(shared)];
    return { up, down, pair: `${up[0]}>${down[0]}`, tensor: `${source}:${output}` };
  }

  add(level, from, to, key, edge, far) {
    if (!this.links.has(level)) this.links.set(level, new Map());
    const links = this.links.get(level);
    const name = `${from}|${to}|${key}`;
    if (!links.has(name)) links.set(name, { from, to, key, far, edges: [] });
    links.get(name).edges.push(edge);
  }

  // A layer that is a single op, such as Linear, has nothing more to show inside.
  opens(id) {
    const { children, kind } = this.boxes[id];
    if (!children) return false;
    return kind !== "module" || children.length > 1 || Boolean(this.boxes[children[0]].children);
  }

  // The box that says what a closed one does: a layer's single op, or else the box itself.
  face(id) {
    const box = this.boxes[id];
    return box.children && !this.opens(id) ? this.boxes[box.children[0]] : box;
  }

  // The node at the far end of a bundle: where its tensor comes from, or where it goes.
  farNode({ edges }, side) {
    return side === "in" ? this.edges[edges[edges.length - 1]][0] : this.edges[edges[0]][1];
  }

  // The links of a level, with those between the same two closed boxes drawn as one.
  bundles(level, open) {
    const bundles = new Map();
    for (const link of (this.links.get(level) || new Map()).values()) {
      const apart = open.has(link.from) || open.has(link.to);
      const name = `${link.from}|${link.to}|${apart ? link.key : ""}`;
      if (!bundles.has(name)) bundles.set(name, { ...link, edges: [] });
      for (const edge of link.edges) bundles.get(name).edges.push(edge);
    }
    return [...bundles.values()].map((bundle) => ({ ...bundle, ...this.caption(bundle.edges) }));
  }

  caption(edges) {
    const tensors = new Map();
    const styles = new Set();
    for (const index of edges) {
      const [source, , output, style] = this.edges[index];
      tensors.set(`${source}:${output}`, (this.boxes[source].shapes || [])[output]);
      styles.add(style);
    }
    const style = ["added", "bad", "lost", "data", "view", "detached", "shape", "removed"].find((s) => styles.has(s)) || "data";
    const shapes = [...tensors.values()].filter(Boolean);
    const more = shapes.length > 1 ? ` +${shapes.length - 1}` : "";
    const text = style === "lost" ? "lost" : `${shapes[0] || ""}${more}`;
    return { style, text: style === "view" ? `${text} in place` : text };
  }
}

// Takes out the links of a box that feeds, or is fed by, a great many others, such as a mask that
// every layer reads. They would bury the picture and stall the layout, so each becomes a note on
// its other end. A link stays if it is the hub's first, or if its other end would come loose.
function withoutFans(bundles) {
  const notes = [];
  let kept = bundles;
  for (const [hubEnd, farEnd] of [["from", "to"], ["to", "from"]]) {
    const fans = new Map();
    for (const bundle of kept) {
      if (!fans.has(bundle[hubEnd])) fans.set(bundle[hubEnd], new Set());
      fans.get(bundle[hubEnd]).add(bundle[farEnd]);
    }
    const isHub = (id) => fans.get(id).size > MAX_FAN;
    const anchored = new Set(kept.filter((b) => !isHub(b[hubEnd])).map((b) => b[farEnd]));
    kept = kept.filter((bundle) => {
      const [hub, far] = [bundle[hubEnd], bundle[farEnd]];
      const fan = isHub(hub) ? [...fans.get(hub)] : [far];
      const nearest = hubEnd === "from" ? fan[0] : fan[fan.length - 1];
      if (far === nearest || typeof far !== "number" || !anchored.has(far)) return true;
      notes.push({ bundle, side: hubEnd === "from" ? "in" : "out" });
      return false;
    });
  }
  return { kept, notes };
}

// Where every box feeds every later one, as in a dense block, no box stands out as a hub. So the
// longest wires become notes too, until the rest fit the budget. Each box keeps its shortest wire
// in and its shortest wire out.
function withoutLongWires(bundles, children) {
  const order = new Map(children.map((child, i) => [child, i]));
  const rows = new Map();
  const rowOf = (end) => rows.get(end) || 0;
  const position = (end) => (order.has(end) ? order.get(end) : children.length);
  const inOrder = [...bundles].sort((a, b) => position(a.to) - position(b.to));
  for (const { from, to } of inOrder) rows.set(to, Math.max(rowOf(to), rowOf(from) + 1));
  const last = Math.max(0, ...rows.values());
  for (const { from, to } of inOrder) {
    if (!order.has(to)) rows.set(to, last);
    // A box with no input sits just above its first reader.
    if (order.has(from) && !rows.has(from)) rows.set(from, rowOf(to) - 1);
  }
  const length = ({ from, to }) => Math.max(rowOf(to) - rowOf(from), 1);
  const [fed, feeding, kept] = [new Set(), new Set(), new Set()];
  let budget = MAX_WIRE_LENGTH;
  for (const bundle of [...bundles].sort((a, b) => length(a) - length(b))) {
    const { from, to } = bundle;
    const holdsBox = (!fed.has(to) && order.has(to)) || (!feeding.has(from) && order.has(from));
    const isNeeded = holdsBox && (length(bundle) < 3 || (order.has(from) && order.has(to)));
    if (!isNeeded && length(bundle) > budget) continue;
    budget -= isNeeded ? length(bundle) - 1 : length(bundle);
    kept.add(bundle);
    fed.add(to);
    feeding.add(from);
  }
  const left = bundles.filter((bundle) => !kept.has(bundle));
  return {
    kept: bundles.filter((bundle) => kept.has(bundle)),
    notes: left.map((bundle) => ({ bundle, side: order.has(bundle.to) ? "in" : "out" })),
  };
}
