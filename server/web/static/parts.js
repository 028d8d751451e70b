// Pieces that several views share.

import { queryString } from "./api.js";
import { html } from "./dom.js";
import { integer, words } from "./format.js";

// The colour of each state, cause and kind of event. Any other is grey.
const TONES = {
  active: ["RUNNING", "PREPARING"],
  good: ["SUCCEEDED", "COMPLETED", "READY", "COMMITTED", "CHECKPOINT_COMMITTED"],
  warn: [
    "RECOVERING",
    "DRAINING",
    "LEAVING",
    "WARNING",
    "OVERFLOWED",
    "BATCH_SKIPPED",
    "STEP_WIDENED",
    "STORAGE_SLOW",
    "STRAGGLER",
    "SETTINGS_CHANGED",
  ],
  bad: [
    "FAILED",
    "CRASH",
    "OUT_OF_MEMORY",
    "HANG",
    "NODE_LOST",
    "DIVERGED",
    "STORAGE",
    "INVALID",
    "SET_ASIDE",
    "DISCONNECTED",
    "DAMAGED",
    "CHECKPOINT_DAMAGED",
    "CHECKPOINT_FAILED",
    "RESTART_LOOP",
    "NODE_SET_ASIDE",
  ],
};

export function tone(name) {
  return Object.keys(TONES).find((key) => TONES[key].includes(name)) ?? "plain";
}

export function badge(name, text = words(name)) {
  return html("span", { class: `badge ${tone(name)}` }, text);
}

export function meter(value, most, toneName = "active") {
  return html("progress", { class: toneName, value, max: Math.max(most, 1) });
}

export function tile(label, value, note) {
  return html(
    "div",
    { class: "tile" },
    html("dt", {}, label),
    html("dd", { class: "value" }, value),
    html("dd", { class: "note" }, note),
  );
}

export function shareTile(label, part, whole, toneName) {
  return tile(
    label,
    integer(part),
    whole > 0 && [`of ${integer(whole)}`, meter(part, whole, toneName)],
  );
}

export function isCommand({ spec }) {
  return spec.command?.length > 0;
}

// A command that has reported no steps, so that its step of 0 means nothing.
export function isSilentCommand(job) {
  return isCommand(job) && job.step === 0 && job.total_steps === 0;
}

export function jobLink(id, text = id) {
  return html("a", { href: `#/jobs/${id}`, title: text }, text);
}

// Each leads to the jobs that have it.
export function labelsOf(job) {
  return Object.entries(job.spec.labels ?? {})
    .toSorted(([a], [b]) => a.localeCompare(b))
    .map(([name, value]) => `${name}=${value}`)
    .map((labels) =>
      html("a", { class: "label", href: `#/jobs${queryString({ labels })}` }, labels),
    );
}

export function card(title, ...children) {
  return html(
    "section",
    { class: "card" },
    html("header", {}, html("h2", {}, title)),
    html("div", { class: "scrolls" }, children),
  );
}

export function facts(entries) {
  const fact = ([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  return html("dl", { class: "facts" }, entries.filter(Boolean).map(fact));
}

export function empty(message) {
  return html("p", { class: "empty" }, message);
}

// A column is {title, cell(row), class}. Class "extra" is dropped on a narrow window.
export function table(columns, rows, keyOf) {
  return html(
    "table",
    {},
    html(
      "thead",
      {},
      html(
        "tr",
        {},
        columns.map((c) => html("th", { class: c.class }, c.title)),
      ),
    ),
    html(
      "tbody",
      {},
      rows.map((row) =>
        html(
          "tr",
          { "data-key": keyOf(row) },
          columns.map((c) => html("td", { class: c.class }, c.cell(row))),
        ),
      ),
    ),
  );
}

export function setTitle(title) {
  document.title = `${title} · Ballast`;
}
