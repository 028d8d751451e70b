// The server's pure functions: placement, diagnosis, recovery and retention.
#include "server/recovery/diagnosis.h"
#include "server/recovery/policy.h"
#include "server/recovery/retention.h"
#include "server/scheduler/scheduler.h"
#include "tests/support.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Job;

Capacity Cpus(const std::string& name, int slots, int free) {
  return {.node = name, .cpu_slots = slots, .free_cpu_slots = free, .gpus = 0, .free_gpus = {}};
}

TEST(Scheduler, AJobThatWaitsIsNotPassedUnlessItCanNeverFit) {
  const auto placed = Place({{9, "cpu"}, {1, "cpu"}, {3, "cpu"}, {1, "cpu"}}, {Cpus("a", 4, 3)});
  EXPECT_THAT(placed[0].reason, HasSubstr("9 CPU slots; the largest has 4"));
  EXPECT_THAT(placed[1].devices, ElementsAre("cpu"));
  EXPECT_EQ(placed[2].reason, "Waiting for 3 CPU slots to be free.");
  EXPECT_EQ(placed[3].reason, "Waiting behind an earlier job.");
}

TEST(Scheduler, TheFullestNodeWithRoomIsTaken) {
  const auto placed = Place({{2, "auto"}, {4, "auto"}}, {Cpus("a", 4, 4), Cpus("b", 4, 2)});
  EXPECT_EQ(placed[0].node, "b");
  EXPECT_EQ(placed[1].node, "a");
}

TEST(Scheduler, AutoTakesGpusAndWaitsForThemWhileCpuJobsGoOn) {
  Capacity node = Cpus("a", 8, 8);
  node.gpus = 4;
  node.free_gpus = {"cuda:0", "cuda:2", "cuda:3"};
  const auto placed = Place({{2, "auto"}, {1, "cuda"}, {1, "auto"}, {8, "cpu"}}, {node});
  EXPECT_THAT(placed[0].devices, ElementsAre("cuda:0", "cuda:2"));
  EXPECT_THAT(placed[1].devices, ElementsAre("cuda:3"));
  EXPECT_EQ(placed[2].reason, "Waiting for 1 GPU to be free.");
  EXPECT_EQ(placed[3].node, "a");
}

Diagnosis DiagnoseExits(const std::string& exits, v1::Task::Order order = v1::Task::RUN) {
  return Diagnose(Proto<v1::Report::Ended>(exits), order, 7);
}

constexpr std::string_view kEcho =
    "exits { rank: 0 exit_code: 1 failure { cause: CRASH lost_peer: true } }";

TEST(Diagnosis, TheFirstCauseIsBlamedAndNotAnEchoThatCameBeforeIt) {
  const Diagnosis found =
      DiagnoseExits(absl::StrCat(kEcho,
                                 "exits { rank: 1 signal: 9 killed_by_agent: true } exits { rank: "
                                 "2 signal: 11 last_lines: 'oops' }"));
  EXPECT_EQ(found.cause, Attempt::CRASH);
  EXPECT_EQ(found.culprit_rank, 2);
  EXPECT_EQ(found.detail, "Rank 2 was killed by SIGSEGV after step 7. Its log ends:\noops");
  EXPECT_EQ(DiagnoseExits(std::string(kEcho)).culprit_rank, std::nullopt);
}

TEST(Diagnosis, AnAttemptIsCompleteOnlyIfEveryRankSaidSo) {
  EXPECT_EQ(DiagnoseExits("exits { finished: true } exits { rank: 1 finished: true }").cause,
            Attempt::COMPLETED);
  EXPECT_EQ(DiagnoseExits("exits { finished: true } exits { rank: 1 exit_code: 0 }").cause,
            Attempt::CRASH);
  EXPECT_EQ(DiagnoseExits("exits { finished: false }", v1::Task::STOP).cause, Attempt::PAUSED);
  EXPECT_EQ(DiagnoseExits("").cause, Attempt::PREEMPTED);
}

TEST(Policy, RestartsBackOffOnlyWhenTheyRepeatAndThenEnd) {
  const auto spec = Proto<v1::JobSpec>("recovery { max_restarts: 40 }");
  std::vector<int64_t> delays;
  for (const int restarts : {0, 1, 2, 3, 39}) {
    const RecoveryDecision decision =
        Decide(Attempt::CRASH, {.fruitless_restarts = restarts, .checkpoint_step = 5}, spec);
    EXPECT_EQ(decision.next, Job::RECOVERING);
    delays.push_back(absl::ToInt64Seconds(decision.delay));
  }
  EXPECT_THAT(delays, ElementsAre(0, 1, 2, 4, 60));
  const JobHistory spent{.fruitless_restarts = 40, .checkpoint_step = 5};
  EXPECT_EQ(Decide(Attempt::CRASH, spent, spec).next, Job::FAILED);
  EXPECT_EQ(Decide(Attempt::PREEMPTED, spent, spec).next, Job::QUEUED);
}

TEST(Retention, TheNewestAndTheBestStayAndDamageCountsApart) {
  std::vector<v1::Checkpoint> all;
  for (const char* text : {"path: 'a' state: DAMAGED validation_loss: 0.1",
                           "path: 'b' state: COMMITTED validation_loss: 1",
                           "path: 'c' state: COMMITTED validation_loss: 2",
                           "path: 'd' state: COMMITTED", "path: 'e' state: DAMAGED"}) {
    all.push_back(Proto<v1::Checkpoint>(text));
  }
  EXPECT_THAT(Expired(all, Proto<v1::CheckpointSpec>("keep: 1 keep_best: 1")),
              ElementsAre("c", "a"));
  EXPECT_THAT(Expired(all, Proto<v1::CheckpointSpec>("keep: 2")), ElementsAre("b"));
}

}  // namespace
}  // namespace ballast
