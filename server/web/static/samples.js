// What the model said to each prompt, newest evaluation first.

import { getJson } from "./api.js";
import { html, patch } from "./dom.js";
import { integer, real } from "./format.js";
import { empty, table } from "./parts.js";

const EVALUATIONS_SHOWN = 50;

const COLUMNS = [
  { title: "Step", class: "number", cell: ({ step }) => (step ? integer(step) : "Baseline") },
  { title: "Validation loss", class: "number extra", cell: ({ loss }) => real(loss) },
  {
    title: "Completion",
    class: "prose",
    cell: ({ completion, truncated }) => [completion, truncated && html("small", {}, "…")],
  },
];

export function samplesPanel() {
  const element = html("div", { class: "pane scrolls samples" });
  async function load(job, signal) {
    const wanted = { newest: EVALUATIONS_SHOWN };
    const { evaluations } = await getJson(`jobs/${job.id}/evaluations`, wanted, signal);
    const replies = evaluations
      .toReversed()
      .flatMap(({ step, loss, samples }) => samples.map((sample) => ({ step, loss, ...sample })));
    const none = job.spec.training?.samples?.length
      ? "No evaluation has finished."
      : [html("code", {}, "training.samples"), " names prompts to complete at each evaluation."];
    patch(
      element,
      replies.length === 0 && empty(none),
      [...Map.groupBy(replies, (reply) => reply.prompt)].map(([prompt, rows]) => [
        html("h3", { class: "prompt" }, prompt),
        table(COLUMNS, rows, (row) => row.step),
      ]),
      evaluations.length === EVALUATIONS_SHOWN &&
        empty(["For all of them, run ", html("code", {}, `ballast evaluations ${job.id}`), "."]),
    );
  }
  return { element, load };
}
