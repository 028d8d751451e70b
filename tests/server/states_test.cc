#include "server/job/states.h"

#include "tests/support.h"

namespace ballast {
namespace {

using v1::Job;

v1::JobRecord Record(const std::string& state, const std::string& rest = "") {
  return Proto<v1::JobRecord>(absl::StrCat("job { id: 'j' state: ", state,
                                           " spec { recovery { max_restarts: 1 } } } ", rest));
}

TEST(States, ARecordIsInOneStage) {
  const auto stage = [](const std::string& rest) {
    return StageOf(Record("RECOVERING", rest), absl::FromUnixSeconds(5));
  };
  EXPECT_EQ(StageOf(Record("PAUSED", "plan {}"), absl::UnixEpoch()), Stage::kStopped);
  EXPECT_EQ(stage("plan {} plan_outdated: true"), Stage::kAwaitingPreparation);
  EXPECT_EQ(stage("running { kind: PREPARATION }"), Stage::kPreparing);
  EXPECT_EQ(stage("running { kind: ATTEMPT }"), Stage::kTraining);
  EXPECT_EQ(stage("plan {} running { kind: RESCUE }"), Stage::kAwaitingSlots);
  EXPECT_EQ(stage("plan {} running { kind: RESCUE stop_state: FAILED }"), Stage::kSavingToStop);
  EXPECT_EQ(stage("pause_reason: '' awaits_storage: true"), Stage::kPausing);
  EXPECT_EQ(stage("plan {} storage_waits: 1 not_before { seconds: 6 }"), Stage::kAwaitingStorage);
  EXPECT_EQ(stage("plan {} storage_waits: 1 not_before { seconds: 4 }"), Stage::kAwaitingSlots);
}

TEST(States, ARequestMayBeRepeatedButCannotUndoAnEnd) {
  EXPECT_EQ(OnPause(Record("PAUSED")).value(), std::nullopt);
  EXPECT_EQ(OnCancel(Record("CANCELLED")).value(), std::nullopt);
  EXPECT_EQ(OnCancel(Record("PAUSED")).value().value_or(Transition()).state, Job::CANCELLED);
  EXPECT_EQ(ErrorOf(OnPause(Record("FAILED"))), "j is FAILED, so it cannot be paused.");
  EXPECT_EQ(ErrorOf(OnPause(Record("RUNNING", "running { order: KILL }"))), "j is about to end.");
}

TEST(States, APreparationThatDiesIsTriedAgainUpToTheLimit) {
  const std::string died = "running { outcome { exits { signal: 9 } } }";
  const PreparationEnd first = AfterPreparation(Record("PREPARING", died));
  EXPECT_EQ(first.next.state, Job::QUEUED);
  EXPECT_EQ(first.retry, "Preparation was killed by SIGKILL.");
  const PreparationEnd last = AfterPreparation(Record("PREPARING", died + "fruitless_restarts: 1"));
  EXPECT_EQ(last.next.state, Job::FAILED);
  EXPECT_EQ(last.retry, "");
}

TEST(States, APreparationKeepsItsPlanThroughAPauseButNotACancel) {
  const auto after = [](const std::string& order) {
    return AfterPreparation(
        Record("PREPARING", "running { result { plan {} } order: " + order + "}"));
  };
  EXPECT_EQ(after("STOP").next.state, Job::PAUSED);
  EXPECT_TRUE(after("STOP").has_plan);
  EXPECT_EQ(after("KILL").next.state, Job::CANCELLED);
  EXPECT_FALSE(after("KILL").has_plan);
}

TEST(States, OnlyAPauseWaitsForASnapshotThatCouldNotBeSaved) {
  const auto after = [](const std::string& more) {
    const RescueEnd end = AfterRescue(
        Record("RUNNING", "running { outcome { storage_unseen: 'away' } " + more + "}"));
    return std::pair(end.keeps_snapshot, end.next.value_or(Transition()).state);
  };
  EXPECT_EQ(after(""), std::pair(true, Job::STATE_UNSPECIFIED));
  EXPECT_EQ(after("stop_state: PAUSED"), std::pair(true, Job::RECOVERING));
  EXPECT_EQ(after("stop_state: PAUSED snapshot_lost: true"), std::pair(false, Job::PAUSED));
  EXPECT_EQ(after("stop_state: CANCELLED"), std::pair(false, Job::CANCELLED));
}

}  // namespace
}  // namespace ballast
