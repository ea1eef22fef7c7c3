
// The charts. Text from the job reaches the document only as text nodes.

const MARGIN = { left: 62, right: 10, top: 36, bottom: 24 };
// Each band has a texture as well as a colour.
const TEXTURES = ["", "M0 8L8 0", "M0 0L8 8", "M0 4H8", "M4 0V8", "M0 8L8 0M0 0L8 8", "M0 4H8M4 0V8", "M3 4H5"];
// Where labels compete for room, the later in this list win.
const LABELS = ["threshold", "restart", "forecast", "saved", "error", "killed"];
const HINT = "Drag across the chart to zoom, and double-click to see all. Point, tap or use the arrow keys to read figures.";
// An arrow key moves the reading by this share of the chart's width.
const KEY_STEP = 1 / 50;
const KILL_DELAY_S = 2;
const forecastEnds = data.charts.flatMap((chart) => chart.forecasts.map(([, [t]]) => t));
const whole = [0, Math.max(data.duration, 0.01, ...forecastEnds.map((t) => Math.min(t, (data.running ? 2 : 1.1) * data.duration)))];
const shown = { span: whole, bySteps: false };
const redraws = [];

function add(parent, tag, attributes = {}, text = null) {
  const drawing = tag === "svg" || parent instanceof SVGElement;
  const element = drawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== null) element.textContent = text;
  return parent.appendChild(element);
}

function show(changes) {
  Object.assign(shown, changes);
  redraws.forEach((redraw) => redraw());
}

function zoom(from, to) {
  const width = Math.min(whole[1], Math.max(to - from, 0.05));
  const start = Math.max(0, Math.min(from, whole[1] - width));
  show({ span: [start, start + width] });
}

function zoomAround(middle, factor) {
  const half = ((shown.span[1] - shown.span[0]) * factor) / 2;
  zoom(middle - half, middle + half);
}

// Each choice is a label, an action, and perhaps a test of whether it is in force.
function buttons(bar, name, choices) {
  const group = add(bar, "div", { role: "group", "aria-label": name });
  for (const [label, act, isOn] of choices) {
    const button = add(group, "button", { type: "button" }, label);
    button.onclick = act;
    if (isOn) redraws.push(() => button.setAttribute("aria-pressed", isOn()));
  }
}

class Chart {
  constructor(section, chart, number) {
    Object.assign(this, chart, { section, number, view: 0, dragged: null, reading: null });
    const bar = section.querySelector(".bar");
    const pick = ([name], view) => [name, () => ((this.view = view), show()), () => this.view === view];
    if (this.views.length > 1) buttons(bar, "Split by", this.views.map(pick));
    if (number === 0 && data.steps.length > 1) {
      const axis = (name, bySteps) => [name, () => show({ bySteps }), () => shown.bySteps === bySteps];
      buttons(bar, "Axis", [axis("Time", false), axis(data.stepWord === "step" ? "Step" : "Batch", true)]);
    }
    if (number === 0) buttons(bar, "Zoom", [["+", () => this.zoomBy(0.5)], ["−", () => this.zoomBy(2)], ["All", () => zoom(...whole)]]);
    this.svg = add(section, "svg", { class: "plot", tabindex: 0, role: "img", "aria-label": `${this.title} over time` });
    add(section, "ul", { class: "legend" });
    this.tip = add(section, "div", { class: "tip", role: "status", hidden: "" });
    if (number === 0) add(section, "p", { class: "hint faint" }, HINT);
    this.listen();
    redraws.push(() => this.draw());
  }

  get drawn() {
    return [...(this.views[this.view]?.[1] ?? []), ...this.series];
  }

  x(t) {
    return MARGIN.left + ((t - shown.span[0]) / (shown.span[1] - shown.span[0])) * this.width;
  }

  y(value) {
    return MARGIN.top + this.height * (1 - value / this.top);
  }

  timeAt(event) {
    const share = (event.clientX - this.svg.getBoundingClientRect().left - MARGIN.left) / this.width;
    return shown.span[0] + Math.max(0, Math.min(1, share)) * (shown.span[1] - shown.span[0]);
  }

  // Zooms around the cursor. With no cursor, it zooms around the highest visible peak, which readers want to see.
  zoomBy(factor) {
    zoomAround(this.reading ?? this.highestAt() ?? (shown.span[0] + shown.span[1]) / 2, factor);
  }

  highestAt() {
    const { times, values } = this.series.find((series) => series.shape === "line") ?? this.series[0];
    const at = this.times[times];
    let best = null;
    for (let index = after(at, shown.span[0]), end = after(at, shown.span[1]); index < end; index++) {
      if (best === null || values[index] > values[best]) best = index;
    }
    return at[best] ?? null;
  }

  draw() {
    this.width = Math.max(50, this.section.clientWidth - MARGIN.left - MARGIN.right);
    this.height = this.number === 0 ? Math.min(260, 120 + this.width / 4) : 130;
    this.svg.replaceChildren();
    const box = [this.width + MARGIN.left + MARGIN.right, this.height + MARGIN.top + MARGIN.bottom];
    this.svg.setAttribute("height", box[1]);
    // The viewBox lets the chart shrink when printed, since paper is narrower than the screen.
    this.svg.setAttribute("viewBox", `0 0 ${box.join(" ")}`);
    this.legend = this.section.querySelector(".legend");
    this.legend.replaceChildren();

    const bands = this.drawn.filter((series) => series.shape === "band");
    const lines = this.drawn.filter((series) => series.shape !== "band");
    const thin = (series, value) => highestByColumn(this.times[series.times], value, ...shown.span, (t) => this.x(t));
    const total = (index) => bands.reduce((sum, band) => sum + band.values[index], 0);
    const stack = bands.length ? thin(bands[0], total) : [];
    const traces = lines.map((series) => thin(series, (index) => series.values[index]));
    const highest = Math.max(1, ...stack.map(total), ...lines.flatMap((it, n) => traces[n].map((index) => it.values[index])));
    const limit = this.limits[Math.max(0, after(this.limits.map(([t]) => t), shown.span[1]) - 1)]?.[1] ?? 0;
    // A limit far above the job would flatten it to nothing.
    const inScale = limit < 5 * highest;
    this.top = 1.04 * Math.max(highest, inScale ? limit : 1.1 * highest);

    this.drawAxes();
    const clip = add(this.svg, "clipPath", { id: `clip${this.number}` });
    add(clip, "rect", { x: MARGIN.left, y: MARGIN.top, width: this.width, height: this.height });
    this.area = add(this.svg, "g", { "clip-path": `url(#clip${this.number})` });
    this.drawBands(bands, stack, this.beneathPeaks(bands, lines, traces));
    lines.forEach((series, n) => this.drawLine(series, traces[n], n));
    this.drawLimit(limit, inScale);
    this.drawEvents();
    this.choice = add(this.area, "rect", { class: "choice", y: MARGIN.top, height: this.height, width: 0 });
    this.cursor = add(this.area, "line", { class: "cursor", y1: MARGIN.top, y2: MARGIN.top + this.height });
    if (this.reading !== null) this.reading < shown.span[0] || this.reading > shown.span[1] ? this.close() : this.read(this.reading);
  }

  key(name, tag, attributes) {
    const item = add(this.legend, "li");
    const box = tag === "rect" ? { width: 22, height: 12 } : tag === "path" ? {} : { x2: 22, y1: 6, y2: 6 };
    add(add(item, "svg", { "aria-hidden": true }), tag, { ...box, ...attributes });
    item.append(name);
  }

  drawAxes() {
    const [right, bottom] = [MARGIN.left + this.width, MARGIN.top + this.height];
    for (const bytes of byteTicks(this.top * this.unit, this.height / 32)) {
      const y = this.y(bytes / this.unit);
      add(this.svg, "line", { class: "grid", x1: MARGIN.left, x2: right, y1: y, y2: y });
      add(this.svg, "text", { x: MARGIN.left - 6, y: y + 4, "text-anchor": "end" }, size(bytes).replace(/\.0+ |(\.\d)0 /, "$1 "));
    }
    for (const [t, label] of (shown.bySteps ? stepTicks : timeTicks)(...shown.span, Math.max(2, this.width / 95))) {
      const x = this.x(t);
      add(this.svg, "line", { class: "grid", x1: x, x2: x, y1: bottom, y2: bottom + 5 });
      add(this.svg, "text", { x, y: bottom + 18, "text-anchor": x > right - 25 ? "end" : "middle" }, label);
    }
    if (shown.bySteps) add(this.svg, "text", { x: 0, y: bottom + 18 }, data.stepWord);
    const startUp = Math.min(this.width, this.x(data.firstStep ?? 0) - MARGIN.left);
    if (startUp > 0) add(this.svg, "rect", { class: "phase", x: MARGIN.left, y: MARGIN.top, width: startUp, height: this.height });
    if (startUp > 55) add(this.svg, "text", { x: MARGIN.left + 5, y: MARGIN.top + 40 }, "start-up");
  }

  points(series, indices, value) {
    return indices.map((index) => `${this.x(this.times[series.times][index]).toFixed(1)},${this.y(value(index)).toFixed(1)}`);
  }

  // Processes are sampled less often than the pool. Their bands are clipped, so that they never rise above its line.
  beneathPeaks(bands, lines, traces) {
    const n = lines.findIndex((series) => series.shape === "line");
    if (!bands.length || n < 0 || bands[0].times === lines[n].times) return this.area;
    const peaks = this.points(lines[n], traces[n], (index) => lines[n].values[index]);
    const feet = this.points(lines[n], [traces[n].at(-1), traces[n][0]], () => 0);
    add(add(this.svg, "clipPath", { id: `peaks${this.number}` }), "polygon", { points: [...peaks, ...feet].join(" ") });
    return add(this.area, "g", { "clip-path": `url(#peaks${this.number})` });
  }

  drawBands(bands, indices, parent) {
    const sum = (count) => (index) => bands.slice(0, count).reduce((total, band) => total + band.values[index], 0);
    bands.forEach((band, n) => {
      const [id, colour] = [`band${this.number}-${n}`, `var(--c${n % 8})`];
      const pattern = add(this.svg, "pattern", { id, width: 8, height: 8, patternUnits: "userSpaceOnUse" });
      add(pattern, "rect", { width: 8, height: 8, fill: colour, opacity: 0.35 });
      if (n > 0) add(pattern, "path", { d: TEXTURES[n % 8], stroke: colour, "stroke-width": 1.3 });
      const outline = [...this.points(band, indices, sum(n + 1)), ...this.points(band, indices, sum(n)).reverse()];
      add(parent, "polygon", { points: outline.join(" "), fill: `url(#${id})` });
      this.key(band.name, "rect", { fill: `url(#${id})`, stroke: colour });
    });
  }

  drawLine(series, indices, n) {
    const points = this.points(series, indices, (index) => series.values[index]);
    if (series.shape === "line") {
      add(this.area, "polyline", { class: "line", points: points.join(" ") });
      return this.key(series.name, "line", { class: "line" });
    }
    const symbol = ["m-2 0a2 2 0 1 0 4 0a2 2 0 1 0-4 0", "m0-5l5 9h-10z", "m-4-4h8v8h-8z", "m0-5l5 5l-5 5l-5-5z"][n % 4];
    const fill = `var(--c${n % 8})`;
    add(this.area, "path", { d: points.map((point) => `M${point}${symbol}`).join(""), fill });
    this.key(series.name, "path", { d: `M11,6${symbol}`, fill });
  }

  drawLimit(limit, inScale) {
    const steps = this.limits.map(([t, value], n) => `${n ? `H${this.x(t)}V` : `M${this.x(0)},`}${this.y(value)}`);
    if (steps.length) add(this.area, "path", { class: "limit", d: `${steps.join("")}H${MARGIN.left + this.width}` });
    const label = `limit ${size(limit * this.unit)}${inScale ? "" : ", above the chart"}`;
    add(this.svg, "text", { class: "label", x: MARGIN.left + 5, y: (inScale ? this.y(limit) : MARGIN.top) + 14 }, label);
    if (inScale) this.key("limit", "line", { class: "limit" });
    for (const [[t0, value0], [t1, value1]] of this.forecasts) {
      add(this.area, "line", { class: "forecast", x1: this.x(t0), y1: this.y(value0), x2: this.x(t1), y2: this.y(value1) });
    }
    if (this.forecasts.length) this.key("forecast, as it stood", "line", { class: "forecast" });
  }

  // Labels take two rows. An event whose label has no room is shown only in the tooltip and the list of events.
  drawEvents() {
    const taken = [[], []];
    const visible = data.events.filter(({ t }) => t >= shown.span[0] && t <= shown.span[1]);
    for (const { t, kind } of visible.sort((a, b) => LABELS.indexOf(b.kind) - LABELS.indexOf(a.kind))) {
      const [x, half] = [this.x(t), 3.4 * kind.length + 3];
      const middle = Math.min(x, MARGIN.left + this.width + MARGIN.right - half);
      const row = taken.findIndex((labels) => labels.every(([other, its]) => Math.abs(other - middle) > half + its));
      const y = MARGIN.top - 6 - 14 * Math.max(row, 0);
      add(this.svg, "line", { class: "mark", x1: x, x2: x, y1: MARGIN.top - 2, y2: MARGIN.top + this.height });
      if (row < 0) continue;
      taken[row].push([middle, half]);
      add(this.svg, "text", { class: "label", x: middle, y, "text-anchor": "middle" }, kind);
    }
  }

  // Returns each series' highest value within `reach` of a time, or else its nearest value.
  figuresAt(t, reach) {
    const figures = this.drawn.reverse().flatMap(({ name, shape, times, values }) => {
      const at = this.times[times];
      const [first, end] = [after(at, t - reach), after(at, t + reach)];
      let index = first > 0 && (first === at.length || t - at[first - 1] < at[first] - t) ? first - 1 : first;
      for (let other = first; shape !== "band" && other < end; other++) if (values[other] > values[index]) index = other;
      // A pool is sampled only while it is in use, and the nearest sample says nothing of other times.
      const isSampled = t > at[0] - 3 * reach && t < at.at(-1) + 3 * reach;
      const isThere = index < at.length && isSampled && (shape !== "dots" || Math.abs(at[index] - t) < 6 * reach);
      return isThere ? [{ name, shape, times, value: values[index] }] : [];
    });
    // Processes are sampled less often than the pool. If they add up to more than the pool, their samples are stale.
    const peak = figures.find((it) => it.shape === "line");
    const parts = figures.filter((it) => it.shape === "band" && it.times !== peak?.times);
    const areStale = parts.reduce((sum, it) => sum + it.value - 1, 0) > peak?.value;
    return figures.filter((it) => !(areStale && parts.includes(it)));
  }

  // A kill is noticed only after the memory has been freed, so its figures are the highest just before it.
  highestBefore(t) {
    const { times, values } = this.series.find((series) => series.shape === "line") ?? this.series[0];
    const [at, end] = [this.times[times], after(this.times[times], t)];
    let best = end - 1;
    for (let index = Math.max(0, Math.min(end - 2, after(at, t - KILL_DELAY_S))); index < end; index++) {
      if (values[index] > values[best]) best = index;
    }
    return at[best] ?? t;
  }

  read(t) {
    this.reading = t;
    const pixel = (shown.span[1] - shown.span[0]) / this.width;
    const distance = (event) => Math.abs(event.t - t);
    const events = data.events.filter((it) => distance(it) < 6 * pixel).slice(-4);
    // On an event's mark, the tooltip shows the same time and step as the list of events.
    const mark = events.reduce((best, it) => (best && distance(best) <= distance(it) ? best : it), null);
    const kill = events.find((it) => it.kind === "killed");
    const isPast = !mark && t > data.duration + 2 * pixel;
    const step = mark ? mark.step : isPast ? null : stepAt(t);
    const rows = [formatTime(mark?.t ?? t, pixel) + (step === null ? "" : `, ${data.stepWord} ${step.toLocaleString("en")}`)];
    const figures = this.figuresAt(kill ? this.highestBefore(kill.t) : t, 2 * pixel);
    if (isPast) rows.push(data.running ? "not reached yet" : "after the end");
    else if (!figures.length) rows.push("no sample at this time");
    else rows.push(...figures.map(({ name, value }) => `${name}: ${size(value * this.unit)}`));
    rows.push(...events.map((it) => it.text));
    Object.assign(this.tip, { textContent: rows.join("\n"), hidden: false });
    // The tooltip goes below the plot, so that it hides none of the plot.
    const x = this.x(t);
    const top = this.svg.getBoundingClientRect().bottom - this.section.getBoundingClientRect().top;
    const left = Math.min(x - this.tip.offsetWidth / 2, this.section.clientWidth - this.tip.offsetWidth);
    Object.assign(this.tip.style, { left: `${Math.max(0, left)}px`, top: `${top}px` });
    for (const end of ["x1", "x2"]) this.cursor.setAttribute(end, x);
    if (this.dragged !== null) {
      this.choice.setAttribute("x", Math.min(x, this.x(this.dragged)));
      this.choice.setAttribute("width", Math.abs(x - this.x(this.dragged)));
    }
  }

  close() {
    [this.dragged, this.reading, this.tip.hidden] = [null, null, true];
    for (const end of ["x1", "x2"]) this.cursor.setAttribute(end, 0);
  }

  // The first key press puts the cursor on the highest peak. At an edge, the chart scrolls.
  moveReading(direction) {
    const [from, to] = shown.span;
    const next = this.reading === null ? (this.highestAt() ?? from) : this.reading + direction * KEY_STEP * (to - from);
    const t = Math.max(0, Math.min(whole[1], next));
    if (t < from || t > to) zoomAround(t, 1);
    this.read(t);
  }

  listen() {
    const { svg } = this;
    svg.onpointerdown = (event) => {
      this.dragged = this.timeAt(event);
      svg.setPointerCapture(event.pointerId);
      this.read(this.dragged);
    };
    svg.onpointermove = (event) => this.read(this.timeAt(event));
    svg.onpointerup = (event) => {
      const [from, to] = [this.dragged ?? this.timeAt(event), this.timeAt(event)].sort((a, b) => a - b);
      this.dragged = null;
      this.choice.setAttribute("width", 0);
      if (this.x(to) - this.x(from) > 6) this.close(), zoom(from, to);
      else this.tip.scrollIntoView({ block: "nearest" });
    };
    svg.onpointerleave = svg.onpointercancel = (event) => {
      // Lifting a finger fires `pointerleave`, but the tooltip should stay.
      if (event.type === "pointerleave" && event.pointerType === "touch") return;
      this.close();
    };
    addEventListener("click", ({ target }) => target.closest(".plot, button") || !target.isConnected || this.close());
    svg.ondblclick = () => zoom(...whole);
    const keys = {
      "+": () => this.zoomBy(0.5),
      "-": () => this.zoomBy(2),
      ArrowLeft: () => this.moveReading(-1),
      ArrowRight: () => this.moveReading(1),
      Escape: () => this.close(),
    };
    svg.onkeydown = (event) => void keys[event.key]?.();
  }
}

document.querySelectorAll(".chart").forEach((section, number) => new Chart(section, data.charts[number], number));
addEventListener("resize", () => show());
show();
