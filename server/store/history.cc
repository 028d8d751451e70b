// Store: questions about all jobs together.
#include <functional>

#include "server/store/query.h"

namespace ballast {
// Each filter has an index that finds its newest match up to some job. They take turns
// to leap back until they agree, so a page costs the same however long the history is.
std::vector<std::pair<int64_t, v1::Job>> Store::ListJobs(const v1::ListJobsRequest& filter,
                                                         int64_t before, int limit) {
  std::vector<std::function<int64_t(int64_t)>> filters;
  const auto add = [&](const std::string& from, const auto&... values) {
    filters.emplace_back([=, this](int64_t at_most) {
      return NumberFrom(
          Query("SELECT sequence FROM " + from + " sequence <= ? ORDER BY sequence DESC LIMIT 1",
                values..., at_most));
    });
  };
  const std::string state(v1::Job::State_Name(filter.state()));
  const bool by_state = filter.state() != v1::Job::STATE_UNSPECIFIED;
  if (!filter.user().empty() && by_state) {
    add("jobs WHERE user = ? AND state = ? AND", filter.user(), state);
  } else if (!filter.user().empty()) {
    add("jobs WHERE user = ? AND", filter.user());
  } else if (by_state) {
    add("jobs WHERE state = ? AND", state);
  }
  if (!filter.name().empty()) add("jobs WHERE name = ? AND", filter.name());
  if (filter.cause() != v1::Attempt::CAUSE_UNSPECIFIED) {
    add("job_causes WHERE cause = ? AND", std::string(v1::Attempt::Cause_Name(filter.cause())));
  }
  if (filters.empty()) add("jobs WHERE");

  int64_t oldest = 1;
  if (filter.has_since()) {
    oldest = NumberFrom(Query(
        "SELECT sequence FROM jobs WHERE create_time >= ? ORDER BY create_time, sequence LIMIT 1",
        filter.since()));
  }
  std::vector<std::pair<int64_t, v1::Job>> jobs;
  size_t agreed = 0;
  size_t turn = 0;
  for (int64_t next = before - 1; oldest > 0 && std::ssize(jobs) < limit;) {
    const int64_t found = filters[turn++ % filters.size()](next);
    if (found < oldest) break;
    agreed = std::exchange(next, found) == found ? agreed + 1 : 1;
    if (agreed < filters.size()) continue;
    jobs.emplace_back(
        next, ReadJobs(Query("SELECT record FROM jobs WHERE sequence = ?", next)).front().job());
    --next;
    agreed = 0;
  }
  return jobs;
}

std::map<std::string, int64_t> Store::CountJobs() {
  auto& query = Query("SELECT state, count(*) FROM jobs GROUP BY state");
  std::map<std::string, int64_t> counts;
  while (query.executeStep()) counts[query.getColumn(0).getString()] = query.getColumn(1);
  return counts;
}

void Store::RecordAttempt(const std::string& job_id, const v1::Attempt& attempt) {
  const int cpu_slots = attempt.ranks(0).device() == "cpu" ? attempt.ranks_size() : 0;
  Query("INSERT OR REPLACE INTO usage SELECT sequence, ?, user, ?, ?, ?, ? FROM jobs WHERE id = ?",
        attempt.number(), attempt.ranks_size() - cpu_slots, cpu_slots, attempt.start_time(),
        NullUnless(attempt.has_end_time(), attempt.end_time()), job_id)
      .exec();
  if (!attempt.has_end_time()) return;
  Query("INSERT OR IGNORE INTO job_causes SELECT ?, sequence FROM jobs WHERE id = ?",
        v1::Attempt::Cause_Name(attempt.cause()), job_id)
      .exec();
}

std::vector<v1::Usage> Store::SumUsage(absl::Time since, absl::Time now) {
  auto& query = Query(
      "SELECT user, total(gpus * hours), total(cpu_slots * hours), sum(bytes) FROM ("
      "SELECT user, gpus, cpu_slots, (coalesce(end_time, ?2) - max(start_time, ?1)) / 3.6e9 AS "
      "hours, 0 AS bytes "
      "FROM usage WHERE coalesce(end_time, ?2) > ?1 UNION ALL "
      "SELECT user, 0, 0, 0, stored_bytes FROM jobs WHERE stored_bytes > 0) GROUP BY user ORDER BY "
      "user",
      ToProto(since), ToProto(now));
  std::vector<v1::Usage> users;
  while (query.executeStep()) {
    v1::Usage& usage = users.emplace_back();
    usage.set_user(query.getColumn(0).getString());
    usage.set_gpu_hours(query.getColumn(1));
    usage.set_cpu_slot_hours(query.getColumn(2));
    usage.set_stored_bytes(query.getColumn(3));
  }
  return users;
}

}  // namespace ballast
