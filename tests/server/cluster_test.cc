// The real server logic and database, with a scripted agent and clock.
#include "server/cluster/cluster.h"

#include "common/rpc/rpc.h"
#include "common/storage/fence.h"
#include "common/storage/folder_store.h"
#include "common/storage/job_folder.h"
#include "server/job/requests.h"
#include "server/metrics/metrics.h"
#include "server/storage/cleanup.h"
#include "server/store/database.h"
#include "tests/support.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Job;

constexpr char kId[] = "job-1";

class ClusterTest : public testing::Test {
 protected:
  ClusterTest() {
    std::filesystem::create_directories(scratch_ / "jobs" / kId);
    std::ofstream(StorageMarker(scratch_ / "jobs")) << "id";
    RestartServer();
    const auto request = Proto<v1::CreateJobRequest>(R"(spec {
      model { path: "m" } data { train: "/t" } training { steps: 9 } recovery { max_restarts: 2 }
    })");
    EXPECT_EQ(ErrorOf(cluster_->Create(request, {}, [] { return kId; }, now_)), "");
    cluster_->Schedule(now_);
    Tell("planning { plan { train { rows: 100 } } }");
    Tell("ended {}");
  }

  void RestartServer() {
    cluster_.reset();
    store_ = std::make_unique<Store>(OpenWriter(scratch_ / "db").value());
    store_->database().exec("PRAGMA synchronous = OFF");
    cluster_ = std::make_unique<Cluster>(*store_,
                                         ClusterOptions{.storage = {.folder = scratch_ / "jobs"}});
    cluster_->Load(now_);
    session_ = Attach("first").value();
  }

  absl::StatusOr<int64_t> Attach(const std::string& incarnation) {
    auto hello = Proto<v1::Hello>("node { name: 'n' cpu_slots: 1 }");
    hello.set_protocol_version(kAgentProtocolVersion);
    hello.set_incarnation(incarnation);
    absl::StatusOr<int64_t> session = cluster_->Attach(hello, now_);
    Settle();
    return session;
  }

  void Settle() {
    if (cluster_->TakeEffects().unsearched_jobs.contains(kId)) {
      const JobView view = {record(), store_->ListCheckpoints(kId)};
      cluster_->Reconcile(kId, Search(view, scratch_ / "jobs", [] { return true; }), now_);
    }
    cluster_->Schedule(now_);
  }

  // About the job's present task unless `text` names another.
  v1::AgentMessage Tell(const std::string& text) {
    v1::AgentMessage message;
    v1::Report& report = *message.add_reports() = Proto<v1::Report>(text);
    report.set_sequence(++sequence_);
    report.set_job_id(kId);
    if (report.task() == 0) report.set_task(record().running().task());
    EXPECT_EQ(ErrorOf(cluster_->Receive("n", session_, message, now_)), "");
    Settle();
    return message;
  }
  void FinishStep(int step) {
    Tell(absl::StrCat("from_rank { report { progress { state { step: ", step, " overflows: ", step,
                      " } step { step: ", step, " seconds: 1 } } } }"));
  }
  void Save(int step, const std::string& more = "") {
    Tell(absl::StrCat(more, " from_rank { report { saved { state { step: ", step,
                      " overflows: ", step, " } checkpoint { attempt: 1 step: ", step, " path: '",
                      PathOf(step), "' } } } }"));
  }
  std::string PathOf(int step) { return CheckpointFolder(AttemptFolder(job().folder(), 1), step); }
  v1::AgentMessage Crash(const std::string& more = "") {
    return Tell(absl::StrCat("ended { exits { signal: 9 } ", more, " }"));
  }

  void Pass(absl::Duration span, bool heartbeats = true) {
    for (const absl::Time end = now_ + span; now_ < end;) {
      now_ += absl::Seconds(1);
      if (heartbeats) cluster_->Receive("n", session_, {}, now_).IgnoreError();
      cluster_->Tick(now_);
      Settle();
    }
  }

  v1::JobRecord record() { return store_->FindJob(kId).value_or(v1::JobRecord()); }
  Job job() { return record().job(); }
  std::string Scrape() {
    return Metrics().Render(Metrics::Read(*cluster_, now_), store_->CountJobs());
  }

  Scratch scratch_;
  absl::Time now_ = absl::FromUnixSeconds(1'000'000);
  std::unique_ptr<Store> store_;
  std::unique_ptr<Cluster> cluster_;
  int64_t session_ = 0;
  int64_t sequence_ = 0;
};

TEST_F(ClusterTest, ARestartDropsLaterRowsButCountersNeverFall) {
  FinishStep(1);
  Save(1);
  FinishStep(2);
  Crash();
  EXPECT_EQ(job().state(), Job::RECOVERING);
  EXPECT_EQ(job().overflows(), 1);
  EXPECT_EQ(store_->ListSteps(kId, 0, 9).size(), 1U);
  EXPECT_EQ(cluster_->OrdersFor("n").tasks(0).train().checkpoint(), PathOf(1));
  EXPECT_THAT(Scrape(), HasSubstr("ballast_job_overflows_total{job_id=\"job-1\"} 2\n"));
  FinishStep(2);
  EXPECT_THAT(Scrape(), HasSubstr("ballast_job_overflows_total{job_id=\"job-1\"} 2\n"));
}

TEST_F(ClusterTest, AReplayedReportAndASupersededAttemptChangeNothing) {
  const v1::AgentMessage overflow = Tell("from_rank { report { event { kind: OVERFLOWED } } }");
  const int events = record().events();
  RestartServer();
  EXPECT_EQ(ErrorOf(cluster_->Receive("n", session_, overflow, now_)), "");
  EXPECT_EQ(record().events(), events);

  const int old_task = record().running().task();
  Crash();
  FinishStep(1);
  Save(1, absl::StrCat("task: ", old_task));
  EXPECT_THAT(store_->ListCheckpoints(kId), IsEmpty());
}

TEST_F(ClusterTest, TheRestartLimitHoldsAcrossAServerRestartAndANewStepResetsIt) {
  Crash();
  FinishStep(1);
  Crash();
  FinishStep(1);  // Not new.
  Crash();
  EXPECT_THAT(cluster_->OrdersFor("n").tasks(), IsEmpty()) << "it backs off";
  RestartServer();
  Pass(absl::Seconds(1));
  Crash();
  EXPECT_EQ(job().state(), Job::FAILED);
  EXPECT_EQ(job().restarts(), 3);
}

TEST_F(ClusterTest, SuccessNeedsTheLastStepCommitted) {
  FinishStep(9);
  Tell("ended { exits { finished: true } }");
  EXPECT_EQ(job().state(), Job::RECOVERING);
  FinishStep(9);
  Save(9);
  Tell("ended { exits { finished: true } }");
  EXPECT_EQ(job().state(), Job::SUCCEEDED);
  Pass(kLinger - absl::Seconds(1));
  EXPECT_THAT(Scrape(), HasSubstr(kId));
  Pass(absl::Seconds(1));
  EXPECT_THAT(Scrape(), testing::Not(HasSubstr(kId)));
}

TEST_F(ClusterTest, ACrashWhilePausingPausesAtTheCheckpoint) {
  FinishStep(1);
  Save(1);
  FinishStep(2);
  ASSERT_TRUE(cluster_->Change(kId, now_, PauseJob).ok());
  EXPECT_EQ(cluster_->OrdersFor("n").tasks(0).order(), v1::Task::STOP);
  Crash();
  EXPECT_EQ(job().state(), Job::PAUSED);
  EXPECT_EQ(job().step(), 1);
}

TEST_F(ClusterTest, ASilentNodeIsLostButNotForTheServersOwnAbsence) {
  EXPECT_TRUE(absl::IsAlreadyExists(Attach("impostor").status()));
  Pass(absl::Seconds(1));
  now_ += absl::Hours(1);
  Pass(ClusterOptions().node_timeout, /*heartbeats=*/false);
  EXPECT_EQ(job().state(), Job::RUNNING);
  Pass(absl::Seconds(2), /*heartbeats=*/false);
  EXPECT_EQ(job().attempts(0).cause(), Attempt::NODE_LOST);
  EXPECT_TRUE(*IsFenced(LocalStore(), AttemptFolder(job().folder(), 1))) << "though it never began";
  session_ = Attach("first").value();
  ASSERT_EQ(cluster_->OrdersFor("n").tasks_size(), 1);
  EXPECT_EQ(cluster_->OrdersFor("n").tasks(0).train().attempt(), 2);
}

TEST_F(ClusterTest, ASnapshotIsKeptThroughABackOffButNotFromAnAbandonedHistory) {
  FinishStep(1);
  FinishStep(2);
  const std::string snapshot = "snapshots { attempt: 1 state { step: 1 } }";
  Crash(snapshot);
  EXPECT_EQ(job().attempts(1).restored_from(), Attempt::SNAPSHOT);
  EXPECT_EQ(job().attempts(0).lost_steps(), 1);
  Crash(snapshot);
  EXPECT_THAT(cluster_->OrdersFor("n").keep_snapshots(), ElementsAre(kId));
  RestartServer();
  Pass(absl::Seconds(1));
  EXPECT_EQ(cluster_->OrdersFor("n").tasks(0).train().snapshot().state().step(), 1);
  FinishStep(2);
  FinishStep(3);
  Crash("snapshots { attempt: 1 state { step: 2 } }");
  EXPECT_EQ(job().attempts(3).restored_from(), Attempt::NOTHING);
}

TEST_F(ClusterTest, APauseWaitsForTheNodeThatHoldsItsSnapshotToSeeTheStorage) {
  FinishStep(1);
  Crash("snapshots { attempt: 1 state { step: 1 } }");
  Tell("ended { storage_unseen: 'no marker' snapshots { attempt: 1 state { step: 1 } } }");
  ASSERT_TRUE(cluster_->Change(kId, now_, PauseJob).ok());
  Tell("ended { storage_unseen: 'no marker' }");
  Pass(absl::Seconds(30));
  EXPECT_THAT(job().state_reason(), HasSubstr("Waiting to save step 1 before it pauses"));
  EXPECT_THAT(cluster_->OrdersFor("n").tasks(), IsEmpty());
  Tell("storage_seen: true");
  ASSERT_EQ(record().running().kind(), v1::JobRecord::Running::RESCUE);
  Save(1);
  ASSERT_TRUE(MakeFolders(PathOf(1)).ok());
  Tell("ended { exits {} }");
  EXPECT_EQ(job().state(), Job::PAUSED);
  EXPECT_EQ(job().step(), 1);
}

TEST_F(ClusterTest, ADrainedNodeThatCannotSeeTheStorageIsAskedToSaveOnceAndStaysDrained) {
  FinishStep(1);
  ASSERT_TRUE(cluster_->Drain(Proto<v1::DrainNodeRequest>("name: 'n'"), "ada").ok());
  Crash("snapshots { attempt: 1 state { step: 1 } }");
  Tell("ended { storage_unseen: 'no marker' }");
  Pass(absl::Seconds(30));
  EXPECT_THAT(cluster_->OrdersFor("n").tasks(), IsEmpty());
  Tell("storage_seen: true");
  EXPECT_EQ(record().running().kind(), v1::JobRecord::Running::RESCUE);
  EXPECT_EQ(cluster_->Nodes(0, 1).at(0).state_reason(), "drained by ada");
}

TEST_F(ClusterTest, AReadThatFailsAfterEveryStartIsTriedEverMoreRarely) {
  for (int second = 0; second < 100; ++second) {
    if (record().has_running()) {
      Tell("from_rank { report { started {} } }");
      Tell("ended { exits { exit_code: 1 failure { cause: STORAGE storage_away: true } } }");
    }
    Pass(absl::Seconds(1));
  }
  EXPECT_THAT(job().attempts_size(), testing::AllOf(testing::Gt(3), testing::Lt(10)));
}

TEST_F(ClusterTest, AnOlderDatabaseReusesNoAttemptsFolderThoughItsNodeKnowsNothing) {
  ASSERT_TRUE(MakeFolders(AttemptFolder(job().folder(), 2)).ok());
  RestartServer();
  Crash();
  ASSERT_EQ(job().attempts_size(), 3);
  EXPECT_THAT(job().attempts(1).detail(), HasSubstr("the database is an older copy"));
}

TEST_F(ClusterTest, AFolderThatCannotBeListedIsNotTakenForAnEmptyOne) {
  const Path loop = TaskFolder(job().folder(), 7);
  std::filesystem::create_symlink(loop, loop);
  const Findings findings = Search({record(), {}}, scratch_ / "jobs", [] { return true; });
  EXPECT_THAT(ErrorOf(findings.readable), HasSubstr("task-7: Too many levels"));
}

TEST_F(ClusterTest, AJobThatCreepsFromCrashToCrashRaisesOneEvent) {
  for (int step = 1; step <= 8; ++step) {
    FinishStep(step);
    Crash(absl::StrCat("snapshots { attempt: ", step, " state { step: ", step, " } }"));
    Pass(absl::Seconds(10));
  }
  std::vector<v1::Event> events = store_->ListEvents(kId, 0, 100);
  std::erase_if(events,
                [](const v1::Event& event) { return event.kind() != v1::Event::RESTART_LOOP; });
  ASSERT_EQ(events.size(), 1U);
  EXPECT_THAT(events[0].message(),
              HasSubstr("5 faults in 40s, while it went from step 1 to step 5"));
}

TEST_F(ClusterTest, TheCleanupSparesWhatALiveAttemptMayStillCommit) {
  const Path folder = AttemptFolder(job().folder(), 1);
  for (int step = 1; step <= 4; ++step)
    ASSERT_TRUE(MakeFolders(CheckpointFolder(folder, step)).ok());
  for (int step = 1; step <= 3; ++step) {
    FinishStep(step);
    Save(step);
  }
  const auto cleaned = [&] {
    CleanUpCheckpoints(record(), store_->ListCheckpoints(kId));
    return CheckpointFoldersIn(LocalStore(), folder);
  };
  using testing::Key;
  EXPECT_THAT(cleaned(), ElementsAre(Key(2), Key(3), Key(4)));
  Crash();
  EXPECT_THAT(cleaned(), ElementsAre(Key(2), Key(3)));
}

TEST_F(ClusterTest, TheCleanupLeavesAWholeCheckpointThatTheDatabaseDoesNotKnow) {
  ASSERT_TRUE(MakeFolders(PathOf(7)).ok());
  ASSERT_TRUE(PublishFile(Path(PathOf(7)) / "manifest.json", "{}").ok());
  Crash();
  CleanUpCheckpoints(record(), store_->ListCheckpoints(kId));
  EXPECT_TRUE(Exists(PathOf(7)));
}

TEST_F(ClusterTest, APausedJobsSeriesExpire) {
  ASSERT_TRUE(cluster_->Change(kId, now_, PauseJob).ok());
  Crash();
  Pass(kLinger - absl::Seconds(1));
  EXPECT_THAT(Scrape(), HasSubstr(kId));
  Pass(absl::Seconds(1));
  EXPECT_THAT(Scrape(), testing::Not(HasSubstr(kId)));
  EXPECT_EQ(ErrorOf(cluster_->Change(kId, now_, [](JobEdit& edit) { return ResumeJob(edit, {}); })),
            "");
  EXPECT_THAT(Scrape(), HasSubstr(kId));
}

TEST_F(ClusterTest, AClockThatIsSetBackPutsOffNeitherARestartNorALoss) {
  Crash();
  Crash();
  now_ -= absl::Hours(1);
  cluster_->ShiftDeadlines(-absl::Hours(1));
  Pass(absl::Seconds(1), /*heartbeats=*/false);
  EXPECT_EQ(job().attempts_size(), 3);
  Pass(ClusterOptions().node_timeout + absl::Seconds(2), /*heartbeats=*/false);
  EXPECT_EQ(job().attempts(2).cause(), Attempt::NODE_LOST);
}

TEST_F(ClusterTest, AnAgentOfTheReleaseBeforeKeepsItsTaskAndGetsNoOther) {
  RestartServer();
  auto hello = Proto<v1::Hello>("node { name: 'n' cpu_slots: 1 } incarnation: 'first'");
  hello.set_protocol_version(kAgentProtocolVersion - 1);
  session_ = cluster_->Attach(hello, now_).value();
  EXPECT_EQ(cluster_->OrdersFor("n").tasks_size(), 1);
  Crash();
  EXPECT_THAT(cluster_->OrdersFor("n").tasks(), IsEmpty());
  EXPECT_THAT(job().state_reason(), HasSubstr("of an earlier release"));
  cluster_->Detach("n", session_, now_);
  session_ = Attach("upgraded").value();
  EXPECT_EQ(cluster_->OrdersFor("n").tasks_size(), 1);
}

class ExportTest : public ClusterTest {
 protected:
  absl::StatusOr<v1::Export> Export(int step) {
    FinishStep(step);
    Save(step);
    absl::StatusOr<v1::Export> made =
        cluster_->CreateExport(kId, {}, [&] { return absl::StrCat("export-", step); }, now_);
    Settle();
    return made;
  }
  void Answer(int number) {
    Tell(absl::StrCat("exported { id: 'export-1' number: ", number, " files { path: 'm.zip' } }"));
  }
  v1::ExportRecord first() { return store_->FindExport("export-1").value_or(v1::ExportRecord()); }
};

TEST_F(ExportTest, ASilentNodesIsMadeAgainAndItsLateAnswerIsPassedOver) {
  EXPECT_EQ(ErrorOf(Export(1)), "");
  RestartServer();
  Pass(absl::Seconds(30));
  EXPECT_EQ(cluster_->OrdersFor("n").export_task().number(), 1);
  Pass(absl::Seconds(30), /*heartbeats=*/false);
  EXPECT_EQ(first().summary().state_reason(), "Waiting for a node.");
  session_ = Attach("first").value();
  EXPECT_EQ(cluster_->OrdersFor("n").export_task().number(), 2);
  Answer(1);
  EXPECT_EQ(first().summary().state(), v1::Export::RUNNING);
  Answer(2);
  EXPECT_EQ(first().summary().state(), v1::Export::SUCCEEDED);
  EXPECT_FALSE(cluster_->OrdersFor("n").has_export_task());
}

TEST_F(ExportTest, ItExpiresADayAfterItsEnd) {
  EXPECT_EQ(ErrorOf(Export(1)), "");
  now_ += 2 * kExportExpiry;
  Answer(1);
  cluster_->Schedule(now_ + kExportExpiry - absl::Seconds(1));
  EXPECT_FALSE(first().deleted());
  cluster_->Schedule(now_ + kExportExpiry);
  EXPECT_TRUE(first().deleted());
  EXPECT_TRUE(cluster_->TakeEffects().untidy_jobs.contains(kId));
}

TEST_F(ExportTest, AJobHasAtMostTen) {
  for (int step = 1; step <= 10; ++step) EXPECT_EQ(ErrorOf(Export(step)), "");
  EXPECT_THAT(ErrorOf(Export(11)), HasSubstr("has 10 exports"));
  cluster_->DeleteExport("export-1");
  EXPECT_EQ(ErrorOf(Export(12)), "");
  EXPECT_EQ(cluster_->OrdersFor("n").export_task().id(), "export-2");
}

}  // namespace
}  // namespace ballast
