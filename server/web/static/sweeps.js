// The sweeps, and one sweep's trials.

import { getJson, postJson, queryString } from "./api.js";
import { html, patch } from "./dom.js";
import { count, dateTime, integer, real } from "./format.js";
import { actionBar } from "./forms.js";
import { overlayPanel } from "./overlay.js";
import { badge, card, empty, facts, jobLink, setTitle, table } from "./parts.js";

const SWEEPS_SHOWN = 200;
// As many as can be compared.
const CURVES_SHOWN = 16;
const CANCEL_QUESTION = "End this sweep? Its trials can be resumed only one by one.";

const isKept = (trial) => trial.state !== "STATE_UNSPECIFIED";

function stateOf({ end_time: end, best_job_id: best, round, rounds }) {
  if (end) return best ? badge("SUCCEEDED") : badge("FAILED", "No best job");
  return badge("RUNNING", round <= rounds ? `Round ${round} of ${rounds}` : "Running");
}

const SWEEP_COLUMNS = [
  {
    title: "Sweep",
    class: "name",
    cell: (sweep) => [
      html("a", { href: `#/sweeps/${sweep.id}` }, sweep.name),
      html("small", {}, html("code", {}, sweep.id), " · ", sweep.user),
    ],
  },
  { title: "State", cell: stateOf },
  { title: "Trials", class: "number extra", cell: (sweep) => integer(sweep.trials.length) },
  { title: "Metric", class: "extra", cell: (sweep) => sweep.metric },
  { title: "Best", class: "number", cell: (sweep) => real(sweep.trials[0]?.value) },
  { title: "Submitted", class: "time extra", cell: (sweep) => dateTime(sweep.create_time) },
];

export function sweepListView() {
  setTitle("Sweeps");
  const list = html("div", { class: "card scrolls sweeps" }, empty("Loading…"));
  async function load(signal) {
    const page = await getJson("sweeps", { page_size: SWEEPS_SHOWN }, signal);
    patch(
      list,
      page.sweeps.length > 0
        ? table(SWEEP_COLUMNS, page.sweeps, (sweep) => sweep.id)
        : empty(["No sweep yet. ", html("a", { href: "#/submit" }, "Submit one"), "."]),
      page.next_page_token &&
        empty(["For the older ones, run ", html("code", {}, "ballast sweeps"), "."]),
    );
  }
  return { element: html("div", { class: "stack" }, html("h1", {}, "Sweeps"), list), load };
}

function trialState(trial) {
  if (!isKept(trial)) return badge("DELETED");
  const lost = trial.state === "PAUSED" && trial.lost_round > 0;
  return lost ? badge("PAUSED", `Paused after round ${trial.lost_round}`) : badge(trial.state);
}

function trialColumns(sweep, fields) {
  const name = ({ job_id: id }) => [
    jobLink(id),
    id === sweep.best_job_id && [" ", badge("READY", "Best")],
  ];
  return [
    { title: "Trial", cell: (trial) => (isKept(trial) ? name(trial) : trial.job_id) },
    { title: sweep.metric, class: "number", cell: (trial) => real(trial.value) },
    ...fields.map((field) => ({ title: field, cell: (trial) => trial.settings[field] })),
    { title: "State", cell: trialState },
    { title: "Step", class: "number", cell: (trial) => integer(trial.step) },
    { title: "Shared steps", class: "number extra", cell: (trial) => integer(trial.shared_steps) },
  ];
}

// `id` may be a name.
export function sweepView(id, refresh) {
  setTitle(id);
  const head = html("header");
  const trials = html("div", { class: "trials" });
  const curves = overlayPanel();
  const cancel = () => confirm(CANCEL_QUESTION) && postJson("cancel-sweep", { id });
  const actions = actionBar({ Cancel: cancel }, refresh);
  const element = html(
    "div",
    { class: "stack", hidden: true },
    html("div", { class: "beside" }, head, actions.element),
    card("Trials, best first", trials),
    curves.element,
  );

  async function load(signal) {
    const sweep = await getJson("sweep", { id }, signal);
    id = sweep.id;
    setTitle(sweep.name);
    const fields = Object.keys(sweep.trials[0].settings).toSorted();
    const leaders = sweep.trials.filter(isKept).slice(0, CURVES_SHOWN);
    const ids = leaders.map((trial) => trial.job_id);
    const made = sweep.trials.reduce((sum, t) => sum + Math.max(0, t.step - t.shared_steps), 0);
    patch(
      head,
      html("div", { class: "headline" }, html("h1", {}, sweep.name), stateOf(sweep)),
      facts([
        ["ID", html("code", {}, sweep.id)],
        ["User", sweep.user],
        ["Goal", `${sweep.goal === "max" ? "highest" : "lowest"} ${sweep.metric}`],
        ["Cost", count(made, "step")],
        ["Submitted", dateTime(sweep.create_time)],
        ids.length > 1 && [
          "Compare",
          html("a", { href: `#/compare${queryString({ ids })}` }, `the best ${ids.length}`),
        ],
      ]),
    );
    patch(
      trials,
      table(trialColumns(sweep, fields), sweep.trials, (trial) => trial.job_id),
    );
    actions.show(!sweep.end_time);
    element.hidden = false;
    // In an order that stays, so that a trial keeps its colour as it rises and falls.
    const { jobs } = await getJson("jobs", { sweep: id, page_size: sweep.trials.length }, signal);
    const titleOf = (job) =>
      fields.map((field) => leaders[ids.indexOf(job.id)].settings[field]).join(", ");
    const shown = jobs.toReversed().filter((job) => ids.includes(job.id));
    await curves.load(
      shown.map((job) => ({ job, title: titleOf(job) })),
      signal,
    );
  }

  return { element, load, close: curves.close };
}
