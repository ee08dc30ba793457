// Finds boxes by module path, type, op, parameter, shape or source line. A parameter or module
// that the pass never used has no box, and is found by its name, which then serves as its id.

class Search {
  constructor(levels, idle) {
    this.entries = [];
    for (const pending = [levels.root]; pending.length; ) {
      const id = pending.pop();
      const box = levels.boxes[id];
      const isRoot = id === levels.root;
      if (isRoot || levels.opens(id)) pending.push(...[...(box.children || [])].reverse());
      if (isRoot) continue;
      const op = levels.face(id);
      const names = [box.label, box.detail, op.label, box.kind === "module" && box.path];
      // The ops that hold a NaN are found in the order of the pass, so its origin comes first.
      if (!levels.opens(id)) names.push(...(box.bad || []).map((kind) => kind.replace("-", "")));
      const reads = (op.reads || []).map(([name]) => name);
      this.add(id, names, [op.path, op.source, ...(op.shapes || []), ...reads], op.code);
    }
    for (const { name, detail } of idle) this.add(name, [name], [detail, "unused"]);
  }

  add(id, names, rest, code = "") {
    const text = (parts) => parts.filter(Boolean).map(Search.plain);
    this.entries.push({ id, names: text(names), all: text([...names, ...rest]).join(" "), code: Search.plain(code) });
  }

  // `layers[30].mlp` and `heads["a"]`, as they are typed in Python, become dotted paths.
  static plain(text) {
    return text.toLowerCase().replaceAll("×", "x").replace(/\[["']?([\w-]+)["']?\]/g, ".$1");
  }

  // The boxes that match every word: exact names first, then partial ones, then the rest.
  find(query) {
    const whole = Search.plain(query.trim());
    const words = whole.split(/\s+/);
    const rank = ({ names }) => (names.includes(whole) ? 0 : names.some((n) => n.includes(whole)) ? 1 : 2);
    const named = this.entries.filter(({ all }) => whole && words.every((word) => all.includes(word)));
    // A layer's name stands on the line of all its neighbours, so the code is searched last.
    const found = named.length ? named : this.entries.filter(({ code }) => whole && code.includes(whole));
    return found.sort((a, b) => rank(a) - rank(b)).map(({ id }) => id);
  }
}
