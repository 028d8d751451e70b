// What a job is and how far it has come.

import { html } from "./dom.js";
import { bytes, count, dateTime, duration, elapsed, integer, percent, real } from "./format.js";
import {
  badge,
  facts,
  isCommand,
  isSilentCommand,
  jobLink,
  labelsOf,
  shareTile,
  tile,
  tone,
} from "./parts.js";

// The spec has all of it.
const LONGEST_COMMAND = 160;

function commandOf(job) {
  if (!isCommand(job)) return {};
  const words = job.spec.command.map((word) => (/^\S+$/.test(word) ? word : JSON.stringify(word)));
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

// A tracker's run is an address or a folder.
function trackerRun([name, run]) {
  return [name, /^https?:\/\//.test(run) ? html("a", { href: run, rel: "noreferrer" }, run) : run];
}

function identity(job) {
  const labels = labelsOf(job);
  const forked = ({ id, name, step }) => [jobLink(id, name), ` at step ${integer(step)}`];
  return facts([
    ...Object.entries({
      ID: html("code", {}, job.id),
      User: job.user,
      Priority: job.spec.priority ?? 0,
      ...commandOf(job),
      Submitted: dateTime(job.create_time),
      ...safeState(job),
    }),
    labels.length > 0 && ["Labels", labels],
    job.spec.after && ["After", jobLink(job.spec.after)],
    ...job.lineage.map((each, index) => [index ? "and that from" : "Forked from", forked(each)]),
    job.sweep && ["Sweep", html("a", { href: `#/sweeps/${job.sweep}` }, job.sweep)],
    ...Object.entries(job.tracker_runs).toSorted().map(trackerRun),
  ]);
}

function changes(job) {
  const text = ({ step, field, before, after }) =>
    `${field} from ${before || "none"} to ${after || "none"}, after step ${integer(step)}`;
  return job.changes.length > 0 && ["Changed", job.changes.map(text).join("\n")];
}

function resultTiles({ results }) {
  const { best_validation_loss: best, baseline_validation_loss: baseline } = results;
  return [
    results.validation_loss != null &&
      tile(
        "Validation loss",
        real(results.validation_loss),
        `best ${real(best)} at step ${integer(results.best_step)}` +
          (baseline == null ? "" : `, from ${real(baseline)}`),
      ),
    results.token_accuracy != null &&
      tile("Token accuracy", percent(results.token_accuracy, 1), "on the validation data"),
    tile("Training loss", real(results.loss), "mean of the last 20 steps"),
  ];
}

function tiles(job, precision) {
  const lost = (field) => job.attempts.reduce((total, attempt) => total + attempt[field], 0);
  const last = job.attempts.at(-1);
  return [
    isSilentCommand(job)
      ? tile("Steps", "–", "none reported")
      : shareTile("Steps", job.step, job.total_steps, tone(job.state)),
    tile(
      "Elapsed",
      last ? elapsed(job.attempts[0].start_time, last.end_time) : "–",
      last ? `in ${count(job.attempts.length, "attempt")}` : "not started",
    ),
    tile("Goodput", job.step > 0 ? percent(job.goodput) : "–", "of time on kept work"),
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
  if (!isCommand(job)) return job.activity || job.state_reason;
  return job.state_reason.replace(/( Its log ends:)?\n.*/s, "");
}

export function summary(job, settings) {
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
      identity(job),
      facts([...settings.lines, changes(job)]),
    ),
    job.results?.loss != null && html("dl", { class: "tiles" }, resultTiles(job)),
    html("dl", { class: "tiles" }, tiles(job, settings.precision)),
  ];
}
