// Several jobs side by side.

import { getJson } from "./api.js";
import { html, patch } from "./dom.js";
import { integer, percent, real } from "./format.js";
import { overlayPanel } from "./overlay.js";
import { badge, card, empty, jobLink, setTitle, table } from "./parts.js";

// `best` picks the value to mark.
const RESULTS = [
  { name: "Validation loss", field: "validation_loss", best: Math.min },
  { name: "Best validation loss", field: "best_validation_loss", best: Math.min },
  { name: "Baseline", field: "baseline_validation_loss" },
  { name: "Token accuracy", field: "token_accuracy", best: Math.max, format: (v) => percent(v, 1) },
  { name: "Mean training loss", field: "loss" },
];

function resultRows(jobs) {
  const results = RESULTS.flatMap(({ name, field, best, format = real }) => {
    const values = jobs.map((job) => job.results?.[field]);
    const known = values.filter(Number.isFinite);
    const cell = (value) =>
      html(value === best?.(...known) && value != null ? "strong" : "span", {}, format(value));
    return known.length > 0 ? [{ name, cells: values.map(cell) }] : [];
  });
  return [
    ...results,
    { name: "State", cells: jobs.map((job) => badge(job.state)) },
    { name: "Steps", cells: jobs.map((job) => integer(job.step)) },
    { name: "Restarts", cells: jobs.map((job) => integer(job.restarts)) },
    { name: "Overflows", cells: jobs.map((job) => integer(job.overflows)) },
  ];
}

function sideBySide(jobs, rows) {
  const column = (job, index) => ({
    title: [jobLink(job.id, job.name), html("small", {}, html("code", {}, job.id))],
    cell: (row) => row.cells[index],
  });
  return table([{ title: "", cell: (row) => row.name }, ...jobs.map(column)], rows, (r) => r.name);
}

function parting({ step, last_common_step: last }) {
  if (step) return `part at step ${integer(step)}`;
  return last > 0 ? `are the same, bit for bit, up to step ${integer(last)}` : "share no step yet";
}

export function compareView(ids) {
  setTitle("Compare");
  const curves = overlayPanel();
  const results = html("div", { class: "side-by-side results" });
  const settings = html("div", { class: "side-by-side differences" });
  const partings = html("ul", { class: "partings" });
  const element = html(
    "div",
    { class: "stack", hidden: true },
    html("h1", {}, "Compare"),
    card("Results", results),
    card("Settings that differ", settings),
    curves.element,
    card("Where they part", partings),
  );

  async function load(signal) {
    const { jobs, differences, partings: pairs } = await getJson("compare", { ids }, signal);
    ids = jobs.map((job) => job.id);
    const names = Object.groupBy(jobs, (job) => job.name);
    const titles = new Map(
      jobs.map((job) => [job.id, names[job.name].length > 1 ? job.id : job.name]),
    );
    const link = (id) => jobLink(id, titles.get(id));
    const rows = differences.map(({ field, values }) => ({
      name: field,
      cells: values.map((value) => value || "–"),
    }));
    patch(results, sideBySide(jobs, resultRows(jobs)));
    patch(settings, rows.length > 0 ? sideBySide(jobs, rows) : empty("None."));
    patch(
      partings,
      pairs.map((pair) =>
        html("li", {}, link(pair.first), " and ", link(pair.second), ` ${parting(pair)}.`),
      ),
    );
    element.hidden = false;
    await curves.load(
      jobs.map((job) => ({ job, title: titles.get(job.id) })),
      signal,
    );
  }

  return { element, load, close: curves.close };
}
