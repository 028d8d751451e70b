#include "worker/trainer/engine/saver.h"

#include <algorithm>

#include "common/job_folder.h"
#include "common/log.h"
#include "common/proto_json.h"
#include "common/units.h"
#include "worker/trainer/engine/failure.h"

namespace ballast {
namespace {

constexpr absl::Duration kFirstRetryDelay = absl::Seconds(1);
constexpr absl::Duration kLongestRetryDelay = absl::Seconds(60);

absl::Duration IntervalOf(const v1::CheckpointSpec& spec) {
  if (spec.has_every_steps()) return absl::InfiniteDuration();
  return ParseSpan(spec.every()).value_or(absl::InfiniteDuration());
}

}  // namespace

Saver::Saver(const v1::Assignment& assignment, const std::vector<StateTensor>& tensors,
             int saved_step, Collectives& ranks, AgentLink& agent)
    : assignment_(assignment),
      tensors_(tensors),
      ranks_(ranks),
      agent_(agent),
      saved_step_(saved_step),
      interval_(IntervalOf(assignment.spec().checkpoint())),
      due_(absl::Now() + interval_) {}

absl::Status Saver::Prove(int64_t checkpoint_bytes, int64_t total_steps) {
  const Path folder = assignment_.folder();
  if (const absl::Status proof = ProveSavable(folder / "trial", tensors_, ranks_); !proof.ok()) {
    return Failure(v1::Attempt::STORAGE, "The job cannot save: ", proof.message());
  }
  std::error_code error;
  const auto free = static_cast<int64_t>(std::filesystem::space(folder, error).available);
  // An old checkpoint goes only once a new one is committed, so with less room
  // the job would stop saving for good.
  const v1::CheckpointSpec& spec = assignment_.spec().checkpoint();
  const int64_t saves = spec.has_every_steps() && spec.keep_best() == 0
                            ? CeilDiv(total_steps, spec.every_steps())
                            : total_steps;
  const int64_t at_once = std::min(saves, int64_t{1} + spec.keep() + spec.keep_best());
  if (error || free / at_once >= checkpoint_bytes) return absl::OkStatus();
  return Failure(v1::Attempt::STORAGE, "The job cannot save: ", folder.native(), " has ",
                 FormatBytes(free), " free, and may need to hold ", Count(at_once, "checkpoint"),
                 " of ", FormatBytes(checkpoint_bytes), " at once (see checkpoint.keep).");
}

bool Saver::IsDue(int step) const {
  const int every = assignment_.spec().checkpoint().every_steps();
  return (every > 0 && step % every == 0) || absl::Now() >= due_;
}

void Saver::TrySave(const v1::TrainState& state, std::optional<double> validation_loss) {
  Save(state, validation_loss, /*blocking=*/false);
}

void Saver::MustSave(const v1::TrainState& state, std::optional<double> validation_loss) {
  while (!Save(state, validation_loss, /*blocking=*/true)) absl::SleepFor(retry_delay_);
}

bool Saver::Save(const v1::TrainState& state, std::optional<double> validation_loss,
                 bool blocking) {
  if (state.step() == saved_step_) return true;
  const absl::Time began = absl::Now();
  const Path folder = CheckpointFolder(assignment_.folder(), state.step());
  v1::Manifest draft;
  draft.set_job_id(assignment_.job_id());
  draft.set_attempt(assignment_.attempt());
  *draft.mutable_create_time() = ToProto(began);
  draft.set_parent(assignment_.restore_from());
  *draft.mutable_state() = state;
  *draft.mutable_spec() = assignment_.spec();
  *draft.mutable_plan() = assignment_.plan();
  if (validation_loss) draft.set_validation_loss(*validation_loss);
  const absl::StatusOr<v1::Manifest> manifest = SaveCheckpoint(folder, draft, tensors_, ranks_);

  v1::RankReport report;
  if (!manifest.ok()) {
    retry_delay_ = std::clamp(2 * retry_delay_, kFirstRetryDelay, kLongestRetryDelay);
    due_ = absl::Now() + retry_delay_;
    report.mutable_save_failed()->set_message(absl::StrCat(
        "Step ", state.step(), " could not be saved: ", AsUtf8(manifest.status().message()),
        ". Trying again in ", FormatSpan(retry_delay_), "."));
    report.mutable_save_failed()->set_blocking(blocking);
    Log(report.save_failed().message());
    agent_.Announce(report);
    return false;
  }
  saved_step_ = state.step();
  retry_delay_ = absl::ZeroDuration();
  due_ = absl::Now() + interval_;

  *report.mutable_saved() = DescribeCheckpoint(*manifest, folder);
  report.mutable_saved()->set_stall_seconds(absl::ToDoubleSeconds(absl::Now() - began));
  agent_.Announce(report);
  Log("Saved step ", state.step(), " in ", folder.native());
  return true;
}

}  // namespace ballast
