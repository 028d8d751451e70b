#include "server/storage/search.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "common/checkpoint/manifest.h"
#include "common/remote/inputs.h"
#include "common/remote/s3_store.h"
#include "common/storage/fence.h"
#include "common/storage/job_folder.h"
#include "common/storage/journal.h"

namespace ballast {
namespace {

using Folders = NumberedFolders;

int LastOf(const Folders& folders) { return folders.empty() ? 0 : folders.rbegin()->first; }

// UNAVAILABLE if the store does not say.
absl::StatusOr<bool> HasFolder(const Path& folder) {
  absl::Status status = StoreOf(folder).Names(folder).status();
  if (absl::IsUnavailable(status)) return status;
  return !absl::IsNotFound(status);
}

absl::Status NoSuchFolder(const Path& folder) {
  return absl::NotFoundError(folder.native() + ": No such file or directory");
}

int RanksIn(const Path& attempt_folder) {
  int ranks = 1;
  while (StoreOf(attempt_folder).Stat(RankLog(attempt_folder, ranks)).ok()) ++ranks;
  return ranks;
}

// Its bytes are verified when it is restored.
absl::StatusOr<bool> IsWhole(const v1::Manifest& manifest, const Path& folder) {
  for (const v1::FileRecord& record : manifest.files()) {
    const absl::StatusOr<ObjectStore::Object> file = StoreOf(folder).Stat(folder / record.path());
    if (absl::IsUnavailable(file.status())) return file.status();
    if (!file.ok() || file->bytes != record.bytes()) return false;
  }
  return true;
}

int StepOf(const v1::RankReport& report) {
  return report.has_event() ? report.event().step() : report.progress().state().step();
}

class Searcher {
 public:
  Searcher(const JobView& view, Findings& findings)
      : view_(view),
        record_(view.record),
        known_attempts_(record_.job().attempts_size()),
        findings_(findings),
        store_(StoreOf(findings.folder)) {}

  absl::Status Run(const std::function<bool()>& is_current) {
    ASSIGN_OR_RETURN(const bool has_folder, HasFolder(findings_.folder));
    if (!has_folder) return record_.has_plan() ? NoSuchFolder(findings_.folder) : absl::OkStatus();
    ASSIGN_OR_RETURN(Folders attempts,
                     ListNumberedFolders(store_, findings_.folder, kAttemptPrefix));
    ASSIGN_OR_RETURN(Folders tasks, ListNumberedFolders(store_, findings_.folder, kTaskPrefix));
    if (!is_current()) return absl::AbortedError("the job has moved on");
    findings_.last_task = LastOf(tasks);
    for (int number = known_attempts_ + 1; number <= LastOf(attempts); ++number) {
      findings_.unknown_attempts.push_back(RanksIn(AttemptFolder(findings_.folder, number)));
    }
    // What earlier tasks wrote may belong to a history that was abandoned.
    attempts.erase(attempts.begin(), attempts.lower_bound(known_attempts_));
    tasks.erase(tasks.begin(), tasks.upper_bound(record_.attempt_task()));
    // A node that was cut off before it began may yet read its order, or make its first upload.
    if (record_.cut_off() && known_attempts_ > 0 && !attempts.contains(known_attempts_) &&
        (record_.staged() || record_.job().attempts().rbegin()->ranks(0).pid() == 0)) {
      attempts[known_attempts_] = AttemptFolder(findings_.folder, known_attempts_);
      if (!IsS3(findings_.folder)) RETURN_IF_ERROR(MakeFolder(attempts[known_attempts_]));
    }
    for (const auto& [number, folder] : attempts) RETURN_IF_ERROR(Fence(store_, folder));
    for (const Folders& folders : {attempts, tasks}) {
      for (const auto& [number, folder] : folders) RETURN_IF_ERROR(LookIn(folder));
    }
    ASSIGN_OR_RETURN(const int newest, CheckListed());
    for (const auto& [step, each] :
         std::ranges::subrange(found_.upper_bound(newest), found_.end())) {
      findings_.manifest = each.second;
      findings_.checkpoints.push_back(DescribeCheckpoint(each.second, each.first));
    }
    if (findings_.checkpoints.empty()) return absl::OkStatus();
    for (const auto& [number, folder] : attempts) RETURN_IF_ERROR(ReadRows(number, folder));
    return absl::OkStatus();
  }

 private:
  std::string Here(const std::string& path) const {
    return Moved(path, record_.job().folder(), findings_.folder);
  }

  absl::Status LookIn(const Path& task_folder) {
    const bool abandoned = record_.rolling_back() && findings_.unknown_attempts.empty() &&
                           record_.job().attempts().rbegin()->cause() == v1::Attempt::DIVERGED;
    if (abandoned) return absl::OkStatus();
    std::set<std::string> known;
    for (const std::string& path : record_.discarded()) known.insert(Here(path));
    for (const StoredCheckpoint& each : view_.checkpoints)
      known.insert(Here(each.checkpoint.path()));
    ASSIGN_OR_RETURN(const Folders saves,
                     ListNumberedFolders(store_, task_folder, kCheckpointPrefix));
    for (const auto& [step, folder] : saves) {
      if (known.contains(folder)) continue;
      const absl::StatusOr<v1::Manifest> manifest = ReadManifest(folder, store_);
      if (absl::IsUnavailable(manifest.status())) return manifest.status();
      // One of attempt 0 is from checkpoint.resume_from, which a preparation brings in again.
      if (!manifest.ok() || manifest->attempt() == 0) continue;
      ASSIGN_OR_RETURN(const bool whole, IsWhole(*manifest, folder));
      if (whole) found_[manifest->state().step()] = {folder, *manifest};
    }
    return absl::OkStatus();
  }

  // Returns the step of the newest listed checkpoint that is there, or -1.
  absl::StatusOr<int> CheckListed() {
    const int latest_found = found_.empty() ? -1 : found_.rbegin()->first;
    int newest = -1;
    absl::Status away;
    for (const StoredCheckpoint& stored : view_.checkpoints | std::views::reverse) {
      const v1::Checkpoint& checkpoint = stored.checkpoint;
      if (checkpoint.state() != v1::Checkpoint::COMMITTED) continue;
      const Path folder = Here(checkpoint.path());
      ASSIGN_OR_RETURN(const bool is_there, HasFolder(folder));
      if (is_there) {
        newest = std::max(newest, checkpoint.step());
        continue;
      }
      if (newest < 0) away.Update(NoSuchFolder(folder));
      // Retention or a rollback may have taken it, but only in work that the database has missed.
      const bool outlived = checkpoint.step() < latest_found || !findings_.unknown_attempts.empty();
      if (outlived && absl::IsDataLoss(store_.Missing(folder))) {
        findings_.gone.push_back(folder);
      } else if (newest < 0 && checkpoint.step() > latest_found) {
        return away;
      }
    }
    if (newest < 0 && latest_found < 0) RETURN_IF_ERROR(away);
    return newest;
  }

  absl::Status ReadRows(int attempt, const Path& folder) {
    std::vector<v1::RankReport>& missed = findings_.missed;
    const int after = attempt == known_attempts_ ? record_.job().step() : -1;
    bool first = true;
    return ReadJournal(store_, JournalFile(folder), [&](const v1::RankReport& report) {
      const int step = StepOf(report);
      if (step <= after || step > findings_.manifest.state().step()) return;
      // A later attempt has done these steps again.
      if (report.progress().has_step() && std::exchange(first, false)) {
        std::erase_if(
            missed, [&](const auto& each) { return each.has_progress() && StepOf(each) >= step; });
      }
      missed.push_back(report);
    });
  }

  const JobView& view_;
  const v1::JobRecord& record_;
  int known_attempts_;
  Findings& findings_;
  ObjectStore& store_;
  // By step.
  std::map<int, std::pair<Path, v1::Manifest>> found_;
};

}  // namespace

Path FindJobFolder(const v1::JobRecord& record, const Path& storage) {
  const Path here = storage / record.job().id();
  const Path before = record.job().folder();
  const auto has = [](const Path& folder) { return HasFolder(folder).value_or(false); };
  return here == before || has(here) || (!record.has_plan() && !has(before)) ? here : before;
}

Findings Search(const JobView& view, const Path& storage, const std::function<bool()>& is_current) {
  const std::pair<int, int> version = VersionOf(view.record);
  const absl::StatusOr<std::string> id = ReadStorageId(StoreOf(storage), storage);
  if (!id.ok()) return {.version = version, .readable = id.status()};
  Findings findings{
      .version = version, .storage_id = *id, .folder = FindJobFolder(view.record, storage)};
  absl::Status status = Searcher(view, findings).Run(is_current);
  // What seemed to be missing may have been away for a moment.
  if (status.ok()) status = ReadStorageId(StoreOf(storage), storage).status();
  return status.ok() ? findings : Findings{.version = version, .readable = status};
}

}  // namespace ballast
