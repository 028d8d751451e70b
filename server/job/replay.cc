#include "server/job/replay.h"

#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "common/job/spec_fields.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/job/checkpoints.h"

namespace ballast {

namespace {

using google::protobuf::util::MessageDifferencer;

v1::Settings PresentSettings(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  v1::Settings settings;
  *settings.mutable_spec() = StepSettingsOf(job.spec());
  if (!job.attempts().empty()) {
    settings.mutable_spec()->mutable_resources()->set_ranks(job.attempts().rbegin()->ranks_size());
  }
  *settings.mutable_layout() = record.layout();
  settings.mutable_layout()->clear_crowded();
  return settings;
}

}  // namespace

bool NeedsNewLayout(const v1::JobSpec& before, const v1::JobSpec& after) {
  const auto shape = [](const v1::JobSpec& spec) {
    v1::JobSpec part = StepSettingsOf(spec);
    part.clear_optimizer();
    part.clear_loss_scale();
    part.clear_recovery();
    part.mutable_training()->clear_steps();
    part.mutable_training()->clear_epochs();
    // A job from before these fields has none.
    if (part.training().kernels() == "auto") part.mutable_training()->clear_kernels();
    if (part.training().engine() == "auto") part.mutable_training()->clear_engine();
    if (part.training().offload() == "auto") part.mutable_training()->clear_offload();
    return part;
  };
  return !MessageDifferencer::Equals(shape(before), shape(after));
}

std::vector<v1::Settings> SettingsOf(Store& store, const v1::JobRecord& record) {
  std::vector<v1::Settings> all = store.ListSettings(record.job().id());
  // Earlier releases recorded none, and the nearest that are known are the likeliest.
  if (all.empty()) all.push_back(PresentSettings(record));
  all.front().clear_after_step();
  return all;
}

void RecordSettings(JobEdit& edit) {
  if (!edit.can().has_fixed_inputs || edit.record.has_replay()) return;
  v1::Settings now = PresentSettings(edit.record);
  now.set_after_step(edit.job.step());
  // After a plain restart, the entry before goes on.
  std::vector<v1::Settings> all = edit.store.ListSettings(edit.job.id());
  for (v1::Settings& before : all | std::views::reverse) {
    if (before.after_step() >= now.after_step()) continue;
    const int after_step = before.after_step();
    before.set_after_step(now.after_step());
    if (MessageDifferencer::Equals(before, now)) now.set_after_step(after_step);
    break;
  }
  edit.store.PutSettings(edit.job.id(), now);
}

void FollowReplay(JobEdit& edit) {
  v1::JobRecord& record = edit.record;
  if (record.has_running() || !record.has_plan() ||
      (record.replay_until() == 0 && !record.has_replay()))
    return;
  const int saved = NewestCheckpointStep(edit);
  if (saved >= record.replay_until()) {
    if (record.has_replay()) *record.mutable_layout() = record.own_layout();
    record.clear_replay();
    return;
  }
  v1::Settings next;
  int last_step = record.replay_until();
  for (v1::Settings& each : edit.store.ListSettings(edit.job.id())) {
    if (each.after_step() <= saved) {
      next = std::move(each);
    } else {
      last_step = std::min(last_step, each.after_step());
    }
  }
  if (!record.has_replay()) *record.mutable_own_layout() = record.layout();
  // Within one run of steps, a fallback holds.
  if (!record.has_replay() || record.replay().after_step() != next.after_step())
    *record.mutable_layout() = next.layout();
  next.set_last_step(last_step);
  *next.mutable_spec() = WithStepSettings(edit.job.spec(), next.spec());
  // Evaluations are counted, but the parent did not stop here.
  if (next.spec().training().has_early_stopping())
    next.mutable_spec()->mutable_training()->mutable_early_stopping()->set_patience(INT32_MAX);
  *record.mutable_replay() = std::move(next);
}

void CheckReplayedStep(JobEdit& edit, const v1::Step& step) {
  const v1::Step expected = edit.record.expected_step();
  if (step.step() != expected.step()) return;
  edit.record.clear_expected_step();
  if (step.loss() == expected.loss() && step.grad_norm() == expected.grad_norm()) return;
  edit.Note(v1::Event::WARNING,
            absl::StrFormat(
                "The replay is not exact: step %d has a loss of %.9g, and had %.9g in the parent. "
                "Other hardware, another release or a memory fallback rounds differently.",
                step.step(), step.loss(), expected.loss()));
}

int PauseStep(const v1::JobRecord& record) {
  const int total = record.job().total_steps();
  if (record.pause_divisor() == 0 || total == 0) return 0;
  return static_cast<int>(1 + ((total - 1) / record.pause_divisor()));
}

void ChooseStopStep(JobEdit& edit) {
  Running& running = *edit.record.mutable_running();
  const auto consider = [&](int step, std::string_view reason) {
    if (step <= running.checkpoint_step() ||
        (running.stop_step() > 0 && step >= running.stop_step()))
      return;
    running.set_stop_step(step);
    running.set_stop_step_reason(reason);
  };
  consider(edit.record.replay().last_step(),
           "having repeated its parent's steps with the settings that they had");
  // It saves its last step anyway.
  const auto consider_before_the_end = [&](int step, std::string_view reason) {
    if (step < edit.job.total_steps()) consider(step, reason);
  };
  consider_before_the_end(PauseStep(edit.record), "to be compared with the sweep's other trials");
  for (const int step : edit.record.branch_steps())
    consider_before_the_end(step, "so that other trials can go on from it");
}

}  // namespace ballast
