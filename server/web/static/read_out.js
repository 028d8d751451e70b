// The values at one point of the plots, in words.

import { html } from "./dom.js";
import { integer, powerOfTwo, real, words } from "./format.js";

const MOST_RESTARTS_LISTED = 3;
// A restart is one step wide, which at a million steps nobody can point at.
const RESTART_REACH_PX = 4;

export function readOut({ series, restarts, range, width, plots }, index) {
  const at = (column) => series[column][index];
  const last = at("step");
  const first = (series.step[index - 1] ?? Math.max(range[0], last - series.width)) + 1;
  const many = first < last;
  const reach = (RESTART_REACH_PX * (range[1] - range[0])) / width;
  const near = restarts.filter(
    ({ step }) => (step >= first && step <= last) || Math.abs(step - last) <= reach,
  );
  const rows = [
    [many ? "Mean loss" : "Loss", real(at("loss"))],
    many && ["Loss range", `${real(at("loss_min"))} – ${real(at("loss_max"))}`],
    at("validation_loss") != null && ["Validation loss", real(at("validation_loss"))],
    plots.some((plot) => plot.line === "loss_scale") && [
      many ? "Lowest scale" : "Loss scale",
      powerOfTwo(at("loss_scale")),
    ],
    [many ? "Mean norm" : "Gradient norm", real(at("grad_norm"))],
    many && ["Highest norm", real(at("grad_norm_max"))],
    at("learning_rate") > 0 && ["Learning rate", real(at("learning_rate"))],
    at("tokens_per_second") > 0 && [
      "Tokens a second",
      integer(Math.round(at("tokens_per_second"))),
    ],
    series.chosen?.[index] != null && [plots.at(-1).title, real(at("chosen"))],
    at("overflows") > 0 && ["Overflows", integer(at("overflows"))],
    at("checkpoints") > 0 && ["Checkpoints", integer(at("checkpoints"))],
    ...near
      .slice(0, MOST_RESTARTS_LISTED)
      .map(({ attempt, cause }) => [`Attempt ${attempt} after`, words(cause)]),
    near.length > MOST_RESTARTS_LISTED && ["More restarts", near.length - MOST_RESTARTS_LISTED],
  ];
  return [
    html(
      "strong",
      {},
      many ? `Steps ${integer(first)} – ${integer(last)}` : `Step ${integer(last)}`,
    ),
    html(
      "dl",
      {},
      rows.map((row) => row && [html("dt", {}, row[0]), html("dd", {}, row[1])]),
    ),
  ];
}
