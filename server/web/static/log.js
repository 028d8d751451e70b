// The end of one rank's log, followed as it grows.

import { getText } from "./api.js";
import { html, patch } from "./dom.js";
import { words } from "./format.js";

export function logPanel(refresh) {
  // An attempt of 0 is whichever is newest.
  let wanted = { attempt: 0, rank: 0 };
  // Which log is shown, and whether it was read after its attempt ended.
  let shown = { key: "", complete: false };

  function onchange() {
    wanted = { attempt: Number(attempts.value), rank: Number(ranks.value) };
    refresh();
  }
  const attempts = html("select", { name: "attempt", onchange });
  const ranks = html("select", { name: "rank", onchange });
  const note = html("span", { class: "muted" });
  const text = new Text();
  const output = html("pre", { tabindex: 0 }, text);
  const element = html(
    "div",
    { class: "pane log" },
    html(
      "div",
      { class: "controls" },
      html("label", {}, "Attempt", attempts),
      html("label", {}, "Rank", ranks),
      note,
    ),
    output,
  );

  function showChoices(job, attempt, rank) {
    const option = (value, label) => html("option", { value, "data-key": value }, label);
    patch(
      attempts,
      option(0, "Newest"),
      job.attempts
        .toReversed()
        .map((each) =>
          option(each.number, `${each.number}: ${each.end_time ? words(each.cause) : "Running"}`),
        ),
    );
    patch(
      ranks,
      attempt?.ranks.map((each) => option(each.rank, `${each.rank} on ${each.node}`)),
    );
    // Setting a value disturbs a menu that is open.
    if (attempts.value !== String(wanted.attempt)) attempts.value = wanted.attempt;
    if (ranks.value !== String(rank)) ranks.value = rank;
  }

  // Returns false if it left the text alone: once a long log's start slides, replacing it would
  // move the lines under someone who is reading them.
  function write(log, isAnother) {
    const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 8;
    const selected = !getSelection().isCollapsed && getSelection().containsNode(text, true);
    if (log.startsWith(text.data)) text.appendData(log.slice(text.length));
    else if (isAnother || (atEnd && !selected)) text.data = log;
    else return false;
    if (isAnother || (atEnd && !selected)) output.scrollTop = output.scrollHeight;
    return true;
  }

  async function load(job, signal) {
    const attempt =
      job.attempts.find((each) => each.number === wanted.attempt) ?? job.attempts.at(-1);
    const rank = wanted.rank < attempt?.ranks.length ? wanted.rank : 0;
    showChoices(job, attempt, rank);
    if (!attempt) return patch(note, "No attempt has started.");
    const key = `${attempt.number}/${rank}`;
    if (key === shown.key && shown.complete) return;
    const log = await getText(`jobs/${job.id}/log`, { attempt: attempt.number, rank }, signal);
    const written = write(log, key !== shown.key);
    shown = { key, complete: written && Boolean(attempt.end_time) };
    if (written) patch(note, log ? "" : "This log is empty, or was deleted.");
    else patch(note, "Held while you read. Scroll to the end to follow it.");
  }

  return { element, load, choose: (attempt, rank) => (wanted = { attempt, rank }) };
}
