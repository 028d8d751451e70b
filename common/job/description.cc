#include "common/job/description.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace ballast {

namespace {

// The field's values over the job's steps.
std::string OverTime(const v1::Job& job, std::string_view field, const std::string& now) {
  std::string text;
  for (int last = 0; const v1::Change& change : job.changes()) {
    if (change.field() != field || change.before().empty() || change.step() <= last) continue;
    absl::StrAppend(&text, change.before(), " to step ", last = change.step(), ", then ");
  }
  return text + now;
}

std::string DescribeLora(const v1::LoraSpec& lora) {
  std::vector<std::string> targets(lora.targets().begin(), lora.targets().end());
  targets.insert(targets.end(), lora.target_parameters().begin(), lora.target_parameters().end());
  return absl::StrCat(
      lora.use_dora() ? "DoRA" : "LoRA", " of rank ", lora.rank(), ", alpha ", lora.alpha(),
      lora.dropout() > 0 ? absl::StrCat(", dropout ", lora.dropout()) : "",
      lora.use_rslora() ? ", rank-stabilised" : "", ", on ", absl::StrJoin(targets, ", "),
      lora.modules_to_save().empty() ? ""
                                     : "; in full, " + absl::StrJoin(lora.modules_to_save(), ", "));
}

template <typename Source>
std::string DescribeSource(const v1::Job& job, const Source& source) {
  std::string text = absl::StrJoin(source.train(), ", ");
  if (source.has_dataset()) {
    const auto commit = job.dataset_revisions().find(source.dataset());
    text = absl::StrCat(source.dataset(), " (", source.has_config() ? source.config() + ", " : "",
                        source.has_split() ? source.split() : "train", ")",
                        commit == job.dataset_revisions().end() ? "" : " at " + commit->second);
  }
  if (!source.validation().empty())
    absl::StrAppend(&text, "; validation on ", absl::StrJoin(source.validation(), ", "));
  if (source.has_validation_split())
    absl::StrAppend(&text, "; validation on ", source.validation_split());
  if (source.has_validation_fraction())
    absl::StrAppend(&text, "; ", 100 * source.validation_fraction(), "% for validation");
  return text;
}

std::string DescribeData(const v1::Job& job) {
  const v1::DataSpec& data = job.spec().data();
  if (data.sources().empty()) return DescribeSource(job, data);
  std::vector<std::string> lines;
  for (auto [name, source] : std::map(data.sources().begin(), data.sources().end())) {
    if (data.has_validation_fraction() && source.validation().empty() &&
        !source.has_validation_split() && !source.has_validation_fraction()) {
      source.set_validation_fraction(data.validation_fraction());
    }
    lines.push_back(
        absl::StrCat(name, source.has_weight() ? absl::StrCat(", weight ", source.weight()) : "",
                     ": ", DescribeSource(job, source)));
  }
  return absl::StrJoin(lines, "\n");
}

std::string DescribeOptimizer(const v1::Job& job) {
  const v1::OptimizerSpec& optimizer = job.spec().optimizer();
  std::string text = absl::StrCat(
      optimizer.type(), " at a rate of ",
      OverTime(job, "optimizer.learning_rate", absl::StrCat(optimizer.learning_rate())), "; ",
      optimizer.schedule());
  if (optimizer.warmup_steps() > 0) absl::StrAppend(&text, ", warm-up ", optimizer.warmup_steps());
  if (optimizer.warmup_ratio() > 0)
    absl::StrAppend(&text, ", warm-up ", 100 * optimizer.warmup_ratio(), "%");
  if (optimizer.has_decay_steps()) absl::StrAppend(&text, ", decay ", optimizer.decay_steps());
  if (optimizer.weight_decay() > 0)
    absl::StrAppend(&text, "; weight decay ", optimizer.weight_decay());
  return absl::StrCat(
      text, "; batches of ",
      OverTime(job, "training.batch_size", absl::StrCat(job.spec().training().batch_size())));
}

}  // namespace

std::vector<std::pair<std::string, std::string>> DescribeTraining(const v1::Job& job) {
  const v1::ModelSpec& model = job.spec().model();
  std::vector<std::pair<std::string, std::string>> lines;
  lines.emplace_back("Model",
                     absl::StrCat(model.has_job() ? "that of " + model.job() : model.path(),
                                  job.model_revision().empty() ? "" : " at ", job.model_revision(),
                                  model.init() == "random" ? ", with random weights" : "",
                                  model.has_quantize() ? ", in 4 bits" : ""));
  if (model.has_lora()) lines.emplace_back("Adapter", DescribeLora(model.lora()));
  if (model.has_adapter()) lines.emplace_back("Adapter", "going on from " + model.adapter());
  lines.emplace_back("Data", DescribeData(job));
  lines.emplace_back("Optimizer", DescribeOptimizer(job));
  return lines;
}

std::string DescribePrecision(const v1::Job& job) {
  return OverTime(job, "training.precision", job.spec().training().precision());
}

}  // namespace ballast
