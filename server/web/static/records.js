// A job's events and checkpoints, newest first.

import { getJson } from "./api.js";
import { html, patch } from "./dom.js";
import { bytes, dateTime, integer, real } from "./format.js";
import { badge, empty, table } from "./parts.js";

const EVENTS_SHOWN = 200;
const CHECKPOINTS_PAGE = 1000;

const EVENT_COLUMNS = [
  { title: "Time", class: "time extra", cell: (event) => dateTime(event.time) },
  { title: "Attempt", class: "number extra", cell: (event) => event.attempt || "–" },
  { title: "Step", class: "number", cell: (event) => integer(event.step) },
  { title: "Kind", class: "extra", cell: (event) => badge(event.kind) },
  { title: "Message", class: "prose", cell: (event) => event.message },
];

const CHECKPOINT_COLUMNS = [
  { title: "Time", class: "time extra", cell: (saved) => dateTime(saved.create_time) },
  { title: "Step", class: "number", cell: (saved) => integer(saved.step) },
  { title: "State", cell: (saved) => badge(saved.state) },
  { title: "Validation loss", class: "number extra", cell: (saved) => real(saved.validation_loss) },
  {
    title: "Size",
    class: "number extra",
    cell: (saved) => bytes(saved.files.reduce((total, file) => total + Number(file.bytes), 0)),
  },
  { title: "Folder", class: "prose", cell: (saved) => html("code", {}, saved.path) },
];

export function eventsPanel() {
  const element = html("div", { class: "pane scrolls events" });
  async function load(job, signal) {
    const { events } = await getJson(`jobs/${job.id}/events`, { page_size: EVENTS_SHOWN }, signal);
    const earlier = events[0]?.number > 1;
    patch(
      element,
      table(EVENT_COLUMNS, events.toReversed(), (event) => event.number),
      earlier &&
        empty(["For the earlier ones, run ", html("code", {}, `ballast events ${job.id}`), "."]),
    );
  }
  return { element, load };
}

export function checkpointsPanel() {
  const element = html("div", { class: "pane scrolls checkpoints" });
  async function load(job, signal) {
    const page = await getJson(
      `jobs/${job.id}/checkpoints`,
      { page_size: CHECKPOINTS_PAGE },
      signal,
    );
    const kept = page.checkpoints.toReversed();
    patch(
      element,
      page.next_page_token &&
        empty(["For the newer ones, run ", html("code", {}, `ballast checkpoints ${job.id}`), "."]),
      kept.length > 0
        ? table(CHECKPOINT_COLUMNS, kept, (saved) => saved.path)
        : empty("No checkpoint is kept."),
    );
  }
  return { element, load };
}
