// The curves of several jobs, on the same axes.

import { getJson } from "./api.js";
import { figureOf } from "./chart.js";
import { html, patch } from "./dom.js";
import { jobLink } from "./parts.js";
import { smoothed, smoothingControl } from "./smoothing.js";

const POINTS = 400;
const COLOURS = 8;
const HEIGHT_PX = 260;
const PLOTS = [
  { title: "Validation loss", column: "validation_loss", sparse: true },
  { title: "Loss", column: "loss", noisy: true },
  { title: "Learning rate", column: "learning_rate" },
  { title: "Gradient norm", column: "grad_norm", noisy: true },
];

function traceOf(plot, { job, series }, weight, line) {
  const baseline = plot.column === "validation_loss" && job.results?.baseline_validation_loss;
  const values = plot.logged ? series.logged[plot.title] : series[plot.column];
  const y = (plot.noisy ? smoothed(values, weight) : values) ?? [];
  const points = [[0, baseline || null], ...y.map((value, at) => [series.step[at], value])].filter(
    ([, value]) => value !== null,
  );
  return {
    uid: job.id,
    x: points.map(([step]) => step),
    y: points.map(([, value]) => value),
    mode: plot.sparse && points.length <= 60 ? "lines+markers" : "lines",
    line,
    cliponaxis: false,
    // Plotly reads a name as markup, so it gets the id and the legend the name.
    name: job.id,
    hoverinfo: "y+name",
  };
}

export function overlayPanel() {
  let runs = [];
  const key = html("ul", { class: "legend" });
  const smoothing = smoothingControl(draw);
  const logarithmic = html("input", { type: "checkbox", onchange: draw });
  const area = html("div", { class: "overlay" });
  const element = html(
    "section",
    { class: "card plots" },
    html(
      "header",
      {},
      html("h2", {}, "Curves"),
      key,
      smoothing.element,
      html("label", {}, logarithmic, "Log axes"),
    ),
    area,
  );
  // By title. Plotly owns what is inside their drawings, so they are kept and never patched.
  const figures = new Map();
  const observer = new ResizeObserver(() => requestAnimationFrame(draw));
  observer.observe(area);

  function drawingOf({ title, column = "logged" }) {
    const id = `${column} ${title}`;
    if (!figures.has(id)) {
      const caption = html("figcaption", {}, html("h3", {}, title));
      const drawing = html("div", { role: "img", "aria-label": `${title} by step` });
      figures.set(id, area.appendChild(html("figure", { class: column }, caption, drawing)));
    }
    return figures.get(id).lastChild;
  }

  function draw() {
    if (runs.length === 0 || area.clientWidth < 100) return;
    const style = getComputedStyle(area);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    const lineOf = (index) => ({
      color: colour(`run-${index % COLOURS}`),
      dash: index < COLOURS ? "solid" : "dot",
      width: 1.5,
    });
    const entry = ({ job, title }, index) =>
      html(
        "li",
        { "data-key": job.id },
        html("b", { class: `run-${index % COLOURS}` }, index < COLOURS ? "━" : "┅"),
        jobLink(job.id, title),
      );
    patch(key, runs.map(entry));
    const names = new Set(runs.flatMap(({ series }) => Object.keys(series.logged)));
    const logged = [...names].toSorted().map((title) => ({ title, logged: true, sparse: true }));
    const range = [0, Math.max(1, ...runs.map(({ job }) => job.step))];
    const scale = { type: logarithmic.checked ? "log" : "linear", exponentformat: "e", nticks: 7 };
    const drawn = [...PLOTS, ...logged]
      .map((plot) => [
        plot,
        runs.map((run, at) => traceOf(plot, run, smoothing.weight(), lineOf(at))),
      ])
      .filter(([, traces]) => traces.some(({ y }) => y.some((value) => value !== 0)))
      .map(([plot, traces]) => [drawingOf(plot), traces]);
    // Only now that all are in the grid is their width known.
    for (const [drawing, traces] of drawn) {
      const width = drawing.parentNode.clientWidth;
      const figure = figureOf(traces, { width, height: HEIGHT_PX, range, scale }, colour);
      // A zoom outlives a poll, and a double click ends it.
      figure.layout.uirevision = "kept";
      figure.config.doubleClick = "reset";
      Plotly.react(drawing, figure);
    }
  }

  // Each of `wanted` is {job, title}.
  async function load(wanted, signal) {
    const withSeries = async (run) => {
      const known = runs.find(({ job }) => job.id === run.job.id);
      const stamp = ({ job }) => `${job.step} ${job.attempts.length} ${job.state}`;
      const series =
        known && stamp(known) === stamp(run)
          ? known.series
          : await getJson(`jobs/${run.job.id}/series`, { points: POINTS }, signal);
      return { ...run, series };
    };
    [, ...runs] = await Promise.all([import("./plotly.min.js"), ...wanted.map(withSeries)]);
    draw();
  }

  function close() {
    observer.disconnect();
    figures.forEach((figure) => Plotly.purge(figure.lastChild));
  }

  return { element, load, close };
}
