#include "server/job/edit.h"

#include <algorithm>

#include "common/base/units.h"
#include "server/job/replay.h"
#include "server/job/tasks.h"

namespace ballast {

using v1::Job;

namespace {

void ShowSafeStates(v1::JobRecord& record) {
  Job& job = *record.mutable_job();
  job.clear_checkpointed();
  job.clear_copied();
  if (record.has_last_checkpoint_time()) {
    job.mutable_checkpointed()->set_step(record.last_checkpoint_step());
    *job.mutable_checkpointed()->mutable_time() = record.last_checkpoint_time();
  }
  const auto& parts = record.running().parts();
  const auto oldest = std::ranges::min_element(
      parts, {}, [](const Running::Part& part) { return part.copied().step(); });
  if (oldest != parts.end() && oldest->copied().step() > record.last_checkpoint_step()) {
    *job.mutable_copied() = oldest->copied();
  }
}

}  // namespace

void JobEdit::Enter(const Transition& next) {
  const auto& [state, reason] = next;
  job.set_state(state);
  job.set_state_reason(reason);
  job.clear_activity();
  for (const std::string& tracker : job.spec().report_to())
    store.SetTrackerDue(job.id(), tracker, true);
  // Time spent queued or stopped does not count against goodput.
  if ((state == Job::QUEUED || IsStopped(state)) && record.has_active_since()) {
    record.set_active_seconds(record.active_seconds() +
                              absl::ToDoubleSeconds(now - FromProto(record.active_since())));
    record.clear_active_since();
  }
  if (state == Job::QUEUED || IsStopped(state)) record.clear_progress_time();
  record.clear_waiting_since();
  if (state == Job::QUEUED) *record.mutable_waiting_since() = ToProto(now);
  job.clear_end_time();
  if (!IsStopped(state)) return;
  if (state != Job::PAUSED) *job.mutable_end_time() = ToProto(now);
  *record.mutable_stop_time() = ToProto(now);
  record.clear_pause_reason();
  record.clear_fault_time();
  record.clear_claims_slots();
  Note(v1::Event::STATE_CHANGED, absl::StrCat(Job::State_Name(state), ". ", reason));
  if (state != Job::PAUSED) Notify(absl::StrCat(Job::State_Name(state), ". ", reason));
}

void JobEdit::Notify(std::string_view news) {
  // Later lines quote logs, which may hold what a chat should not.
  const std::string text =
      absl::StrCat(job.name(), " (", job.id(), ") ", news.substr(0, news.find('\n')));
  for (const std::string& url : job.spec().notify()) {
    store.AddNotification({.job_id = job.id(),
                           .url = url,
                           .text = std::string(absl::StripSuffix(text, " Its log ends:")),
                           .time = now});
  }
}

void JobEdit::Note(v1::Event::Kind kind, const std::string& message) {
  v1::Event event;
  event.set_kind(kind);
  event.set_step(job.step());
  event.set_message(message);
  Note(std::move(event));
}

void JobEdit::Note(v1::Event event) {
  record.set_events(record.events() + 1);
  event.set_number(record.events());
  *event.mutable_time() = ToProto(now);
  event.set_attempt(job.attempts_size());
  store.AddEvent(job.id(), event);
}

void JobEdit::Save() {
  double active = record.active_seconds();
  if (record.has_active_since()) {
    active += absl::ToDoubleSeconds(now - FromProto(record.active_since()));
  }
  job.set_goodput(active > 0 ? std::clamp(record.kept_seconds() / active, 0.0, 1.0) : 0);
  ShowSafeStates(record);
  FollowReplay(*this);
  store.UpdateJob(record);
  effects.changed_jobs.insert(job.id());
  if (WantsSearch(record)) effects.unsearched_jobs.insert(job.id());
  if (!job.attempts().empty()) store.PutAttempt(job.id(), attempt());
}

}  // namespace ballast
