// The text that one step trained on.

import { ApiError, getJson } from "./api.js";
import { html, patch } from "./dom.js";
import { integer } from "./format.js";
import { empty } from "./parts.js";

const ROWS_SHOWN = 100;

function rowOf({ index, source, file, line, pieces, truncated }) {
  const place = file ? `${file}:${line}` : `Row ${integer(index)}`;
  return html(
    "li",
    {},
    html("small", {}, source && `${source} · `, place),
    html(
      "pre",
      {},
      pieces.map(({ text, target }) => html(target ? "mark" : "span", {}, text)),
      truncated && "…",
    ),
  );
}

export function rowsPanel(refresh) {
  const input = html("input", { type: "number", name: "step", min: 1, oninput: refresh });
  const list = html("ol", { class: "scrolls" });
  const element = html(
    "div",
    { class: "pane log rows" },
    html(
      "div",
      { class: "controls" },
      html("label", {}, "Step", input),
      html("small", {}, "Targets are marked."),
    ),
    list,
  );
  // Rows are read from the token files, so they are not asked for at every poll.
  let shown = null;

  async function load(job, signal) {
    if (shown === null && job.step > 0) input.value ||= job.step;
    const step = input.value;
    const wanted = `${step} ${job.attempts.length} ${job.step >= step}`;
    if (wanted === shown) return;
    let content = empty(job.step > 0 ? "Give a step." : "No step has finished.");
    try {
      if (step) {
        const page = await getJson(`jobs/${job.id}/rows`, { step, page_size: ROWS_SHOWN }, signal);
        const all = html("code", {}, `ballast rows ${job.id} --step ${step}`);
        content = [
          page.rows.map(rowOf),
          page.next_page_token && empty(["For all, run ", all, "."]),
        ];
      }
    } catch (error) {
      if (!(error instanceof ApiError && [400, 403, 409].includes(error.status))) throw error;
      content = empty(error.message);
    }
    patch(list, content);
    if (job.step > 0) shown = wanted;
  }
  return { element, load };
}
