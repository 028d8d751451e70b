// Has a node export a job, and downloads the result.

import { getJson, postJson } from "./api.js";
import { html, patch } from "./dom.js";
import { bytes, dateTime, integer } from "./format.js";
import { form, refusals } from "./forms.js";
import { badge, isCommand, table } from "./parts.js";

// Each choice is its value and its text.
const choices = (list) => list.map(([value, text = value]) => html("option", { value }, text));

const hasAdapter = ({ spec }) => Boolean(spec.model?.lora || spec.model?.adapter);

function kindsOf(job) {
  if (isCommand(job)) return [["plain", "The command's files"]];
  return [
    ["plain", hasAdapter(job) ? "The adapter, for PEFT" : "The model, for transformers"],
    hasAdapter(job) && ["merge", "The merged model, for transformers"],
    ["gguf", "GGUF, for llama.cpp"],
  ].filter(Boolean);
}

function describe(job, { format, merge, dtype, merge_base: base }) {
  const kind = format === "gguf" ? "gguf" : merge ? "merge" : "plain";
  const [, text] = kindsOf(job).find(([value]) => value === kind);
  return [text, dtype !== "auto" && `in ${dtype}`, base && `on the ${base} base`]
    .filter(Boolean)
    .join(", ");
}

async function download(made, file) {
  const { code } = await postJson("download", { export_id: made.id, file: file.path });
  html("a", { href: `download/${code}`, download: file.path }).click();
}

function columnsOf(job, button) {
  const step = ({ options }) => (options.step == null ? "–" : integer(options.step));
  const files = (made) =>
    made.files.map((file) =>
      html(
        "div",
        {},
        button("download", file.path, () => download(made, file)),
        ` ${bytes(file.bytes)}`,
      ),
    );
  const remove = ({ id }) => button("delete", "Delete", () => postJson("delete-export", { id }));
  return [
    { title: "Step", class: "number", cell: step },
    { title: "What", class: "what extra", cell: (made) => describe(job, made.options) },
    { title: "State", cell: (made) => badge(made.state) },
    { title: "Files", class: "prose", cell: (made) => [files(made), made.state_reason] },
    {
      title: "Kept until",
      class: "time extra",
      cell: (made) => made.expire_time && dateTime(made.expire_time),
    },
    { title: "", cell: remove },
  ];
}

export function exportsPanel(refresh) {
  const select = (name) => html("select", { name });
  const [step, kind, dtype, base] = ["step", "kind", "dtype", "base"].map(select);
  const dtypeField = html("label", {}, "Type", dtype);
  const baseField = html("label", { hidden: true }, "Merged into", base);
  const list = html("div");
  const refusal = refusals();
  let job;

  function offerChoices() {
    patch(kind, choices(kindsOf(job)));
    const types = ["auto", "fp32", "bf16", "fp16", ...(kind.value === "gguf" ? ["q8_0"] : [])];
    patch(dtype, choices(types.map((type) => [type])));
    patch(
      base,
      choices([
        ["quantized", "The 4-bit base, as trained"],
        ["original", "The original weights"],
      ]),
    );
    dtypeField.hidden = isCommand(job);
    baseField.hidden = job.spec.model?.quantize !== "nf4" || kind.value === "plain";
  }
  kind.onchange = offerChoices;

  async function submit() {
    const options = {
      step: /^\d+$/.test(step.value) ? Number(step.value) : null,
      best: step.value === "best",
      format: kind.value === "gguf" ? "gguf" : "safetensors",
      merge: kind.value === "merge",
      dtype: dtype.value,
      merge_base: baseField.hidden ? "" : base.value,
    };
    await postJson("export", { job_id: job.id, options });
    refresh();
  }

  function button(name, text, change) {
    const onclick = (event) => refusal.attempt(event.target, change).then(refresh);
    return html("button", { class: `link ${name}`, onclick }, text);
  }

  async function load(latest, signal) {
    job = latest;
    offerChoices();
    const [{ checkpoints }, { exports }] = await Promise.all(
      ["checkpoints", "exports"].map((what) => getJson(`jobs/${job.id}/${what}`, {}, signal)),
    );
    const kept = checkpoints.filter((each) => each.state === "COMMITTED").toReversed();
    // One that was chosen stays, so that the choice never turns into another by itself.
    const steps = new Set([
      ...kept.map((each) => String(each.step)),
      ...(step.value.match(/^\d+$/) ?? []),
    ]);
    const options = choices([
      ["newest", "The newest"],
      ...(job.results?.best_validation_loss == null ? [] : [["best", "The best"]]),
      ...[...steps].map((number) => [number, `Step ${integer(number)}`]),
    ]);
    for (const option of options) option.dataset.key = option.value;
    const before = step.value;
    patch(step, options);
    step.value = before || "newest";
    patch(list, exports.length > 0 && table(columnsOf(job, button), exports, (made) => made.id));
  }

  const fields = [
    html("label", {}, "Checkpoint", step),
    html("label", {}, "What", kind),
    dtypeField,
    baseField,
  ];
  const element = html(
    "div",
    { class: "pane scrolls exports" },
    form("export", "Export", submit, fields),
    refusal.element,
    list,
  );
  return { element, load };
}
