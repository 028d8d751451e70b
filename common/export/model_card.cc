#include "common/export/model_card.h"

#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/job/description.h"
#include "common/job/results.h"
#include "common/job/spec_fields.h"
#include "common/job_file/job_file.h"
#include "common/remote/inputs.h"

namespace ballast {

namespace {

// Markdown shows it as it is, on one line of a list or a table.
std::string Escaped(const std::string& text) {
  std::string escaped;
  for (const char each : text) {
    if (std::string_view("\\`*_[]<>|&#~").find(each) != std::string_view::npos) escaped += '\\';
    escaped += each == '\n' ? "<br>" : std::string(1, absl::ascii_iscntrl(each) ? ' ' : each);
  }
  return escaped;
}

// JSON is YAML too.
std::string FrontMatter(const v1::Job& job, const ExportedModel& model) {
  const v1::ModelSpec& base = job.spec().model();
  std::string text = absl::StrCat(
      "---\nlibrary_name: ", model.is_gguf ? "gguf" : (model.is_adapter ? "peft" : "transformers"),
      "\npipeline_tag: text-generation\ntags: [ballast]\n");
  if (!job.model_revision().empty() && base.init() != "random")
    absl::StrAppend(&text, "base_model: ", nlohmann::json(base.path()).dump(), "\n");
  const auto names = job.dataset_revisions() | std::views::keys;
  if (!names.empty())
    absl::StrAppend(&text, "datasets: ",
                    nlohmann::json(std::set<std::string>(names.begin(), names.end())).dump(), "\n");
  return text + "---\n";
}

std::string ResultsTable(const ExportedModel& model) {
  const v1::Evaluation& before = model.baseline;
  const v1::Evaluation& after = model.evaluation;
  if (!after.has_loss()) return "This step has no validation loss.\n";
  const auto percent = [](const v1::Evaluation& each) {
    return each.has_token_accuracy() ? absl::StrFormat("%.1f%%", 100 * each.token_accuracy()) : "";
  };
  std::string text =
      absl::StrCat("| | Before training | Step ", after.step(), " |\n|---|---|---|\n");
  absl::StrAppend(&text, "| Validation loss | ", FormatLoss(before.has_loss(), before.loss()),
                  " | ", FormatLoss(true, after.loss()), " |\n");
  absl::StrAppend(&text, "| Token accuracy | ", percent(before), " | ", percent(after), " |\n");
  for (const auto& [source, loss] :
       std::map(after.source_losses().begin(), after.source_losses().end())) {
    const auto& earlier = before.source_losses();
    absl::StrAppend(&text, "| Validation loss on ", Escaped(source), " | ",
                    earlier.contains(source) ? FormatLoss(true, earlier.at(source)) : "", " | ",
                    FormatLoss(true, loss), " |\n");
  }
  return text;
}

}  // namespace

std::string ModelCard(v1::Job job, const ExportedModel& model) {
  v1::JobSpec& spec = *job.mutable_spec();
  for (const InputField& field : InputFieldsOf(spec)) *field.path = Path(*field.path).filename();
  spec.clear_notify();
  spec.clear_labels();
  spec.clear_report_to();
  google::protobuf::erase_if(*job.mutable_changes(), [](const v1::Change& each) {
    return !each.field().starts_with("training.") && !each.field().starts_with("optimizer.");
  });
  std::string card = absl::StrCat(FrontMatter(job, model), "\n# ", Escaped(job.name()), "\n\n",
                                  model.is_adapter ? "A PEFT adapter" : "A language model",
                                  " that Ballast trained: step ", model.evaluation.step(), " of ",
                                  job.id(), ", in ", DescribePrecision(job), ".\n\n");
  for (const auto& [heading, text] : DescribeTraining(job)) {
    absl::StrAppend(&card, "- **", heading == "Model" ? "Base model" : heading, ":** ",
                    Escaped(text), "\n");
  }
  for (const v1::Ancestor& each : job.lineage()) {
    absl::StrAppend(&card, "- **Forked from:** ", Escaped(each.name()), " (", each.id(),
                    ") at step ", each.step(), "\n");
  }
  for (const v1::Change& each : job.changes()) {
    absl::StrAppend(&card, "- **Changed after step ", each.step(), ":** ",
                    Escaped(DescribeChange(each)), "\n");
  }
  absl::StrAppend(&card, "\n## Results\n\n", ResultsTable(model));
  if (!model.evaluation.samples().empty()) card += "\n| Prompt | Greedy completion |\n|---|---|\n";
  for (const v1::Sample& sample : model.evaluation.samples()) {
    absl::StrAppend(&card, "| ", Escaped(sample.prompt()), " | ", Escaped(sample.completion()),
                    sample.truncated() ? "…" : "", " |\n");
  }
  return absl::StrCat(card, "\n## Settings\n\n```yaml\n", SpecAsYaml(spec), "```\n");
}

}  // namespace ballast
