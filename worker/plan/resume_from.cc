#include "worker/plan/resume_from.h"

#include <algorithm>

#include "common/checkpoint/manifest.h"
#include "common/job/run_length.h"
#include "common/job/spec.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

constexpr std::string_view kField = "checkpoint.resume_from";

// The spec, less all that says where a file lies.
v1::JobSpec WithoutPlaces(v1::JobSpec spec) {
  spec.mutable_model()->clear_path();
  spec.mutable_model()->clear_revision();
  if (spec.model().has_adapter()) spec.mutable_model()->set_adapter("");
  spec.mutable_model()->clear_job();
  spec.mutable_data()->clear_train();
  spec.mutable_data()->clear_revision();
  for (auto& [name, source] : *spec.mutable_data()->mutable_sources()) {
    source.clear_train();
    source.clear_validation();
    source.clear_revision();
  }
  spec.mutable_data()->clear_tokenizer();
  spec.mutable_data()->clear_template_();
  spec.mutable_checkpoint()->clear_resume_from();
  return spec;
}

// A token set's folder in the cache is named tokens-KEY-RULES. KEY stands for the files and the
// settings; the first release had no RULES.
std::string ContentName(const v1::TokenSet& set) {
  const std::string name = Path(set.path()).parent_path().filename();
  return name.substr(0, name.find('-', name.find('-') + 1));
}

auto CountsOf(const v1::TokenSet& set) {
  return std::tuple(set.rows(), set.tokens(), set.target_tokens());
}

absl::Status Differs(std::string_view field, std::string_view what) {
  return Invalid(field, " cannot change with ", kField, ": ", what,
                 " those that the checkpoint was trained with.");
}

}  // namespace

absl::StatusOr<v1::Manifest> OpenResumeSource(const v1::JobSpec& spec) {
  const Path folder = spec.checkpoint().resume_from();
  if (!Exists(folder / kManifestName)) {
    return Invalid(kField, ": ", folder.native(), " has no ", kManifestName,
                   ". `ballast checkpoints ID` lists a job's checkpoint folders.");
  }
  absl::StatusOr<v1::Manifest> source = ReadManifest(folder);
  if (!source.ok()) return Invalid(kField, ": ", source.status().message());
  RETURN_IF_ERROR(CheckResumable(WithoutPlaces(source->spec()), WithoutPlaces(spec)));
  return source;
}

absl::Status CheckResumeSource(const v1::Manifest& source, const v1::PlanRequest& request,
                               const v1::Plan& plan) {
  const v1::ModelSource& before = source.plan().model();
  const v1::ModelSource& after = plan.model();
  // `ballast check` does not read the weights.
  const bool same_weights =
      request.check_only() ||
      std::ranges::equal(before.files(), after.files(), {}, &v1::FileRecord::checksum,
                         &v1::FileRecord::checksum);
  if (before.config_json() != after.config_json() || !same_weights) {
    return Differs("model.path", "its config and weights are not");
  }
  if (before.adapter_config_json() != after.adapter_config_json()) {
    return Differs("model.adapter", "its settings are not");
  }
  if (ContentName(source.plan().train()) != ContentName(plan.train())) {
    return Differs("data.train", "its files, tokenizer and template are not");
  }
  if (CountsOf(source.plan().train()) != CountsOf(plan.train())) {
    return Differs("data.train",
                   "the rows that this release and these validation files leave of it are not");
  }
  RETURN_IF_ERROR(CheckLength(request.spec(), plan.train().rows(), source.state()));
  if (IsFinished(request.spec(), plan.train().rows(), source.state())) {
    return Invalid(
        kField, " is at step ", source.state().step(),
        ", so nothing is left to do. Raise training.steps or training.epochs: they are totals.");
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::SavedCheckpoint> ImportCheckpoint(const v1::Manifest& source,
                                                     const v1::PlanRequest& request,
                                                     const v1::Plan& plan) {
  const Path from = request.spec().checkpoint().resume_from();
  v1::Manifest manifest = source;
  manifest.set_job_id(request.job_id());
  manifest.set_attempt(0);
  manifest.set_parent(from);
  *manifest.mutable_state() = StateToResume(source, request.spec(), plan);
  // The checkpoints that earned them are another job's.
  manifest.mutable_state()->clear_best_losses();
  manifest.clear_validation_loss();
  *manifest.mutable_spec() = request.spec();
  *manifest.mutable_plan() = plan;
  manifest.mutable_plan()->clear_sample();
  const Path folder = CheckpointFolder(request.folder(), source.state().step());
  if (const absl::Status copied = CopyCheckpoint(from, folder, manifest); !copied.ok()) {
    return Invalid(kField, ": ", copied.message());
  }
  return DescribeCheckpoint(manifest, folder);
}

}  // namespace ballast
