// The machines and what they hold.

import { getJson } from "./api.js";
import { html, patch } from "./dom.js";
import { bytes, integer } from "./format.js";
import { badge, empty, meter, setTitle, shareTile, table } from "./parts.js";

// Among a thousand nodes, those in trouble must come first.
const ORDER = ["DISCONNECTED", "SET_ASIDE", "DRAINING", "LEAVING", "READY", "LEFT"];
const FIRST_ROWS = 100;

function usage(used, all) {
  return all === 0 ? "–" : [html("small", {}, `${used} of ${all}`), meter(used, all)];
}

function gpuModels(node) {
  const models = Map.groupBy(node.gpus, (gpu) => `${gpu.name}, ${bytes(gpu.memory_bytes)}`);
  return [...models].map(([model, gpus]) => `${gpus.length} × ${model}`).join("; ") || "–";
}

const COLUMNS = [
  {
    title: "Node",
    class: "name",
    cell: (node) => [
      html("strong", { title: node.name }, node.name),
      html("small", {}, node.address),
    ],
  },
  {
    title: "State",
    class: "reason",
    cell: (node) => [
      badge(node.state),
      html("small", {}, [node.state_reason, ...node.gpu_problems].join(" ").trim()),
    ],
  },
  { title: "GPUs", class: "amount", cell: (node) => usage(node.used_gpus, node.gpus.length) },
  {
    title: "CPU slots",
    class: "amount",
    cell: (node) => usage(node.used_cpu_slots, node.cpu_slots),
  },
  { title: "Commands", class: "extra", cell: (node) => (node.allows_commands ? "Allowed" : "–") },
  { title: "GPU model", class: "extra", cell: gpuModels },
  { title: "Memory", class: "number extra", cell: (node) => bytes(node.memory_bytes) },
];

function totals(nodes) {
  const ready = nodes.filter((node) => node.state === "READY");
  const connected = nodes.filter((node) => !["DISCONNECTED", "LEFT"].includes(node.state));
  const sum = (field) => connected.reduce((total, node) => total + field(node), 0);
  return [
    shareTile("Nodes ready", ready.length, nodes.length),
    shareTile(
      "GPUs in use",
      sum((node) => node.used_gpus),
      sum((node) => node.gpus.length),
    ),
    shareTile(
      "CPU slots in use",
      sum((node) => node.used_cpu_slots),
      sum((node) => node.cpu_slots),
    ),
  ];
}

export function nodesView(refresh) {
  setTitle("Nodes");
  const tiles = html("dl", { class: "tiles" });
  const list = html("div", { class: "card scrolls nodes" }, empty("Loading…"));
  const more = html("div", { class: "pager" });
  let rows = FIRST_ROWS;

  function showAll() {
    rows = Infinity;
    refresh();
  }

  async function load(signal) {
    const nodes = [];
    let page;
    do {
      page = await getJson("nodes", { page_size: 1000, page_token: page?.next_page_token }, signal);
      nodes.push(...page.nodes);
    } while (page.next_page_token);
    nodes.sort((a, b) => ORDER.indexOf(a.state) - ORDER.indexOf(b.state));
    patch(tiles, totals(nodes));
    patch(
      list,
      nodes.length > 0
        ? table(COLUMNS, nodes.slice(0, rows), (node) => node.name)
        : empty("No agent has connected."),
    );
    patch(
      more,
      nodes.length > rows &&
        html("button", { onclick: showAll }, `Show all ${integer(nodes.length)}`),
    );
  }

  return {
    element: html("div", { class: "stack" }, html("h1", {}, "Nodes"), tiles, list, more),
    load,
  };
}
