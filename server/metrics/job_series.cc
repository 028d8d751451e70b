#include "server/metrics/job_series.h"

#include <algorithm>
#include <cmath>

#include "common/base/units.h"
#include "common/job/abilities.h"
#include "common/job/records.h"

namespace ballast {
namespace {

using Record = const v1::JobRecord&;
using absl::Time;
using v1::Attempt;

double If(bool present, double value) { return present ? value : NAN; }

double Seconds(const google::protobuf::Timestamp& time) {
  return If(time.seconds() != 0, absl::ToDoubleSeconds(FromProto(time) - absl::UnixEpoch()));
}

double Ranks(Record record, Time /*now*/) {
  const bool training = record.running().kind() == v1::JobRecord::Running::ATTEMPT;
  return training ? record.job().attempts().rbegin()->ranks_size() : 0;
}

double PeakMemory(Record record, Time /*now*/) {
  if (record.job().attempts().empty()) return NAN;
  const auto& ranks = record.job().attempts().rbegin()->ranks();
  const int64_t most =
      std::ranges::max_element(ranks, {}, &Attempt::Rank::peak_memory_bytes)->peak_memory_bytes();
  return If(most > 0, static_cast<double>(most));
}

double CheckpointInterval(Record record, Time /*now*/) {
  const v1::CheckpointSpec& spec = record.job().spec().checkpoint();
  if (spec.has_every_steps())
    return If(record.has_last_step(), spec.every_steps() * record.last_step().seconds());
  return absl::ToDoubleSeconds(ParseSpan(spec.every()).value_or(absl::ZeroDuration()));
}

double Throughput(Record record, Time /*now*/) {
  const v1::Step& step = record.last_step();
  return If(step.seconds() > 0, static_cast<double>(step.target_tokens()) / step.seconds());
}

double QueuedSeconds(Record record, Time now) {
  return record.has_waiting_since() ? absl::ToDoubleSeconds(now - FromProto(record.waiting_since()))
                                    : 0;
}

// Time queued or stopped puts no work at risk.
double SafeStateAge(Record record, Time now) {
  const v1::Job& job = record.job();
  const v1::SafeState& safe = job.has_copied() ? job.copied() : job.checkpointed();
  if (!record.has_active_since() || job.step() <= safe.step()) return 0;
  return absl::ToDoubleSeconds(now -
                               std::max(FromProto(safe.time()), FromProto(record.active_since())));
}

std::vector<JobSeries> MakeSeries() {
  std::vector<JobSeries> all = {
      {"ballast_job_step", "Updates applied.", [](Record r, Time) { return r.job().step(); }},
      {"ballast_job_planned_steps", "The step at which the job will end.",
       [](Record r, Time) { return r.job().total_steps(); }},
      {"ballast_job_goodput_ratio", "Time on kept steps over time spent training.",
       [](Record r, Time) {
         return If(AbilitiesOf(r.job().spec()).reports_steps || r.highest().step() > 0,
                   r.job().goodput());
       }},
      {"ballast_job_loss", "The last step's loss, in nats per token.",
       [](Record r, Time) { return If(r.has_last_step(), r.last_step().loss()); }},
      {"ballast_job_grad_norm", "The last step's gradient norm, before clipping.",
       [](Record r, Time) { return If(r.has_last_step(), r.last_step().grad_norm()); }},
      {"ballast_job_learning_rate", "The last step's learning rate.",
       [](Record r, Time) { return If(r.has_last_step(), r.last_step().learning_rate()); }},
      {"ballast_job_step_seconds", "How long the last step took.",
       [](Record r, Time) { return If(r.has_last_step(), r.last_step().seconds()); }},
      {"ballast_job_tokens_per_second", "Target tokens in the last step, over its time.",
       Throughput},
      {"ballast_job_validation_loss", "The last evaluation's loss.",
       [](Record r, Time) {
         return If(r.job().results().has_validation_loss(), r.job().results().validation_loss());
       }},
      {"ballast_job_loss_scale", "The lasting loss scale; 1 outside fp16.",
       [](Record r, Time) { return If(r.state().has_scaler(), r.state().scaler().scale()); }},
      {"ballast_job_ranks", "The ranks that it has now.", Ranks},
      {"ballast_job_peak_memory_bytes",
       "The most that a rank's tensors have taken in this attempt.", PeakMemory},
      {"ballast_job_queued_seconds", "How long it has been waiting for its turn.", QueuedSeconds},
      {"ballast_job_last_checkpoint_timestamp_seconds", "When the newest checkpoint was written.",
       [](Record r, Time) { return Seconds(r.last_checkpoint_time()); }},
      {"ballast_job_last_progress_timestamp_seconds",
       "When its last step ended, or training began.",
       [](Record r, Time) { return Seconds(r.progress_time()); }},
      {"ballast_job_training_since_timestamp_seconds",
       "When it began to train after being queued or stopped.",
       [](Record r, Time) { return Seconds(r.active_since()); }},
      {"ballast_job_checkpoint_interval_seconds", "How often it should be saved.",
       CheckpointInterval},
      {"ballast_job_unsaved_steps", "Steps since the newest checkpoint.",
       [](Record r, Time) { return r.job().step() - r.last_checkpoint_step(); }},
      {"ballast_job_safe_state_age_seconds",
       "The age of the newest state that would outlast the loss of a node.", SafeStateAge},
      {"ballast_job_save_failing", "1 from a failed save or upload until one succeeds.",
       [](Record r, Time) {
         return !r.job().save_error().empty() && !IsStopped(r.job().state()) ? 1 : 0;
       }},
      {"ballast_job_overflows_total", "Steps and replays whose gradients were not finite.",
       [](Record r, Time) { return r.highest().overflows(); }},
      {"ballast_job_skipped_steps_total", "Batches given up without an update.",
       [](Record r, Time) { return r.highest().skipped_steps(); }},
      {"ballast_job_widened_steps_total", "fp16 steps redone in a wider type.",
       [](Record r, Time) { return r.highest().widened_steps(); }},
      {"ballast_job_tokens_total", "Target tokens learned from.",
       [](Record r, Time) { return static_cast<double>(r.highest().target_tokens()); }},
  };
  for (const auto cause : {Attempt::CRASH, Attempt::OUT_OF_MEMORY, Attempt::HANG,
                           Attempt::NODE_LOST, Attempt::DIVERGED, Attempt::STORAGE}) {
    const std::string name(Attempt::Cause_Name(cause));
    const auto count = [name](Record record, Time) {
      const auto found = record.restarts_by_cause().find(name);
      return found == record.restarts_by_cause().end() ? 0 : found->second;
    };
    all.push_back({"ballast_job_restarts_total", "Automatic restarts, by cause.", count, name});
  }
  return all;
}

}  // namespace

const std::vector<JobSeries>& AllJobSeries() {
  static const std::vector<JobSeries> kAll = MakeSeries();
  return kAll;
}

}  // namespace ballast
