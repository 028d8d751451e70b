// The story of a job's attempts, newest first: why each ended, what was done, and what it cost.

import { html, patch } from "./dom.js";
import { bytes, count, dateTime, duration, elapsed, integer, words } from "./format.js";
import { badge, empty, isSilentCommand, tone } from "./parts.js";

const BATCH = 25;
const MOST_NODES_NAMED = 3;

function layout(attempt) {
  const { ranks, micro_batch_size: microBatch, evaluation_micro_batch_size: evaluation } = attempt;
  const nodes = [...new Set(ranks.map((rank) => rank.node))];
  const where = nodes.length > MOST_NODES_NAMED ? count(nodes.length, "node") : nodes.join(", ");
  const peak = Math.max(...ranks.map((rank) => Number(rank.peak_memory_bytes)));
  return (
    [
      `${count(ranks.length, ranks[0]?.device === "cpu" ? "CPU rank" : "GPU")} on ${where}`,
      ["SNAPSHOT", "CHECKPOINT"].includes(attempt.restored_from) &&
        `from a ${attempt.restored_from.toLowerCase()}`,
      microBatch > 0 && `micro-batch ${microBatch}`,
      microBatch > 0 && attempt.sharding && `${attempt.sharding} sharding`,
      attempt.recompute_activations && "recomputed activations",
      ["optimizer", "all"].includes(attempt.offload) && `offload ${attempt.offload}`,
      evaluation !== microBatch && `evaluating ${evaluation} at a time`,
      peak > 0 && `at most ${bytes(peak)} a rank`,
    ]
      .filter(Boolean)
      .join(", ") + "."
  );
}

function verdict(attempt) {
  const culprit = attempt.ranks.find((rank) => rank.rank === attempt.culprit_rank);
  const costly = attempt.lost_steps > 0 || attempt.lost_seconds > 0;
  return Object.entries({
    Cause: attempt.detail,
    Culprit: culprit && `Rank ${culprit.rank}, on ${culprit.node} (${culprit.device}).`,
    Action: attempt.action,
    Cost: costly && `${count(attempt.lost_steps, "step")} and ${duration(attempt.lost_seconds)}.`,
  }).map(([label, text]) => text && [html("dt", {}, label), html("dd", {}, text)]);
}

function story(attempt, silent, openLog) {
  const { number, start_time: start, end_time: end } = attempt;
  const outcome = end ? attempt.cause : "RUNNING";
  const rank = attempt.culprit_rank ?? 0;
  const steps = `Step ${integer(attempt.start_step)} to ${integer(attempt.end_step)}, in`;
  return html(
    "li",
    { class: `attempt ${tone(outcome)}`, "data-key": number },
    html(
      "header",
      {},
      html("h3", {}, `Attempt ${number}`),
      badge(outcome),
      html(
        "button",
        { class: "link", "data-key": rank, onclick: () => openLog(number, rank) },
        "Log",
      ),
    ),
    html("p", { class: "muted" }, `${silent ? "Ran for" : steps} ${elapsed(start, end)}.`),
    html("p", { class: "muted" }, `Began ${dateTime(start)} with ${layout(attempt)}`),
    html("dl", {}, verdict(attempt)),
    attempt.last_lines &&
      html("pre", { "aria-label": "The end of the culprit's log" }, attempt.last_lines),
  );
}

// The attempts that are out of sight count too.
function tally(attempts) {
  const byCause = Map.groupBy(
    attempts.filter((attempt) => attempt.end_time),
    (attempt) => attempt.cause,
  );
  return [...byCause].map(([cause, all]) =>
    badge(cause, `${words(cause)} × ${integer(all.length)}`),
  );
}

export function attemptsPanel(openLog) {
  const body = html("div", { class: "story" });
  let attempts = [];
  let silent = false;
  let shown = BATCH;

  function showMore() {
    shown += 4 * BATCH;
    render();
  }

  function render() {
    const hidden = attempts.length - shown;
    patch(
      body,
      attempts.length === 0 && empty("No attempt has started."),
      attempts.length > 4 && html("div", { class: "tally" }, tally(attempts)),
      html(
        "ol",
        {},
        attempts
          .slice(-shown)
          .reverse()
          .map((attempt) => story(attempt, silent, openLog)),
      ),
      hidden > 0 && html("button", { onclick: showMore }, `Show earlier (${integer(hidden)} more)`),
    );
  }

  return {
    element: html(
      "section",
      { class: "card attempts" },
      html("header", {}, html("h2", {}, "Attempts")),
      body,
    ),
    load(job) {
      attempts = job.attempts;
      silent = isSilentCommand(job);
      render();
    },
  };
}
