// A job's plots, over one range of steps. The server sums the steps up into about a point for every
// two pixels, so the work here does not grow with the job.

import { getJson } from "./api.js";
import { chartOf } from "./chart.js";
import { html, patch } from "./dom.js";
import { integer, powerOfTwo, real } from "./format.js";
import { empty, isSilentCommand, tone } from "./parts.js";
import { readOut } from "./read_out.js";
import { smoothingControl } from "./smoothing.js";

const PX_PER_POINT = 2;
const POINTS = { least: 50, most: 2000 };

// Each attempt but the first, with why the one before it ended. A pause or a move is no fault.
function restartsOf(job) {
  return job.attempts.slice(1).map((attempt, index) => {
    const { cause } = job.attempts[index];
    return {
      step: attempt.start_step,
      attempt: attempt.number,
      cause,
      fault: tone(cause) === "bad",
    };
  });
}

// `logged` is the name of the script's own value to plot, if it has any.
function plotsOf(job, series, logarithmic, logged) {
  const free = { logarithmic, format: real };
  const has = (column) => series[column].some((value) => value > 0);
  const scaled =
    job.spec.training?.precision === "fp16" || series.loss_scale.some((scale) => scale !== 1);
  return [
    {
      ...free,
      title: "Loss",
      line: "loss",
      low: "loss_min",
      high: "loss_max",
      dots: "validation_loss",
      height: scaled ? 230 : 290,
      labelled: true,
      noisy: true,
      baseline: job.results?.baseline_validation_loss,
    },
    scaled && {
      title: "Loss scale",
      line: "loss_scale",
      height: 130,
      stairs: true,
      format: powerOfTwo,
    },
    {
      ...free,
      title: "Gradient norm",
      line: "grad_norm",
      high: "grad_norm_max",
      height: 130,
      noisy: true,
    },
    has("learning_rate") && { ...free, title: "Learning rate", line: "learning_rate", height: 110 },
    has("tokens_per_second") && {
      title: "Tokens a second",
      line: "tokens_per_second",
      height: 110,
      noisy: true,
      format: (value) => integer(Math.round(value)),
    },
    logged && { format: real, title: logged, line: "chosen", height: 160, sparse: true },
  ].filter(Boolean);
}

function caption(plot, series) {
  const latest = (column) => series[column]?.findLast((value) => value !== null);
  const validation = latest(plot.dots);
  return [
    html("h3", {}, plot.title),
    html("span", { class: "latest" }, plot.format(latest(plot.line))),
    validation !== undefined && [
      html("h3", {}, "Validation"),
      html("span", { class: "latest validation" }, real(validation)),
    ],
  ];
}

function legend(restarts) {
  const entry = (kind, symbol, label) => html("li", {}, html("b", { class: kind }, symbol), label);
  return [
    entry("overflow", "▼", "Overflow"),
    entry("checkpoint", "◆", "Checkpoint"),
    entry("restart", "┊", "Restart"),
    restarts.some((restart) => !restart.fault) && entry("resume", "┊", "Resume"),
  ];
}

export function plotsPanel(refresh) {
  // The steps asked for, or null for all; and what was last loaded.
  let zoom = null;
  let loaded = null;
  // What is drawn, and the index of the point that is read out.
  let scene = null;
  let point = null;

  function zoomTo(range) {
    zoom = range;
    refresh();
  }
  const key = html("ul", { class: "legend" });
  const logarithmic = html("input", { type: "checkbox", onchange: draw });
  const smoothing = smoothingControl(draw);
  const choice = html("select", { name: "logged", onchange: draw });
  const chooser = html("label", { hidden: true }, "Logged", choice);
  const zoomControl = html("span", { class: "zoom muted" });
  const figures = html("div");
  // By column. Plotly owns what is inside their drawings, so they are kept and never patched.
  const charts = new Map();
  const box = html("div", { class: "read-out", role: "status", hidden: true });
  const area = html("div", { class: "plot-area", tabindex: 0, onkeydown }, figures, box);
  area.onblur = () => read(null);
  const element = html(
    "section",
    { class: "card plots" },
    html(
      "header",
      {},
      html("h2", {}, "Training"),
      key,
      zoomControl,
      chooser,
      smoothing.element,
      html("label", {}, logarithmic, "Log axes"),
    ),
    area,
  );
  const observer = new ResizeObserver(() => requestAnimationFrame(draw));
  observer.observe(area);

  function read(index) {
    point = scene && index in scene.series.step ? index : null;
    box.hidden = point === null;
    if (box.hidden) return;
    patch(box, readOut(scene, point));
    box.classList.toggle("left", 2 * point > scene.series.step.length);
  }

  function onkeydown(event) {
    if (event.key === "Escape") zoomTo(null);
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!scene || !move || event.altKey || event.metaKey) return;
    event.preventDefault();
    const { step } = scene.series;
    const index = Math.max(0, Math.min(step.length - 1, (point ?? Infinity) + move));
    Plotly.Fx.hover(charts.get("loss").lastChild, { xval: step[index] });
    read(index);
  }

  function listen(drawing) {
    drawing.on("plotly_hover", ({ points }) => read(points[0].pointIndex));
    drawing.on("plotly_unhover", () => read(null));
    drawing.on("plotly_doubleclick", () => zoomTo(null));
    drawing.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
      if (from + to > 0) zoomTo({ from: Math.max(1, Math.floor(from)), to: Math.ceil(to) });
    });
  }

  function figureOf({ line }) {
    if (!charts.has(line)) {
      const drawing = html("div", { role: "img" });
      charts.set(line, html("figure", { class: line }, html("figcaption"), drawing));
    }
    return charts.get(line);
  }

  function draw() {
    const width = area.clientWidth;
    if (!loaded || width < 100) return;
    const { job, range } = loaded;
    const names = Object.keys(loaded.series.logged);
    patch(
      choice,
      names.map((name) => html("option", { value: name, "data-key": name }, name)),
    );
    chooser.hidden = names.length === 0;
    const series = { ...loaded.series, chosen: loaded.series.logged[choice.value] };
    const restarts = restartsOf(job);
    patch(key, legend(restarts));
    patch(
      zoomControl,
      !range
        ? "Drag to zoom"
        : [
            `Steps ${integer(range.from)} – ${integer(range.to)} `,
            html("button", { class: "link", onclick: () => zoomTo(null) }, "Show all"),
          ],
    );
    if (series.step.length === 0) {
      const none = isSilentCommand(job)
        ? "The command has reported no step. What it prints is under Log."
        : "No step has finished.";
      figures.replaceChildren(empty(range ? "No step is in this range." : none));
      scene = null;
      read(null);
      return;
    }
    const plots = plotsOf(job, series, logarithmic.checked, choice.value);
    const steps = [Math.max(0, series.step[0] - series.width), series.step.at(-1)];
    scene = { series, restarts, range: steps, width, plots, smoothing: smoothing.weight() };
    const wanted = plots.map(figureOf);
    if (
      wanted.some((figure, index) => figure !== figures.children[index]) ||
      figures.children.length > wanted.length
    )
      figures.replaceChildren(...wanted);
    plots.forEach((plot, index) => {
      const { firstChild: heading, lastChild: drawing } = wanted[index];
      const style = getComputedStyle(drawing);
      const isNew = !drawing.on;
      drawing.ariaLabel = `${plot.title} by step`;
      patch(heading, caption(plot, series));
      Plotly.react(
        drawing,
        chartOf(plot, scene, (name) => style.getPropertyValue(`--${name}`)),
      );
      if (isNew) listen(drawing);
    });
    read(point);
  }

  async function load(job, signal) {
    const range = zoom;
    const points = Math.max(
      POINTS.least,
      Math.min(POINTS.most, Math.round(area.clientWidth / PX_PER_POINT)),
    );
    const [series] = await Promise.all([
      getJson(`jobs/${job.id}/series`, { points, ...range }, signal),
      // It is large, so only this panel waits for it.
      import("./plotly.min.js"),
    ]);
    loaded = { job, range, series };
    draw();
  }

  function close() {
    observer.disconnect();
    charts.forEach((figure) => Plotly.purge(figure.lastChild));
  }

  return { element, load, close };
}
