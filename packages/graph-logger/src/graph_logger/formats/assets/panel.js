// The side panel: the overview, a box's details, or search results. It only ever sets text.

const MAX_ROWS = 60;

function element(name, className, ...children) {
  const made = document.createElement(name);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== undefined && child !== ""));
  return made;
}

class Panel {
  constructor(container, scene, levels, { reveal, back }) {
    Object.assign(this, { container, scene, levels, reveal, back });
  }

  show(...children) {
    this.container.replaceChildren(...children.flat(2).filter(Boolean));
    this.container.scrollTop = 0;
  }

  name(id) {
    const box = this.scene.boxes[id];
    if (box.kind === "module") return box.path || box.label;
    return box.path ? `${box.path} › ${box.label}` : box.label;
  }

  // A line of a list, which leads to the box `id` if there is one.
  row(text, aside, id) {
    const parts = [element("span", "", text), element("small", "", aside)];
    const row = element(id === undefined ? "div" : "button", "row", ...parts);
    if (id !== undefined) row.addEventListener("click", () => this.reveal(id));
    return row;
  }

  // The first rows of a list, and a button that shows more.
  rows(items, toRow, limit = MAX_ROWS) {
    const shown = items.slice(0, limit).map(toRow);
    if (items.length <= limit) return shown;
    const more = element("button", "row", `and ${items.length - limit} more…`);
    more.addEventListener("click", () => more.replaceWith(...this.rows(items.slice(limit), toRow)));
    return [...shown, more];
  }

  section(title, rows) {
    return rows.length ? [element("h3", "", title), rows] : [];
  }

  findings(groups) {
    return groups.map(({ title, message, items }) => {
      const rows = this.rows(items, (item) => this.row(item.name, "", item.nodes[0]), 6);
      return element("div", "finding", element("b", "", title), element("p", "", message), ...rows);
    });
  }

  overview() {
    const legend = [
      ["data", "a tensor, with its shape"],
      ["detached", "no gradient flows back"],
      ["shape", "only the shape or type is read"],
      ["lost", "a likely route outside PyTorch"],
    ].flatMap(([style, text]) => [element("i", style), element("span", "", text)]);
    const none = "No unused parameters, detached paths, uncalled modules or lost edges.";
    const { findings } = this.scene;
    this.show(
      element("h2", "", "Findings"),
      findings.length ? this.findings(findings) : element("p", "", none),
      this.section("Edges", [element("div", "legend", ...legend)]),
      this.section("Getting around", [
        element("p", "", "Click a box for its details, and to open it if it has a +. Click its title to close it."),
        element("p", "", "Drag to pan and scroll to zoom. Press / to search."),
      ]),
    );
  }

  details(id) {
    const { boxes, edges } = this.scene;
    const box = boxes[id];
    // A layer that is a single op shows that op's facts too.
    const op = box.children && !this.levels.opens(id) ? boxes[box.children[0]] : box;
    const tensor = (node, i) => (node.shapes ? `${node.shapes[i]} ${node.dtypes[i]}` : "");
    const facts = [
      [box.kind === "module" ? "Type" : box.children ? "Holds" : "Kind", box.children ? box.detail : box.kind],
      ["Module", box.path],
      ["Settings", box.settings],
      ["Repeats", box.count],
      ["Op", op !== box && op.label],
      ["Arguments", op.arguments],
      ["Gives", (op.shapes || []).slice(0, 8).map((_, i) => tensor(op, i)).join(", ")],
      ["Parameters", box.parameters],
      ["FLOPs", box.flops],
      ["Gradients", op.detached && "stop here"],
      ["Result", box.dead && "reaches no output"],
      ["Source", op.source],
    ].filter(([, value]) => value);

    const inside = new Set();
    for (const pending = [id]; pending.length; ) {
      const next = pending.pop();
      inside.add(next);
      pending.push(...(boxes[next].children || []));
    }
    const neighbours = (near, far) => {
      const crossing = edges.filter((edge) => inside.has(edge[near]) && !inside.has(edge[far]));
      const unique = new Map(crossing.map((edge) => [`${edge[far]} ${edge[0]} ${edge[2]}`, edge]));
      const toRow = (edge) => this.row(this.name(edge[far]), tensor(boxes[edge[0]], edge[2]), edge[far]);
      return this.rows([...unique.values()], toRow, 12);
    };
    const findings = this.scene.findings
      .map((group) => ({ ...group, items: group.items.filter((i) => i.nodes.some((n) => inside.has(n))) }))
      .filter((group) => group.items.length);

    const back = element("button", "back", "‹ Back");
    back.addEventListener("click", this.back);
    this.show(
      back,
      element("h2", "", box.label),
      element("dl", "", ...facts.flatMap(([key, value]) => [element("dt", "", key), element("dd", "", value)])),
      op.code && element("pre", "", op.code),
      this.findings(findings),
      this.section("Parameters", this.rows(op.reads || [], ([name, shape]) => this.row(name, shape))),
      this.section("From", neighbours(1, 0)),
      this.section("To", neighbours(0, 1)),
    );
  }

  results(ids) {
    const { boxes } = this.scene;
    const toRow = (id) => this.row(this.name(id), boxes[id].detail || (boxes[id].shapes || [])[0], id);
    const title = ids.length === 1 ? "1 match" : `${ids.length || "No"} matches`;
    const hint = ids.length && element("p", "", "Enter goes to the next one.");
    this.show(element("h2", "", title), hint, this.rows(ids, toRow));
  }
}
