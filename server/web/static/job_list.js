// The jobs, newest first, a page at a time.

import { getJson, queryString } from "./api.js";
import { html, patch } from "./dom.js";
import { dateTime, integer, percent, words } from "./format.js";
import { badge, empty, meter, setTitle, table, tone } from "./parts.js";

const PAGE_SIZE = 50;
const STATES = [
  "QUEUED",
  "PREPARING",
  "RUNNING",
  "RECOVERING",
  "PAUSED",
  "SUCCEEDED",
  "FAILED",
  "CANCELLED",
];
const CAUSES = [
  "CRASH",
  "OUT_OF_MEMORY",
  "HANG",
  "NODE_LOST",
  "DIVERGED",
  "STORAGE",
  "INVALID",
  "PREEMPTED",
  "RESIZED",
  "PAUSED",
  "CANCELLED",
  "COMPLETED",
];

const COLUMNS = [
  {
    title: "Job",
    class: "name",
    cell: (job) => [
      html("a", { href: `#/jobs/${job.id}`, title: job.name }, job.name),
      html("small", {}, html("code", {}, job.id), " · ", job.user),
    ],
  },
  {
    title: "State",
    class: "state",
    cell: (job) => [
      badge(job.state),
      html("small", { class: "extra", title: job.state_reason }, job.state_reason),
    ],
  },
  {
    title: "Steps",
    class: "amount",
    cell: (job) =>
      job.total_steps === 0
        ? html("small", {}, job.step > 0 ? integer(job.step) : "–")
        : [
            html("small", {}, `${integer(job.step)} of ${integer(job.total_steps)}`),
            meter(job.step, job.total_steps, tone(job.state)),
          ],
  },
  { title: "Ranks", class: "number extra", cell: (job) => job.spec?.resources?.ranks },
  { title: "Priority", class: "number extra", cell: (job) => job.spec?.priority ?? 0 },
  { title: "Restarts", class: "number extra", cell: (job) => integer(job.restarts) },
  {
    title: "Goodput",
    class: "number extra",
    cell: (job) => (job.step > 0 ? percent(job.goodput) : "–"),
  },
  { title: "Submitted", class: "time extra", cell: (job) => dateTime(job.create_time) },
];

function filterForm(query) {
  const choice = (name, values) =>
    html(
      "select",
      { name },
      html("option", { value: "" }, "Any"),
      values.map((value) => html("option", { value }, words(value))),
    );
  const form = html(
    "form",
    { class: "controls filters", onsubmit: (event) => event.preventDefault() },
    html(
      "label",
      {},
      "Name",
      html("input", { name: "name", type: "search", placeholder: "Exact name" }),
    ),
    html(
      "label",
      {},
      "User",
      html("input", { name: "user", type: "search", placeholder: "Exact user" }),
    ),
    html("label", {}, "State", choice("state", STATES)),
    html("label", {}, "An attempt ended by", choice("cause", CAUSES)),
    html(
      "label",
      {},
      "Submitted since",
      html("input", { name: "since", type: "date", max: "9999-12-31" }),
    ),
  );
  for (const field of form.elements) field.value = query.get(field.name) ?? "";
  return form;
}

export function jobListView(query, refresh) {
  setTitle("Jobs");
  const form = filterForm(query);
  const filters = () => Object.fromEntries(new FormData(form));
  // The tokens of the pages after the first, up to this one. Kept in the history, for Back.
  let trail = history.state?.trail ?? [];
  let nextToken = "";

  const list = html("div", { class: "card scrolls jobs" }, empty("Loading…"));
  const newer = html("button", { onclick: () => go(trail.slice(0, -1)) }, "Newer");
  const older = html("button", { onclick: () => nextToken && go([...trail, nextToken]) }, "Older");
  const position = html("span", { class: "muted" });
  const pager = html("div", { class: "pager", hidden: true }, newer, position, older);
  form.oninput = () => go([]);

  function go(newTrail) {
    trail = newTrail;
    nextToken = "";
    history.replaceState({ trail }, "", `#/jobs${queryString(filters())}`);
    scrollTo(0, 0);
    refresh();
  }

  async function load(signal) {
    const wanted = filters();
    const page = await getJson(
      "jobs",
      {
        ...wanted,
        since: wanted.since && new Date(`${wanted.since}T00:00`).toISOString(),
        page_size: PAGE_SIZE,
        page_token: trail.at(-1),
      },
      signal,
    );
    const nothing = queryString(wanted) ? "No job matches." : "No job has been submitted yet.";
    patch(list, page.jobs.length > 0 ? table(COLUMNS, page.jobs, (job) => job.id) : empty(nothing));
    nextToken = page.next_page_token;
    newer.disabled = trail.length === 0;
    older.disabled = !nextToken;
    pager.hidden = newer.disabled && older.disabled;
    patch(position, `Page ${trail.length + 1}`);
  }

  return {
    element: html("div", { class: "stack" }, html("h1", {}, "Jobs"), form, list, pager),
    load,
  };
}
