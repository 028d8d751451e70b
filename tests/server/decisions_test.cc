// The server's pure functions: diagnosis, recovery and retention.
#include "common/checkpoint/retention.h"
#include "server/recovery/diagnosis.h"
#include "server/recovery/memory_fallback.h"
#include "server/recovery/policy.h"
#include "tests/support.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Job;

Diagnosis DiagnoseExits(const std::string& exits, v1::Task::Order order = v1::Task::RUN) {
  return Diagnose(Proto<v1::Report::Ended>(exits), {.order = order, .step = 7});
}

constexpr std::string_view kLostPeer =
    "exits { rank: 0 exit_code: 1 failure { cause: CRASH lost_peer: true } }";

TEST(Diagnosis, TheFirstCauseIsBlamedAndNotALostPeerThatCameBeforeIt) {
  const Diagnosis found =
      DiagnoseExits(absl::StrCat(kLostPeer,
                                 "exits { rank: 1 signal: 9 killed_by_agent: true } exits { rank: "
                                 "2 signal: 11 last_lines: 'oops' }"));
  EXPECT_EQ(found.cause, Attempt::CRASH);
  EXPECT_EQ(found.culprit_rank, 2);
  EXPECT_EQ(found.detail, "Rank 2 was killed by SIGSEGV after step 7.");
  EXPECT_EQ(found.exit.last_lines(), "oops");
  EXPECT_EQ(DiagnoseExits(std::string(kLostPeer)).culprit_rank, std::nullopt);
}

TEST(Diagnosis, ACommandsCulpritIsFoundEvenIfItWasSlowToExit) {
  const auto diagnose = [](std::string_view rest) {
    return Diagnose(Proto<v1::Report::Ended>(absl::StrCat(kLostPeer, rest)),
                    {.reports = false, .runs_user_code = true});
  };
  EXPECT_EQ(diagnose("exits { rank: 1 exit_code: 3 }").detail, "Rank 1 exited with status 3.");
  EXPECT_EQ(diagnose("exits { rank: 1 signal: 9 killed_by_agent: true "
                     "logged_failure { cause: CRASH message: 'KeyError' } }")
                .detail,
            "Rank 1 failed: KeyError.");
  EXPECT_EQ(diagnose("exits { rank: 1 exit_code: 3 } exits { rank: 2 signal: 9 "
                     "killed_by_agent: true logged_failure { cause: CRASH message: 'KeyError' } }")
                .detail,
            "Rank 1 exited with status 3. Rank 2 had also raised KeyError.");
  EXPECT_THAT(diagnose("exits { rank: 1 finished: true }").detail,
              HasSubstr("Rank 0 lost touch with the others, and rank 1 exited with 0"));
}

TEST(Diagnosis, ACommandCannotQueueItselfAgainForEver) {
  const auto stopped = Proto<v1::Report::Ended>("exits { finished: false }");
  EXPECT_EQ(Diagnose(stopped, {.start_step = 3, .step = 4, .runs_user_code = true}).cause,
            Attempt::PREEMPTED);
  EXPECT_EQ(Diagnose(stopped, {.start_step = 4, .step = 4, .runs_user_code = true}).cause,
            Attempt::CRASH);
}

TEST(Diagnosis, AnAttemptIsCompleteOnlyIfEveryRankSaidSo) {
  EXPECT_EQ(DiagnoseExits("exits { finished: true } exits { rank: 1 finished: true }").cause,
            Attempt::COMPLETED);
  EXPECT_EQ(DiagnoseExits("exits { finished: true } exits { rank: 1 exit_code: 0 }").cause,
            Attempt::CRASH);
  EXPECT_EQ(DiagnoseExits("exits { finished: false }", v1::Task::STOP).cause, Attempt::PAUSED);
  EXPECT_EQ(DiagnoseExits("").cause, Attempt::PREEMPTED);
}

TEST(Diagnosis, AHangBlamesTheSilentRankElseTheOneThatLagsElseNobody) {
  const auto hang = [](const std::string& second) {
    return DiagnoseExits(absl::StrCat(
        "hung_seconds: 30 exits { signal: 9 killed_by_agent: true collectives: 8 phase: FORWARD } "
        "exits { rank: 1 signal: 9 killed_by_agent: true ",
        second, "}"));
  };
  EXPECT_EQ(hang("collectives: 9 silent_seconds: 30 phase: SAVING").detail,
            "Rank 1 stopped running in a save after step 7, and was silent for 30s.");
  EXPECT_EQ(hang("collectives: 9").culprit_rank, 0);
  EXPECT_THAT(hang("collectives: 7 phase: BACKWARD").detail,
              HasSubstr("Rank 1 stood still for 30s in the backward pass after step 7, and did not "
                        "arrive at collective 8"));
  EXPECT_EQ(hang("collectives: 8").cause, Attempt::HANG);
  EXPECT_EQ(hang("collectives: 8").culprit_rank, std::nullopt);
}

Diagnosis Cause(Attempt::Cause cause, const std::string& exit = "") {
  return {.cause = cause, .culprit_rank = {}, .detail = "", .exit = Proto<v1::RankExit>(exit)};
}

TEST(Policy, RestartsBackOffOnlyWhenTheyRepeatAndThenEnd) {
  const auto spec = Proto<v1::JobSpec>("recovery { max_restarts: 40 }");
  std::vector<int64_t> delays;
  for (const int restarts : {0, 1, 2, 3, 39}) {
    const RecoveryDecision decision =
        Decide(Cause(Attempt::CRASH), {.fruitless_restarts = restarts}, spec);
    EXPECT_EQ(decision.next, Job::RECOVERING);
    delays.push_back(absl::ToInt64Seconds(decision.delay));
  }
  EXPECT_THAT(delays, ElementsAre(0, 1, 2, 4, 60));
  const JobHistory spent{.fruitless_restarts = 40};
  EXPECT_EQ(Decide(Cause(Attempt::CRASH), spent, spec).next, Job::FAILED);
  EXPECT_EQ(Decide(Cause(Attempt::HANG), spent, spec).next, Job::FAILED);
  EXPECT_EQ(Decide(Cause(Attempt::PREEMPTED), spent, spec).next, Job::QUEUED);
}

TEST(Policy, ARollbackGoesFarEnoughBackElseToTheOldestAndIsBounded) {
  const auto spec = Proto<v1::JobSpec>(
      "recovery { max_restarts: 5 on_divergence: 'rollback' rollback_steps: 20 }");
  const Diagnosis diverged = Cause(Attempt::DIVERGED, "failure { batch: 0 }");
  const auto target = [&](std::vector<int> steps, int rollbacks = 0) {
    return Decide(diverged,
                  {.step = 49,
                   .rollbacks = rollbacks,
                   .checkpoint_steps = std::move(steps),
                   .snapshot_step = 49},
                  spec)
        .rollback_step;
  };
  EXPECT_EQ(target({10, 30, 31, 40}), 30);
  EXPECT_EQ(target({35, 40}), 35);
  EXPECT_EQ(target({}), 0);
  EXPECT_EQ(target({10}, kMostRollbacks), std::nullopt);
  EXPECT_EQ(Decide(diverged, {.fruitless_restarts = 5}, spec).next, Job::FAILED);
}

// 100 bytes rest, and each row takes 100 more, or 50 with recomputation.
constexpr char kSizing[] = R"pb(
  present {
    layout { micro_batch_size: 8 }
    bytes: 900
  }
  fallbacks {
    layout { micro_batch_size: 4 }
    bytes: 500
  }
  fallbacks {
    layout { micro_batch_size: 2 }
    bytes: 300
  }
  fallbacks {
    layout { micro_batch_size: 1 }
    bytes: 200
  }
  fallbacks {
    layout { micro_batch_size: 8 recompute_activations: true }
    bytes: 500
  }
  fallbacks {
    layout { micro_batch_size: 1 recompute_activations: true }
    bytes: 150
  }
  resting_bytes: 100
  evaluation_rows: 8
)pb";

std::string FallbackAfter(int needed, int limit, const std::string& phase = "FORWARD") {
  const auto exit = Proto<v1::RankExit>(absl::StrCat("phase: ", phase,
                                                     " failure { memory { asked_bytes: ", needed,
                                                     " limit_bytes: ", limit, " } }"));
  return NextFallback(exit, Proto<v1::Sizing>(kSizing)).reason;
}

TEST(MemoryFallbacks, ThoseThatCannotHelpArePassedOver) {
  EXPECT_EQ(FallbackAfter(610, 600), "micro-batch 8 -> 4");
  EXPECT_EQ(FallbackAfter(310, 300), "micro-batch 8 -> 2");
  EXPECT_EQ(FallbackAfter(1100, 600), "micro-batch 8 -> 2") << "the estimate was 200 short";
  EXPECT_EQ(FallbackAfter(130, 120), "micro-batch 8 -> 1 and recomputed activations");
  EXPECT_THAT(FallbackAfter(100, 90), HasSubstr("a rank needs about 150 B and has 90 B"));
  EXPECT_EQ(FallbackAfter(0, 0), "micro-batch 8 -> 4") << "no numbers";
}

TEST(MemoryFallbacks, AnEvaluationShrinksOnlyItself) {
  EXPECT_EQ(FallbackAfter(900, 600, "EVALUATING"), "evaluation's micro-batch 8 -> 4");
  EXPECT_EQ(FallbackAfter(900, 350, "EVALUATING"), "evaluation's micro-batch 8 -> 2");
}

MemoryFallback OffloadAfter(int needed, int limit, int budget) {
  auto sizing = Proto<v1::Sizing>(R"pb(
    present {
      layout { micro_batch_size: 1 }
      bytes: 900
    }
    fallbacks {
      layout { micro_batch_size: 1 offload: "optimizer" }
      bytes: 400
      host_bytes: 800
    }
    fallbacks {
      layout { micro_batch_size: 1 offload: "all" }
      bytes: 200
      host_bytes: 900
    }
    resting_bytes: 800
  )pb");
  sizing.set_budget_bytes(budget);
  return NextFallback(Proto<v1::RankExit>(absl::StrCat("failure { memory { asked_bytes: ", needed,
                                                       " limit_bytes: ", limit, " } }")),
                      sizing);
}

TEST(MemoryFallbacks, StateThatDoesNotFitIsOffloaded) {
  EXPECT_EQ(OffloadAfter(510, 500, 500).reason, "the optimizer offloaded");
  EXPECT_EQ(OffloadAfter(310, 300, 300).layout.value_or(v1::Layout()).offload(), "all");
  EXPECT_THAT(OffloadAfter(0, 0, 300).reason, HasSubstr("No smaller layout"))
      << "it may be the host that ran out";
}

TEST(MemoryFallbacks, OneThatAnotherProcessForcedRemembersTheLayoutBefore) {
  EXPECT_FALSE(OffloadAfter(510, 500, 500).layout.value_or(v1::Layout()).has_crowded());
  const v1::Layout crowded = OffloadAfter(510, 500, 1000).layout.value_or(v1::Layout());
  EXPECT_EQ(crowded.offload(), "optimizer");
  EXPECT_EQ(crowded.crowded().before().micro_batch_size(), 1);
  EXPECT_EQ(crowded.crowded().before().offload(), "");
  EXPECT_EQ(crowded.crowded().room_bytes(), 500);
}

TEST(MemoryFallbacks, AfterTheKernelsKillSnapshotsGoFirst) {
  const auto exit = Proto<v1::RankExit>("killed_for_memory: true phase: FORWARD");
  Diagnosis killed;
  killed.cause = Attempt::OUT_OF_MEMORY;
  killed.exit = exit;
  for (const char* kind : {"", "command: 'python'"}) {
    const auto spec = Proto<v1::JobSpec>(kind);
    JobHistory history{.sizing = Proto<v1::Sizing>(kSizing),
                       .started = Proto<v1::RankReport::Started>("micro_batch_size: 8")};
    EXPECT_THAT(Decide(killed, history, spec).reason, HasSubstr("with micro-batch 8 -> 4"));
    history.snapshots = true;
    const RecoveryDecision decision = Decide(killed, history, spec);
    EXPECT_THAT(decision.reason, HasSubstr("with snapshots off"));
    EXPECT_TRUE(decision.layout.value_or(v1::Layout()).snapshots_off());
  }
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
