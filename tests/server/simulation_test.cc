// The real server logic and database among simulated agents, under lost, repeated and
// late messages, partitions, deaths, copies that lag, restarts, storage that is away and an older
// copy of the database. Safety is checked after every transaction; then everything heals, and every
// job must end. BALLAST_SEEDS=N runs more seeds.
#include <SQLiteCpp/Backup.h>

#include <list>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/checkpoint/manifest.h"
#include "common/storage/job_folder.h"
#include "server/cluster/cluster.h"
#include "server/job/checkpoints.h"
#include "server/job/requests.h"
#include "server/storage/cleanup.h"
#include "server/store/database.h"
#include "tests/server/simulated_agent.h"
#include "tests/support.h"

namespace ballast {
namespace {

using v1::Job;

constexpr int kNodes = 3;
constexpr int kSlots = 2;
constexpr int kJobs = 10;

class Simulation {
 public:
  explicit Simulation(int seed)
      : world_{.random = std::mt19937(seed), .storage = scratch_ / "jobs"},
        store_(OpenWriter(":memory:").value()),
        restores_(seed % 3 == 0),
        has_remote_node_(seed % 2 == 0) {
    std::filesystem::create_directory(world_.storage);
    std::ofstream(StorageMarker(world_.storage)) << "id";
    RestartServer();
    for (int node = 0; node < kNodes; ++node) RestartAgent(node);
  }

  void Run() {
    for (int round = 0; round < 400 && !testing::Test::HasFailure(); ++round) {
      if (restores_ && round % 150 == 100) Copy(store_.database(), older_);
      if (restores_ && round % 150 == 140) PutBackTheOlderDatabase();
      Disturb();
      Round(/*faults=*/true);
    }
    cut_off_until_.fill(now_);
    SetStorageAway(false);
    for (int round = 0; round < 3000 && !AllEnded() && !testing::Test::HasFailure(); ++round) {
      for (const auto& [request, id] : acknowledged_) {
        if (store_.FindJob(id)->job().state() == Job::PAUSED) Resume(id);
      }
      Undrain(round % kNodes);
      Round(/*faults=*/false);
    }
    EXPECT_TRUE(AllEnded());
    for (const auto& [request, id] : acknowledged_) {
      CheckHistory(store_.FindJob(id).value());
      CheckNewestStateIsOnDisk(id);
    }
  }

  // How often each thing that the simulation is for has happened.
  void Count(std::map<std::string, int>& counts) {
    counts["from copies"] += world_.fetched_snapshots;
    for (const auto& [request, id] : acknowledged_) {
      const Job job = store_.FindJob(id)->job();
      ++counts[std::string(Job::State_Name(job.state()))];
      for (const v1::Event& event : store_.ListEvents(id, 0, -1)) {
        for (const char* words :
             {"found in its folder", "Only its folder tells", "Waiting for its storage",
              "other nodes closed", "no snapshot outlasted"}) {
          if (absl::StrContains(event.message(), words)) ++counts[words];
        }
      }
      for (const v1::Attempt& attempt : job.attempts()) {
        ++counts[absl::StrCat("ended ", v1::Attempt::Cause_Name(attempt.cause()))];
        if (attempt.ranks(0).node() != attempt.ranks().rbegin()->node())
          ++counts["on several nodes"];
        ++counts[absl::StrCat("from ", v1::Attempt::Source_Name(attempt.restored_from()))];
      }
    }
  }

 private:
  // Ordered, as gRPC's are. Each end finds out on its own that it has broken.
  struct Stream {
    int node = 0;
    bool agent_open = true;
    bool server_open = true;
    int64_t session = 0;
    int64_t sent = 0;
    // Orders go out only when the logic says that they have changed.
    bool new_orders = true;
    std::deque<v1::AgentMessage> up = {};
    std::deque<v1::ServerMessage> down = {};
  };

  static std::string NameOf(int node) { return absl::StrCat("node-", node); }

  void RestartServer() {
    cluster_.emplace(store_, ClusterOptions{.storage = {.folder = world_.storage, .id = "id"}});
    cluster_->Load(now_);
    searches_.clear();
    for (Stream& stream : streams_) {
      stream.server_open = false;
      stream.session = 0;
    }
  }

  static void Copy(SQLite::Database& from, SQLite::Database& to) {
    SQLite::Backup(to, from).executeStep();
  }

  void PutBackTheOlderDatabase() {
    Copy(older_, store_.database());
    world_.restored = true;
    world_.started_tasks.clear();
    std::erase_if(acknowledged_, [&](const auto& entry) { return !store_.FindJob(entry.second); });
    streams_.clear();
    RestartServer();
  }

  void SetStorageAway(bool away) {
    if (std::exchange(world_.storage_away, away) == away) return;
    away ? std::filesystem::rename(world_.storage, scratch_ / "away")
         : std::filesystem::rename(scratch_ / "away", world_.storage);
  }

  JobView View(const std::string& id) {
    return {store_.FindJob(id).value(), store_.ListCheckpoints(id)};
  }

  // As the server's own threads do: what they find is taken in a little later.
  void SearchAndCleanUp() {
    while (!searches_.empty() && !Late()) {
      const auto search = searches_.extract(searches_.begin());
      Transact([&] { cluster_->Reconcile(search.key(), search.mapped(), now_); });
    }
    for (const std::string& id : std::exchange(unsearched_, {})) {
      if (!store_.FindJob(id) || View(id).record.has_running()) continue;
      searches_.try_emplace(id, Search(View(id), world_.storage, [] { return true; }));
    }
    for (const std::string& id : std::exchange(untidy_, {})) {
      if (!store_.FindJob(id)) continue;
      const JobView view = View(id);
      const std::vector<std::string> gone = CleanUpCheckpoints(view.record, view.checkpoints);
      CheckNewestStateIsOnDisk(id);
      if (gone.empty()) continue;
      Ask(id, [&](JobEdit& edit) {
        NoteDeleted(edit, gone);
        return absl::OkStatus();
      });
    }
  }

  void CheckNewestStateIsOnDisk(const std::string& id) {
    if (world_.storage_away) return;
    int newest = 0;
    for (const std::string_view prefix : {kAttemptPrefix, kTaskPrefix}) {
      for (const auto& [number, task] :
           NumberedFoldersIn(LocalStore(), world_.storage / id, prefix)) {
        for (const auto& [step, folder] : CheckpointFoldersIn(LocalStore(), task)) {
          if (Exists(folder / kManifestName)) newest = std::max(newest, step);
        }
      }
    }
    EXPECT_GE(newest, world_.NewestState(id, INT_MAX)) << id << " has lost its newest checkpoint";
  }

  void RestartAgent(int index) {
    v1::Node node;
    node.set_name(NameOf(index));
    node.set_cpu_slots(kSlots);
    node.set_storage_access(has_remote_node_ && index == 1 ? v1::Node::SERVER : v1::Node::FOLDER);
    for (int gpu = 0; gpu < kSlots; ++gpu) node.add_gpus()->set_index(gpu);
    agents_[index].emplace(node, world_);
    for (Stream& stream : streams_) stream.agent_open = stream.agent_open && stream.node != index;
  }

  // It stays dead for a while, with its stream closed.
  void KillNode(int index) {
    agents_[index].reset();
    for (Stream& stream : streams_) stream.agent_open = stream.agent_open && stream.node != index;
  }

  // False if the server died before the commit. It may also die after it, before it answers.
  bool Transact(const std::function<void()>& change) {
    const bool dies = faults_ && world_.OneIn(300);
    {
      SQLite::Transaction transaction(store_.database());
      change();
      if (cluster_->wants_schedule()) cluster_->Schedule(now_);
      if (!dies || world_.OneIn(2)) transaction.commit();
    }
    if (dies) RestartServer();
    const Effects effects = cluster_->TakeEffects();
    unsearched_.insert(effects.unsearched_jobs.begin(), effects.unsearched_jobs.end());
    untidy_.insert(effects.untidy_jobs.begin(), effects.untidy_jobs.end());
    for (Stream& stream : streams_) {
      stream.new_orders =
          stream.new_orders || effects.nodes_with_new_orders.contains(NameOf(stream.node));
    }
    CheckSafety();
    return !dies;
  }

  void Submit() {
    const int number = static_cast<int>(world_.random() % kJobs);
    const auto request = Proto<v1::CreateJobRequest>(absl::StrCat(
        "request_id: '", number,
        "' spec { model { path: 'm' } data { train: '/t' } training { steps: 40 }",
        " resources { ranks: ", 1 + (number % 5), " min_ranks: ", 1 + (number % 5 / 2),
        " device: '", number % 3 == 0 ? "cuda" : "cpu", "' } priority: ", number % 4 / 2,
        " recovery { max_restarts: 1 on_divergence: 'rollback' rollback_steps: 4 } }"));
    std::string id;
    const auto new_id = [&] { return absl::StrCat("job-", world_.random()); };
    if (!Transact([&] { id = cluster_->Create(request, {}, new_id, now_).value().id(); })) return;
    EXPECT_EQ(acknowledged_.try_emplace(number, id).first->second, id)
        << "one request made two jobs";
  }

  void Ask(const std::string& id, const std::function<absl::Status(JobEdit&)>& change) {
    Transact([&] { cluster_->Change(id, now_, change).IgnoreError(); });
  }
  void Resume(const std::string& id) {
    if (!IsStopped(store_.FindJob(id)->job().state())) return;
    const Findings findings = Search(View(id), world_.storage, [] { return true; });
    if (!Transact([&] { cluster_->Reconcile(id, findings, now_); })) return;
    Ask(id, [](JobEdit& edit) { return ResumeJob(edit, {}); });
  }

  void Undrain(int node) {
    Transact([&] { cluster_->Undrain(NameOf(node)).IgnoreError(); });
  }

  void Disturb() {
    const int node = static_cast<int>(world_.random() % kNodes);
    if (world_.OneIn(10)) Submit();
    if (world_.OneIn(100)) RestartServer();
    if (world_.OneIn(60)) RestartAgent(node);
    if (world_.OneIn(60)) KillNode(node);
    if (world_.OneIn(60)) {
      const auto drain =
          Proto<v1::DrainNodeRequest>(absl::StrCat("now: true name: '", NameOf(node), "'"));
      Transact([&] { cluster_->Drain(drain, "me").IgnoreError(); });
    }
    if (world_.OneIn(6)) Undrain(node);
    if (world_.OneIn(world_.storage_away ? 6 : 60)) SetStorageAway(!world_.storage_away);
    if (world_.OneIn(40)) cut_off_until_[node] = now_ + absl::Seconds(world_.random() % 45);
    for (Stream& stream : streams_) {
      if (world_.OneIn(40)) (world_.OneIn(2) ? stream.agent_open : stream.server_open) = false;
    }
    for (const auto& [request, id] : acknowledged_) {
      if (world_.OneIn(80)) Ask(id, PauseJob);
      if (world_.OneIn(200)) Ask(id, CancelJob);
      if (world_.OneIn(30)) Resume(id);
    }
  }

  void Round(bool faults) {
    faults_ = faults;
    now_ += absl::Seconds(1);
    Transact([&] { cluster_->Tick(now_); });
    SearchAndCleanUp();
    for (int node = 0; node < kNodes; ++node) {
      if (!agents_[node] && (!faults || world_.OneIn(8))) RestartAgent(node);
      if (!agents_[node]) continue;
      agents_[node]->Work(faults);
      Speak(node);
    }
    for (Stream& stream : streams_) {
      if (now_ < cut_off_until_[stream.node]) continue;
      while (!stream.up.empty() && stream.server_open && !Late()) Deliver(stream);
      if (stream.server_open && stream.session != 0) Answer(stream);
      while (!stream.down.empty() && stream.agent_open && !Late()) {
        agents_[stream.node]->Hear(stream.down.front());
        if (!Repeated()) stream.down.pop_front();
      }
      if ((!stream.agent_open || !stream.server_open) && !Late()) Close(stream);
    }
    std::erase_if(streams_, [](const Stream& each) {
      return !each.agent_open && !each.server_open && each.session == 0;
    });
  }

  bool Late() { return faults_ && world_.OneIn(3); }
  bool Repeated() { return faults_ && world_.OneIn(8); }

  void Speak(int node) {
    auto stream = std::ranges::find_if(
        streams_, [&](const Stream& each) { return each.node == node && each.agent_open; });
    if (stream == streams_.end()) {
      *streams_.emplace_back(node).up.emplace_back().mutable_hello() = agents_[node]->hello();
      return;
    }
    v1::AgentMessage& message = stream->up.emplace_back();
    for (const v1::Report& report : agents_[node]->unacknowledged()) {
      if (report.sequence() > stream->sent)
        stream->sent = (*message.add_reports() = report).sequence();
    }
  }

  void Deliver(Stream& stream) {
    const v1::AgentMessage message = stream.up.front();
    if (message.has_hello() || !Repeated()) stream.up.pop_front();
    Transact([&] {
      if (message.has_hello()) {
        stream.session = cluster_->Attach(message.hello(), now_).value_or(0);
        stream.server_open = stream.session != 0;
      } else {
        stream.server_open =
            cluster_->Receive(NameOf(stream.node), stream.session, message, now_).ok();
      }
    });
  }

  void Answer(Stream& stream) {
    const Cluster::NodeState& node = cluster_->nodes().at(NameOf(stream.node));
    if (node.session != stream.session) {
      stream.server_open = false;
      return;
    }
    v1::ServerMessage& message = stream.down.emplace_back();
    message.set_acknowledged(node.record.applied_sequence());
    if (std::exchange(stream.new_orders, false))
      *message.mutable_orders() = cluster_->OrdersFor(NameOf(stream.node));
  }

  // What is still on its way is lost.
  void Close(Stream& stream) {
    stream.agent_open = stream.server_open = false;
    const int64_t session = std::exchange(stream.session, 0);
    if (session != 0) Transact([&] { cluster_->Detach(NameOf(stream.node), session, now_); });
  }

  void CheckSafety() {
    std::map<std::string, int> slots;
    for (const auto& [id, record] : cluster_->jobs()) {
      for (const v1::Attempt& attempt : record.job().attempts()) {
        if (attempt.has_end_time()) continue;
        ASSERT_EQ(attempt.number(), record.job().attempts_size()) << id << " has two live attempts";
        for (const v1::Attempt::Rank& rank : attempt.ranks()) {
          ASSERT_LE(++slots[rank.node() + rank.device()], rank.device() == "cpu" ? kSlots : 1)
              << "a slot was given twice";
        }
      }
    }
    for (const auto& agent : agents_) {
      if (!agent) continue;
      for (const v1::Task& task : agent->LiveAttempts()) CheckIsCurrentOrFenced(task);
    }
    if (!world_.OneIn(20)) return;
    for (const auto& [request, id] : acknowledged_) {
      const std::optional<v1::JobRecord> stored = store_.FindJob(id);
      ASSERT_TRUE(stored) << "an acknowledged job was lost";
      CheckHistory(*stored);
    }
  }

  // Ranks may outlive their attempt only on a node that the server has given up for lost.
  void CheckIsCurrentOrFenced(const v1::Task& task) {
    const auto job = cluster_->jobs().find(task.job_id());
    if (job == cluster_->jobs().end() || world_.restored) return;
    const v1::Attempt& attempt = job->second.job().attempts(task.train().attempt() - 1);
    EXPECT_THAT(attempt.cause(), testing::AnyOf(v1::Attempt::CAUSE_UNSPECIFIED,
                                                v1::Attempt::NODE_LOST, v1::Attempt::CANCELLED));
  }

  // A stale commit would be a checkpoint that the rows before it do not lead to.
  void CheckHistory(const v1::JobRecord& record) {
    const Job& job = record.job();
    // Rows that no journal holds are lost with the newer database.
    if (world_.restored) return;
    std::vector<int64_t> lineage = {0};
    for (const v1::Step& row : store_.ListSteps(job.id(), 0, -1)) {
      ASSERT_EQ(row.step(), std::ssize(lineage)) << job.id() << " has a hole in its rows";
      lineage.push_back(NextLineage(lineage.back(), row.attempt()));
    }
    ASSERT_EQ(std::ssize(lineage) - 1, job.step());
    ASSERT_EQ(record.state().target_tokens(), lineage.back());
    int newest = 0;
    for (const StoredCheckpoint& stored : store_.ListCheckpoints(job.id())) {
      newest = stored.checkpoint.step();
      ASSERT_LE(newest, job.step());
      ASSERT_EQ(stored.state.target_tokens(), lineage[newest])
          << "a stale commit: " << stored.checkpoint.path();
    }
    if (job.state() == Job::SUCCEEDED || job.state() == Job::PAUSED) ASSERT_EQ(newest, job.step());
  }

  bool AllEnded() {
    return std::ranges::all_of(store_.RecentJobs(now_),
                               [](const v1::JobRecord& each) { return each.job().has_end_time(); });
  }

  Scratch scratch_;
  SimulatedWorld world_;
  Store store_;
  bool restores_;
  bool has_remote_node_;
  SQLite::Database older_{":memory:", SQLite::OPEN_READWRITE};
  std::set<std::string> unsearched_;
  std::set<std::string> untidy_;
  std::map<std::string, Findings> searches_;
  absl::Time now_ = absl::FromUnixSeconds(1'000'000);
  bool faults_ = true;
  std::optional<Cluster> cluster_;
  std::array<std::optional<SimulatedAgent>, kNodes> agents_;
  std::array<absl::Time, kNodes> cut_off_until_;
  std::list<Stream> streams_;
  // Job ids by request.
  std::map<int, std::string> acknowledged_;
};

TEST(Simulation, NothingIsLostOrDoneTwiceAndAfterHealingEveryJobEnds) {
  constexpr int kUsualSeeds = 30;
  int seeds = kUsualSeeds;
  if (const char* asked = std::getenv("BALLAST_SEEDS"))
    ASSERT_TRUE(absl::SimpleAtoi(asked, &seeds));
  std::map<std::string, int> counts;
  for (int seed = 1; seed <= seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Simulation simulation(seed);
    EXPECT_NO_THROW(simulation.Run());
    simulation.Count(counts);
  }
  if (seeds < kUsualSeeds) return;  // Too few for everything to have happened.
  for (const char* name :
       {"SUCCEEDED", "FAILED", "CANCELLED", "ended NODE_LOST", "ended PAUSED", "ended PREEMPTED",
        "ended RESIZED", "on several nodes", "ended DIVERGED", "ended OUT_OF_MEMORY",
        "from SNAPSHOT", "from CHECKPOINT", "ended STORAGE", "found in its folder",
        "Only its folder tells", "Waiting for its storage", "from copies", "other nodes closed",
        "no snapshot outlasted"}) {
    EXPECT_GT(counts[name], 0) << name << " never happened";
  }
}

}  // namespace
}  // namespace ballast
