// Pan and zoom: drag, wheel and pinch.

class Camera {
  constructor(canvas, world, onTap) {
    Object.assign(this, { canvas, world, x: 0, y: 0, scale: 1, touched: false });
    const pointers = new Map();
    let travelled = 0;

    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 24 : 1);
      this.zoom(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.0018)), this.local(event));
    }, { passive: false });
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      if (!pointers.size) travelled = 0;
      pointers.set(event.pointerId, this.local(event));
    });
    window.addEventListener("pointermove", (event) => {
      const [before, now] = [pointers.get(event.pointerId), this.local(event)];
      if (!before) return;
      pointers.set(event.pointerId, now);
      travelled += Math.hypot(now.x - before.x, now.y - before.y);
      canvas.classList.toggle("dragging", travelled > 4);
      const other = [...pointers.values()].find((point) => point !== now);
      const spread = (point) => Math.hypot(point.x - other.x, point.y - other.y) || 1;
      if (other) this.zoom(spread(now) / spread(before), other);
      else this.pan(now.x - before.x, now.y - before.y);
    });
    for (const ending of ["pointerup", "pointercancel"]) {
      window.addEventListener(ending, (event) => {
        pointers.delete(event.pointerId);
        canvas.classList.remove("dragging");
      });
    }
    canvas.addEventListener("click", (event) => {
      if (travelled <= 4) onTap(event);
      travelled = 0;
    });
  }

  get view() {
    return this.canvas.getBoundingClientRect();
  }

  local(event) {
    return { x: event.clientX - this.view.left, y: event.clientY - this.view.top };
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.touched = true;
    this.world.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  zoom(factor, about = { x: this.view.width / 2, y: this.view.height / 2 }) {
    const change = clamp(this.scale * factor, Math.min(this.scale, 0.02), 4) / this.scale;
    this.scale *= change;
    this.pan((this.x - about.x) * (change - 1), (this.y - about.y) * (change - 1));
  }

  // Shows all of a picture, or its top if it would come out smaller than `smallest`.
  fit({ width, height }, smallest = 0.002) {
    const { view } = this;
    const across = view.width / (width + 24);
    this.scale = clamp(view.height / (height + 24), smallest, 1.15);
    this.scale = Math.max(Math.min(this.scale, across), smallest / 2);
    this.x = (view.width - width * this.scale) / 2;
    this.y = Math.max((view.height - height * this.scale) / 2, 8);
    this.pan(0, 0);
    this.touched = false;
  }

  // Brings an element into the middle at a readable size, or its top if it is too tall.
  centre(element) {
    if (this.scale < 0.7) this.zoom(0.9 / this.scale);
    const [{ view }, box] = [this, element.getBoundingClientRect()];
    const top = view.top + Math.max((view.height - box.height) / 2, 24);
    this.pan(view.left + (view.width - box.width) / 2 - box.left, top - box.top);
  }
}
