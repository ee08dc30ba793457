// Ties the picture, the camera, the panel and the search together.

const byId = (id) => document.getElementById(id);
const READABLE_SCALE = 0.75;

class Viewer {
  constructor(scene) {
    this.scene = scene;
    this.levels = new Levels(scene);
    this.layouts = new Layouts(this.levels);
    this.picture = new Picture(this.levels, { interactive: true });
    this.search = new Search(this.levels);
    this.camera = new Camera(byId("canvas"), byId("world"), (event) => this.tap(event.target));
    this.panel = new Panel(byId("panel"), scene, this.levels, {
      reveal: (id) => this.reveal(id),
      back: () => this.select(undefined),
    });
    byId("headline").textContent = scene.headline;
    this.listen();
    this.reset();
  }

  reset() {
    this.open = new Set(this.scene.open.filter((id) => this.levels.opens(id)));
    byId("search").value = "";
    this.matches = [];
    this.draw();
    this.select(undefined);
    this.camera.fit(this.layout, READABLE_SCALE);
  }

  draw() {
    this.layout = this.layouts.opened(this.scene.root, this.open);
    byId("world").innerHTML = this.picture.contents(this.layout);
  }

  drawn(id) {
    return document.querySelector(`[data-box="${id}"]`);
  }

  // The box itself if it is drawn, or else the closed box that hides it.
  standIn(id) {
    return this.levels.ancestry(id).slice(1).find((box) => !this.open.has(box)) ?? id;
  }

  select(id) {
    if (id !== undefined) this.panel.details(id);
    else if (byId("search").value.trim()) this.panel.results(this.matches);
    else this.panel.overview();
    const matches = new Set(this.matches.map((match) => `${this.standIn(match)}`));
    for (const box of document.querySelectorAll("[data-box]")) {
      box.classList.toggle("selected", box.dataset.box === `${id}`);
      box.classList.toggle("match", matches.has(box.dataset.box));
    }
    for (const wire of document.querySelectorAll("[data-from]")) {
      wire.classList.toggle("selected", [wire.dataset.from, wire.dataset.to].includes(`${id}`));
    }
  }

  tap(target) {
    const box = target.closest("[data-box]");
    if (!box) return this.select(undefined);
    const id = Number(box.dataset.box);
    const onBackground = this.open.has(id) && target.tagName === "rect";
    if (this.levels.opens(id) && !onBackground) this.toggle(id);
    return this.select(id);
  }

  // Opens or closes a box, and keeps its top where it was on the screen.
  toggle(id) {
    const before = this.drawn(id).getBoundingClientRect();
    if (!this.open.delete(id)) this.open.add(id);
    this.draw();
    const after = this.drawn(id).getBoundingClientRect();
    this.camera.pan((before.left + before.right - after.left - after.right) / 2, before.top - after.top);
  }

  reveal(id) {
    for (const outer of this.levels.ancestry(id).slice(1, -1)) {
      if (this.levels.opens(outer)) this.open.add(outer);
    }
    this.draw();
    const shown = this.standIn(id);
    this.select(shown);
    this.camera.centre(this.drawn(shown));
  }

  listen() {
    const { camera } = this;
    const field = byId("search");
    let next = 0;
    field.addEventListener("input", () => {
      this.matches = this.search.find(field.value);
      next = 0;
      this.select(undefined);
    });
    field.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && this.matches.length) {
        this.reveal(this.matches[next++ % this.matches.length]);
      }
    });

    const actions = {
      "zoom-in": () => camera.zoom(1.3),
      "zoom-out": () => camera.zoom(1 / 1.3),
      fit: () => camera.fit(this.layout),
      reset: () => this.reset(),
      theme: () => {
        const { style } = document.documentElement;
        const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
        style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
      },
    };
    for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);

    const keys = {
      "/": () => field.focus(),
      "+": actions["zoom-in"],
      "=": actions["zoom-in"],
      "-": actions["zoom-out"],
      0: actions.fit,
      Escape: () => this.select(undefined),
      ArrowUp: () => camera.pan(0, 80),
      ArrowDown: () => camera.pan(0, -80),
      ArrowLeft: () => camera.pan(80, 0),
      ArrowRight: () => camera.pan(-80, 0),
    };
    document.addEventListener("keydown", (event) => {
      if (event.target === field || event.ctrlKey || event.metaKey || event.altKey) return;
      const focused = event.target.dataset?.box;
      if (focused && ["Enter", " "].includes(event.key)) {
        this.tap(event.target);
        this.drawn(focused).focus({ preventScroll: true });
      } else if (Object.hasOwn(keys, event.key)) keys[event.key]();
      else return;
      event.preventDefault();
    });
    // A tracker may show the page in a frame that gets its size only later.
    new ResizeObserver(() => camera.touched || camera.fit(this.layout, READABLE_SCALE)).observe(byId("stage"));
  }
}

// A large scene comes as a string: its JSON, gzipped and in base64.
async function inflated(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

(async () => {
  const data = JSON.parse(byId("scene").textContent);
  new Viewer(typeof data === "string" ? await inflated(data) : data);
})();
