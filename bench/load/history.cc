#include "bench/load/history.h"

#include <random>

#include "absl/strings/str_format.h"
#include "bench/load/test_server.h"
#include "common/base/units.h"
#include "common/job/spec.h"
#include "server/store/database.h"
#include "server/store/store.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Job;

// 50 users, 1,000 names, a job a minute. One in ten fails, and one in a hundred hangs.
void Fill(const Path& folder, int jobs) {
  MakeFolders(folder).IgnoreError();
  Store store(OpenWriter(folder / "db").value());
  store.database().exec(
      "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000");
  SQLite::Transaction transaction(store.database());
  v1::JobRecord record;
  Job& job = *record.mutable_job();
  *job.mutable_spec() = TypicalJob(0).spec();
  CompleteSpec(*job.mutable_spec()).IgnoreError();
  *record.mutable_plan() = TypicalPlan();
  Attempt attempt;
  attempt.set_number(1);
  for (int rank = 0; rank < 8; ++rank) attempt.add_ranks()->set_device(absl::StrCat("cuda:", rank));
  std::mt19937 random(1);
  for (int number = 0; number < jobs; ++number) {
    job.set_id(absl::StrFormat("job-%08x", number));
    job.set_name(absl::StrCat("sweep-", random() % 1000));
    job.set_user(absl::StrCat("user-", random() % 50));
    job.set_state(random() % 10 == 0 ? Job::FAILED : Job::SUCCEEDED);
    *job.mutable_create_time() = *job.mutable_end_time() =
        ToProto(absl::Now() - absl::Minutes(jobs + 10 - number));
    *attempt.mutable_start_time() = *attempt.mutable_end_time() = job.create_time();
    attempt.set_cause(random() % 100 == 0 ? Attempt::HANG : Attempt::COMPLETED);
    store.InsertJob(record, "");
    store.UpdateJob(record);
    store.PutAttempt(job.id(), attempt);
    store.RecordAttempt(job.id(), attempt);
  }
  transaction.commit();
}

std::map<std::string, v1::ListJobsRequest> Filters() {
  std::map<std::string, v1::ListJobsRequest> filters;
  filters["none"].set_page_size(50);
  filters["state"].set_state(Job::FAILED);
  filters["user"].set_user("user-7");
  filters["name"].set_name("sweep-7");
  filters["cause"].set_cause(Attempt::HANG);
  *filters["since"].mutable_since() = ToProto(absl::Now() - absl::Hours(24));
  (filters["user and state"] = filters["user"]).set_state(Job::FAILED);
  (filters["state and cause"] = filters["state"]).set_cause(Attempt::HANG);
  (filters["user, cause and since"] = filters["since"]).set_user("user-7");
  filters["user, cause and since"].set_cause(Attempt::HANG);
  filters["no match"].set_user("nobody");
  for (auto& [name, filter] : filters) filter.set_page_size(50);
  return filters;
}

}  // namespace

void MeasureHistory(const Path& folder, int many) {
  Fill(folder / "few", 100'000);
  Fill(folder / "many", many);
  const std::array servers = {TestServer(folder / "few"), TestServer(folder / "many")};
  const std::array stubs = {v1::Coordinator::NewStub(servers[0].Connect()),
                            v1::Coordinator::NewStub(servers[1].Connect())};
  absl::PrintF("A page of history, median ms among 100000 jobs and among %d:\n", many);
  for (const auto& [name, filter] : Filters()) {
    std::array<std::vector<double>, 2> times;
    for (int round = 0; round < 2 * 41; ++round) {
      const int side = round % 2;
      times[side].push_back(Milliseconds(
          [&] { servers[side].Call(*stubs[side], &TestServer::Stub::ListJobs, filter); }));
    }
    const double few = Quantile(times[0], 0.5);
    const double more = Quantile(times[1], 0.5);
    absl::PrintF("  %-22s %6.2f %6.2f  (%.2f times)\n", name, few, more, more / few);
  }
}

}  // namespace ballast
