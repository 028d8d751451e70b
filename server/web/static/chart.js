// One plot of a series' columns against the step, as Plotly's traces and layout.

import { powerOfTwo, words } from "./format.js";
import { smoothed } from "./smoothing.js";

const MARGIN = { l: 48, r: 16, t: 10, b: 24, pad: 4 };
const LABEL_PX = 110;
// More restarts than this would hide the curve, so they shrink to ticks.
const MOST_FULL_LINES = 16;
// Beyond this many, sparse values are a line alone.
const MOST_DOTS = 60;

// `y2` runs from the plot's floor to its top.
function marks(plot, { series, restarts, range, width }, colour) {
  const symbols = (uid, counts, y, symbol) => {
    const x = series.step.filter((_, index) => counts[index] > 0);
    const marker = { symbol, size: 8, color: colour(uid) };
    return { uid, x, y: x.map(() => y), mode: "markers", marker, cliponaxis: false };
  };
  const shown = restarts.filter(({ step }) => step >= range[0] && step <= range[1]);
  const crowded = shown.length > MOST_FULL_LINES;
  const room = (LABEL_PX * (range[1] - range[0])) / width;
  const label = ({ step, cause }) =>
    plot.labelled &&
    !crowded &&
    step + room < range[1] &&
    shown.filter((other) => other.step >= step && other.step < step + room).length === 1
      ? ` ${words(cause)}`
      : "";
  const lines = (uid, some, color) => ({
    uid,
    x: some.flatMap(({ step }) => [step, step, null]),
    y: some.flatMap(() => (crowded ? [1, 0.94, null] : [0.96, 0, null])),
    text: some.flatMap((restart) => [label(restart), "", ""]),
    mode: "lines+text",
    textposition: "bottom right",
    textfont: { color },
    line: { color, width: 1, dash: crowded ? "solid" : "dot" },
  });
  const { true: faults = [], false: resumes = [] } = Object.groupBy(shown, ({ fault }) => fault);
  return [
    lines("restart", faults, colour("red")),
    lines("resume", resumes, colour("muted")),
    symbols("overflow", series.overflows, 1, "triangle-down"),
    symbols("checkpoint", series.checkpoints, 0, "diamond"),
  ].map((trace) => ({ ...trace, yaxis: "y2" }));
}

function powersOfTwo(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)].map(Math.log2);
  const stride = Math.ceil((high - low + 1) / 3);
  const tickvals = [0, 1, 2].map((index) => 2 ** (Math.floor(high) - index * stride));
  const range = [low - 0.5, high + 0.5].map((exponent) => exponent * Math.log10(2));
  return { type: "log", range, tickvals, ticktext: tickvals.map(powerOfTwo) };
}

// `plot` names its columns: `line`, a band from `low` to `high`, and sparse `dots`. Only `line` is
// required, and it may be `sparse` or `noisy` too. `baseline` is a dot at step 0.
// `colour` gives the value of one of the theme's colours.
export function chartOf(plot, scene, colour) {
  const { series, range, width } = scene;
  const column = (name, more) => ({ x: series.step, y: series[name], mode: "lines", ...more });
  const color = colour("series");
  // The outline keeps a spike that is one point wide in sight.
  const band = { line: { color, width: 1 }, opacity: 0.22, fillcolor: color };
  const count = (name) => series[name]?.filter((value) => value !== null).length;
  const modeOf = (name) => (count(name) <= MOST_DOTS ? "lines+markers" : "lines");
  const isSmoothed = plot.noisy && scene.smoothing > 0 && series.step.length > 1;
  const first = plot.baseline != null && range[0] === 0 ? [plot.baseline] : [];
  const data = [
    ...(series.width > 1 && plot.high
      ? [column(plot.low ?? plot.line, band), column(plot.high, { ...band, fill: "tonexty" })]
      : []),
    column(plot.line, {
      uid: "line",
      mode: series.step.length === 1 ? "markers" : plot.sparse ? modeOf(plot.line) : "lines",
      connectgaps: true,
      line: { color, width: 1.5, shape: plot.stairs ? "hv" : "linear" },
      // The pointer is followed on this one, and the page writes the read-out.
      hoverinfo: "none",
      opacity: isSmoothed ? 0.3 : 1,
    }),
    isSmoothed &&
      column(plot.line, {
        uid: "smoothed",
        y: smoothed(series[plot.line], scene.smoothing),
        connectgaps: true,
        line: { color, width: 1.5 },
      }),
    count(plot.dots) + first.length > 0 &&
      column(plot.dots, {
        uid: "validation",
        x: [...first.map(() => 0), ...series.step],
        y: [...first, ...series[plot.dots]],
        mode: modeOf(plot.dots),
        connectgaps: true,
        cliponaxis: false,
        line: { color: colour("validation"), width: 1.5 },
      }),
    ...marks(plot, scene, colour),
  ];
  const nticks = plot.height < 150 ? 4 : 7;
  const scale = plot.stairs
    ? powersOfTwo(series[plot.line])
    : { type: plot.logarithmic ? "log" : "linear", exponentformat: "e", nticks };
  return figureOf(data, { width, height: plot.height, range, scale }, colour);
}

// What Plotly needs to draw `traces` against the step.
export function figureOf(traces, { width, height, range, scale }, colour) {
  const layout = {
    width,
    height,
    margin: MARGIN,
    showlegend: false,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: colour("sans"), size: 11, color: colour("muted") },
    hovermode: "x",
    hoverdistance: -1,
    // A finger should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      range: [...range],
      dtick: range[1] - range[0] < 10 ? 1 : undefined,
      showgrid: false,
      zeroline: false,
      linecolor: colour("border"),
      showspikes: true,
      spikemode: "across",
      spikedash: "solid",
      spikethickness: -2,
      spikecolor: colour("muted"),
    },
    yaxis: { ...scale, fixedrange: true, zeroline: false, gridcolor: colour("faint") },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
  };
  return {
    data: traces.filter(Boolean).map((trace) => ({ hoverinfo: "skip", ...trace })),
    layout,
    config: { displayModeBar: false, doubleClick: false, showTips: false },
  };
}
