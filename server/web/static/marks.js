// Overflows, restarts and checkpoints, as drawn on a plot.

import { svg } from "./dom.js";
import { words } from "./format.js";
import { tone } from "./parts.js";

// Marks closer than this are drawn as one, which bounds their number by the plot's width.
const GAP_PX = 8;
const LABEL_PX_PER_LETTER = 7;
// More restarts than this would hide the curve, so they shrink to ticks.
const MOST_FULL_LINES = 16;

export const SHAPES = {
  overflow: "m-3.5,-6h7l-3.5,6z",
  checkpoint: "m0,-4l4,4l-4,4l-4,-4z",
};

// Each attempt but the first, with why the one before it ended. A pause or a move is no fault.
export function restartsOf(job) {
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

// Groups of the items that are in view, from left to right.
function clusters(items, x) {
  const groups = [];
  const inView = items.filter(({ step }) => step >= x.low && step <= x.high);
  for (const item of inView.sort((a, b) => a.step - b.step)) {
    const last = groups.at(-1);
    if (last && x.at(item.step) - x.at(last[0].step) < GAP_PX) last.push(item);
    else groups.push([item]);
  }
  return groups;
}

function symbols(kind, counts, steps, x, y) {
  const marked = steps.filter((_, index) => counts[index] > 0).map((step) => ({ step }));
  return clusters(marked, x).map(([{ step }]) =>
    svg("path", {
      class: kind,
      "data-step": step,
      d: `M${x.at(step).toFixed(1)},${y}${SHAPES[kind]}`,
    }),
  );
}

function restartLines(restarts, x, { top, bottom }, labelled) {
  const groups = clusters(restarts, x);
  const crowded = groups.length > MOST_FULL_LINES;
  return groups.map((group, index) => {
    const [{ step, cause }] = group;
    const left = Math.round(x.at(step)) + 0.5;
    const label = group.length > 1 ? `${group.length} restarts` : words(cause);
    const room = x.at(groups[index + 1]?.[0].step ?? x.high) - left;
    const kind = group.some((restart) => restart.fault) ? "restart" : "resume";
    return svg(
      "g",
      { class: crowded ? `${kind} crowded` : kind, "data-step": step },
      svg("path", { d: `M${left},${top}V${crowded ? top + 7 : bottom}` }),
      labelled &&
        !crowded &&
        room > label.length * LABEL_PX_PER_LETTER + GAP_PX &&
        svg("text", { x: left + 5, y: top + 12 }, label),
    );
  });
}

// Overflows sit above the frame and checkpoints on its floor.
export function drawMarks(series, restarts, x, frame, labelled) {
  return svg(
    "g",
    { class: "marks" },
    restartLines(restarts, x, frame, labelled),
    symbols("overflow", series.overflows, series.step, x, frame.top - 1),
    symbols("checkpoint", series.checkpoints, series.step, x, frame.bottom),
  );
}
