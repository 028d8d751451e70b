// Draws one plot of a series' columns against the step.

import { svg } from "./dom.js";
import { drawMarks } from "./marks.js";

export const MARGIN = { left: 48, right: 16, top: 10, bottom: 24 };
const PX_PER_TICK = 28;
// Beyond this many, a sparse column is a line alone.
const MOST_DOTS = 60;

function path(points) {
  return points
    .map(([x, y], index) => `${index > 0 ? "L" : "M"}${x.toFixed(1)},${y.toFixed(1)}`)
    .join("");
}

// Changes at a point's own step, so that a drop lies under its overflow's mark.
function stairs(points) {
  return points.flatMap(([x, y], index) =>
    index > 0
      ? [
          [x, points[index - 1][1]],
          [x, y],
        ]
      : [[x, y]],
  );
}

function grid(x, y, { left, right, bottom }) {
  return svg(
    "g",
    { class: "grid" },
    y.ticks.map(({ value, label }) => [
      svg("path", { d: `M${left},${Math.round(y.at(value)) + 0.5}H${right}` }),
      svg("text", { x: left - 8, y: y.at(value) + 4, "text-anchor": "end" }, label),
    ]),
    svg("path", { class: "floor", d: `M${left},${bottom + 0.5}H${right}` }),
    x.ticks.map(({ value, label }) => {
      const fits = x.at(value) + 3.5 * label.length < right + MARGIN.right;
      return (
        fits && svg("text", { x: x.at(value), y: bottom + 18, "text-anchor": "middle" }, label)
      );
    }),
  );
}

// `plot` names its columns: `line`, a band from `low` to `high`, and sparse `dots`. Only `line` is
// required. Returns the drawing, and `yOf(index)`, the line's height at a point, or NaN.
export function drawChart(plot, { series, restarts, x, width }) {
  const frame = {
    left: MARGIN.left,
    right: width - MARGIN.right,
    top: MARGIN.top,
    bottom: plot.height - MARGIN.bottom,
  };
  const drawable = (value) => Number.isFinite(value) && (value > 0 || !plot.logarithmic);
  const values = [plot.line, plot.low, plot.high, plot.dots]
    .flatMap((name) => series[name] ?? [])
    .filter(drawable);
  if (values.length === 0) values.push(1);
  const y = plot.axis(
    Math.min(...values),
    Math.max(...values),
    [frame.bottom, frame.top],
    Math.floor((frame.bottom - frame.top) / PX_PER_TICK),
  );
  const points = (name) =>
    (series[name] ?? []).flatMap((value, index) =>
      drawable(value) ? [[x.at(series.step[index]), y.at(value)]] : [],
    );

  const line = points(plot.line);
  const dots = points(plot.dots);
  const band = [...points(plot.high), ...points(plot.low ?? plot.line).reverse()];
  const circle =
    (kind) =>
    ([cx, cy]) =>
      svg("circle", { class: kind, cx, cy, r: 3 });
  const drawing = svg(
    "svg",
    { width, height: plot.height, role: "img", "aria-label": `${plot.title} by step` },
    grid(x, y, frame),
    drawMarks(series, restarts, x, frame, plot.labelled),
    series.width > 1 && plot.high && svg("path", { class: "band", d: path(band) }),
    svg("path", { class: "line", d: path(plot.stairs ? stairs(line) : line) }),
    line.length === 1 && line.map(circle("lone")),
    dots.length > 0 &&
      svg(
        "g",
        { class: "validation" },
        svg("path", { d: path(dots) }),
        dots.length <= MOST_DOTS && dots.map(circle()),
      ),
  );
  const yOf = (index) =>
    drawable(series[plot.line][index]) ? y.at(series[plot.line][index]) : NaN;
  return { drawing, yOf };
}
