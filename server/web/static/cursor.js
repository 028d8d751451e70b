// What the pointer and the keys do over the plots: read out a point, and pick steps to zoom to.

import { html, patch } from "./dom.js";
import { integer, powerOfTwo, real, words } from "./format.js";

const LEAST_DRAG_PX = 6;
const MOST_RESTARTS_LISTED = 3;
// A restart is one step wide, which at a million steps nobody can point at.
const RESTART_REACH_PX = 4;

function nearest(steps, step) {
  const after = steps.findIndex((each) => each >= step);
  if (after < 0) return steps.length - 1;
  return after > 0 && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}

function readOut({ series, restarts, x, charts }, index) {
  const at = (column) => series[column][index];
  const last = at("step");
  const first = (series.step[index - 1] ?? Math.max(x.low, last - series.width)) + 1;
  const many = first < last;
  const near = restarts.filter(
    ({ step }) =>
      (step >= first && step <= last) || Math.abs(x.at(step) - x.at(last)) <= RESTART_REACH_PX,
  );
  const rows = [
    [many ? "Mean loss" : "Loss", real(at("loss"))],
    many && ["Loss range", `${real(at("loss_min"))} – ${real(at("loss_max"))}`],
    at("validation_loss") != null && ["Validation loss", real(at("validation_loss"))],
    charts.some(({ plot }) => plot.line === "loss_scale") && [
      many ? "Lowest scale" : "Loss scale",
      powerOfTwo(at("loss_scale")),
    ],
    [many ? "Mean norm" : "Gradient norm", real(at("grad_norm"))],
    many && ["Highest norm", real(at("grad_norm_max"))],
    at("overflows") > 0 && ["Overflows", integer(at("overflows"))],
    at("checkpoints") > 0 && ["Checkpoints", integer(at("checkpoints"))],
    ...near
      .slice(0, MOST_RESTARTS_LISTED)
      .map(({ attempt, cause }) => [`Attempt ${attempt} after`, words(cause)]),
    near.length > MOST_RESTARTS_LISTED && ["More restarts", near.length - MOST_RESTARTS_LISTED],
  ];
  return [
    html(
      "strong",
      {},
      many ? `Steps ${integer(first)} – ${integer(last)}` : `Step ${integer(last)}`,
    ),
    html(
      "dl",
      {},
      rows.map((row) => row && [html("dt", {}, row[0]), html("dd", {}, row[1])]),
    ),
  ];
}

// Lays itself over `area`. Call `show` with each new scene, or with null while there is none.
export function attachCursor(area, zoomTo) {
  const rule = html("div", { class: "rule" });
  const range = html("div", { class: "range" });
  const box = html("div", { class: "read-out", role: "status" });
  const layer = html("div", { class: "cursor", hidden: true }, range, rule, box);
  area.append(layer);
  let scene = null;
  // In pixels from the area's corner.
  let pointer = null;
  let dragFrom = null;

  function place(node, left, top) {
    node.style.translate = `${left}px ${top}px`;
    return node;
  }

  function draw() {
    layer.hidden = !scene || !pointer;
    if (layer.hidden) return;
    const index = nearest(scene.series.step, scene.x.valueAt(pointer.x));
    const left = scene.x.at(scene.series.step[index]);
    place(rule, left, 0).replaceChildren(
      ...scene.charts.flatMap(({ top, yOf }) =>
        Number.isNaN(yOf(index)) ? [] : [place(html("i"), 0, top + yOf(index))],
      ),
    );
    range.hidden = dragFrom === null;
    place(range, Math.min(dragFrom, pointer.x), 0).style.width =
      `${Math.abs(dragFrom - pointer.x)}px`;
    patch(box, readOut(scene, index));
    const fitsRight = left + 14 + box.offsetWidth < area.clientWidth;
    place(
      box,
      fitsRight ? left + 14 : Math.max(0, left - 14 - box.offsetWidth),
      Math.max(0, Math.min(pointer.y + 14, area.clientHeight - box.offsetHeight)),
    );
  }

  function follow(event) {
    if (!scene) return;
    const { x } = scene;
    const corner = area.getBoundingClientRect();
    pointer = {
      x: Math.max(x.at(x.low), Math.min(x.at(x.high), event.clientX - corner.left)),
      y: event.clientY - corner.top,
    };
    draw();
  }

  function leave() {
    pointer = dragFrom = null;
    draw();
  }

  area.onpointermove = follow;
  area.onpointercancel = area.onblur = leave;
  // A finger leaves as soon as it lifts, and its read-out should stay.
  area.onpointerleave = (event) => event.pointerType !== "touch" && leave();
  area.ondblclick = () => zoomTo(null);
  area.onpointerdown = (event) => {
    if (!scene || event.button !== 0) return;
    follow(event);
    dragFrom = pointer.x;
    area.setPointerCapture(event.pointerId);
  };
  area.onpointerup = () => {
    if (scene && dragFrom !== null && Math.abs(pointer.x - dragFrom) >= LEAST_DRAG_PX) {
      const ends = [dragFrom, pointer.x].map(scene.x.valueAt);
      zoomTo({
        from: Math.max(1, Math.floor(Math.min(...ends))),
        to: Math.ceil(Math.max(...ends)),
      });
    }
    dragFrom = null;
    draw();
  };
  area.onkeydown = (event) => {
    if (event.key === "Escape") zoomTo(null);
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!scene || !move || event.altKey || event.metaKey) return;
    event.preventDefault();
    const {
      series: { step: steps },
      x,
    } = scene;
    const index = pointer ? nearest(steps, x.valueAt(pointer.x)) + move : steps.length - 1;
    if (index in steps) pointer = { x: x.at(steps[index]), y: pointer?.y ?? 0 };
    draw();
  };

  return {
    show(next) {
      scene = next;
      draw();
    },
  };
}
