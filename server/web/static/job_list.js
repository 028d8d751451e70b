// The jobs, filtered and sorted, a page at a time.

import { getJson, queryString } from "./api.js";
import { html, patch } from "./dom.js";
import { dateTime, integer, percent, real, words } from "./format.js";
import { badge, empty, jobLink, labelsOf, meter, setTitle, table, tone } from "./parts.js";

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
const ORDERS = {
  "": "Newest",
  validation_loss: "Validation loss",
  best_validation_loss: "Best validation loss",
  "-token_accuracy": "Token accuracy",
  loss: "Training loss",
  name: "Name",
};
// These take several, with commas between.
const LISTS = ["labels", "where"];

const COLUMNS = [
  {
    title: "Job",
    class: "name",
    cell: (job) => [
      jobLink(job.id, job.name),
      html("small", {}, html("code", {}, job.id), " · ", job.user),
      html("span", { class: "labels" }, labelsOf(job)),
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
  { title: "Validation", class: "number", cell: (job) => real(job.results?.validation_loss) },
  { title: "Best", class: "number extra", cell: (job) => real(job.results?.best_validation_loss) },
  { title: "Mean loss", class: "number extra", cell: (job) => real(job.results?.loss) },
  {
    title: "Steps",
    class: "amount extra",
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
  const choice = (name, texts) =>
    html(
      "select",
      { name },
      Object.entries(texts).map(([value, text]) => html("option", { value }, text)),
    );
  const any = (values) => ({ "": "Any", ...Object.fromEntries(values.map((v) => [v, words(v)])) });
  const search = (name, placeholder) => html("input", { name, type: "search", placeholder });
  const order = query.get("order_by") ?? "";
  const fields = {
    Name: search("name", "Exact name"),
    User: search("user", "Exact user"),
    Labels: search("labels", "team=a, baseline"),
    Results: search("where", "validation_loss<1.2"),
    State: choice("state", any(STATES)),
    "An attempt ended by": choice("cause", any(CAUSES)),
    "Submitted since": html("input", { name: "since", type: "date", max: "9999-12-31" }),
    "Sort by": choice("order_by", { ...ORDERS, [order]: ORDERS[order] ?? order }),
  };
  const form = html(
    "form",
    { class: "controls filters", onsubmit: (event) => event.preventDefault() },
    Object.entries(fields).map(([label, field]) => html("label", {}, label, field)),
  );
  for (const field of form.elements) field.value = query.getAll(field.name).join(", ");
  return form;
}

// Ticked jobs stay ticked from page to page and filter to filter.
function selection() {
  const ids = new Set();
  const button = html(
    "button",
    {
      class: "primary compare",
      disabled: true,
      title: "Tick two jobs or more",
      onclick: () => (location.hash = `#/compare${queryString({ ids: [...ids] })}`),
    },
    "Compare",
  );
  function toggle(id) {
    if (!ids.delete(id)) ids.add(id);
    button.disabled = ids.size < 2;
    patch(button, ids.size > 0 ? `Compare ${ids.size}` : "Compare");
  }
  const cell = ({ id, name }) =>
    html("input", {
      type: "checkbox",
      "aria-label": `Compare ${name}`,
      checked: ids.has(id),
      onchange: () => toggle(id),
    });
  return { button, column: { title: "", class: "tick", cell } };
}

export function jobListView(query, refresh) {
  setTitle("Jobs");
  const form = filterForm(query);
  const ticked = selection();
  const filters = () => Object.fromEntries(new FormData(form));
  // The tokens of the pages after the first, up to this one. Kept in the history, for Back.
  let trail = history.state?.trail ?? [];
  let nextToken = "";

  const list = html("div", { class: "card scrolls jobs" }, empty("Loading…"));
  const previous = html("button", { onclick: () => go(trail.slice(0, -1)) }, "Previous");
  const next = html("button", { onclick: () => nextToken && go([...trail, nextToken]) }, "Next");
  const position = html("span", { class: "muted" });
  const pager = html("div", { class: "pager", hidden: true }, previous, position, next);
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
        ...Object.fromEntries(LISTS.map((name) => [name, wanted[name].trim().split(/\s*,\s*/)])),
        since: wanted.since && new Date(`${wanted.since}T00:00`).toISOString(),
        page_size: PAGE_SIZE,
        page_token: trail.at(-1),
      },
      signal,
    );
    const nothing = queryString(wanted) ? "No job matches." : "No job has been submitted yet.";
    const columns = [ticked.column, ...COLUMNS];
    patch(list, page.jobs.length > 0 ? table(columns, page.jobs, (job) => job.id) : empty(nothing));
    nextToken = page.next_page_token;
    previous.disabled = trail.length === 0;
    next.disabled = !nextToken;
    pager.hidden = previous.disabled && next.disabled;
    patch(position, `Page ${trail.length + 1}`);
  }

  const title = html("div", { class: "title" }, html("h1", {}, "Jobs"), ticked.button);
  return { element: html("div", { class: "stack" }, title, form, list, pager), load };
}
