#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "ballast/v1/keeper.pb.h"
#include "ballast/v1/script.pb.h"
#include "worker/agent/keeper/allowance.h"

namespace ballast {

// What one rank's script has said, held to the rules of docs/script-protocol.md. What comes out
// is as well formed and bounded as the trainer's own reports. It is given the time.
class ScriptAccount {
 public:
  // `resume_step` is 0 with no checkpoint or snapshot.
  ScriptAccount(int rank, int attempt, int resume_step, absl::Time began)
      : rank_(rank), attempt_(attempt), step_(resume_step), began_(began) {}

  void NoteHello() { Live(started_ ? v1::Attempt::PHASE_UNSPECIFIED : v1::Attempt::STARTING); }
  // Any message but `hello` and `save`.
  void Take(v1::ScriptReport said, absl::Time now);
  // Mends its numbers, or says why it cannot be a checkpoint.
  absl::Status CheckSave(v1::ScriptReport::Save& save);
  // Counts something that was dropped. The first few raise a warning.
  void Complain(std::string_view why, std::string_view what = "line");

  // For the server, in order.
  std::vector<v1::RankReport> TakeReports() { return std::exchange(reports_, {}); }
  // These two are the news since the last call.
  std::optional<int64_t> TakePeak() { return std::exchange(new_peak_, std::nullopt); }
  bool TakeSpoke() { return std::exchange(spoke_, false); }

  v1::Attempt::Phase phase() const { return phase_; }
  bool stepping() const { return stepped_ && !finished_; }
  const std::optional<bool>& finished() const { return finished_; }
  const std::optional<v1::RankFailure>& failure() const { return failure_; }

 private:
  absl::Status Begin(v1::RankReport::Started started, absl::Time now);
  absl::Status Advance(v1::RankReport::Progress progress, absl::Time now);
  void MendLogged(google::protobuf::Map<std::string, double>& logged);
  absl::Status Note(const v1::Event& event, absl::Time now);
  void Fail(v1::RankFailure failure);
  void Live(v1::Attempt::Phase phase);

  int rank_;
  int attempt_;
  int step_;
  absl::Time began_;
  bool started_ = false;
  bool stepped_ = false;
  bool spoke_ = false;
  v1::Attempt::Phase phase_ = v1::Attempt::PHASE_UNSPECIFIED;
  int64_t peak_ = 0;
  std::optional<int64_t> new_peak_;
  std::optional<bool> finished_;
  std::optional<v1::RankFailure> failure_;
  std::vector<v1::RankReport> reports_;
  Allowance events_{10, 1000};
  // Apart from the events, so that those cannot crowd out a yield that is called off.
  Allowance failed_saves_{10, 100};
  int complaints_ = 0;
};

}  // namespace ballast
