// A job's plots, over one range of steps. The server sums the steps up into about a point for every
// two pixels, so the work here does not grow with the job.

import { getJson } from "./api.js";
import { linearAxis, logAxis, powerOfTwoAxis, stepAxis } from "./axes.js";
import { drawChart, MARGIN } from "./chart.js";
import { attachCursor } from "./cursor.js";
import { html, patch, svg } from "./dom.js";
import { integer, powerOfTwo, real } from "./format.js";
import { restartsOf, SHAPES } from "./marks.js";
import { empty, isSilentCommand } from "./parts.js";

const PX_PER_POINT = 2;
const POINTS = { least: 50, most: 2000 };

function plotsOf(job, series, logarithmic) {
  const free = { logarithmic, axis: logarithmic ? logAxis : linearAxis, format: real };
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
      height: scaled ? 230 : 330,
      labelled: true,
    },
    scaled && {
      title: "Loss scale",
      line: "loss_scale",
      height: 130,
      stairs: true,
      logarithmic: true,
      axis: powerOfTwoAxis,
      format: powerOfTwo,
    },
    {
      ...free,
      title: "Gradient norm",
      line: "grad_norm",
      high: "grad_norm_max",
      height: scaled ? 130 : 190,
    },
  ].filter(Boolean);
}

function caption(plot, series) {
  const validation = series[plot.dots]?.findLast((value) => value !== null);
  return html(
    "figcaption",
    {},
    html("h3", {}, plot.title),
    html("span", { class: "latest" }, plot.format(series[plot.line].at(-1))),
    validation !== undefined && [
      html("h3", {}, "Validation"),
      html("span", { class: "latest validation" }, real(validation)),
    ],
  );
}

function legend(restarts) {
  const entry = (kind, d, label) =>
    html(
      "li",
      {},
      svg("svg", { class: kind, width: 10, height: 12, "aria-hidden": "true" }, svg("path", { d })),
      label,
    );
  return [
    entry("overflow", `M5,9${SHAPES.overflow}`, "Overflow"),
    entry("checkpoint", `M5,6${SHAPES.checkpoint}`, "Checkpoint"),
    entry("restart", "M5.5,0V12", "Restart"),
    restarts.some((restart) => !restart.fault) && entry("resume", "M5.5,0V12", "Resume"),
  ];
}

export function plotsPanel(refresh) {
  // The steps asked for, or null for all; and what was last loaded.
  let zoom = null;
  let loaded = null;

  function zoomTo(range) {
    zoom = range;
    refresh();
  }
  const key = html("ul", { class: "legend" });
  const logarithmic = html("input", { type: "checkbox", onchange: draw });
  const zoomControl = html("span", { class: "zoom muted" });
  const figures = html("div");
  const area = html("div", { class: "plot-area", tabindex: 0 }, figures);
  const cursor = attachCursor(area, zoomTo);
  const element = html(
    "section",
    { class: "card plots" },
    html(
      "header",
      {},
      html("h2", {}, "Training"),
      key,
      zoomControl,
      html("label", {}, logarithmic, "Log axes"),
    ),
    area,
  );
  const observer = new ResizeObserver(() => requestAnimationFrame(draw));
  observer.observe(area);

  function draw() {
    const width = area.clientWidth;
    if (!loaded || width <= MARGIN.left + MARGIN.right) return;
    const { job, series, range } = loaded;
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
      patch(figures, empty(range ? "No step is in this range." : none));
      cursor.show(null);
      return;
    }
    const low = Math.max(0, series.step[0] - series.width);
    const x = stepAxis(low, series.step.at(-1), [MARGIN.left, width - MARGIN.right]);
    const scene = { series, restarts, x, width };
    const charts = plotsOf(job, series, logarithmic.checked).map((plot) => ({
      plot,
      ...drawChart(plot, scene),
    }));
    patch(
      figures,
      charts.map(({ plot, drawing }) =>
        html("figure", { class: plot.line, "data-key": plot.line }, caption(plot, series), drawing),
      ),
    );
    const { top } = area.getBoundingClientRect();
    figures.querySelectorAll("svg").forEach((drawing, index) => {
      charts[index].top = drawing.getBoundingClientRect().top - top;
    });
    cursor.show({ ...scene, charts });
  }

  async function load(job, signal) {
    const range = zoom;
    const points = Math.max(
      POINTS.least,
      Math.min(POINTS.most, Math.round(area.clientWidth / PX_PER_POINT)),
    );
    loaded = {
      job,
      range,
      series: await getJson(`jobs/${job.id}/series`, { points, ...range }, signal),
    };
    draw();
  }

  return { element, load, close: () => observer.disconnect() };
}
