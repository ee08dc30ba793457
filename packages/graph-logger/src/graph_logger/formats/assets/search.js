// Finds boxes by module path, type, op, parameter, shape or source line.

class Search {
  constructor(levels) {
    this.entries = [];
    for (const pending = [levels.root]; pending.length; ) {
      const id = pending.pop();
      const box = levels.boxes[id];
      const isRoot = id === levels.root;
      if (isRoot || levels.opens(id)) pending.push(...[...(box.children || [])].reverse());
      if (isRoot) continue;
      const op = box.children && !levels.opens(id) ? levels.boxes[box.children[0]] : box;
      const names = [box.label, box.detail, op.label, box.kind === "module" && box.path];
      const rest = [op.path, op.source, ...(op.shapes || []), ...(op.reads || []).map(([name]) => name)];
      const text = (parts) => parts.filter(Boolean).map(Search.plain);
      this.entries.push({ id, names: text(names), all: text([...names, ...rest]).join(" ") });
    }
  }

  static plain(text) {
    return text.toLowerCase().replaceAll("×", "x");
  }

  // Boxes that have every word, in the order of the pass: exact names, then partial, then the rest.
  find(query) {
    const whole = Search.plain(query.trim());
    const words = whole.split(/\s+/);
    const rank = ({ names }) => (names.includes(whole) ? 0 : names.some((n) => n.includes(whole)) ? 1 : 2);
    return this.entries
      .filter(({ all }) => whole && words.every((word) => all.includes(word)))
      .sort((a, b) => rank(a) - rank(b))
      .map(({ id }) => id);
  }
}
