// Queries over the history, against plain loops over the same rows.
#include <random>

#include "common/base/units.h"
#include "server/store/database.h"
#include "server/store/store.h"
#include "tests/support.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Job;

class History : public testing::Test {
 protected:
  int Below(int count) { return static_cast<int>(random_() % count); }
  static google::protobuf::Timestamp Hour(int hour) {
    return ToProto(absl::UnixEpoch() + absl::Hours(hour));
  }

  Job AddJob(int number, const std::string& device = "cpu") {
    v1::JobRecord record;
    Job& job = *record.mutable_job();
    job.set_id(absl::StrCat("job-", number));
    job.set_name(absl::StrCat("name' --", Below(4)));
    job.set_user(absl::StrCat("user", Below(3)));
    job.set_state(Below(2) == 0 ? Job::FAILED : Job::SUCCEEDED);
    *job.mutable_create_time() = Hour(number);
    store_.InsertJob(record, "");
    for (int count = 1; count <= 2; ++count) {
      Attempt& attempt = *job.add_attempts();
      attempt.set_number(count);
      attempt.add_ranks()->set_device(device);
      attempt.set_cause(Below(3) == 0 ? Attempt::HANG : Attempt::CRASH);
      *attempt.mutable_start_time() = Hour(number + count);
      *attempt.mutable_end_time() = Hour(number + count + 1);
      store_.RecordAttempt(job.id(), attempt);
    }
    return job;
  }

  std::mt19937 random_{1};
  Store store_{OpenWriter(":memory:").value()};
};

TEST_F(History, EveryMixOfFiltersPagesThroughExactlyItsMatches) {
  std::vector<Job> jobs;
  for (int number = 1; number <= 200; ++number) jobs.insert(jobs.begin(), AddJob(number));
  for (int mix = 0; mix < 32; ++mix) {
    v1::ListJobsRequest filter;
    if ((mix & 1) != 0) filter.set_name("name' --1");
    if ((mix & 2) != 0) filter.set_user("user2");
    if ((mix & 4) != 0) filter.set_state(Job::FAILED);
    if ((mix & 8) != 0) filter.set_cause(Attempt::HANG);
    if ((mix & 16) != 0) *filter.mutable_since() = Hour(50);
    std::vector<std::string> expected;
    for (const Job& job : jobs) {
      if ((filter.name().empty() || job.name() == filter.name()) &&
          (filter.user().empty() || job.user() == filter.user()) &&
          ((mix & 4) == 0 || job.state() == Job::FAILED) &&
          ((mix & 8) == 0 ||
           std::ranges::count(job.attempts(), Attempt::HANG, &Attempt::cause) > 0) &&
          job.create_time().seconds() >= filter.since().seconds()) {
        expected.push_back(job.id());
      }
    }
    std::vector<std::string> found;
    for (auto page = store_.ListJobs(filter, 1000, 7); !page.empty();
         page = store_.ListJobs(filter, page.back().first, 7)) {
      for (const auto& [sequence, job] : page) found.push_back(job.id());
    }
    ASSERT_FALSE(expected.empty()) << mix;
    EXPECT_EQ(found, expected) << mix;
  }
  v1::ListJobsRequest future;
  *future.mutable_since() = Hour(201);
  EXPECT_THAT(store_.ListJobs(future, 1000, 7), IsEmpty());
}

TEST_F(History, UsageCountsOnlyTheHoursSinceAndOutlivesTheJob) {
  const Job job = AddJob(0, "cuda:0");
  store_.DeleteJob(job.id());
  const auto hours = [&](double since) {
    return store_
        .SumUsage(absl::UnixEpoch() + absl::Hours(since), absl::UnixEpoch() + absl::Hours(9))
        .at(0)
        .gpu_hours();
  };
  EXPECT_EQ(hours(0), 2);
  EXPECT_EQ(hours(2.5), 0.5);
  EXPECT_EQ(store_.FindJob(job.id()), std::nullopt);
}

TEST_F(History, APlotKeepsEverySpikeAndMarkAtAnyWidthAndAfterARewind) {
  const auto add = [&](int first, int last, int spike) {
    for (int number = first; number <= last; ++number) {
      v1::Step step;
      step.set_step(number);
      step.set_loss(number == spike ? 99 : 1);
      step.set_overflows(number % 10 == 0 ? 1 : 0);
      if (number == spike) (*step.mutable_logged())["spike"] = number;
      (*step.mutable_logged())["one"] = 1;
      store_.PutStep("j", step);
    }
  };
  add(1, 3000, 2990);
  store_.DeleteStepsAfter("j", 2000);
  add(2001, 5000, 2500);
  store_.MarkSaved("j", 130);
  store_.MarkSaved("j", 5000);
  for (const int points : {1, 7, 100, 300, 2000}) {
    const Series series = store_.ReadSeries("j", 1, 5000, points);
    std::array<double, Series::kColumns.size()> sums{};
    for (const Series::Point& point : series.points) {
      for (size_t column = 0; column < sums.size(); ++column)
        sums[column] += point[column].value_or(0);
    }
    EXPECT_LE(std::ssize(series.points), points + 1);
    EXPECT_EQ(series.points.back()[0], 5000);
    EXPECT_EQ(sums[3], 98 + std::ssize(series.points)) << "one spike, at width " << series.width;
    EXPECT_EQ(sums[7], 500) << "overflows";
    EXPECT_EQ(sums[8], 2) << "checkpoints";
    EXPECT_THAT(series.logged.at("one"), testing::Each(1));
    for (size_t index = 0; index < series.points.size(); ++index) {
      EXPECT_EQ(series.logged.at("spike").at(index),
                series.points[index][3] == 99 ? std::optional(2500.0) : std::nullopt);
    }
  }
}

TEST_F(History, APlotKeepsEveryRowOfAScriptThatReportsOnlySomeSteps) {
  int last = 0;
  for (int count = 0; count < 200; ++count) {
    v1::Step step;
    step.set_step(last + 1 + Below(300));
    step.set_overflows(1);
    store_.PassSteps("j", std::exchange(last, step.step()), step.step() - 1);
    store_.PutStep("j", step);
  }
  double overflows = 0;
  const Series series = store_.ReadSeries("j", 1, last, 10);
  for (const Series::Point& point : series.points) overflows += point[7].value_or(0);
  EXPECT_EQ(overflows, 200);
}

TEST(Upgrade, AJobKeepsItsWholeEpochsAndGetsResultsFromItsSteps) {
  const Scratch scratch;
  const Path path = scratch / "ballast.db";
  v1::JobRecord old;
  old.mutable_job()->set_id("j");
  old.mutable_job()->set_step(2);
  // Field 2 with the value 3.
  ASSERT_TRUE(old.mutable_job()->mutable_spec()->mutable_training()->ParseFromString("\x10\x03"));
  {
    const auto db = OpenWriter(path, Migrations().first(3)).value();
    SQLite::Statement insert(*db,
                             "INSERT INTO jobs (id, name, user, state, create_time, record) "
                             "VALUES ('j', '', '', 'PAUSED', 0, ?)");
    const std::string bytes = old.SerializeAsString();
    insert.bind(1, bytes.data(), static_cast<int>(bytes.size()));
    insert.exec();
    db->exec(
        "INSERT INTO steps VALUES ('j', 1, 1, 5, 1, 1, 1, 0, 9, 1, 0, 0.5, 0, NULL), "
        "('j', 2, 1, 3, 1, 1, 1, 0, 9, 1, 0, 0.75, 0, NULL)");
  }
  Store store(OpenWriter(path).value());
  store.UpgradeJobs();
  const Job job = store.FindJob("j").value_or(v1::JobRecord()).job();
  EXPECT_EQ(job.spec().training().epochs(), 3);
  EXPECT_EQ(job.results().loss(), 4);
  EXPECT_EQ(job.results().validation_loss(), 0.75);
  EXPECT_EQ(job.results().best_step(), 1);
}

}  // namespace
}  // namespace ballast
