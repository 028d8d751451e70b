#include "worker/agent/keeper/script_account.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "common/base/proto_json.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "worker/agent/keeper/exit_report.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Event;
using v1::ScriptReport;

constexpr int kMostComplaints = 3;
// Keeps sums of them, and times, in range.
constexpr double kMostSeconds = 1e8;

double Finite(double value) { return std::isfinite(value) ? value : 0; }
double Seconds(double value) { return std::clamp(Finite(value), 0.0, kMostSeconds); }
std::string Cut(std::string_view message) { return AsUtf8(message.substr(0, kMaxMessageBytes)); }

absl::Status Mend(v1::TrainState& state) {
  if (std::min<int64_t>({state.step(), state.rows_seen(), state.overflows(), state.skipped_steps(),
                         state.widened_steps(), state.target_tokens()}) < 0) {
    return Invalid("a total in its state is negative");
  }
  if (state.has_scaler()) state.mutable_scaler()->set_scale(Finite(state.scaler().scale()));
  // These are the trainer's.
  state.clear_best_losses();
  state.clear_recent_losses();
  state.clear_batches_to_skip();
  return absl::OkStatus();
}

}  // namespace

void ScriptAccount::Live(Attempt::Phase phase) {
  spoke_ = true;
  phase_ = phase;
}

void ScriptAccount::Take(ScriptReport said, absl::Time now) {
  absl::Status status;
  if (said.has_phase()) {
    Live(Attempt::Phase_IsValid(said.phase()) ? said.phase() : Attempt::PHASE_UNSPECIFIED);
  } else if (said.has_peak_memory_bytes()) {
    if (said.peak_memory_bytes() > peak_) new_peak_ = peak_ = said.peak_memory_bytes();
  } else if (said.has_failure()) {
    Fail(said.failure());
  } else if (said.has_finished()) {
    finished_ = said.finished();
    spoke_ = true;
  } else if (said.kind_case() == ScriptReport::KIND_NOT_SET || said.has_hello() ||
             said.has_slot_bytes()) {
    status = Invalid("it is no message that may come now");
  } else if (rank_ != 0) {
    return;
  } else if (said.has_started()) {
    status = Begin(std::move(*said.mutable_started()), now);
  } else if (said.has_progress()) {
    status = Advance(std::move(*said.mutable_progress()), now);
  } else if (said.has_event()) {
    status = Note(said.event(), now);
  } else if (said.has_save_failed() && failed_saves_.Take(now)) {
    (*reports_.emplace_back().mutable_save_failed() = said.save_failed())
        .set_message(Cut(said.save_failed().message()));
    spoke_ = true;
  }
  if (!status.ok()) Complain(status.message());
}

absl::Status ScriptAccount::Begin(v1::RankReport::Started started, absl::Time now) {
  if (started_) return Invalid("`started` may come only once");
  RETURN_IF_ERROR(Mend(*started.mutable_state()));
  if (started.state().step() < step_) {
    return Invalid("it started at step ", started.state().step(),
                   ", before its checkpoint of step ", step_);
  }
  if (std::min({started.batch_size(), started.micro_batch_size(), started.total_steps()}) < 0) {
    return Invalid("a size in `started` is negative");
  }
  started_ = true;
  step_ = started.state().step();
  started.clear_snapshots();
  *started.mutable_time() = ToProto(now);
  *reports_.emplace_back().mutable_started() = std::move(started);
  Live(Attempt::PHASE_UNSPECIFIED);
  return absl::OkStatus();
}

absl::Status ScriptAccount::Advance(v1::RankReport::Progress progress, absl::Time now) {
  if (!started_) return Invalid("`progress` came before `started`");
  RETURN_IF_ERROR(Mend(*progress.mutable_state()));
  const int step = progress.state().step();
  if (step < step_) return Invalid("its step fell from ", step_, " to ", step);
  progress.clear_evaluation();
  step_ = step;
  stepped_ = true;
  Live(Attempt::PHASE_UNSPECIFIED);
  if (!std::isfinite(progress.step().loss()) && events_.Take(now)) {
    Event& warning = *reports_.emplace_back().mutable_event();
    warning.set_kind(Event::WARNING);
    warning.set_step(step);
    warning.set_message(
        absl::StrCat("The loss of step ", step, " is not finite, so it has no row."));
  }
  if (!std::isfinite(progress.step().loss()) || step == 0) progress.clear_step();
  if (progress.has_step()) {
    v1::Step& row = *progress.mutable_step();
    row.set_step(step);
    row.set_attempt(attempt_);
    row.set_grad_norm(Finite(row.grad_norm()));
    row.set_learning_rate(Finite(row.learning_rate()));
    row.set_loss_scale(row.loss_scale() == 0 ? 1 : Finite(row.loss_scale()));
    row.set_overflows(std::max(0, row.overflows()));
    row.set_target_tokens(std::max<int64_t>(0, row.target_tokens()));
    row.set_seconds(Seconds(row.seconds()));
    row.set_evaluation_seconds(Seconds(row.evaluation_seconds()));
    row.set_tokens(std::max<int64_t>(0, row.tokens()));
    if (!std::isfinite(row.validation_loss())) row.clear_validation_loss();
    MendLogged(*row.mutable_logged());
    const absl::Time said = row.has_end_time() ? FromProto(row.end_time()) : now;
    *row.mutable_end_time() = ToProto(std::min(std::max(said, began_), now));
  }
  *reports_.emplace_back().mutable_progress() = std::move(progress);
  return absl::OkStatus();
}

void ScriptAccount::MendLogged(google::protobuf::Map<std::string, double>& logged) {
  constexpr size_t kMaxNameBytes = 64;
  for (auto entry = logged.begin(); entry != logged.end();) {
    const std::string& name = entry->first;
    const bool named = !name.empty() && name.size() <= kMaxNameBytes &&
                       std::ranges::none_of(name, absl::ascii_iscntrl);
    if (!named)
      Complain("a name in `logged` needs 1 to 64 bytes, and no control character", "value");
    entry = named && std::isfinite(entry->second) ? std::next(entry) : logged.erase(entry);
  }
}

absl::Status ScriptAccount::Note(const Event& event, absl::Time now) {
  constexpr std::array kKinds = {Event::WARNING,      Event::OVERFLOWED,   Event::BATCH_SKIPPED,
                                 Event::STEP_WIDENED, Event::STORAGE_SLOW, Event::STRAGGLER};
  if (std::ranges::count(kKinds, event.kind()) == 0) {
    return Invalid("a script cannot raise that kind of event");
  }
  if (!events_.Take(now)) return Invalid("it raises too many events");
  Event& kept = *reports_.emplace_back().mutable_event();
  kept.set_kind(event.kind());
  kept.set_step(event.step() > 0 ? event.step() : step_);
  kept.set_message(Cut(event.message()));
  return absl::OkStatus();
}

void ScriptAccount::Fail(v1::RankFailure failure) {
  constexpr std::array kCauses = {Attempt::OUT_OF_MEMORY, Attempt::DIVERGED, Attempt::STORAGE,
                                  Attempt::INVALID};
  if (failure_) return;  // What follows the first is its consequence.
  if (std::ranges::count(kCauses, failure.cause()) == 0) failure.set_cause(Attempt::CRASH);
  if (failure.cause() != Attempt::STORAGE) failure.clear_checkpoint_damaged();
  failure.clear_storage_away();  // Those restarts have no limit.
  if (failure.message().empty()) failure.set_message("It gave no reason.");
  failure_ = Classified(std::move(failure));
}

absl::Status ScriptAccount::CheckSave(ScriptReport::Save& save) {
  if (rank_ != 0) return Invalid("only rank 0 may send `save`");
  if (!started_) return Invalid("`save` came before `started`");
  RETURN_IF_ERROR(Mend(*save.mutable_state()));
  if (save.state().step() > step_) {
    return Invalid("step ", save.state().step(), " has not been reported; the last is ", step_);
  }
  if (!std::isfinite(save.validation_loss())) save.clear_validation_loss();
  save.set_stall_seconds(Seconds(save.stall_seconds()));
  spoke_ = true;
  return absl::OkStatus();
}

void ScriptAccount::Complain(std::string_view why, std::string_view what) {
  if (complaints_ == kMostComplaints) return;
  Event& warning = *reports_.emplace_back().mutable_event();
  warning.set_kind(Event::WARNING);
  warning.set_step(step_);
  warning.set_message(
      absl::StrCat("A ", what, " from rank ", rank_, " was dropped: ", Cut(why), ".",
                   ++complaints_ == kMostComplaints ? " No more are reported." : ""));
}

}  // namespace ballast
