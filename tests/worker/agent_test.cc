// The agent's logic that needs no processes: snapshot slots and the watchdog.
#include "common/checkpoint/snapshot_slot.h"
#include "common/machine/machine.h"
#include "tests/support.h"
#include "worker/agent/snapshots/snapshot_store.h"
#include "worker/agent/watch/watchdog.h"

namespace ballast {
namespace {

v1::Snapshot At(int step, int attempt = 1) {
  return Proto<v1::Snapshot>(absl::StrCat("attempt: ", attempt, " state { step: ", step, " }"));
}

v1::Assignment Job(const std::string& id) {
  return Proto<v1::Assignment>(
      absl::StrCat("job_id: '", id,
                   "' spec { resources { ranks: 1 } checkpoint { snapshots: true } } plan { "
                   "checkpoint_bytes: 1000000 }"));
}

void Seal(const SnapshotStore& store, int rank, int slot, const v1::Snapshot& snapshot) {
  EXPECT_EQ(ErrorOf(SnapshotSlot(store.SlotsOf("a", rank).at(slot)).Seal(snapshot)), "");
}

int NewestStep(const SnapshotStore& store) {
  int newest = 0;
  for (const v1::Snapshot& snapshot : store.Shared("a"))
    newest = std::max(newest, snapshot.state().step());
  return newest;
}

TEST(SnapshotStore, TheNewestIsOneThatEveryRankHasSealed) {
  SnapshotStore store({.on_cpus = 1 << 30});
  ASSERT_TRUE(store.Prepare(Job("a"), 2).ok());
  Seal(store, 0, 0, At(1));
  EXPECT_EQ(NewestStep(store), 0);
  Seal(store, 1, 0, At(1));
  Seal(store, 0, 1, At(2));
  EXPECT_EQ(NewestStep(store), 1);
  Seal(store, 1, 1, At(2, /*attempt=*/2));
  EXPECT_EQ(NewestStep(store), 1);
  Seal(store, 1, 1, At(2));
  EXPECT_EQ(NewestStep(store), 2);
}

TEST(SnapshotStore, AnAttemptAbandonsAllButItsRestorePoint) {
  SnapshotStore store({.on_cpus = 1 << 30});
  v1::Assignment job = Job("a");
  ASSERT_TRUE(store.Prepare(job, 1).ok());
  Seal(store, 0, 0, At(1));
  Seal(store, 0, 1, At(2));
  *job.mutable_snapshot() = At(1);
  ASSERT_TRUE(store.Prepare(job, 1).ok());
  EXPECT_EQ(NewestStep(store), 1);
  ASSERT_TRUE(store.Prepare(Job("a"), 1).ok());
  EXPECT_EQ(NewestStep(store), 0);
}

TEST(SnapshotStore, JobsShareTheBudget) {
  SnapshotStore store({.on_cpus = 3'000'000});
  EXPECT_EQ(ErrorOf(store.Prepare(Job("a"), 1)), "");
  EXPECT_THAT(ErrorOf(store.Prepare(Job("b"), 1)),
              HasSubstr("they need 2.0 MiB, and 848.6 KiB of"));
  EXPECT_THAT(store.SlotsOf("b", 0), IsEmpty());
  store.KeepOnly({"b"});
  EXPECT_EQ(ErrorOf(store.Prepare(Job("b"), 1)), "");
}

TEST(SnapshotStore, AScriptTakesOnlyWhatItAsksFor) {
  SnapshotStore store({.on_cpus = 3'000'000});
  v1::Assignment script = Job("a");
  script.clear_plan();
  ASSERT_TRUE(store.Prepare(script, 2).ok());
  EXPECT_EQ(ErrorOf(store.Resize(script, 0, 1'000'000)), "");
  EXPECT_EQ(ErrorOf(store.Resize(script, 0, 1'200'000)), "");
  EXPECT_THAT(ErrorOf(store.Resize(script, 1, 400'000)), HasSubstr("they need 781.2 KiB"));
  EXPECT_FALSE(store.Resize(script, 1, std::numeric_limits<int64_t>::max()).ok());
  EXPECT_FALSE(store.Prepare(Job("b"), 1).ok());
  EXPECT_EQ(ErrorOf(store.Resize(script, 0, 0)), "");
  EXPECT_EQ(ErrorOf(store.Prepare(Job("b"), 1)), "");
}

TEST(SnapshotStore, ByDefaultAGpuJobOfRealSizeFitsItsHost) {
  constexpr int64_t kGiB = 1 << 30;
  const auto prepare = [](int64_t memory, const std::string& device) {
    v1::Assignment job = Job("a");
    job.mutable_plan()->set_checkpoint_bytes(12 * 1'543'714'304L);
    job.mutable_layout()->set_device(device);
    return ErrorOf(
        SnapshotStore({DefaultSnapshotBytes(memory, false), DefaultSnapshotBytes(memory, true)})
            .Prepare(job, 1));
  };
  EXPECT_EQ(prepare(48 * kGiB, "cuda"), "");
  EXPECT_THAT(prepare(40 * kGiB, "cuda"), HasSubstr("they need 34.5 GiB, and 30.0 GiB of"));
  EXPECT_THAT(prepare(16 * kGiB, "cuda"), HasSubstr("and 8.0 GiB of"));
  EXPECT_THAT(prepare(128 * kGiB, "cpu"), HasSubstr("and 32.0 GiB of"));
}

// How long two ranks in `phase` may run without moving, the second perhaps not at all; -1 if a day.
int64_t SecondsUntilHung(Watchdog watchdog, v1::Attempt::Phase phase, bool second_runs = true) {
  std::vector<SignsOfLife> ranks(2, {.moves = -1, .phase = phase});
  for (absl::Duration time; time < absl::Hours(24); time += Watchdog::kPeriod) {
    ++ranks[0].heartbeats;
    ranks[1].heartbeats += second_runs ? 1 : 0;
    if (const auto hung = watchdog.Check(ranks, absl::UnixEpoch() + time))
      return absl::ToInt64Seconds(*hung);
  }
  return -1;
}

TEST(Watchdog, TheDeadlineIsGivenOrLearnedAndEachPhaseHasItsOwn) {
  using v1::Attempt;
  const Watchdog given(Proto<v1::RecoverySpec>("hang_timeout: '5s'"), kTrainerTimeouts);
  EXPECT_EQ(SecondsUntilHung(given, Attempt::FORWARD), 5);
  EXPECT_EQ(SecondsUntilHung(given, Attempt::EVALUATING), 120);
  EXPECT_EQ(SecondsUntilHung(given, Attempt::SAVING), 1200);
  EXPECT_EQ(SecondsUntilHung(given, Attempt::SAVING, /*second_runs=*/false), 5);

  Watchdog learning(v1::RecoverySpec(), kTrainerTimeouts);
  EXPECT_EQ(SecondsUntilHung(learning, Attempt::FORWARD), 1200);
  EXPECT_EQ(SecondsUntilHung(learning, Attempt::FORWARD, /*second_runs=*/false), 30);
  learning.ExpectReports(true);
  learning.NoteStep(absl::Seconds(1));
  EXPECT_EQ(SecondsUntilHung(learning, Attempt::FORWARD), 30);
  learning.NoteStep(absl::Seconds(9));
  learning.NoteStep(absl::Seconds(2));
  EXPECT_EQ(SecondsUntilHung(learning, Attempt::BACKWARD), 90);
}

TEST(Watchdog, ItsPatienceWithAScriptDependsOnWhatThatHasSaid) {
  constexpr auto kNoPhase = v1::Attempt::PHASE_UNSPECIFIED;
  const Watchdog given(Proto<v1::RecoverySpec>("hang_timeout: '5s'"), kCommandTimeouts);
  EXPECT_EQ(SecondsUntilHung(given, kNoPhase), 5);
  EXPECT_EQ(SecondsUntilHung(given, v1::Attempt::SAVING), 3600);

  Watchdog learning(v1::RecoverySpec(), kCommandTimeouts);
  EXPECT_EQ(SecondsUntilHung(learning, kNoPhase, /*second_runs=*/false), -1);
  learning.ExpectReports(true);
  EXPECT_EQ(SecondsUntilHung(learning, kNoPhase), 600);
  // Three minutes between two moves.
  SignsOfLife rank;
  for (absl::Duration time; time <= absl::Minutes(3); time += Watchdog::kPeriod) {
    ++rank.heartbeats;
    rank.moves = time == absl::Minutes(3) ? 1 : 0;
    learning.Check({rank}, absl::UnixEpoch() + time);
  }
  EXPECT_EQ(SecondsUntilHung(learning, kNoPhase), 1800);
}

TEST(Watchdog, NeitherSlowProgressNorASuspendedMachineIsAHang) {
  Watchdog watchdog(Proto<v1::RecoverySpec>("hang_timeout: '5s'"), kTrainerTimeouts);
  SignsOfLife rank{.phase = v1::Attempt::FORWARD};
  absl::Time now = absl::UnixEpoch();
  for (int tick = 0; tick < 1000; ++tick) {
    ++rank.heartbeats;
    rank.moves += tick % 16 == 0 ? 1 : 0;
    ASSERT_EQ(watchdog.Check({rank}, now += Watchdog::kPeriod), std::nullopt);
  }
  EXPECT_EQ(watchdog.Check({rank}, now + absl::Hours(8)), std::nullopt);
}

}  // namespace
}  // namespace ballast
