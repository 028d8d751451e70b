// What a job is and how far it has come.

import { html } from "./dom.js";
import { bytes, count, dateTime, duration, elapsed, integer, percent } from "./format.js";
import { badge, isSilentCommand, shareTile, tile, tone } from "./parts.js";

// The spec has all of it.
const LONGEST_COMMAND = 160;

function work({ spec, model_revision: revision }) {
  if (!spec.command?.length) {
    return { Model: spec.model.path + (revision && ` at ${revision.slice(0, 12)}`) };
  }
  const words = spec.command.map((word) => (/^\S+$/.test(word) ? word : JSON.stringify(word)));
  const line = words.join(" ");
  const shown = line.length > LONGEST_COMMAND ? `${line.slice(0, LONGEST_COMMAND)}…` : line;
  return { Command: html("code", {}, shown) };
}

function safeState(job) {
  const safe = job.copied ?? job.checkpointed;
  if (job.end_time || job.state === "PAUSED" || !(safe || job.save_error)) return {};
  const where = job.copied ? "on two nodes" : "in the storage";
  return {
    Safe: safe ? `step ${integer(safe.step)} ${where}, ${elapsed(safe.time)} old` : "nothing yet",
    ...(job.save_error && { Saving: job.save_error }),
  };
}

function facts(job) {
  return Object.entries({
    ID: html("code", {}, job.id),
    User: job.user,
    Priority: job.spec.priority ?? 0,
    ...work(job),
    Submitted: dateTime(job.create_time),
    ...safeState(job),
  }).map(([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value)));
}

function tiles(job) {
  const lost = (field) => job.attempts.reduce((total, attempt) => total + attempt[field], 0);
  const last = job.attempts.at(-1);
  const precision = job.spec.training?.precision;
  return [
    isSilentCommand(job)
      ? tile("Steps", "–", "none reported")
      : shareTile("Steps", job.step, job.total_steps, tone(job.state)),
    tile(
      "Elapsed",
      last ? elapsed(job.attempts[0].start_time, last.end_time) : "–",
      last ? `in ${count(job.attempts.length, "attempt")}` : "not started",
    ),
    tile("Goodput", job.step > 0 ? percent(job.goodput) : "–", "of time on kept steps"),
    tile(
      "Restarts",
      integer(job.restarts),
      job.restarts > 0 && !isSilentCommand(job)
        ? `cost ${count(lost("lost_steps"), "step")}, ${duration(lost("lost_seconds"))}`
        : "after faults",
    ),
    tile(
      precision ? `Overflows in ${precision}` : "Overflows",
      integer(job.overflows),
      `${integer(job.skipped_steps)} skipped, ${integer(job.widened_steps)} widened`,
    ),
    tile("Stored", bytes(job.stored_bytes), "in checkpoints"),
  ];
}

// A script's traceback can fill a screen, and its attempt shows it.
function reason(job) {
  if (!job.spec.command?.length) return job.state_reason;
  return job.state_reason.replace(/( Its log ends:)?\n.*/s, "");
}

export function summary(job) {
  return [
    html(
      "header",
      {},
      html(
        "div",
        { class: "headline" },
        html("h1", {}, job.name),
        badge(job.state),
        html("p", { class: "muted" }, reason(job)),
      ),
      html("dl", { class: "facts" }, facts(job)),
    ),
    html("dl", { class: "tiles" }, tiles(job)),
  ];
}
